"""How a model is spread over Megatron's ranks."""

from collections.abc import Callable
from math import lcm
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from streamconv.errors import RefusedError
from streamconv.job import Job, flag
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


class Rank(NamedTuple):
    tp: int
    pp: int
    ep: int


class Layout(Struct, frozen=True, kw_only=True):
    """The fields are named as the options. `blocks` counts the layers of each virtual stage, in the order they run."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int = 1
    dp: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    vocab_multiple: int = 128
    megatron_impl: str = "te"
    experts: str = "grouped"
    blocks: tuple[int, ...] = ()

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
        return sizes | {
            SIZE_ARGS["vpp"]: self.vpp if self.vpp > 1 else None,
            "transformer_impl": "local" if self.megatron_impl == "local" else "transformer_engine",
            "moe_grouped_gemm": self.experts == "grouped",
        }

    def summary(self, arch: Architecture) -> dict[str, Any]:
        shown = {"tp", "pp", "megatron_impl"} | ({"ep", "etp", "experts"} if arch.expert_layers else set())
        usual = asdict(Layout(etp=self.etp, experts=self.experts, blocks=self.blocks))
        return {name: value for name, value in asdict(self).items() if name in shown or value != usual[name]}

    def ranks(self) -> list[Rank]:
        """Those that save a file. Megatron numbers TP first for dense layers, and ETP then EP for experts."""
        world = range(lcm(self.tp, self.etp * self.ep))
        pairs = sorted({(n % self.tp, n // self.etp % self.ep) for n in world})
        return [Rank(tp, pp, ep) for pp in range(self.pp) for tp, ep in pairs]

    def folder(self, rank: Rank) -> str:
        return f"mp_rank_{rank.tp:02d}" + f"_{rank.pp:03d}" * (self.pp > 1) + f"_{rank.ep:03d}" * (self.ep > 1)

    def chunk_key(self, block: int) -> str:
        return f"model{block // self.pp}" if self.vpp > 1 else "model"

    def homes(self) -> list[tuple[int, int]]:
        """For each layer, its block and its number there."""
        return [(block, number) for block, count in enumerate(self.blocks) for number in range(count)]

    def with_blocks(self, blocks: tuple[int, ...]) -> "Layout":
        """The stages as they were found, with the options that give them where there are any."""
        stages = [sum(blocks[stage :: self.pp]) for stage in range(self.pp)]
        first, last = (stages[end] if len(set(stages)) > 1 else 0 for end in (0, -1))
        return replace(self, blocks=blocks, first_stage_layers=first or None, last_stage_layers=last or None)


def chosen(job: Job, arch: Architecture, source: Layout | None) -> Layout:
    """What the job does not give stays as in a Megatron source."""
    given = {name: value for name in Layout.__struct_fields__ if (value := getattr(job, name, None)) is not None}
    kept = source or Layout()
    layout = replace(kept, **given)
    if "etp" not in given and kept.etp == kept.tp:
        layout = replace(layout, etp=layout.tp)
    if layout.pp == 1:
        layout = replace(layout, **{"vpp": 1, "first_stage_layers": None, "last_stage_layers": None} | given)
    if layout.megatron_impl == "local" and "experts" not in given:
        layout = replace(layout, experts="sequential")
    problems = _tensor_problems(layout, arch) + _expert_problems(layout, arch, given)
    try:
        layout = replace(layout, blocks=layer_blocks(layout, arch.layers))
    except ValueError as error:
        inherited = [
            f"{flag(name)} {getattr(layout, name)}"
            for name in ("pp", "vpp", "first_stage_layers", "last_stage_layers")
            if name not in given and getattr(layout, name) not in (None, 1)
        ]
        problems.append(
            f"{error}" + (f" The source's {' and '.join(inherited)} holds unless given." if inherited else "")
        )
    if problems:
        raise RefusedError(*problems)
    return layout


def layer_blocks(layout: Layout, layers: int) -> tuple[int, ...]:
    pp, first, last = layout.pp, layout.first_stage_layers, layout.last_stage_layers
    if pp == 1 and (first or last or layout.vpp > 1):
        raise ValueError("--vpp, --first-stage-layers and --last-stage-layers need a pipeline. Give --pp 2 or more.")
    stages, rest = pp - bool(first) - bool(last), layers - (first or 0) - (last or 0)
    if (rest < stages or rest % stages) if stages else rest:
        if first or last:
            raise ValueError(
                f"The first and last stages leave {rest} of {layers} layers for {stages} other stages, which must "
                "share them evenly. Change --first-stage-layers or --last-stage-layers."
            )
        raise ValueError(
            f"--pp {pp} does not divide {layers} layers. Choose {_choices(layers)}, "
            "or even it out with --first-stage-layers or --last-stage-layers."
        )
    counts = [first] * bool(first) + [rest // max(stages, 1)] * stages + [last] * bool(last)
    sizes = [count or 0 for count in counts]
    if any(size % layout.vpp for size in sizes):
        raise ValueError(
            f"--vpp {layout.vpp} does not divide the layers of each stage ({sizes}). Choose one that does."
        )
    return tuple(size // layout.vpp for _ in range(layout.vpp) for size in sizes)


def _tensor_problems(layout: Layout, arch: Architecture) -> list[str]:
    def obstacle(tp: int) -> str | None:
        sizes = {"attention heads": arch.heads, "shared expert units": arch.shared_ffn}
        if len(arch.expert_layers) < arch.layers:
            sizes["MLP units"] = arch.ffn
        if arch.prediction_layers:
            sizes["hidden units"] = arch.hidden
        if not arch.kv_rank:
            sizes["rows of queries, keys and values"] = (arch.heads + 2 * arch.kv_heads) * arch.head_dim
            if tp % arch.kv_heads:  # with fewer groups than ranks, Megatron cuts through them
                sizes["KV groups"] = arch.kv_heads
        elif layout.megatron_impl == "local":
            sizes |= {"latent query rows": arch.q_rank, "latent key rows": arch.kv_rank + arch.rope_dim}
        return next((f"{size} {what}" for what, size in sizes.items() if size % tp), None)

    if found := obstacle(layout.tp):
        return [
            f"--tp {layout.tp} does not divide {found}. Choose {_choices(arch.heads, lambda tp: not obstacle(tp))}."
        ]
    return []


def _expert_problems(layout: Layout, arch: Architecture, given: dict[str, Any]) -> list[str]:
    if not arch.expert_layers:
        return [
            f"{flag(name)} means nothing for a model without experts. Leave it out."
            for name in ("ep", "etp", "experts")
            if given.get(name, 1) != 1
        ]
    problems = []
    if arch.experts % layout.ep:
        problems.append(f"--ep {layout.ep} does not divide {arch.experts} experts. Choose {_choices(arch.experts)}.")
    if arch.expert_ffn % layout.etp:
        problems.append(f"--etp {layout.etp} does not divide {arch.expert_ffn} expert units. Choose one that does.")
    if layout.megatron_impl == "local" and layout.experts == "grouped":
        problems.append("--experts grouped needs Transformer Engine. Give --megatron-impl te, or leave it out.")
    return problems


def _choices(size: int, fits: Callable[[int], bool] = bool) -> str:
    *others, last = [str(n) for n in range(1, min(size, 4096) + 1) if size % n == 0 and fits(n)]
    return f"{', '.join(others)} or {last}" if others else last
