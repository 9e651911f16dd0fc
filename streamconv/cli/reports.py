"""Results as lines of text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from streamconv.checkpoints.format import Format
from streamconv.errors import some
from streamconv.model.architecture import Architecture
from streamconv.results import Diff, FileInfo, Inspection, Result, Summary, TensorInfo, Verification
from streamconv.sizes import format_size

MOST_FILES = 12


def inspect(found: Inspection) -> Iterator[str]:
    yield from _source(found)
    yield from (_row("note", note) for note in found.notes)
    yield from map(_tensor, found.tensors)


def plan(summary: Summary) -> Iterator[str]:
    yield from _source(summary.source)
    yield _row("target", summary.format, _layout(summary.layout))
    weights = [file for file in summary.files if file.tensor_count]
    is_long = len(weights) > MOST_FILES and not weights[0].tensors
    yield from _files(weights[:4] if is_long else weights)
    if is_long:
        yield _row("", f"... and {len(weights) - 4:,} more files of weights")
    if others := [file.path.rpartition("/")[2] for file in summary.files if not file.tensor_count]:
        yield _row("", ", ".join(others))
    download = f"{format_size(summary.download)} in the hub cache" if summary.download else ""
    yield _row(
        "needs", f"{format_size(summary.size)} of disk", download, f"up to {format_size(summary.memory)} of memory"
    )
    if summary.checks:
        yield _row("checks", f"{summary.checks:,} tensors must equal another")
    yield from _remarks(summary)


def convert(result: Result) -> Iterator[str]:
    if result.summary is None:
        yield f"{result.output} is up to date: its source has not changed."
    elif result.status == "rehearsed":
        yield from plan(result.summary)
        yield f"Dry run: the job can write {result.output}. Nothing was written."
    else:
        yield from _source(result.summary.source)
        yield _row("target", result.summary.format, _layout(result.summary.layout))
        yield from _remarks(result.summary)
        resumed = f", after {format_size(result.bytes_resumed)} of an earlier run" if result.bytes_resumed else ""
        nodes = f" on {len(result.by_node)} Ray nodes or GPUs" if len(result.by_node) > 1 else ""
        yield f"Wrote {format_size(result.bytes_written)} to {result.output} in {result.seconds:.1f} s{nodes}{resumed}."
        if result.advice:
            yield result.advice


run = convert


def verify(result: Verification) -> Iterator[str]:
    yield from result.problems
    yield from result.notes
    if result.largest_logit_difference is not None:
        yield f"The largest difference of logits is {result.largest_logit_difference:.3g}."
    if result.ok:
        against = "their manifest and their source" if result.against_source else "their manifest"
        yield f"The {result.files} files of {result.output} ({format_size(result.size)}) match {against}."
    else:
        yield f"{result.output} is not sound. To fix a damaged file, delete it and run its job again."


def diff(result: Diff) -> Iterator[str]:
    yield from result.settings
    for tensor in result.tensors:
        gap = "" if tensor.largest is None else f"differs by up to {tensor.largest:.3g}"
        yield f"{tensor.name}: {', '.join(filter(None, (gap, tensor.detail)))}"
    yield from result.notes
    if result.same:
        yield f"The same: {result.compared:,} tensors compared."
    else:
        yield f"Different: {len(result.tensors):,} tensors and {len(result.settings)} settings."


def formats(known: tuple[Format, ...]) -> Iterator[str]:
    for format in known:
        ways = " and ".join(way for way, module in (("read", format.reader), ("written", format.writer)) if module)
        yield f"{format.name} ({ways}): {format.description}"
        yield f"  families  {', '.join(format.families)}"
        yield f"  proof     {format.proof}"
    yield "Any format converts to any other that has the model's family."


def _source(found: Inspection) -> Iterator[str]:
    yield _row("source", found.source)
    iteration = "" if found.iteration is None else f"iteration {found.iteration:,}"
    yield _row("", found.format, iteration, _layout(found.layout))
    sizes = " + ".join(f"{format_size(size)} of {dtype}" for dtype, size in found.bytes_by_dtype.items())
    yield _row("model", found.model_type, f"{found.parameters:,} parameters", sizes)
    if found.architecture:
        yield _row("", *_architecture(found.architecture))


def _architecture(arch: Architecture) -> Iterator[str]:
    yield from (f"{arch.layers} layers", f"hidden {arch.hidden}", f"{arch.heads} heads")
    blocks = sorted(arch.used, key=lambda block: block.POSITION)
    yield from (block.summary(arch) for block in blocks)


def _layout(layout: dict[str, Any]) -> str:
    sizes = " x ".join(f"{name.upper()} {value}" for name, value in layout.items() if len(name) <= 3)
    others = [f"{name.replace('_', ' ')} {value}" for name, value in layout.items() if len(name) > 3]
    return ", ".join(filter(None, (sizes, *others)))


def _files(files: list[FileInfo]) -> Iterator[str]:
    for file in files:
        yield _row("", f"{file.path}  {format_size(file.size)}", f"{file.tensor_count:,} tensors")
        yield from map(_tensor, file.tensors)


def _tensor(tensor: TensorInfo) -> str:
    sources = "" if tensor.sources == (tensor.name,) else f"  <- {', '.join(tensor.sources) or 'generated'}"
    return f"{'':10}{tensor.name}  {tensor.dtype} {list(tensor.shape)}{sources}"


def _remarks(summary: Summary) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in summary.dropped.items():
        by_reason[re.sub(r"(?<=^the same bytes as ).*", "another tensor", reason)].append(name)
    yield from (_row("left", f"{some(names)}: {reason}") for reason, names in by_reason.items())
    files = defaultdict(list)
    for name, reason in summary.left_files.items():
        files[reason].append(name)
    yield from (_row("left", f"{some(names, MOST_FILES)}: {reason}") for reason, names in files.items())
    yield from (_row("note", note) for note in summary.notes)


def _row(label: str, *parts: object) -> str:
    return f"{label:8}{', '.join(str(part) for part in parts if part)}"
