"""This checkout beside an earlier commit, in alternating pairs: `python -m benchmarks.beside_release COMMIT`."""

import argparse
import compileall
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import measuring as m
from benchmarks.__main__ import STREAMCONV, Bench, line, module, table
from benchmarks.cases import GB, GROUPS, LLAMA, TP4_PP2
from tests.consumers.minio import serving

ROOT = Path(__file__).parents[1]
FORMS = {"hf": "--to hf", "TP4 x PP2": TP4_PP2, "megatron-dist": "--to megatron-dist"}
COLUMNS = "Job", "Then, s", "Now, s", "Now / then", "CPU, now / then", "Then, MiB", "Now, MiB"


class Pairs:
    def __init__(self, bench, trees, count):
        self.bench, self.trees, self.count = bench, trees, count

    def compare(self, title, argv, before=lambda: None, env=None, huge_pages=True, program="streamconv"):
        """Prints one row. Its ratios are medians over the pairs. Another program prints its own seconds first."""
        timings = {tree: [] for tree in self.trees}
        command = [sys.executable, "-P", "-m", program, *argv]
        for pair in range(self.count):
            for tree in self.trees if pair % 2 else reversed(self.trees):
                before()
                timing = m.timed(command, (env or {}) | {"PYTHONPATH": f"{tree}:{ROOT}"}, huge_pages)
                is_own = program == "streamconv"
                timings[tree].append(timing if is_own else replace(timing, wall=float(timing.out.split()[0])))
        both = list(zip(*timings.values(), strict=True))
        seconds = [statistics.median(timing.wall for timing in side) for side in timings.values()]
        wall = statistics.median(now.wall / then.wall for then, now in both)
        cpu = statistics.median(now.cpu / then.cpu for then, now in both)
        memory = [max(timing.memory for timing in side) >> 20 for side in timings.values()]
        line((title, *seconds, f"{wall:.3f}", f"{cpu:.3f}", *memory))

    def row(self, case):
        bench = self.bench
        source, out = bench.source(case.source, case.size), bench.output(case)
        if "{source}" in case.job:
            return self.compare(case.title, bench.command(case))
        size = json.loads(m.timed([*STREAMCONV, "plan", source, *case.job.split(), "--json"]).out)["size"]

        def before():
            bench.prepare(case, source, size, case.huge_pages)

        self.compare(case.title, ["convert", source, out, *case.job.split()], before, huge_pages=case.huge_pages)
        return m.remove(out)

    def on_disk(self):
        for title, options in FORMS.items():
            self.row(replace(GROUPS["disk"][0], title=f"Llama to {title}, on disk", job=options))

    def from_python(self):
        source, out = self.bench.source(LLAMA, 4 * GB), self.bench.tmpfs / "out"
        for title, ray in ("on threads", "off"), ("on Ray, with its start-up", "local"):
            argv = "engine", source, out, ray
            self.compare(f"From Python {title}", argv, lambda: m.remove(out), program="benchmarks.interfaces")
        m.remove(out)

    def on_minio(self):
        step, folder = module("interfaces"), self.bench.disk / "minio"
        with serving(folder) as env:
            m.timed([*step, "upload", self.bench.source(LLAMA, 4 * GB), "s3://bucket/source"], env)
            for title, options in FORMS.items():
                argv = "convert", "s3://bucket/source", "s3://bucket/out", *options.split()
                clear = [*step, "delete", "s3://bucket/out"]
                self.compare(f"Llama to {title}, MinIO to MinIO", argv, lambda clear=clear: m.timed(clear, env), env)
        m.remove(folder)


def main():
    usual = [name for name in GROUPS if name not in ("large", "gpu")]
    parser = argparse.ArgumentParser("python -m benchmarks.beside_release", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument(
        "groups", nargs="*", default=usual, help=f"{', '.join(usual)}; if named: forms, python, minio, large"
    )
    parser.add_argument("--only", default="", help="only the jobs whose title this regular expression finds")
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        disk = Path(folder)
        subprocess.run(["git", "archive", "-o", disk / "then.tar", options.commit, "streamconv"], cwd=ROOT, check=True)
        shutil.unpack_archive(disk / "then.tar", disk / "then")
        trees = disk / "then", ROOT
        for tree in trees:
            compileall.compile_dir(tree / "streamconv", quiet=1)  # as an installation has it
        pairs = Pairs(Bench(disk, Path(tmpfs), options.seed, repeats=1), trees, options.pairs)
        print(f"Seed {options.seed}, {m.CORES} cores, {options.pairs} pairs.")
        table(COLUMNS)
        for group in options.groups:
            if group == "forms":
                pairs.on_disk()
            elif group == "python":
                pairs.from_python()
            elif group == "minio":
                pairs.on_minio()
            else:
                for case in GROUPS[group]:
                    if re.search(options.only, case.title) and not case.title.startswith("The same"):
                        pairs.row(case)


if __name__ == "__main__":
    main()
