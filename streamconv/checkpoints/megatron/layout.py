"""How a model is spread over Megatron's ranks."""

from math import lcm
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from streamconv.checkpoints.megatron import pp_layout
from streamconv.errors import RefusedError
from streamconv.model.architecture import Architecture

SIZE_ARGS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "dp": "data_parallel_size",
    "first_stage_layers": "decoder_first_pipeline_num_layers",
    "last_stage_layers": "decoder_last_pipeline_num_layers",
    "vocab_multiple": "make_vocab_size_divisible_by",
}
MOST_RANKS = 1 << 16
FILE = "model_optim_rng.pt"  # in each rank's folder


class Rank(NamedTuple):
    tp: int
    pp: int
    ep: int


class Layout(Struct, frozen=True, kw_only=True):
    """Megatron's parallel sizes and layer implementation. The fields are named as the options.

    `stage_layers` counts the layers of each virtual stage, in their order. A hybrid has two for each of the model's;
    the options count the model's.
    """

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int = 1
    dp: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    pp_layout: str | None = None
    vocab_multiple: int = 128
    megatron_impl: str = "te"
    experts: str = "grouped"
    layer_keys: str = "stacked"
    stage_layers: tuple[int, ...] = ()

    @property
    def is_te(self) -> bool:
        return self.megatron_impl == "te"

    @property
    def is_hybrid(self) -> bool:
        return self.layer_keys == "hybrid"

    @property
    def prediction_stage(self) -> int:
        """The virtual stage that has the prediction layers."""
        stages = pp_layout.stages(self.pp_layout or "")
        return next((number for number, stage in enumerate(stages) if "m" in stage), len(self.stage_layers) - 1)

    @staticmethod
    def from_args(args: dict[str, Any]) -> "Layout":
        sizes: dict[str, Any] = {name: args[key] for name, key in SIZE_ARGS.items() if args.get(key) is not None}
        sizes.setdefault("tp", args.get("model_parallel_size", 1))
        if bad := [name for name, size in sizes.items() if type(size) is not int or not 0 < size <= MOST_RANKS]:
            raise RefusedError(f"In the args, {SIZE_ARGS[bad[0]]} is not a size. The checkpoint is damaged.")
        is_local = args.get("transformer_impl") == "local"
        experts = "sequential" if is_local or args.get("moe_grouped_gemm") is False else "grouped"
        return Layout(**{"etp": sizes["tp"]} | sizes, megatron_impl="local" if is_local else "te", experts=experts)

    def args(self) -> dict[str, Any]:
        sizes = {key: getattr(self, name) for name, key in SIZE_ARGS.items()}
        if self.pp_layout and not self.is_hybrid:
            sizes[pp_layout.ARG] = self.pp_layout
        return sizes | {
            SIZE_ARGS["vpp"]: self.vpp if self.vpp > 1 else None,
            "transformer_impl": "local" if self.megatron_impl == "local" else "transformer_engine",
            "moe_grouped_gemm": self.experts == "grouped",
        }

    def summary(self, arch: Architecture) -> dict[str, Any]:
        shown = {"tp", "pp", "megatron_impl"} | ({"ep", "etp", "experts"} if arch.has_experts else set())
        keys = "stacked" if has_like_layers(arch) else "separate"
        usual = asdict(Layout(etp=self.etp, experts=self.experts, layer_keys=keys, stage_layers=self.stage_layers))
        return {name: value for name, value in asdict(self).items() if name in shown or value != usual[name]}

    def ranks(self) -> list[Rank]:
        """The ranks that save a file. Megatron numbers TP first for dense layers, and ETP then EP for experts."""
        world = range(lcm(self.tp, self.etp * self.ep))
        pairs = sorted({(n % self.tp, n // self.etp % self.ep) for n in world})
        return [Rank(tp, pp, ep) for pp in range(self.pp) for tp, ep in pairs]

    def folder(self, rank: Rank) -> str:
        suffixes = [f"_{number:03d}" for number, size in ((rank.pp, self.pp), (rank.ep, self.ep)) if size > 1]
        return f"mp_rank_{rank.tp:02d}" + "".join(suffixes)

    def model_key(self, stage: int) -> str:
        return f"model{stage // self.pp}" if self.vpp > 1 else "model"

    def homes(self) -> list[tuple[int, int]]:
        """For each of Megatron's layers, its virtual stage and its number there."""
        return [(stage, number) for stage, count in enumerate(self.stage_layers) for number in range(count)]


def needs_te(arch: Architecture) -> bool:
    """Whether Megatron has no local layers for this model."""
    local = Layout(megatron_impl="local")
    return any(block.ONLY_IN_BRIDGE or list(block.layout_problems(arch, local)) for block in arch.used)


def has_like_layers(arch: Architecture) -> bool:
    """Whether all layers have the same blocks, so that they can be stacked."""
    if not all(block.IS_STACKED for block in arch.used):
        return False
    blocks = (block for layer, block in arch.blocks if layer is not None and layer < arch.layers)
    kinds = [type(block) for block in blocks if not block.IS_STACKED_BY_NAME]
    return all(kinds.count(kind) == arch.layers for kind in set(kinds))
