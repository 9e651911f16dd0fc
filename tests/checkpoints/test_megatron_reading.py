"""What real Megatron saved comes back to transformers, and goes from any layout to any other."""

import argparse
import pickle
import shutil
import zipfile

import pytest
import torch
import transformers
from torch.distributed.checkpoint import FileSystemReader

import streamconv
from streamconv.containers import torch_save
from streamconv.storage import local
from tests.consumers.client import megatron_core, megatron_trainer
from tests.eager import eager, same_bits
from tests.models import (
    CONFIGS,
    DATA,
    GPT2,
    SMOLLM2,
    config_of,
    contents,
    edit_config,
    logits_of,
    real,
    stored_logits,
    tiny,
    weights,
)

SAMPLES = DATA / "megatron"
QWEN3, MIXTRAL, LLAMA = "mlm0.21.0_qwen3_tp2_pp2_vpp2", "mlm0.21.0_mixtral_pp2_ep2", "core0.16.1_llama_tp2_pp2"
FILE = "model_optim_rng.pt"


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


def megatron(name, folder, **options):
    streamconv.convert(tiny(name).path, folder, **{"to": "megatron"} | options)
    return folder


@pytest.mark.parametrize("form", ["torch", "torch_dist", "torch/iter_0000001", "torch_dist/iter_0000001"])
@pytest.mark.parametrize("sample", [QWEN3, MIXTRAL, LLAMA])
def test_what_megatron_saved_gives_its_logits_in_transformers(sample, form, out):
    streamconv.convert(SAMPLES / sample / form, out, to="hf", hf_config=SAMPLES / sample if sample == LLAMA else None)
    expected = stored_logits(SAMPLES / sample / "logits.safetensors")
    assert expected.gap(logits_of(out, expected.ids)) < 1e-4
    assert weights(out)["model.embed_tokens.weight"].shape[0] == 101


def test_run_config_alone_describes_the_model(tmp_path, out):
    source = shutil.copytree(SAMPLES / QWEN3 / "torch", tmp_path / "run")
    for path in source.rglob(FILE):
        state = torch_save.load(local.stat(str(path)))
        chunks = {key: {n: eager(t) for n, t in state[key].items() if t} for key in ("model0", "model1")}
        torch.save(chunks, path)
    streamconv.convert(source, out, to="hf")
    expected = stored_logits(SAMPLES / QWEN3 / "logits.safetensors")
    assert expected.gap(logits_of(out, expected.ids)) < 1e-4


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize(
    ("name", "layout", "world"),
    [
        ("deepseek", {"tp": 2, "pp": 2, "ep": 2}, 8),
        ("qwen2-moe", {"tp": 2, "etp": 1, "ep": 2}, 2),
        ("qwen3-moe", {"tp": 2, "etp": 1}, 2),
        ("opt", {"tp": 2, "pp": 2, "first_stage_layers": 3}, 4),
        ("gpt2", {"pp": 2}, 2),
        ("llama-biased", {"tp": 4}, 4),
        ("mistral", {}, 1),
    ],
)
def test_a_run_started_from_our_flags_saves_what_comes_back_right(name, layout, world, form, tmp_path, out):
    model, start = tiny(name), megatron(name, tmp_path / "start", megatron_impl="local", **layout)
    logits = megatron_trainer().save_random(start, tmp_path / "run", model.ids, world, f"--ckpt-format {form}")
    streamconv.convert(tmp_path / "run", out, to="hf", hf_class=model.config["architectures"][0])
    assert abs(logits_of(out, model.ids) - logits[..., :101]).max() < 1e-3


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_real_weights_come_back_bit_for_bit_through_every_layout(name, tmp_path):
    model = real(name)
    streamconv.convert(model.path, tmp_path / "a", to="megatron", tp=3, pp=2)
    streamconv.convert(tmp_path / "a", tmp_path / "b", to="megatron", tp=1, pp=3, vpp=2, megatron_impl="local")
    streamconv.convert(tmp_path / "b", tmp_path / "c", to="megatron-dist")
    streamconv.convert(tmp_path / "c", back := tmp_path / "d", to="hf")
    prefix = "transformer." * (name == GPT2)
    assert same_bits(
        weights(back), {prefix + k: t for k, t in weights(model.path).items() if not k.endswith(".attn.bias")}
    )
    ignored = {"_name_or_path": None, "dtype": None}
    assert transformers.AutoConfig.from_pretrained(back).to_dict() | ignored == model.config | ignored
    text = "Résumé 😀 of a checkpoint"
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(path) for path in (back, model.path))
    assert ours(text) == theirs(text) and ours.chat_template == theirs.chat_template
    for folder in "abcd":
        shutil.rmtree(tmp_path / folder)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "opt-350m"])
