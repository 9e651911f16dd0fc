"""What a tensor is for, in no format's words."""

from typing import Literal, NamedTuple

from msgspec import Struct

from streamconv.tensors import Shape


class Role(NamedTuple):
    """What a tensor is for: its module, its param and its layer.

    All the experts of a layer have one role, whose tensor has them along its first axis.
    """

    module: str
    param: str = "weight"
    layer: int | None = None

    def __str__(self) -> str:
        prefix = "" if self.layer is None else f"layers.{self.layer}."
        return f"{prefix}{self.module}.{self.param}"

    def of_expert(self, expert: int) -> str:
        """The name of one expert's part: `layers.3.experts.17.up.weight`."""
        first, dot, rest = self.module.partition(".")
        return str(self._replace(module=f"{first}.{expert}{dot}{rest}"))


class Parameter(Struct, frozen=True):
    """A tensor of a block. A linear's weight is (outputs, inputs). With `experts`, `shape` is that of each one.

    `precision` says whether --dtype leaves it as it is: always, or if it is stored wider than most of the model.
    """

    module: str
    shape: Shape
    param: str = "weight"
    experts: int = 0
    is_trained: bool = True
    precision: Literal["any", "kept", "kept_if_wider"] = "any"

    @property
    def whole_shape(self) -> Shape:
        return (self.experts, *self.shape) if self.experts else self.shape


EMBEDDING, HEAD, POSITIONS, POSITION_PADDING = map(Role, ("embedding", "head", "positions", "position_padding"))
