"""Versions of a live run, with nobody watching."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import streamconv
from streamconv.publishing import edits
from tests.execution import rig
from tests.models import contents, tiny


def versions(out):
    return sorted(path.name for path in out.iterdir() if path.is_dir() and not path.is_symlink())


def metrics(path):
    return {name: float(value) for name, value in re.findall(r"^streamconv_(\w+)\{.*\} (\S+)$", path.read_text(), re.M)}


def test_each_iteration_is_a_version_and_only_the_oldest_unmarked_ones_go(save, out):
    for iteration in 10, 20, 30, 40, 50:
        result = streamconv.convert(save(iteration), out, to="hf", keep_versions=2)
        assert (out / "latest").resolve() == out / f"iter_{iteration:07d}" == out / result.output
        if iteration < 30:
            (out / "latest" / {10: "KEEP", 20: "scores.json"}[iteration]).touch()
    assert versions(out) == ["iter_0000010", "iter_0000020", "iter_0000040", "iter_0000050"]
    assert streamconv.verify(out).ok


def test_an_iteration_that_was_saved_again_does_not_replace_its_version(save, out):
    streamconv.convert(save(10), out, to="hf", keep_versions=2)
    streamconv.convert(save(10, value=3), out, to="hf", keep_versions=2)
    assert versions(out) == ["iter_0000010", "iter_0000010-2"] and (out / "latest").resolve().name == "iter_0000010-2"


def test_versions_and_other_content_do_not_share_a_folder(save, out, cli):
    (out / "iter_0000001").mkdir(parents=True)
    (out / "iter_0000001/theirs").touch()
    assert "no version" in cli("convert", save(10), out, "--to", "hf", "--keep-versions", 1).err
    shutil.rmtree(out)
    streamconv.convert(save(10), out, to="hf", keep_versions=1)
    assert "holds versions" in cli("convert", save(20), out, "--to", "hf", "--overwrite").err


def test_iteration_picks_an_older_save(save, out, cli):
    save(10)
    assert streamconv.convert(save(20), out, to="hf", iteration=10).iteration == 10
    assert streamconv.convert(save(30), out, to="hf", iteration=10).status == "up-to-date"
    assert "has no iter_0000015" in cli("plan", save(30), "--to", "hf", "--iteration", 15).err


def test_an_iteration_that_the_trainer_deletes_is_pinned_again_once(save, out):
    def trainer(done, total):
        if pending and not done:
            shutil.rmtree(run / f"iter_{pending[0] - 10:07d}")
            save(pending.pop(0))

    run, pending = save(10), [20]
    assert streamconv.convert(run, out, to="hf", keep_versions=3, progress=trainer).iteration == 20
    pending = [40, 50]
    with pytest.raises(streamconv.SourceChangedError):
        streamconv.convert(save(30), out, to="hf", keep_versions=3, progress=trainer)
    assert versions(out) == ["iter_0000020"]


def test_a_stalled_or_diverged_trainer_does_not_look_like_success(save, tmp_path, out, cli):
    argv = (
        "convert",
        save(10),
        out,
        "--to",
        "hf",
        "--keep-versions",
        2,
        "--check-finite",
        "--metrics-file",
        tmp_path / "m.prom",
    )
    result = cli(*argv, "--json").json
    first = metrics(tmp_path / "m.prom")
    assert (first["source_changed"], first["iteration"], first["last_run_succeeded"]) == (1, 10, 1)
    assert (result["bytes_written"], result["last_success"]) == (
        first["bytes_written"],
        first["last_success_timestamp_seconds"],
    )
    assert cli(*argv).status == 0
    stalled = metrics(tmp_path / "m.prom")
    assert (stalled["source_changed"], stalled["bytes_written"]) == (0, 0)
    assert stalled["last_publish_timestamp_seconds"] == first["last_publish_timestamp_seconds"]
    save(20, value=float("nan"))
    ran = cli(*argv)
    assert ran.status == 1 and "decoder.final_layernorm.weight holds a NaN" in ran.err
    diverged = metrics(tmp_path / "m.prom")
    assert (diverged["last_run_succeeded"], diverged["iteration"]) == (0, 10)
    assert diverged["last_success_timestamp_seconds"] == stalled["last_success_timestamp_seconds"]
    assert versions(out) == ["iter_0000010"]


def test_an_edited_version_is_never_pruned(save, out):
    streamconv.convert(save(10), out, to="hf", keep_versions=1)
    (out / "latest/config.json").write_text("{}")
    streamconv.convert(save(20), out, to="hf", keep_versions=1)
    assert (out / "iter_0000010/config.json").read_text() == "{}" and streamconv.verify(out).ok


def test_a_file_that_nfs_keeps_for_a_reader_blocks_no_later_run(save, out):
    streamconv.convert(save(10), out, to="hf", keep_versions=1)
    (held := out / "iter_0000010/.nfs0001").touch()
    for iteration in 20, 30:
        streamconv.convert(save(iteration), out, to="hf", keep_versions=1)
    assert list(held.parent.iterdir()) == [held]


def test_naming_the_iteration_of_the_tracker_makes_no_second_version(save, out):
    streamconv.convert(run := save(10), out, to="hf", keep_versions=2)
    assert streamconv.convert(run, out, to="hf", keep_versions=2, iteration=10).status == "up-to-date"


def test_the_empty_folders_of_an_interrupted_pruning_go(save, out):
    for iteration in 10, 20:
        streamconv.convert(run := save(iteration), out, to="megatron", keep_versions=2)
    for path in [path for path in (out / "iter_0000010").rglob("*") if path.is_file()]:
        path.unlink()
    streamconv.convert(run, out, to="megatron", keep_versions=2)
    assert versions(out) == ["iter_0000020"]


def nightly(run, out, keep=2, **options):
    return streamconv.convert(run, out, to="hf", keep_versions=keep, **options)


def numbers(out):
    """The iterations of the versions, and the one that `latest` names."""
    return [int(name[5:12]) for name in versions(out)], int((out / "latest").resolve().name[5:12])


@pytest.mark.parametrize("moved", ["iter_0000010", "iter_0000010/iter_0000010", "iter_0000010/config.json"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_nothing_is_deleted_or_written_through_a_link(moved, is_whole, save, tmp_path, out):
    job = {"to": "megatron", "keep_versions": 1}
    streamconv.convert(run := save(10), out, **job)
    if not is_whole:
        (out / "iter_0000010/megatron_flags.sh").unlink()
    (archive := tmp_path / "archive").mkdir()
    (out / moved).rename(archive / "kept")
    (out / moved).symlink_to(archive / "kept")
    before = contents(archive, manifest=True)
    streamconv.convert(run, out, **job)
    for iteration in 20, 30:
        streamconv.convert(save(iteration), out, **job)
    assert contents(archive, manifest=True) == before and (out / moved).is_symlink()
    assert not (out / "iter_0000020").exists() and streamconv.verify(out).ok


@pytest.mark.parametrize("place", [".streamconv", ".streamconv/journal", ".streamconv/lease"])
def test_work_is_not_kept_behind_a_link(place, save, tmp_path, out, cli):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "0").write_text("mine")
    (out / place).parent.mkdir(parents=True)
    (out / place).symlink_to(theirs)
    assert "is a link" in cli("convert", save(10), out, "--to", "hf", "--keep-versions", 1).err
    assert contents(theirs) == {"0": b"mine"}


@pytest.mark.parametrize("by_folder", [False, True])
def test_a_backfill_moves_no_pointer_and_costs_no_version(by_folder, save, out):
    save(2), save(3)
    for iteration in 5, 6:
        nightly(run := save(iteration), out)
    for iteration in 3, 2, 5:
        result = nightly(run / f"iter_{iteration:07d}", out) if by_folder else nightly(run, out, iteration=iteration)
        assert result.pruned == () and streamconv.verify(result.output).ok
    assert numbers(out) == ([2, 3, 5, 6], 6)
    nightly(save(7), out)
    assert numbers(out) == ([6, 7], 7)


@pytest.mark.parametrize("change", ["a file is gone", "edited", "in an archive that is offline"])
def test_a_backfill_knows_a_newer_version_that_is_not_whole(change, save, tmp_path, out):
    save(2)
    nightly(run := save(5), out, keep=1)
    if change == "a file is gone":
        (out / "latest/generation_config.json").unlink()
    elif change == "edited":
        (out / "latest/config.json").write_text("{}")
    else:
        (out / "iter_0000005").rename(tmp_path / "archive")
        (out / "iter_0000005").symlink_to(tmp_path / "offline")
    assert nightly(run, out, keep=1, iteration=2).pruned == () and os.readlink(out / "latest") == "iter_0000005"


def test_a_backfill_knows_newer_versions_in_an_index_that_has_an_older_one_last(save, out):
    """As release 0.1.0 left it after a backfill."""
    save(3)
    for iteration in 2, 5, 6:
        nightly(run := save(iteration), out, keep=3)
    (out / "streamconv-versions.json").write_text('{"versions": ["iter_0000005", "iter_0000006", "iter_0000002"]}')
    for iteration in 3, 2:
        assert nightly(run, out, keep=2, iteration=iteration).is_backfill and numbers(out)[0] == [2, 3, 5, 6]


def test_a_backfill_does_not_hide_a_stalled_trainer(save, tmp_path, out):
    save(2)
    nightly(run := save(6), out, metrics_file=tmp_path / "m.prom")
    before = metrics(tmp_path / "m.prom")
    nightly(run, out, iteration=2, metrics_file=tmp_path / "m.prom")
    after = metrics(tmp_path / "m.prom")
    assert [after[name] == before[name] for name in ("iteration", "last_publish_timestamp_seconds")] == [True, True]


def test_nothing_is_deleted_through_a_mount(save, tmp_path, out):
    streamconv.convert(save(10), out, to="megatron", keep_versions=1)
    (inner := out / "iter_0000010/iter_0000010").rename(archive := tmp_path / "archive")
    inner.mkdir()
    before = contents(archive)
    script = 'mount --bind "$1" "$2" && "$0" -m streamconv convert "$3" "$4" --to megatron --keep-versions 1'
    argv = [*rig.namespaces("--mount"), "sh", "-c", script, sys.executable, archive, inner, save(20), out]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and "through a mount" in done.stderr and contents(archive) == before


def test_promote_moves_latest_back_until_a_new_save_comes(save, out):
    save(2)
    for iteration in 5, 6:
        nightly(run := save(iteration), out)
    nightly(run, out, iteration=2, promote=True)
    assert numbers(out) == ([2, 5, 6], 2)
    assert nightly(run, out).status == "up-to-date" and numbers(out) == ([2, 5, 6], 2)
    nightly(run, out, iteration=5, promote=True)
    assert numbers(out) == ([2, 5, 6], 5)
    nightly(save(7), out)
    assert numbers(out) == ([6, 7], 7)


def test_the_saves_of_a_restarted_trainer_are_the_newest(save, out):
    for iteration in 5, 6, 3:
        nightly(run := save(iteration), out)
    assert numbers(out) == ([3, 6], 3)
    nightly(run, out, iteration=5)  # of the abandoned line
    assert numbers(out) == ([3, 5, 6], 3)
    nightly(save(4) / "iter_0000004", out)
    assert numbers(out) == ([3, 4], 4)
    nightly(run, out, iteration=6)
    assert numbers(out) == ([3, 4, 6], 4)


def test_keep_every_spares_multiples_and_each_deletion_is_logged(save, out, cli):
    log = ""
    for iteration in range(10, 70, 10):
        ran = cli("convert", save(iteration), out, "--to=hf", "--keep-versions=2", "--keep-every=20", "--json")
        log += ran.err
    assert numbers(out) == ([20, 40, 50, 60], 60)
    assert re.findall(r"Deleting \S+iter_0+(\d+)", log) == ["10", "30"]


def test_options_for_versions_are_refused_where_they_mean_nothing(save, refused):
    assert "without --keep-versions" in refused(save(10), "--to", "hf", "--promote")
    assert "has no iteration" in refused(tiny("llama").path, "--to", "hf", "--keep-versions", 1, "--keep-every", 5)


@pytest.mark.parametrize("mark", ["KEEP/", "KEEP/.DS_Store", "evals/", "config.json", "model.safetensors"])
def test_a_folder_or_an_edit_that_keeps_size_and_time_protects_a_version(mark, save, out):
    nightly(save(10), out, keep=1)
    path = out / "latest" / mark
    if mark.endswith("/"):
        path.mkdir()
    elif "/" in mark:
        path.parent.mkdir()
        path.touch()
    else:
        before = path.stat()
        path.write_bytes(path.read_bytes()[:-1] + b" ")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    kept = contents(out / "iter_0000010", manifest=True)
    for iteration in 20, 30:
        nightly(save(iteration), out, keep=1)
    assert numbers(out) == ([10, 30], 30) and contents(out / "iter_0000010", manifest=True) == kept


def test_weights_are_read_before_pruning_only_if_they_were_touched(save, out, monkeypatch):
    read, real = [], edits.damaged_parts
    monkeypatch.setattr(edits, "damaged_parts", lambda e, files, *rest: (read.extend(files), real(e, files, *rest))[1])
    for iteration in 10, 20, 30, 40:
        nightly(save(iteration), out)
        if iteration == 30:
            assert not any(file.tensors for file in read)
            (out / "iter_0000020/model.safetensors").touch()
    assert numbers(out) == ([30, 40], 40) and sum(bool(file.tensors) for file in read) == 1


def test_a_version_that_lacks_a_file_goes_no_sooner_than_a_whole_one(save, out):
    nightly(save(10), out)
    (out / "latest/config.json").unlink()
    nightly(save(20), out)
    assert numbers(out) == ([10, 20], 20)


@pytest.mark.parametrize("obstacle", ["read-only", "damaged manifest"])
def test_a_version_that_cannot_be_pruned_stays_whole_and_fails_nothing(obstacle, save, out):
    streamconv.convert(save(10), out, to="megatron", keep_versions=1)
    if obstacle == "read-only":
        (out / "latest/iter_0000010/mp_rank_00").chmod(0o555)
    else:
        (out / "latest/streamconv.json").write_text("{")
    before = contents(out / "iter_0000010", manifest=True)
    done = rig.command("convert", save(20), out, "--to=megatron", "--keep-versions=1", preexec_fn=rig.unprivileged)
    assert done.returncode == 0 and "iter_0000010 was not pruned" in done.stderr
    assert numbers(out) == ([10, 20], 20) and contents(out / "iter_0000010", manifest=True) == before


def test_metrics_or_a_log_that_cannot_be_written_fail_nothing(save, tmp_path, out):
    (folder := tmp_path / "metrics").mkdir(0o555)
    argv = "convert", save(10), out, "--to=hf", "--metrics-file", folder / "m.prom"
    done = rig.command(*argv, preexec_fn=rig.unprivileged)
    assert done.returncode == 0 and "The metrics were not written" in done.stderr and streamconv.verify(out).ok
    assert rig.command(*argv, preexec_fn=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1)).returncode == 0


def test_destinations_that_share_a_metrics_file_keep_their_own_gauges(save, tmp_path, monkeypatch, cli):
    def gauge(name):
        return dict(re.findall(rf'^streamconv_{name}\{{destination="(.*)"\}} (\S+)$', path.read_text(), re.M))

    run, path = save(10), tmp_path / "m.prom"
    for folder, destination, to in (
        ("a", "out", "hf"),
        ("a", "other", "none"),
        ("b", "out", "none"),
        ("a", "out/", "hf"),
    ):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        cli("convert", run, destination, "--to", to, "--metrics-file", path)
    assert gauge("last_run_succeeded") == {"out": "1", "other": "0", str(tmp_path / "b/out"): "0"}
    assert gauge("last_success_timestamp_seconds").keys() == gauge("last_publish_timestamp_seconds").keys() == {"out"}


@pytest.mark.parametrize(
    "theirs", [".snapshot/hourly.0/latest", ".nfs000000000a1b", ".DS_Store", "iter_0000010/.zfs/x"]
)
def test_what_the_system_leaves_in_a_folder_blocks_nothing_and_stays(theirs, save, out):
    nightly(save(10), out, keep=1)
    (out / theirs).parent.mkdir(parents=True, exist_ok=True)
    (out / theirs).write_text("theirs")
    for iteration in 20, 30:
        nightly(save(iteration), out, keep=1)
    assert (out / theirs).read_text() == "theirs" and not (out / "iter_0000010/config.json").exists()


def test_a_snapshot_inside_the_source_is_no_change_of_it(save, out):
    nightly(run := save(10), out)
    (snapshot := run / "iter_0000010/.snapshot/hourly.0").mkdir(parents=True)
    (snapshot / "file").touch()
    assert nightly(run, out).status == "up-to-date"


def test_a_copy_in_the_place_of_latest_is_refused_before_any_work(save, out, cli):
    nightly(save(10), out)
    (out / "latest").unlink()
    shutil.copytree(out / "iter_0000010", out / "latest")
    ran = cli("convert", save(20), out, "--to=hf", "--keep-versions=2")
    assert ran.status == 2 and "is not the pointer" in ran.err and not (out / "iter_0000020").exists()