def test_args_alone_give_back_an_equivalent_model(name, tmp_path, out):
    model, source = tiny(name), megatron(name, tmp_path / "m", tp=2, pp=2)
    (source / "config.json").unlink()
    streamconv.convert(
        source,
        out,
        to="hf",
        hf_class=model.config["architectures"][0] if "n_embd" in model.config or "ffn_dim" in model.config else None,
    )
    assert config_of(out)["model_type"] == model.config["model_type"]
    assert model.gap(logits_of(out, model.ids)) < 1e-5


def test_tp8_pp4_goes_to_tp2_pp3_in_one_pass(tmp_path, out):
    model = tiny("qwen2")
    source = megatron("qwen2", tmp_path / "m", tp=8, pp=4)
    result = streamconv.convert(source, out, to="megatron", megatron_impl="local", tp=2, pp=3, first_stage_layers=2)
    assert (result.summary.source.layout["tp"], result.summary.layout["tp"]) == (8, 2)
    logits = megatron_core("0.16.1").logits(model.config, out, model.ids, tp=2, pp=3, first_stage_layers=2, rows=1024)
    assert model.gap(logits) < 1e-3


def test_a_reshard_needs_no_family_and_keeps_what_was_not_given(tmp_path, out):
    source = megatron("mixtral", tmp_path / "m", pp=2, ep=2, experts="sequential")
    (source / "config.json").unlink()
    (source / "release").rename(source / "iter_0000300")
    (source / "latest_checkpointed_iteration.txt").write_text("300\n")
    for path in source.rglob(FILE):
        edit(path, lambda state: vars(state["args"]).update(rotary_percent=0.5, lr=0.25, rank=3))
    streamconv.convert(source, out, to="megatron", tp=2)
    state = torch.load(out / "iter_0000300/mp_rank_01_001_001" / FILE, weights_only=False)
    args = state["args"]
    assert (state["iteration"], args.lr, args.tensor_model_parallel_size, hasattr(args, "rank")) == (
        300,
        0.25,
        2,
        False,
    )
    assert "decoder.layers.1.mlp.experts.local_experts.1.linear_fc1.weight" in state["model"]
    assert "decoder.layers.1.self_attention.linear_qkv.layer_norm_weight" in state["model"]
    assert "--rotary-percent 0.5\n" in (out / "megatron_flags.sh").read_text()
    with pytest.raises(streamconv.RefusedError, match=r"No Hugging Face family fits.*partial_rotary_factor 0.5"):
        streamconv.plan(source, to="hf")


def test_the_old_grouped_mlp_is_read(tmp_path, out):
    """Its forward pass views weight1 as [experts, hidden, -1] and weight2 as [experts, -1, hidden]."""
    source = megatron("mixtral", tmp_path / "m", tp=2, ep=2)

    def regroup(state):
        for layer in range(4):
            for n, shape in (1, (40, -1)), (2, (-1, 40)):
                prefix = f"decoder.layers.{layer}.mlp.experts."
                experts = [state["model"].pop(f"{prefix}linear_fc{n}.weight{expert}").T for expert in range(2)]
                state["model"][f"{prefix}weight{n}"] = torch.stack(experts).reshape(shape)

    for path in source.rglob(FILE):
        edit(path, regroup)
    assert streamconv.diff(source, tiny("mixtral").path).same


