"""A new family, block or operation is one file of the user's."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import streamconv
from streamconv.checkpoints.hf import family_choice
from streamconv.families import FAMILIES
from streamconv.families.llama import LLAMA
from streamconv.model.rules import Rule
from streamconv.model.settings import Key
from streamconv.model.steps import Arithmetic
from tests.consumers.client import megatron_trainer
from tests.eager import same_bits
from tests.execution import rig
from tests.models import config_of, contents, edit_weights, tiny, weights

FILE, PACKAGE = Path(__file__).with_name("own_family.py"), Path(streamconv.__file__).parent
LAYOUT = {"tp": 2, "pp": 2, "megatron_impl": "local"}


def sinking(folder, depth=20.0):
    """So deep that the sinks take nothing, unless a sign is lost. Each head of each layer has another depth."""
    source = tiny("llama").copy(folder, model_type="sinking", architectures=["SinkingForCausalLM"])
    added = {f"model.layers.{n}.self_attn.depth": depth + n + torch.arange(8) / 8 for n in range(4)}
    edit_weights(source, lambda tensors: tensors.update(added))
    return source


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_a_block_and_an_operation_go_through_tp2_pp2_and_back(to, tmp_path, out):
    source, model = sinking(tmp_path / "hf"), tiny("llama")
    streamconv.convert(source, out, to=to, family=FILE, **LAYOUT)
    assert model.gap(megatron_trainer().logits(out, model.ids, 4)) < 1e-3
    (out / "config.json").unlink()  # the args alone must tell the block
    streamconv.convert(out, tmp_path / "back", to="hf", family=FILE)
    assert same_bits(weights(tmp_path / "back"), weights(source))
    assert config_of(tmp_path / "back")["model_type"] == "sinking"


def test_sinks_that_are_not_deep_move_those_logits(tmp_path, out):
    streamconv.convert(sinking(tmp_path / "hf", -5.0), out, to="megatron", family=FILE, **LAYOUT)
    assert 0.1 < tiny("llama").gap(megatron_trainer().logits(out, tiny("llama").ids, 4)) < 100


def test_each_rank_has_its_part_of_the_operations_result(tmp_path, out):
    streamconv.convert(sinking(tmp_path / "hf"), out, to="megatron", family=FILE, **LAYOUT)
    state = torch.load(out / "release/mp_rank_01_001/model_optim_rng.pt", weights_only=False)["model"]
    found = state["decoder.layers.1.self_attention.core_attention.softmax_offset"]
    assert found.tolist() == [-47, -47.25, -47.5, -47.75]


@pytest.mark.xdist_group("ray")
@pytest.mark.slow
def test_the_operation_reaches_ray_workers_and_torch(tmp_path, out):
    job = {"source": sinking(tmp_path / "hf"), "to": "megatron", "family": FILE, **LAYOUT}
    streamconv.convert(**job, destination=tmp_path / "threads")
    env = rig.ray_cluster()[1]
    status, _, err = rig.convert(job | {"destination": out, "ray": "auto", "device": "cuda"}, env=env)
    assert status == 0 and contents(out) == contents(tmp_path / "threads"), err


def test_without_the_family_its_checkpoint_is_refused_by_name(tmp_path, refused):
    streamconv.convert(sinking(tmp_path / "hf"), tmp_path / "ranks", to="megatron", family=FILE)
    assert "(SinkAttention). Give it with --family" in refused(tmp_path / "ranks", "--to", "megatron", "--tp", 2)
    state = torch.load(path := next(tmp_path.glob("ranks/release/*/*.pt")), weights_only=False)
    del state["args"].streamconv_blocks  # as Megatron saves it
    torch.save(state, path)
    assert "no family for the model_type" in refused(tmp_path / "ranks", "--to", "hf")


def test_a_format_that_has_no_word_for_the_block_refuses_it(tmp_path, refused):
    (path := tmp_path / "mute.py").write_text(re.sub(r"    ARGS = .*", "", FILE.read_text()))
    message = refused(sinking(tmp_path / "hf"), "--to", "megatron", "--family", path)
    assert "Megatron cannot express this model's use_sinks (True)" in message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("sinks: bool = False", "sinks: bool = False\n    top_k: int = 0", "has a setting top_k, and so has Moe"),
        ("sinks: bool = False", "sinks: bool = False\n    heads: int = 0", "and so has Architecture"),
        ("    blocks=(SinkAttention,),\n", "", "list it in `blocks`"),
        ("def compute(", "def calculate(", "abstract"),
        ('layer={"attention.depth"', 'layer={"attention.dept"', "Did you mean attention.depth?"),
    ],
)
def test_a_mistake_in_the_file_is_named(old, new, cause, tmp_path, refused):
    (path := tmp_path / "wrong.py").write_text(FILE.read_text().replace(old, new))
    assert cause in refused(sinking(tmp_path / "hf"), "--to", "megatron", "--family", path)


@pytest.mark.slow
def test_mypy_checks_a_family_file(tmp_path):
    (wrong := tmp_path / "wrong.py").write_text(FILE.read_text().replace('Key("use_sinks", True)', "[Key]"))
    argv = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={tmp_path}", FILE, wrong]
    lines = subprocess.run(argv, cwd=rig.ROOT, capture_output=True, text=True).stdout.splitlines()
    assert len(lines) == 2 and "wrong.py" in lines[0] and "Dict entry 0 has incompatible type" in lines[0]


def test_python_takes_a_family_object_and_notices_when_it_changes(tmp_path, out):
    defined, source = runpy.run_path(str(FILE)), sinking(tmp_path / "hf")
    streamconv.convert(source, tmp_path / "by file", to="megatron", family=FILE)
    for status in "converted", "up-to-date":
        assert streamconv.convert(source, out, to="megatron", family=defined["SINKING"]).status == status
    assert contents(out) == contents(tmp_path / "by file")
    assert streamconv.verify(out, source=source, family=defined["SINKING"]).ok
    rule = Rule("self_attn.depth", bare=True, stored_as=Arithmetic(defined["Times"](-0.25), defined["Times"](-4)))
    changed = defined["SINKING"].variant(layer={"attention.depth": rule})
    with pytest.raises(streamconv.RefusedError, match="whose family now gives other bytes"):
        streamconv.convert(source, out, to="megatron", family=changed)


@pytest.mark.parametrize("ships", [False, True])
def test_one_more_variant_of_llama_leaves_a_qwen2_run_what_it_was(ships, tmp_path, out, monkeypatch):
    streamconv.convert(
        tiny("qwen2").copy(tmp_path / "hf", use_sliding_window=False), run := tmp_path / "run", to="megatron"
    )
    (run / "config.json").unlink()
    biases = {"qkv_bias": Key("attention_bias", True), "out_bias": Key("attention_out_bias", False)}
    newer = LLAMA.variant(model_type="newer", architecture="NewerForCausalLM", since=(9, 0), settings=biases)
    if ships:
        monkeypatch.setattr(family_choice, "FAMILIES", {**FAMILIES, "newer": newer})
    options = {"to": "hf", "family": None if ships else newer}
    streamconv.convert(run, out, **options)
    streamconv.convert(run, tmp_path / "chosen", hf_class="NewerForCausalLM", **options)
    assert (config_of(out)["model_type"], config_of(tmp_path / "chosen")["model_type"]) == ("qwen2", "newer")


def test_each_family_that_ships_says_since_when_and_names_formats_that_exist():
    formats = {format.name for format in streamconv.formats()}
    assert all(family.since and set(family.formats) <= formats for family in FAMILIES.values())


def test_formats_says_which_are_read_and_which_are_written(cli):
    heads = dict(re.findall(r"^(\S+) \((.*?)\):", cli("formats").out, re.MULTILINE))
    assert (heads["hf"], heads["flash-attn"], heads["dcp"]) == ("read and written", "written", "read")


@pytest.mark.parametrize("words", ["kv_rank|multi_latent|latent attention", "router_bias|expert_bias"])
def test_a_kind_of_layer_is_known_in_at_most_two_files_outside_the_families(words):
    files = [path for path in PACKAGE.rglob("*.py") if re.search(words, path.read_text(), re.IGNORECASE)]
    assert 1 <= len([path for path in files if path.parent.name != "families"]) <= 2


def test_the_page_on_families_lists_every_role_and_block():
    page = (rig.ROOT / "docs/adding-a-family.md").read_text()
    rules = [rule for family in FAMILIES.values() for rule in family.forms("")[0]]
    composed = LLAMA.dialect.architecture_class
    words = {*FAMILIES, *(module for rule in rules for module in rule.modules), *composed.__struct_fields__}
    assert [word for word in words | {kind.__name__ for kind in composed.KINDS} if f"`{word}`" not in page] == []


def test_an_edit_of_a_module_that_the_family_file_imports_makes_another_job(tmp_path, out):
    (package := tmp_path / "house_families").mkdir()
    (package / "__init__.py").write_text("")
    (package / "keys.py").write_text("from .numbers import EPSILON\n")
    (package / "numbers.py").write_text("EPSILON = 0.5\n")
    (family := tmp_path / "family.py").write_text(
        "from house_families import keys\nfrom streamconv.families.llama import LLAMA\n"
        "OURS = LLAMA.variant(settings={'norm_eps': keys.EPSILON}, inert=('rms_norm_eps',))\n"
    )
    job = {"to": "megatron", "family": family, "overwrite": True}
    assert [streamconv.convert(tiny("llama").path, out, **job).status for _ in "12"] == ["converted", "up-to-date"]
    (package / "numbers.py").write_text("EPSILON = 0.25\n")
    assert streamconv.convert(tiny("llama").path, out, **job).status == "converted"
    assert "--norm-epsilon 0.25\n" in (out / "megatron_flags.sh").read_text()
