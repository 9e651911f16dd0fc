"""Reward models and critics, in real Megatron with the output layer replaced as their trainers replace it."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import streamconv
from streamconv.blocks.score import Score
from streamconv.families import FAMILIES
from streamconv.model.rules import ROWS, Rule
from tests.consumers.client import ConsumerError, consumer, megatron_trainer
from tests.models import build, config_of, edit_config, edit_weights, label, tiny, weights, world
from tests.runs import FORMS, SAVED_AFTER, assert_carries_on, with_args
from tests.sources import notes_of

IDS = np.random.RandomState(0).randint(3, 101, size=(2, 16))
AUTO = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}
NAMES = ("llama", "mistral", "mixtral", "qwen2", "qwen2-moe", "qwen3", "qwen3-moe", "deepseek", "gpt2")


def scoring_trainer():
    return consumer("megatron_cpu.scoring", "megatron-0.21.0")


def classifier(folder, name, scored, labels=1, **changes):
    config = build(name, num_labels=labels, pad_token_id=0, **changes).config
    model, generator = AUTO[scored].from_config(config), torch.Generator().manual_seed(1)
    for key, tensor in model.state_dict().items():
        tensor.normal_(1.0 if tensor.ndim == 1 and key.endswith("weight") else 0.0, 0.2, generator=generator)
    model.save_pretrained(folder)
    return folder


def gap(folder, scored, scores):
    """How far Megatron's scores for each token are from what transformers computes, with no key missing or unused."""
    model, loading = AUTO[scored].from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(loading.values()) and config_of(folder)["architectures"] == [type(model).__name__]
    with torch.no_grad():
        expected = np.concatenate([model.eval()(torch.from_numpy(ids[None])).logits.numpy() for ids in IDS])
    found = scores[:, -1] if scored == "sequence" else scores
    assert found.shape == expected.shape
    return np.abs(found - expected).max()


def assert_same_weights(a, b):
    ours, theirs = weights(a), weights(b)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    ("name", "scored", "labels", "to", "layout"),
    [
        ("qwen2", "sequence", 1, "megatron", {"tp": 2, "pp": 2}),  # its config ties the embedding
        ("llama3", "token", 3, "megatron-dist", {"tp": 2, "pp": 2}),
        ("qwen3-moe", "sequence", 2, "megatron-dist", {"ep": 2}),
        ("gpt2", "token", 2, "megatron", {"tp": 2}),
    ],
    ids=label,
)
def test_megatron_gives_the_scores_of_transformers(name, scored, labels, to, layout, tmp_path, out):
    source = classifier(tmp_path / "source", name, scored, labels)
    streamconv.convert(source, out, to=to, megatron_impl="local", **layout)
    for scores in scoring_trainer().logits(out, IDS, world(layout)):
        assert gap(source, scored, scores) < 1e-3


def test_scores_that_are_split_like_a_head_fail_that_check(tmp_path, out, monkeypatch):
    monkeypatch.setattr(Score, "megatron", lambda *_: [Rule("output_layer", ("score",), split=ROWS)])
    streamconv.convert(
        classifier(tmp_path / "source", "llama", "token", 2), out, to="megatron", tp=2, megatron_impl="local"
    )
    with pytest.raises(ConsumerError, match=r"size mismatch for output_layer"):
        scoring_trainer().logits(out, IDS, 2)


def test_labels_in_another_order_fail_that_check(tmp_path, out):
    source = classifier(tmp_path / "source", "llama", "sequence", 2)
    twin = shutil.copytree(source, tmp_path / "twin")
    edit_weights(twin, lambda tensors: tensors | {"score.weight": tensors["score.weight"].flip(0)})
    streamconv.convert(twin, out, to="megatron-dist", megatron_impl="local")
    assert gap(source, "sequence", *scoring_trainer().logits(out, IDS, 1)) > 0.1


def test_megatrons_own_script_rejects_the_flags(tmp_path, out):
    source = classifier(tmp_path / "source", "qwen2", "sequence")
    assert "no logits" in notes_of(streamconv.convert(source, out, to="megatron-dist", megatron_impl="local"))
    with pytest.raises(ConsumerError, match="unrecognized arguments: --task-type seq_cls --num-labels 1"):
        megatron_trainer().logits(out, IDS, 1)