def test_rank_files_are_valid_zips_of_their_own_tensors_alone(out):
    megatron("llama", out, tp=4, pp=2, vocab_multiple=1)
    for path in out.rglob(FILE):
        assert zipfile.ZipFile(path).testzip() is None
        with torch.serialization.safe_globals([argparse.Namespace]):
            tensors = [t for t in torch.load(path, weights_only=True, mmap=True)["model"].values() if t is not None]
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in tensors)
        assert path.stat().st_size < sum(t.nbytes for t in tensors) + 600 * len(tensors) + 4000


def test_torch_dist_has_the_objects_of_both_layer_specs(out):
    megatron("qwen3-moe", out, to="megatron-dist")
    keys = FileSystemReader(out / "release").read_metadata().state_dict_metadata
    assert {
        "decoder.final_layernorm._extra_state/shard_0_1",
        "decoder.layers.self_attention.q_layernorm._extra_state/shard_3_4",
        "decoder.layers.pre_mlp_layernorm._extra_state/shard_0_4",
        "decoder.layers.mlp.experts.experts.linear_fc2._extra_state/shard_3.11_4.12",
        "decoder.layers.pre_mlp_layernorm.weight",
        "decoder.layers.mlp.linear_fc1.layer_norm_weight",
    } <= keys.keys()
    sizes = [path.stat().st_size for path in out.rglob("*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 1.3 * min(sizes)


@pytest.mark.parametrize("to", ["megatron", "megatron-dist", "megatron-legacy"])
def test_extra_tokens_get_seeded_normal_rows_in_the_embedding_and_the_head(to, tmp_path):
    for tp in 1, 2:
        streamconv.convert(
            megatron("galactica", tmp_path / f"m{tp}", to=to, tp=tp, extra_vocab=300), tmp_path / f"hf{tp}", to="hf"
        )
    assert contents(tmp_path / "hf1") == contents(tmp_path / "hf2") and config_of(tmp_path / "hf1")["vocab_size"] == 401
    names = "model.decoder.embed_tokens.weight", "lm_head.weight"
    new, old = ([weights(folder)[name] for name in names] for folder in (tmp_path / "hf1", tiny("galactica").path))
    for grown, before in zip(new, old, strict=True):
        assert torch.equal(grown[:101], before) and len(grown[101:].unique(dim=0)) == 300
        assert abs(grown[101:].std() - 0.02) < 1e-3 and abs(grown[101:].mean()) < 1e-3
    assert not torch.equal(new[0][101:], new[1][101:])


def test_a_missing_rank_file_is_named(tmp_path, refused):
    source = megatron("llama", tmp_path / "m", tp=2, pp=2)
    shutil.rmtree(source / "release/mp_rank_01_001")
    assert f"mp_rank_01_001/{FILE} is missing" in refused(source, "--to", "hf")


def test_a_rank_from_another_iteration_is_named(tmp_path, refused):
    source = megatron("llama", tmp_path / "m", tp=4)
    edit(source / "release/mp_rank_00" / FILE, lambda state: state.update(iteration=9))
    assert f"mp_rank_00/{FILE} is from iteration 9, and the others from 0" in refused(source, "--to", "hf")


@pytest.mark.parametrize(
    ("name", "layout", "rank", "tensor"),
    [
        ("llama", {"tp": 2}, "mp_rank_01", "decoder.final_layernorm.weight"),
        ("qwen2", {"pp": 2}, "mp_rank_00_001", "output_layer.weight"),
        ("mixtral", {"ep": 2}, "mp_rank_00_001", "decoder.layers.2.self_attention.linear_qkv.weight"),
    ],
)
def test_a_replica_that_differs_is_named(name, layout, rank, tensor, tmp_path, refused, out):
    source = megatron(name, tmp_path / "m", **layout)
    edit(source / "release" / rank / FILE, lambda state: state["model"][tensor].view(-1)[7].add_(1e-3))
    assert f"{rank}/{FILE}/model/{tensor} differs from" in refused(source, "--to", "hf", status=1)
    streamconv.convert(source, out, to="hf", drop=f"{rank}/*{tensor}")
    assert same_bits(weights(out), weights(tiny(name).path))


@pytest.mark.parametrize("damage", ["missing", "short"])
def test_a_missing_or_short_chunk_file_is_named(damage, tmp_path, refused):
    source = shutil.copytree(SAMPLES / MIXTRAL / "torch_dist", tmp_path / "run")
    path = source / "iter_0000001/__2_0.distcp"
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-1])
    assert "__2_0.distcp" in refused(source, "--to", "hf")


