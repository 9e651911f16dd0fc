"""Nothing of the user's is lost, and a job that is done says so."""

import json
import os
import shutil
import stat
import zlib

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from streamconv.storage import pages
from streamconv.workers.devices import STAND_IN
from tests.execution import rig
from tests.models import DATA, contents, edit_weights, tiny, weights


def test_a_finished_job_says_so_and_a_changed_source_needs_overwrite(tmp_path, out, cli):
    source = tiny("llama").copy(tmp_path / "hf")
    argv = "convert", source, out, "--to", "megatron"
    assert cli(*argv).status == 0
    again = cli(*argv, "--workers", 1, "--json")
    assert (again.status, again.json["source_changed"]) == (0, False) and "up to date" in again.err
    before = contents(out, manifest=True)
    edit_weights(source, lambda tensors: tensors["lm_head.weight"].add_(1))
    assert "--overwrite" in cli(*argv).err and contents(out, manifest=True) == before
    assert cli(*argv, "--overwrite").status == 0 and streamconv.diff(out, source).same


def test_overwrite_leaves_no_old_shard_behind(out):
    streamconv.convert(tiny("llama").path, out, to="megatron", tp=2)
    streamconv.convert(tiny("llama").path, out, to="hf", overwrite=True)
    streamconv.convert(tiny("llama").path, out, to="hf", max_shard_size="100kB", overwrite=True)
    assert not (out / "model.safetensors").exists() and not (out / "release").exists() and streamconv.verify(out).ok


@pytest.mark.parametrize("theirs", ["notes.txt", "iter_0000100/mp_rank_00/model_optim_rng.pt", "release/mine"])
def test_overwrite_refuses_a_folder_that_holds_anything_else(theirs, out, cli):
    streamconv.convert(tiny("llama").path, out, to="megatron")
    (out / theirs).parent.mkdir(parents=True, exist_ok=True)
    (out / theirs).write_text("mine")
    before = contents(out, manifest=True)
    ran = cli("convert", tiny("qwen3").path, out, "--to", "megatron", "--overwrite")
    assert ran.status == 2 and theirs in ran.err and contents(out, manifest=True) == before


def test_a_file_that_appears_during_the_run_is_not_published_over(out):
    def intrude(done, total):
        out.mkdir(exist_ok=True)
        (out / "config.json").write_text("mine")

    with pytest.raises(streamconv.FailedError, match="streamconv did not write"):
        streamconv.convert(tiny("llama").path, out, to="hf", progress=intrude)
    assert contents(out) == {"config.json": b"mine"}


def test_an_edited_output_is_not_replaced_unasked_and_a_deleted_file_is(out, cli):
    argv = "convert", tiny("llama").path, out, "--to", "hf"
    cli(*argv)
    (out / "model.safetensors").unlink()
    assert cli(*argv).status == 0 and streamconv.verify(out).ok
    (out / "config.json").write_text("{}")
    assert "edited files" in cli(*argv).err


def test_a_failed_overwrite_leaves_the_old_output(tmp_path, out, cli):
    source = tiny("llama").copy(tmp_path / "hf")
    streamconv.convert(source, out, to="hf")
    before = contents(out, manifest=True)
    edit_weights(source, lambda tensors: tensors["lm_head.weight"][3, 3].fill_(1e5))
    ran = cli("convert", source, out, "--to", "hf", "--dtype", "fp16", "--overwrite")
    assert ran.status == 1 and "lm_head.weight holds a value too large for fp16" in ran.err
    assert contents(out, manifest=True) == before


def test_a_fresh_mount_point_is_filled_in_place_and_files_follow_the_umask(out):
    (out / "lost+found").mkdir(parents=True)
    inode, old = out.stat().st_ino, os.umask(0o027)
    try:
        streamconv.convert(tiny("llama").path, out, to="megatron")
    finally:
        os.umask(old)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in out.rglob("*") if path.name != "lost+found"}
    assert out.stat().st_ino == inode and modes == {0o640, 0o750}


def test_too_little_disk_is_refused(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 0, 1000))
    assert "has 1 kB free. Free some space" in refused(tiny("llama").path, "--to", "hf")


