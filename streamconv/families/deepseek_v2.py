"""DeepSeek-V2: V3 with a softmax router that has no bias, and no prediction layer."""

from typing import Any

from msgspec.structs import replace

from streamconv.families.deepseek_v3 import DEEPSEEK_V3, IN_BRIDGE
from streamconv.families.spellings import counts, first_dense_layers, head_count, shared_experts
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as

METHOD = Key("topk_method", "greedy", choices={"greedy": False, "group_limited_greedy": True})


def _if_grouped(name: str) -> Derived:
    def read(config: Config, fields: Fields) -> object:
        return Key(name).read(config, fields) if METHOD.read(config, fields) else 1

    def write(count: int, arch: Any) -> dict[str, Any]:
        return {name: count} | METHOD.write(arch.router_top_groups < arch.router_groups, arch)

    return Derived(name, read, write, (METHOD.name,))


DEEPSEEK_V2 = DEEPSEEK_V3.variant(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    since=(0, 2),
    bridge=replace(IN_BRIDGE, has_converter=False, from_config={}),
    classifiers={"sequence": "score"},
    settings={
        **counts(layers=32, hidden=4096, heads=32, ffn=11008, vocab=102400, max_positions=2048, expert_ffn=1407),
        "kv_heads": Key("num_key_value_heads", head_count),
        "rope_dim": Key("qk_rope_head_dim", 64),
        "experts": also_read_as("num_experts", Key("n_routed_experts", 64)),
        "expert_layers": first_dense_layers(0),
        "shared_ffn": shared_experts(2),
        "top_k": Key("num_experts_per_tok", 6),
        "normalise_top_k": False,
        "router_score": "softmax",
        "router_bias": False,
        "router_scale": Key("routed_scaling_factor", 1.0),
        "router_groups": _if_grouped("n_group"),
        "router_top_groups": _if_grouped("topk_group"),
        "router_group_best": Derived("count of experts that score each group under topk_method", lambda config, f: 1),
        "prediction_layers": 0,
    },
    # transformers ignores norm_topk_prob, and DeepSeek's own code does not.
    only={"scoring_func": "softmax", "norm_topk_prob": False, "mlp_bias": False},
    inert=("head_dim",),
)
