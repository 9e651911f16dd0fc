"""Times streamconv beside a parallel copy and a peer, and prints Markdown tables."""

import argparse
import compileall
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks import chart
from benchmarks import measuring as m
from benchmarks.cases import GB, GROUPS, INTERFACES, LLAMA, SMOLLM2, Case
from tests.consumers.minio import serving

STREAMCONV = [sys.executable, "-m", "streamconv"]
COLUMNS = "Job", "GB", "Seconds", "CPU s", "MiB", "Read", "Copy s", "x copy", "Peer s", "Peer MiB", "x faster"
PEER_REPEATS = 2


def module(name):
    return [sys.executable, "-m", f"benchmarks.{name}"]


class Bench:
    def __init__(self, disk, tmpfs, seed, repeats):
        self.disk, self.tmpfs, self.seed, self.repeats = disk, tmpfs, seed, repeats
        self.sources, self.bars, self.remarks = {}, {}, []

    def source(self, steps, size):
        """Made on first use. Only the sources of one shape are kept, to bound the disk space."""
        if (steps, size) in self.sources:
            return self.sources[steps, size]
        if len(steps) == 1:
            m.remove(self.disk / "sources")
            self.sources.clear()
        before = steps[1:] and self.source(steps[:-1], size)
        folder = self.sources[steps, size] = self.disk / "sources" / str(len(self.sources))
        if steps == SMOLLM2:
            m.timed([*STREAMCONV, "convert", steps[0], folder, "--to", "hf"])
        elif not before:
            m.timed([*module("synthetic"), folder, steps[0], size, self.seed])
        elif steps[-1].startswith("--"):
            m.timed([*STREAMCONV, "convert", before, folder, *steps[-1].split()])
        else:
            m.timed([*module("foreign"), steps[-1], before, folder])
        m.timed(["sync", *m.files(folder)])
        return folder

    def prepare(self, case, source, size, huge):
        m.remove(self.output(case))
        m.evict(source) if case.cold else m.warm(source)
        if not case.on_disk:
            m.touch_memory(self.tmpfs, size * 9 // 8, huge)

    def once(self, case, argv, source, size, huge=False):
        self.prepare(case, source, size, huge)
        return m.timed(argv, huge_pages=case.huge_pages)

    def command(self, case):
        """The words of a job that is a whole command."""
        places = {"source": self.source(case.source, case.size), "origin": self.source(case.source[:1], case.size)}
        return [word.format(**places) for word in case.job.split()]

    def output(self, case):
        return (self.disk if case.on_disk else self.tmpfs) / "out"

    def row(self, case):
        source, out = self.source(case.source, case.size), self.output(case)
        if "{source}" in case.job:
            ours = m.fastest([m.timed([*STREAMCONV, *self.command(case)]) for _ in range(self.repeats)])
            return case.title, m.size_of(source) / 1e9, ours.wall, ours.cpu, ours.memory >> 20
        plan = m.timed([*STREAMCONV, "plan", source, *case.job.split(" --device")[0].split(), "--json"])
        size, plain = json.loads(plan.out)["size"], source if case.cold else self.disk / "plain"
        m.remove(self.disk / "plain") if case.cold else m.fill(plain, size)
        repeats = range(1 if case.cold else self.repeats)
        copy = m.fastest([self.once(case, m.parallel_copy(plain, out), plain, size) for _ in repeats])
        convert = [*STREAMCONV, "convert", source, out, *case.job.split(), "--json"]
        ours = m.fastest([self.once(case, convert, source, size, case.huge_pages) for _ in repeats])
        read = json.loads(ours.out)["bytes_read"] / m.size_of(source)
        cells = case.title, size / 1e9, ours.wall, ours.cpu, ours.memory >> 20, read, copy.wall, ours.wall / copy.wall
        if case.check:
            name, *arguments = case.check.split()
            self.remarks.append(m.timed([*module(name), source, out, *arguments]).out)
        if case.peer:
            name, *arguments = case.peer.split()
            holder, _, name = name.rpartition(".")
            argv = [*module(holder or "peers"), name, source, out, *arguments]
            peer = m.fastest([self.once(case, argv, source, min(2 * size, 9 * GB)) for _ in repeats[:PEER_REPEATS]])
            cells += peer.wall, peer.memory >> 20, peer.wall / ours.wall
            if not case.title.startswith("The same"):
                self.bars[case.title] = copy.wall, ours.wall, peer.wall
        m.remove(out)
        return cells

    def interfaces(self):
        case, step = Case("", LLAMA, ""), module("interfaces")
        source, out = self.source(case.source, case.size), self.output(case)

        def report(title, timing):
            seconds, rate = map(float, timing.out.split()[-2:])
            line((title, seconds, rate / 1e9, timing.memory >> 20))

        table(("Llama to TP4 x PP2, from Python", "Seconds", "GB/s once started", "MiB"))
        for title, (name, value) in INTERFACES.items():
            runs = [self.once(case, [*step, name, source, out, value], source, 0) for _ in range(self.repeats)]
            report(title, max(runs, key=lambda timing: float(timing.out.split()[-1])))
        m.remove(out)
        with serving(self.tmpfs / "minio") as env:
            m.timed([*step, "upload", self.source(LLAMA, GB), "s3://bucket/source"], env)
            for delay in 0, 0.05:
                m.touch_memory(self.tmpfs, 2 * GB, huge=False)
                timing = m.timed([*step, "s3", "s3://bucket/source", f"s3://bucket/{delay}", delay], env)
                report(f"1 GB, MinIO to MinIO, {delay * 1000:g} ms added", timing)
            m.touch_memory(self.tmpfs, 2 * GB, huge=False)
            report("1 GB, copied through boto3", m.timed([*step, "s3_copy", "source", "copy"], env))
        m.remove(self.tmpfs / "minio")
        table(("1 GB on a Ray cluster", "Nodes", "Read"))
        figures = m.timed([*step, "nodes", self.source(LLAMA, GB), out]).out.splitlines()
        for title, (nodes, read) in zip(("hf to TP16", "TP16 to hf"), map(str.split, figures), strict=True):
            line((title, nodes, float(read)))
        m.remove(out)
        table(("Tasks that do nothing", "Tasks a second"))
        for title, ray in ("Threads", "off"), ("Ray", "local"):
            line((title, round(float(m.timed([*step, "driver", ray]).out.split()[-1]))))


def table(columns):
    print()
    line(columns)
    line(["---", *["--:"] * (len(columns) - 1)])


def line(cells, width=0):
    texts = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts + [""] * (width - len(texts))), "|", flush=True)


