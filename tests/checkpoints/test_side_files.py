"""Each file of a source is read, travels, or is named. Weights are never lost, and a part is never a model."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import streamconv
from streamconv.storage import local
from tests.consumers.environments import skip_if_quick
from tests.models import GPT2, SMOLLM2, config_of, contents, edit_config, logits_of, tiny, weights
from tests.sources import chat, edit_json, save_run, save_tokenizer

HEAD, INDEX = "value_head.safetensors", "model.safetensors.index.json"


@pytest.fixture
def source(tmp_path):
    return tiny("llama").copy(tmp_path / "hf")


def add(folder, *paths):
    for path in (folder / path for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({"v.weight": torch.ones(2)}, path) if path.suffix == ".safetensors" else path.write_text("{}")
    return folder


def manifest_of(folder):
    return json.loads((folder / "streamconv.json").read_text())


def flags_in(message, flag):
    return shlex.split(re.search(rf"give ({flag} .*?)\.(\s|$)", message)[1])


def is_the_model(folder):
    return tiny("llama").gap(logits_of(folder, tiny("llama").ids)) < 1e-5


@pytest.mark.parametrize("to", ["hf", "megatron"])
@pytest.mark.parametrize("name", ["tuned.safetensors", "ema/tuned.safetensors", "tuned.safetensors.index.json"])
def test_transformers_weights_chooses_the_weights(name, to, source, tmp_path, out):
    tensors = {key: tensor.clone() for key, tensor in weights(source).items()}
    save_file({key: tensor * 2 for key, tensor in tensors.items()}, source / "model.safetensors")
    (source / name).parent.mkdir(exist_ok=True)
    save_file(tensors, source / name.removesuffix(".index.json"), {"format": "pt"})
    if name.endswith(".json"):
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "tuned.safetensors")}
        (source / name).write_text(json.dumps(index))
    edit_config(source, transformers_weights=name)
    result = streamconv.convert(source, tmp_path / "first", to=to)
    assert list(result.summary.left_files) == ["model.safetensors"]
    streamconv.convert(tmp_path / "first", out, to="hf")
    assert is_the_model(source) and is_the_model(out) and "transformers_weights" not in config_of(tmp_path / "first")


@pytest.mark.parametrize("name", ["gone.safetensors", "../hf/model.safetensors", "pytorch_model.bin", 3])
def test_transformers_weights_that_names_no_such_file_is_refused(name, source, out, refused, cli):
    edit_config(source, transformers_weights=name)
    assert "--set transformers_weights=null" in refused(source, "--to", "hf")
    assert cli("convert", source, out, "--to", "hf", "--set", "transformers_weights=null").status == 0
    assert is_the_model(out)


def test_what_does_not_travel_is_named_in_the_summary_and_the_manifest(source, out, cli):
    files = ["README.md", ".env", "pytorch_model.bin", "consolidated.safetensors", "tf_model.h5", "flax_model.msgpack"]
    files += ["q4.gguf", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "train.py"]
    files += ["model.fp16.safetensors", "model-00001-of-00009.safetensors", "adapter_config.json"]
    files += ["64-8bits.tflite", "rust_model.ot", "trainer_state.json"]
    folders = ["original/consolidated.00.pth", "onnx/model.bin", "checkpoint-5/model.safetensors", "data/a.json"]
    ran = cli("convert", add(source, *files, *folders), out, "--to", "hf")
    left = {*files, *(path.partition("/")[0] + "/" for path in folders)}
    assert manifest_of(out)["left_files"].keys() == left and all(name in ran.out for name in left)
    assert contents(out).keys() == {"config.json", "generation_config.json", "model.safetensors"}


def test_a_name_that_is_not_utf8_is_named_and_not_copied(source, out, refused):
    (source / os.fsdecode(b"notes\xff.txt")).write_text("")
    assert "Rename it" in refused(source, "--to", "hf", "--copy", "*.txt")
    assert len(streamconv.convert(source, out, to="hf").summary.left_files) == 1


def test_no_tree_is_walked(source, monkeypatch):
    add(source, "data/a/b/c.json", "wandb/run/x", ".git/objects/x", "checkpoint-5/model.safetensors")
    listed, listing = [], local.listing
    monkeypatch.setattr(local, "listing", lambda url: listed.append(url) or listing(url))
    streamconv.plan(source, to="hf")
    assert listed == [str(source), str(source / "data")]


def test_logs_and_newer_iterations_change_neither_the_job_nor_the_manifest(tmp_path, out):
    run = add(save_run(tmp_path / "run"), "README.md", "iter_0000010/notes.txt")
    streamconv.convert(run, out, to="hf")
    add(run, "train.log", "wandb/x", "progress.txt", "latest_train_state.pt", "iter_0000020/mp_rank_00/x.pt")
    assert streamconv.convert(run, out, to="hf").status == "up-to-date"
    result = streamconv.convert(run, tmp_path / "again", to="hf")
    assert {"train.log", "iter_0000020/", "README.md"} <= result.summary.left_files.keys()
    assert contents(tmp_path / "again", manifest=True) == contents(out, manifest=True)
    assert manifest_of(out)["left_files"].keys() == {"README.md", "notes.txt"}
    assert streamconv.convert(add(run, "anything.txt"), out, to="hf").status == "up-to-date"


def test_an_output_of_a_release_that_consulted_fewer_files_is_up_to_date(source, tmp_path, out):
    options = {"to": "hf", "hf_config": tiny("llama").path}
    streamconv.convert(source, out, **options)
    shadowed = str(source / "config.json")
    files = [file for file in manifest_of(out)["source_files"] if file["url"] != shadowed]
    edit_json(out / "streamconv.json", streamconv_version="0.1.0", source_files=files)
    assert [streamconv.convert(source, out, **options).status for _ in range(2)] == ["up-to-date"] * 2


def as_sentence_transformer(folder):
    add(folder, "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors")
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    (folder / "modules.json").write_text(json.dumps(modules))
    return add(folder, "config_sentence_transformers.json")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda folder: add(folder, HEAD),
        lambda folder: add(folder, "adapter_model.safetensors"),
        lambda folder: add(folder, "mm projector[1].bin", "model-mtp.safetensors"),
        lambda folder: add(folder, "speech_tokenizer/model.safetensors", "speech_tokenizer/more/config.json"),
        as_sentence_transformer,
    ],
)
def test_other_weights_stop_the_job_unless_they_are_copied_or_dropped(prepare, source, tmp_path, out, refused, cli):
    before = contents(source)
    added = {path: data for path, data in contents(prepare(source)).items() if path not in before}
    message = refused(source, "--to", "hf")
    assert cli("convert", source, out, "--to", "hf", *flags_in(message, "--copy")).status == 0
    assert added.items() <= contents(out).items() and not manifest_of(out)["left_files"]
    assert is_the_model(out) and streamconv.verify(out, source=source).ok
    assert cli("convert", source, bare := tmp_path / "bare", "--to", "hf", *flags_in(message, "--drop")).status == 0
    assert contents(bare).keys() == before.keys() and set(manifest_of(bare)["left_files"].values()) == {
        "named by --drop"
    }


def test_a_head_alone_is_no_model(source, refused):
    edit_config(add(source, HEAD), model_type="unheard_of")
    (source / "model.safetensors").unlink()
    assert "not the model's own weights" in refused(source, "--to", "hf")


def test_the_list_of_modules_does_not_travel_without_them(source, refused):
    assert "--copy 1_Pooling" in refused(as_sentence_transformer(source), "--to", "hf", "--copy", "*.json")


def test_a_copied_safetensors_file_is_kept_out_of_the_model_by_an_index(source, out):
    streamconv.convert(add(source, HEAD), out, to="hf", copy="*.safetensors")
    assert set(json.loads((out / INDEX).read_text())["weight_map"].values()) == {"model.safetensors"}


def test_copies_are_named_again_after_a_trip_through_megatron(source, tmp_path, out, refused):
    streamconv.convert(add(source, HEAD, "README.md"), run := tmp_path / "m", to="megatron", copy=[HEAD, "*.md"])
    assert f"--copy {HEAD}" in refused(run, "--to", "hf")
    streamconv.convert(run, out, to="hf", copy=HEAD)
    assert contents(out)[HEAD] == contents(source)[HEAD] and "README.md" in manifest_of(out)["left_files"]
    streamconv.convert(run, tmp_path / "all", to="megatron-dist", copy="*")
    assert {HEAD, "README.md"} <= contents(tmp_path / "all").keys() and not any((tmp_path / "all").rglob("mp_rank*"))


def test_a_wildcard_copies_no_hidden_file_and_a_changed_copy_is_another_job(source, out):
    options = {"to": "hf", "copy": "*", "drop": "docs/b*"}
    result = streamconv.convert(add(source, ".env", "docs/.key", "docs/a.md", "docs/b.md"), out, **options)
    assert result.summary.left_files.keys() == {".env", "docs/.key", "docs/b.md"} and "docs/a.md" in contents(out)
    (source / "docs/a.md").write_text("more")
    assert streamconv.convert(source, out, overwrite=True, **options).status == "converted"


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        ("a.md", ("--copy", "*.txt"), "--copy *.txt matches no side file"),
        ("a.md", ("--copy", "../hf/a.md"), "matches no side file"),
        ("streamconv.json", ("--copy", "streamconv.json"), "matches no side file"),
        ("a.md", ("--copy", "model.safetensors"), "has its own form"),
        ("CONFIG.JSON", ("--copy", "*.JSON"), "the output has its own"),
        ("adapter_config.json", ("--copy", "adapter*"), "loaders would read"),
        ("consolidated.safetensors", ("--copy", "consolidated*"), "loaders would read"),
        ("a.md", ("--drop", "model.safetensors"), "matches no tensor, and no file that is left"),
        ("a.md", ("--drop", "b.md"), "matches no tensor"),
    ],
)
def test_a_glob_that_cannot_do_what_it_says_is_refused(file, options, cause, source, refused):
    assert cause in refused(add(source, file), "--to", "hf", *options)


def test_a_copy_does_not_enter_an_iteration(source, refused):
    assert "loaders would read" in refused(add(source, "release/run_config.yaml"), "--to", "megatron", "--copy", "r*")


def test_metadata_travels_or_is_named(source, tmp_path, out):
    stated = {"format": "pt", "licence": "ours", "step": "7"}
    save_file({key: tensor.clone() for key, tensor in weights(source).items()}, source / "model.safetensors", stated)
    streamconv.convert(source, out, to="hf", max_shard_size="80kB")
    first, *others = sorted(out.glob("*.safetensors"))
    assert others and all(safe_open(path, "pt").metadata() == stated for path in (first, *others))
    assert list(streamconv.plan(source, to="megatron").left_files) == ["__metadata__ (licence, step)"]
    save_file({key: tensor.clone() for key, tensor in load_file(first).items()}, first, stated | {"step": "8"})
    streamconv.convert(out, whole := tmp_path / "whole", to="hf")
    assert safe_open(whole / "model.safetensors", "pt").metadata() == {"format": "pt", "licence": "ours"}
    assert "__metadata__ (step)" in manifest_of(whole)["left_files"]


def test_remote_code_brings_every_module_that_it_imports(source, out):
    code = {
        "modeling_x.py": "from . import a, b as c\nfrom . import (\n    d,  # 1\n    e,\n)\nfrom .ops.fast import f\n",
        "a.py": "def late():\n    from . import \\\n        g\nlate()\n",
        "ops/__init__.py": "from . import slow\n",
        "ops/fast.py": "from ..h import f\n",
        "h.py": "f = 1\n",
    } | dict.fromkeys(["b.py", "d.py", "e.py", "g.py", "ops/slow.py"], "")
    (source / "ops").mkdir()
    for path, text in (code | {"train.py": "", "ops/unused.py": ""}).items():
        (source / path).write_text(text)
    edit_config(source, auto_map={"AutoModel": "modeling_x.XModel"})
    result = streamconv.convert(source, out, to="hf")
    assert {path for path in contents(out) if path.endswith(".py")} == code.keys()
    assert result.summary.left_files.keys() == {"train.py", "ops/unused.py"}
    subprocess.run([sys.executable, "-Bc", "import out.modeling_x"], cwd=out.parent, check=True)
    (source / "ops/slow.py").write_text("type Newer[T] = = T\nfrom . import (\n  unused)\n")
    streamconv.convert(source, out, to="hf", overwrite=True)
    assert (out / "ops/unused.py").exists()


def test_the_code_of_a_tokenizer_comes_from_its_own_folder(source, tmp_path, out):
    for folder in source, (given := tmp_path / "given"):
        save_tokenizer(folder, template=folder.name)
        edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_x.X", None]})
        (folder / "tokenization_x.py").write_text(f"from . import words  # {folder.name}")
        (folder / "words.py").write_text(f"# {folder.name}")
    streamconv.convert(source, out, to="hf", tokenizer=given)
    assert contents(given).items() <= contents(out).items() and chat(out) == "given"


@pytest.fixture
def sharded(tmp_path):
    """A model of no family, in several shards."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 101}
    model = transformers.GemmaForCausalLM(transformers.GemmaConfig(**sizes, num_attention_heads=16))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="60kB")
    return tmp_path / "sharded"