@pytest.mark.parametrize(
    ("name", "scored"), [*((name, scored) for name in NAMES for scored in AUTO), ("opt", "sequence")]
)
@pytest.mark.slow
def test_each_class_comes_back_from_a_reshard_with_or_without_its_config(name, scored, tmp_path):
    source = classifier(tmp_path / "source", name, scored, 3)
    streamconv.convert(source, tmp_path / "ranks", to="megatron", tp=2, pp=2)
    streamconv.convert(tmp_path / "ranks", dist := tmp_path / "dist", to="megatron-dist", pp=1)
    streamconv.convert(dist, tmp_path / "back", to="hf")
    assert config_of(tmp_path / "back") == config_of(source)
    (dist / "config.json").unlink()
    streamconv.convert(dist, tmp_path / "bare", to="hf", hf_class=config_of(source)["architectures"][0])
    model, loading = AUTO[scored].from_pretrained(tmp_path / "bare", output_loading_info=True)
    assert not any(loading.values()) and model.config.num_labels == 3
    if name != "opt":  # Megatron has no place for its first two positions
        assert streamconv.diff(source, tmp_path / "ranks").same
        assert_same_weights(source, tmp_path / "back")
        assert_same_weights(source, tmp_path / "bare")


def test_transformers_has_each_class_that_a_family_names():
    assert all(hasattr(transformers, name) for f in FAMILIES.values() for name in f.classifier_classes.values())


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_a_critic_that_megatron_saved_exports_as_a_classifier_though_nothing_says_so(form, tmp_path, out, refused):
    base, run = tiny("llama3").path, tmp_path / "run"  # its config ties the head
    streamconv.convert(base, start := tmp_path / "start", to="megatron", megatron_impl="local", tp=2, pp=2)
    flags = f"--as-critic --untie-embeddings-and-output-weights --ckpt-format {form}"
    scores = scoring_trainer().save_random(start, run, IDS, 4, flags)
    for folder, options in (tmp_path / "bare", {}), (tmp_path / "described", {"hf_config": base}):
        assert "a critic or a reward model" in notes_of(streamconv.convert(run, folder, to="hf", **options))
        assert gap(folder, "token", scores) < 1e-3
    assert "Choose LlamaForTokenClassification" in refused(run, "--to", "hf", "--hf-class", "LlamaForCausalLM")
    assert "output_layer" in refused(
        run, "--to", "hf", "--set", 'architectures=["LlamaForCausalLM"]', "--hf-class", "LlamaForCausalLM"
    )
    assert "bias" in refused(run, "--to", "hf", "--hf-class", "LlamaForSequenceClassification")


@pytest.mark.parametrize("form", ["per-rank distributed", "dp_reshardable"])
def test_a_reward_model_trains_on_at_another_layout(form, tmp_path, out):
    source, run = classifier(tmp_path / "source", "qwen2", "token", 3), tmp_path / "run"
    streamconv.convert(source, tmp_path / "start", to="megatron", megatron_impl="local", pp=2)
    *_, saved, later = scoring_trainer().train(tmp_path / "start", 2, SAVED_AFTER + 1, FORMS[form], run, SAVED_AFTER)
    assert saved["exp_avg.output_layer.weight"].shape == (3, 40) and saved["exp_avg.output_layer.bias"].all()
    streamconv.convert(run, out, to="megatron-dist", tp=2, pp=1)
    assert_carries_on(saved, later, *scoring_trainer().train(out, 2, 1), tolerance=1e-3)


