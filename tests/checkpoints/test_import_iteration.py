"""--iteration numbers the output of a source that has no iterations."""

import shutil

import pytest

import streamconv
from tests.checkpoints.test_resuming import assert_resumes_exactly
from tests.consumers.client import megatron_trainer
from tests.models import tiny
from tests.runs import run

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.mark.parametrize(("to", "iteration"), [("megatron", 0), ("megatron-dist", 5)])
def test_megatron_starts_from_a_numbered_import(to, iteration, out, tmp_path):
    model = tiny("llama")
    streamconv.convert(model.path, out, to=to, megatron_impl="local", iteration=iteration)
    assert (out / TRACKER).read_text() == str(iteration) == str(streamconv.inspect(out).iteration)
    assert model.gap(megatron_trainer().logits(out, model.ids, 1)) < 1e-3
    assert assert_resumes_exactly(out, tmp_path / "saves")["iteration"] == 0
    assert streamconv.verify(out, source=model.path).ok


def test_another_iteration_is_another_job(out):
    options = {"to": "megatron-dist", "overwrite": True}
    statuses = [streamconv.convert(tiny("llama").path, out, iteration=n, **options).status for n in (1, 1, 2, None)]
    assert statuses == ["converted", "up-to-date", "converted", "converted"]
    assert (out / TRACKER).read_text() == "release"


def test_the_iteration_names_a_version(out):
    for iteration in 1, 3, 2:
        streamconv.convert(tiny("llama").path, out, to="megatron-dist", iteration=iteration, keep_versions=3)
    assert (out / "latest" / TRACKER).read_text() == "3"
    assert streamconv.verify(out / "iter_0000002", source=tiny("llama").path).ok


@pytest.mark.parametrize("within", ["", "release"])
def test_a_release_is_numbered_too(within, tmp_path, out):
    streamconv.convert(tiny("llama").path, tmp_path / "import", to="megatron")
    streamconv.convert(tmp_path / "import" / within, out, to="megatron-dist", iteration=1)
    assert (out / "iter_0000001/.metadata").exists()
    assert streamconv.verify(out, source=tmp_path / "import" / within).ok


def test_a_run_is_never_renumbered(tmp_path, refused):
    source, _, _ = run("llama", "torch_dist plain", "fp32", 1)
    options = "--to", "megatron-dist", "--iteration", 9
    assert "has no iter_0000009" in refused(source, *options)
    release = shutil.copytree(source / "iter_0000002", tmp_path / "copy/release")
    assert "has its iteration" in refused(release, *options)
    (tmp_path / "copy" / TRACKER).write_text("release")
    (tmp_path / "copy/iter_0000003").mkdir()
    assert "has no iter_0000009" in refused(tmp_path / "copy", *options)