def test_the_advice_for_shards_beside_an_adapter_gives_the_whole_model(sharded, tmp_path, out, refused, cli):
    message = refused(add(sharded, "adapter_model.safetensors", "adapter_config.json"), "--to", "hf")
    named = re.search(r"give (\S+) as SRC", message)[1]
    assert cli("convert", sharded / named, out, "--to", "hf").status == 0
    assert cli("convert", sharded, tmp_path / "b", "--to", "hf", "--drop", "adapter_model.*").status == 0
    for folder in out, tmp_path / "b":
        logits_of(folder, tiny("llama").ids)
        assert weights(folder).keys() == weights(sharded).keys() and not any(folder.glob("adapter*"))


def test_a_shard_is_no_model_with_its_index_or_without(sharded, refused):
    first, *others = sorted(sharded.glob("model-*"))
    assert f"Give {sharded / INDEX} as SRC" in refused(first, "--to", "hf")
    (sharded / INDEX).unlink()
    assert "as SRC" not in refused(sharded, "--to", "hf") and "is one shard" in refused(first, "--to", "hf")
    for path, name in zip([first, *others], "abcdefgh", strict=False):
        path.rename(sharded / f"{name}.safetensors")
    assert "more of a model than is converted: b.safetensors" in refused(sharded / "a.safetensors", "--to", "hf")


