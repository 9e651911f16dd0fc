"""Whatever fails and whenever, DST is the old output, the new one, or something that does not load.

STREAMCONV_FAULT_RUNS=100 gives the long form.
"""

import errno
import functools
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import pytest

import streamconv
from streamconv.publishing.lease import Lease
from streamconv.storage.volumes import LocalVolume
from tests.execution import rig
from tests.models import contents

RUNS = int(os.environ.get("STREAMCONV_FAULT_RUNS", "30"))
JOBS = (rig.LAYOUT, {"to": "hf", "max_shard_size": "3MB"}, {"to": "megatron-dist"})
ENTRIES = ("latest_checkpointed_iteration.txt", "config.json", "latest_checkpointed_iteration.txt")
RAY_FAULTS = ("worker killed", "node killed", "node frozen")


@functools.cache
def clean(seed, job):
    with tempfile.TemporaryDirectory() as folder:
        streamconv.convert(rig.source(seed), f"{folder}/out", **JOBS[job])
        return contents(f"{folder}/out", manifest=True)


def visible(folder):
    return {path: data for path, data in contents(folder, manifest=True).items() if not path.startswith(".streamconv/")}


def prepare(rng, out):
    """A job, and the folder that a loader would open."""
    kind, mode = rng.randrange(len(JOBS)), rng.choice(["new", "empty", "overwrite", "versions"])
    job = {"source": rig.source(1), "destination": out, **JOBS[kind]}
    job |= {"overwrite": {"overwrite": True}, "versions": {"keep_versions": 1}}.get(mode, {})
    if mode == "empty":
        out.mkdir()
    elif mode != "new":
        streamconv.convert(**job | {"source": rig.source(0)})
    return kind, job, out / "latest" if mode == "versions" else out


def assert_sound(kind, job, opened):
    found = visible(opened)
    assert found in (clean(0, kind), clean(1, kind)) or ("keep_versions" not in job and ENTRIES[kind] not in found)


def assert_finishes(kind, job, opened, out, env=None):
    status, _, err = rig.convert(job, env=env)
    assert status == 0, err
    assert contents(opened, manifest=True) == clean(1, kind)
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    assert "keep_versions" not in job or len(list(out.iterdir())) == 3


