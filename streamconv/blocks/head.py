"""The last norm, and the linear that gives the logits unless the embedding is tied to that or scores replace it."""

from collections.abc import Iterator

from streamconv.blocks.embedding import Embedding
from streamconv.blocks.score import Score
from streamconv.model.architecture import Architecture
from streamconv.model.block import Block, MegatronLayout, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule


class Head(Block, frozen=True):
    POSITION = Position.AFTER_LAYERS

    final_norm: bool = True

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        if self.final_norm:
            yield from arch.norm_parameters("final_norm", arch.hidden)
        if not (arch.tied or arch.block(Score).scored):
            yield Parameter("head", (arch.vocab, arch.block(Embedding).width(arch)))

    def summary(self, arch: Architecture) -> str:
        return f"{arch.vocab:,} tokens, tied head" if arch.tied else f"{arch.vocab:,} tokens"

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("decoder.final_layernorm", ("final_norm",))
        yield Rule("output_layer", ("head",), split=ROWS)
