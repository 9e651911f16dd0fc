"""No row that a tokenizer can produce is trimmed, a tokenizer travels whole, and the configs have its ids."""

import base64
import io
import json
import re
import shutil

import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import streamconv
from streamconv.storage import File
from tests.consumers.client import megatron_trainer
from tests.models import config_of, contents, edit_config, logits_of, tiny
from tests.sources import chat, edit_json, load_tokenizer, notes_of, rows_of, save_run, save_tokenizer

FROM_FILES = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "org/model"}
OWN = "iter_0000010/tokenizer"
NO_WEIGHTS = shutil.ignore_patterns("*.safetensors")
NEW = ["<tool>", "<think>", "<end>"]


@pytest.fixture
def base(tmp_path):
    return save_tokenizer(tiny("llama").copy(tmp_path / "base"), template="base", bos_token="w1", eos_token="w2")


def embedding(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight


def assert_has_rows(out, run, count):
    assert config_of(out)["vocab_size"] == count and torch.equal(embedding(out), rows_of(run)[:count])


def advised(message, flag):
    return re.findall(rf"{flag} ([^\s,]+?)\.?(?:[\s,]|$)", message)


@pytest.mark.parametrize("args", [{}, FROM_FILES, FROM_FILES | {"vocab_size": 32}, FROM_FILES | {"vocab_size": 32000}])
@pytest.mark.parametrize("where", [OWN, "iter_0000010", "."])
def test_tokens_that_a_run_added_keep_their_rows_and_beat_the_base_tokenizer(args, where, base, tmp_path, out):
    save_tokenizer((run := save_run(tmp_path / "run", **args)) / where, added=NEW, template="tuned")
    result = streamconv.convert(run, out, to="hf", hf_config=base)
    assert_has_rows(out, run, 104)
    assert load_tokenizer(out)("w7 <end>").input_ids == [7, 103] and chat(out) == "tuned"
    assert "vocab_size becomes 104" in notes_of(result) and "the source's own" in notes_of(result)


def older_files(folder, **files):
    for name, content in {"vocab.json": {f"w{n}": n for n in range(101)}, **files}.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("#version: 0.2\n")


GPT2 = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "w0", "bos_token": "w1", "eos_token": "w2"}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": GPT2, "added_tokens.json": {"<a>": 101, "<b>": 102}},
        {"tokenizer_config.json": GPT2 | {"added_tokens_decoder": {"101": {"content": "<a>"}}}},
        {"tokenizer_config.json": GPT2 | {"pad_token": "<pad>", "additional_special_tokens": ["<a>", "w9"]}},
        {"tokenizer_config.json": GPT2, "special_tokens_map.json": {"pad_token": {"content": "<pad>"}}},
    ],
)
def test_tokens_are_counted_as_transformers_counts_them(files, tmp_path, out):
    older_files(run := save_run(tmp_path / "run"), **files)
    streamconv.convert(run, out, to="hf")
    assert len(load_tokenizer(out)) > 101
    assert_has_rows(out, run, len(load_tokenizer(out)))


def test_a_unigram_tokenizer_is_counted(tmp_path, out):
    model = tokenizers.Tokenizer(tokenizers.models.Unigram([(f"w{n}", -1.0) for n in range(107)], 0))
    transformers.PreTrainedTokenizerFast(tokenizer_object=model).save_pretrained(run := save_run(tmp_path / "run"))
    streamconv.convert(run, out, to="hf")
    assert_has_rows(out, run, 107)


def test_a_sentencepiece_model_gives_its_size_and_its_end_token(tmp_path, out):
    run = save_run(tmp_path / "run", tokenizer_type="Llama2Tokenizer", tokenizer_model="/data/t.model", vocab_size=32)
    text = [f"word{n} {n * n} token{n % 17}" for n in range(400)]
    options = {"vocab_size": 110, "model_type": "bpe", "eos_id": 5, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=(data := io.BytesIO()), **options
    )
    (run / "tokenizer.model").write_bytes(data.getvalue())
    streamconv.convert(run, out, to="hf")
    assert_has_rows(out, run, 110)
    assert (config_of(out)["bos_token_id"], config_of(out)["eos_token_id"]) == (1, 5)


