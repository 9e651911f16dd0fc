"""What megatron-core 0.13 trained and saved, in `fully_sharded_model_space`, goes on in today's Megatron."""

import itertools
import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import streamconv
from streamconv.checkpoints.megatron.model_space import unflattened
from streamconv.containers import dcp
from streamconv.storage import Folder
from streamconv.tensors import DType, concat, literal
from tests.consumers.client import megatron_trainer
from tests.eager import eager
from tests.models import DATA, logits_of, stored_logits, weights

DENSE, MOE = DATA / "megatron/mlm0.13.1_qwen3_tp2_pp2_dp2", DATA / "megatron/mlm0.13.1_qwen3_moe_ep2_dp4"
DECOUPLED = "--decoupled-lr 3e-2 --decoupled-min-lr 2e-3"


def overwrite(run, key, value):
    """Sets the first number of the last chunk of a key."""
    folder, _ = Folder.at(str(run / "iter_0000002"))
    *_, view = dcp.Index(folder.files, folder.url).tensor(key).views()
    with open(view.source.url, "r+b") as file:
        file.seek(view.offset)
        file.write(np.float32(value).tobytes())


def test_the_weights_give_its_logits_in_transformers_with_no_flag(out):
    streamconv.convert(DENSE / "torch_dist", out, to="hf")
    expected = stored_logits(DENSE / "logits.safetensors")
    assert expected.gap(logits_of(out, expected.ids)) < 1e-4
    assert weights(out)["model.embed_tokens.weight"].shape[0] == 101


@pytest.mark.parametrize(
    ("sample", "layout", "world", "more", "tolerance"),
    [
        (DENSE, {"tp": 1, "pp": 1}, 2, "", 1e-5),
        (MOE, {"ep": 1}, 1, DECOUPLED, 1e-3),
        (MOE, {"pp": 2}, 4, DECOUPLED, 1e-3),
    ],
    ids=["dense", "experts-ep1", "experts-ep2-pp2"],
)
def test_the_state_loads_bit_for_bit_and_takes_the_same_next_step(sample, layout, world, more, tolerance, out):
    streamconv.convert(sample / "torch_dist", out, to="megatron-dist", **layout)
    loaded, stepped = megatron_trainer().train(out, world, 1, more)
    crcs = {name: zlib.crc32(values.tobytes()) for name, values in loaded.items()}
    assert crcs == json.loads((sample / "saved_crcs.json").read_text())
    for name, expected in load_file(sample / "next_step.safetensors").items():
        assert np.linalg.norm(stepped[name] - expected) <= tolerance * np.linalg.norm(expected), name


@pytest.mark.parametrize("sample", [DENSE, MOE], ids=["dense", "experts"])
def test_diff_compares_the_flattened_state(sample, tmp_path, out):
    source = shutil.copytree(sample / "torch_dist", tmp_path / "run")
    streamconv.convert(source, out, to="megatron-dist", tp=1, pp=2)
    assert streamconv.diff(source, out).same
    prefix = "chained_0." if sample == MOE else ""
    overwrite(source, f"{prefix}optimizer.state.exp_avg.decoder.layers.self_attention.linear_proj.weight", 7)
    assert not streamconv.diff(source, out).same


def test_a_master_that_is_not_its_weight_fails_the_job(tmp_path, out):
    source = shutil.copytree(DENSE / "torch_dist", tmp_path / "run")
    overwrite(source, "optimizer.state.fp32_param.decoder.final_layernorm.weight", 7)
    with pytest.raises(streamconv.FailedError, match=r"master copy of .*norm.* does not round to its weight"):
        streamconv.convert(source, out, to="megatron-dist")


def test_state_in_pickled_objects_is_refused_by_the_name_of_its_form(out):
    source = DATA / "megatron/mlm0.13.1_qwen3_dp_zero"
    with pytest.raises(streamconv.RefusedError, match=r"dp_zero_gather_scatter.*--weights-only"):
        streamconv.convert(source, out, to="megatron-dist")
    assert "optimizer state" in " ".join(streamconv.plan(source, to="megatron-dist", weights_only=True).notes)


@pytest.mark.parametrize("grid", [(2, 3, 1, 1), (2, 3, 4, 1), (2, 3, 1, 2)])
@pytest.mark.parametrize("edges", [(), (1,), (5, 7, 13)])
def test_parts_that_data_parallel_ranks_cut_anywhere_are_put_in_place(grid, edges):
    whole = torch.arange(2 * 3 * 12 * 10, dtype=torch.float32).reshape(2, 3, 12, 10)
    parts = [whole]
    for axis, count in enumerate(grid):
        parts = [part for outer in parts for part in outer.chunk(count, axis)]
    flat = torch.stack([part.flatten() for part in parts]).reshape(*grid, -1)
    spans = [flat[..., start:stop] for start, stop in itertools.pairwise([0, *edges, flat.shape[-1]])]
    state = concat([literal(span.numpy().tobytes(), DType.F32).reshape(tuple(span.shape)) for span in spans], 4)
    assert torch.equal(eager(unflattened(state, tuple(whole.shape))), whole)
    assert unflattened(state, (2, 3, 12, 12)) is state
