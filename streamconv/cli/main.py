"""The process around a command: its settings, its signals and its exit."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn


def main() -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin at import, and nothing here uses them
    gc.set_threshold(1_000_000)  # imports and a Plan make many small objects, and no garbage in cycles

    from streamconv.cli.commands import Stopped, execute

    def stop(number: int, frame: object) -> None:
        raise Stopped(number)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    status = 1
    with suppress(BrokenPipeError):
        status = execute(sys.argv[1:])
    if status > 128 or "ray" not in sys.modules:
        os._exit(status)  # everything is flushed; a worker may be held up in fsync, and tearing down a Plan takes time
    sys.exit(status)
