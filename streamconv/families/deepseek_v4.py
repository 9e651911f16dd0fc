"""DeepSeek-V4: compressed attention and experts in every layer, on several residual streams, with hash routing first.

It is written under the names and the keys of the release. transformers saves others, and has a third set in memory.
"""

from typing import Any

from streamconv.blocks.hyper_connections import SCALES, USUAL_EPSILON
from streamconv.families.spellings import EVERY_LAYER, FLASH_ATTENTION, FUSED_EXPERTS, counts, swiglu
from streamconv.model import yarn
from streamconv.model.architecture import Architecture, Rope
from streamconv.model.family import BridgeImport, Family, Names
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Fields, Key, also_read_as
from streamconv.model.steps import Step
from streamconv.operations.integers import as_integers
from streamconv.tensors import DType, Tensor

RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
SHARE = "partial_rotary_factor"
THETAS = {"main": ("rope_theta", 10_000.0), "compress": ("compress_rope_theta", 160_000.0)}
YARN_KEYS = ("factor", yarn.ORIGINAL_LENGTH, *yarn.BETAS)
ROPE_KEYS = ("rope_scaling", "rope_parameters")


def _read_ratios(config: Config, fields: Fields) -> tuple[int, ...]:
    """Each layer's ratio. The release's list goes on through the prediction layers."""
    count, listed = fields.layers, config.get("compress_ratios")
    given = [listed] if listed is not None else []
    if config.get("layer_types") is not None:
        given.append([RATIOS.get(kind) for kind in config["layer_types"]])
    ratios, *others = [tuple(ratios[:count]) for ratios in given] or [
        tuple(4 if n > 2 and n % 2 else 128 for n in range(count))
    ]
    if others and others != [ratios]:
        raise ValueError("compress_ratios and layer_types disagree")
    if len(ratios) < count or not set(ratios) <= set(RATIOS.values()):
        raise ValueError(f"compress_ratios or layer_types must give each of the {count} layers a ratio of 0, 4 or 128")
    return ratios


def _read_prediction_layers(config: Config, fields: Fields) -> object:
    count = Key("num_nextn_predict_layers", 1, null=0).read(config, fields)
    if any((config.get("compress_ratios") or ())[fields.layers :][:count]):
        raise ValueError("compress_ratios must have 0 for each of the num_nextn_predict_layers prediction layers")
    return count


def _read_hash_layers(config: Config, fields: Fields) -> int:
    stated, kinds = config.get("num_hash_layers"), config.get("mlp_layer_types")
    count: int = min(3 if stated is None else stated, fields.layers)
    if kinds is None:
        return count
    leading: int = kinds[: fields.layers].count("hash_moe")
    if list(kinds[: fields.layers]) != ["hash_moe"] * leading + ["moe"] * (fields.layers - leading):
        raise ValueError("mlp_layer_types must have hash_moe for the first layers, and moe for all the others")
    if stated is not None and count != leading:
        raise ValueError("num_hash_layers and mlp_layer_types disagree")
    return leading


def _rope_section(config: Config, fields: Fields, which: str) -> dict[str, Any]:
    """The main or the compress rope, as transformers saves it. The release has one scaling, which is the latter's."""
    given, (key, usual) = config.get("rope_scaling") or config.get("rope_parameters") or {}, THETAS[which]
    theta = Key(*THETAS["main"]).read(config, fields)
    if all(isinstance(given.get(name), dict) for name in THETAS):
        section = {"rope_theta": theta, SHARE: config.get(SHARE), **given[which]}
        if config.get(key) not in (None, usual, section["rope_theta"]):
            raise ValueError(f"{key} and the rope_theta of {which} in rope_parameters disagree")
        if not section[SHARE]:
            raise ValueError(f"rope_parameters has no {SHARE} for {which}")
        return section
    if given.get("rope_theta", theta) != theta:
        raise ValueError("rope_theta differs from that within the rope's scaling, which transformers ignores")
    share = config.get(SHARE) or (config.get("qk_rope_head_dim") or fields.head_dim / 8) / fields.head_dim
    scaling = {"attention_factor": 1.0, **given} if which == "compress" else {}
    return scaling | {"rope_theta": Key(key, usual).read(config, fields), SHARE: share}