def test_the_ranks_of_flash_attn_and_megatron_are_no_models(tmp_path, refused):
    streamconv.convert(tiny("gpt2").path, flash := tmp_path / "flash", to="flash-attn", tp=2, vocab_multiple=2)
    streamconv.convert(tiny("gpt2").path, run := tmp_path / "run", to="megatron", tp=2)
    (flash / "config.json").unlink()
    for part in flash, flash / "rank_00.safetensors":
        assert "one rank's part" in (message := refused(part, "--to", "hf")) and "as SRC" not in message
    shutil.copy(file := run / "release/mp_rank_00/model_optim_rng.pt", tmp_path)
    assert "one rank's part" in refused(tmp_path / file.name, "--to", "hf")
    for part in file, file.parent:
        assert f"Give {run / 'release'} as SRC" in refused(part, "--to", "hf")


def save_as(folder, names):
    folder.mkdir()
    for name in names:
        state = {"w": torch.ones(2, 4)}
        save_file(state, folder / name) if name.endswith(".safetensors") else torch.save(state, folder / name)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.00.pth", "consolidated.01.pth"],
        ["consolidated.01.pth"],
        ["model_world_size_2_rank_0.pt"],
        ["zero_pp_rank_0_mp_rank_00_model_states.pt"],
        ["bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"],
        ["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"],
        ["mp_rank_00_model_states.pt", "layer_01-model_00-model_states.pt"],
        ["checkpoint_last-model_part-0.pt", "checkpoint_last-model_part-1.pt"],
        ["model0-mp2.safetensors"],
        ["model-rank-0-part-0.safetensors", "model-rank-1-part-0.safetensors"],
        ["ep0-ba10-rank0.pt", "ep0-ba10-rank1.pt"],
    ],
    ids=lambda names: "+".join(names),
)
def test_one_ranks_file_is_no_model(names, tmp_path, refused):
    folder = save_as(tmp_path / "ranks", names)
    assert all("one rank's part" in refused(part, "--to", "hf") for part in (folder, folder / names[0]))


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.00.pth"],
        ["model_world_size_1_rank_0.pt"],
        ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"],
        ["ep0-ba10-rank0.pt", "ep0-ba20-rank0.pt"],
        ["model-00001-of-00001.safetensors"],
        ["step100.safetensors", "step200.safetensors"],
        ["merged-lora-rank16.safetensors"],
    ],
    ids=lambda names: "+".join(names),
)
def test_a_whole_model_with_a_number_in_its_name_converts(names, tmp_path, out):
    result = streamconv.convert(save_as(tmp_path / "saves", names) / names[0], out, to="hf")
    assert list(weights(out)) == ["w"] and list(result.summary.left_files) == names[1:]


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
def test_models_on_the_hub_need_no_flag(name):
    skip_if_quick()
    summary = streamconv.plan(f"hf://{name}", to="hf")
    assert "README.md" in summary.left_files and summary.download < 1.2 * summary.size


