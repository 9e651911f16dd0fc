"""Text and progress for a person, or for a log."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from streamconv.sizes import format_size

LOG_SECONDS = 10.0
UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def show(lines: Iterable[str], stream: TextIO) -> None:
    """Prints lines with control characters escaped: a name from a checkpoint cannot move the cursor or add a line."""
    for line in lines:
        shown = line if line.isprintable() else re.sub(UNPRINTABLE, lambda found: ascii(found[0])[1:-1], line)
        print(shown, file=stream)
    stream.flush()


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield _Log().update
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    bar = bars.Progress(*columns, console=Console(stderr=True), transient=True)

    def update(done: int, total: int) -> None:
        if not bar.task_ids:  # started late, or it would clash with a download's progress bar
            bar.start()
            bar.add_task("", total=total, completed=done)
        bar.update(bar.task_ids[0], completed=done, total=total)

    try:
        yield update
    finally:
        if bar.task_ids:
            bar.stop()


class _Log:
    def __init__(self) -> None:
        self.time, self.done = time.monotonic(), -1

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self.done < 0 or done < self.done:
            self.time, self.done = now, done
        elif now - self.time >= LOG_SECONDS and done > self.done:
            rate = (done - self.done) / (now - self.time)
            line = f"{done / total:.0%}  {format_size(done)} of {format_size(total)}  {format_size(rate)}/s"
            show([f"{line}  {(total - done) / rate:.0f} s left"], sys.stderr)
            self.time, self.done = now, done
