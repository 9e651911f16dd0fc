"""Whatever fails and whenever, DST is the old output, the new one, or something that does not load.

STREAMCONV_FAULT_RUNS=100 gives the long form.
"""

import errno
import functools
import os
import random
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest

import streamconv
from streamconv.publishing.lease import Lease
from streamconv.storage.local_volume import LocalVolume
from tests.execution import rig
from tests.models import contents

RUNS = int(os.environ.get("STREAMCONV_FAULT_RUNS", "30"))
JOBS = (rig.LAYOUT, {"to": "hf", "max_shard_size": "3MB"}, {"to": "megatron-dist"})
ENTRIES = ("latest_checkpointed_iteration.txt", "config.json", "latest_checkpointed_iteration.txt")
DRAFT = re.compile(r"\.streamconv/\w{24}-\w{12}/")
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


def run_with_a_fault(rng, job):
    fault = rng.choice(
        [
            {"kill_at": rng.randrange(rng.choice([30, 300]))},
            {"kill_past": rng.random()},
            {"kill_at": rng.randrange(60), "publishing": True},
            {"kill_at": rng.randrange(20), "publishing": True},
            {"fail_at": rng.randrange(8), "errno": errno.ENOSPC},
            {"fail_at": rng.randrange(8), "errno": errno.EIO, "times": rng.choice([2, 1000])},
        ]
    )
    status, _, err = rig.convert(job, fault)
    assert status in (0, 1, -signal.SIGKILL), err


def damage_a_draft(rng, out, theirs):
    """Returns the files of the user's that this makes, with their bytes."""
    drafts = sorted(p for p in out.parent.rglob("*") if DRAFT.search(str(p)) and p.is_file() and not p.is_symlink())
    if not drafts:
        return {}
    draft = max(rng.choices(drafts, k=3), key=lambda path: path.stat().st_size)
    size, damage = draft.stat().st_size, rng.choice(["truncated", "hole", "byte", "deleted", "link"])
    at = rng.randrange(size or 1)
    if damage in ("truncated", "hole"):
        os.truncate(draft, at)
        os.truncate(draft, size if damage == "hole" else at)
    elif damage == "byte":
        with open(draft, "r+b") as file:
            file.seek(at)
            file.write(b"?")
    else:
        draft.unlink()
    if damage == "link":
        (target := theirs / f"{rng.random()}").write_bytes(b"m" * size)
        draft.symlink_to(target)
        return {target.name: b"m" * size}
    return {}


@pytest.mark.parametrize("seed", range(RUNS))
@pytest.mark.slow
def test_kills_full_disks_io_errors_and_damaged_drafts(seed, tmp_path, out):
    rng, made = random.Random(seed), {}
    (theirs := tmp_path / "theirs").mkdir()
    kind, job, opened = prepare(rng, out)
    for _ in range(rng.randint(1, 3)):
        run_with_a_fault(rng, job)
        assert_sound(kind, job, opened)
        made |= damage_a_draft(rng, out, theirs) if rng.random() < 0.6 else {}
    assert_finishes(kind, job, opened, out)
    assert contents(theirs) == made