def _read_rotated_dim(config: Config, fields: Fields) -> int:
    main, compress = (_rope_section(config, fields, which)[SHARE] for which in THETAS)
    if main != compress:
        raise ValueError(f"the two ropes in rope_parameters differ in their {SHARE}")
    return int(fields.head_dim * main)


def _rope(which: str) -> Derived:
    def read(config: Config, fields: Fields) -> Rope:
        section = _rope_section(config, fields, which)
        theta, kind = float(section["rope_theta"]), section.get("rope_type", section.get("type", "default"))
        if theta <= 0:
            raise ValueError(f"{THETAS[which][0]} cannot be {theta:g}")
        if kind == "default":
            return Rope(theta)
        is_plain_yarn = section.get("attention_factor") == 1 and section.get("truncate", True)
        if (which, kind) != ("compress", "yarn") or not is_plain_yarn or not section.get("factor", 0) >= 1:
            raise ValueError(
                "rope_scaling or rope_parameters may only give the compress rope YaRN, with a factor of 1 or more, an "
                "attention_factor of 1 and truncate"
            )
        section[yarn.ORIGINAL_LENGTH] = section.get(yarn.ORIGINAL_LENGTH) or fields.max_positions
        return yarn.from_args(section, {name: name for name in YARN_KEYS}, theta)

    def write(rope: Rope, arch: Architecture) -> dict[str, Any]:
        scaling = {"type": "yarn"} | {name: rope.scaling.get(name) for name in YARN_KEYS}
        written = {"rope_scaling": scaling if rope.kind == "yarn" else None} if which == "compress" else {}
        return {THETAS[which][0]: rope.theta} | written

    return Derived(THETAS[which][0], read, write, ROPE_KEYS)


def _read_limit(config: Config, fields: Fields) -> object:
    limit = Key("swiglu_limit", 10.0).read(config, fields)
    if limit <= 0:
        raise ValueError(f"swiglu_limit cannot be {limit:g}")
    return limit


class LongIntegers(Step):
    """The table of experts is int64 here, and int32 in Megatron."""

    def pack(self, tensor: Tensor) -> Tensor:
        return as_integers(tensor, DType.I64)

    def unpack(self, tensor: Tensor) -> Tensor:
        return as_integers(tensor, DType.I32)


def _mix(prefix: str, name: str) -> Names:
    parts = {"weights": "fn", "bias": "base", "scale": "scale"}
    return {f"{prefix}_{role}": Rule(name + part, bare=True) for role, part in parts.items()}


def _connection(prefix: str, name: str) -> Names:
    return {
        f"{prefix}.weights": Rule(f"{name}fn", bare=True),
        f"{prefix}.bias": Rule(f"{name}base", bare=True),
        tuple(f"{prefix}.{scale}" for scale in SCALES): Rule(f"{name}scale", bare=True),
    }


def _compressor(prefix: str, name: str, values: str, gate: str, bias: str, norm: str) -> Names:
    named: Names = {f"{prefix}.values": f"{name}.{values}", f"{prefix}.gate": f"{name}.{gate}"}
    return {**named, f"{prefix}.position_bias": Rule(f"{name}.{bias}", bare=True), f"{prefix}.norm": f"{name}.{norm}"}