@pytest.mark.parametrize(
    ("change", "problem"), [(list.pop, "no chunk"), (lambda chunks: chunks.append(chunks[0]), "two chunks")]
)
def test_chunks_must_tile_their_tensor(change, problem, tmp_path, refused):
    source = shutil.copytree(SAMPLES / MIXTRAL / "torch_dist", tmp_path / "run")
    metadata = pickle.loads((path := source / "iter_0000001/.metadata").read_bytes())
    change(metadata.state_dict_metadata["decoder.layers.mlp.experts.experts.linear_fc2.weight"].chunks)
    path.write_bytes(pickle.dumps(metadata))
    message = refused(source, "--to", "hf")
    assert f".metadata lists {problem}" in message and "experts.linear_fc2.weight" in message


def test_descriptions_that_disagree_name_the_field(tmp_path, refused):
    source = shutil.copytree(SAMPLES / QWEN3, tmp_path / "sample")
    edit_config(source, rms_norm_eps=0.5)
    assert "norm_epsilon is 1e-06 in the args" in refused(source / "torch", "--to", "hf", "--hf-config", source)
    path = source / "torch/iter_0000001/run_config.yaml"
    path.write_text(path.read_text().replace("rotary_base: 10000", "rotary_base: 77"))
    assert "theta 77 in run_config.yaml" in refused(source / "torch", "--to", "hf")


@pytest.mark.parametrize("target", ["hf", "megatron"])
def test_a_model_that_megatron_bridge_builds_with_code_of_its_own_is_refused(target, tmp_path, refused, cli, out):
    source = shutil.copytree(SAMPLES / QWEN3 / "torch", tmp_path / "run")
    text = (path := next(source.rglob("run_config.yaml"))).read_text()
    path.write_text(text.replace("GPTModelConfig", "GemmaModelProvider2B"))
    assert "builds its model with GemmaModelProvider2B" in refused(source, "--to", target)
    path.write_text(text.replace("GPTModelConfig", "Qwen3ModelProvider4B"))
    assert cli("convert", source, out, "--to", target).status == 0


def test_too_few_args_or_an_ambiguous_family_ask_for_a_config(tmp_path, refused):
    assert "lack ffn_hidden_size" in refused(SAMPLES / LLAMA / "torch", "--to", "hf")
    (megatron("gpt2", tmp_path / "m") / "config.json").unlink()
    assert "model_type, and gpt2 and opt fit" in refused(tmp_path / "m", "--to", "hf")


@pytest.mark.parametrize(
    ("name", "config", "field"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
            "rope setting (dynamic",
        ),
        (
            "llama3",
            {"rope_parameters": CONFIGS["llama3"][1]["rope_scaling"] | {"high_freq_factor": 8.0}},
            "high_freq_factor 8.0",
        ),
        ("opt-350m", {}, "do_layer_norm_before"),
        ("deepseek", {"num_experts_per_tok": 6}, "experts that score each of the n_group groups"),
    ],
)
def test_what_megatron_cannot_express_is_refused_by_name(name, config, field, tmp_path, refused):
    message = refused(tiny(name).copy(tmp_path / "hf", **config), "--to", "megatron")
    assert "Megatron cannot express" in message and field in message
