"""The least that a job with work of its own must do, on every core: `python -m benchmarks.limits NAME SRC DST`.

The output is no checkpoint. It goes to small pages on tmpfs, as a copy's does.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.measuring import CORES
from streamconv.containers import safetensors
from streamconv.storage import local


def transposing(source):
    def bands(view):
        values = np.memmap(view.source.url, np.int16, "r", view.offset, view.shape).view(np.ndarray)
        if values.ndim < 2 or ".h." not in view.origin:
            yield values
            return
        for left in range(0, values.shape[1], 384):
            band = values[:, left : left + 384]
            out = np.empty(band.shape[::-1], np.int16)
            for top in range(0, len(band), 128):
                out[:, top : top + 128] = band[top : top + 128].copy().T
            yield out

    files = (local.stat(str(path)) for path in source.glob("*.safetensors"))
    return [bands(view) for file in files for view in safetensors.index(file).values()]


def decompressing(source):
    """Tiles are written as they come, and not put in their places."""
    from streamconv.containers import hdf5

    def tiles(tiled):
        entries = np.frombuffer(tiled.table, np.int64).reshape(-1, 3).tolist()
        for start in range(0, len(entries), 32):
            yield from tiled.tiles(entries[start : start + 32])

    return [tiles(view.source) for view in hdf5.index(local.stat(str(source / "model.mdl")), "model")[0].values()]


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    Path(target).mkdir()

    def write(number, parts):
        with open(f"{target}/{number}", "wb") as out:
            out.writelines(parts)

    jobs = globals()[name](Path(source))
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write, range(len(jobs)), jobs))
