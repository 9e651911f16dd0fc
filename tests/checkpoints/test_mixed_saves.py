"""One file of a torch_dist checkpoint is from the iteration before. Real Megatron trained and saved both."""

import functools
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest

import streamconv
from tests.consumers.client import megatron_trainer
from tests.models import DATA, contents, tiny

DISTRIBUTED = "--use-distributed-optimizer"
FORMS = {
    "dp_reshardable": DISTRIBUTED,
    "fully_reshardable": f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable",
    "no optimizer": "--no-save-optim",
}
SAVED, HOUR = 1_700_000_000, 3600
pytestmark = pytest.mark.xdist_group("mixed saves")
scratch = tempfile.TemporaryDirectory(prefix="runs")


@functools.cache
def trained(form):
    """TP2 x DP2, with iterations 1 and 2."""
    folder = Path(tempfile.mkdtemp(dir=scratch.name))
    streamconv.convert(tiny("llama").path, folder / "start", to="megatron", megatron_impl="local", dtype="bf16", tp=2)
    flags = f"--ckpt-format torch_dist {FORMS[form]}"
    megatron_trainer().train(folder / "start", 4, 2, flags, folder / "run", "each", observe=False)
    return folder / "run"


def copy(form, folder, apart=0):
    """With the times of saves that are so many seconds apart. At 0 it has only the last, and times tell nothing."""
    shutil.copytree(trained(form), folder)
    for number, iteration in enumerate(sorted(folder.glob("iter_*"))):
        for path in iteration.iterdir():
            os.utime(path, (time := SAVED + number * apart + (path.name == ".metadata"), time))
    if not apart:
        shutil.rmtree(folder / "iter_0000001")
    return folder


def mix(form, run, name, time=SAVED):
    shutil.copy(trained(form) / "iter_0000001" / name, path := run / "iter_0000002" / name)
    os.utime(path, (time, time))
    return path


@pytest.mark.parametrize("rank", range(4))
def test_masters_in_other_files_give_it_away(rank, tmp_path, cli, refused):
    run = copy("dp_reshardable", tmp_path / "run")
    assert cli("plan", run, "--to", "hf").status == 0
    stray = mix("dp_reshardable", run, f"__{rank}_0.distcp")
    for options in ("--to", "hf"), ("--to", "megatron", "--weights-only"), ("--to", "megatron-dist"):
        message = refused(run, *options)
        assert "not of one save" in message and str(stray) in message
    assert "not of one save" in cli("inspect", run).out


def test_dropping_the_optimizer_converts_the_weights_as_they_are(tmp_path, out):
    mix("dp_reshardable", run := copy("dp_reshardable", tmp_path / "run"), "__0_0.distcp")
    result = streamconv.convert(run, out, to="hf", drop="*optimizer.*")
    assert any(name.startswith("optimizer.distributed.") for name in result.summary.dropped)


def test_masters_that_never_equal_their_weights_prove_nothing(tmp_path, monkeypatch):
    """As with stochastic rounding, or an order of parameters that streamconv does not know."""
    monkeypatch.setattr("streamconv.tensors.arithmetic.rounds_to", lambda *args: False)
    assert streamconv.plan(copy("dp_reshardable", tmp_path / "run"), to="hf").size


@pytest.mark.parametrize("form", ["no optimizer", "fully_reshardable"])  # which keeps a master in its weight's file
@pytest.mark.parametrize("time", [SAVED, SAVED + 62], ids=["cp -p", "cp"])
def test_the_same_file_in_the_iteration_beside_gives_it_away(form, time, tmp_path, refused):
    mix(form, run := copy(form, tmp_path / "run", apart=60), "__1_0.distcp", time)
    assert f"__1_0.distcp is the file of {run}/iter_0000001" in refused(run, "--to", "hf")


def test_two_such_files_do_not_excuse_each_other(tmp_path, refused):
    run = copy("no optimizer", tmp_path / "run", apart=60)
    for name in "__0_0.distcp", "__1_0.distcp":
        mix("no optimizer", run, name)
    assert refused(run, "--to", "hf").count("is the file of") == 2


@pytest.mark.parametrize(("hours", "when"), [(-2, "2:00:00 before"), (2, "1:59:59 after")])
def test_a_time_far_from_the_others_gives_it_away_and_touch_goes_on(hours, when, tmp_path, refused):
    stray = mix("no optimizer", run := copy("no optimizer", tmp_path / "run"), "__1_0.distcp", SAVED + hours * HOUR)
    message = refused(run, "--to", "hf")
    assert f"{stray} was written {when}" in message
    assert os.system(message.split("`")[-2]) == 0 and streamconv.plan(run, to="hf").size


def test_a_file_that_is_a_little_late_is_named(tmp_path):
    mix("no optimizer", run := copy("no optimizer", tmp_path / "run"), "__1_0.distcp", SAVED + 61)
    assert any("__1_0.distcp was written 0:01:00 after" in note for note in streamconv.plan(run, to="hf").notes)


def test_a_late_file_that_masters_vouch_for_is_a_repair(tmp_path):
    os.utime(copy("dp_reshardable", run := tmp_path / "run") / "iter_0000002/__1_0.distcp")
    assert streamconv.plan(run, to="hf").size


@pytest.mark.parametrize("seed", range(20))
def test_a_slow_copy_in_any_order_is_no_mixture(seed, tmp_path):
    run, time = copy("no optimizer", tmp_path / "run", apart=60), SAVED
    for folder in random.Random(seed).sample(sorted(run.glob("iter_*")), 2):
        for path in random.Random(seed).sample(paths := sorted(folder.iterdir()), len(paths)):
            os.utime(path, (time := time + (HOUR if path.suffix == ".distcp" else 1), time))
    assert not any("was written" in note for note in streamconv.plan(run, to="hf").notes)


def test_a_late_file_of_streamconvs_own_output_is_judged_by_the_manifest(tmp_path, out):
    streamconv.convert(trained("no optimizer"), out, to="megatron-dist")
    streamconv.convert(trained("no optimizer"), tmp_path / "earlier", to="megatron-dist", iteration=1)
    for path in (out / "iter_0000002").iterdir():
        os.utime(path, (SAVED, SAVED))
    os.utime(late := out / "iter_0000002/__1_0.distcp")  # as after a resume on the next day
    assert streamconv.plan(out, to="hf").size
    shutil.copy(tmp_path / "earlier/iter_0000001" / late.name, late)
    with pytest.raises(streamconv.RefusedError, match=r"__1_0.distcp is not the file that streamconv.json lists"):
        streamconv.plan(out, to="hf")


def test_a_file_that_is_longer_than_the_metadata_says_is_from_another_save(tmp_path, refused):
    run = shutil.copytree(DATA / "megatron/core0.16.1_llama_tp2_pp2/torch_dist", tmp_path / "run")
    path = run / "iter_0000001/__1_0.distcp"
    path.write_bytes(contents(path.parent)[path.name] + b"\x01\x02")
    assert "__1_0.distcp has 29,862 bytes where .metadata describes 29,860" in refused(run, "--to", "hf")
