"""Loads a checkpoint strictly into a real GPTModel, built from the transformers config alone, and gives its logits."""

import math
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.consumers import ranks
from tests.consumers.megatron_cpu import shims, strictness

shims.import_megatron()

from megatron.core import dist_checkpointing  # noqa: E402
from megatron.core import parallel_state as mpu  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig  # noqa: E402

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "gelu_new": partial(F.gelu, approximate="tanh"), "silu": F.silu}


def logits(
    hf, checkpoint, ids, tp=1, pp=1, vpp=1, ep=1, etp=None, first_stage_layers=None, last_stage_layers=None, rows=None
):
    """Those of each rank of the last stage."""
    hf, etp = SimpleNamespace(**hf), etp or tp
    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp if vpp > 1 else None,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    stages = {
        "num_layers_in_first_pipeline_stage": first_stage_layers,
        "num_layers_in_last_pipeline_stage": last_stage_layers,
    }

    @torch.no_grad()
    def on_rank():
        shims.install()
        mpu.initialize_model_parallel(**sizes)
        chunks = build(hf, sizes | stages, rows or math.ceil(hf.vocab_size / (128 * tp)) * 128 * tp, vpp)
        shims.poison(chunks)
        _load(checkpoint, chunks, pp, ep)
        return shims.forward(chunks, ids)

    results = ranks.run(pp * math.lcm(tp, etp * ep), on_rank)
    return [result[..., : hf.vocab_size] for result in results if result is not None]


def _describe(hf):
    """Keywords for the TransformerConfig, and for the GPTModel."""
    kind = hf.model_type
    model = {"share_embeddings_and_output_weights": hf.tie_word_embeddings}
    if kind in ("opt", "gpt2"):
        is_opt = kind == "opt"
        config = {
            "num_layers": hf.num_hidden_layers if is_opt else hf.n_layer,
            "hidden_size": hf.hidden_size if is_opt else hf.n_embd,
            "num_attention_heads": hf.num_attention_heads if is_opt else hf.n_head,
            "ffn_hidden_size": hf.ffn_dim if is_opt else hf.n_inner or 4 * hf.n_embd,
            "add_bias_linear": hf.enable_bias if is_opt else True,
            "layernorm_epsilon": 1e-5 if is_opt else hf.layer_norm_epsilon,
            "activation_func": ACTIVATIONS[hf.activation_function],
        }
        return config, model | {"max_sequence_length": hf.max_position_embeddings if is_opt else hf.n_positions}
    rope = hf.rope_parameters
    model |= {"max_sequence_length": hf.max_position_embeddings, "position_embedding_type": "rope"}
    model |= {"rotary_base": rope["rope_theta"]}
    if rope["rope_type"] == "llama3":
        model |= {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    if rope["rope_type"] == "linear":
        model |= {"seq_len_interpolation_factor": rope["factor"]}
    config = {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "num_attention_heads": hf.num_attention_heads,
        "ffn_hidden_size": hf.intermediate_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": ACTIVATIONS[hf.hidden_act],
        "add_bias_linear": getattr(hf, "mlp_bias", False),
        "add_qkv_bias": kind.startswith("qwen2"),
        "qk_layernorm": kind.startswith(("qwen3", "deepseek")),
    }
    if kind == "deepseek_v3":
        return config | _describe_deepseek(hf), model
    config["num_query_groups"] = hf.num_key_value_heads
    config["kv_channels"] = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    if getattr(hf, "sliding_window", None):
        slides = [int(name == "sliding_attention") for name in getattr(hf, "layer_types", ())]
        config |= {"window_size": (hf.sliding_window - 1, 0), "window_attn_skip_freq": slides or None}
    if kind in ("mixtral", "qwen2_moe", "qwen3_moe"):
        dense = getattr(hf, "mlp_only_layers", ())
        config |= {
            "num_moe_experts": getattr(hf, "num_local_experts", None) or hf.num_experts,
            "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", hf.intermediate_size),
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
            "moe_layer_freq": [int(n not in dense) for n in range(hf.num_hidden_layers)] if dense else 1,
            "moe_shared_expert_intermediate_size": getattr(hf, "shared_expert_intermediate_size", None),
            "moe_shared_expert_gate": kind == "qwen2_moe",
        }
    return config, model


def _describe_deepseek(hf):
    rope = hf.rope_parameters
    config = {
        "multi_latent_attention": True,
        "q_lora_rank": hf.q_lora_rank,
        "kv_lora_rank": hf.kv_lora_rank,
        "qk_head_dim": hf.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
        "v_head_dim": hf.v_head_dim,
        "rotary_base": rope["rope_theta"],
        "rope_type": "yarn" if rope["rope_type"] == "yarn" else "rope",
        "rotary_scaling_factor": rope.get("factor", 1),
        "num_moe_experts": hf.n_routed_experts,
        "moe_ffn_hidden_size": hf.moe_intermediate_size,
        "moe_layer_freq": [int(n >= hf.first_k_dense_replace) for n in range(hf.num_hidden_layers)],
        "moe_shared_expert_intermediate_size": hf.n_shared_experts * hf.moe_intermediate_size,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        "moe_router_num_groups": hf.n_group,
        "moe_router_group_topk": hf.topk_group,
        "mtp_num_layers": hf.num_nextn_predict_layers or None,
    }
    shared = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    return config | {name: rope[name] for name in shared if name in rope}


def build(hf, layout, rows, vpp, dtype=torch.float32):
    words, model_words = _describe(hf)
    config = (MLATransformerConfig if "kv_lora_rank" in words else TransformerConfig)(
        **words,
        **layout,
        transformer_impl="local",
        use_cpu_initialization=True,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        moe_grouped_gemm=False,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
    )
    stage, last, chunks = mpu.get_pipeline_model_parallel_rank(), config.pipeline_model_parallel_size - 1, []
    for v in range(vpp):
        where = {"vp_stage": v if vpp > 1 else None}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, config.normalization, **where)
        prediction = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False, **where)
        ends = {"pre_process": (stage, v) == (0, 0), "post_process": (stage, v) == (last, vpp - 1)}
        chunks.append(GPTModel(config, spec, rows, mtp_block_spec=prediction, **ends, **model_words, **where))
    return chunks


def _load(checkpoint, chunks, pp, ep):
    folder = strictness.iteration_folder(checkpoint)
    by_key = {"model": chunks[0]} if len(chunks) == 1 else {f"model{v}": chunk for v, chunk in enumerate(chunks)}
    if strictness.is_torch_dist(checkpoint):
        group = mpu.get_data_parallel_group(with_context_parallel=True)
        request = {key: chunk.sharded_state_dict(metadata={"dp_cp_group": group}) for key, chunk in by_key.items()}
        state, unread, absent = dist_checkpointing.load(request, str(folder), strict="return_all")
        stored = strictness.stored_keys(checkpoint)
        strictness.require_none(absent, strictness.unused(stored, stored - set(unread), strictness.NORM_KEYS))
    else:
        name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
        name += f"_{mpu.get_pipeline_model_parallel_rank():03d}" * (pp > 1)
        name += f"_{mpu.get_expert_model_parallel_rank():03d}" * (ep > 1)
        state = torch.load(folder / name / "model_optim_rng.pt", weights_only=True)
        for key, chunk in by_key.items():
            unknown = (
                "transformer_layer." if any("mtp_model_layer" in n for n in chunk.state_dict()) else "mtp_model_layer."
            )
            state[key] = {name: tensor for name, tensor in state[key].items() if unknown not in name}
    for key, chunk in by_key.items():
        chunk.load_state_dict(state[key], strict=True)
