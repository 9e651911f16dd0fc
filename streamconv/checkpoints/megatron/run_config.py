"""`run_config.yaml`, which Megatron-LM and Megatron-Bridge save, read as Megatron's args."""

import re

from streamconv.checkpoints.megatron.saved_args import is_plain, with_new_names
from streamconv.checkpoints.megatron.settings import ACTIVATION, LLAMA3
from streamconv.containers.damage import parsing
from streamconv.containers.documents import read_yaml
from streamconv.errors import RefusedError
from streamconv.model.block import Args
from streamconv.storage import File

RUN_CONFIG = "run_config.yaml"
IN_RUN_CONFIG = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "seq_length": "max_position_embeddings",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
    "bias_activation_fusion": "bias_gelu_fusion",
}

# The classes that build Megatron's plain GPT model from their settings. Others add code that no setting shows, as
# Megatron-Bridge's Gemma scales its embedding.
PLAIN_BUILDERS = (
    r"(Bridge)?GPT(MLA)?ModelConfig|(GPT|KimiK2)Provider\w*|(GPT|MLA|(Code)?Llama(2|3|31|32)?|Mistral(Small3)?"
    r"|Qwen(2|25|3|3MoE)|DeepSeek(V2|V2Lite|V3)?|Moonlight)ModelProvider\w*"
)


def read(file: File, has_hf_config: bool) -> Args:
    """Reads run_config.yaml as Megatron args.

    Megatron-LM nests the transformer's settings within the model's; Bridge has them side by side.
    """
    document = read_yaml(file)
    with parsing(file, "Megatron run config"):
        builder = document["model"].get("_target_", "GPTModelConfig").rpartition(".")[2]
        if not has_hf_config and not re.fullmatch(PLAIN_BUILDERS, builder):
            raise RefusedError(
                f"{file.url} builds its model with {builder:.80}, which may compute more than its settings say. "
                "If it is a model of a family that streamconv knows, give --hf-config with that model's folder."
            )
        model = document["model"] | document["model"].get("transformer", {})
        args = {IN_RUN_CONFIG.get(key, key): value for key, value in model.items() if is_plain(value)}
        function = model.get("activation_func") or {}
        name = function.get("_target_", "gelu").rpartition(".")[2]
        name = "gelu_tanh" if name in ("openai_gelu", "fast_gelu") or function.get("approximate") == "tanh" else name
        gated = bool(model.get("gated_linear_unit"))
        args |= {
            "vocab_size": (document.get("tokenizer") or {}).get("vocab_size"),
            "untie_embeddings_and_output_weights": not model["share_embeddings_and_output_weights"],
            "group_query_attention": model.get("num_query_groups") is not None,
            "swiglu": gated and name != "quick_gelu",
            "quick_geglu": name == "quick_gelu",
            "squared_relu": name == "squared_relu",
            ACTIVATION: None if name in (("silu", "quick_gelu") if gated else ("gelu", "squared_relu")) else name,
        }
        if "old_context_len" in model:  # Megatron-Bridge scales Llama 3.1's rope after it has built the model
            scaling = model.get("low_freq_factor"), model.get("high_freq_factor"), model["old_context_len"]
            if scaling != tuple(LLAMA3.values()):
                raise RefusedError(f"{file.url} scales the rope in a way that Megatron's args cannot express.")
            args |= {"use_rope_scaling": True, "rope_scaling_factor": model["scale_factor"]}
    return with_new_names(args)
