"""Versions of a live run, with nobody watching."""

import re
import shutil

import pytest
import torch

import streamconv
from tests.models import tiny

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def save(tmp_path):
    """Plays the trainer. Each iteration's final norm holds its number."""
    streamconv.convert(tiny("llama").path, run := tmp_path / "run", to="megatron")

    def save(iteration, value=None):
        state = torch.load(run / "release/mp_rank_00/model_optim_rng.pt", weights_only=False) | {"iteration": iteration}
        state["model"]["decoder.final_layernorm.weight"].fill_(iteration if value is None else value)
        (folder := run / f"iter_{iteration:07d}/mp_rank_00").mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / "model_optim_rng.pt")
        (run / TRACKER).write_text(str(iteration))
        return run

    return save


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
