"""How a format stores roles. A rule states that once for weight and bias, every layer and expert, and both ways."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from streamconv.errors import RefusedError
from streamconv.model.roles import Parameter, Role
from streamconv.model.steps import Fuse, Step, Transpose
from streamconv.tensors import Shape, Tensor, stack

if TYPE_CHECKING:
    from streamconv.model.architecture import Architecture

ROWS, COLUMNS = 0, 1
EXPERT = "{expert}"
T = TypeVar("T")


class Rule(Struct, frozen=True):
    """One stored tensor holds `modules`. It is made in these steps, each for one expert at a time:

    1. Their rows are joined: the first of `groups` parts of each, then the second, and so on. `groups` may name a
       setting.
    2. If `transposed`, a matrix becomes (inputs, outputs).
    3. `stored_as` follows: a Step, or several.

    `name` may have {layer}, {expert} and {param}. Without {param}, `.weight` or `.bias` follows; or if `bare`, nothing
    or `_bias`. Under a name without {expert}, experts lie along a first axis. `split` is the axis of the weight, before
    any transposing, that tensor parallelism cuts.
    """

    name: str
    modules: tuple[str, ...] = ()
    groups: int | str = 1
    split: int | None = None
    transposed: bool = False
    bare: bool = False
    stored_as: Step | tuple[Step, ...] = ()


class StoredTensor(Struct, frozen=True):
    """A rule applied to the weights, or the biases, of one layer, before any sharding. `shapes` are one expert's."""

    rule: Rule
    roles: tuple[Role, ...]
    shapes: tuple[Shape, ...]
    groups: int = 1
    experts: int = 0

    @property
    def role(self) -> Role:
        return self.roles[0]

    @property
    def is_by_expert(self) -> bool:
        """Whether each expert has a name, and so a tensor, of its own."""
        return bool(self.experts) and EXPERT in self.rule.name

    @property
    def shape(self) -> Shape:
        """The shape of what one name holds."""
        shape = Fuse(self.shapes, self.groups).shape
        for step in self._steps:
            shape = step.shape(shape)
        return (self.experts, *shape) if self.experts and not self.is_by_expert else shape

    @property
    def split_axis(self) -> int | None:
        """The axis of one expert's stored tensor that TP cuts, if any.

        The bias of a linear that is cut by columns is whole.
        """
        if self.rule.split is None or self.rule.split >= len(self.shapes[0]):
            return None
        return 1 - self.rule.split if self._is_transposed else self.rule.split

    def name(self, **local: object) -> str:
        """The tensor's name in the checkpoint. `local` gives the expert's number, or overrides the layer or param."""
        rule, values = self.rule, {"param": self.role.param, "layer": self.role.layer, "expert": EXPERT, **local}
        template = rule.name
        if "{param}" not in template and not (rule.bare and values["param"] == "weight"):
            template += "_{param}" if rule.bare else ".{param}"
        return template.format_map(values)

    def names(self) -> list[str]:
        """A name for each expert if it `is_by_expert`, and else just one name."""
        if not self.is_by_expert:
            return [self.name()]
        around = self.name().split(EXPERT)
        return [str(expert).join(around) for expert in range(self.experts)]

    def resized(self, tensors: Mapping[Role, Tensor]) -> "StoredTensor":
        """The same rule over one rank's shares of its roles."""
        shapes = tuple(tensors[role].shape[-len(shape) :] for role, shape in zip(self.roles, self.shapes, strict=True))
        return StoredTensor(self.rule, self.roles, shapes, self.groups, self.experts)

    def pack(self, tensors: Mapping[Role, Tensor]) -> Tensor:
        """Builds the stored tensor from its roles' tensors, with any experts along the first axis."""
        parts = [tensors[role] for role in self.roles]
        if any(part.dtype is not parts[0].dtype for part in parts):
            names = " and ".join(f"{role} ({tensors[role].dtype})" for role in self.roles[:3])
            raise RefusedError(
                f"{names} become one tensor, and their dtypes differ. "
                "Give --dtype, and --keep-dtype for all or none of them."
            )
        tensor = Fuse(self.shapes, self.groups).join(parts)
        for step in self._steps:
            tensor = self._through(step, step.pack, tensor)
        return tensor

    def unpack(self, tensor: Tensor) -> dict[Role, Tensor]:
        for step in reversed(self._steps):
            tensor = self._through(step, step.unpack, tensor)
        return dict(zip(self.roles, Fuse(self.shapes, self.groups).cut(tensor), strict=True))

    def _through(self, step: Step, direction: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        if step.TAKES_ALL_EXPERTS or not self.experts:
            return direction(tensor)
        return stack([direction(tensor.select(expert)) for expert in range(tensor.shape[0])])

    @property
    def _is_transposed(self) -> bool:
        return self.rule.transposed and len(self.shapes[0]) == 2

    @property
    def _steps(self) -> tuple[Step, ...]:
        further = self.rule.stored_as if isinstance(self.rule.stored_as, tuple) else (self.rule.stored_as,)
        return (Transpose(), *further) if self._is_transposed else further


def bind(
    rules: Iterable[Rule], arch: "Architecture", owner: str, parameters: Mapping[Role, Parameter] | None = None
) -> list[StoredTensor]:
    """Applies the rules to the architecture's parameters, or to those given; returns the stored tensors in order.

    Of two rules for one module, the later holds.
    """
    parameters = arch.parameters if parameters is None else parameters
    by_module = {module: rule for rule in rules for module in rule.modules}
    if unmapped := sorted({role.module for role in parameters} - by_module.keys()):
        raise RefusedError(f"{owner} has no place for this model's {', '.join(unmapped)}.")
    gathered = defaultdict(list)
    for role in parameters:
        gathered[by_module[role.module].name, role.param, role.layer].append(role)
    found = []
    for roles in gathered.values():
        rule, experts = by_module[roles[0].module], parameters[roles[0]].experts
        if len({by_module[role.module].modules for role in roles}) > 1:
            raise RefusedError(f"{owner} gives {roles[0]} and {roles[-1]} one name. List them in one rule, in order.")
        roles.sort(key=lambda role: rule.modules.index(role.module))
        shapes = tuple(parameters[role].shape for role in roles)
        groups = getattr(arch, rule.groups, None) if isinstance(rule.groups, str) else rule.groups
        if type(groups) is not int or groups < 1:
            raise RefusedError(f"{owner} has groups={rule.groups!r} for {rule.name}, which is no setting with a count.")
        if len(roles) > 1 and any(shape[0] % groups or shape[1:] != shapes[0][1:] for shape in shapes):
            raise RefusedError(
                f"{owner} joins the shapes {list(shapes)} in {groups} groups for {rule.name}: they do not fit."
            )
        found.append(StoredTensor(rule, tuple(roles), shapes, groups, experts))
    return found


def in_stored_order(items: Iterable[tuple[StoredTensor, T]]) -> Iterator[tuple[StoredTensor, T, int | None]]:
    """Yields each item, once for each expert that has a name of its own. A file keeps all of one expert together."""
    for experts, neighbours in groupby(items, lambda item: item[0].experts if item[0].is_by_expert else 0):
        run = list(neighbours)
        for expert in range(experts) if experts else [None]:
            for stored, item in run:
                yield stored, item, expert


def state_dict(stored_tensors: Iterable[StoredTensor], tensors: Mapping[Role, Tensor]) -> dict[str, Tensor]:
    packed = ((stored, (stored.names(), stored.pack(tensors))) for stored in stored_tensors)
    return {
        names[expert or 0]: whole if expert is None else whole.select(expert)
        for _, (names, whole), expert in in_stored_order(packed)
    }
