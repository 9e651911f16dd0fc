"""A block is all that streamconv knows of one kind of computation. The kinds that ship are in `streamconv/blocks/`."""

import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from msgspec import Struct

from streamconv.model.discovery import defined_in, modules_of
from streamconv.model.roles import Parameter
from streamconv.model.rules import Rule

if TYPE_CHECKING:
    from streamconv.model.architecture import Architecture
    from streamconv.model.settings import Config, Fields, Settings

Args = dict[str, Any]  # Megatron's args
VARIANT = "experimental_attention_variant"  # the arg that gives GPTModel one of the newer kinds of attention


class Position(IntEnum):
    """Where a block stands. A layer has at most one in ATTENTION, and one in FEED_FORWARD."""

    TOWER = -1  # beside the language model
    BEFORE_LAYERS = 0
    LAYER_START = 1
    ATTENTION = 2
    FEED_FORWARD = 3
    LAYER_END = 4
    AFTER_LAYERS = 5


# A layer has a block for each of these. Megatron's HybridModel makes a layer of each.
HALVES = (Position.ATTENTION, Position.FEED_FORWARD)


class MegatronRule(Rule, frozen=True):
    """A rule for a tensor that Megatron's checkpoints treat in an unusual way."""

    dist_names: tuple[str, ...] = ()  # in torch_dist each role has a key of its own, with this name
    has_extra_state: bool | None = None  # if its module's name does not tell
    stacked_at: tuple[int, int] | None = None  # the number in its name and their count, if torch_dist stacks them


class MegatronLayout(Protocol):
    """What a block's rules may depend on."""

    @property
    def tp(self) -> int: ...
    @property
    def etp(self) -> int: ...
    @property
    def vpp(self) -> int: ...
    @property
    def is_te(self) -> bool: ...
    @property
    def experts(self) -> str: ...
    @property
    def is_hybrid(self) -> bool: ...
    @property
    def stage_layers(self) -> tuple[int, ...]: ...
    @property
    def prediction_stage(self) -> int: ...


