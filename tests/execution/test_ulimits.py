"""A job fits the limits of its process, whatever its layout, and holds nothing once it has ended."""

import json
import os
import resource
import shutil

import pytest
import torch
from safetensors.torch import save_file

import streamconv
from benchmarks import synthetic
from tests.execution import rig
from tests.models import contents, edit_weights, tiny

FEW_FILES = {"preexec_fn": rig.limited(resource.RLIMIT_NOFILE, 128)}
STORAGES = [{}, {"file_system": "nfs4"}]


@pytest.mark.parametrize("fault", STORAGES, ids=["local", "network"])
@pytest.mark.parametrize("layout", [{"tp": 4, "ep": 64}, {"ep": 256}], ids=str)
@pytest.mark.slow
def test_hundreds_of_ranks_are_written_and_read_with_128_descriptors(layout, fault, tmp_path, out):
    config = {"model_type": "qwen3_moe", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 512}
    config |= {"num_experts": 256, "moe_intermediate_size": 64, "num_attention_heads": 8, "head_dim": 8}
    synthetic.write(source := tmp_path / "hf", config, synthetic.tensors_of(config), None)
    job = {"source": source, "destination": out, "to": "megatron", **layout}
    status, _, err = rig.convert(job | {"workers": 16, "verify": True}, fault, **FEW_FILES)
    streamconv.convert(**job | {"destination": tmp_path / "free"})
    assert status == 0 and contents(out) == contents(tmp_path / "free"), err
    back = {"source": out, "destination": tmp_path / "back", "to": "hf", "workers": 16}
    status, _, err = rig.convert(back, fault, **FEW_FILES)
    assert status == 0 and streamconv.diff(source, tmp_path / "back").same, err


@pytest.mark.parametrize("fault", STORAGES, ids=["local", "network"])
@pytest.mark.slow
def test_5000_shards_are_read_by_64_workers_with_128_descriptors(fault, tmp_path, out):
    (source := tmp_path / "shards").mkdir()
    shards = {f"t{n}": f"model-{n + 1:05d}-of-05000.safetensors" for n in range(5000)}
    for n, (name, shard) in enumerate(shards.items()):
        save_file({name: torch.full((1000,), float(n))}, source / shard)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    status, _, err = rig.convert({"source": source, "destination": out, "to": "hf", "workers": 64}, fault, **FEW_FILES)
    assert status == 0 and streamconv.diff(source, out).same, err


@pytest.mark.parametrize("workers", [1, 64])
@pytest.mark.slow
def test_a_shard_larger_than_the_address_space_converts(workers, tmp_path, out):
    config = {"model_type": "llama", "hidden_size": 1024, "vocab_size": 350_000, "num_hidden_layers": 1}
    config |= {"tie_word_embeddings": True, "intermediate_size": 64}
    tensors = synthetic.tensors_of(config)
    synthetic.write(source := tmp_path / "sparse", config, tensors, 10**10, filled=lambda name: "embed" not in name)
    argv = "convert", source, out, "--to=hf", "--dtype=fp16", "--verify", f"--workers={workers}"
    try:
        done = rig.command(*argv, preexec_fn=rig.limited(resource.RLIMIT_AS, 600 << 20))
        assert done.returncode == 0 and streamconv.verify(out, source=source).ok, done.stderr
    finally:
        shutil.rmtree(out, ignore_errors=True)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread")], ids=repr)
def test_a_lack_of_memory_or_threads_is_an_ordinary_error(error, out, cli, monkeypatch):
    def fail(*args):
        raise error

    monkeypatch.setattr("streamconv.workers.worker.Worker.run", fail)
    ran = cli("convert", tiny("llama").path, out, "--to", "hf")
    assert ran.status == 1 and "fewer --workers" in ran.err and not out.exists()


def test_a_call_that_fails_leaves_no_lease_on_the_source(tmp_path, out):
    edit_weights(source := tiny("llama").copy(tmp_path / "hf"), lambda ts: ts["lm_head.weight"].fill_(torch.nan))
    with pytest.raises(streamconv.FailedError) as kept:
        streamconv.convert(source, out, to="hf", check_finite=True)
    os.close(os.open(source / "model.safetensors", os.O_WRONLY | os.O_NONBLOCK))  # under a lease, this fails
    assert kept.value.__traceback__


def test_another_users_file_that_is_truncated_in_the_middle_of_a_task_is_an_ordinary_error(tmp_path, out):
    if os.geteuid():
        pytest.skip("Only root can give a file to another user.")
    streamconv.convert(rig.source(), source := tmp_path / "theirs", to="hf")
    os.chown(shard := source / "model.safetensors", 65534, 65534)
    shard.chmod(0o666)
    job = {"source": source, "destination": out, "workers": 1, **rig.LAYOUT}
    status, _, err = rig.convert(job, {"truncate": shard}, preexec_fn=rig.unprivileged)
    assert status == 1 and "model.safetensors changed or vanished" in err and not out.exists()