def main():
    usual = [name for name in (*GROUPS, "interfaces") if name not in ("large", "gpu")]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", default=usual, help=f"{', '.join(usual)}; only if named: large, gpu")
    parser.add_argument("--only", default="", help="only the jobs with this in their title")
    parser.add_argument("--disk", help="where sources go (default: the temporary folder)")
    parser.add_argument("--tmpfs", default="/dev/shm", help="where outputs go")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    compileall.compile_dir(Path(__file__).parents[1] / "streamconv", quiet=1)  # as an installation has it
    print(f"Seed {options.seed}, {m.CORES} cores, the fastest of {options.repeats}.")
    with tempfile.TemporaryDirectory(dir=options.disk) as disk, tempfile.TemporaryDirectory(dir=options.tmpfs) as tmpfs:
        bench = Bench(Path(disk), Path(tmpfs), options.seed, options.repeats)
        for group in options.groups:
            if group == "interfaces":
                bench.interfaces()
                continue
            columns = COLUMNS[:5] if group == "reading" else COLUMNS
            table(columns)
            for case in GROUPS[group]:
                if options.only in case.title:
                    line(bench.row(case), len(columns))
    print("", *bench.remarks, sep="\n")
    if options.chart:
        options.chart.write_text(chart.svg(bench.bars))


if __name__ == "__main__":
    main()
