"""From any Megatron checkpoint to a Model."""

from streamconv.checkpoints import companions
from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.checkpoints.format import Needs
from streamconv.checkpoints.megatron import description, training
from streamconv.checkpoints.megatron.dist_reading import DistFiles
from streamconv.checkpoints.megatron.optimizer import States
from streamconv.checkpoints.megatron.rank_reading import RankFiles
from streamconv.checkpoints.megatron.runs import Run
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, precise_roles


def read(checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
    saved = DistFiles(checkpoint, ledger) if checkpoint.format == "megatron-dist" else RankFiles(checkpoint, ledger)
    if not saved.vocab_rows:
        raise RefusedError(f"{checkpoint.url} has no word embedding, so it is not Megatron's GPT model.")
    args = description.saved_args(saved.common)
    if any(name.endswith("shared_experts.gate_weight") for name in saved.names):
        args.setdefault("moe_shared_expert_gate", True)  # older releases have it in the layer spec alone
    arch, args, config = description.architecture(args, saved.vocab_rows, checkpoint, job, needs, ledger)
    arch, layout, tensors = saved.weights(arch, args)
    ledger.inventory.close("the model in the args")
    if isinstance(saved, DistFiles) and not ledger.problems:
        training.require_one_save(saved, arch, layout, tensors, ledger)
    knows_vocab = bool(args.get("vocab_size") or (config or {}).get("vocab_size"))
    if job.extra_vocab and not knows_vocab:
        ledger.refuse(
            "--extra-vocab must know where the tokens end, and the args have no vocab_size. Give --hf-config."
        )
    if args.get("moe_expert_capacity_factor") and needs.training_state == "left":
        ledger.notes.append("The run dropped tokens beyond moe_expert_capacity_factor. Outside Megatron none are.")
    states: States = {}
    progress = None
    if training.is_wanted(saved, job, needs, ledger) and not ledger.problems:
        with ledger.gathering():
            states, progress = training.read(saved, arch, layout, args, tensors, job, ledger)
    return Model(
        format=saved.format,
        architecture=arch,
        tensors=tensors,
        precise=precise_roles(tensors, arch),
        config=config,
        files=companions.travelling(checkpoint),
        layout=layout.summary(arch),
        native=Run(args | training.counters(checkpoint), layout, checkpoint.iteration, progress, knows_vocab),
        states=states,
    )
