"""The declaration of a format. Its reader and writer are imported only when they are used."""

import importlib
from collections.abc import Callable
from typing import Literal, cast

from msgspec import Struct

from streamconv.checkpoints.checkpoint import Checkpoint
from streamconv.families import FAMILIES
from streamconv.job import Job
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.plans import OutputFile


class Needs(Struct, frozen=True, kw_only=True):
    """What a target asks of a reader. That is all that a reader knows of it.

    Tensors go by role, or may keep their Hugging Face names, quantised too. "shown" is for `inspect` and `diff`: by
    role where that can be, and else by name. `training_state` and `pinned_args` are Megatron's.
    """

    target: str = ""  # for messages
    tensors: Literal["by role", "by name", "shown"] = "by role"
    training_state: Literal["carried", "refused", "left", "compared"] = "left"
    pinned_args: Literal["refused", "compared"] = "refused"

    @property
    def keeps_args(self) -> bool:
        """Whether the target is Megatron's, and so keeps a run's args."""
        return self.training_state in ("carried", "refused")

    @property
    def translates_args(self) -> bool:
        """Whether a run's model leaves Megatron, and with it any arg that no setting holds."""
        return self.tensors != "shown" and not self.keeps_args


SHOWN = Needs(tensors="shown")


class Written(Struct, frozen=True):
    """What a writer returns: the output's files and their layout.

    `entry` is the file that loaders open first. `advice` is for the closing summary, with {DST} for the folder.
    """

    files: list[OutputFile]
    entry: str
    layout: dict[str, object]
    advice: str = ""


Reader = Callable[[Checkpoint, Job, Needs, Ledger], Model]
Writer = Callable[[Model, Job, Ledger], Written]


class Format(Struct, frozen=True, kw_only=True):
    """A checkpoint format, with the families and options that it supports.

    `reader` and `writer` are modules within `streamconv.checkpoints`, if it is read and written.
    """

    name: str
    description: str
    proof: str
    families: tuple[str, ...] = ()  # for a format that the families do not name themselves
    reader: str = ""
    writer: str = ""
    options: tuple[str, ...] = ()
    takes_others: bool = True  # a user's own family, or a model that names none
    needs: Needs = Needs()

    def takes(self, model_type: str) -> bool:
        if self.families:
            return model_type in self.families or "any" in self.families
        return model_type in FAMILIES and FAMILIES[model_type].is_proved_in(self.name)

    def all_families(self) -> tuple[str, ...]:
        return self.families or tuple(filter(self.takes, FAMILIES))

    def read(self, checkpoint: Checkpoint, job: Job, needs: Needs, ledger: Ledger) -> Model:
        read = cast(Reader, importlib.import_module(f"streamconv.checkpoints.{self.reader}").read)
        return read(checkpoint, job, needs, ledger)

    def write(self, model: Model, job: Job, ledger: Ledger) -> Written:
        write = cast(Writer, importlib.import_module(f"streamconv.checkpoints.{self.writer}").write)
        return write(model, job, ledger)
