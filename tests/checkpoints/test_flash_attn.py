"""flash-attn's real model loads what is written, and computes what transformers computes."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

import streamconv
from streamconv.checkpoints.flash_attn import writing as writer
from tests.consumers.client import flash_attn
from tests.eager import same_bits
from tests.models import DATA, config_of, edit_weights, stored_logits, tiny, weights

SAMPLES = DATA / "opt"


@pytest.mark.parametrize(
    ("name", "tp"), [*((name, tp) for name in ("opt", "galactica", "gpt2") for tp in (1, 2, 4)), ("opt-350m", 1)]
)
def test_it_loads_strictly_and_matches_transformers(name, tp, out):
    """Galactica here has an untied head and no biases."""
    model = tiny(name)
    streamconv.convert(
        model.path, out, to="flash-attn", tp=tp, vocab_multiple=tp, max_shard_size="50kB" if tp == 1 else None
    )
    assert model.gap(flash_attn().logits(out, model.ids, tp)) < 1e-4


def test_megatrons_order_of_qkv_rows_fails_that_check(out, monkeypatch):
    monkeypatch.setattr(writer, "RULES", [replace(r, groups=8) if "Wqkv" in r.name else r for r in writer.RULES])
    streamconv.convert(tiny("opt").path, out, to="flash-attn")
    assert tiny("opt").gap(flash_attn().logits(out, tiny("opt").ids)) > 0.1


@pytest.mark.parametrize("sample", ["prenorm", "like350m"])
def test_tensors_and_config_are_those_of_flash_attns_own_converter(sample, out):
    streamconv.convert(SAMPLES / sample / "hf", out, to="flash-attn", vocab_multiple=8)
    assert same_bits(weights(out), torch.load(SAMPLES / sample / "flash/pytorch_model.bin"))
    ours, theirs = config_of(out), config_of(SAMPLES / sample / "flash")
    assert {key: ours[key] for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]} == {"embd_pdrop": 0.0}
    assert ours["pad_token_id"] == 1
    expected = stored_logits(SAMPLES / sample / "logits.safetensors", "hf_logits")
    assert expected.gap(flash_attn().logits(out, expected.ids)) < 1e-4


@pytest.mark.parametrize("tp", [2, 4])
def test_ranks_are_those_of_its_own_sharding_with_six_heads(tp, out):
    result = streamconv.convert(SAMPLES / "prenorm/hf", out, to="flash-attn", tp=tp, vocab_multiple=8)
    assert "padding tokens get the logit 0" in result.summary.notes[-1]
    for rank in range(tp):
        assert same_bits(
            load_file(out / f"rank_{rank:02d}.safetensors"), torch.load(SAMPLES / f"prenorm/flash_tp{tp}/rank{rank}.pt")
        )
    expected = stored_logits(SAMPLES / "prenorm/logits.safetensors", "hf_logits")
    assert expected.gap(flash_attn().logits(out, expected.ids, tp)) < 1e-4


def test_the_names_of_opt_175b_and_its_version_buffer(tmp_path, out):
    source = tiny("opt").copy(tmp_path / "hf", layerdrop=0.1)

    def rename(tensors):
        tensors["model.decoder.version"] = torch.tensor([3.0])
        return {
            k.removeprefix("model.").replace("decoder.final_layer_norm", "decoder.layer_norm"): t
            for k, t in tensors.items()
        }

    edit_weights(source, rename)
    summary = streamconv.convert(source, out, to="flash-attn").summary
    assert "decoder.version" in summary.dropped and "layerdrop" in summary.notes[0]
    assert tiny("opt").gap(flash_attn().logits(out, tiny("opt").ids)) < 1e-4


@pytest.mark.parametrize(
    ("name", "config", "options", "cause"),
    [
        ("opt", {"activation_function": "silu"}, (), "cannot express this model's activation_function"),
        (
            "opt",
            {"_remove_final_layer_norm": True},
            ("--drop", "*decoder.final_layer_norm*"),
            "_remove_final_layer_norm",
        ),
        ("opt", {"vocab_size": 96}, (), "embed_tokens.weight is [101, 48] where [96, 48] is expected"),
        ("opt", {}, ("--tp", 2), "Give --vocab-multiple 2"),
        ("opt-350m", {}, ("--tp", 2, "--vocab-multiple", 2), "post-norm"),
        ("llama", {}, (), "written for gpt2, opt, and not for the family llama"),
    ],
)
def test_what_would_not_load_is_refused(name, config, options, cause, tmp_path, refused):
    assert cause in refused(tiny(name).copy(tmp_path / "hf", **config), "--to", "flash-attn", *options)


def test_metas_own_fused_names_are_refused_not_guessed(tmp_path, refused):
    source = tiny("opt").copy(tmp_path / "hf")
    edit_weights(source, lambda tensors: {name.replace(".q_proj", ".qkv_proj"): t for name, t in tensors.items()})
    assert "no place for model.decoder.layers.0.self_attn.qkv_proj" in refused(source, "--to", "flash-attn")
