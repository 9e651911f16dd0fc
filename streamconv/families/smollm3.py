"""SmolLM3: Llama with no rope in every fourth layer."""

from streamconv.families.llama import LLAMA
from streamconv.families.spellings import counts, kv_heads, rope, vocab_without_padding_token, windows
from streamconv.model.family import BridgeImport
from streamconv.model.settings import Config, Derived, Key


def _lacks_rope(config: Config, layer: int) -> bool:
    """Despite its name, no_rope_layers has a 1 for each layer with a rope."""
    if config.get("no_rope_layers") is not None:
        return not config["no_rope_layers"][layer]
    return not (layer + 1) % config.get("no_rope_layer_interval", 4)


SMOLLM3 = LLAMA.variant(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    since=(0, 2),
    bridge=BridgeImport(has_converter=False),
    settings={
        **counts(layers=36, hidden=2048, heads=16, max_positions=32768),
        "vocab": vocab_without_padding_token(128256),
        "kv_heads": kv_heads(4),
        "tied": Key("tie_word_embeddings", True),
        "rope": rope(2_000_000),
        "layers_without_rope": Derived(
            "no_rope_layers",
            lambda config, fields: tuple(n for n in range(fields.layers) if _lacks_rope(config, n)),
            lambda layers, arch: {"no_rope_layers": [int(n not in layers) for n in range(arch.layers)]},
            keys=("no_rope_layer_interval",),
        ),
        "windows": windows(None, "use_sliding_window", _lacks_rope),
    },
)
