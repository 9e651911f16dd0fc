"""What the outputs in all of Megatron's formats share: the layout, the args, the tracker and the flags."""

from typing import Any

from streamconv.blocks.moe import Moe, expert_layers
from streamconv.checkpoints import companions
from streamconv.checkpoints.format import Written
from streamconv.checkpoints.megatron import default_args, flags, hybrid, layer_keys, names, runs, settings, shifts
from streamconv.checkpoints.megatron.iterations import TRACKER, folder_of
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.checkpoints.megatron.layout_choice import chosen
from streamconv.checkpoints.megatron.runs import Run
from streamconv.containers.pickles import Global, Record
from streamconv.job import Job
from streamconv.model.block import Args
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, with_dtype
from streamconv.model.ways_on import require_expressible
from streamconv.plans import OutputFile
from streamconv.tensors import DType

CHECKPOINT_VERSION = 3.0
# The args that belong to the source's layout or to the process that saved it.
OUTDATED = {
    *("rank", "local_rank", "world_size", "batch_parallel_size", "save", "load", "model_parallel_size"),
    *("transformer_pipeline_model_parallel_size", "pipeline_model_parallel_layout", "sequence_parallel"),
    *("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank", "use_dist_ckpt"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split", "use_legacy_models"),
    *("tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards", "orig_vocab_size", "spec"),
    "rope_scaling",  # ms-swift's, which Megatron's own args now say
    *(hybrid.SAVED_PATTERN, hybrid.STACK_SPEC),
}


def run_of(model: Model) -> Run | None:
    return model.native if isinstance(model.native, Run) else None


def layout_for(model: Model, job: Job, ledger: Ledger, inherited: Layout | None = None) -> Layout:
    """Chooses the output's layout, and refuses a model or a layout that Megatron cannot have.

    `inherited` stands in for a source run's layout.
    """
    arch, run = model.arch, run_of(model)
    with ledger.gathering():
        require_expressible(arch, model.dialect, settings.dialect_for(arch), "Megatron")
        if job.to != "megatron-bridge":
            ledger.problems += [
                f"Only Megatron-Bridge builds this model's {block.ONLY_IN_BRIDGE}. Give --to megatron-bridge."
                for block in arch.used
                if block.ONLY_IN_BRIDGE
            ]
        ledger.notes += [note for block in arch.used for note in block.megatron_notes(arch)]
    layout = chosen(job, arch, inherited or (run.layout if run else None), ledger.notes)
    ledger.stop_if_refused()
    return layout


class Output:
    """The args and the files that every Megatron writer needs.

    `own_args` describe the output, and are its flags too. `args` has those of the source's run as well.
    """

    def __init__(
        self, model: Model, layout: Layout, job: Job, ledger: Ledger, ckpt_format: str, more: Args | None = None
    ) -> None:
        self.layout, self.ledger, self.run = layout, ledger, run_of(model)
        self.model, self.originals = shifts.as_stored(model, self.run.originals if self.run else None)
        self.iteration = model.iteration
        self.vocab_rows = self._padded_vocab(job)
        self.own_args = self._model_args() | (more or {}) | self._checkpoint_args(ckpt_format)
        kept = {key: value for key, value in self.run.args.items() if key not in OUTDATED} if self.run else {}
        self.args = kept | self.own_args
        if ckpt_format == "torch_dist":
            self.args = default_args.completed(self.args)
        if blocks := names.own_blocks(model.arch):
            self.args[settings.OWN_BLOCKS] = blocks
        if self.run and self.run.progress:
            self.args["use_distributed_optimizer"] = self.run.progress.is_distributed

    @property
    def folder(self) -> str:
        return folder_of(self.iteration)

    def common_state(self) -> dict[str, Any]:
        """What every rank saves beside its tensors."""
        common: dict[str, Any] = {
            "args": Record.instance("argparse", "Namespace", self.args),
            "checkpoint_version": CHECKPOINT_VERSION,
            "iteration": self.iteration or 0,
        }
        if self.originals:
            common[shifts.ORIGINALS] = self.originals
        if self.run and self.run.progress:
            common |= runs.common_state(self.run.progress, self.model.arch, self.layout, self.ledger)
        return common

    def written(self, weights: list[OutputFile], more_flags: Args | None = None) -> Written:
        """The whole output, with its flags file."""
        if self.run and self.run.bridge:
            self.ledger.notes.append(
                "Megatron-Bridge's run config becomes Megatron-LM's args and flags. "
                "To go on in Megatron-Bridge, give --to megatron-bridge, which keeps it."
            )
        launch_files, advice = flags.files(
            self.model, self.args, self.own_args | (more_flags or {}), self.iteration, self.ledger
        )
        return self.with_tracker([*weights, *self.side_files(), *launch_files], advice)

    def side_files(self) -> list[OutputFile]:
        model = self.model
        return companions.output_files(model, model.config and with_dtype(model.config, model.dtype))

    def with_tracker(self, files: list[OutputFile], advice: str) -> Written:
        tracker = OutputFile.of(TRACKER, b"release" if self.iteration is None else b"%d" % self.iteration)
        shown = self.layout.summary(self.model.arch) | {"vocab_rows": self.vocab_rows}
        return Written([*files, tracker], TRACKER, shown, advice)

    def _padded_vocab(self, job: Job) -> int:
        """The number of vocabulary rows in the output, padding included.

        A run's padding rows were trained with the rest, so their number stays unless the ranks cannot share it.
        """
        layout, rows = self.layout, self.model.vocab_rows
        if self.run:
            pinned = self.run.args.get("padded_vocab_size")  # torch_dist may store fewer rows than its run had
            rows = max(rows, pinned if type(pinned) is int and pinned < rows + (1 << 20) else 0)
            has_outgrown_padding = job.extra_vocab and rows == self.model.arch.vocab
            if not job.vocab_multiple and rows % layout.tp == 0 and not has_outgrown_padding:
                return rows
        padded = rows + -rows % (layout.vocab_multiple * layout.tp)
        if self.run and padded > rows and not job.extra_vocab:
            self.ledger.notes.append(
                f"The vocabulary is padded further, to {padded:,} rows. They enter the softmax, so the loss moves."
            )
        return padded

    def _model_args(self) -> Args:
        arch, run = self.model.arch, self.run
        args = settings.dialect_for(arch).write(arch) | self.layout.args()
        if run and arch.has_experts and expert_layers(run.args, arch.layers) == arch.block(Moe).expert_layers:
            args |= {key: run.args[key] for key in ("moe_layer_freq", "moe_aux_loss_coeff") if key in run.args}
        if run and not run.knows_vocab:
            args["vocab_size"] = None
        return layer_keys.with_layer_args(args, run.args if run else {}, arch, self.layout)

    def _checkpoint_args(self, ckpt_format: str) -> Args:
        dtype = self.model.dtype
        return {
            "padded_vocab_size": self.vocab_rows,
            "add_position_embedding": self.run.args.get("add_position_embedding", True) if self.run else True,
            "params_dtype": Global("torch", dtype.value),
            "bf16": dtype is DType.BF16,
            "fp16": dtype is DType.F16,
            "ckpt_format": ckpt_format,
            "no_save_optim": not self.model.states,
            "no_save_rng": True,
        }