IN_MEMORY: Names = {
    "moe_norm": "post_attention_layernorm",
    "compressed.q_down": "self_attn.q_a_proj",
    "compressed.q_norm": "self_attn.q_a_norm",
    "compressed.q_up": "self_attn.q_b_proj",
    "compressed.kv": "self_attn.kv_proj",
    "compressed.kv_norm": "self_attn.kv_norm",
    "compressed.out_down": "self_attn.o_a_proj",
    "attention.out": "self_attn.o_b_proj",
    "attention.sinks": Rule("self_attn.sinks", bare=True),
    **_compressor("compressor", "self_attn.compressor", "kv_proj", "gate_proj", "position_bias", "kv_norm"),
    **_compressor("indexer", "self_attn.compressor.indexer", "kv_proj", "gate_proj", "position_bias", "kv_norm"),
    "indexer.q": "self_attn.compressor.indexer.q_b_proj",
    "indexer.weights": "self_attn.compressor.indexer.scorer.weights_proj",
    **FUSED_EXPERTS,
    "router_bias": Rule("mlp.gate.e_score_correction_bias", bare=True),
    "router_table": Rule("mlp.gate.tid2eid", bare=True, stored_as=LongIntegers()),
    **swiglu("shared", "mlp.shared_experts"),
    **_connection("attention_streams", "attn_hc."),
    **_connection("moe_streams", "ffn_hc."),
    "attention_norm": "input_layernorm",
}
IN_BRIDGE = BridgeImport(
    config_class="megatron.bridge.models.deepseek.deepseek_v4_config.DeepSeekV4ModelConfig",
    builder="megatron.bridge.models.deepseek.deepseek_v4_config.DeepSeekV4ModelBuilder",
    transformer_class="megatron.bridge.models.deepseek.deepseek_v4_config.DeepSeekV4TransformerConfig",
    layer_keys="hybrid",
).having(
    **dict.fromkeys(("apply_rope_fusion", "bias_dropout_fusion", "persist_layer_norm"), True),
    **dict.fromkeys(("moe_router_num_groups", "cp_comm_type")),
    attention_backend=FLASH_ATTENTION,
    cross_entropy_fusion_impl="te",
    dsa_kernel_backend="none",
    hybrid_stack_spec="megatron.bridge.models.hybrid.hybrid_provider.transformer_engine_hybrid_stack_spec",
    make_vocab_size_divisible_by=1280,
    moe_flex_dispatcher_backend="hybridep",
    moe_flex_dispatcher_num_sms=16,
    moe_router_dtype="fp32",
    moe_router_load_balancing_type="noaux_tc",
    moe_shared_expert_overlap=True,
    moe_token_dispatcher_type="flex",
    mscale_all_dim=1.0,
    seq_length=4096,
)

