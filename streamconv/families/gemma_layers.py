"""What the configs of Gemma 3 and 4 spell alike: layers of two kinds, each kind with a rope, and four norms in each."""

from collections.abc import Callable

from streamconv.blocks.post_norm_layer import ATTENTION_POST_NORM, FULL, MLP_POST_NORM, SLIDING
from streamconv.families.llama import LLAMA
from streamconv.families.spellings import ACTIVATIONS, NO_BIASES, counts, marked_layers
from streamconv.model.architecture import Architecture
from streamconv.model.settings import Config, Derived, Fields, Key

GEMMA = LLAMA.variant(
    formats=(),
    classifiers={},
    has_score_bias_key=False,
    is_copied_unchecked=True,
    settings={
        **counts(hidden=2304, ffn=9216, heads=8, kv_heads=4, head_dim=256, max_positions=131072),
        **NO_BIASES,
        "tied": Key("tie_word_embeddings", True),
        "activation": Key(
            "hidden_activation", "gelu_pytorch_tanh", choices={"gelu_pytorch_tanh": "gelu_tanh"} | ACTIVATIONS
        ),
        "qk_norm": True,
    },
    only={"attention_bias": False},
    inert=("cache_implementation",),
    layer={
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        ATTENTION_POST_NORM: "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        MLP_POST_NORM: "post_feedforward_layernorm",
    },
)


def windows(default: int, period: Callable[[Config], int], *keys: str, ends_full: bool = False) -> Derived:
    """The window of each layer. Without `layer_types`, the last of each `period`, read from `keys`, has none."""
    sliding = marked_layers("layer_types", SLIDING, FULL, lambda config, n: bool((n + 1) % period(config)))

    def read(config: Config, fields: Fields) -> tuple[int, ...]:
        layers, size = sliding.read(config, fields), config.get("sliding_window", default)
        assert isinstance(layers, tuple)
        layers = tuple(n for n in layers if not (ends_full and n == fields.layers - 1))
        if layers and not size:
            raise ValueError(f"sliding_window cannot be {size} while layers slide")
        return tuple(size if n in layers else 0 for n in range(fields.layers))

    def write(sizes: tuple[int, ...], arch: Architecture) -> dict[str, object]:
        layers = tuple(n for n, size in enumerate(sizes) if size)
        return sliding.write(layers, arch) | {"sliding_window": max(sizes, default=0) or default}

    return Derived("sliding_window", read, write, ("layer_types", *keys))
