"""What a model computes, in no format's words: the settings that all blocks share, and the blocks of each layer."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from streamconv.model.block import HALVES, Block, Kinds, Position
from streamconv.model.roles import Parameter, Role

Size = Annotated[int, Meta(ge=1, le=1 << 30)]
SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 30)]
MOST_LAYERS, MOST_EXPERTS_IN_ALL = 4096, 500_000
OUTSIDE_LAYERS = -1
B = TypeVar("B", bound=Block)


class Rope(Struct, frozen=True):
    """The rotary position settings. `kind` and the keys of `scaling` are spelt as in transformers."""

    theta: float = 10_000.0
    kind: str = "default"
    scaling: dict[str, Any] = {}
    share: float = 1.0  # of each head that is rotated


class Architecture(Struct, frozen=True, kw_only=True, dict=True):
    """The settings of a model.

    An instance is of a class from `architecture_class`, and so has each block's settings as fields too.
    """

    KINDS: ClassVar[Kinds] = ()

    layers: Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
    # Multi-token prediction: more layers like the last, numbered after it.
    prediction_layers: Annotated[int, Meta(ge=0, le=64)] = 0
    # If not "", each layer is only the block with its letter, and a prediction layer the two of `prediction_letters`.
    layer_letters: str = ""
    prediction_letters: str = ""
    hidden: Size
    vocab: Size
    max_positions: Size
    tied: bool = False
    streams: Annotated[int, Meta(ge=0, le=1024)] = 0  # if not 0, the residual is this many, with hyper-connections

    norm: Literal["rms", "layer", "layer_without_bias", "layer_without_parameters"] = "rms"
    norm_eps: float = 1e-5
    norm_plus_one: bool = False  # a norm's gain is one more than its weight
    norm_first: bool = True

    heads: Size
    kv_heads: Size
    head_dim: Size
    out_bias: bool = False
    attention_scale: float = 0.0  # 0 for the usual, one over the root of the head size
    positions: Literal["rope", "learned", "alibi", "none"] = "rope"
    rope: Rope = Rope()
    layers_without_rope: tuple[int, ...] = ()
    windows: tuple[SizeOrZero, ...] = ()  # for each layer, how many tokens it attends to; 0 for all

    activation: str = "silu"
    gated: bool = True
    activation_limit: float = 0.0  # if not 0, the gate is clamped above at this, and the up projection on both sides
    up_offset: float = 0.0  # added to the up projection before the gate multiplies it
    mlp_bias: bool = False

    # Settings that change the arithmetic and that only the source's format has words for.
    extras: dict[str, Any] = {}

    # These matter to training alone. They are carried where the target has a place for them.
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0

    def block(self, kind: type[B]) -> B:
        """The block of that kind with this model's settings, whether or not a layer has it."""
        return kind(**{field: getattr(self, field) for field in kind.__struct_fields__})

    def having(self, **settings: object) -> "Architecture":
        """A copy with these settings, which may be those of any block."""
        return msgspec.structs.replace(self, **settings)

    @functools.cached_property
    def blocks(self) -> list[tuple[int | None, Block]]:
        """The model's blocks in the order that they run, each with its layer."""
        known = {position: [self.block(k) for k in self.KINDS if position == k.POSITION] for position in Position}

        def at(position: Position, layer: int) -> list[Block]:
            there = known[position]
            if position not in HALVES:
                return [block for block in there if block.is_in(self, layer)]
            if self.layer_letters:
                letters = self.layer_letters[layer] if layer < self.layers else self.prediction_letters
                return [block for block in there if block.LETTER in tuple(letters)][:1]
            return [block for block in there if block.is_in(self, block.like(self, layer))][-1:]

        tower, before, *within, after = Position
        found: list[tuple[int | None, Block]] = []
        found += [(None, block) for position in (tower, before) for block in at(position, OUTSIDE_LAYERS)]
        for layer in range(self.layers + self.prediction_layers):
            found += [(layer, block) for position in within for block in at(position, layer)]
        return found + [(None, block) for block in at(after, OUTSIDE_LAYERS)]

    @functools.cached_property
    def used(self) -> list[Block]:
        """One block of each kind that the model has, in the order of KINDS."""
        by_kind = {type(block): block for _, block in self.blocks}
        return [by_kind[kind] for kind in self.KINDS if kind in by_kind]

    @functools.cached_property
    def parameters(self) -> dict[Role, Parameter]:
        """Every tensor, in the order of use."""
        of_kind = {type(block): list(block.parameters(self)) for block in self.used}
        return {Role(p.module, p.param, layer): p for layer, block in self.blocks for p in of_kind[type(block)]}

    @property
    def has_experts(self) -> bool:
        return any(parameter.experts for block in self.used for parameter in block.parameters(self))

    @property
    def has_tower(self) -> bool:
        return any(block.POSITION == Position.TOWER for block in self.used)

    @property
    def blocks_per_layer(self) -> int:
        return 1 if self.layer_letters else len(HALVES)

    def norm_parameters(self, module: str, width: int) -> Iterator[Parameter]:
        for param in {"layer": ("weight", "bias"), "layer_without_parameters": ()}.get(self.norm, ("weight",)):
            yield Parameter(module, (width,), param)

    def differences(self, other: "Architecture") -> list[str]:
        """The names of the settings whose difference would change the logits."""
        ours, theirs = self._logit_settings(), other._logit_settings()
        return [field for field in ours | theirs if ours.get(field) != theirs.get(field)]

    def _logit_settings(self) -> dict[str, Any]:
        """The settings that affect the logits, and are not at their defaults."""
        idle = {"attention_dropout", "hidden_dropout"}
        if self.positions != "rope":
            idle.update(("rope", "layers_without_rope"))
        if not self.prediction_layers:
            idle.add("prediction_letters")
        stretches_with_length = self.positions == "rope" and self.rope.kind in ("dynamic", "longrope")
        if self.positions != "learned" and not stretches_with_length:
            idle.add("max_positions")
        if not any(self.windows):
            idle.add("windows")
        fields = list(Architecture.__struct_fields__)
        for block in self.used:
            fields += block.__struct_fields__
            idle.update(block.idle_settings(self))
        usual = defaults(type(self))
        values = {field: getattr(self, field) for field in fields if field not in idle}
        return {field: value for field, value in values.items() if field not in usual or value != usual[field]}