DEEPSEEK_V4 = Family(
    model_type="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    since=(0, 2),
    bridge=IN_BRIDGE,
    settings={
        **counts(layers=43, hidden=4096, heads=64, head_dim=512, vocab=129280, max_positions=1048576, top_k=6),
        "prediction_layers": Derived(
            "num_nextn_predict_layers", _read_prediction_layers, Key("num_nextn_predict_layers").write
        ),
        "tied": Key("tie_word_embeddings", False),
        "norm_eps": Key("rms_norm_eps", 1e-6),
        "attention_dropout": Key("attention_dropout", 0.0),
        "kv_heads": 1,
        "rope": _rope("main"),
        "compress_rope": _rope("compress"),
        "rotated_dim": Derived("qk_rope_head_dim", _read_rotated_dim, Key("qk_rope_head_dim").write, (SHARE,)),
        "compress_ratios": Derived(
            "compress_ratios",
            _read_ratios,
            lambda ratios, arch: {"compress_ratios": [*ratios, *[0] * arch.prediction_layers]},
            ("layer_types",),
        ),
        "compress_window": Key("sliding_window", 128),
        "compress_top_k": Key("index_topk", 512),
        "compress_index_heads": Key("index_n_heads", 64),
        "compress_index_dim": Key("index_head_dim", 128),
        "query_rank": Key("q_lora_rank", 1024),
        "inner_norm_eps": Derived("rms_norm_eps within attention", lambda config, fields: fields.norm_eps),
        "out_groups": Key("o_groups", 8),
        "out_rank": Key("o_lora_rank", 1024),
        "streams": Key("hc_mult", 4),
        "sinkhorn_steps": Key("hc_sinkhorn_iters", 20),
        "last_mix_eps": Derived("hc_eps beside so large an rms_norm_eps", lambda config, fields: USUAL_EPSILON),
        "activation": Key("hidden_act", "silu", choices={"silu": "silu", "swish": "silu"}),
        "activation_limit": Derived("swiglu_limit", _read_limit, Key("swiglu_limit").write),
        "experts": also_read_as("num_local_experts", Key("n_routed_experts", 256)),
        "expert_layers": EVERY_LAYER,
        "expert_ffn": also_read_as("intermediate_size", Key("moe_intermediate_size", 2048)),
        **dict.fromkeys(("ffn", "shared_ffn"), Derived("width of the shared expert", lambda c, f: f.expert_ffn)),
        "router_score": Key("scoring_func", "sqrtsoftplus", choices={s: s for s in ("sqrtsoftplus", "sigmoid")}),
        "router_bias": True,
        "router_scale": Key("routed_scaling_factor", 1.5),
        "hash_layers": Derived("num_hash_layers", _read_hash_layers, Key("num_hash_layers").write),
        "hash_tokens": Derived("number of tokens in the table of experts", lambda config, fields: fields.vocab),
    },
    only={
        **{f"compress_rates.{kind}": ratio for kind, ratio in RATIOS.items() if ratio},
        **dict.fromkeys(("num_key_value_heads", "n_shared_experts", "n_group", "topk_group"), 1),
        **dict.fromkeys(("attention_bias", "mlp_bias"), False),
        "compress_rate_csa": 4,
        "compress_rate_hca": 128,
        "hc_eps": USUAL_EPSILON,
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",
    },
    inert=("expert_dtype",),  # it says how a quantised release stores them
    noted={"router_aux_loss_coef": 0.001, "router_jitter_noise": 0},
    base="",
    other_bases=("model.",),
    head="head",
    other_heads=("lm_head",),
    modules={"embedding": "embed", **_mix("last_mix", "hc_head_"), "final_norm": "norm"},
    other_modules=({"embedding": "embed_tokens"}, _mix("last_mix", "hc_head.hc_")),
    layers="layers",
    layer={
        "attention_norm": "attn_norm",
        "compressed.q_down": "attn.wq_a",
        "compressed.q_norm": "attn.q_norm",
        "compressed.q_up": "attn.wq_b",
        "compressed.kv": "attn.wkv",
        "compressed.kv_norm": "attn.kv_norm",
        "compressed.out_down": "attn.wo_a",
        "attention.out": "attn.wo_b",
        "attention.sinks": Rule("attn.attn_sink", bare=True),
        **_compressor("compressor", "attn.compressor", "wkv", "wgate", "ape", "norm"),
        **_compressor("indexer", "attn.indexer.compressor", "wkv", "wgate", "ape", "norm"),
        "indexer.q": "attn.indexer.wq_b",
        "indexer.weights": "attn.indexer.weights_proj",
        "moe_norm": "ffn_norm",
        "router": "ffn.gate",
        "router_bias": Rule("ffn.gate.bias", bare=True),
        "router_table": Rule("ffn.gate.tid2eid", bare=True, stored_as=LongIntegers()),
        **{
            f"{role}.{part}": f"ffn.{name}.{stored}"
            for role, name in (("experts", "experts.{expert}"), ("shared", "shared_experts"))
            for part, stored in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
        },
        **_connection("attention_streams", "hc_attn_"),
        **_connection("moe_streams", "hc_ffn_"),
        "prediction.embedding_norm": "enorm",
        "prediction.hidden_norm": "hnorm",
        "prediction.from_embedding": "e_proj",
        "prediction.from_hidden": "h_proj",
        "prediction.final_norm": "norm",
        **_mix("prediction.mix", "hc_head_"),
    },
    # The second is how Megatron-Bridge exports it when it has no source to follow.
    other_layer=(
        {"compressed.kv_norm": "attn.norm"},
        {"indexer.weights": "attn.indexer.scorer.weights_proj"},
        IN_MEMORY,
    ),
    prediction_prefix=lambda depth, module: f"mtp.{depth}.",
    is_copied_unchecked=True,
)
