"""Engines and storage, from Python: `python -m benchmarks.interfaces NAME ...`. Each prints its figures."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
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
            measuring.touch_memory(Path(target).parent, total * 9 // 8, huge=True)
            began += time.perf_counter() - paused
        ticks.append((time.perf_counter(), done))

    convert(source, target, progress=tick, ray=ray, **LAYOUT)
    (first, early), (last, total) = ticks[len(ticks) // 4], ticks[-1]
    print(time.perf_counter() - began, (total - early) / (last - first))


def network(source, target, delay, calls=("pread", "fsync")):
    """As on NFS: nothing is mapped, and each read and each sync takes `delay` seconds more. Writes go to its cache."""
    from streamconv.storage import mounts

    def slowed(call):
        return lambda *args, **options: (time.sleep(float(delay)), call(*args, **options))[1]

    mounts.LOCAL_FILE_SYSTEMS.clear()
    for name in calls:
        setattr(os, name, slowed(getattr(os, name)))
    engine(source, target, "off")


def uncached_network(source, target, delay):
    network(source, target, delay, ("pread", "fsync", "open", "pwritev"))


def nodes(source, target):
    """Bytes read over those of the source, on three Ray nodes: to TP16, and back."""
    from tests.execution import rig

    env = rig.ray_cluster()[1]
    for job in (
        (source, f"{target}/ranks", "--to", "megatron", "--tp", 16),
        (f"{target}/ranks", f"{target}/hf", "--to", "hf"),
    ):
        result = json.loads(rig.command("convert", *job, "--ray", "auto", "--json", env=env, check=True).stdout)
        print(len(result["by_node"]), result["bytes_read"] / measuring.size_of(source))


def upload(source, url):
    import boto3

    client, (bucket, prefix) = boto3.client("s3"), url.removeprefix("s3://").split("/")
    client.create_bucket(Bucket=bucket)
    for path in Path(source).iterdir():
        client.upload_file(path, bucket, f"{prefix}/{path.name}")


def delete(url):
    import boto3

    bucket, prefix = url.removeprefix("s3://").split("/")
    for entry in boto3.resource("s3").Bucket(bucket).objects.filter(Prefix=f"{prefix}/"):
        entry.delete()


def s3(source, target, delay):
    from streamconv.storage import s3

    s3._client().meta.events.register("before-send.s3", lambda **_: time.sleep(float(delay)))
    engine(source, target, "off")


def s3_copy(source, target):
    """Every byte down and up again, in boto3's own parallel transfers."""
    began = time.perf_counter()
    import boto3

    client = boto3.client("s3")
    entries = client.list_objects_v2(Bucket="bucket", Prefix=f"{source}/")["Contents"]

    def copy(entry):
        client.upload_fileobj(
            client.get_object(Bucket="bucket", Key=entry["Key"])["Body"], "bucket", target + entry["Key"]
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy, entries))
    seconds = time.perf_counter() - began
    print(seconds, sum(entry["Size"] for entry in entries) / seconds)


def driver(ray):
    """Tasks a second, with tasks that do nothing."""
    from streamconv.execution.opening import open_engine
    from streamconv.job import Job
    from streamconv.plans import Compare

    with open_engine(Job(source="", ray=ray)) as opened:
        opened.prepare([], "")
        began = time.perf_counter()
        print(len(list(opened.run(dict.fromkeys(range(5000), Compare(()))))) / (time.perf_counter() - began))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
