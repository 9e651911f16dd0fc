"""Real Megatron trains and saves; streamconv reshards; real Megatron carries on as if nothing had happened."""

import shutil

import numpy as np
import pytest
import torch

import streamconv
from streamconv.containers import dcp
from streamconv.storage import Folder
from tests.consumers.client import megatron_trainer
from tests.runs import FORMS, assert_carries_on, resume, run


@pytest.mark.parametrize("form", FORMS)
def test_each_form_carries_on_at_another_layout_in_fp32(form, tmp_path):
    source, saved, later = run("llama3", form, "fp32", 4, tp=2)
    assert_carries_on(saved, later, *resume(source, tmp_path / "new", 2, tp=1, pp=2), tolerance=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_masters_of_virtual_stages_with_a_tied_head_carry_on_in_bf16(form, tmp_path):
    source, saved, later = run("qwen2", form, "bf16", 4, pp=2, vpp=2)
    loaded, stepped = resume(source, tmp_path / "new", 2, tp=2, pp=1)
    assert_carries_on(saved, {"loss": later["loss"]}, loaded, stepped, tolerance=2e-3)


@pytest.mark.parametrize(
    ("form", "before", "after"),
    [(form, 2, after) for form, after in zip(FORMS, (1, 4, 1, 4, 1), strict=True)]
    + [("dp_reshardable", 2, 4), ("dp_reshardable", 1, 2), ("torch_dist plain", 1, 2)],
)
def test_experts_carry_on_at_another_expert_parallel_size(form, before, after, tmp_path):
    source, saved, later = run("qwen2-moe", form, "fp32", 2, ep=before)
    assert_carries_on(saved, later, *resume(source, tmp_path / "new", after, ep=after), tolerance=1e-5)


def test_virtual_stages_carry_on_in_fp32(tmp_path):
    source, saved, later = run("qwen3", "dp_reshardable", "fp32", 2, pp=2, vpp=2)
    assert_carries_on(saved, later, *resume(source, tmp_path / "new", 2, tp=2, pp=1), tolerance=1e-5)


def test_latent_attention_is_found_in_the_nameless_buckets(tmp_path):
    source, saved, later = run("deepseek", "dp_reshardable", "fp32", 2, ep=2)
    assert_carries_on(saved, later, *resume(source, tmp_path / "new", 2, ep=1, pp=2), tolerance=1e-5)


@pytest.mark.parametrize("form", ["per-rank plain", "dp_reshardable"])
def test_the_loss_scaler_is_carried(form, tmp_path):
    source, saved, _ = run("gpt2", form, "fp16", 1, "--initial-loss-scale 64 --loss-scale-window 1")
    loaded, _ = resume(source, tmp_path / "new", 2, "--initial-loss-scale 2", pp=2)
    assert loaded["loss_scale"] == saved["loss_scale"] == 256
    assert_carries_on(saved, {}, loaded, {}, 0)


@pytest.mark.parametrize("form", FORMS)
def test_with_weights_only_that_check_fails(form, tmp_path):
    source, saved, later = run("llama3", form, "fp32", 4, tp=2)
    loaded, stepped = resume(source, tmp_path / "new", 1, tp=1, weights_only=True)
    weight = "weight.decoder.layers.mlp.linear_fc2.weight"
    assert np.array_equal(loaded[weight], saved[weight])
    assert np.linalg.norm(stepped[weight] - later[weight]) > 1e-3 * np.linalg.norm(later[weight])
    with pytest.raises((AssertionError, KeyError)):
        assert_carries_on(saved, later, loaded, stepped, tolerance=1e-5)


def test_two_parameters_swapped_in_a_bucket_are_caught(tmp_path):
    source = shutil.copytree(run("llama3", "dp_reshardable", "fp32", 4, tp=2)[0], tmp_path / "run")
    folder, _ = Folder.at(str(source / "iter_0000002"))
    index = dcp.Index(folder.files, folder.url)
    views = [
        view
        for key in index.shapes
        if "idx_0.gbuf" in key and key.endswith(".param")
        for view in index.tensor(key).views()
    ]
    norms = [view for view in views if view.numel == 40][:2]
    values = [view.source.read(view.offset, view.end) for view in norms]
    for view, value in zip(norms, reversed(values), strict=True):
        with open(view.source.url, "r+b") as file:
            file.seek(view.offset)
            file.write(value)
    with pytest.raises(streamconv.FailedError, match=r"master copy of .*norm.* does not round to its weight"):
        streamconv.convert(source, tmp_path / "new", to="megatron-dist")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run"]


def test_a_target_that_cannot_hold_the_state_offers_both_ways(tmp_path):
    source = run("llama3", "dp_reshardable", "fp32", 4, tp=2)[0]
    with pytest.raises(streamconv.RefusedError, match=r"--to megatron-dist.*--weights-only"):
        streamconv.convert(source, tmp_path / "new", to="megatron")
    assert "optimizer state and RNG state, left behind" in streamconv.plan(source, to="hf").notes[0]
    assert "RNG state" in streamconv.plan(source, to="megatron-dist").notes[0]


def test_trained_padding_rows_stay_and_their_number_is_pinned(tmp_path):
    source, saved, _ = run("llama3", "per-rank plain", "fp32", 4, tp=2)
    streamconv.convert(source, tmp_path / "new", to="megatron", tp=1, weights_only=True)
    state = torch.load(tmp_path / "new/iter_0000002/mp_rank_00/model_optim_rng.pt", weights_only=False)
    rows = saved["weight.embedding.word_embeddings.weight"]
    assert rows.shape[0] == 256 and rows[101:].any()
    assert np.array_equal(state["model"]["embedding.word_embeddings.weight"].numpy(), rows)
    assert "--padded-vocab-size 256\n" in (tmp_path / "new/megatron_flags.sh").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [({"optimizer": "muon"}, "optimizer is muon"), ({"use_precision_aware_optimizer": True}, "Precision-aware"),
     ({"freeze_base_model_for_mtp": True}, "--freeze-base-model-for-mtp"),
     ({"overlap_param_gather_with_optimizer_step": True}, "--overlap-param-gather-with-optimizer-step"),
     ({"ddp_bucket_size": 10}, "does not fit the model: a buffer has"), (None, "distrib_optim.pt is missing")],
)  # fmt: skip
def test_state_that_cannot_be_proved_is_refused(damage, message, tmp_path):
    source = shutil.copytree(run("llama3", "per-rank distributed", "fp32", 4, tp=2)[0], tmp_path / "run")
    first = source / "iter_0000002/mp_rank_00"
    if damage:
        megatron_trainer().edit_args(first / "model_optim_rng.pt", damage)
    else:
        (first / "distrib_optim.pt").unlink()
    with pytest.raises(streamconv.RefusedError, match=f"{message}.*--weights-only"):
        streamconv.convert(source, tmp_path / "new", to="megatron-dist")
