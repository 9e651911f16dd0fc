"""How configs and Megatron's args spell settings, and the guards against those that no setting holds."""

import pytest

from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.settings import dialect_for
from streamconv.errors import RefusedError
from streamconv.families import FAMILIES
from streamconv.families.llama import LLAMA
from streamconv.model.architecture import Rope
from streamconv.model.settings import Key

ARGS = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 48, "vocab_size": 100}
ARGS |= {"max_position_embeddings": 64}
LATENT = {"multi_latent_attention": True}


def read(model_type, **config):
    return FAMILIES[model_type].dialect.read(config, "the config")


def from_args(**args):
    return dialect_of(ARGS | args, ()).read(ARGS | args, "the args")


@pytest.mark.parametrize(
    ("config", "value"), [({}, 7), ({"n": 3}, 3), ({"n": None}, 9), ({"m": 4}, 4), ({"n": 4, "m": 4}, 4)], ids=str
)
def test_a_key_tells_absent_from_null_and_knows_its_aliases(config, value):
    family = LLAMA.variant(settings={"layers": Key("n", 7, null=9, aliases=("m",))})
    assert family.dialect.read(config, "the config").layers == value


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"n": 3, "m": 4}, "n and m disagree"), ({}, "n is missing"), ({"n": "3"}, "n cannot be '3'"), ({"n": 0}, ">= 1")],
)
def test_a_key_that_makes_no_sense_is_named(config, cause):
    with pytest.raises(RefusedError, match=cause):
        LLAMA.variant(settings={"layers": Key("n", aliases=("m",))}).dialect.read(config, "the config")


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "is_causal", False),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_interleaved", True),
        ("mistral", "layer_types", ["full_attention"]),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "rope_interleave", False),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "add_cross_attention", True),
        ("mpt", "logit_scale", 0.5),
        ("mpt", "embedding_fraction", 0.1),
        ("mpt", "attn_config.clip_qkv", 6),
        ("mpt", "attn_config.qk_ln", True),
        ("mpt", "attn_config.alibi_bias_max", 16),
    ],
)
def test_a_config_key_that_changes_the_arithmetic_is_refused(model_type, key, value):
    with pytest.raises(RefusedError, match=f"{key} is "):
        read(model_type, **{key: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hybrid_layer_pattern", "K*"),
        ("experimental_attention_variant", "kda"),
        ("softmax_type", "off-by-one"),
        ("use_mup", True),
        ("mtp_use_repeated_layer", True),
        ("moe_mlp_glu_interleave_size", 2),
        ("softmax_scale", 0.3),
        ("final_logit_softcapping", 30.0),
        ("apply_residual_connection_post_layernorm", True),
        ("retro_add_retriever", True),
        ("vision_pretraining", True),
        ("decoder_num_layers", 2),
        ("hybrid_attention_ratio", 0.1),
        ("enable_hyper_connections", True),
        ("yaml_cfg", "model.yaml"),
        ("window_size", (4, 2)),
    ],
)
def test_an_arg_for_a_layer_that_no_block_knows_is_refused(key, value):
    with pytest.raises(RefusedError, match=f"{key} (is|cannot be) "):
        from_args(**{key: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rotary_interleaved", True),
        ("qk_l2_norm", True),
        ("attn_logit_softcapping", 30.0),
        ("activation_func_tanh_clamp_scale_linear", 2.0),
        ("moe_apply_probs_on_input", True),
        ("moe_router_load_balancing_type", "sinkhorn"),
        ("moe_router_load_balancing_type", ["sinkhorn"]),
        ("moe_router_force_biased", -1.0),
        ("moe_router_force_load_balancing", True),
    ],
)
def test_an_arg_that_changes_only_arithmetic_stays_in_megatron_and_fits_no_family(key, value):
    arch = from_args(num_experts=4, **{key: value})
    assert dialect_for(arch).write(arch)[key] == value
    assert all(family.dialect.cannot_express(arch) for family in FAMILIES.values())
    assert from_args(num_experts=4).differences(arch) == ["extras"]


@pytest.mark.parametrize("attention", [{"position_embedding_type": "yarn"}, LATENT])
def test_yarn_without_an_original_length_has_megatrons(attention):
    rope = from_args(rotary_scaling_factor=4, **attention).rope
    assert rope.scaling["original_max_position_embeddings"] == 4096


def test_yarn_without_its_factor_is_not_taken_for_the_plain_rope():
    with pytest.raises(RefusedError, match="rotary_scaling_factor is missing"):
        from_args(position_embedding_type="yarn")


