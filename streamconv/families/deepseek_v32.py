"""DeepSeek-V3.2: V3 with an indexer in each layer, which chooses the tokens to attend to."""

from msgspec.structs import replace

from streamconv.families.deepseek_v3 import DEEPSEEK_V3, IN_BRIDGE
from streamconv.families.spellings import counts, listed_expert_layers
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as

SPEC = (
    "megatron.core.models.gpt.experimental_attention_variant_module_specs"
    ".get_transformer_block_with_experimental_attention_variant_spec"
)
TOP_K = Key("index_topk", 2048)


def _read_top_k(config: Config, fields: Fields) -> object:
    if not (count := TOP_K.read(config, fields)):
        raise ValueError(f"{TOP_K.name} cannot be 0")  # that would be a model without indexers
    return count


DEEPSEEK_V32 = DEEPSEEK_V3.variant(
    model_type="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    since=(0, 2),
    bridge=replace(IN_BRIDGE, has_converter=False).having(transformer_layer_spec=SPEC, mtp_layer_spec_transform=None),
    classifiers={},
    settings={
        **counts(max_positions=163840),
        "rope_dim": Key("qk_rope_head_dim", 64),
        "experts": also_read_as(("num_local_experts", "num_experts"), Key("n_routed_experts", 256)),
        "expert_layers": listed_expert_layers(lambda config: config.get("first_k_dense_replace", 3)),
        "index_top_k": Derived(TOP_K.name, _read_top_k, TOP_K.write),
        "index_heads": Key("index_n_heads", 64),
        "index_dim": Key("index_head_dim", 128),
        "index_loss": 1e-3,
    },
    inert=("head_dim", "layer_types"),  # transformers derives the first, and has one kind of layer
    layer={
        "indexer.q": "self_attn.indexer.wq_b",
        "indexer.k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.weights": "self_attn.indexer.weights_proj",
    },
)