@pytest.mark.parametrize("damage", ["../victim", "/victim", "{", '{"manifest_version": 99}'])
def test_a_damaged_manifest_is_reported_and_deletes_nothing(damage, out, cli):
    streamconv.convert(tiny("llama").path, out, to="hf")
    (out.parent / "victim").write_text("mine")
    path = out / "streamconv.json"
    path.write_text(
        path.read_text().replace('"path": "config.json"', f'"path": "{damage}"') if "victim" in damage else damage
    )
    before = contents(out.parent, manifest=True)
    for argv in ("convert", tiny("qwen3").path, out, "--to", "hf", "--overwrite"), ("verify", out):
        ran = cli(*argv)
        assert ran.status == 2 and ("is damaged" in ran.err or "Upgrade streamconv" in ran.err)
    assert contents(out.parent, manifest=True) == before


def test_the_manifest_describes_the_output(out):
    streamconv.convert(tiny("opt").path, out, to="megatron", tp=2, workers=3)
    manifest = json.loads((out / "streamconv.json").read_text())
    assert (manifest["manifest_version"], manifest["job"]) == (1, {"to": "megatron", "tp": 2})
    assert list(manifest["dropped"]) == ["model.decoder.embed_positions.weight"]
    assert {f["path"]: (f["size"], f["crc32"]) for f in manifest["files"]} == {
        path: (len(data), zlib.crc32(data)) for path, data in contents(out).items()
    }


def test_an_output_of_manifest_version_1_still_opens(tmp_path):
    stored = shutil.copytree(DATA / "outputs/manifest_v1", tmp_path / "out")
    assert streamconv.verify(stored).ok and streamconv.diff(stored, DATA / "opt/prenorm/hf").same
    assert streamconv.convert(tiny("llama").path, stored, to="hf", overwrite=True).status == "converted"


TARGETS = [
    ("llama", "hf"),
    ("llama", "megatron"),
    ("llama", "megatron-dist"),
    ("opt", "megatron-legacy"),
    ("opt", "flash-attn"),
    ("mpt", "cerebras-2.2"),
]


@pytest.mark.parametrize(("name", "to"), TARGETS)
def test_verify_names_the_tensor_and_file_of_one_flipped_bit(name, to, out, cli):
    source = DATA / "mpt/alibi4_bf16/hf" if name == "mpt" else tiny(name).path
    streamconv.convert(source, out, to=to, verify=True)
    assert cli("verify", out, "--source", source).status == 0
    file = next(file for file in json.loads((out / "streamconv.json").read_text())["files"] if len(file["tensors"]) > 3)
    tensor, sound = file["tensors"][3], (out / file["path"]).read_bytes()
    for position, named in (
        (tensor["offset"] + 5, f"{tensor['name']} in {file['path']}"),
        (9, f"{file['path']}, outside"),
    ):
        damaged = bytearray(sound)
        damaged[position] ^= 1
        (out / file["path"]).write_bytes(damaged)
        ran = cli("verify", out)
        assert ran.status == 1 and ran.out.startswith(named) and ran.out.count("is damaged") == 1


def test_verify_with_another_source_names_what_differs(tmp_path, out, cli):
    source = tiny("llama").copy(tmp_path / "hf")
    streamconv.convert(source, out, to="megatron", tp=2)
    edit_weights(source, lambda tensors: tensors["model.layers.2.self_attn.v_proj.weight"][-1, 0].add_(1))
    assert cli("verify", out).status == 0
    assert streamconv.verify(out, source=source).problems == (
        "model/decoder.layers.2.self_attention.linear_qkv.weight in release/mp_rank_01/model_optim_rng.pt "
        "is not what the source gives.",
    )


def test_convert_with_verify_publishes_nothing_that_storage_spoilt(refused, monkeypatch):
    monkeypatch.setattr(
        os, "pwritev", lambda fd, parts, at: os.pwrite(fd, b"".join(parts).replace(b"lm_head", b"lm_hexd"), at)
    )
    assert "model.safetensors, outside its tensors, is damaged" in refused(
        tiny("llama").path, "--to", "hf", "--verify", status=1
    )


def test_verify_compares_logits_with_a_checkpoint_and_refuses_what_will_not_fit(out, cli, monkeypatch):
    streamconv.convert(tiny("llama").path, out, to="hf")
    assert cli("verify", out, "--logits", tiny("llama").path, "--json").json["largest_logit_difference"] == 0
    assert cli("verify", out, "--logits", tiny("llama3").path).status == 1
    monkeypatch.setattr("streamconv.logits._free_memory", lambda: 1000)
    assert "1 kB is free" in cli("verify", out, "--logits", tiny("llama").path).err


def test_verify_with_logits_wants_every_key_used(tmp_path, out, cli):
    edit_weights(source := tiny("llama").copy(tmp_path / "hf"), lambda tensors: tensors.update(extra=torch.ones(1)))
    streamconv.convert(source, out, to="hf")
    assert "has no use for extra" in cli("verify", out, "--logits", tiny("llama").path).out