def layer_norm(module: str, width: int) -> list[Parameter]:
    return [Parameter(module, (width,), param) for param in ("weight", "bias")]


def linear(module: str, outputs: int, inputs: int, bias: bool = False, experts: int = 0) -> Iterator[Parameter]:
    yield Parameter(module, (outputs, inputs), "weight", experts)
    if bias:
        yield Parameter(module, (outputs,), "bias", experts)


@functools.lru_cache(64)
def architecture_class(kinds: Kinds) -> type[Architecture]:
    """Builds a subclass of Architecture that also has the settings of these kinds of block as fields.

    Raises ValueError if two kinds have a setting of one name, unless one inherits it from the other.
    """
    fields: dict[str, tuple[Any, ...]] = {}
    owners: dict[str, type] = dict.fromkeys(dir(Architecture), Architecture)
    for kind in kinds:
        usual = defaults(kind)
        for name in kind.__struct_fields__:
            if not issubclass(kind, owner := owners.setdefault(name, kind)):
                raise ValueError(f"{kind.__name__} has a setting {name}, and so has {owner.__name__}. Rename it")
            fields.setdefault(
                name, (name, kind.TYPES[name], usual[name]) if name in usual else (name, kind.TYPES[name])
            )
    made = msgspec.defstruct(
        "Architecture",
        fields.values(),
        bases=(Architecture,),
        namespace={"KINDS": kinds},
        kw_only=True,
        module=__name__,
    )
    return cast(type[Architecture], made)


@functools.lru_cache(256)
def defaults(struct: type[Struct]) -> dict[str, Any]:
    """The default of each field of `struct` that has one."""
    found = {}
    for name, value in zip(reversed(struct.__struct_fields__), reversed(struct.__struct_defaults__), strict=False):
        if value is not msgspec.NODEFAULT:
            found[name] = value.factory() if hasattr(value, "factory") else value  # msgspec wraps {} in a factory
    return found
