"""The rows of the embedding and the head: padding, and --extra-vocab."""

from collections.abc import Callable

from msgspec.structs import replace

from streamconv.blocks.moe_by_token import HashedMoe
from streamconv.blocks.scaled_mlp import LayerEmbedding
from streamconv.errors import RefusedError
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model
from streamconv.model.roles import EMBEDDING, HEAD, Role
from streamconv.operations.cast import cast
from streamconv.operations.noise import noise
from streamconv.tensors import Tensor, concat, zeros

NEW_ROW_STD = 0.02
SEEDS = {EMBEDDING: 0, HEAD: 1}


def with_vocab_rows(model: Model, rows: int, ledger: Ledger) -> Model:
    """Trims the embedding and the head to `rows`, or pads them with zeros."""

    def resize(role: Role, tensor: Tensor) -> Tensor:
        if rows < tensor.shape[0]:
            padding = tensor.narrow(0, rows, tensor.shape[0])
            ledger.inventory.leave_part(padding, "only its rows that pad the vocabulary")
            return tensor.narrow(0, 0, rows)
        return concat([tensor, zeros((rows - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)])

    return _changed(model, resize)


def with_extra_tokens(model: Model, count: int, ledger: Ledger) -> Model:
    """Adds `count` tokens with random rows, which follow the last token, over the padding if there is any."""
    vocab = model.arch.vocab
    if model.arch.block(HashedMoe).hash_layers:
        ledger.refuse("--extra-vocab adds tokens that this model's table of experts has no rows for. Leave it out.")
    by_layer = model.arch.block(LayerEmbedding)
    if by_layer.layer_embedding_dim and vocab + count > by_layer.layer_embedding_vocab:
        raise RefusedError("--extra-vocab adds tokens that the layers' own embedding has no rows for. Leave it out.")

    def extend(role: Role, tensor: Tensor) -> Tensor:
        rows, width = tensor.shape
        new = cast(noise(range(vocab, vocab + count), width, SEEDS[role], NEW_ROW_STD), tensor.dtype)
        end = min(vocab + count, rows)
        ledger.inventory.leave_part(tensor.narrow(0, vocab, end), "only its padding rows where the new tokens go")
        return concat([tensor.narrow(0, 0, vocab), new, tensor.narrow(0, end, rows)])

    config, size = model.config, {"vocab_size": vocab + count}
    if config and isinstance(config.get("text_config"), dict):
        config = config | {"text_config": config["text_config"] | size} | (size if "vocab_size" in config else {})
    elif config:
        config = config | size
    return replace(_changed(model, extend), architecture=replace(model.arch, vocab=vocab + count), config=config)


def _changed(model: Model, change: Callable[[Role, Tensor], Tensor]) -> Model:
    def changed(tensors: dict[Role, Tensor]) -> dict[Role, Tensor]:
        return tensors | {role: change(role, tensors[role]) for role in (EMBEDDING, HEAD) if role in tensors}

    states = {kind: changed(state) for kind, state in model.states.items()}
    return replace(model, tensors=changed(model.tensors), states=states)