class Block(Struct, frozen=True, kw_only=True):
    """One kind of computation in a model, such as attention. Its fields are its settings.

    Their names are unique among all blocks, so a family lists them side by side.
    """

    POSITION: ClassVar[Position]
    # A layer has the default block of a position unless it has another there.
    IS_DEFAULT: ClassVar[bool] = False
    # Its letter in the pattern of Megatron's HybridModel, which has a layer for each attention and each feed-forward.
    LETTER: ClassVar[str] = ""
    # For a user's block: the roles that `parameters` yields only for some models. Others count as typing mistakes.
    OPTIONAL_ROLES: ClassVar[tuple[str, ...]] = ()
    # How Megatron's args spell the settings of a model that has this block. They may override the Architecture's.
    ARGS: ClassVar["Settings"] = {}
    # The same, for every model.
    ARGS_OF_ANY_MODEL: ClassVar["Settings"] = {}
    # The args that would change this block in a way that no setting holds, each with its harmless value.
    ONLY_ARGS: ClassVar[Mapping[str, object]] = {}
    # The args that ask for this block, each with its value when off. Where `is_in_args` is false, they are pinned.
    SWITCHES: ClassVar[Mapping[str, object]] = {}
    # The args of this block that do not change the logits.
    INERT_ARGS: ClassVar[tuple[str, ...]] = ()
    # The args that Megatron has no flag for and the launcher adds, each with a description.
    BY_LAUNCHER: ClassVar[Mapping[str, str]] = {}
    # Whether Megatron's local layers for a model with this block save their norms under Transformer Engine's keys.
    HAS_TE_KEYS_WHEN_LOCAL: ClassVar[bool] = True
    # Whether a model with this block has Transformer Engine's attention kernel, which saves a state of its own.
    HAS_TE_ATTENTION: ClassVar[bool] = True
    # Whether torch_dist stacks the layers of a model with this block, where they are all alike.
    IS_STACKED: ClassVar[bool] = True
    # Whether it stacks each of this block's keys over the layers that have that key, whichever blocks the rest have.
    IS_STACKED_BY_NAME: ClassVar[bool] = False
    # For a block that only Megatron-Bridge builds, a few words that name it.
    ONLY_IN_BRIDGE: ClassVar[str] = ""
    TYPES: ClassVar[Mapping[str, Any]] = {}  # the type of each field

    def __init_subclass__(cls) -> None:
        cls.TYPES = {**cls.TYPES, **inspect.get_annotations(cls, eval_str=True)}  # while a --family file is loaded

    def is_in(self, arch: "Architecture", layer: int) -> bool:
        """Whether that layer has this block. Outside the layers, `layer` is -1."""
        return True

    def like(self, arch: "Architecture", layer: int) -> int:
        """The layer that `is_in` is asked about for this one. A prediction layer is like the last."""
        return min(layer, arch.layers - 1)

    def parameters(self, arch: "Architecture") -> Iterator[Parameter]:
        """Yields the block's tensors, unfused and unsharded, in the order of use. A norm before it belongs to it."""
        raise NotImplementedError(f"{type(self).__name__} does not say what its parameters are")

    def idle_settings(self, arch: "Architecture") -> Collection[str]:
        """The names of the settings that do not affect this model's logits."""
        return ()

    def contradictions(self, arch: "Architecture") -> Iterable[tuple[str, str]]:
        """The settings that cannot hold beside the others, each with the rest of a sentence that says why."""
        return ()

    def summary(self, arch: "Architecture") -> str:
        """A few words about the block for `inspect`, or ""."""
        return ""

    def cut_by_tp(self, arch: "Architecture", layout: MegatronLayout) -> Mapping[str, int]:
        """The sizes that the TP size must divide, each under a description of what it counts."""
        return {}

    def layout_problems(self, arch: "Architecture", layout: MegatronLayout) -> Iterable[str]:
        """Why Megatron cannot build this block at that layout, each with its cure."""
        return ()

    def megatron_shifts(self, arch: "Architecture") -> Mapping[str, float]:
        """The modules whose weights Megatron stores with a number added, and that number."""
        return {}

    def megatron(self, arch: "Architecture", layout: MegatronLayout) -> Iterable[Rule]:
        """The block's Megatron rules, named within the layer.

        They must be in the order in which Megatron creates the modules, which the optimizer's buffers follow.
        """
        return ()

    @classmethod
    def is_in_args(cls, args: "Config") -> bool:
        """Whether ARGS apply to a checkpoint with these args."""
        return True

    @classmethod
    def args_for_layers(cls, has_block: Sequence[bool]) -> Args:
        """The args of GPTModel that put this block in these layers, for a run whose hybrid pattern says so."""
        return {}

    @classmethod
    def recounted(cls, args: "Config", is_for_hybrid: bool) -> Args:
        """This block's args that count layers, from GPTModel's to HybridModel's count of them, or back."""
        return {}

    @classmethod
    def extras(cls, args: "Config", fields: "Fields") -> Args:
        """The args of any model that change this block's arithmetic, and that no setting holds."""
        return {}

    def bridge_fields(self, arch: "Architecture") -> Args:
        """The fields of Megatron-Bridge's config that differ from this block's args."""
        return {}

    def launch_args(self, arch: "Architecture", args: Args) -> Args:
        """The args that Megatron needs to train this block. `args` has those of the output and of the source's run."""
        return {}

    def megatron_notes(self, arch: "Architecture") -> Iterable[str]:
        """What the user of a Megatron output must know."""
        return ()

    def export_notes(self, arch: "Architecture", args: Args) -> Iterable[str]:
        """What a user must know when the model of a run with these args leaves Megatron."""
        return ()


Kinds = tuple[type[Block], ...]


def needs_transformer_engine(what: str, layout: MegatronLayout) -> list[str]:
    return [] if layout.is_te else [f"Megatron builds {what} only with Transformer Engine. Give --megatron-impl te."]


def fused_norm(linear: str, module: str) -> Rule:
    """The rule for a norm that Transformer Engine makes a part of the linear that follows it."""
    return Rule(f"{linear}.layer_norm_{{param}}", (module,))


@functools.cache
def shipped_kinds() -> Kinds:
    values = defined_in("streamconv.blocks", modules_of("streamconv.blocks"))
    found = [value for value in values if isinstance(value, type) and issubclass(value, Block)]
    return tuple(sorted((kind for kind in dict.fromkeys(found) if kind is not Block), key=_order))


def _order(kind: type[Block]) -> tuple[bool, bool, int]:
    """The sort key for kinds of block.

    Defaults come first, since the last that fits a position takes it. This is the order of Megatron's args too.
    """
    return not kind.IS_DEFAULT, kind.POSITION not in HALVES, kind.POSITION
