"""The flags file loads the output, and then lets a run resume from its own saves exactly."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import streamconv
from tests.consumers.client import megatron_trainer
from tests.models import tiny
from tests.runs import SAVED_AFTER, assert_carries_on, run


def assert_resumes_exactly(start, saves):
    """Returns the state that the first launch began with."""
    first, saved, later = megatron_trainer().train(start, 1, 2, "--ckpt-format torch_dist", saves, 1)
    loaded, stepped = megatron_trainer().train(start, 1, 1, f"--ckpt-format torch_dist --load {saves}")
    assert any(name.startswith("exp_avg.") for name in saved)
    for expected, found in (saved, loaded), (later, stepped):
        assert all(np.array_equal(found[name], expected[name]) for name in found)
        assert found.keys() >= expected.keys() - {"loss", "lr"}
    return first


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_a_run_from_an_import_resumes_with_load_appended(to, out, tmp_path):
    streamconv.convert(tiny("llama").path, out, to=to, megatron_impl="local")
    assert assert_resumes_exactly(out, tmp_path / "saves")["iteration"] == 0


@pytest.mark.parametrize(
    ("to", "weights_only", "iteration"),
    [("megatron-dist", False, SAVED_AFTER), ("megatron-dist", True, 0), ("megatron", True, 0)],
)
def test_a_run_from_a_reshard_resumes_with_load_appended(to, weights_only, iteration, out, tmp_path):
    source, saved, _ = run("llama", "torch_dist plain", "fp32", 1)
    streamconv.convert(source, out, to=to, weights_only=weights_only)
    first = assert_resumes_exactly(out, tmp_path / "saves")
    assert first["iteration"] == iteration and "no-load" not in (out / "megatron_flags.sh").read_text()
    assert all(np.array_equal(first[name], saved[name]) for name in saved if name.startswith("weight."))


def test_weights_alone_can_go_on_at_their_iteration_as_the_note_says(out):
    source, _, _ = run("llama", "torch_dist plain", "fp32", 1)
    notes = streamconv.convert(source, out, to="megatron", weights_only=True).summary.notes
    flags = next(note for note in notes if "first launch" in note).partition(" add ")[2].partition(" to the")[0]
    (first,) = megatron_trainer().train(out, 1, 0, flags.replace('"$CHECKPOINT"', str(out)))
    assert (first["iteration"], first["consumed_samples"]) == (SAVED_AFTER, 8)


@pytest.mark.parametrize("name", ["best", "release", "iter_0000009"])
@pytest.mark.parametrize("form", ["torch_dist plain", "per-rank plain"])
def test_a_copied_iteration_knows_its_number(form, name, out, tmp_path):
    source, saved, later = run("llama", form, "fp32", 1)
    copy = shutil.copytree(source / "iter_0000002", tmp_path / name)
    assert streamconv.inspect(copy).iteration == SAVED_AFTER
    streamconv.convert(copy, out, to="megatron-dist")
    assert_carries_on(saved, later, *megatron_trainer().train(out, 1, 1), tolerance=1e-5)


@pytest.mark.parametrize("path", ["out/megatron_flags.sh", "-out/megatron_flags.sh"])
def test_the_flags_file_finds_its_folder_under_any_cdpath(path, tmp_path):
    streamconv.convert(tiny("llama").path, out := (tmp_path / path).parent, to="megatron")
    (tmp_path / "elsewhere" / out.name).mkdir(parents=True)
    script = 'source -- "$1" && printf %s "$CHECKPOINT"'
    for cdpath in ".", str(tmp_path / "elsewhere"):
        found = subprocess.check_output(
            ["bash", "-c", script, "bash", path], cwd=tmp_path, env=os.environ | {"CDPATH": cdpath}
        )
        assert found.decode() == str(out)
