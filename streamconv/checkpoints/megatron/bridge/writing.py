"""From a Model to the folder that Megatron-Bridge imports or saves."""

import struct
from typing import Any

import yaml
from msgspec.structs import replace

from streamconv.blocks.score import Score
from streamconv.checkpoints.format import Written
from streamconv.checkpoints.megatron import output, write_dist
from streamconv.checkpoints.megatron.bridge import importing, updating
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.checkpoints.megatron.run_config import RUN_CONFIG, model_fields
from streamconv.checkpoints.megatron.training import COUNTERS, TRAIN_STATE
from streamconv.checkpoints.side_files.gathering import SAVED_TOKENIZER
from streamconv.checkpoints.side_files.layout_files import LATEST_TRAIN_STATE
from streamconv.checkpoints.side_files.names import is_of_tokenizer
from streamconv.containers import torch_save
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.plans import OutputFile
from streamconv.tensors import DType, literal, whole_file
from streamconv.transforms.positions import with_position_padding


class BridgeOutput(output.Output):
    """Bridge has no `release`, and saves no args."""

    def __init__(self, model: Model, job: Job, ledger: Ledger, layer_keys: str) -> None:
        """`layer_keys` are those of the model that Bridge builds. A run may have others of the same kind of model."""
        run, is_hybrid = output.run_of(model), layer_keys == "hybrid"
        if job.layer_keys and (job.layer_keys == "hybrid") != is_hybrid:
            built, keys = ("HybridModel", "hybrid") if is_hybrid else ("GPTModel", "separate")
            raise RefusedError(
                f"Megatron-Bridge builds this family as a {built}. Give --layer-keys {keys}, or --to megatron-dist."
            )
        if run and run.layout.is_hybrid != is_hybrid and not job.layer_keys:
            job = replace(job, layer_keys="hybrid" if is_hybrid else "separate")
        layout = output.layout_for(model, job, ledger, None if run else Layout(layer_keys=layer_keys))
        super().__init__(with_position_padding(model, 0, ledger), layout, job, ledger, "torch_dist")
        self.iteration = self.iteration or 0

    def common_state(self) -> dict[str, Any]:
        return {key: value for key, value in super().common_state().items() if key != "args"}


def write(model: Model, job: Job, ledger: Ledger) -> Written:
    if model.arch.block(Score).scored:
        raise RefusedError("Megatron-Bridge's config cannot express a reward model's head. Give --to megatron-dist.")
    run = output.run_of(model)
    if run and run.bridge:
        out = BridgeOutput(model, job, ledger, run.layout.layer_keys)
        document = updating.with_changed_model(run.bridge.run_config, out, job)
        if job.tokenizer:
            document["tokenizer"] = importing.tokenizer_section(model)
    else:
        family, facts = importing.family_of(model, job, ledger)
        out = BridgeOutput(model, job, ledger, facts.layer_keys)
        document = importing.run_config(model, family, facts, job)
    document = updating.for_output(document, out, job)
    out.vocab_rows = _rows_in_bridge(document, out.layout.tp)
    files = [
        *write_dist.iteration_files(out),
        OutputFile.of(f"{out.folder}/{RUN_CONFIG}", yaml.safe_dump(document).encode()),
        *_side_files(out),
        _train_state(f"{out.folder}/{TRAIN_STATE}", out),
        _train_state(LATEST_TRAIN_STATE, out),
    ]
    if run and run.progress and not run.progress.is_distributed:
        ledger.notes.append("The run has the plain optimizer. Resume with optimizer.use_distributed_optimizer=False.")
    setting = "load" if model.states else "pretrained_checkpoint"
    return out.with_tracker(files, f"In Megatron-Bridge, set checkpoint.{setting} to {{DST}}.")


def _rows_in_bridge(document: dict[str, Any], tp: int) -> int:
    fields = model_fields(document)
    step = fields["make_vocab_size_divisible_by"]
    if not updating.always_pads(fields):
        step = step * tp if fields["should_pad_vocab"] else 1
    return int(fields["vocab_size"] + -fields["vocab_size"] % step)


def _side_files(out: output.Output) -> list[OutputFile]:
    """The tokenizer goes into the iteration. Remote code may be its or the model's, and so goes to both places."""
    files = out.side_files()
    saved = [file for file in files if is_of_tokenizer(file.path)]
    if saved:
        saved += [file for file in files if file.path.endswith(".py")]
    return [
        *(file for file in files if not is_of_tokenizer(file.path)),
        *(replace(file, path=f"{out.folder}/{SAVED_TOKENIZER}/{file.path}") for file in saved),
    ]


def _train_state(path: str, out: output.Output) -> OutputFile:
    run = out.run
    if run and run.bridge and run.bridge.train_state:
        return OutputFile.of(path, whole_file(run.bridge.train_state))
    counts = {"step": out.iteration} | {name: out.args.get(name) or 0 for name in COUNTERS}
    state = {name: literal(struct.pack("<q", int(count or 0)), DType.I64).select(0) for name, count in counts.items()}
    operations = run.progress.beside.get("num_floating_point_operations_so_far") if run and run.progress else 0
    total = struct.pack("<d", operations if isinstance(operations, int | float) else 0)
    state["floating_point_operations_so_far"] = literal(total, DType.F64).select(0)
    return OutputFile(path, torch_save.lay_out(state))
