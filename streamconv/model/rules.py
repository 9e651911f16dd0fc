"""How a format stores roles. A rule states that once, for weight and bias, for every layer, and for both ways."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from streamconv.errors import RefusedError
from streamconv.model.architecture import Role
from streamconv.tensors import Shape, Tensor, concat

ROWS, COLUMNS = 0, 1


class Rule(Struct, frozen=True):
    """One stored tensor holds the rows of `modules`: the first of `groups` parts of each, then the second, and so on.

    `name` may have {layer}, {expert} and {param}; without {param} and unless `bare`, `.weight` or `.bias` follows.
    If experts' modules are stored under a name without {expert}, the experts are stacked. `split` is the axis of the
    weight that tensor parallelism cuts.
    """

    name: str
    modules: tuple[str, ...] = ()
    groups: int = 1
    split: int | None = None
    transposed: bool = False
    bare: bool = False


class Slot(Struct, frozen=True, gc=False):
    """A rule applied to one parameter of one layer: a stored tensor, before any sharding."""

    rule: Rule
    roles: tuple[Role, ...]
    shapes: tuple[Shape, ...]
    stacked: int = 0

    @property
    def role(self) -> Role:
        return self.roles[0]

    @property
    def shape(self) -> Shape:
        rows, rest = sum([shape[0] for shape in self.shapes]), self.shapes[0][1:]
        shape = (self.stacked, rows // self.stacked, *rest) if self.stacked else (rows, *rest)
        return shape[::-1] if self.rule.transposed else shape

    @property
    def axis(self) -> int | None:
        """Where tensor parallelism cuts. The bias of a linear that is cut by columns is whole."""
        return None if self.rule.split == COLUMNS and self.role.param == "bias" else self.rule.split

    def name(self, **local: Any) -> str:
        """`local` overrides the layer's or the expert's number."""
        rule, (_, param, layer, expert) = self.rule, self.role
        template = rule.name if rule.bare or "{param}" in rule.name else rule.name + ".{param}"
        return template.format_map({"param": param, "layer": layer, "expert": expert, **local})

    def resized(self, tensors: Mapping[Role, Tensor]) -> "Slot":
        """The same rule over one rank's shares of its roles."""
        return Slot(self.rule, self.roles, tuple(tensors[role].shape for role in self.roles), self.stacked)

    def pack(self, tensors: Mapping[Role, Tensor]) -> Tensor:
        parts, groups = [tensors[role] for role in self.roles], self.rule.groups
        if len(parts) == 1 and not (self.stacked or self.rule.transposed):
            return parts[0].reshape(self.shapes[0])
        if any(part.dtype is not parts[0].dtype for part in parts):
            names = " and ".join(f"{role} ({tensors[role].dtype})" for role in self.roles[:3])
            raise RefusedError(f"{names} become one tensor, and their dtypes differ. Give --dtype.")
        if groups > 1:
            fused = concat([part.reshape((groups, part.shape[0] // groups, *part.shape[1:])) for part in parts], 1)
        else:
            fused = concat(parts)
        return _flip(fused.reshape(self.shape[::-1])) if self.rule.transposed else fused.reshape(self.shape)

    def unpack(self, stored: Tensor) -> dict[Role, Tensor]:
        if self.rule.transposed:
            stored = _flip(stored)
        if len(self.roles) == 1:
            return {self.role: stored.reshape(self.shapes[0])}
        groups, rows = self.rule.groups, sum(shape[0] for shape in self.shapes)
        axis = int(groups > 1)
        grouped = stored.reshape((groups,) * axis + (rows // groups, *self.shapes[0][1:]))
        parts, start = {}, 0
        for role, shape in zip(self.roles, self.shapes, strict=True):
            parts[role] = grouped.narrow(axis, start, start := start + shape[0] // groups).reshape(shape)
        return parts


def bind(rules: Iterable[Rule], shapes: Mapping[Role, Shape], owner: str) -> list[Slot]:
    """A slot for every role, in their order. Of two rules for one module, the later holds."""
    by_module = {module: rule for rule in rules for module in rule.modules}
    if homeless := sorted({role.module for role in shapes} - by_module.keys()):
        raise RefusedError(f"{owner} has no place for this model's {', '.join(homeless)}.")
    gathered = defaultdict(list)
    for role in shapes:
        module, param, layer, expert = role
        name = by_module[module].name
        gathered[name, param, layer, expert if "{expert}" in name else None].append(role)
    slots = []
    for (_, _, _, expert), roles in gathered.items():
        rule = by_module[roles[0].module]
        if len(roles) > 1:
            roles.sort(key=lambda role: (role.expert, rule.modules.index(role.module)))
        last = roles[-1].expert
        stacked = last + 1 if last is not None and expert is None else 0
        slots.append(Slot(rule, tuple(roles), tuple(map(shapes.__getitem__, roles)), stacked))
    return slots


def _flip(tensor: Tensor) -> Tensor:
    return tensor.permute(tuple(reversed(range(len(tensor.shape)))))
