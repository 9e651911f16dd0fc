"""What must not grow with a model, or no faster than it: memory, bytes read and the work of planning."""

import cProfile
import json
import pstats
import random
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors import safe_open

import streamconv
from benchmarks import synthetic
from streamconv import plans
from streamconv.checkpoints.catalogue import locate
from streamconv.job import Job
from streamconv.planning.planner import make_plan
from streamconv.plans import flat_range
from streamconv.storage import mounts
from tests.eager import raw

PEAK = """
import sys, streamconv
streamconv.convert(*sys.argv[1:3], to="megatron", workers=2, memory=sys.argv[3] or None)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), {"torch", "ray"} & {*sys.modules})
"""


def convert_alone(source, out, memory=""):
    peak, heavy = subprocess.check_output([sys.executable, "-c", PEAK, source, out, memory], text=True).split(" ", 1)
    assert heavy.strip() == "set()"
    return int(peak) >> 10


@pytest.mark.slow
def test_one_tensor_past_4_gib_takes_under_256_mib_and_gives_a_sound_zip64(tmp_path, out):
    config = {
        "model_type": "llama",
        "hidden_size": 2048,
        "vocab_size": 1_050_000,
        "num_hidden_layers": 1,
        "intermediate_size": 64,
    }
    config |= {"tie_word_embeddings": True}
    synthetic.write(
        source := tmp_path / "sparse",
        config,
        synthetic.tensors_of(config),
        10**10,
        filled=lambda name: "embed" not in name,
    )
    try:
        assert convert_alone(source, out) <= 256
        path = out / "release/mp_rank_00/model_optim_rng.pt"
        assert path.stat().st_size > 1 << 32 and zipfile.ZipFile(path).testzip() is None
        norm = torch.load(path, mmap=True, weights_only=False)["model"]["decoder.final_layernorm.weight"]
        assert raw(norm) == raw(safe_open(source / "model.safetensors", "pt").get_tensor("model.norm.weight"))
    finally:
        shutil.rmtree(out, ignore_errors=True)


@pytest.mark.slow
def test_a_transposed_tensor_larger_than_the_memory_option_stays_within_it(tmp_path, out):
    config = {"model_type": "gpt2", "n_embd": 2048, "n_inner": 32768, "n_layer": 1, "n_head": 8, "vocab_size": 128}
    synthetic.write(source := tmp_path / "gpt2", config, synthetic.tensors_of(config), None)
    assert convert_alone(source, out, "64MiB") <= 128
    ours = torch.load(out / "release/mp_rank_00/model_optim_rng.pt", mmap=True, weights_only=False)["model"]
    theirs = safe_open(source / "model.safetensors", "pt").get_tensor("transformer.h.0.mlp.c_proj.weight")
    assert torch.equal(ours["decoder.layers.0.mlp.linear_fc2.weight"], theirs.T)


def made(folder, config, **options):
    synthetic.write(folder, config, synthetic.tensors_of(config), **{"shard_size": None} | options)
    return folder


@pytest.mark.parametrize("is_mapped", [True, False])
@pytest.mark.parametrize("layout", [{"to": "megatron", "tp": 4}, {"to": "megatron-dist"}], ids=str)
@pytest.mark.slow
def test_each_source_byte_is_read_once_to_megatron_and_back(layout, is_mapped, tmp_path, out, monkeypatch):
    if not is_mapped:
        monkeypatch.setattr(mounts, "LOCAL_FILE_SYSTEMS", set())
    config = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 3}
    source = made(tmp_path / "hf", config | {"intermediate_size": 512, "vocab_size": 512})
    there = streamconv.convert(source, tmp_path / "m", **layout)
    back = streamconv.convert(tmp_path / "m", out, to="hf")
    assert max(there.bytes_read, back.bytes_read) <= 1.05 * back.bytes_written
    assert streamconv.diff(source, out).same


def test_a_transposed_matrix_is_read_once_for_a_task(tmp_path, out, monkeypatch):
    monkeypatch.setattr(plans, "SMALLEST_TASK", 1 << 30)
    config = {"model_type": "gpt2", "n_embd": 2048, "n_layer": 1, "n_head": 8, "vocab_size": 256}
    result = streamconv.convert(made(tmp_path / "hf", config), out, to="megatron", tp=2, memory="64MiB", workers=1)
    assert result.bytes_read <= 1.05 * result.bytes_written


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-dist"])
@pytest.mark.slow
def test_planning_takes_steps_in_proportion_to_the_experts(to, tmp_path):
    def calls(experts):
        config = {"model_type": "qwen3_moe", "hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 128}
        source = made(tmp_path / f"{experts}", config | {"num_experts": experts, "moe_intermediate_size": 8})
        streamconv.convert(source, stored := tmp_path / f"{experts} stored", to=to)
        with cProfile.Profile() as profile:
            streamconv.plan(source, to=to)
            streamconv.plan(stored, to="hf")
        return pstats.Stats(profile).total_calls

    calls(8)  # the imports
    assert calls(256) <= 4 * calls(64)


def test_every_layer_of_opt_175b_is_planned_from_the_right_bytes(tmp_path):
    """The files are sparse, so elements are traced to their addresses. Megatron's layout is worked out afresh here."""
    source = made(tmp_path / "opt", synthetic.FIXED["opt-175b"], filled=lambda name: False)
    stored = {}
    for path in source.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            del header["__metadata__"]
            stored |= {
                name: (str(path), file.tell() + entry["data_offsets"][0], entry["shape"])
                for name, entry in header.items()
            }
    hidden, heads, head, rng, traced = 12288, 96, 128, random.Random(0), set()

    def origin(name, rank, row, column):
        module, _, param = name.rpartition(".")
        if param.startswith("layer_norm_"):
            return f"{'self_attn' if 'qkv' in module else 'final'}_layer_norm.{param[11:]}", row, 0
        if "qkv" in module:
            own_head, within = divmod(row, 3 * head)
            return (
                f"self_attn.{'qkv'[within // head]}_proj.{param}",
                (rank * heads // 8 + own_head) * head + within % head,
                column,
            )
        if "fc1" in module:
            return f"fc1.{param}", rank * 4 * hidden // 8 + row, column
        theirs, width = ("fc2", 4 * hidden) if "fc2" in module else ("self_attn.out_proj", hidden)
        return f"{theirs}.{param}", row, (rank * width // 8 + column) * (param == "weight")

    job = Job.parse({"source": source, "to": "megatron", "tp": 8, "pp": 12})
    for file in make_plan(job, locate(job)).plan.files:
        for extent in file.extents:
            if found := re.search(
                r"mp_rank_(\d+)_(\d+).* model/decoder.layers.(\d).(.*)", f"{file.path} {extent.name}"
            ):
                (rank, stage, number), tensor = map(int, found.groups()[:3]), extent.tensor
                for at in 0, rng.randrange(tensor.numel), tensor.numel - 1:
                    name, row, column = origin(found[4], rank, *divmod(at, tensor.numel // tensor.shape[0]))
                    path, start, shape = stored[name := f"model.decoder.layers.{8 * stage + number}.{name}"]
                    (view,) = flat_range(tensor, at, at + 1).views()
                    assert (view.source.url, view.offset) == (path, start + 2 * (row * [*shape, 1][1] + column))
                    traced.add(name)
    assert traced >= {name for name in stored if ".layers." in name and not re.search("[qkv]_proj", name)}
    assert {name.split(".")[3] for name in traced if "k_proj" in name} == {str(layer) for layer in range(96)}
