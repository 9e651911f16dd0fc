"""Which of a family's forms a checkpoint has, and so under which name each role is stored."""

from collections.abc import Mapping

from msgspec.structs import replace

from streamconv.checkpoints.checkpoint import CONFIG
from streamconv.checkpoints.hf import family_checks
from streamconv.checkpoints.hf.overrides import overridden
from streamconv.model.architecture import Architecture
from streamconv.model.family import Family
from streamconv.model.ledger import Ledger
from streamconv.model.model import Model, precise_roles
from streamconv.model.roles import EMBEDDING, Role
from streamconv.model.rules import StoredTensor
from streamconv.model.settings import flattened
from streamconv.tensors import Tensor, zeros

UNUSED = "the model does not compute with it"


class Naming:
    """Maps the names in a Hugging Face checkpoint to roles.

    `model` has the architecture and the config that match the stored tensors, and no tensor yet.
    """

    def __init__(self, model: Model, family: Family, ledger: Ledger) -> None:
        self.family, self.inventory = family, ledger.inventory
        names = self.inventory.unclaimed
        for other in family.other_heads:
            if f"{other}.weight" in names and f"{family.head}.weight" not in names:
                self.inventory.rename(f"{other}.weight", f"{family.head}.weight")
        bases = sorted((family.base, *family.other_bases), key=len, reverse=True)
        self.base = next(
            (base for base in bases if any(name.startswith(base) for name in names)), "" if names else family.base
        )
        self.model = self._without_absent_predictions(model, ledger)
        family_checks.require_known_roles(family, model.arch)
        self.unstored = family.unstored(self.model.arch)
        of_all_roles = family.stored_tensors(self.model.arch, self.base, self._is_stored)
        self.stored = [stored for stored in of_all_roles if stored.role not in self.unstored]
        self.unused_names = [stored.name() for stored in of_all_roles if stored.role in self.unstored]
        embedding = next(stored.name() for stored in self.stored if stored.role == EMBEDDING)
        if model.arch.tied and embedding not in self.inventory.stored_names and f"{family.head}.weight" in names:
            self.inventory.rename(f"{family.head}.weight", embedding)  # safetensors keeps either name

    def by_role(self) -> Model:
        """Takes every tensor that the family knows."""
        inventory, arch = self.inventory, self.model.arch
        tensors: dict[Role, Tensor] = {}
        inventory.leave_matching(self.unused_names, UNUSED)
        for stored in self.stored:
            if stored.is_by_expert:
                tensors |= stored.unpack(inventory.take_stack(stored.names(), stored.shape))
            else:
                tensors |= stored.unpack(inventory.take(stored.name(), stored.shape))
        if self.unstored:
            tensors = _filled(tensors, self.unstored, arch)
        for name, role in self.family.repeated(arch, self.base).items():
            if name in inventory.unclaimed:
                problem = (
                    f"{name} differs from the {role.module} that {CONFIG} ties it to, and the output keeps only one. "
                    f"Untie them in the config (tie_word_embeddings), or give --drop {name}."
                )
                inventory.take_copy(name, tensors[role], problem)
        return replace(self.model, tensors=tensors, precise=precise_roles(tensors, arch))

    def _is_stored(self, stored: StoredTensor) -> bool:
        """Whether the checkpoint has this tensor. A transposed form is told from the plain one by its shape."""
        name = stored.name(expert=0)
        if stored.rule.transposed and name in self.inventory.unclaimed:
            shape = self.inventory.unclaimed[name].shape
            return shape == stored.shape and shape[-1] != shape[-2]
        return name in self.inventory.stored_names

    def _without_absent_predictions(self, model: Model, ledger: Ledger) -> Model:
        """Returns the model without the multi-token prediction layers that have no tensors.

        transformers saves none of these layers, yet its config counts them; and --drop may remove them.
        """
        arch, count, names = model.arch, model.arch.prediction_layers, self.inventory.unclaimed
        while count:
            prefix = self.family.prefix_of_prediction(arch, self.base, count - 1)
            if any(name.startswith(prefix) for name in names):
                break
            count -= 1
        if count == arch.prediction_layers or self.inventory.is_incomplete or model.config is None:
            return model
        model = replace(model, architecture=arch.having(prediction_layers=count))
        key = self.family.dialect.label("prediction_layers")
        if key not in flattened(model.config or {}):  # only the family's default announced them
            return model
        ledger.notes.append(
            f"{key} becomes {count}: that many multi-token prediction layers are left, of {arch.prediction_layers}."
        )
        return replace(model, config=overridden(model.config or {}, {key: count}))


def _filled(
    tensors: dict[Role, Tensor], unstored: Mapping[Role, Role | None], arch: Architecture
) -> dict[Role, Tensor]:
    """All the roles, in order. Zeros have the dtype of the role before, with which they may be fused."""
    filled, dtype = {}, tensors[EMBEDDING].dtype
    for role, parameter in arch.parameters.items():
        source = unstored.get(role, role)
        filled[role] = zeros(parameter.whole_shape, dtype) if source is None else tensors[source]
        dtype = filled[role].dtype
    return filled
