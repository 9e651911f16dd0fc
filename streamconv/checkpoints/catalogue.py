"""Every format: what it is, which options it takes, and how it is proved. Its code is imported when it is used."""

import importlib
from collections.abc import Callable
from typing import cast

from msgspec import Struct

from streamconv.checkpoints.locating import Checkpoint
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.plans import OutputFile


class Written(Struct, frozen=True):
    """`entry` is the file that loaders open first. `advice` is for the closing summary, with {DST} for the folder."""

    files: list[OutputFile]
    entry: str
    layout: dict[str, object]
    advice: str = ""


Reader = Callable[[Checkpoint, Job, Ledger], Model]
Writer = Callable[[Model, Job, Ledger], Written]


class Format(Struct, frozen=True, kw_only=True):
    name: str
    description: str
    proof: str
    families: tuple[str, ...]
    reader: str = ""
    writer: str = ""
    options: tuple[str, ...] = ()
    takes_others: bool = True  # a user's own family, or a model that names none

    def read(self, checkpoint: Checkpoint, job: Job, ledger: Ledger) -> Model:
        return cast(Reader, importlib.import_module(f"streamconv.checkpoints.{self.reader}").read)(
            checkpoint, job, ledger
        )

    def write(self, model: Model, job: Job, ledger: Ledger) -> Written:
        return cast(Writer, importlib.import_module(f"streamconv.checkpoints.{self.writer}").write)(model, job, ledger)


_PARALLEL = ("tp", "pp", "dp", "vocab_multiple", "extra_vocab")
_MCORE = (*_PARALLEL, "vpp", "ep", "etp", "first_stage_layers", "last_stage_layers", "megatron_impl", "experts")
_MCORE_FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("deepseek_v3", "kimi_k2", "opt", "gpt2"),
)

FORMATS = {
    format.name: format
    for format in (
        Format(
            name="hf",
            description="Hugging Face safetensors (.bin is read too)",
            proof="loaded by transformers with no missing or unused key, logits compared",
            families=("any",),
            reader="hf.reading",
            writer="hf.writing",
            options=("max_shard_size", "hf_class", "config_only"),
        ),
        *(
            Format(
                name=name,
                description=description,
                proof="loaded strictly by megatron-core, logits compared with transformers",
                families=_MCORE_FAMILIES,
                reader="megatron.reading",
                writer="megatron.writing",
                options=_MCORE,
            )
            for name, description in (
                ("megatron", "Megatron Core, a file for each rank"),
                ("megatron-dist", "Megatron Core torch_dist, which loads at any layout"),
            )
        ),
        Format(
            name="megatron-legacy",
            description="Megatron's former GPT model, as Pai-Megatron-Patch loads it",
            proof="compared with the output of Pai's converter; no release of the model runs on a CPU",
            families=("opt", "gpt2"),
            reader="megatron.reading",
            writer="megatron.writing",
            options=_PARALLEL,
        ),
        Format(
            name="flash-attn",
            description="the state dict and GPT2Config of flash-attention's GPTLMHeadModel",
            proof="loaded strictly by flash-attn, whole and on TP ranks, logits compared with transformers",
            families=("opt", "gpt2"),
            writer="flash_attn",
            options=("tp", "vocab_multiple", "max_shard_size", "config_only"),
            takes_others=False,
        ),
        *(
            Format(
                name=f"cerebras-{release}",
                description=f"HDF5 and params.yaml for Cerebras Model Zoo {release}",
                proof="read by cerebras.pytorch, and compared with the output of the vendor's converter",
                families=("mpt",),
                reader="cerebras.reading",
                writer="cerebras.writing",
                options=("config_only",),
                takes_others=False,
            )
            for release in ("2.0", "2.1", "2.2")
        ),
        Format(
            name="dcp",
            description="PyTorch's distributed checkpoint with Hugging Face names, as FSDP saves it",
            proof="saved by real FSDP and DTensor ranks, logits compared with transformers",
            families=("any",),
            reader="fsdp",
        ),
        Format(
            name="mega",
            description="the original MEGA masked language model; converts to hf only",
            proof="loaded by transformers 4.57, logits compared with the original's",
            families=("mega",),
            reader="mega",
        ),
    )
}
