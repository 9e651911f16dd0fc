"""Tiny real models. Norms and biases are random too, and no two sizes are equal, so that no mix-up can hide."""

import functools
import json
import math
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.consumers.environments import skip_if_quick

transformers.utils.logging.disable_progress_bar()
torch.set_num_threads(1)

DATA = Path(__file__).parent / "data"
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
DENSE = {
    "vocab_size": 101,
    "hidden_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "intermediate_size": 56,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,  # large enough to show if it is lost
    "rope_theta": 500.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DEEPSEEK = {key: value for key, value in DENSE.items() if key != "head_dim"} | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 20,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 28,
    "num_nextn_predict_layers": 0,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
OPT = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 8, "ffn_dim": 56}
OPT |= {"max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
CONFIGS = {
    "llama": ("llama", DENSE),
    "llama3": (
        "llama",
        DENSE
        | {"rope_scaling": LLAMA3, "rope_theta": 5e5, "max_position_embeddings": 16384, "tie_word_embeddings": True},
    ),
    "llama-biased": (
        "llama",
        DENSE | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", DENSE | {"sliding_window": 5}),
    "qwen2": (
        "qwen2",
        DENSE | {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", DENSE),
    "qwen3-yarn": ("qwen3", DENSE | {"rope_scaling": YARN}),
    "opt": ("opt", OPT),
    "galactica": ("opt", OPT | {"activation_function": "gelu", "enable_bias": False, "tie_word_embeddings": False}),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 24}),
    "gpt2": (
        "gpt2",
        {
            "vocab_size": 101,
            "n_embd": 48,
            "n_layer": 4,
            "n_head": 8,
            "n_inner": 56,
            "n_positions": 64,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "mixtral": ("mixtral", DENSE | {"num_local_experts": 4}),
    "qwen2-moe": ("qwen2_moe", DENSE | EXPERTS | {"shared_expert_intermediate_size": 32, "mlp_only_layers": [1]}),
    "qwen3-moe": ("qwen3_moe", DENSE | EXPERTS | {"num_experts": 12, "norm_topk_prob": True}),
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "moonlight": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "rope_scaling": None}),
    "kimi": (
        "deepseek_v3",
        DEEPSEEK
        | {
            "n_group": 1,
            "topk_group": 1,
            "rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
}
TOKENS = {"pad_token_id": 0}
ROUTED = {key: DEEPSEEK[key] for key in ("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "n_group")}
ROUTED |= {"topk_group": 2, "moe_intermediate_size": 28, "num_nextn_predict_layers": 0, "routed_scaling_factor": 1.5}
DELTA = DENSE | {
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_key_head_dim": 6,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 3,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "partial_rotary_factor": 0.5,
}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}
DEEPSEEK_V2 = {key: value for key, value in DEEPSEEK.items() if key != "num_nextn_predict_layers"}
INDEXED = DEEPSEEK | {"index_topk": 7, "index_head_dim": 16, "index_n_heads": 18}
NEMOTRON = {key: value for key, value in DENSE.items() if key not in ("rms_norm_eps", "rope_theta")} | ROUTED
NEMOTRON |= {"mamba_num_heads": 12, "mamba_head_dim": 6, "n_groups": 4, "ssm_state_size": 5, "chunk_size": 8}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 32, "n_shared_experts": 1}
del NEMOTRON["num_hidden_layers"]
COMPRESSED = {key: value for key, value in DENSE.items() if key != "intermediate_size"} | {
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 20,
    "o_groups": 2,
    "o_lora_rank": 7,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rope_theta": 900.0,
    "sliding_window": 9,
    "index_topk": 5,
    "index_head_dim": 12,
    "index_n_heads": 22,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 2,
    "num_hash_layers": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 28,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192,
    "rope_scaling": YARN | {"original_max_position_embeddings": 128, "beta_fast": 16},
    "num_nextn_predict_layers": 0,
}
NO_HEAD_DIM = {key: value for key, value in DENSE.items() if key != "head_dim"} | {"hidden_size": 64}
TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 28, "num_heads": 2, "patch_size": 2, "out_hidden_size": 40}
TOWER |= {"num_position_embeddings": 9}
IMAGE_TOKENS = {"image_token_id": 101, "video_token_id": 102, "vision_start_token_id": 103, "vision_end_token_id": 104}


def with_tower(text, section, **tower):
    """The tokens of an image come after those of the text."""
    rope = {"rope_type": "default", "mrope_section": section, "mrope_interleaved": True}
    text = text | {"vocab_size": 106, "head_dim": 16, "rope_scaling": rope}
    return {"text_config": text, "vision_config": TOWER | tower} | IMAGE_TOKENS


# Megatron-Bridge has some of Gemma's norms at a fixed epsilon, and its import of Gemma 3 knows one pattern of layers.
GEMMA = {key: value for key, value in DENSE.items() if key not in ("rms_norm_eps", "rope_theta")} | {
    "sliding_window": 5
}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6,
    "query_pre_attn_scalar": 11,
    "rope_theta": 500.0,
    "rope_local_base_freq": 30.0,
}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 2.5}}
# Bridge's import knows one size of image, whose 256 tokens must fit in the window.
SIGLIP = {"hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
GEMMA4 = GEMMA | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4 | KEYS_AS_VALUES | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 24}
# As the E2B has it: an embedding for each layer, and last layers with wider MLPs and no keys or values of their own.
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 108}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_VISION = {"hidden_size": 20, "intermediate_size": 28, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA4_VISION |= {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
GEMMA4_VISION |= {"position_embedding_size": 9}
GEMMA4_AUDIO = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 14}
GEMMA4_AUDIO |= {"subsampling_conv_channels": [8, 6], "conv_kernel_size": 3}
MOONVIT = {"hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 1, "num_attention_heads": 2}
MOONVIT |= {"patch_size": 2, "pos_emb_height": 3, "pos_emb_width": 3}


def with_gemma4_towers(text, audio=None, **vision):
    tokens = {"image_token_id": 101, "video_token_id": 102, "audio_token_id": 103}
    text = text | {"vocab_size": 106, "use_bidirectional_attention": "vision"}
    return {"text_config": text, "vision_config": GEMMA4_VISION | vision, "audio_config": audio} | tokens


# The families of release 0.2. Megatron builds most of them only from 0.21 on, and with Transformer Engine.
NEWER = {
    "glm4": (
        "glm4_moe",
        DENSE | ROUTED | {"n_shared_experts": 1, "head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4-lite": ("glm4_moe_lite", DEEPSEEK | {"rope_scaling": None}),
    "qwen3-next": ("qwen3_next", DELTA | SHARED_EXPERT),
    "qwen3.5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | SHARED_EXPERT),
    "qwen3.5-vl": ("qwen3_5", with_tower(DELTA, [2, 1, 1]) | {"tie_word_embeddings": True}),
    "qwen3.5-vl-moe": ("qwen3_5_moe", with_tower(DELTA | SHARED_EXPERT, [2, 1, 1])),
    "qwen3-vl": ("qwen3_vl", with_tower(DENSE, [4, 2, 2], deepstack_visual_indexes=[0, 1])),
    "qwen3-vl-moe": ("qwen3_vl_moe", with_tower(DENSE | EXPERTS, [4, 2, 2], deepstack_visual_indexes=[1])),
    # Its experts are square, as the released ones are, so that only the logits show a missed transpose.
    "gpt-oss": (
        "gpt_oss",
        DENSE | {"intermediate_size": 40, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    ),
    "deepseek-v3.2": ("deepseek_v32", INDEXED),
    "glm5": ("glm_moe_dsa", INDEXED | {"rope_scaling": None, "indexer_rope_interleave": True}),
    "glm5-shared": (
        "glm_moe_dsa",
        INDEXED | {"rope_scaling": None, "indexer_rope_interleave": True, "indexer_types": ["full", "shared"] * 2},
    ),
    "deepseek-v4": ("deepseek_v4", COMPRESSED),
    "nemotron": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*EM"}),
    "nemotron-latent": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 20}),
    "minimax": (
        "minimax_m2",
        DENSE | {"head_dim": 12, "rotary_dim": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "olmoe": ("olmoe", NO_HEAD_DIM | {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 8}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-vl": (
        "gemma3",
        {
            "text_config": GEMMA3 | {"vocab_size": 106, "sliding_window": 256},
            "vision_config": SIGLIP,
            "image_token_index": 101,
        },
    ),
    "gemma4": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-vl-moe": ("gemma4", with_gemma4_towers(GEMMA4_MOE, standardize=True)),
    "gemma4-vl-small": ("gemma4", with_gemma4_towers(GEMMA4_SMALL, GEMMA4_AUDIO, use_clipped_linears=True)),
    "kimi-vl": (
        "kimi_k25",
        {
            "text_config": CONFIGS["kimi"][1] | {"vocab_size": 106},
            "vision_config": MOONVIT,
            "projection_hidden_size": 16,
        }
        | {"tie_word_embeddings": False}
        | IMAGE_TOKENS,
    ),
    "phi3": ("phi3", NO_HEAD_DIM | TOKENS | {"partial_rotary_factor": 0.75, "sliding_window": 9}),
    "smollm3": ("smollm3", DENSE | TOKENS | {"no_rope_layer_interval": 2}),
    "seed-oss": ("seed_oss", DENSE),
    "ministral": (
        "ministral",
        DENSE | {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"] * 2},
    ),
    "deepseek-v2": ("deepseek_v2", DEEPSEEK_V2 | {"routed_scaling_factor": 1.5}),
    "deepseek-v2-lite": ("deepseek_v2", DEEPSEEK_V2 | {"q_lora_rank": None}),
}
# Megatron takes no MPT, and tests of Megatron walk CONFIGS.
MPT = {"vocab_size": 101, "d_model": 40, "n_layers": 3, "n_heads": 4, "max_seq_len": 64}
ALL_CONFIGS = CONFIGS | NEWER | {"mpt": ("mpt", MPT)}
# Near 0, these would hide what comes before them.
MEANS = {"layer_scalar": 1.0, "router.scale": 1.0, "per_expert_scale": 1.0, "std_scale": 1.0}
MEANS |= {"input_min": -2.0, "output_min": -2.0, "input_max": 2.0, "output_max": 2.0}
_scratch = tempfile.TemporaryDirectory(prefix="models")


@dataclass(frozen=True)
class Reference:
    """A Hugging Face folder, its config with every default filled in, and what transformers computes from it."""

    path: Path
    config: dict
    ids: np.ndarray
    logits: np.ndarray

    def gap(self, logits):
        """NaN counts as far."""
        found = np.stack(logits if isinstance(logits, list) else [logits])[..., : self.logits.shape[-1]]
        return float(np.nan_to_num(np.abs(found - self.logits), nan=np.inf).max())

    def copy(self, folder, **config):
        shutil.copytree(self.path, folder)
        edit_config(folder, **config)
        return folder


def auto_class(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def table_of_experts(shape, experts):
    """For each token some experts, none of them twice."""
    tokens, count = shape
    return torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).argsort()[:, :count]


def build(name, **changes):
    kind, settings = ALL_CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings | changes)))
    model = auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("tid2eid"):
                tensor.copy_(table_of_experts(tensor.shape, config.n_routed_experts))
                continue
            is_norm = tensor.ndim == 1 and key.endswith("weight")
            mean = next((mean for ending, mean in MEANS.items() if key.endswith(f".{ending}")), 0.0)
            tensor.normal_(1.0 if is_norm else mean, 0.2, generator=generator)
    return model


@functools.cache
def tiny(name):
    build(name).save_pretrained(path := Path(_scratch.name, name))
    if ALL_CONFIGS[name][0] == "deepseek_v4":
        edit_weights(path, with_released_names)
    if name == "gemma3-vl":  # the released models have the names that transformers 4 gave the tower
        edit_weights(path, lambda tensors: {k.replace("tower.", "tower.vision_model."): t for k, t in tensors.items()})
    return reference(path)


def with_released_names(tensors):
    """transformers saves DeepSeek-V4 under names that differ from the release's, which alone Megatron-Bridge takes."""
    for saved, released in ("model.", ""), ("_tokens.", "."), ("hc_head.hc", "hc_head"), ("attn.norm", "attn.kv_norm"):
        tensors = {name.replace(saved, released): tensor for name, tensor in tensors.items()}
    return tensors


def with_prediction_layer(folder):
    """Saves the tiny DeepSeek with a multi-token prediction layer, which transformers does not build, as layer 4."""
    tiny("deepseek").copy(folder, num_nextn_predict_layers=1)
    generator = torch.Generator().manual_seed(0)

    def add_layer(tensors):
        layer = {name.removeprefix("model.layers.3."): t + 1 for name, t in tensors.items() if "layers.3." in name}
        for norm in "enorm", "hnorm", "shared_head.norm":
            layer[f"{norm}.weight"] = torch.rand(40, generator=generator)
        layer["eh_proj.weight"] = torch.rand(40, 80, generator=generator)
        layer["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        layer["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors.update({f"model.layers.4.{name}": tensor for name, tensor in layer.items()})

    edit_weights(folder, add_layer)
    return folder


@functools.cache
def real(name):
    from huggingface_hub import snapshot_download

    skip_if_quick()
    return reference(
        Path(snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"], ignore_patterns="onnx/*"))
    )


def reference(path):
    config = transformers.AutoConfig.from_pretrained(path)
    tokens = getattr(config, "image_token_id", None) or config.vocab_size
    length = 160 if config.model_type == "deepseek_v4" else 24  # past its longest summary
    ids = np.random.RandomState(0).randint(tokens, size=(2, length))
    ids[0, :2] = 0, tokens - 1
    return Reference(path, config.to_dict(), ids, logits_of(path, ids))


def logits_of(path, ids, **images):
    """transformers must find no key missing, unused or of another shape."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = auto_class(transformers.AutoConfig.from_pretrained(path)).from_pretrained(path, **options)
    assert not any(loading.values()), loading
    ids = torch.from_numpy(ids)
    with torch.no_grad():
        return model.eval()(ids, attention_mask=torch.ones_like(ids), **images).logits.numpy()


def world(layout):
    """The fewest ranks that run a Megatron layout."""
    tp = layout.get("tp", 1)
    return layout.get("pp", 1) * math.lcm(tp, layout.get("etp", tp) * layout.get("ep", 1))


def label(value):
    """A layout's part of a test's id."""
    if not isinstance(value, dict):
        return None
    return "-".join(f"{key}{size}" for key, size in value.items()) or "whole"


def weights(folder):
    return {name: t for file in sorted(Path(folder).glob("model*.safetensors")) for name, t in load_file(file).items()}


def edit_weights(folder, change):
    """`change` gets the state dict, and edits it or returns another."""
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    """An Ellipsis removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def contents(folder, manifest=False):
    """Every file's bytes."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in files if manifest or p.name != "streamconv.json"}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def stored_logits(path, key="logits"):
    stored = load_file(path)
    return Reference(path, {}, stored["input_ids"].numpy(), stored[key].float().numpy())


def resave(folder, change=dict, name="model.safetensors", **options):
    """As one file, with `change` applied to the state dict."""
    state = change({key: tensor.clone() for key, tensor in weights(folder).items()})
    for path in folder.glob("model*"):
        path.unlink()
    save_file(state, folder / name) if name.endswith("safetensors") else torch.save(state, folder / name, **options)
    return folder
