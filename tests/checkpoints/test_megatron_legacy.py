"""megatron-legacy is what Pai-Megatron-Patch's converter writes, without its faults."""

import shutil

import pytest
import torch

import streamconv
from tests.eager import same_bits
from tests.models import DATA, edit_weights, logits_of, tiny, weights

SAMPLE = DATA / "megatron/legacy_galactica_tp2_pp2"
RANKS = ("mp_rank_00_000", "mp_rank_01_000", "mp_rank_00_001", "mp_rank_01_001")


def load(folder, rank):
    return torch.load(folder / "release" / rank / "model_optim_rng.pt", weights_only=False)


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: tensor for name, value in tree.items() for key, tensor in flat(value, (*path, name)).items()}


@pytest.mark.parametrize("rank", RANKS)
def test_nesting_names_values_and_args_are_those_of_pais_converter(rank, out):
    streamconv.convert(SAMPLE / "hf", out, to="megatron-legacy", tp=2, pp=2, dp=1, dtype="fp16", vocab_multiple=64)
    ours, theirs = load(out, rank), load(SAMPLE / "reference_output", rank)
    theirs["model"].pop("lm_head", None)  # its model never reads this
    assert ours.keys() == theirs.keys() and ours["checkpoint_version"] == theirs["checkpoint_version"]
    assert same_bits(flat(ours["model"]), flat(theirs["model"]))
    assert type(ours["args"]) is type(theirs["args"])
    assert (vars(theirs["args"]) | {"make_vocab_size_divisible_by": 64}).items() <= vars(ours["args"]).items()
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "release"


def test_pais_output_comes_back_as_its_input(tmp_path, out):
    streamconv.convert(SAMPLE / "reference_output", out, to="hf")
    streamconv.convert(SAMPLE / "hf", tmp_path / "half", to="hf", dtype="fp16")
    assert same_bits(weights(out), weights(tmp_path / "half"))
    logits_of(out, tiny("opt").ids)


@pytest.mark.parametrize(("version", "order"), [(0, (1, 0, 2, 3)), (1.0, (0, 2, 1, 3))])
def test_older_orders_of_qkv_rows_are_read(version, order, tmp_path):
    source = shutil.copytree(SAMPLE / "reference_output", tmp_path / "old")
    for rank in RANKS:
        state = load(source, rank) | {"checkpoint_version": version}
        encoder = state["model"]["language_model"]["encoder"]
        for name in list(encoder):
            tensor = encoder.pop(name)
            if "query_key_value" in name:
                tensor = tensor.reshape(4, 3, 4, -1).permute(order).reshape(tensor.shape)
            encoder[name.replace("_layernorm", "_norm")] = tensor
        torch.save(state, source / "release" / rank / "model_optim_rng.pt")
    assert streamconv.diff(source, SAMPLE / "reference_output").same


def test_an_odd_vocabulary_is_padded_and_an_untied_head_is_kept(tmp_path, out):
    streamconv.convert(tiny("galactica").path, out, to="megatron-legacy", tp=2, dp=4)
    state = load(out, "mp_rank_00")
    assert state["model"].keys() == {"language_model"}
    head = state["model"]["language_model"]["output_layer"]["weight"]
    assert head.shape[0] == 128 and torch.equal(head[:101], weights(tiny("galactica").path)["lm_head.weight"])
    assert head.untyped_storage().nbytes() == head.nbytes
    args = state["args"]
    assert (args.padded_vocab_size, args.data_parallel_size, args.ffn_hidden_size, args.max_position_embeddings) == (
        256,
        4,
        56,
        64,
    )
    streamconv.convert(out, tmp_path / "back", to="hf")
    assert same_bits(weights(tmp_path / "back"), weights(tiny("galactica").path))


def test_a_tied_model_on_one_stage_has_no_head(out):
    streamconv.convert(tiny("opt").path, out, to="megatron-legacy")
    assert [
        path for path in flat(load(out, "mp_rank_00")["model"]) if "head" in str(path) or "output" in str(path)
    ] == []


def test_ranks_that_do_not_divide_the_heads_and_unknown_tensors_are_refused_together(tmp_path, refused):
    source = tiny("opt").copy(tmp_path / "hf")
    edit_weights(source, lambda tensors: tensors.update({"model.decoder.project_in.weight": torch.ones(2, 2)}))
    message = refused(source, "--to", "megatron-legacy", "--tp", 3)
    assert "2 problems" in message and "project_in.weight" in message and "Choose 1, 2, 4 or 8." in message