@pytest.mark.parametrize(
    ("release", "length", "mscale"),
    [({}, 64, 0.707), ({"mscale": 1.0}, 64, 1), ({"mscale": 1.0, "rope_type": None}, 4096, 1)],
    ids=["0.10", "0.11 to 0.13", "0.14"],
)
def test_latent_attention_has_the_yarn_of_the_release_that_saved_it(release, length, mscale):
    scaling = from_args(**LATENT, rotary_scaling_factor=4, use_legacy_models=False, **release).rope.scaling
    assert (scaling["original_max_position_embeddings"], scaling["mscale"]) == (length, mscale)


@pytest.mark.parametrize(
    ("release", "is_legacy"),
    [
        ({}, True),
        ({"use_mcore_models": False}, True),
        ({"use_mcore_models": True}, False),
        ({"deprecated_use_mcore_models": False, "use_legacy_models": True}, True),
        ({"deprecated_use_mcore_models": False, "use_legacy_models": False}, False),
        ({"deprecated_use_mcore_models": False}, False),
    ],
    ids=str,
)
def test_only_the_legacy_model_reads_the_other_gelus(release, is_legacy):
    assert from_args(**release, onnx_safe=True).activation == ("gelu" if is_legacy else "gelu_tanh")
    unfused = from_args(**release, openai_gelu=True, bias_gelu_fusion=False)
    assert unfused.activation == ("gelu_tanh" if is_legacy else "gelu")


@pytest.mark.parametrize(
    ("args", "field", "value"),
    [
        ({}, "tied", True),
        ({}, "norm", "layer"),
        ({}, "norm_eps", 1e-5),
        ({}, "qkv_bias", True),
        ({}, "positions", "learned"),
        ({}, "activation", "gelu_tanh"),
        ({"add_bias_linear": False}, "activation", "gelu"),
        ({"num_query_groups": 2}, "kv_heads", 4),
        ({"num_query_groups": 2, "group_query_attention": True}, "kv_heads", 2),
        ({"window_size": (6, 0)}, "windows", (7, 7)),
        ({"window_size": (6, 0), "window_attn_skip_freq": 2}, "windows", (7, 0)),
        (
            {"use_rope_scaling": True},
            "rope",
            Rope(
                1e4,
                "llama3",
                {"factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192},
            ),
        ),
        ({"moe_router_force_load_balancing": True}, "extras", {}),
        ({"no_rope_freq": 2}, "layers_without_rope", (1,)),
        ({"no_rope_freq": [1, 0]}, "layers_without_rope", (0,)),
        ({"apply_layernorm_1p": True}, "norm_plus_one", True),
        ({"activation_func_clamp_value": 7}, "activation_limit", 7.0),
        ({"glu_linear_offset": 1.0}, "up_offset", 1.0),
        ({"attention_output_gate": True}, "attention_gate", True),
        ({"softmax_type": "learnable"}, "sinks", True),
        ({"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 2}, "delta_layers", (0,)),
        ({"num_experts": 4}, "top_k", 2),
        ({"num_experts": 4}, "expert_ffn", 48),
        ({"num_experts": 4}, "normalise_top_k", True),
        ({"num_experts": 4, "moe_layer_freq": 2}, "expert_layers", (0,)),
        ({"num_experts": 4, "moe_router_score_function": "sigmoid", "moe_router_topk": 1}, "normalise_top_k", False),
        ({"kv_lora_rank": 32}, "kv_rank", 0),
        (LATENT, "kv_rank", 32),
        (LATENT, "head_dim", 128),
        (LATENT, "rope_dim", 64),
        (LATENT, "value_dim", 128),
        (LATENT | {"qk_layernorm": True}, "qk_norm", False),
    ],
)
def test_args_are_read_with_megatrons_defaults(args, field, value):
    assert getattr(from_args(**args), field) == value


@pytest.mark.parametrize(
    ("model_type", "config", "fields"),
    [
        ("llama", {"attention_dropout": 0.3, "max_position_embeddings": 9}, []),
        ("llama", {"rope_theta": 5.0}, ["rope"]),
        ("llama", {"tie_word_embeddings": True}, ["tied"]),
        ("gpt2", {"n_positions": 9}, ["max_positions"]),
        ("mixtral", {"router_aux_loss_coef": 0.5}, []),
        ("qwen3_moe", {"intermediate_size": 9}, []),
        ("qwen3_moe", {"norm_topk_prob": True}, ["normalise_top_k"]),
        ("deepseek_v3", {"intermediate_size": 9}, ["ffn"]),
        ("deepseek_v3", {"topk_group": 2}, ["router_top_groups"]),
        ("deepseek_v3", {"q_lora_rank": None}, ["q_rank"]),
    ],
)
def test_two_models_differ_by_what_bears_on_their_logits(model_type, config, fields):
    usual, other = read(model_type), read(model_type, **config)
    assert usual.differences(other) == other.differences(usual) == fields
