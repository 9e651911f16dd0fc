"""Checkpoints are data: their text stays text, and their pickles run nothing."""

import functools
import json
import os
import pickle
import shutil
import subprocess

import h5py
import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.models import DATA, contents, resave, tiny

HOSTILE = "[bold red]x[/]\x1b[2J\n$(touch pwned) `touch pwned` '\"{}: #"


def test_names_stay_text_in_the_terminal_and_the_metrics(tmp_path, cli):
    source = resave(tiny("llama").copy(tmp_path / "source"), lambda state: state | {HOSTILE: torch.ones(1)})
    for argv in ("inspect", source, "--tensors"), ("plan", source, "--to", "megatron"):
        ran = cli(*argv)
        assert "[bold red]x[/]\\x1b[2J\\n$(" in ran.out + ran.err and "\x1b" not in ran.out + ran.err
    cli("convert", source, tmp_path / 'a"b\\\nc 1', "--to", "hf", "--metrics-file", tmp_path / "m.prom")
    families = list(text_string_to_metric_families((tmp_path / "m.prom").read_text()))
    assert {family.samples[0].labels["destination"] for family in families} == {str(tmp_path / 'a"b\\\nc 1')}


def test_names_stay_text_in_json(tmp_path, cli):
    name = 'a": Infinity\\": Infinity'
    a, b = (tiny("llama").copy(tmp_path / folder) for folder in "ab")
    resave(a, lambda state: state | {name: torch.ones(1)})
    resave(b, lambda state: state | {name: torch.tensor([torch.inf])})
    found = json.loads(cli("diff", a, b, "--json").out, parse_constant=pytest.fail)["tensors"]
    assert [(tensor["name"], tensor["largest"]) for tensor in found] == [(name, torch.inf)]


def test_args_stay_text_in_the_flags_file(tmp_path, cli):
    cli("convert", tiny("llama").path, source := tmp_path / "m", "--to", "megatron")
    (source / "config.json").unlink()
    state = torch.load(path := source / "release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    vars(state["args"]).update(tokenizer_model=HOSTILE, spec=[HOSTILE, "x"], streamconv_activation=HOSTILE)
    torch.save(state, path)
    out = tmp_path / "$(touch pwned) out"
    assert cli("convert", source, out, "--to", "megatron").status == 0
    script = 'source "$0" && printf "%s\\0" "${MEGATRON_FLAGS[@]}"'
    command = ["bash", "-c", script, out / "megatron_flags.sh"]
    unasked = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert unasked.returncode and "MEGATRON_SPEC" in unasked.stderr and not unasked.stdout
    env = os.environ | {"MEGATRON_SPEC": "my.layers spec"}
    flags = subprocess.check_output(command, cwd=tmp_path, text=True, env=env).split("\0")
    assert flags[flags.index("--spec") + 1 :][:2] == ["my.layers", "spec"]
    assert flags.count(HOSTILE) == 2 and str(out) in flags and not (tmp_path / "pwned").exists()


def test_an_arg_cannot_add_flags_of_its_own(tmp_path, cli, refused):
    cli("convert", tiny("mixtral").path, source := tmp_path / "m", "--to", "megatron")
    (source / "config.json").unlink()
    state = torch.load(path := source / "release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    state["args"].moe_router_load_balancing_type = ["none", "--spec", "their.module", "function"]
    torch.save(state, path)
    assert "would take for more flags" in refused(source, "--to", "megatron")


def test_text_stays_text_in_yaml(tmp_path, out, cli):
    source = shutil.copytree(DATA / "mpt/alibi4_bf16/cs20", tmp_path / "cs")
    document = yaml.safe_load((path := next(source.glob("*.yaml"))).read_text()) | {
        "runconfig": {"name": HOSTILE, "on": "no"}
    }
    path.write_text(yaml.safe_dump(document))
    assert cli("convert", source, out, "--to", "cerebras-2.1").status == 0
    assert yaml.safe_load((out / "params.yaml").read_text()) == document


class Exploit:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.system, (f"touch {self.marker}",)


def poison_hdf5(path, exploit):
    with h5py.File(path, "r+") as file:
        file.attrs["__spec__"] = pickle.dumps(exploit).hex()


def poison_chunk(path, exploit):
    torch.save(exploit, path.with_name("chunk"))
    with path.open("r+b") as file:
        file.write(path.with_name("chunk").read_bytes())


def poison_args(path, exploit):
    state = torch.load(path, weights_only=False)
    state["args"].hook = exploit
    torch.save(state, path)


def by_torch(path, exploit, **options):
    torch.save({"w": torch.ones(1), "x": exploit}, path, **options)


def by_pickle(path, exploit):
    path.write_bytes(pickle.dumps({"mega_args": exploit}))


LLAMA = "megatron/core0.16.1_llama_tp2_pp2"


@pytest.mark.parametrize(
    ("sample", "file", "poison"),
    [
        ("opt/like350m/hf", "pytorch_model.bin", by_torch),
        ("opt/like350m/hf", "pytorch_model.bin", functools.partial(by_torch, _use_new_zipfile_serialization=False)),
        (f"{LLAMA}/torch", "iter_0000001/mp_rank_00_000/model_optim_rng.pt", poison_args),
        (f"{LLAMA}/torch_dist", "iter_0000001/common.pt", poison_args),
        (f"{LLAMA}/torch_dist", "iter_0000001/.metadata", by_pickle),
        (f"{LLAMA}/torch_dist", "iter_0000001/__0_1.distcp", poison_chunk),
        ("megatron/mlm0.21.0_mixtral_pp2_ep2/torch", "iter_0000001/train_state.pt", by_torch),
        ("mega/rotary_scalenorm/original", "model_args.pkl", by_pickle),
        ("mega/rotary_scalenorm/original", "encoder_weights.pt", by_torch),
        ("mpt/alibi4_bf16/cs22", "model_to_cs-2.2.mdl", poison_hdf5),
        ("mpt/alibi4_bf16/cs22", "model_to_cs-2.2.mdl", by_torch),
    ],
)
def test_a_pickle_that_names_os_system_runs_nothing_and_is_not_passed_on(sample, file, poison, tmp_path, out, cli):
    source = shutil.copytree(DATA / sample, tmp_path / "source")
    poison(source / file, Exploit(tmp_path / "pwned"))
    options = ("--to", "megatron-dist") if sample.startswith("megatron") else ("--to", "hf")
    ran = cli("convert", source, out, *options, *(("--hf-config", DATA / LLAMA) if LLAMA in sample else ()))
    assert ran.status in (0, 2) and not (tmp_path / "pwned").exists()
    assert not any(b"pwned" in data for data in contents(out.parent).values())