@pytest.fixture
def swift_run(tmp_path):
    """A reward model with ms-swift's args, which tie the embedding as its base model does, and with no config."""
    source, run = classifier(tmp_path / "source", "qwen2", "sequence", 2), tmp_path / "run"
    streamconv.convert(source, run, to="megatron")
    (run / "config.json").unlink()
    state = torch.load(path := run / "release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    assert (state["args"].task_type, state["args"].num_labels) == ("seq_cls", 2)
    vars(state["args"]).update(untie_embeddings_and_output_weights=False, problem_type="regression", train_type="full")
    torch.save(state, path)
    return source, run


def test_the_config_of_the_base_model_becomes_the_classifiers(swift_run, out):
    source, run = swift_run
    assert "Qwen2ForSequenceClassification" in notes_of(
        streamconv.convert(run, out, to="hf", hf_config=tiny("qwen2").path)
    )
    assert type(AUTO["sequence"].from_pretrained(out)).__name__ == config_of(out)["architectures"][0]
    assert_same_weights(source, out)


def test_scores_without_a_bias_can_be_those_of_each_token(swift_run, out):
    source, run = swift_run
    streamconv.convert(run, out, to="hf", hf_config=source, hf_class="Qwen2ForTokenClassification")
    model, loading = AUTO["token"].from_pretrained(out, output_loading_info=True)
    assert not any(loading.values()) and model.score.bias is None


@pytest.mark.parametrize(("scored", "labels", "named"), [("sequence", 3, "num_labels is 2"), ("token", 2, "task_type")])
def test_the_config_of_another_classifier_is_refused(scored, labels, named, swift_run, tmp_path, refused):
    other = classifier(tmp_path / "other", "qwen2", scored, labels)
    assert named in refused(swift_run[1], "--to", "hf", "--hf-config", other)


def test_a_language_model_is_no_classifier(tmp_path, refused):
    run = with_args(tmp_path / "run", "llama")
    other = classifier(tmp_path / "other", "llama", "sequence")
    assert "Are they of one model?" in refused(run, "--to", "hf", "--hf-config", other)
    assert "Choose LlamaForCausalLM" in refused(run, "--to", "hf", "--hf-class", "LlamaForSequenceClassification")


def test_new_tokens_get_no_scores(tmp_path, out):
    source = classifier(tmp_path / "source", "llama", "sequence", 3)
    streamconv.convert(source, tmp_path / "wider", to="megatron", extra_vocab=2)
    streamconv.convert(tmp_path / "wider", out, to="hf")
    assert len(weights(out)["model.embed_tokens.weight"]) == 103
    assert torch.equal(weights(out)["score.weight"], weights(source)["score.weight"])


@pytest.mark.parametrize(("name", "to"), [("gpt2", "megatron-legacy"), ("gpt2", "flash-attn"), ("mpt", "cerebras-2.2")])
def test_formats_without_scores_refuse_them(name, to, tmp_path, refused):
    message = refused(classifier(tmp_path / "source", name, "sequence"), "--to", to)
    assert "--to hf keeps it" in message or "Choose megatron" in message


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_a_value_head_under_the_name_of_a_language_models_is_renamed(name, tmp_path, out):
    source = tiny(name).copy(tmp_path / "source")
    edit_weights(source, lambda tensors: tensors | {"lm_head.weight": torch.full((1, 40), 0.5)})
    assert "a critic" in notes_of(streamconv.convert(source, out, to="hf"))
    model, loading = AUTO["token"].from_pretrained(out, output_loading_info=True)
    assert not any(loading.values()) and model.score.weight.eq(0.5).all()
    assert config_of(out)["architectures"] == ["LlamaForTokenClassification"]


def test_labels_that_disagree_in_a_config_are_refused(tmp_path, refused):
    edit_config(source := classifier(tmp_path / "source", "llama", "sequence", 3), num_labels=2)
    assert "id2label has 3 labels" in refused(source, "--to", "megatron")


def critic(folder, name="llama", **more):
    """A language model's config and names, with a head of one row."""
    source = tiny(name).copy(folder)
    head = {"lm_head.weight": torch.linspace(-1, 1, transformers.AutoConfig.from_pretrained(source).hidden_size)[None]}
    edit_weights(source, lambda tensors: tensors | head | {f"lm_head.{key}": value for key, value in more.items()})
    return source


@pytest.mark.parametrize("options", [{}, {"hf_class": "LlamaForSequenceClassification"}])
@pytest.mark.parametrize("shard_size", [None, "20KB"])
def test_config_only_describes_a_critic_as_the_whole_conversion_does(options, shard_size, tmp_path, out):
    source = critic(tmp_path / "source")
    if shard_size:
        edit_config(source, model_type="ours")
        streamconv.convert(source, source := tmp_path / "shards", to="hf", max_shard_size=shard_size)
        edit_config(source, model_type="llama")
    streamconv.convert(source, tmp_path / "whole", to="hf", **options)
    streamconv.convert(source, out, to="hf", config_only=True, **options)
    assert (
        config_of(out) == config_of(tmp_path / "whole") and transformers.AutoConfig.from_pretrained(out).num_labels == 1
    )


def test_config_only_needs_no_readable_weights(tmp_path):
    (path := critic(tmp_path / "source") / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    streamconv.convert(path.parent, tmp_path / "pointer", to="hf", config_only=True)
    path.unlink()
    streamconv.convert(path.parent, tmp_path / "none", to="hf", config_only=True)
    assert config_of(tmp_path / "pointer") == config_of(tmp_path / "none") == config_of(path.parent)


@pytest.mark.parametrize("name", ["llama", "llama3", "gpt2"])
def test_hf_class_makes_a_value_head_score_the_whole_text(name, tmp_path, out):
    source = critic(tmp_path / "source", name)
    hf_class = FAMILIES[config_of(source)["model_type"]].classifier_classes["sequence"]
    streamconv.convert(source, out, to="hf", hf_class=hf_class)
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(tiny(name).path)(torch.from_numpy(IDS)).last_hidden_state
    assert gap(out, "sequence", (hidden @ weights(source)["lm_head.weight"].T).numpy()) < 1e-4


def test_hf_class_turns_one_classifier_in_safetensors_into_the_other(tmp_path, out):
    source = classifier(tmp_path / "source", "llama", "sequence", 3)
    streamconv.convert(source, tokens := tmp_path / "tokens", to="hf", hf_class="LlamaForTokenClassification")
    with torch.no_grad():
        scores = AUTO["token"].from_pretrained(tokens)(torch.from_numpy(IDS)).logits.numpy()
    streamconv.convert(tokens, out, to="hf", hf_class="LlamaForSequenceClassification")
    assert gap(tokens, "token", scores) < 1e-4 and gap(out, "sequence", scores) < 1e-4
    assert config_of(out)["id2label"] == config_of(source)["id2label"]


def test_a_class_that_does_not_fit_a_value_head_is_refused(tmp_path, out, refused):
    source, sequence = critic(tmp_path / "source", bias=torch.ones(1)), "LlamaForSequenceClassification"
    assert "Choose LlamaFor" in refused(source, "--to", "hf", "--hf-class", "LlamaForCausalLM")
    assert "Choose LlamaFor" in refused(source, "--to", "hf", "--hf-class", "Qwen2ForTokenClassification")
    assert "--drop lm_head.bias" in refused(source, "--to", "hf", "--hf-class", sequence)
    assert "Leave it out" in refused(tiny("llama").path, "--to", "hf", "--hf-class", sequence)
    streamconv.convert(source, out, to="hf", hf_class=sequence, drop="lm_head.bias")
    assert not any(AUTO["sequence"].from_pretrained(out, output_loading_info=True)[1].values())


def named(folder, *labels):
    ids = {label: n for n, label in enumerate(labels)}
    edit_config(folder, id2label={str(n): label for label, n in ids.items()}, label2id=ids)
    return folder


def labels_of(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    assert config.label2id == {label: n for n, label in config.id2label.items()}
    return list(config.id2label.values())


@pytest.mark.parametrize("form", ["hf", "megatron"])
def test_a_classifier_keeps_its_labels_under_the_config_of_its_base_model(form, tmp_path, out):
    source = named(classifier(tmp_path / "source", "qwen2", "sequence", 2), "bad", "good")
    edit_config(source, problem_type="multi_label_classification")
    streamconv.convert(source, run := tmp_path / "run", to=form)
    streamconv.convert(run, out, to="hf", hf_config=tiny("qwen2").path)
    assert labels_of(out) == ["bad", "good"] and config_of(out)["problem_type"] == "multi_label_classification"
    assert config_of(out)["architectures"] == ["Qwen2ForSequenceClassification"]
    assert_same_weights(source, out)
    other = named(shutil.copytree(source, tmp_path / "other"), "no", "yes")
    streamconv.convert(run, tmp_path / "renamed", to="hf", hf_config=other)
    assert labels_of(tmp_path / "renamed") == ["no", "yes"]


def test_the_labels_of_hf_config_stay_where_it_becomes_a_classifiers(swift_run, tmp_path, out):
    streamconv.convert(swift_run[1], out, to="hf", hf_config=named(tiny("qwen2").copy(tmp_path / "c"), "bad", "good"))
    assert labels_of(out) == ["bad", "good"]
    config = named(tiny("llama").copy(tmp_path / "one"), "reward")
    streamconv.convert(critic(tmp_path / "critic"), tmp_path / "value", to="hf", hf_config=config)
    assert labels_of(tmp_path / "value") == ["reward"]


@pytest.mark.parametrize("mode", [[], ["--config-only"]])
@pytest.mark.parametrize("is_value_head", [False, True])
def test_a_given_number_of_labels_must_be_that_of_the_safetensors(is_value_head, mode, tmp_path, out, refused, cli):
    source = critic(tmp_path / "source") if is_value_head else classifier(tmp_path / "source", "llama", "sequence")
    other = named(classifier(tmp_path / "other", "llama", "sequence", 2), "bad", "good")
    assert "and 3 in --set" in refused(source, "--to", "hf", *mode, "--set", "num_labels=3")
    message = refused(source, "--to", "hf", *mode, "--hf-config", other)
    way_on = message.partition("If so, give ")[2].strip(".\n").split()
    assert cli("convert", source, out, "--to", "hf", *mode, "--hf-config", other, *way_on).status == 0
    assert len(labels_of(out)) == 1


@pytest.mark.parametrize("is_value_head", [False, True])
def test_a_given_config_must_fit_the_safetensors_of_a_classifier(is_value_head, tmp_path, refused):
    source = critic(tmp_path / "source") if is_value_head else classifier(tmp_path / "source", "llama", "sequence")
    assert "Shapes disagree" in refused(source, "--to", "hf", "--set", "intermediate_size=8")
    assert "q_norm" in refused(source, "--to", "hf", "--hf-config", tiny("qwen3").path)