@pytest.mark.parametrize("seed", range(RUNS))
@pytest.mark.slow
def test_nights_with_faults_links_backfills_and_edits_lose_nothing(seed, save, tmp_path, out):
    rng, kept, nights = random.Random(seed), {}, []
    (theirs := tmp_path / "theirs").mkdir()
    job = {"source": save(5), "destination": out, "to": rng.choice(["hf", "megatron"]), "keep_versions": 2}
    for night in range(10, 50, 10):
        save(night - 1), save(night)
        if rng.random() < 0.4:
            run_with_a_fault(rng, job)
            assert not nights or streamconv.verify(out).ok
            kept |= {theirs / name: data for name, data in damage_a_draft(rng, out, theirs).items()}
        streamconv.convert(**job)
        nights.append(version := out / f"iter_{night:07d}")
        event = rng.choice(["link", "backfill", "backfill", "edit", "KEEP", "nothing"])
        if event == "backfill":
            before = {path for path in out.rglob("*") if path.is_file()}
            run_with_a_fault(rng, backfill := job | {"iteration": rng.choice([5, night - 1])})
            assert streamconv.verify(streamconv.convert(**backfill).output).ok
            assert all(path.exists() for path in before)
        elif event == "link":
            version.rename(theirs / version.name)
            version.symlink_to(theirs / version.name)
        elif event == "edit":
            path = rng.choice(sorted(p for p in version.rglob("*.*") if p.is_file() and p.name != "streamconv.json"))
            path.write_bytes(path.read_bytes()[::-1])
            nights.clear()  # `latest` no longer verifies
        elif event == "KEEP":
            (version / "KEEP").mkdir()
        if event in ("link", "edit", "KEEP"):
            kept |= {version.resolve() / path: data for path, data in contents(version, manifest=True).items()}
        assert (out / "latest").resolve() == version.resolve()
        assert all(path.read_bytes() == data for path, data in kept.items())
        assert all(streamconv.verify(version).ok for version in nights[-2:])


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("seed", range(max(RUNS // 8, len(RAY_FAULTS))))
@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_killed_at_80_percent_redoes_at_most_a_quarter(out):
    job = {"source": rig.source(0, 768), "destination": out, "workers": 2, **rig.LAYOUT}
    assert rig.convert(job, {"kill_past": 0.8})[0] == -signal.SIGKILL and not out.exists()
    status, result, _ = rig.convert(job | {"workers": 5})
    assert status == 0 and result["bytes_written"] <= 0.25 * result["summary"]["size"]
    assert result["bytes_written"] + result["bytes_resumed"] == result["summary"]["size"]
    assert streamconv.verify(out, source=job["source"]).ok


@pytest.mark.parametrize("change", [{"source": 1}, {"dtype": "bf16"}, {"megatron_impl": "local"}], ids=str)
@pytest.mark.slow
def test_another_source_or_option_never_mixes_with_old_work(change, tmp_path, out):
    job = {"source": rig.source(0), "destination": out, **rig.LAYOUT}
    rig.convert(job, {"kill_past": 0.5})
    job |= {"source": rig.source(1)} if "source" in change else change
    status, result, _ = rig.convert(job)
    streamconv.convert(**job | {"destination": tmp_path / "clean"})
    assert (status, result["bytes_resumed"]) == (0, 0) and contents(out) == contents(tmp_path / "clean")
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("damage", ["a record", "the first record", "a draft", "a draft's end", "a draft's byte"])
@pytest.mark.slow
def test_damaged_staging_costs_only_time(damage, out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    rig.convert(job, {"kill_past": 0.7})
    records = sorted(out.parent.glob(".out.streamconv/journal/*"))
    if damage == "a draft":
        next(out.parent.rglob("*.pt")).unlink()
    elif "draft" in damage:
        with open(next(out.parent.rglob("*.pt")), "r+b") as draft:
            draft.seek(100_001)
            draft.truncate() if "end" in damage else draft.write(b"???")
    else:
        record = records[0 if "first" in damage else 3]
        record.write_bytes(record.read_bytes().replace(b"0", b"1", 12))
    status, result, err = rig.convert(job)
    assert status == 0 and "damaged" in err and (result["bytes_resumed"] > 0 or "byte" not in damage)
    assert contents(out, manifest=True) == clean(1, 0)


def test_passing_io_errors_are_retried_and_lasting_ones_are_named(out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    status, result, err = rig.convert(job, {"fail_at": 50, "errno": errno.ENOSPC})
    assert (status, result["status"]) == (1, "failed") and "No space left" in err and "resumes" in err
    status, result, _ = rig.convert(job, {"fail_at": 5, "errno": errno.EIO, "times": 2})
    assert status == 0 and result["bytes_resumed"] > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_run_and_leaves_it_resumable(number, out):
    job = {"source": rig.source(1), "destination": out, **JOBS[0]}
    process = rig.start(job, {"pause_past": 0.3, "slow": 0.005})
    process.stdout.readline()
    process.send_signal(number)
    process.wait(60)
    assert process.returncode == 128 + number and "resumes" in process.stderr.read() and not out.exists()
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


@pytest.mark.slow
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