def tiktoken(folder):
    lines = [b"%b %d\n" % (base64.b64encode(bytes([n])), n) for n in range(90)]
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines))


@pytest.mark.parametrize(
    ("args", "prepare", "why"),
    [
        ({}, tiktoken, "cannot be counted"),
        ({}, lambda run: (run / "tokenizer.json").write_text("version https://git-lfs"), "cannot be counted"),
        (FROM_FILES, lambda run: None, "may be a dummy"),
        ({"tokenizer_type": "SentencePieceTokenizer"}, lambda run: None, "adds tokens of its own"),
    ],
)
def test_every_row_is_kept_where_the_tokens_cannot_be_counted(args, prepare, why, tmp_path, out):
    prepare(run := save_run(tmp_path / "run", **args))
    assert why in notes_of(streamconv.convert(run, out, to="hf"))
    assert_has_rows(out, run, 128)
    streamconv.convert(run, tmp_path / "set", to="hf", set={"vocab_size": 110})
    assert_has_rows(tmp_path / "set", run, 110)


def test_a_config_vouches_for_the_tokenizer_that_it_came_with(tmp_path, out):
    tiktoken(source := tiny("llama").copy(tmp_path / "hf"))
    streamconv.convert(source, tmp_path / "m", to="megatron")
    streamconv.convert(tmp_path / "m", out, to="hf")
    assert streamconv.diff(source, out).same


@pytest.mark.parametrize(
    ("args", "count"),
    [
        ({"extra_vocab_size": 9, "vocab_size": None}, 110),
        (FROM_FILES | {"special_tokens": ["<a>", "w3"]}, 102),
        ({"tokenizer_type": "NullTokenizer"}, 102),
        ({"tokenizer_type": "NullTokenizer", "should_pad_vocab": True}, 101),
        ({"tokenizer_type": "NullTokenizer", "null_tokenizer_pad_id": -1}, 101),
        ({"tokenizer_type": "NullTokenizer", "null_tokenizer_pad_id": -1, "null_tokenizer_eod_id": 120}, 121),
    ],
)
def test_tokens_that_only_the_args_show_keep_their_rows(args, count, base, tmp_path, out):
    streamconv.convert(run := save_run(tmp_path / "run", **args), out, to="hf", hf_config=base)
    assert_has_rows(out, run, count)


def test_the_end_token_of_an_older_null_tokenizer_is_counted_once_through_reshards(tmp_path, out):
    run = save_run(tmp_path / "run", tokenizer_type="NullTokenizer")
    streamconv.convert(run, tmp_path / "a", to="megatron", tp=2)
    streamconv.convert(tmp_path / "a", tmp_path / "b", to="megatron", tp=1, megatron_impl="local")
    streamconv.convert(tmp_path / "b", out, to="hf")
    assert_has_rows(out, run, 102)
    flags = (tmp_path / "b/megatron_flags.sh").read_text()
    assert "--vocab-size 102\n" in flags and "--null-tokenizer-eod-id 101 " in flags
    ids = tiny("llama").ids.copy()
    ids[0, 0] = 101
    assert abs(megatron_trainer().logits(tmp_path / "b", ids, 1)[0][..., :102] - logits_of(out, ids)).max() < 1e-3


def test_an_end_token_that_the_data_never_had_can_be_cut(base, tmp_path, out, refused):
    run = save_run(tmp_path / "run", tokenizer_type="NullTokenizer")
    assert "--ignore-setting tokenizer_type" in refused(run, "--to", "hf", "--set", "vocab_size=101")
    streamconv.convert(run, out, to="hf", hf_config=base, ignore_setting="tokenizer_type")
    assert_has_rows(out, run, 101)


