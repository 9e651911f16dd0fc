"""--pp-layout: real Megatron loads each stage, and a run that had a layout reshards with its optimizer."""

import pytest

import streamconv
from streamconv.checkpoints.megatron import pp_layout
from tests.consumers.client import ConsumerError, megatron_te_trainer, megatron_trainer
from tests.models import tiny, with_prediction_layer
from tests.runs import FORMS, SAVED_AFTER, assert_carries_on, run, with_args

TOLERANCE = 1e-3
DIST, RANKS = "megatron-dist", "megatron"


@pytest.mark.parametrize(
    ("name", "to", "text", "pp", "keys"),
    [
        ("qwen2", RANKS, "E|t*3|t|L", 2, None),
        ("qwen2", DIST, "E|t*3|t|L", 2, None),
        ("qwen2-moe", RANKS, "E(t|)*2|tt,L", 2, None),
        ("llama", RANKS, "Et|ttt|L", 3, "hybrid"),
    ],
)
def test_megatron_loads_each_stage_and_it_comes_back(name, to, text, pp, keys, out):
    model = tiny(name)
    streamconv.convert(model.path, out, to=to, pp=pp, pp_layout=text, layer_keys=keys)
    assert model.gap(megatron_te_trainer().logits(out, model.ids, pp)) < TOLERANCE
    assert streamconv.inspect(out).layout["pp_layout"] == text
    assert streamconv.diff(model.path, out).same


def test_another_layout_fails_that_check(out):
    model = tiny("llama")
    streamconv.convert(model.path, out, to=RANKS, pp_layout="Et|tttL")
    with pytest.raises(ConsumerError, match=r"lacks|no use for"):
        megatron_te_trainer().logits(out, model.ids, 2, "--pipeline-model-parallel-layout Ett|ttL")


@pytest.mark.parametrize("text", ["Ettt|t|mL", "Ettt|tm|L", "Etttt|m|L"])
def test_prediction_layers_take_the_embedding_along_and_leave_the_last_norm(text, tmp_path, out):
    source = with_prediction_layer(tmp_path / "hf")
    streamconv.convert(source, out, to=RANKS, pp_layout=text)
    held = megatron_te_trainer().loaded_tensors(out, 3)
    assert ["mtp.layers.0.eh_proj.weight" in rank for rank in held] == ["m" in stage for stage in text.split("|")]
    assert streamconv.diff(source, out).same


@pytest.mark.parametrize("form", ["dp_reshardable", "per-rank distributed", "per-rank plain"])
def test_a_run_with_a_layout_carries_on_without_it(form, out):
    source, saved, later = run("qwen2", form, "fp32", 2, pp=2, pp_layout="E|ttt|t|L")
    streamconv.convert(source, out, to=DIST, pp=1)
    assert_carries_on(saved, later, *megatron_trainer().train(out, 1, 1), tolerance=1e-5)


def test_a_run_whose_prediction_layer_is_not_with_the_loss_carries_on_with_its_layout(tmp_path, out):
    start, source = tmp_path / "start", tmp_path / "run"
    model = with_prediction_layer(tmp_path / "hf")
    streamconv.convert(model, start, to=RANKS, megatron_impl="local", pp_layout="Ettt|tm|L")
    *_, saved, later = megatron_trainer().train(start, 3, SAVED_AFTER + 1, FORMS["dp_reshardable"], source, SAVED_AFTER)
    assert streamconv.convert(source, out, to=DIST).summary.layout["pp_layout"] == "Ettt|tm|L"
    assert_carries_on(saved, later, *megatron_trainer().train(out, 3, 1), tolerance=1e-5)


@pytest.mark.parametrize("to", [RANKS, DIST])
@pytest.mark.parametrize(
    ("options", "stages", "is_kept"),
    [
        ({"tp": 2}, (2, 2), True),
        ({"pp": 4}, (4, 1), True),
        ({"pp": 1}, (1, 1), False),
        ({"vpp": 1}, (2, 1), False),
        ({"first_stage_layers": 1}, (2, 1), False),
    ],
    ids=str,
)
def test_a_reshard_keeps_the_layout_where_it_holds(to, options, stages, is_kept, out):
    streamconv.convert(tiny("llama").path, out, to=to, pp=2, pp_layout="E|ttt|t|L")
    summary = streamconv.plan(out, to=RANKS, **options)
    assert (summary.layout["pp"], summary.layout.get("vpp", 1)) == stages
    assert ("pp_layout" in summary.layout) == is_kept != any("pipeline layout" in note for note in summary.notes)


def test_a_layout_is_read_as_the_lists_that_bridge_saves(tmp_path):
    lists = [["embedding", "decoder"], ["decoder"] * 3 + ["loss"]]
    source = with_args(tmp_path / "run", "llama", {"pp_layout": "Et|tttL"}, **{pp_layout.ARG: lists})
    assert streamconv.inspect(source).layout["pp_layout"] == "Et|tttL"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("Et|ttL", "it has 3 layers (t), and the model has 4. Correct it; two stages would be 'Ett|ttL'"),
        ("Ett|ttmL", "it has 1 prediction layers"),
        ("tt|ttL", "it must have E"),
        ("|Etttt|L", "it must have E"),
        ("E(t*99999)*99999L", "more than 20,000 letters"),
        ("Et|tt|tL --pp 2", "has 3 stages, which PP and VPP must make up. Give --pp 3"),
        ("Ett|ttL --pp 1", "Give --pp 2"),
        ("Ett|ttL --first-stage-layers 2", "Leave out --first-stage-layers"),
    ],
)
def test_a_layout_that_megatron_would_reject_is_refused(options, cause, refused):
    assert cause in refused(tiny("llama").path, "--to", RANKS, "--pp-layout", *options.split())


@pytest.mark.parametrize("options", ["Ett|ttm||L --pp 2", "Ett|ttm|L --layer-keys hybrid"])
def test_prediction_layers_on_a_stage_that_cannot_have_them_are_refused(options, tmp_path, refused):
    source = with_prediction_layer(tmp_path / "hf")
    assert "Move the m" in refused(source, "--to", RANKS, "--pp-layout", *options.split())
