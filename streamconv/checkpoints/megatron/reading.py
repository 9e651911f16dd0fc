"""From any Megatron checkpoint to a Model."""

from fnmatch import fnmatchcase
from typing import Any

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.megatron import hybrid, names, run_config, shifts, training, vocabulary
from streamconv.checkpoints.megatron.description import Stored, described
from streamconv.checkpoints.megatron.dist_reading import DistFiles
from streamconv.checkpoints.megatron.optimizer import States
from streamconv.checkpoints.megatron.rank_reading import RankFiles
from streamconv.checkpoints.megatron.runs import BridgeSave, Run
from streamconv.checkpoints.megatron.saved_args import opaque_args, saved_args
from streamconv.checkpoints.megatron.score_heads import OutputLayer
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, precise_roles


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    saved = DistFiles(checkpoint, ledger) if checkpoint.format == "megatron-dist" else RankFiles(checkpoint, ledger)
    try:
        return _model(saved, job, needs, ledger)
    except RefusedError as error:
        if needs.tensors != "shown":
            raise
        ledger.problems += error.problems
        ledger.notes.append("Its model is not understood, so its tensors are counted as they are stored.")
        return Model(format=saved.format, carried=saved.as_stored(), has_training_state=saved.has_optimizer)


def _model(saved: DistFiles | RankFiles, job: Job, needs: Needs, ledger: Ledger) -> Model:
    checkpoint = saved.checkpoint
    if not saved.vocab_rows:
        raise RefusedError(f"{checkpoint.url} has no word embedding, so it is not Megatron's GPT model.")
    args = saved_args(saved.common)
    if args and any(name.endswith("shared_experts.gate_weight") for name in saved.names):
        args.setdefault("moe_shared_expert_gate", True)  # older releases have it in the layer spec alone
    output_layer = OutputLayer(saved.rows_of(names.HEAD), names.HEAD_BIAS in saved.names)
    predictions = [name for name in saved.names if name.startswith("mtp.")]
    drops_predictions = bool(predictions) and all(any(fnmatchcase(n, glob) for glob in job.drop) for n in predictions)
    stored = Stored(saved.vocab_rows, output_layer, saved.has_tower, bool(predictions), drops_predictions)
    found = described(args, opaque_args(saved.common), stored, checkpoint, job, needs, ledger)
    args, knows_vocab = vocabulary.restated(found.args, found.architecture.vocab), found.knows_vocab
    hybrid.require_same_layers(found.architecture, args)
    arch, layout, tensors = saved.weights(found.architecture, args)
    ledger.inventory.close("the model in the args")
    if isinstance(saved, DistFiles) and not ledger.problems:
        training.require_one_save(saved, arch, layout, tensors, ledger)
    if job.extra_vocab and not knows_vocab:
        ledger.refuse(
            "--extra-vocab must know where the tokens end, and the run does not say. "
            "Give --hf-config, or --set vocab_size=N."
        )
    caveats = tuple(note for block in arch.used for note in block.export_notes(arch, args))
    if needs.translates_args:
        ledger.notes += caveats
    states: States = {}
    progress = None
    if training.is_wanted(saved, job, needs, ledger) and not ledger.problems:
        with ledger.gathering():
            states, progress = training.read(saved, arch, layout, args, tensors, job)
    bridge = _bridge_save(checkpoint) if isinstance(saved, DistFiles) else None
    originals = shifts.originals_in(saved.common, tensors, arch)
    args |= training.counters(checkpoint)
    run = Run(args, layout, training.iteration(saved), progress, knows_vocab, bridge, originals)
    compared: dict[str, Any] = {}
    if progress and needs.training_state == "compared":
        states, compared = training.to_compare(states, run)
    elif progress:
        states = training.to_carry(states, tensors, ledger)
    return Model(
        format="megatron-bridge" if bridge else saved.format,
        iteration=run.iteration,
        architecture=arch,
        tensors=shifts.as_meant(tensors, arch, {} if needs.keeps_args else originals),  # a reshard undoes the shift
        precise=precise_roles(tensors, arch),
        config=found.config,
        dialect=found.dialect,
        unknown=found.unknown,
        vouched=found.vouched,
        caveats=caveats,
        files=companions.travelling(checkpoint),
        bridge_class=str(bridge.run_config["model"].get("_target_")) if bridge else "",
        layout=layout.summary(arch),
        native=run,
        states=states,
        has_training_state=saved.has_optimizer,
        progress=compared,
    )


def _bridge_save(checkpoint: Checkpoint) -> BridgeSave | None:
    document = run_config.of_bridge(checkpoint.files.get(run_config.RUN_CONFIG))
    return BridgeSave(document, checkpoint.files.get(training.TRAIN_STATE)) if document else None
