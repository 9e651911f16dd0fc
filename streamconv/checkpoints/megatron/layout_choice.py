"""The layout that a job asks for, if Megatron can have it."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from streamconv.blocks.moe import Moe
from streamconv.checkpoints.megatron.layout import Layout
from streamconv.errors import RefusedError
from streamconv.job import Job, flag
from streamconv.model.architecture import Architecture


def chosen(job: Job, arch: Architecture, source: Layout | None) -> Layout:
    """The job's layout. What it does not give stays as in a Megatron source."""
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
        layout = replace(layout, stage_layers=layers_by_stage(layout, arch.layers))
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


def layers_by_stage(layout: Layout, layers: int) -> tuple[int, ...]:
    pp, first, last = layout.pp, layout.first_stage_layers, layout.last_stage_layers
    if pp == 1 and (first or last or layout.vpp > 1):
        raise ValueError("--vpp, --first-stage-layers and --last-stage-layers need a pipeline. Give --pp 2 or more.")
    ends = [count for count in (first, last) if count]
    stages, rest = pp - len(ends), layers - sum(ends)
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
    sizes = [count for count in (first, *[rest // max(stages, 1)] * stages, last) if count]
    if any(size % layout.vpp for size in sizes):
        raise ValueError(
            f"--vpp {layout.vpp} does not divide the layers of each stage ({sizes}). Choose one that does."
        )
    return tuple(size // layout.vpp for _ in range(layout.vpp) for size in sizes)


def _tensor_problems(layout: Layout, arch: Architecture) -> list[str]:
    def obstacle(tp: int) -> str | None:
        sizes = (item for block in arch.used for item in block.cut_by_tp(arch, replace(layout, tp=tp)).items())
        unshared = sorted(((what, size) for what, size in sizes if size % tp), key=lambda item: "heads" not in item[0])
        return next((f"{size} {what}" for what, size in unshared), None)

    if found := obstacle(layout.tp):
        return [
            f"--tp {layout.tp} does not divide {found}. Choose {_choices(arch.heads, lambda tp: not obstacle(tp))}."
        ]
    return []


def _expert_problems(layout: Layout, arch: Architecture, given: dict[str, Any]) -> list[str]:
    if not arch.has_experts:
        return [
            f"{flag(name)} means nothing for a model without experts. Leave it out."
            for name in ("ep", "etp", "experts")
            if given.get(name, 1) != 1
        ]
    moe, problems = arch.block(Moe), []
    if moe.experts % layout.ep:
        problems.append(f"--ep {layout.ep} does not divide {moe.experts} experts. Choose {_choices(moe.experts)}.")
    if moe.expert_ffn % layout.etp:
        problems.append(f"--etp {layout.etp} does not divide {moe.expert_ffn} expert units. Choose one that does.")
    if layout.megatron_impl == "local" and layout.experts == "grouped":
        problems.append("--experts grouped needs Transformer Engine. Give --megatron-impl te, or leave it out.")
    return problems


def _choices(size: int, fits: Callable[[int], bool] = bool) -> str:
    *others, last = [str(n) for n in range(1, min(size, 4096) + 1) if size % n == 0 and fits(n)]
    return f"{', '.join(others)} or {last}" if others else last
