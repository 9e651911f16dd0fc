"""The layout that a job asks for, if Megatron can have it."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from streamconv.blocks.moe import Moe
from streamconv.checkpoints.megatron import hybrid, pp_layout
from streamconv.checkpoints.megatron.layout import Layout, has_like_layers
from streamconv.errors import RefusedError
from streamconv.job import Job, flag
from streamconv.model.architecture import Architecture
from streamconv.model.block import needs_transformer_engine

UNEVEN = ("first_stage_layers", "last_stage_layers")


def chosen(job: Job, arch: Architecture, source: Layout | None, notes: list[str]) -> Layout:
    """The job's layout. What it does not give stays as in a Megatron source."""
    given = {name: value for name in Layout.__struct_fields__ if (value := getattr(job, name, None)) is not None}
    kept = source or Layout()
    layout = replace(kept, **given)
    if "etp" not in given and kept.etp == kept.tp:
        layout = replace(layout, etp=1 if arch.has_experts and arch.mlp_bias else layout.tp)
    if hybrid.why_needed(arch) and "layer_keys" not in given:
        layout = replace(layout, layer_keys="hybrid")
    if layout.layer_keys == "stacked" and "layer_keys" not in given and not has_like_layers(arch):
        layout = replace(layout, layer_keys="separate")
    if layout.is_hybrid:  # HybridModel has no other modules
        layout = replace(layout, **{"megatron_impl": "te", "experts": "grouped"} | given)
    if layout.megatron_impl == "local" and "experts" not in given:
        layout = replace(layout, experts="sequential")
    problems = _tensor_problems(layout, arch) + _expert_problems(layout, arch, given)
    problems += _key_problems(layout, kept, arch)
    try:
        layout = _with_stages(layout, kept, arch, given, notes)
    except ValueError as error:
        problems.append(str(error))
    problems += [problem for block in arch.used for problem in block.layout_problems(arch, layout)]
    if arch.norm_plus_one and not problems:
        problems += needs_transformer_engine("norms whose gain is 1 + w", layout)
    if problems:
        raise RefusedError(*dict.fromkeys(problems))
    return layout


def _with_stages(layout: Layout, kept: Layout, arch: Architecture, given: dict[str, Any], notes: list[str]) -> Layout:
    """The layout with the layers of each virtual stage. Raises ValueError with a problem and its cure."""
    is_same_pipeline = (layout.pp, layout.vpp) == (kept.pp, kept.vpp) and given.keys().isdisjoint(UNEVEN)
    if "pp_layout" in given:
        layout = _staged_by_text(layout, given["pp_layout"], arch, given)
    elif is_same_pipeline and layout.is_hybrid and kept.is_hybrid and kept.stage_layers:
        return layout  # its stages may end within a layer
    elif layout.pp_layout is None:
        layout = _evenly_staged(layout, arch, given, notes)
    else:
        try:
            layout = _staged_by_text(layout, layout.pp_layout, arch, given | {"pp": layout.pp})
        except ValueError:
            notes.append(
                f"The run's pipeline layout, {layout.pp_layout!r:.80}, does not fit these stages, and is left."
            )
            layout = _evenly_staged(replace(layout, pp_layout=None, vpp=given.get("vpp", 1)), arch, given, notes)
    if layout.is_hybrid:
        return replace(layout, stage_layers=tuple(arch.blocks_per_layer * n for n in layout.stage_layers))
    return layout


def _evenly_staged(layout: Layout, arch: Architecture, given: dict[str, Any], notes: list[str]) -> Layout:
    if layout.pp == 1:
        layout = replace(layout, vpp=given.get("vpp", 1), **{name: given.get(name) for name in UNEVEN})
    try:
        return replace(layout, stage_layers=layers_by_stage(layout, arch.layers))
    except ValueError as error:
        if unasked := [name for name in UNEVEN if name not in given and getattr(layout, name)]:
            notes.append("The source's uneven first or last stage does not fit these stages, and is left.")
            return _evenly_staged(replace(layout, **dict.fromkeys(unasked)), arch, given, notes)
        inherited = [
            f"{flag(name)} {getattr(layout, name)}"
            for name in ("pp", "vpp")
            if name not in given and getattr(layout, name) not in (None, 1)
        ]
        remark = f" The source's {' and '.join(inherited)} holds unless given." if inherited else ""
        raise ValueError(f"{error}{remark}") from None


def _staged_by_text(layout: Layout, text: str, arch: Architecture, given: dict[str, Any]) -> Layout:
    """Without --pp or --vpp, the source's PP size stays if it divides the stages. Else each stage is a rank."""
    named = f"--pp-layout {text!r:.80}"
    if clashing := [flag(name) for name in UNEVEN if name in given]:
        raise ValueError(f"--pp-layout says how many layers each stage has. Leave out {' and '.join(clashing)}.")
    try:
        count = len(pp_layout.checked_stages(text, arch.layers, arch.prediction_layers))
    except ValueError as error:
        even = pp_layout.of_stage_layers([arch.layers // 2, arch.layers - arch.layers // 2], arch.prediction_layers)
        raise ValueError(f"{named} does not fit: {error}. Correct it; two stages would be '{even}'.") from None
    pp = layout.pp
    if "pp" not in given and ("vpp" in given or pp == 1 or count % pp):
        pp = max(count // given.get("vpp", 1), 1)
    vpp = given.get("vpp", max(count // pp, 1))
    if pp * vpp != count or (pp == 1 and vpp > 1):
        choices = _choices(count, lambda size: size > 1 or count == 1)
        raise ValueError(
            f"{named} has {count} stages, which PP and VPP must make up. Give --pp {choices}, and no --vpp."
        )
    layout = replace(layout, pp=pp, vpp=vpp, stage_layers=pp_layout.layers_by_stage(text), **dict.fromkeys(UNEVEN))
    earliest = count - 1 if layout.is_hybrid else count - pp
    if layout.prediction_stage < earliest:
        where = "the last stage of a hybrid" if layout.is_hybrid else "the last virtual stage of a rank"
        raise ValueError(f"Megatron has prediction layers only on {where}. Move the m in {named} there.")
    return layout


def _key_problems(layout: Layout, kept: Layout, arch: Architecture) -> list[str]:
    if (reason := hybrid.why_needed(arch)) and not layout.is_hybrid:
        return [f"{reason} Give --layer-keys hybrid."]
    problems = []
    if layout.layer_keys == "stacked" and not has_like_layers(arch):
        problems.append("--layer-keys stacked needs layers that are all alike, and these differ. Give separate.")
    if layout.is_hybrid != kept.is_hybrid and "spec" in arch.extras:
        problems.append(
            f"The run's spec builds layers for --layer-keys {kept.layer_keys}. Keep those, or if the spec does not "
            "matter, give --ignore-setting spec."
        )
    if layout.is_hybrid != kept.is_hybrid and arch.extras.get("rotary_interleaved"):
        problems.append(
            "GPTModel and HybridModel compute different ropes from the run's rotary_interleaved. "
            f"Give --layer-keys {kept.layer_keys}."
        )
    if layout.is_hybrid:
        problems += [
            f"Megatron's HybridModel cannot build {obstacle}. Give --layer-keys separate."
            for obstacle in hybrid.obstacles(arch)
        ]
        otherwise = "" if reason else ", or --layer-keys separate"
        problems += [
            f"Megatron's HybridModel has only {flag(name)} {only}. Give that{otherwise}."
            for name, only in (("megatron_impl", "te"), ("experts", "grouped"))
            if getattr(layout, name) != only
        ][:1]
    return problems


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
