"""The rows before the first learned position, which only OPT's padding tokens look up."""

from msgspec.structs import replace

from streamconv.blocks.embedding import Embedding
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.roles import POSITION_PADDING, POSITIONS
from streamconv.tensors import zeros


def with_position_padding(model: Model, rows: int, ledger: Ledger) -> Model:
    if rows == model.arch.block(Embedding).position_padding:
        return model
    tensors = dict(model.tensors)
    if POSITION_PADDING in tensors:
        ledger.inventory.leave_part(tensors.pop(POSITION_PADDING), "only its rows before the first position")
    if rows:
        tensors[POSITION_PADDING] = zeros((rows, model.arch.hidden), tensors[POSITIONS].dtype)
        ledger.notes.append(f"The {rows} rows before the first position, which only padding tokens use, are zeros.")
    return replace(model, tensors=tensors, architecture=model.arch.having(position_padding=rows))
