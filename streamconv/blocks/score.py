"""The scores of a reward model or a critic, in place of the logits."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta

from streamconv.blocks.embedding import Embedding
from streamconv.model.architecture import Architecture, linear
from streamconv.model.block import Block, MegatronLayout, Position
from streamconv.model.classifiers import Scored
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule
from streamconv.model.settings import Config, Derived, Key, Settings, unless_usual

# The first two args, and seq_cls, are ms-swift's. Megatron knows none of them, and so rejects them as flags.
TASK, LABELS, BIAS = "task_type", "num_labels", "score_bias"
TASKS: dict[str, Scored] = {"seq_cls": "sequence", "token_cls": "token"}
UNTIED = "untie_embeddings_and_output_weights"
MOST_LABELS = 1 << 20


class Score(Block, frozen=True):
    """A linear with a row for each label. Trainers make it Megatron's output layer, whole on each rank."""

    POSITION = Position.AFTER_LAYERS
    ARGS: ClassVar[Settings] = {
        "scored": Key(TASK, choices=TASKS),
        "labels": Key(LABELS),
        "score_bias": unless_usual(Key(BIAS, False)),
        "tied": Derived(UNTIED, lambda args, fields: False, lambda tied, arch: {UNTIED: True}),
    }

    scored: Scored = ""
    labels: Annotated[int, Meta(ge=0, le=MOST_LABELS)] = 0
    score_bias: bool = False

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return bool(self.scored)

    @classmethod
    def is_in_args(cls, args: Config) -> bool:
        return args.get(TASK) in list(TASKS)

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield from linear("score", self.labels, arch.block(Embedding).width(arch), self.score_bias)

    def summary(self, arch: Architecture) -> str:
        return f"{self.labels:,} {'score' if self.labels == 1 else 'scores'} for each {self.scored}"

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("output_layer", ("score",))

    def megatron_notes(self, arch: Architecture) -> Iterator[str]:
        yield (
            f"The output layer gives {self.summary(arch)}, and no logits. Load it with a trainer that builds such a "
            "layer. Megatron's own scripts reject --task-type in the flags file: without it they would build a "
            "language model."
        )
