"""Engines and storage, from Python: `python -m benchmarks.interfaces NAME ...`. Each prints its figures."""

import os
import sys
import time
from pathlib import Path

import streamconv
from benchmarks import measuring

LAYOUT = {"to": "megatron", "tp": 4, "pp": 2}


def engine(source, target, ray):
    """The seconds of the whole call, and its bytes a second once a quarter of the tasks are done."""
    ticks, convert, began = [], streamconv.convert, time.perf_counter()

    def tick(done, total):
        nonlocal began
        if not done and "://" not in target:  # as late as can be, since Ray is slow to start
            paused = time.perf_counter()
            measuring.touch_memory(Path(target).parent, total * 9 // 8)
            began += time.perf_counter() - paused
        ticks.append((time.perf_counter(), done))

    convert(source, target, progress=tick, ray=ray, **LAYOUT)
    (first, early), (last, total) = ticks[len(ticks) // 4], ticks[-1]
    print(time.perf_counter() - began, (total - early) / (last - first))


def network(source, target, delay):
    """As on NFS: nothing is mapped, and each read and each sync takes `delay` seconds more. Writes go to its cache."""
    from streamconv.storage import remote

    def slowed(call):
        return lambda *args: (time.sleep(float(delay)), call(*args))[1]

    remote.LOCAL_FILE_SYSTEMS.clear()
    os.pread, os.fsync = slowed(os.pread), slowed(os.fsync)
    engine(source, target, "off")


def upload(source, url):
    import boto3

    client, (bucket, prefix) = boto3.client("s3"), url.removeprefix("s3://").split("/")
    client.create_bucket(Bucket=bucket)
    for path in Path(source).iterdir():
        client.upload_file(path, bucket, f"{prefix}/{path.name}")


def s3(source, target, delay):
    from streamconv.storage import s3

    s3._client().meta.events.register("before-send.s3", lambda **_: time.sleep(float(delay)))
    engine(source, target, "off")


def driver(ray):
    """Tasks a second, with tasks that do nothing."""
    from streamconv.execution.engines import open_engine
    from streamconv.job import Job
    from streamconv.plans import Compare

    with open_engine(Job(source="", ray=ray)) as opened:
        opened.prepare([], "")
        began = time.perf_counter()
        print(len(list(opened.run(dict.fromkeys(range(5000), Compare(()))))) / (time.perf_counter() - began))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
