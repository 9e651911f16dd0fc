"""Megatron's formats, which share a tracker file and a folder for each iteration."""

from streamconv.checkpoints.format import Format, Needs
from streamconv.checkpoints.megatron.iterations import detect

__all__ = ["FORMATS", "detect"]

_PARALLEL = ("tp", "pp", "dp", "vocab_multiple", "extra_vocab")
_STAGES = ("vpp", "first_stage_layers", "last_stage_layers", "pp_layout")
_CORE = (*_PARALLEL, *_STAGES, "ep", "etp", "megatron_impl", "experts", "layer_keys")
_LOADED = "loaded strictly by megatron-core, logits compared with transformers"
FORMATS = (
    Format(
        name="megatron",
        description="Megatron Core, a file for each rank",
        proof=_LOADED,
        reader="megatron.reading",
        writer="megatron.write_ranks",
        options=_CORE,
        needs=Needs(target="megatron", training_state="refused"),
    ),
    Format(
        name="megatron-dist",
        description="Megatron Core torch_dist, which loads at any layout",
        proof=_LOADED,
        reader="megatron.reading",
        writer="megatron.write_dist",
        options=_CORE,
        needs=Needs(target="megatron-dist", training_state="carried"),
    ),
    Format(
        name="megatron-bridge",
        description="torch_dist with a run config, as Megatron-Bridge imports and saves it",
        proof="loaded and exported by Megatron-Bridge, logits compared with transformers",
        reader="megatron.reading",
        writer="megatron.bridge.writing",
        options=(*(name for name in _CORE if name not in ("dp", "megatron_impl")), "hf_class"),
        needs=Needs(target="megatron-bridge", training_state="carried"),
    ),
    Format(
        name="megatron-legacy",
        description="Megatron's former GPT model, as Pai-Megatron-Patch loads it",
        proof="compared with the output of Pai's converter; no release of the model runs on a CPU",
        reader="megatron.reading",
        writer="megatron.write_legacy",
        options=_PARALLEL,
        needs=Needs(target="megatron-legacy", training_state="refused"),
    ),
)
