"""From tensors under Hugging Face names to a Model."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from streamconv.checkpoints import companions
from streamconv.checkpoints.hf import family_choice, quantised, shards
from streamconv.checkpoints.locating import CONFIG, Checkpoint
from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.model.architecture import EMBEDDING, Architecture, Role
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, main_dtype, precise_roles, stand_ins
from streamconv.model.rules import Slot, bind
from streamconv.tensors import Tensor, View

WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def read(checkpoint: Checkpoint, job: Job, ledger: Ledger) -> Model:
    tensors: dict[str, Tensor] = {}
    if not job.config_only:
        with ledger.gathering():
            tensors = shards.index(checkpoint, ledger)
    return interpret(tensors, checkpoint, job, ledger)


def interpret(tensors: dict[str, Tensor], checkpoint: Checkpoint, job: Job, ledger: Ledger) -> Model:
    """For the target `hf`, and for a look at a model of no known family, the tensors keep their names."""
    config = companions.read_config(checkpoint)
    family = family_choice.of_config(config, job) if job.to in ("hf", "") else family_choice.required(config, job)
    ledger.enter(tensors, _unwrapper(tensors, family, ledger))
    config = quantised.resolve(config, job, ledger)
    model = Model(
        format=checkpoint.format, architecture=None, tensors={}, config=config, files=companions.travelling(checkpoint)
    )
    arch = None
    if family and config:
        ledger.leave_matching(family.stale, "a buffer that the model computes for itself")
        if job.to not in ("hf", "") or _is_as_the_family_says(config, family, ledger):
            arch = family.dialect.read(family.settle(config, ledger.stored_names), CONFIG)
    if not (family and arch):
        return _opaque(model, None, ledger)
    if job.config_only:
        return replace(model, architecture=arch, tensors=stand_ins(arch), is_opaque=job.to == "hf")
    base = family.base if any(name.startswith(family.base) for name in ledger.stock) or not ledger.stock else ""
    model = _without_absent_predictions(replace(model, architecture=arch), family, base, ledger)
    slots = _slots(model.arch, family, base, ledger.stored_names)
    embedding, head = next(slot.name() for slot in slots if slot.role == EMBEDDING), f"{family.head}.weight"
    if arch.tied and embedding not in ledger.stored_names and head in ledger.stock:  # safetensors keeps either name
        ledger.stock[embedding], ledger.stored_names[embedding] = ledger.stock.pop(head), ledger.stored_names[head]
    if job.to == "hf":
        return _opaque(model, slots, ledger)
    roles = {role: part for slot in slots for role, part in slot.unpack(ledger.take(slot.name(), slot.shape)).items()}
    for name, role in family.repeated(model.arch, base).items():
        if name in ledger.stock:
            problem = (
                f"{name} differs from the {role.module} that {CONFIG} ties it to, and the output keeps only one. "
                f"Untie them in the config (tie_word_embeddings), or give --drop {name}."
            )
            ledger.require_equal(roles[role], ledger.take(name, roles[role].shape), problem)
    if not job.to:  # a look shows what is there, and leaves refusing to a conversion
        roles |= {Role(name, ""): ledger.stock.pop(name) for name in list(ledger.stock)}
    ledger.close_stock(f"the {family.model_type} model in {CONFIG}")
    return replace(model, tensors=roles, precise=precise_roles(roles, model.arch))


def _unwrapper(names: Collection[str], family: Family | None, ledger: Ledger) -> Callable[[str], str]:
    """A model of no known family may really have a part named `module`, unless every name begins with it."""
    wrappers = WRAPPERS | {"module"} if family else WRAPPERS

    def without(name: str) -> str:
        return (
            ".".join(part for part in name.split(".") if part not in wrappers)
            if "module" in name or "_mod" in name
            else name
        )

    lead = "module." if all(without(name).startswith("module.") for name in names) else ""

    def unwrap(name: str) -> str:
        return without(name).removeprefix(lead)

    if example := next((name for name in names if unwrap(name) != name), None):
        ledger.notes.append(f"Training wrappers are removed from the names: {example} is read as {unwrap(example)}.")
    return unwrap


def _is_as_the_family_says(config: dict[str, Any], family: Family, ledger: Ledger) -> bool:
    """Another head, a quantised form or an exotic setting is carried blindly, as a model of no family is."""
    try:
        family.dialect.read(family.settle(config, ledger.stored_names), CONFIG)
    except RefusedError:
        return False
    classes = config.get("architectures") or [family.architecture]
    return isinstance(classes, list) and bool(family.class_named(classes[0])) and not quantised.scheme(config, ledger)


def _without_absent_predictions(model: Model, family: Family, base: str, ledger: Ledger) -> Model:
    """transformers saves none of these layers and still announces them; and --drop may take them."""
    arch, count = model.arch, model.arch.prediction_layers
    while count and not any(n.startswith(f"{base}{family.layers}.{arch.layers + count - 1}.") for n in ledger.stock):
        count -= 1
    if count == arch.prediction_layers or ledger.is_incomplete or model.config is None:
        return model
    key = family.dialect.label("prediction_layers")
    ledger.notes.append(
        f"{key} becomes {count}: that many multi-token prediction layers are left, of {arch.prediction_layers}."
    )
    return replace(model, architecture=replace(arch, prediction_layers=count), config=model.config | {key: count})


def _slots(arch: Architecture, family: Family, base: str, names: Collection[str]) -> list[Slot]:
    rules, *others = family.forms(base)
    layer = arch.expert_layers[0] if arch.expert_layers else 0
    for form in others:
        if Slot(form[-1], (Role("", "weight", layer, 0),), ()).name() in names:
            rules += form
    return bind(rules, arch.shapes(), f"The family {family.model_type}")


def _opaque(model: Model, slots: list[Slot] | None, ledger: Ledger) -> Model:
    """With slots, the tensors are checked against the config, and those that it does not know are carried too."""
    tensors = dict(ledger.stock)
    if slots is None:
        size = main_dtype(tensors.values()).size
        precise = {name for name, tensor in tensors.items() if tensor.dtype.size > size}
    else:
        held = {slot.role: slot for slot in slots if not ledger.was_dropped(slot.name())}
        roles = {role: ledger.take(slot.name(), slot.shape) for role, slot in held.items()}
        precise = {held[role].name() for role in precise_roles(roles, model.arch)}
        for name, tensor in list(ledger.stock.items()):  # a .bin file stores a tied head as a second name
            if model.arch.tied and isinstance(tensor, View) and tensor.is_alias_of(roles.get(EMBEDDING)):
                ledger.leave(name, "the same bytes as the embedding")
                del tensors[name]
    ledger.stock.clear()
    ledger.close_stock(CONFIG)
    if not tensors and not ledger.is_incomplete and model.config is None:
        ledger.refuse("The source has no tensor left to write.")
    return replace(
        model,
        tensors={Role(name, ""): tensor for name, tensor in tensors.items()},
        is_opaque=True,
        precise=frozenset(Role(name, "") for name in precise),
    )
