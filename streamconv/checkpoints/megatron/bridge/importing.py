"""The run config for a model that has none of Megatron-Bridge's: the one that its own import would write."""

import math
from pathlib import Path
from typing import Any

from streamconv.checkpoints.hf import family_choice
from streamconv.checkpoints.megatron import flags, names, output
from streamconv.checkpoints.megatron.bridge import fields
from streamconv.checkpoints.megatron.run_config import TOKENIZER_KEYS
from streamconv.checkpoints.side_files.names import is_vocabulary
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.block import Args
from streamconv.model.family import BridgeImport, Family
from streamconv.model.ignoring import listed
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.settings import flattened
from streamconv.storage import File
from streamconv.tensors import View

TRAINING = "megatron.bridge.training"
INSTEAD = "Give --to megatron-dist, which Megatron-Bridge's training takes as its pretrained_checkpoint."
OF_ANY_IMPORT: Args = {
    **dict.fromkeys(("cross_entropy_loss_fusion", "gradient_accumulation_fusion", "masked_softmax_fusion"), True),
    **dict.fromkeys(("deallocate_pipeline_outputs", "use_cpu_initialization"), True),
    "attention_softmax_in_fp32": False,
}
OF_EXPERTS = {"moe_token_dispatcher_type": "alltoall", "moe_permute_fusion": True}
OF_A_BUILDER = {"rope_scaling_factor": 1.0}
OF_A_PROVIDER = {"perform_initialization": False, "deallocate_pipeline_outputs": False}
# A run of Megatron-LM keeps these, in place of the family's.
OF_THE_RUN = (*flags.OF_THE_RUN, "moe_aux_loss_coeff", "moe_router_dtype", "mtp_loss_scaling_factor")


def family_of(model: Model, job: Job, ledger: Ledger) -> tuple[Family, BridgeImport]:
    """The model's family, and how Bridge imports it. A model that Bridge could not import is refused."""
    run = output.run_of(model)
    if run and (unknown := {key: value for key, value in model.unknown.items() if key in run.args}):
        raise RefusedError(
            f"The run has settings that streamconv does not know, and that a run config would lose: {listed(unknown)}. "
            f"Give --hf-config with the model's folder to vouch for it. Or keep them: {INSTEAD}"
        )
    try:
        family = family_choice.of_model(model, job, ledger)
    except RefusedError as error:
        raise RefusedError(f"Megatron-Bridge imports a model by its family. {error} {INSTEAD}") from None
    if family.bridge is None or names.own_blocks(model.arch):
        raise RefusedError(f"Megatron-Bridge has no import of the family {family.model_type}. {INSTEAD}")
    if not family.bridge.has_converter:
        ledger.notes.append(
            f"Megatron-Bridge loads and trains this model, and has no converter for {family.model_type}. "
            "Export it with streamconv."
        )
    return family, family.bridge.of(model.arch)


def run_config(model: Model, family: Family, facts: BridgeImport, job: Job) -> dict[str, Any]:
    arch, run = model.arch, output.run_of(model)
    config = model.config or family.config(arch)
    origin = job.hf_config or (job.source if model.format == "hf" else None)
    model_id = {"hf_model_id": _for_transformers(origin)} if origin else {}
    section: dict[str, Any] = {"_target_": facts.config_class}
    if facts.builder:
        inner = {"_target_": facts.transformer_class, **dict.fromkeys(facts.inner_fields)}
        section |= {"_builder_": facts.builder, "transformer": inner}
        chosen: Args = OF_ANY_IMPORT | OF_A_BUILDER | {"extra_checkpoint_metadata": model_id or None}
    else:
        chosen = OF_ANY_IMPORT | OF_A_PROVIDER | model_id
    chosen |= OF_EXPERTS if arch.has_experts else {}
    chosen |= {"make_vocab_size_divisible_by": math.gcd(arch.vocab, 128)}
    chosen |= fields.of_model(arch) | fields.of_dtype(model.dtype) | dict(facts.fields)
    chosen |= {
        field: {"_target_": name, **chosen[field]} for field, name in facts.section_classes.items() if chosen[field]
    }
    if facts.layer_keys == "hybrid":
        chosen = {field: value for field, value in chosen.items() if field not in fields.NOT_IN_A_HYBRID}
    if arch.activation not in ("silu", "quick_gelu"):
        chosen["bias_activation_fusion"] = False  # the fused kernels have activations of their own
    flat = flattened(config)
    from_config = {
        "init_method_std": "text_config.initializer_range" if arch.has_tower else "initializer_range",
        **facts.from_config,
    }
    chosen |= {field: flat[key] for field, key in from_config.items() if flat.get(key) is not None}
    if not arch.has_experts:  # as in a DeepSeek that was cut to its dense layers
        chosen = {field: value for field, value in chosen.items() if value is None or not field.startswith("moe_")}
    if run:
        chosen |= {key: run.args[key] for key in OF_THE_RUN if key in run.args}
    return {
        "_target_": f"{TRAINING}.config.ConfigContainer",
        "model": fields.with_fields(section, chosen),
        "checkpoint": {
            "_target_": f"{TRAINING}.config.CheckpointConfig",
            "ckpt_format": "torch_dist",
            "fully_parallel_save": True,
        },
        "tokenizer": tokenizer_section(model),
    }


def tokenizer_section(model: Model) -> Args | None:
    """Names the tokenizer where the source has it, as Bridge does. Its config has no way to name the copy."""
    run = output.run_of(model)
    given = {key: run.args[key] for key in TOKENIZER_KEYS if run.args.get(key)} if run else {}
    for name, content in model.files.items():
        if is_vocabulary(name) and isinstance(content, View) and isinstance(content.source, File):
            folder = _for_transformers(content.source.url.rpartition("/")[0])
            given = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder}
    if given.get("tokenizer_type") == "NullTokenizer":
        given["vocab_size"] = model.arch.vocab
    return {"_target_": f"{TRAINING}.tokenizers.config.TokenizerConfig", **given} if given else None


def _for_transformers(url: str) -> str:
    """The name by which transformers finds a model: its id on the Hub, or its folder."""
    if "://" in url:
        return url.removeprefix("hf://").partition("@")[0]
    path = Path(url).expanduser().absolute()
    return str(path.parent if path.is_file() else path)
