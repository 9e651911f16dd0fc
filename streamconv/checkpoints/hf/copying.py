"""A Model whose tensors all keep their names."""

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.hf.naming import Naming
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, main_dtype, precise_roles
from streamconv.model.roles import EMBEDDING
from streamconv.tensors import View


def unchecked(model: Model, ledger: Ledger) -> Model:
    """Carries every tensor of a model of no known family, by name.

    A tensor with a wider dtype than most of the model was kept so on purpose, and is marked as precise.
    """
    carried = ledger.inventory.take_rest()
    ledger.inventory.close(CONFIG)
    if not carried and not ledger.inventory.is_incomplete and model.config is None:
        ledger.refuse("The source has no tensor left to write.")
    size = main_dtype(carried.values()).size
    return replace(
        model, carried=carried, precise=frozenset(name for name, t in carried.items() if t.dtype.size > size)
    )


def checked(naming: Naming, ledger: Ledger, carries_rest: bool) -> Model:
    """Carries every tensor by name, after checking those that the config describes."""
    inventory, arch, order = ledger.inventory, naming.model.arch, list(ledger.inventory.unclaimed)
    carried, names, examples = {}, {}, {}
    for stored in naming.stored:
        names[stored.role], shape = [name for name in stored.names() if not inventory.was_dropped(name)], stored.shape
        for name in names[stored.role]:
            carried[name] = examples[stored.role] = inventory.take(name, shape)
    for name, tensor in list(inventory.unclaimed.items()):  # a .bin file stores a tied head as a second name
        if arch.tied and isinstance(tensor, View) and tensor.is_alias_of(examples.get(EMBEDDING)):
            inventory.leave(name, "the same bytes as the embedding")
    if carries_rest:
        carried |= inventory.take_rest()
    inventory.close(CONFIG)
    precise = precise_roles(examples, arch, main_dtype(carried.values()))
    return replace(
        naming.model,
        carried={name: carried[name] for name in order if name in carried},
        precise=frozenset(name for role in precise for name in names[role]),
    )
