"""What an earlier release wrote opens, verifies and is carried on by this one."""

import json
import os
import shutil

import pytest

import streamconv
from streamconv.checkpoints.hf import writing
from streamconv.containers import dcp_writing, documents, zips
from streamconv.publishing import verification
from tests.models import DATA, contents

JOBS = {
    "hf": {"to": "hf", "max_shard_size": "20kB"},
    "megatron": {"to": "megatron", "tp": 2, "pp": 2, "vocab_multiple": 2},
    "megatron-dist": {"to": "megatron-dist"},
    "megatron-legacy": {"to": "megatron-legacy", "tp": 2, "vocab_multiple": 2},
    "versions": {"to": "hf", "keep_versions": 2},
}
MEGATRON = [name for name in JOBS if name.startswith("megatron")]


@pytest.fixture
def source(tmp_path):
    shutil.copytree(DATA / "opt/prenorm/hf", source := tmp_path / "opt")
    for path in source.iterdir():
        os.utime(path, (1700000000, 1700000000))
    return source


@pytest.fixture
def stored(source, out):
    """Puts an output of 0.1.0 at DST, as if it had been made from `source`."""

    def put(name):
        shutil.copytree(DATA / "outputs/0.1.0" / name, out, symlinks=True)
        for path in [path for path in out.rglob("streamconv.json") if "latest" not in path.parts]:
            path.write_text(path.read_text().replace("/tmp/streamconv/opt", str(source)))
        return out

    return put


@pytest.fixture
def a_later_fix(monkeypatch):
    """It changes the config, and not its size."""
    return lambda: monkeypatch.setattr(
        "streamconv.checkpoints.companions.json_bytes", lambda config: documents.json_bytes(config).swapcase()
    )


@pytest.mark.parametrize("name", JOBS)
def test_it_verifies_and_reads_back(name, stored, source):
    out = stored(name)
    result = streamconv.verify(out, source=source)
    assert result.ok and len(result.notes) == (1 if name in MEGATRON else 0)
    assert all(note.endswith("other bytes for megatron_flags.sh.") for note in result.notes)
    assert streamconv.diff(out / "latest" if name == "versions" else out, source).same


@pytest.mark.parametrize("name", MEGATRON)
def test_only_the_flags_of_a_megatron_output_are_outdated(name, stored, source):
    before = contents(out := stored(name))
    assert b"--no-load-optim" in before.pop("megatron_flags.sh")
    with pytest.raises(streamconv.RefusedError, match=r"writes megatron_flags.sh otherwise.*--overwrite"):
        streamconv.convert(source, out, **JOBS[name])
    streamconv.convert(source, out, overwrite=True, **JOBS[name])
    assert before.items() <= contents(out).items() and b"--no-load-optim" not in contents(out)["megatron_flags.sh"]


@pytest.mark.parametrize("name", ["hf", "versions"])
def test_it_is_up_to_date_and_is_derived_only_once_to_show_that(name, stored, source, monkeypatch):
    before = contents(out := stored(name))
    assert streamconv.convert(source, out, **JOBS[name]).status == "up-to-date"
    before.pop("streamconv-versions.json", None)
    assert before.items() <= contents(out).items() and streamconv.verify(out, source=source).ok
    monkeypatch.setattr(verification, "derive", lambda engine, plan, progress: pytest.fail(str(plan.files[0].path)))
    assert streamconv.convert(source, out, **JOBS[name] | {"dry_run": name == "versions"}).status == "up-to-date"


@pytest.mark.parametrize("name", ["hf", "megatron", "megatron-dist"])
def test_another_layout_of_the_same_tensors_is_no_damage(name, stored, source, monkeypatch):
    shard_files = writing.shard_files
    monkeypatch.setattr(writing, "shard_files", lambda tensors, limit, *_: shard_files(tensors, limit // 3))
    monkeypatch.setattr(zips, "DATA_ALIGNMENT", 256)
    monkeypatch.setattr(dcp_writing, "LARGEST_CHUNK", 500)
    result = streamconv.verify(out := stored(name), source=source)
    assert result.ok and "0.1.0 wrote it, so only its tensors were compared" in result.notes[0]
    shard = source / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    (problem,) = streamconv.verify(out, source=source).problems
    assert "layer" in problem and problem.endswith("is not what the source gives.")


def test_a_job_says_why_a_fix_wants_overwrite(stored, source, a_later_fix, cli):
    before = contents(out := stored("hf"), manifest=True)
    a_later_fix()
    argv = "convert", source, out, "--to", "hf", "--max-shard-size", "20kB"
    ran = cli(*argv)
    assert ran.status == 2 and "streamconv 0.1.0 wrote" in ran.err and "writes config.json otherwise" in ran.err
    assert "--overwrite" in ran.err and contents(out, manifest=True) == before
    assert cli(*argv, "--overwrite", "--json").json["status"] == "converted"
    assert (out / "config.json").read_bytes() == before["config.json"].swapcase()
    assert cli(*argv, "--json").json["status"] == "up-to-date"


def test_a_nightly_job_writes_a_new_version_after_a_fix(stored, source, a_later_fix):
    before = contents((out := stored("versions")) / "v000002", manifest=True)
    a_later_fix()
    result = streamconv.convert(source, out, **JOBS["versions"])
    assert (result.status, result.pruned) == ("converted", (str(out / "v000001"),))
    assert (out / "latest").resolve().name == "v000003" and contents(out / "v000002", manifest=True) == before
    assert streamconv.convert(source, out, **JOBS["versions"]).status == "up-to-date"


def test_one_that_is_damaged_is_not_up_to_date_and_keeps_the_name_of_its_release(stored, source, cli):
    shard = (out := stored("hf")) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    ran = cli("convert", source, out, "--to", "hf", "--max-shard-size", "20kB")
    assert ran.status == 2 and f"damaged or edited ({shard.name})" in ran.err
    assert json.loads((out / "streamconv.json").read_text())["streamconv_version"] == "0.1.0"


def test_a_version_in_an_archive_is_not_written_to(stored, source, tmp_path):
    (version := stored("versions") / "v000002").rename(archive := tmp_path / "archive")
    version.symlink_to(archive)
    before = contents(archive, manifest=True)
    assert streamconv.convert(source, version.parent, **JOBS["versions"]).status == "up-to-date"
    assert contents(archive, manifest=True) == before


def test_an_edit_that_keeps_the_size_protects_a_version_that_has_no_recorded_times(stored, source):
    weights = (out := stored("versions")) / "v000001/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    assert streamconv.convert(source, out, to="hf", dtype="fp32", keep_versions=1).pruned == (str(out / "v000002"),)
    assert json.loads((out / "streamconv-versions.json").read_text())["versions"] == ["v000001", "v000003"]


@pytest.mark.parametrize("name", ["killed-writing", "killed-publishing"])
def test_an_interrupted_run_is_finished(name, stored, source, monkeypatch):
    monkeypatch.setattr("streamconv.publishing.lease.EXPIRY_SECONDS", 0.2)
    assert streamconv.convert(source, out := stored(name), **JOBS["hf"]).status == "converted"
    assert contents(out) == contents(DATA / "outputs/0.1.0/hf") and not (out / ".streamconv").exists()