@pytest.mark.parametrize("seed", range(RUNS))
def test_kills_full_disks_and_io_errors(seed, out):
    rng = random.Random(seed)
    kind, job, opened = prepare(rng, out)
    for _ in range(rng.randint(1, 3)):
        fault = rng.choice(
            [
                {"kill_at": rng.randrange(rng.choice([30, 300]))},
                {"kill_at": rng.randrange(45), "publishing": True},
                {"kill_at": rng.randrange(15), "publishing": True},
                {"fail_at": rng.randrange(8), "errno": errno.ENOSPC},
                {"fail_at": rng.randrange(8), "errno": errno.EIO, "times": rng.choice([2, 1000])},
            ]
        )
        status, _, err = rig.convert(job, fault)
        assert status in (0, 1, -signal.SIGKILL), err
        assert_sound(kind, job, opened)
    assert_finishes(kind, job, opened, out)


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("seed", range(max(RUNS // 8, len(RAY_FAULTS))))
def test_lost_and_frozen_ray_workers(seed, out):
    rng, fault, (cluster, env) = random.Random(seed), RAY_FAULTS[seed % 3], rig.ray_cluster()
    _, job, opened = prepare(rng, out)
    job = (
        {key: value for key, value in job.items() if key != "max_shard_size"}
        | JOBS[0]
        | {"ray": "auto", "task_timeout": 5}
    )
    process = rig.start(job, {"pause_past": rng.uniform(0.05, 0.6)}, env)
    assert process.stdout.readline() == "paused\n"
    {"worker killed": cluster.kill_worker, "node killed": cluster.remove, "node frozen": cluster.freeze}[fault](
        "second"
    )
    try:
        _, err = process.communicate("\n", timeout=200)
    finally:
        cluster.thaw()
        if fault == "node killed":
            cluster.add("second")
    assert process.returncode == 0 and "Its work goes to another" in err, err
    time.sleep(1)  # for the thawed worker to do its worst
    assert contents(opened, manifest=True) == clean(1, 0)


def test_a_run_killed_at_80_percent_redoes_at_most_a_quarter(out):
    job = {"source": rig.source(0, 768), "destination": out, "workers": 2, **rig.LAYOUT}
    assert rig.convert(job, {"kill_past": 0.8})[0] == -signal.SIGKILL and not out.exists()
    status, result, _ = rig.convert(job | {"workers": 5})
    assert status == 0 and result["bytes_written"] <= 0.25 * result["summary"]["size"]
    assert result["bytes_written"] + result["bytes_resumed"] == result["summary"]["size"]
    assert streamconv.verify(out, source=job["source"]).ok


@pytest.mark.parametrize("change", [{"source": 1}, {"dtype": "bf16"}, {"megatron_impl": "local"}], ids=str)
def test_another_source_or_option_never_mixes_with_old_work(change, tmp_path, out):
    job = {"source": rig.source(0), "destination": out, **rig.LAYOUT}
    rig.convert(job, {"kill_past": 0.5})
    job |= {"source": rig.source(1)} if "source" in change else change
    status, result, _ = rig.convert(job)
    streamconv.convert(**job | {"destination": tmp_path / "clean"})
    assert (status, result["bytes_resumed"]) == (0, 0) and contents(out) == contents(tmp_path / "clean")
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("damage", ["a record", "the first record", "a draft"])
def test_damaged_staging_costs_only_time(damage, out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    rig.convert(job, {"kill_past": 0.7})
    records = sorted(out.parent.glob(".out.streamconv/journal/*"))
    if damage == "a draft":
        next(out.parent.rglob("*.pt")).unlink()
    else:
        record = records[0 if "first" in damage else 3]
        record.write_bytes(record.read_bytes().replace(b"0", b"1", 12))
    status, _, err = rig.convert(job)
    assert status == 0 and ("is damaged" in err) == (damage != "a draft")
    assert contents(out, manifest=True) == clean(1, 0)


def test_passing_io_errors_are_retried_and_lasting_ones_are_named(out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    status, result, err = rig.convert(job, {"fail_at": 50, "errno": errno.ENOSPC})
    assert (status, result["status"]) == (1, "failed") and "No space left" in err and "carries on" in err
    status, result, _ = rig.convert(job, {"fail_at": 5, "errno": errno.EIO, "times": 2})
    assert status == 0 and result["bytes_resumed"] > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_run_and_leaves_it_resumable(number, out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    process = rig.start(job, {"pause_past": 0.3, "slow": 0.005})
    process.stdout.readline()
    process.send_signal(number)
    process.wait(60)
    assert process.returncode == 128 + number and "carries on" in process.stderr.read() and not out.exists()
    assert rig.convert(job)[1]["bytes_resumed"] > 0


@pytest.mark.parametrize("change", ["truncated", "rewritten", "deleted"])
def test_a_source_that_changes_during_the_run_fails_it(change, tmp_path, out):
    streamconv.convert(rig.source(0), source := tmp_path / "source", to="hf")
    process = rig.start({"source": source, "destination": out, **JOBS[0]}, {"pause_past": 0.2, "slow": 0.005})
    process.stdout.readline()
    shard = source / "model.safetensors"
    if change == "deleted":
        shard.unlink()
    else:
        with open(shard, "wb" if change == "truncated" else "r+b") as file:
            file.write(b"new")
    _, err = process.communicate("\n", timeout=60)
    assert process.returncode == 1 and "model.safetensors changed or vanished" in err
    assert list(out.parent.iterdir()) == []


def test_of_two_overlapping_runs_the_second_is_refused(out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    first = rig.start(job, {"pause_past": 0.3})
    first.stdout.readline()
    status, _, err = rig.convert(job)
    first.communicate("\n", timeout=60)
    assert (status, first.returncode) == (2, 0) and f"Another run is writing {out} (process {first.pid}" in err
    assert contents(out, manifest=True) == clean(1, 0)


def test_the_lease_of_a_dead_run_on_another_host_expires(out, monkeypatch):
    monkeypatch.setattr("streamconv.publishing.lease.EXPIRY_SECONDS", 0.3)
    (held := Path(out.parent, ".out.streamconv/lease/4")).parent.mkdir(parents=True)
    held.write_text('{"host": "gone", "machine": "other", "pid": 1, "beats": 9}')
    assert streamconv.convert(rig.source(0), out, to="hf").status == "converted"
    assert list(out.parent.iterdir()) == [out]


def test_a_stalled_run_whose_lease_was_taken_publishes_nothing(out):
    def rival(done, total):
        (out.parent / ".out.streamconv/lease/7").write_text("{}")

    with pytest.raises(streamconv.UnfinishedError, match="Another run took over"):
        streamconv.convert(rig.source(0), out, to="hf", progress=rival)
    assert not out.exists()


def test_a_stalled_run_does_not_vouch_for_the_drafts_of_a_later_one(out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    assert rig.convert(job, {"kill_past": 0.9})[0] == -signal.SIGKILL
    journal = out.parent / ".out.streamconv/journal"
    _, *late = [path.read_bytes() for path in sorted(journal.iterdir())]
    for other in {"dtype": "fp16"}, {}:
        assert rig.convert(job | other, {"kill_past": 0.1})[0] == -signal.SIGKILL
    for number, record in enumerate(late, 1000):
        (journal / f"{number:08d}").write_bytes(record)
    assert late and rig.convert(job)[0] == 0 and contents(out, manifest=True) == clean(1, 0)


def test_a_lease_number_that_came_round_again_belongs_to_the_new_run(tmp_path):
    stalled, later = (Lease(LocalVolume(), str(tmp_path), "DST") for _ in range(2))
    stalled.take()
    (tmp_path / "lease/0").unlink()  # a rival took over, and finished
    later.take()
    assert (stalled.is_held(), stalled.release(), later.is_held()) == (False, None, True)
    later.release()
