"""The original MEGA becomes a MegaForMaskedLM that is right after it is loaded from disk."""

import pickle
import shutil

import pytest
import torch

import streamconv
from tests.consumers.client import old_transformers
from tests.eager import same_bits
from tests.models import DATA, config_of, edit_config, weights

SAMPLE = DATA / "mega/rotary_scalenorm"
LOGITS = SAMPLE / "original_logits.safetensors"


def variant(folder, change=lambda state: state, **args):
    shutil.copytree(SAMPLE / "original", folder)
    saved = pickle.loads((folder / "model_args.pkl").read_bytes())
    vars(saved["mega_args"]).update(args)
    (folder / "model_args.pkl").write_bytes(pickle.dumps(saved))
    torch.save(change(torch.load(folder / "encoder_weights.pt")), folder / "encoder_weights.pt")
    return folder


def test_the_reloaded_model_gives_the_originals_logits(tmp_path, out):
    source = variant(tmp_path / "original", bidirectional=False)  # which the original encoder ignores
    (source / "tokenizer.json").write_text("{}")
    streamconv.convert(source, out, to="hf")
    assert old_transformers().verify(out, LOGITS) == ((), pytest.approx(0, abs=1e-5))
    assert same_bits(weights(out), weights(SAMPLE / "hf_reference")) and (out / "tokenizer.json").exists()
    ours, theirs = config_of(out), config_of(SAMPLE / "hf_reference")
    assert {k: ours[k] for k in ours.keys() & theirs.keys() if ours[k] != theirs[k]} == {
        "nffn_activation_dropout_prob": 0.1
    }


def test_a_config_that_ties_the_head_fails_that_check(tmp_path, out):
    streamconv.convert(SAMPLE / "original", tmp_path / "hf", to="hf")
    edit_config(tmp_path / "hf", tie_word_embeddings=...)
    streamconv.convert(tmp_path / "hf", out, to="hf")
    problems, gap = old_transformers().verify(out, LOGITS)
    assert gap > 1 and "differ" in problems[0]


def simple_bias(positions):
    def change(state):
        state = {name: tensor for name, tensor in state.items() if "rel_pos_bias" not in name}
        return state | {
            f"encoders.{n}.mega_layer.rel_pos_bias.rel_pos_bias": torch.ones(2 * positions - 1) for n in (0, 1)
        }

    return change


def batch_norm(state):
    norms = [name.removesuffix("scalar") for name in state if name.endswith("scalar")]
    others = {name: tensor for name, tensor in state.items() if not name.endswith("scalar")}
    return others | {norm + name: t for norm in norms for name, t in torch.nn.BatchNorm1d(16).state_dict().items()}


@pytest.mark.parametrize(
    ("args", "change", "expected"),
    [
        ({"normalize_before": False}, dict, {"normalize_before_mega": False, "normalize_before_ffn": False}),
        (
            {"encoder_ffn_embed_dim": 0},
            lambda s: {k: t for k, t in s.items() if "nffn" not in k},
            {"use_normalized_ffn": False},
        ),
        (
            {"rel_pos_bias": "simple", "encoder_chunk_size": 8},
            simple_bias(8),
            {"max_positions": 8, "use_chunking": True},
        ),
        ({"rel_pos_bias": "simple", "max_source_positions": 20}, simple_bias(20), {"max_positions": 20}),
        ({"normalization_type": "batchnorm"}, batch_norm, {"normalization_type": "batchnorm"}),
    ],
)
def test_other_settings_give_a_config_that_loads_and_runs(args, change, expected, tmp_path, out):
    streamconv.convert(variant(tmp_path / "original", change, **args), out, to="hf")
    assert expected.items() <= old_transformers().mega_config(out).items()
    assert old_transformers().verify(out, out) == ((), 0.0)


def test_half_precision_stays(tmp_path, out):
    streamconv.convert(variant(tmp_path / "original", lambda s: {k: t.half() for k, t in s.items()}), out, to="hf")
    assert weights(out)["mega.layers.0.mega_layer.qk_weight"].dtype is torch.float16


def test_rmsnorm_and_other_targets_are_refused(tmp_path, refused):
    assert "normalization_type is rmsnorm" in refused(
        variant(tmp_path / "rms", normalization_type="rmsnorm"), "--to", "hf"
    )
    assert "not for the family mega" in refused(SAMPLE / "original", "--to", "megatron")