@pytest.mark.parametrize(
    ("args", "in_config", "options", "count"),
    [
        ({}, 512, (), 101),
        ({}, 96, (), 101),
        ({"vocab_size": 500}, 101, (), 128),
        ({"vocab_size": None, "make_vocab_size_divisible_by": 8}, 101, (), 128),
        ({}, 101, ("--set", "vocab_size=64"), 101),
        ({}, 101, ("--set", "vocab_size=129"), 101),
    ],
)
def test_each_refusal_names_the_size_that_goes_on(args, in_config, options, count, tmp_path, out, refused):
    run, config = save_run(tmp_path / "run", **args), tiny("llama").copy(tmp_path / "c", vocab_size=in_config)
    setting = advised(refused(run, "--to", "hf", "--hf-config", config, *options), "--set")[-1]
    streamconv.convert(run, out, to="hf", hf_config=config, set=setting)
    assert_has_rows(out, run, count)


def test_set_does_not_cut_the_tokens_of_a_tokenizer(tmp_path, refused):
    save_tokenizer((run := save_run(tmp_path / "run")) / OWN, added=NEW)
    assert "Give --set vocab_size=104" in refused(run, "--to", "hf", "--set", "vocab_size=101")


def test_extra_rows_go_after_the_tokens_that_a_run_added(tmp_path, out):
    save_tokenizer((run := save_run(tmp_path / "run")) / OWN, added=NEW)
    streamconv.convert(run, tmp_path / "m", to="megatron", extra_vocab=2)
    streamconv.convert(tmp_path / "m", out, to="hf")
    assert len(embedding(out)) == 106 and torch.equal(embedding(out)[:104], rows_of(run)[:104])


def test_a_job_that_trims_nothing_does_not_read_the_vocabulary(base, tmp_path, monkeypatch):
    save_tokenizer((run := save_run(tmp_path / "run")) / OWN, added=NEW)
    opened, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, *span: opened.append(file.name) or read(file, *span))
    for source, to in (base, "hf"), (base, "megatron"), (run, "megatron-dist"):
        streamconv.plan(source, to=to)
    assert opened and "tokenizer.json" not in opened


