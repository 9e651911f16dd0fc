"""What a multi-token prediction layer has besides the usual blocks: it joins the next token to the hidden state."""

from collections.abc import Iterator

from streamconv.model.architecture import Architecture, linear
from streamconv.model.block import Block, MegatronLayout, MegatronRule, Position
from streamconv.model.roles import Parameter
from streamconv.model.rules import ROWS, Rule
from streamconv.model.settings import Key

FINAL_NORM = "prediction.final_norm"


class Prediction(Block, frozen=True):
    POSITION = Position.LAYER_START
    ARGS = {"prediction_layers": Key("mtp_num_layers", 0)}

    def is_in(self, arch: Architecture, layer: int) -> bool:
        return layer >= arch.layers

    def parameters(self, arch: Architecture) -> Iterator[Parameter]:
        for module in "prediction.embedding_norm", "prediction.hidden_norm", FINAL_NORM:
            yield from arch.norm_parameters(module, arch.hidden)
        if arch.streams:  # each stream is projected alone, and the token's projection is added to each
            for module in "prediction.from_embedding", "prediction.from_hidden":
                yield from linear(module, arch.hidden, arch.hidden)
        else:
            yield from linear("prediction.join", arch.hidden, 2 * arch.hidden)

    def cut_by_tp(self, arch: Architecture, layout: MegatronLayout) -> dict[str, int]:
        return {"hidden units": arch.hidden}

    def megatron(self, arch: Architecture, layout: MegatronLayout) -> Iterator[Rule]:
        yield Rule("enorm", ("prediction.embedding_norm",))
        yield Rule("hnorm", ("prediction.hidden_norm",))
        yield Rule("eh_proj", ("prediction.join",), split=ROWS)
        yield MegatronRule("e_proj", ("prediction.from_embedding",), split=ROWS, has_extra_state=True)
        yield MegatronRule("h_proj", ("prediction.from_hidden",), split=ROWS, has_extra_state=True)
        yield Rule("final_layernorm", (FINAL_NORM,))  # created after the layer's other blocks
