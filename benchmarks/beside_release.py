"""This checkout beside an earlier commit, in alternating pairs: `python -m benchmarks.beside_release COMMIT`."""

import argparse
import compileall
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import measuring as m
from benchmarks.__main__ import line, module, table
from benchmarks.cases import GB, TP4_PP2
from tests.consumers.minio import serving

ROOT = Path(__file__).parents[1]
FORMS = {"hf": "--to hf", "TP4 x PP2": TP4_PP2, "megatron-dist": "--to megatron-dist"}
COLUMNS = "Job", "Then, s", "Now, s", "Now / then", "CPU, now / then", "Then, MiB", "Now, MiB"


def compare(title, trees, argv, pairs, env=None, before=lambda: None):
    """The ratios are medians over the pairs."""
    timings = {tree: [] for tree in trees}
    for pair in range(pairs):
        for tree in trees[:: 1 if pair % 2 else -1]:
            before()
            command = [sys.executable, "-P", "-m", "streamconv", *argv]
            timings[tree].append(m.timed(command, (env or {}) | {"PYTHONPATH": str(tree)}))
    both = list(zip(*timings.values(), strict=True))
    seconds = [statistics.median(timing.wall for timing in side) for side in timings.values()]
    ratios = [statistics.median(getattr(now, of) / getattr(then, of) for then, now in both) for of in ("wall", "cpu")]
    memory = [max(timing.memory for timing in side) >> 20 for side in timings.values()]
    line((title, *seconds, *(f"{ratio:.3f}" for ratio in ratios), *memory))


def locally(trees, source, out, place, pairs):
    for title, options in FORMS.items():
        argv = "convert", source, out, *options.split()
        compare(f"To {title}, {place}", trees, argv, pairs, before=lambda: m.remove(out))
    m.remove(out)


def on_minio(trees, source, folder, pairs):
    with serving(folder) as env:
        m.timed([*module("interfaces"), "upload", source, "s3://bucket/source"], env)
        for title, options in FORMS.items():
            argv = "convert", "s3://bucket/source", "s3://bucket/out", *options.split()
            clear = [*module("interfaces"), "delete", "s3://bucket/out"]
            compare(f"To {title}, MinIO to MinIO", trees, argv, pairs, env, lambda clear=clear: m.timed(clear, env))
    m.remove(folder)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.beside_release", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("groups", nargs="*", default=["disk", "tmpfs", "minio"])
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    with ExitStack() as stack:
        disk, tmpfs = (Path(stack.enter_context(tempfile.TemporaryDirectory(dir=at))) for at in (None, "/dev/shm"))
        subprocess.run(["git", "archive", "-o", disk / "then.tar", options.commit, "streamconv"], cwd=ROOT, check=True)
        shutil.unpack_archive(disk / "then.tar", disk / "then")
        trees = disk / "then", ROOT
        for tree in trees:
            compileall.compile_dir(tree / "streamconv", quiet=1)  # as an installation has it
        m.timed([*module("synthetic"), source := disk / "source", "llama", 4 * GB, options.seed])
        m.timed(["sync", *m.files(source)])
        print(f"Seed {options.seed}, {m.CORES} cores, {m.size_of(source) / GB:.2f} GB, {options.pairs} pairs.")
        table(COLUMNS)
        for place, folder in ("disk", disk), ("tmpfs", tmpfs):
            if place in options.groups:
                locally(trees, source, folder / "out", place, options.pairs)
        if "minio" in options.groups:
            on_minio(trees, source, disk / "minio", options.pairs)


if __name__ == "__main__":
    main()
