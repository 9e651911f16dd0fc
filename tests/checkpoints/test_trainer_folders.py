"""Trainers' folders, rebuilt from their sources, for what the real saves of test_trainer_saves.py cannot show.

That is older releases, NeMo-RL, runs of several steps, damage, and which of two forms is read.
"""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import streamconv
from tests.models import config_of, edit_weights, tiny, weights
from tests.runs import run as real_run
from tests.sources import load_tokenizer, notes_of, save_tokenizer

TRACKER = "latest_checkpointed_iteration.txt"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_dist(folder, state, common=None):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    torch.save(common or {}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    return folder


def megatron_state(step=0):
    """The tiny Llama under torch_dist's keys, with a padded vocabulary. `step` is added to its last norm."""
    state = weights(tiny("llama").path)

    def layers(*names, groups=1):
        parts = [[state[f"model.layers.{n}.{name}.weight"] for name in names] for n in range(4)]
        return torch.stack([torch.cat([t.unflatten(0, (groups, -1)) for t in own], 1).flatten(0, 1) for own in parts])

    stacked = {
        "self_attention.linear_qkv.weight": layers(*(f"self_attn.{x}_proj" for x in "qkv"), groups=2),
        "self_attention.linear_qkv.layer_norm_weight": layers("input_layernorm"),
        "self_attention.linear_proj.weight": layers("self_attn.o_proj"),
        "mlp.linear_fc1.layer_norm_weight": layers("post_attention_layernorm"),
        "mlp.linear_fc1.weight": layers("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2.weight": layers("mlp.down_proj"),
    }
    return {f"decoder.layers.{name}": tensor for name, tensor in stacked.items()} | {
        "embedding.word_embeddings.weight": torch.cat([state["model.embed_tokens.weight"], torch.ones(27, 40)]),
        "decoder.final_layernorm.weight": state["model.norm.weight"] + step,
        "output_layer.weight": torch.cat([state["lm_head.weight"], torch.ones(27, 40)]),
    }


def save_hf(folder, step=None):
    """The config and a tokenizer, and with `step` the weights."""
    save_tokenizer(tiny("llama").copy(folder))
    if step is None:
        (folder / "model.safetensors").unlink()
    else:
        edit_weights(folder, lambda state: state | {"model.norm.weight": state["model.norm.weight"] + step})
    return folder


def save_verl(run, step, within="actor/model", exported=None):
    holder = run / f"global_step_{step}" / within
    save_dist(holder / "dist_ckpt", megatron_state(step))
    save_hf(holder / "huggingface", exported)
    (run / f"global_step_{step}/data.pt").write_bytes(b"the data loader")
    (run / TRACKER).write_text(str(step))
    return holder


def step_in(folder):
    """The step of an export, all else in which must be the tiny Llama."""
    found, expected = weights(folder), weights(tiny("llama").path)
    step = round((found.pop("model.norm.weight") - expected.pop("model.norm.weight")).mean().item())
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    return step


@pytest.mark.parametrize("within", ["actor", "model", "."])
def test_verls_save_is_found_from_every_level_with_no_flag(within, tmp_path):
    save_verl(run := tmp_path / "run", 5, within)
    holder = save_verl(run, 10, within)
    levels = [holder / "dist_ckpt", holder / "huggingface", holder, *holder.parents, run / TRACKER]
    for number, level in enumerate(level for level in levels if level.is_relative_to(run)):
        result = streamconv.convert(level, out := tmp_path / f"out{number}", to="hf")
        assert result.iteration == step_in(out) == 10 and len(load_tokenizer(out)) == 101
        assert (out / "generation_config.json").exists() and streamconv.verify(out, source=level).ok
    assert (
        streamconv.convert(run, tmp_path / "earlier", to="hf", iteration=5).iteration
        == step_in(tmp_path / "earlier")
        == 5
    )


def test_a_config_that_is_given_replaces_verls(tmp_path, out):
    holder = save_verl(tmp_path / "run", 10)
    streamconv.convert(tmp_path / "run", out, to="hf", hf_config=tiny("llama").copy(tmp_path / "base", use_cache=False))
    assert config_of(out)["use_cache"] is False and (out / "tokenizer.json").exists()
    assert streamconv.inspect(holder / "dist_ckpt", hf_config=tmp_path / "base").iteration is None


def test_a_nightly_job_follows_verls_tracker(tmp_path, out):
    run, options = tmp_path / "run", {"to": "hf", "keep_versions": 2}
    for step in 5, 10, 15:
        save_verl(run, step)
        (run / f"global_step_{step + 5}/actor").mkdir(parents=True)  # the next save has begun
        assert streamconv.convert(run, out, **options).status == "converted" and step_in(out / "latest") == step
        assert streamconv.convert(run, out, **options).status == "up-to-date"
    assert sorted(path.name for path in out.glob("iter_*")) == ["iter_0000010", "iter_0000015"]
    assert streamconv.convert(run / "global_step_5", out, **options).is_backfill and step_in(out / "latest") == 15
    assert streamconv.verify(out, source=run).ok


def test_of_verls_two_forms_the_one_that_it_resumes_from_is_read_and_the_other_named(tmp_path, out):
    holder = save_verl(tmp_path / "run", 10, exported=3)
    save_dist(holder.parent / "optimizer/dist_ckpt", {"optimizer.state": torch.ones(1)})
    notes = notes_of(streamconv.convert(tmp_path / "run", out, to="hf"))
    assert step_in(out) == 10 and "huggingface has weights too" in notes and "optimizer state" in notes
    streamconv.convert(holder / "huggingface", tmp_path / "exported", to="hf")
    assert step_in(tmp_path / "exported") == 3


@pytest.mark.parametrize("within", ["actor/model", "actor"])
def test_verls_export_is_read_if_it_saved_no_other_weights(within, tmp_path, out):
    dist = save_verl(tmp_path / "run", 10, within, exported=10) / "dist_ckpt"
    shutil.rmtree(dist)
    dist.mkdir()
    if within == "actor":
        save_dist(dist, {"optimizer.state.exp_avg.embedding.word_embeddings.weight": torch.ones(2)})
    assert streamconv.convert(tmp_path / "run", out, to="hf").iteration == step_in(out) == 10


def test_what_is_in_doubt_in_verls_run_is_refused(tmp_path, refused):
    actor = save_verl(run := tmp_path / "run", 10, exported=10).parent
    assert "(global_step_10)" in refused(run, "--to", "hf", "--iteration", "7")
    assert "is not iteration 7" in refused(actor, "--to", "hf", "--iteration", "7")
    (actor / "ckpt_contents.json").write_text(json.dumps({"backend": {"peft": True}}))
    assert all("LoRA" in refused(level, "--to", "hf") for level in (run, actor, actor / "model"))
    save_hf(actor / "huggingface")
    assert "both of verl's layouts" in refused(run, "--to", "hf")
    shutil.rmtree(actor)
    assert "global_step_10 has no weights" in refused(run, "--to", "hf")
    (run / TRACKER).unlink()
    assert "no tracker file" in refused(run, "--to", "hf")


@pytest.mark.parametrize("ranks", [1, 2])
def test_verls_fsdp_rank_files_are_named_at_every_level(ranks, tmp_path, refused):
    described = save_hf(tmp_path / "run/global_step_10/actor/huggingface")
    (tmp_path / "run" / TRACKER).write_text("10")
    for rank in range(ranks):
        torch.save(weights(tiny("llama").path), described.parent / f"model_world_size_{ranks}_rank_{rank}.pt")
    for level in described, *described.parents[:3]:
        message = refused(level, "--to", "hf")
        assert all(word in message for word in ("global_step_10", "model_world_size", "verl.model_merger"))


def test_a_model_with_such_folders_below_it_is_still_the_source(tmp_path, out):
    source = save_hf(tmp_path / "source", 1)
    save_hf(source / "global_step_2/huggingface", 2)
    assert streamconv.convert(source, out, to="hf").iteration is None and step_in(out) == 1


def save_nemo_rl(run, name, step):
    policy = run / name / "policy"
    save_dist(policy / "weights/iter_0000000", megatron_state(step), {"iteration": 0})
    (policy / "weights" / TRACKER).write_text("0")
    (run / name / "config.yaml").write_text("policy: {}")
    return save_tokenizer(policy / "tokenizer").parent


def test_nemo_rls_newest_whole_step_is_found_from_every_level(tmp_path):
    run, options = tmp_path / "run", {"to": "hf", "hf_config": tiny("llama").path}
    save_nemo_rl(run, "step_9", 9)
    save_nemo_rl(run, "tmp_step_11", 11)
    policy = save_nemo_rl(run, "step_10", 10)
    (policy.parent / "value").mkdir()
    for number, level in enumerate([policy, policy.parent, run]):
        result = streamconv.convert(level, out := tmp_path / f"out{number}", **options)
        assert result.iteration == step_in(out) == 10 and len(load_tokenizer(out)) == 101
    assert "step_10/value as SRC" in notes_of(result)
    assert streamconv.convert(run, tmp_path / "earlier", iteration=9, **options).iteration == step_in(
        tmp_path / "earlier"
    )


def test_nemo_rls_automodel_save_is_read_where_it_is_merged(tmp_path, out, refused):
    ranks = tmp_path / "run/step_3/policy/weights/model"
    save_hf(ranks / "consolidated", 3)
    save_file({"lm_head.weight": torch.ones(1)}, ranks / "shard-00001-model-00001-of-00001.safetensors")
    streamconv.convert(tmp_path / "run", tmp_path / "merged", to="hf")
    assert step_in(tmp_path / "merged") == 3
    shutil.rmtree(ranks / "consolidated")
    assert "one rank's part" in refused(tmp_path / "run", "--to", "hf")


def test_a_key_with_and_without_module_is_refused(tmp_path, refused):
    state = megatron_state() | {"module.embedding.word_embeddings.weight": torch.ones(128, 40)}
    source = save_dist(tmp_path / "weights", state)
    assert "no place for module.embedding" in refused(source, "--to", "hf", "--hf-config", tiny("llama").path)


@pytest.fixture
def swift(tmp_path):
    folder = save_hf(tmp_path / "checkpoint-10", 10)
    (folder / TRACKER).write_text("10")
    (folder / "args.json").write_text("{}")
    return folder


def test_an_import_of_a_step_has_its_number_and_takes_no_other(swift, tmp_path, refused):
    streamconv.convert(swift, dist := tmp_path / "dist", to="megatron-dist")
    assert (dist / TRACKER).read_text() == "10" and streamconv.verify(dist, source=swift).ok
    assert "--iteration" in refused(swift, "--to", "megatron-dist", "--iteration", "7")


def test_safetensors_beside_an_iteration_that_has_weights_are_named(swift, out, tmp_path):
    save_dist(swift / "iter_0000010", megatron_state(7))
    assert f"give {swift}/model.safetensors as SRC" in notes_of(streamconv.convert(swift, out, to="hf"))
    streamconv.convert(swift / "model.safetensors", tmp_path / "beside", to="hf")
    assert (step_in(out), step_in(tmp_path / "beside")) == (7, 10)


def test_safetensors_beside_another_trainers_tracker_are_not_taken_for_its_save(swift, refused):
    (swift / "args.json").unlink()
    assert f"give {swift}/model.safetensors as SRC" in refused(swift, "--to", "hf")


@pytest.mark.parametrize("to", ["hf", "megatron-dist"])
def test_a_folder_of_versions_is_a_source_for_every_command(to, tmp_path, out, refused):
    run, versions = tmp_path / "run", tmp_path / "versions"
    for step in 5, 10:
        save_verl(run, step)
        streamconv.convert(run, versions, to=to, keep_versions=3)
    assert streamconv.inspect(versions).iteration == 10 and streamconv.plan(versions, to="megatron")
    assert streamconv.diff(versions, run).same and not streamconv.diff(versions, run / "global_step_5").same
    assert "iter_0000010" in refused(versions, "--to", "hf", "--iteration", "7")
    streamconv.convert(versions, tmp_path / "latest", to="hf")
    streamconv.convert(versions, tmp_path / "earlier", to="hf", iteration=5)
    assert (step_in(tmp_path / "latest"), step_in(tmp_path / "earlier")) == (10, 5)
    assert streamconv.verify(tmp_path / "earlier", source=versions).ok
    shutil.copytree(versions / "iter_0000005", versions / "iter_0000005-2")
    assert "which may differ" in refused(versions, "--to", "hf", "--iteration", "5")


def test_versions_without_iterations_give_their_latest(tmp_path, out):
    for step in 1, 2:
        streamconv.convert(save_hf(tmp_path / f"source{step}", step), tmp_path / "versions", to="hf", keep_versions=2)
    assert streamconv.convert(tmp_path / "versions", out, to="hf").iteration is None and step_in(out) == 2


def test_a_real_save_with_optimizer_state_and_no_args_exports_from_verls_older_layout(tmp_path, out):
    source, saved, _ = real_run("llama", "dp_reshardable", "fp32", 1)
    actor = tmp_path / "run/global_step_2/actor"
    shutil.copytree(
        source / "iter_0000002", actor / "dist_ckpt", ignore=shutil.ignore_patterns("*.yaml", "*.pt", "tokenizer")
    )
    torch.save({}, actor / "dist_ckpt/common.pt")
    save_hf(actor / "huggingface")
    assert "optimizer state" in notes_of(streamconv.convert(actor.parent, out, to="hf"))
    assert (weights(out)["model.norm.weight"].numpy() == saved["weight.decoder.final_layernorm.weight"]).all()


def test_fsdp_dtensor_is_refused_by_its_name(tmp_path, refused):
    names = "embedding.word_embeddings.weight", "decoder.layers.0.mlp.linear_fc1.weight_w"
    state = {"model": {f"module.module.{name}": torch.ones(2, 2) for name in names}}
    for folder in "run/iter_0000010", "global_step_10/actor/model/dist_ckpt":
        dcp.save(state, checkpoint_id=tmp_path / folder, no_dist=True)
    (tmp_path / "run" / TRACKER).write_text("10")
    for level in "run", "run/iter_0000010", "global_step_10":
        assert "fsdp_dtensor" in refused(tmp_path / level, "--to", "hf")


def test_pefts_names_in_a_whole_checkpoint_are_refused_as_a_lora(tmp_path, out, refused):
    def wrap(state):
        stem = "model.layers.0.self_attn.q_proj"
        state |= {
            f"{stem}.lora_A.default.weight": torch.ones(2, 40),
            f"{stem}.lora_B.default.weight": torch.ones(48, 2),
        }
        return {"base_model.model." + name.replace("q_proj.w", "q_proj.base_layer.w"): t for name, t in state.items()}

    edit_weights(source := save_hf(tmp_path / "source", 1), wrap)
    assert all("LoRA adapter that is not merged" in refused(source, "--to", to) for to in ("hf", "megatron"))
    assert any("LoRA" in note for note in streamconv.inspect(source).notes)
    streamconv.convert(source, out, to="hf", drop="*.lora_*")
    assert step_in(out) == 1


def older_and_newer(kind, run):
    """Two saves of a run, each by a folder within it."""
    for step in 5, 10:
        if kind in ("dist_ckpt", "huggingface"):
            yield save_verl(run, step, exported=step) / kind
        elif kind == "version":
            save_verl(run, step)
            streamconv.convert(run, versions := run.with_name("versions"), to="megatron-dist", keep_versions=2)
            yield versions / f"iter_{step:07d}"
        else:
            name, number = (f"step_{step}/policy/weights", 0) if kind == "nemo-rl" else (f"checkpoint-{step}", step)
            save_dist(run / name / f"iter_{number:07d}", megatron_state(step))
            (run / name / TRACKER).write_text(str(number))
            yield run / name


@pytest.mark.parametrize("kind", ["dist_ckpt", "huggingface", "nemo-rl", "ms-swift", "version"])
def test_an_older_save_by_any_folder_is_a_backfill_and_costs_no_newer_version(kind, tmp_path, out):
    older, newer = older_and_newer(kind, tmp_path / "run")
    options = {"to": "hf", "keep_versions": 1, "hf_config": tiny("llama").path}
    streamconv.convert(newer, out, **options)
    result = streamconv.convert(older, out, **options)
    assert (result.is_backfill, result.pruned, step_in(result.output), step_in(out / "latest")) == (True, (), 5, 10)
    assert streamconv.verify(result.output, source=older).ok