def test_a_tokenizer_may_come_from_the_hub(source, refused):
    skip_if_quick()
    assert "has 50,257 tokens" in refused(source, "--to", "hf", "--tokenizer", f"hf://{GPT2}")


def test_the_code_of_a_tokenizer_brings_the_vocabulary_that_it_names(source, tmp_path, out):
    add(given := tmp_path / "given", "words_v2.txt", "notes.txt")
    (given / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    (given / "own.py").write_text("VOCAB_FILES_NAMES = {'vocab_file': 'words_v2.txt'}")
    notes = streamconv.convert(source, out, to="hf", tokenizer=given).summary.notes
    assert (out / "words_v2.txt").exists() and not (out / "notes.txt").exists() and "has none" not in str(notes)


def test_numbered_files_with_no_tensor_in_common_are_shards(sharded, refused):
    (sharded / INDEX).unlink()
    for number, path in enumerate(sorted(sharded.glob("*.safetensors"))):
        path.rename(sharded / f"model-{number}.safetensors")
    for more in [], ["--copy", "model-[1-9].safetensors"], ["--drop", "model-[1-9].safetensors"]:
        assert "is one shard of a model" in refused(sharded / "model-0.safetensors", "--to", "hf", *more)


def test_copy_takes_nothing_from_the_folder_of_hf_config(source, tmp_path, refused):
    job = "--to", "hf", "--hf-config", add(source, "credentials.txt"), "--copy", "*"
    assert "matches no side file" in refused(save_run(tmp_path / "run"), *job)


@pytest.mark.parametrize("path", [HEAD, "value_head.pt", "iter_0000010/value_head/model.safetensors"])
def test_weights_that_appear_beside_a_run_stop_its_nightly_job(path, tmp_path, out):
    streamconv.convert(run := save_run(tmp_path / "run"), out, to="hf", keep_versions=2)
    with pytest.raises(streamconv.RefusedError, match="--copy value_head"):
        streamconv.convert(add(run, path), out, to="hf", keep_versions=2)


def test_a_file_that_would_travel_can_be_dropped_by_its_name(source, out):
    add(source, "secret_config.json", "normalizer.json")
    result = streamconv.convert(source, out, to="hf", drop=["secret_config.json", "*norm*"])
    assert "secret_config.json" in result.summary.left_files and "secret_config.json" not in contents(out)
    assert "normalizer.json" in contents(out)


@pytest.mark.parametrize(
    "path", ["plot.py", "iter_0000010/plot.py", "iter_0000010/eval/run.sh", "iter_0000010/eval.log"]
)
def test_a_script_that_appears_beside_a_run_leaves_its_job_up_to_date(path, tmp_path, out):
    streamconv.convert(run := save_run(tmp_path / "run"), out, to="hf")
    assert streamconv.convert(add(run, path), out, to="hf").status == "up-to-date"
    assert streamconv.verify(out, source=run).ok


def test_only_the_code_that_travels_makes_another_job(source, tmp_path, out):
    edit_config(source, auto_map={"AutoModel": "modeling_x.X"})
    (source / "modeling_x.py").write_text("from . import later")
    options = {"to": "hf", "tokenizer": save_tokenizer(tmp_path / "given"), "overwrite": True}
    streamconv.convert(source, out, **options)
    add(options["tokenizer"], "train.py")
    assert streamconv.convert(add(source, "train.py"), out, **options).status == "up-to-date"
    assert streamconv.convert(add(source, "later.py"), out, **options).status == "converted"
    (source / "later.py").write_text("changed = True")
    streamconv.convert(source, out, **options)
    assert (out / "later.py").read_text() == "changed = True"


def test_an_output_of_a_release_that_counted_scripts_is_up_to_date(tmp_path, out):
    streamconv.convert(run := add(save_run(tmp_path / "run"), "iter_0000010/plot.py"), out, to="hf")
    files = manifest_of(out)["source_files"]
    script = files[0] | {"url": str(run / "iter_0000010/plot.py")}
    edit_json(out / "streamconv.json", streamconv_version="0.1.0", source_files=[*files, script])
    assert streamconv.convert(run, out, to="hf").status == "up-to-date"


def test_modules_that_appear_beside_a_source_stop_its_job(source, out):
    streamconv.convert(source, out, to="hf")
    with pytest.raises(streamconv.RefusedError, match=r"modules\.json"):
        streamconv.convert(as_sentence_transformer(source), out, to="hf", overwrite=True)
