"""The embedding of tokens, and of learned positions."""

from collections.abc import Collection, Iterator

from streamconv.model.architecture import Architecture, SizeOrZero
from streamconv.model.block import Block, MegatronLayout, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule


class Embedding(Block, frozen=True):
    POSITION = Position.BEFORE_LAYERS

    position_padding: SizeOrZero = 0  # rows before the first position, which only padding tokens look up
    embedding_dim: SizeOrZero = 0  # if not 0, the embedding has this width and is projected to `hidden` and back
    embedding_dropout: float = 0.0

    def width(self, arch: Architecture) -> int:
        return self.embedding_dim or arch.hidden

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        yield Parameter("embedding", (arch.vocab, self.width(arch)))
        if arch.positions == "learned":
            if self.position_padding:
                yield Parameter("position_padding", (self.position_padding, arch.hidden))
            yield Parameter("positions", (arch.max_positions, arch.hidden))
        if self.embedding_dim:
            yield Parameter("project_in", (arch.hidden, self.embedding_dim))
            yield Parameter("project_out", (self.embedding_dim, arch.hidden))

    def idle_settings(self, arch: Architecture) -> Collection[str]:
        return "position_padding", "embedding_dropout"

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("embedding.word_embeddings", ("embedding",), split=ROWS)
        yield Rule("embedding.position_embeddings", ("positions",))