def test_the_given_tokenizer_replaces_every_file_of_the_old_one(base, tmp_path, out):
    (base / "additional_chat_templates").mkdir()
    for name in "additional_chat_templates/tool.jinja", "added_tokens.json", "tokenization_old.py":
        (base / name).write_text("{}")
    edit_json(base / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_old.Old", None]})
    given = save_tokenizer(tmp_path / "given", template="given", in_config=True, eos_token="w2")
    result = streamconv.convert(base, out, to="hf", tokenizer=given)
    assert chat(out) == "given" and "that of --tokenizer" in notes_of(result)
    assert contents(out).keys() == {*contents(given), "config.json", "generation_config.json", "model.safetensors"}
    assert {"chat_template.jinja", "additional_chat_templates/"} <= result.summary.left_files.keys()
    assert streamconv.verify(out, source=base).ok
    edit_json(given / "tokenizer_config.json", chat_template="newer")
    assert streamconv.convert(base, out, to="hf", tokenizer=given, overwrite=True).status == "converted"


def test_an_old_template_does_not_beat_the_one_of_hf_config_in_silence(base, tmp_path, refused):
    given = save_tokenizer(tiny("llama").copy(tmp_path / "given"), template="given", in_config=True)
    folders = advised(refused(base, "--to", "hf", "--hf-config", given), "--tokenizer")
    for folder, template in zip(folders, ["base", "given"], strict=True):
        streamconv.convert(base, tmp_path / f"with-{template}", to="hf", hf_config=given, tokenizer=folder)
        assert chat(tmp_path / f"with-{template}") == template


def test_a_template_alone_is_no_tokenizer(base, tmp_path, out, refused):
    (config := tiny("llama").copy(tmp_path / "c") / "chat_template.jinja").write_text("given")
    assert "save a whole tokenizer with it" in refused(base, "--to", "hf", "--hf-config", config.parent)
    assert "has no vocabulary" in refused(base, "--to", "hf", "--tokenizer", config.parent)
    assert "Give its folder" in refused(base, "--to", "hf", "--tokenizer", base / "tokenizer.json")
    assert "would mix chat_template.jinja" in refused(config.parent, "--to", "hf", "--hf-config", base, "--copy", "c*")
    result = streamconv.convert(config.parent, out, to="hf", hf_config=base)
    assert chat(out) == "base" and "chat_template.jinja" in result.summary.left_files


@pytest.mark.parametrize("own", [lambda base: (base / "tokenizer.json").read_text(), lambda base: '[{"rank": 0}]'])
def test_a_bare_vocabulary_gives_way_to_the_whole_tokenizer(own, base, tmp_path, out):
    (folder := (run := save_run(tmp_path / "run", tokenizer_type="TikTokenizer")) / OWN).mkdir()
    (folder / "tokenizer.json").write_text(own(base))
    streamconv.convert(run, out, to="hf", hf_config=base)
    assert chat(out) == "base" and len(embedding(out)) == 101


def test_a_given_tokenizer_needs_a_row_for_each_token(base, tmp_path, out, refused):
    given = save_tokenizer(tmp_path / "given", added=NEW)
    for to in "hf", "megatron":
        assert "--extra-vocab 3 " in refused(base, "--to", to, "--tokenizer", given)
    edit_config(other := shutil.copytree(base, tmp_path / "other"), model_type="unheard_of")
    assert "has 104 tokens" in refused(other, "--to", "hf", "--tokenizer", given)
    streamconv.convert(base, tmp_path / "m", to="megatron", tokenizer=given, extra_vocab=3)
    streamconv.convert(tmp_path / "m", out, to="hf")
    assert len(embedding(out)) == len(load_tokenizer(out)) == 104


def test_a_given_tokenizer_shows_which_rows_of_a_run_are_tokens(tmp_path, out):
    run, given = save_run(tmp_path / "run", **FROM_FILES), save_tokenizer(tmp_path / "given", added=NEW)
    assert "untrained, unless" in notes_of(streamconv.convert(run, out, to="hf", tokenizer=given))
    assert_has_rows(out, run, 104)


def generated(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=False)[0, 2:].tolist()


@pytest.mark.parametrize("described_by", ["args", "--set", "a config without ids", "the base model"])
def test_generate_stops_at_the_end_token_of_the_tokenizer(described_by, base, tmp_path, out):
    first, *rest = generated(base)
    assert rest
    save_tokenizer((run := save_run(tmp_path / "run")) / OWN, bos_token="w50", eos_token=f"w{first}", pad_token="w60")
    if described_by == "a config without ids":
        edit_config(base, bos_token_id=..., eos_token_id=...)
        (base / "generation_config.json").unlink()
    options = {"args": {}, "--set": {"set": {"max_position_embeddings": 128}}}.get(described_by, {"hf_config": base})
    streamconv.convert(run, out, to="hf", **options)
    assert generated(out) == [first] and (config_of(out)["bos_token_id"], config_of(out)["eos_token_id"]) == (50, first)


def test_an_end_token_of_the_config_stays_only_if_it_is_special_in_the_new_tokenizer(base, tmp_path, out):
    edit_json(base / "generation_config.json", eos_token_id=[2, 3])
    edit_config(base, pad_token_id=0)
    given = save_tokenizer(tmp_path / "given", eos_token="w9", pad_token="w2")
    notes = notes_of(streamconv.convert(base, out, to="hf", tokenizer=given))
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [9, 2]
    assert "eos_token_id=[9, 2]" in notes and "--set pad_token_id=2" in notes and config_of(out)["pad_token_id"] == 0


def test_an_export_with_no_end_token_says_how_to_give_one(tmp_path, out):
    save_tokenizer((run := save_run(tmp_path / "run")) / OWN)
    assert "--set eos_token_id=N" in "".join(streamconv.plan(run, to="hf").notes)
    streamconv.convert(run, out, to="hf", set={"eos_token_id": 7})
    assert config_of(out)["eos_token_id"] == 7


@pytest.mark.parametrize(("word", "is_the_same"), [("w", True), ("other", False)])
def test_the_bare_vocabulary_of_a_run_gives_way_only_to_a_fuller_form_of_itself(word, is_the_same, base, tmp_path, out):
    (folder := (run := save_run(tmp_path / "run")) / OWN).mkdir()
    older_files(folder, **{"vocab.json": {f"{word}{n}": n for n in range(101)}})
    streamconv.convert(run, out, to="hf", hf_config=base)
    assert (out / "tokenizer.json").exists() == is_the_same != (out / "vocab.json").exists()
    assert not is_the_same or chat(out) == "base"


def test_a_stray_model_file_is_no_tokenizer(base, tmp_path, out):
    ((run := save_run(tmp_path / "run")) / "quality_filter.model").write_text("x")
    result = streamconv.convert(run, out, to="hf", hf_config=base)
    assert chat(out) == "base" and len(embedding(out)) == 101 and "quality_filter.model" in result.summary.left_files


def stops_at(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id


def test_an_end_token_that_is_set_is_where_generate_stops(out):
    streamconv.convert(tiny("llama").path, out, to="hf", set="eos_token_id=9")
    assert stops_at(out) == 9


def test_an_export_gives_the_end_token_to_a_generation_config_without_one(base, tmp_path, out):
    (base / "generation_config.json").write_text('{"do_sample": true}')
    streamconv.convert(base, ranks := tmp_path / "ranks", to="megatron")
    streamconv.convert(ranks, out, to="hf")
    assert stops_at(out) == 2


def test_configs_within_an_iteration_travel(base, tmp_path, out):
    shutil.copytree(base, (run := save_run(tmp_path / "run")) / "iter_0000010", ignore=NO_WEIGHTS, dirs_exist_ok=True)
    edit_json(run / "iter_0000010/generation_config.json", eos_token_id=[2, 50])
    streamconv.convert(run, out, to="hf")
    assert stops_at(out) == [2, 50]


def test_a_tokenizer_whose_class_comes_from_another_model_is_refused(base, tmp_path, refused):
    older_files(given := tiny("gpt2").copy(tmp_path / "gpt2"))
    assert "names no tokenizer_class" in refused(base, "--to", "hf", "--tokenizer", given)
    assert streamconv.plan(tiny("gpt2").path, to="hf", tokenizer=given).size


@pytest.mark.parametrize("start", [{"to": "megatron"}, {"to": "megatron", "tp": 2, "iteration": 1}])
@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_given_tokenizer_does_not_take_the_padding_of_an_import(start, has_tokenizer, base, tmp_path, out, refused):
    source, given = base if has_tokenizer else tiny("llama").path, save_tokenizer(tmp_path / "given", added=NEW)
    streamconv.convert(source, run := tmp_path / "run", **start)
    for options in ("--to", "megatron"), ("--to", "megatron", "--extra-vocab", 1), ("--to", "hf"):
        message = refused(run, *options, "--tokenizer", given)
        assert advised(message, "--extra-vocab") == ["3"] and "padding" in message
    result = streamconv.convert(run, out, to="hf", tokenizer=given, set=advised(message, "--set"))
    assert "untrained" in notes_of(result) and len(embedding(out)) == 104 and not embedding(out)[101:].any()
    streamconv.convert(run, tmp_path / "wider", to="megatron", tokenizer=given, extra_vocab=3)
    streamconv.convert(tmp_path / "wider", new := tmp_path / "new", to="hf")
    assert len(embedding(new)) == len(load_tokenizer(new)) == 104 and embedding(new)[101:].all()


def test_a_given_tokenizer_neither_adds_to_the_tokens_of_a_runs_own_nor_cuts_them(tmp_path, out, refused):
    save_tokenizer((run := save_run(tmp_path / "run", **FROM_FILES)) / OWN, added=NEW[:1])
    assert "--extra-vocab 2 " in refused(run, "--to", "hf", "--tokenizer", save_tokenizer(tmp_path / "more", added=NEW))
    streamconv.convert(run, out, to="hf", tokenizer=save_tokenizer(tmp_path / "fewer", words=90))
    assert_has_rows(out, run, 102)


@pytest.mark.parametrize(("in_config", "added"), [(104, ()), (101, NEW)])
def test_padding_that_hf_config_takes_for_tokens_is_named(in_config, added, tmp_path, out):
    streamconv.convert(tiny("llama").path, run := tmp_path / "run", to="megatron")
    config = save_tokenizer(tiny("llama").copy(tmp_path / "c", vocab_size=in_config), added=added)
    assert "untrained" in notes_of(streamconv.convert(run, out, to="hf", hf_config=config))
    assert len(embedding(out)) == 104
