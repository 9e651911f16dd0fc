"""`--metrics-file`: Prometheus text for the node exporter's textfile collector."""

import fcntl
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.publishing.destination import canonical, is_within

# These outlive a failed run, or one that found nothing new: a stalled trainer shows as an old publication.
CARRIED = ("last_success_timestamp_seconds", "last_publish_timestamp_seconds", "iteration")
OPENING = b"# HELP streamconv_"
QUOTED = r'"((?:[^"\\\n]|\\.)*)"'
HELP = {
    "last_run_timestamp_seconds": "When the last run ended.",
    "last_run_succeeded": "1 if the last run ended with status 0.",
    "last_success_timestamp_seconds": "When a run last ended with status 0.",
    "last_publish_timestamp_seconds": "When a run last published a new output.",
    "source_changed": "1 if the last run found a source that it had not converted yet.",
    "iteration": "The training iteration of the newest output.",
    "bytes_written": "Bytes that the last run wrote.",
    "duration_seconds": "How long the last run took.",
}


def require_safe(job: Job) -> None:
    """Refuses a --metrics-file that cannot be replaced safely. It is replaced after every run, a refused one too."""
    path = canonical(job.metrics_file or "")
    if "://" in path:
        raise RefusedError(f"--metrics-file {path} is a URL. Give a path that the node exporter reads.")
    if job.destination and is_within(path, canonical(job.destination)):
        raise RefusedError("--metrics-file lies inside DST, which holds the output alone. Put it elsewhere.")
    if os.access(path, os.R_OK):  # one that may not be read is not written either
        with open(path, "rb") as stream:
            if stream.read(len(OPENING)) not in (b"", OPENING):
                raise RefusedError(f"--metrics-file {path} holds something else, which would be lost. Choose another.")


def write(job: Job, seconds: float, result: dict[str, Any] | None) -> None:
    """Updates this destination's gauges in the metrics file. `result` is None after a failure."""
    values: dict[str, object] = {"last_run_succeeded": 1 if result else 0, "duration_seconds": seconds}
    if result:
        values |= {"last_success_timestamp_seconds": result["last_success"], "bytes_written": result["bytes_written"]}
        values |= {"source_changed": int(result["source_changed"])}
    if result and not result["is_backfill"]:  # a backfill must not hide a stalled trainer
        if result["source_changed"]:
            values["last_publish_timestamp_seconds"] = result["last_success"]
        if result["iteration"] is not None:
            values["iteration"] = result["iteration"]
    values["last_run_timestamp_seconds"] = time.time()
    path = Path(canonical(job.metrics_file or ""))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent):
        series, places = _read(path.read_text(errors="replace") if path.exists() else "")
        label = _label(job, places)
        series[label] = {name: value for name, value in series[label].items() if name in CARRIED} | values
        lines = []
        for name, text in HELP.items():
            if samples := [
                f'streamconv_{name}{{destination="{at}"}} {own[name]}' for at, own in series.items() if name in own
            ]:
                lines += [f"# HELP streamconv_{name} {text}", f"# TYPE streamconv_{name} gauge", *samples]
        lines += [f'# "{at}" is "{place}"' for at, place in places.items()]
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text("\n".join(lines) + "\n", errors="replace")
        draft.replace(path)


def _read(text: str) -> tuple[dict[str, dict[str, object]], dict[str, str]]:
    """Parses a metrics file into the gauges and the full path of each destination, both by label."""
    series: dict[str, dict[str, object]] = defaultdict(dict)
    for name, label, value in re.findall(rf"^streamconv_(\w+)\{{destination={QUOTED}\}} (\S+)$", text, re.MULTILINE):
        series[label][name] = value
    return series, dict(re.findall(rf"^# {QUOTED} is {QUOTED}$", text, re.MULTILINE))


def _label(job: Job, places: dict[str, str]) -> str:
    """Returns the destination's label, and enters it in `places`.

    The label is DST as it was first typed, unless that text stands for another folder already.
    """
    typed, place = _escaped(job.destination), _escaped(canonical(job.destination))
    label = next((label for label, other in places.items() if other == place), place if typed in places else typed)
    places[label] = place
    return label


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", " ")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder against other jobs on this host, where the file system has such locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