@pytest.mark.parametrize(
    "options", [rig.LAYOUT | {"dtype": "bf16", "extra_vocab": 9}, {"to": "megatron-dist", "check_finite": True}]
)
@pytest.mark.parametrize("name", ["gpt2", "qwen2-moe"])
def test_the_gpu_path_writes_the_same_bytes(name, options, tmp_path, out, monkeypatch):
    """On a real GPU where there is one, and otherwise on torch's CPU device."""
    if not torch.cuda.is_available():
        monkeypatch.setenv(STAND_IN, "cpu")
    streamconv.convert(tiny(name).path, tmp_path / "cpu", **options)
    streamconv.convert(tiny(name).path, out, device="cuda", **options)
    streamconv.convert(out, tmp_path / "back", to="hf", device="cuda")
    streamconv.convert(out, tmp_path / "back-cpu", to="hf")
    assert contents(out) == contents(tmp_path / "cpu") and contents(tmp_path / "back") == contents(
        tmp_path / "back-cpu"
    )


@pytest.mark.slow
def test_without_a_gpu_asking_for_one_is_refused(out):
    done = rig.command(
        "convert", tiny("llama").path, out, "--to", "hf", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 2 and "finds no GPU" in done.stderr and list(out.parent.iterdir()) == []


@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.slow
def test_network_storage_is_read_once_in_large_reads_and_never_mapped(tp, tmp_path, out, monkeypatch):
    source = rig.source(0, 768)
    streamconv.convert(source, tmp_path / "mapped", to="megatron", tp=tp)
    monkeypatch.setattr("streamconv.storage.mounts.file_system", lambda path: "nfs4")
    monkeypatch.setattr(pages.mmap, "mmap", None)
    result = streamconv.convert(source, out, to="megatron", tp=tp, memory="64MiB")
    assert result.bytes_read <= 1.05 * sum(file.stat().st_size for file in source.iterdir())
    assert contents(out) == contents(tmp_path / "mapped")


def test_another_file_of_the_same_folder_is_another_source(tmp_path, out):
    (folder := tmp_path / "two").mkdir()
    for number, name in enumerate("ab"):
        save_file({"w": torch.full((2,), float(number))}, folder / f"{name}.safetensors")
    for name in "ab":
        streamconv.convert(folder / f"{name}.safetensors", out, to="hf", overwrite=True)
    assert weights(out)["w"].tolist() == [1, 1]


def test_checks_are_made_on_an_output_that_is_up_to_date(tmp_path, out, cli):
    source = tiny("llama").copy(tmp_path / "hf")
    edit_weights(source, lambda tensors: tensors["lm_head.weight"].fill_(torch.nan))
    argv = "convert", source, out, "--to", "hf"
    assert (cli(*argv).status, cli(*argv, "--verify").status) == (0, 0)
    assert "holds a NaN" in cli(*argv, "--check-finite").err
    (out / "model.safetensors").write_bytes((out / "model.safetensors").read_bytes()[:-1] + b"!")
    assert "is damaged" in cli(*argv, "--verify").err


def test_a_manifest_cannot_choose_code_to_run(tmp_path, out, cli):
    streamconv.convert(tiny("llama").path, out, to="hf")
    (out / "family.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    manifest = json.loads((out / "streamconv.json").read_text())
    manifest["job"]["family"] = str(out / "family.py")
    (out / "streamconv.json").write_text(json.dumps(manifest))
    assert "--family" in cli("verify", out, "--source", tiny("llama").path).err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("place", ["outputs/out/m.prom", "hf/config.json", "hf/model.safetensors", "hf", "s3://b/m"])
def test_metrics_replace_nothing_but_metrics(place, tmp_path, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tiny("llama").copy(tmp_path / "hf")
    before = contents(tmp_path)
    assert place in refused(source, "--to", "hf", "--metrics-file", place) or place.startswith("outputs")
    assert contents(tmp_path) == before


def test_options_that_would_mislead_are_refused(out, cli):
    streamconv.convert(source := tiny("llama").path, out, to="hf")
    assert "--atol cannot be nan" in cli("diff", out, source, "--atol", "nan").err
    assert "without --logits" in cli("verify", out, "--atol", 1).err
    assert "without --source" in cli("verify", out, "--hf-config", source).err
    assert "positive amounts" in cli("verify", out, "--ray-resources", '{"CPU": 0}').err
    assert "not UTF-8" in cli("convert", source, out.with_name("\udcff"), "--to", "hf").err
