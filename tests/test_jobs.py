"""Options as people type them, the job files and deployment files that ship, and the installed package."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray.autoscaler
import transformers
import yaml

import streamconv
from streamconv.job import OPTIONS, Job, flag, read_job_file
from tests.consumers.client import megatron_core
from tests.execution import rig
from tests.models import build, contents, logits_of, reference, tiny

ROOT = Path(__file__).parents[1]
CLEAN = "source: {source}\ndestination: {out}\nto: hf\ndtype: bf16\nmax_shard_size: 50000\n"
TYPED = {
    "a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "comments": lambda text: f"# é\n---\n{text}".replace("hf\n", "hf  # why\n").encode(),
    "anchors": lambda text: f"x-base: &base\n  dtype: bf16\n<<: *base\n{text.replace('dtype: bf16', '')}".encode(),
    "BF16 and hyphens": lambda text: text.replace("bf16", "BF16").replace("max_shard_size", "max-shard-size").encode(),
    "bfloat16 and a bare off": lambda text: (
        text.replace("bf16", "bfloat16") + "ray: off\noverwrite: no\ntp:\n"
    ).encode(),
    "a size with a unit": lambda text: text.replace("50000", "0.05 mb").encode(),
}


@pytest.mark.parametrize("way", TYPED)
def test_a_job_file_as_people_type_it(way, tmp_path, out, cli):
    (tmp_path / "job.yaml").write_bytes(TYPED[way](CLEAN.format(source=tiny("llama").path, out=out)))
    assert cli("run", tmp_path / "job.yaml").status == 0
    streamconv.convert(tiny("llama").path, tmp_path / "clean", to="hf", dtype="bf16", max_shard_size=50_000)
    assert contents(out, manifest=True) == contents(tmp_path / "clean", manifest=True)


@pytest.mark.parametrize(("text", "size"), [("5GB", 5 * 10**9), ("5 GiB", 5 << 30), ("5gb", 5 * 10**9), ("1.5k", 1500)])
def test_sizes(text, size, out, cli):
    cli("convert", tiny("llama").path, out, "--to", "hf", "--max-shard-size", text)
    assert json.loads((out / "streamconv.json").read_text())["job"]["max_shard_size"] == size


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("max_shard_sise: 1", "max_shard_sise is not an option. Did you mean max_shard_size?"),
        ("max-shard-size: 1", "sets max_shard_size twice"),
        ("tp: 2", "serving engines such as vLLM"),
        ("workers: 0", "--workers cannot be 0. Give a positive whole number."),
        ("workers: yes", "--workers cannot be True"),
        ("device: gpu", "Give auto or cpu or cuda."),
        ("memory: 1MB", "64MiB or more"),
        ("ray_resources: {a: 1}", "means nothing without Ray"),
        ("drop: *.bias", "is not valid YAML"),
        ("iteration: 3", "not a Megatron run"),
    ],
)
def test_a_job_file_with_a_mistake_is_refused(line, cause, tmp_path, out, cli):
    (tmp_path / "job.yaml").write_text(CLEAN.format(source=tiny("llama").path, out=out) + line)
    ran = cli("run", tmp_path / "job.yaml", "--json")
    assert (ran.status, ran.json["status"], list(out.parent.iterdir())) == (2, "refused", []) and cause in ran.err


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", "--to megatorn", "Did you mean megatron?"),
        ("llama", "--to megatron --ep 2", "a model without experts"),
        ("llama", "--to megatron --vpp 2", "need a pipeline"),
        ("llama", "--to megatron --pp 2 --vpp 3", "--vpp 3 does not divide"),
        ("llama", "--to megatron --pp 3 --first-stage-layers 1", "leave 3 of 4 layers for 2 other stages"),
        ("llama", "--to megatron-legacy", "written for gpt2, opt"),
        ("mixtral", "--to megatron --ep 3", "Choose 1, 2 or 4."),
        ("mixtral", "--to megatron --etp 2", "Use megatron-dist"),
        ("mixtral", "--to megatron --megatron-impl local --experts grouped", "needs Transformer Engine"),
    ],
)
def test_an_impossible_layout_is_refused(name, options, cause, refused):
    assert cause in refused(tiny(name).path, *options.split())


def stand_in_source(name, folder):
    """Narrow, with the real depth."""
    if name == "opt-175b":
        build("opt", num_hidden_layers=96).save_pretrained(folder)
    elif name == "llama-405b":
        build("llama", num_hidden_layers=126).save_pretrained(folder)
    else:
        streamconv.convert(tiny("llama").path, folder, to="megatron-dist", tp=4, pp=2)
    return folder


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.stem)
@pytest.mark.slow
def test_each_job_file_that_ships_runs(path, tmp_path, out, cli):
    job = Job.parse(read_job_file(path))
    paths = {"destination": out, "metrics_file": tmp_path / "m.prom", "hf_config": tiny("llama").path}
    source = job.source if job.source.startswith("hf://") else stand_in_source(path.stem, tmp_path / "source")
    ran = cli(
        "run", path, "--source", source, *(f"{flag(key)}={value}" for key, value in paths.items() if getattr(job, key))
    )
    assert ran.status == 0, ran
    assert streamconv.diff(out / "latest" if job.keep_versions else out, source, atol=0.01 if job.dtype else None).same


def test_the_deployment_files_fit_their_schemas():
    launcher = json.loads(Path(ray.autoscaler.__file__).with_name("ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((ROOT / "cluster/ray-launcher.yaml").read_text()), launcher)
    nightly = yaml.safe_load((ROOT / "cluster/cronjob-nightly.yaml").read_text())
    assert nightly["spec"]["concurrencyPolicy"] == "Forbid"
    cluster = yaml.safe_load((ROOT / "cluster/rayjob-opt-175b.yaml").read_text())["spec"]["rayClusterSpec"]
    groups = cluster["headGroupSpec"], *cluster["workerGroupSpecs"]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"] for group in groups]
    for resource in nightly, *pods:
        kubernetes_validate.validate(resource, "1.31", strict=True)
    for script in ROOT.glob("cluster/*.sh"):
        subprocess.run(["bash", "-n", script], check=True)


def test_the_family_of_the_docs_converts_both_ways(tmp_path, out, cli):
    (tmp_path / "phi3.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.S)[1]
    )
    llama = tiny("llama").config
    sizes = {
        key: llama[key]
        for key in (
            "vocab_size",
            "num_hidden_layers",
            "num_attention_heads",
            "num_key_value_heads",
            "intermediate_size",
        )
    }
    sizes |= {"hidden_size": 48, "pad_token_id": 0, "eos_token_id": 2, "initializer_range": 0.3}
    transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes)).save_pretrained(tmp_path / "hf")
    model, family = reference(tmp_path / "hf"), ("--family", tmp_path / "phi3.py")
    target = "--to", "megatron", "--megatron-impl", "local", "--tp", 2
    done = rig.command("convert", model.path, out, *target, "--ray", "local", *family)
    assert done.returncode == 0, done.stderr
    config = model.config | {"model_type": "llama"}
    assert model.gap(megatron_core("0.16.1").logits(config, out, model.ids, tp=2)) < 1e-3
    assert cli("convert", out, tmp_path / "back", "--to", "hf", *family).status == 0
    assert model.gap(logits_of(tmp_path / "back", model.ids)) == 0


def test_the_docs_have_every_option_and_every_format(cli):
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    assert [name for name in OPTIONS if f"`{flag(name)}" not in manual] == []
    assert [f["name"] for f in cli("formats", "--json").json["formats"] if f"`{f['name']}`" not in manual] == []


def test_help_imports_no_planner_and_no_array_library():
    imported = rig.command("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "streamconv.job" in imported and not re.search(r"\b(numpy|torch|ray|rich|streamconv\.api)\b", imported)


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(out, cli, monkeypatch, tmp_path):
    master, terminal = pty.openpty()
    argv = [sys.executable, "-m", "streamconv", "convert", rig.source(), out, "--to", "hf"]
    subprocess.run(argv, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)
    assert re.search(rb"\d/\d+\.\d MB", os.read(master, 1 << 16))
    monkeypatch.setattr("streamconv.cli.terminal.LOG_SECONDS", 0)
    assert re.search(
        r"^100%  \S+ MB of \S+ MB  .*/s  0 s left$",
        cli("convert", rig.source(), tmp_path / "again", "--to", "hf").err,
        re.M,
    )


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", ROOT],
        check=True,
    )
    argv = [tmp_path / "site/bin/streamconv", "convert", tiny("opt").path, "out", "--to", "megatron"]
    subprocess.run(argv, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert (tmp_path / "out/megatron_launcher.py").exists() and (tmp_path / "site/streamconv/py.typed").exists()
