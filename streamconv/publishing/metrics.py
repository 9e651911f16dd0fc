"""`--metrics-file`: Prometheus text for the node exporter's textfile collector."""

import os
import re
import time
from pathlib import Path
from typing import Any

from streamconv.errors import RefusedError
from streamconv.job import Job
from streamconv.publishing.destination import canonical, is_within

# These outlive a failed run, or one that found nothing new: a stalled trainer shows as an old publication.
CARRIED = ("last_success_timestamp_seconds", "last_publish_timestamp_seconds", "iteration")
OPENING = b"# HELP streamconv_"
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
    """The file is replaced after every run, a refused one too."""
    path = canonical(job.metrics_file or "")
    if "://" in path:
        raise RefusedError(f"--metrics-file {path} is a URL. Give a path that the node exporter reads.")
    if job.destination and is_within(path, canonical(job.destination)):
        raise RefusedError("--metrics-file lies inside DST, which holds the output alone. Put it elsewhere.")
    if os.path.exists(path):
        with open(path, "rb") as stream:
            if stream.read(len(OPENING)) not in (b"", OPENING):
                raise RefusedError(f"--metrics-file {path} holds something else, which would be lost. Choose another.")


def write(job: Job, seconds: float, result: dict[str, Any] | None) -> None:
    """`result` is None after a failure."""
    values = {"last_run_succeeded": int(bool(result)), "duration_seconds": seconds}
    if result:
        values |= {"last_success_timestamp_seconds": result["last_success"], "bytes_written": result["bytes_written"]}
        values |= {"source_changed": int(result["source_changed"])}
        values |= {"last_publish_timestamp_seconds": result["last_success"]} if result["source_changed"] else {}
        values |= {} if result["iteration"] is None else {"iteration": result["iteration"]}
    path = Path(job.metrics_file or "").expanduser()
    earlier = re.findall(r"^streamconv_(\w+)\{.*\} (\S+)$", path.read_text() if path.exists() else "", re.MULTILINE)
    now = {name: value for name, value in earlier if name in CARRIED} | values
    now["last_run_timestamp_seconds"] = time.time()
    label = job.destination.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", " ")
    lines = [
        f'# HELP streamconv_{name} {text}\n# TYPE streamconv_{name} gauge\nstreamconv_{name}{{destination="{label}"}} '
        f"{now[name]}\n"
        for name, text in HELP.items()
        if name in now
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text("".join(lines), errors="replace")
    draft.replace(path)
