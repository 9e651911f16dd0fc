"""Nothing damaged is published or called sound, and an earlier output gives way only to a whole one."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import zlib

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.publishing import committing, staging
from streamconv.storage import local
from tests.execution import rig
from tests.models import contents, edit_weights, logits_of, tiny


@pytest.mark.parametrize("kind", ["ext4", "nfs4", "fuse.seaweedfs"])
@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-dist"])
def test_a_window_that_the_storage_drops_is_caught_before_publishing(kind, to, tmp_path, out, monkeypatch):
    def dropping(descriptor, parts, at, real=os.pwritev):
        size = sum(map(len, parts))
        return size if size > 100_000 and next(large) == 1 else real(descriptor, parts, at)

    large = itertools.count()
    monkeypatch.setattr("streamconv.storage.mounts.file_system", lambda path: kind)
    monkeypatch.setattr("streamconv.plans.SMALLEST_TASK", 1 << 19)
    monkeypatch.setattr("streamconv.containers.dcp_writing.SHORTEST_RUN", 1 << 16)
    monkeypatch.setattr(staging, "SECOND_LOOKS", (0,))
    monkeypatch.setattr(os, "pwritev", dropping)
    with pytest.raises(streamconv.UnfinishedError, match=r"lost bytes of .* that it had confirmed"):
        streamconv.convert(rig.source(), out, to=to)
    assert not out.exists()
    result = streamconv.convert(rig.source(), out, to=to)
    assert 0 < result.bytes_written < result.bytes_resumed and streamconv.verify(out, source=rig.source()).ok


def test_a_dropped_window_is_caught_though_it_begins_and_ends_with_zeros(tmp_path, out, monkeypatch):
    monkeypatch.setattr("streamconv.plans.SMALLEST_TASK", 4 << 20)
    weight = torch.zeros(3 << 20)
    weight[1_500_000] = 1
    save_file({"sparse": weight}, source := tmp_path / "model.safetensors")
    real = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda fd, parts, at: sum(map(len, parts)) if at else real(fd, parts, at))
    with pytest.raises(streamconv.UnfinishedError, match="lost bytes"):
        streamconv.convert(source, out, to="hf")


@pytest.mark.parametrize("mode", ["new", "overwrite", "versions"])
def test_data_is_synced_before_the_rename_that_publishes_it(mode, out, monkeypatch):
    job = rig.LAYOUT | {"overwrite": {"overwrite": True}, "versions": {"keep_versions": 1}}.get(mode, {})
    if mode != "new":
        streamconv.convert(rig.source(1), out, **job)
    unsynced, synced, renamed = {}, set(), []

    def write(descriptor, *rest, real=os.pwritev):
        unsynced[descriptor, os.fstat(descriptor).st_ino] = True
        return real(descriptor, *rest)

    def sync(descriptor, real=os.fsync):
        real(descriptor)
        unsynced.pop((descriptor, inode := os.fstat(descriptor).st_ino), None)
        synced.add(inode)

    def rename(path, target, real=os.replace):
        if ".streamconv" not in os.path.relpath(target, out.parent):
            files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in [".", *names]]
            assert (not unsynced and {os.lstat(file).st_ino for file in files or [path]} <= synced) or os.path.islink(
                path
            )
            renamed.append(os.path.basename(target))
            if renamed[-1] in (out.name, "latest", "latest_checkpointed_iteration.txt"):
                assert folders <= synced  # the earlier renames are durable too
            synced.discard(folder := os.stat(os.path.dirname(target)).st_ino)
            folders.add(folder)
        real(path, target)

    folders = set()
    for name, traced in ("pwritev", write), ("fsync", sync), ("replace", rename):
        monkeypatch.setattr(os, name, traced)
    streamconv.convert(rig.source(0), out, **job)
    last = {"new": "out", "overwrite": "latest_checkpointed_iteration.txt", "versions": "latest"}[mode]
    assert last in renamed and folders <= synced


def test_a_stray_file_that_transformers_prefers_is_damage(tmp_path, out, cli):
    reference = tiny("llama")
    argv = "convert", reference.path, out, "--to", "hf", "--max-shard-size", "100kB"
    cli(*argv)
    edit_weights(other := reference.copy(tmp_path / "other"), lambda tensors: tensors["lm_head.weight"].mul_(2))
    shutil.copy(other / "model.safetensors", out)
    assert reference.gap(logits_of(out, reference.ids)) > 0.1
    ran = cli("verify", out)
    assert ran.status == 1 and ran.out.startswith("model.safetensors is no part of the output")
    for more in (), ("--overwrite",):
        ran = cli(*argv, *more)
        assert ran.status == 2 and "loaders read it in place" in ran.err and (out / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("to", "added", "is_damage"),
    [
        ("hf", "adapter_config.json", True),
        ("hf", "model.safetensors.index.json", True),
        ("hf", "model-00001-of-00002.safetensors", True),
        ("hf", "README.md", False),
        ("hf", "chat_template.jinja", True),
        ("hf", "additional_chat_templates/default.jinja", True),
        ("hf", "generation_config.json", True),
        ("hf", "chat_template.jinja.bak", False),
        ("hf", "onnx/model.safetensors", False),
        ("megatron", "release/metadata.json", True),
        ("megatron", "release/mp_rank_01/model_optim_rng.pt", True),
        ("megatron", "latest_train_state.pt", True),
        ("megatron-dist", "release/run_config.yaml", True),
        ("megatron-dist", "release/notes.txt", False),
    ],
)
def test_only_an_added_file_that_loaders_read_is_damage(to, added, is_damage, tmp_path, out):
    source = tiny("llama").copy(tmp_path / "hf")
    (source / "generation_config.json").rename(source / "tokenizer_config.json")
    streamconv.convert(source, out, to=to, keep_versions=2)
    (out / "latest" / added).parent.mkdir(exist_ok=True)
    (out / "latest" / added).write_text("{}")
    assert streamconv.verify(out).ok != is_damage
    again = streamconv.convert(source, out, to=to, keep_versions=2)
    assert again.status == ("converted" if is_damage else "up-to-date") and streamconv.verify(out).ok


def test_verify_asks_the_safetensors_library_too(out):
    """The checksums agree, as they would if streamconv itself had written a bad header."""
    streamconv.convert(tiny("llama").path, out, to="hf")
    data = (out / "model.safetensors").read_bytes().replace(b'{"format":"pt"}', b'{"format":1234}')
    (out / "model.safetensors").write_bytes(data)
    manifest = json.loads((out / "streamconv.json").read_text())
    manifest["files"][0]["crc32"] = zlib.crc32(data)
    (out / "streamconv.json").write_text(json.dumps(manifest))
    (problem,) = streamconv.verify(out).problems
    assert problem.startswith("The safetensors library does not open model.safetensors")


def test_filling_up_an_output_keeps_an_edit_of_the_same_size(out, cli):
    argv = "convert", tiny("llama").path, out, "--to", "hf"
    cli(*argv)
    (out / "generation_config.json").unlink()
    (out / "config.json").write_text(edited := (out / "config.json").read_text().replace("500.0", "900.0"))
    assert "edited files (config.json)" in cli(*argv).err and (out / "config.json").read_text() == edited


@pytest.mark.parametrize("mode", [0o555, 0o444, 0o333, 0], ids=oct)
def test_overwrite_is_refused_at_once_if_a_folder_of_the_old_output_is_closed(mode, out):
    streamconv.convert(rig.source(0), out, **rig.LAYOUT)
    before = contents(out.parent, manifest=True)
    (closed := out / "release/mp_rank_01_000").chmod(mode)
    done = rig.command("convert", rig.source(1), out, "--to=megatron", "--overwrite", preexec_fn=rig.unprivileged)
    closed.chmod(0o755)
    assert done.returncode == 2 and "mp_rank_01_000" in done.stderr and "Change that" in done.stderr
    assert contents(out.parent, manifest=True) == before


def test_whichever_rename_of_an_overwrite_fails_the_old_output_is_back(out, monkeypatch):
    def failing(path, target, real=os.replace):
        if next(renames) == 0:
            raise OSError(errno.EPERM, "Operation not permitted", path)
        real(path, target)

    def commit(*args, real=committing.commit):
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            real(*args)

    streamconv.convert(tiny("llama").path, out, **rig.LAYOUT)
    before = contents(out, manifest=True)
    monkeypatch.setattr(committing, "commit", commit)
    for step in itertools.count():
        renames = itertools.count(-step)
        try:
            streamconv.convert(tiny("qwen3").path, out, to="megatron", tp=2, overwrite=True)
            break
        except streamconv.UnfinishedError:
            assert {p: data for p, data in contents(out, manifest=True).items() if p[0] != "."} == before
            assert len(list(out.glob("release/*"))) == 4
    assert step > 12 and streamconv.diff(out, tiny("qwen3").path).same


@pytest.mark.parametrize("bound", ["", "/release"])
def test_the_source_under_another_path_is_never_replaced(bound, tmp_path, out):
    streamconv.convert(tiny("llama").path, out, to="megatron")
    (alias := tmp_path / "alias").mkdir()
    before = contents(out, manifest=True)
    script = f'mount --bind "$1{bound}" "$2" && "$0" -m streamconv convert "$2" "$1" --to hf --overwrite --dry-run'
    argv = [*rig.namespaces("--mount"), "sh", "-c", script, sys.executable, out, alias]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 2 and "inside the source" in done.stderr and contents(out, manifest=True) == before


def test_a_parent_that_may_only_be_written_to_takes_an_output(out):
    out.parent.chmod(0o333)
    done = rig.command("convert", tiny("llama").path, out, "--to=hf", preexec_fn=rig.unprivileged)
    out.parent.chmod(0o755)
    assert done.returncode == 0 and list(out.parent.iterdir()) == [out], done.stderr


def test_files_are_identified_through_an_open_where_stat_may_be_stale(tmp_path, out, monkeypatch):
    """As on an NFS client, whose `stat` still shows a time from before another host's write."""

    def stale(path, real=os.stat, **options):
        found = real(path, **options)
        return os.stat_result(tuple(found), {"st_mtime_ns": 1, "st_ctime_ns": 1})

    source = tiny("llama").path
    monkeypatch.setattr("streamconv.storage.mounts.file_system", lambda path: "nfs4")
    monkeypatch.setattr(os, "stat", stale)
    assert local.stat(str(source / "config.json")).version != "1"
    streamconv.convert(source, out, to="megatron", tp=2, verify=True)
    assert streamconv.verify(out, source=source).ok
