"""The flags that change Adam's parameter groups: real Megatron trains with them, and carries on after a reshard."""

import pytest

import streamconv
from tests.consumers.client import ConsumerError, megatron_trainer
from tests.runs import assert_carries_on, resume, run

DECOUPLED = "--decoupled-lr 3e-2 --decoupled-min-lr 2e-3"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3", "--apply-wd-to-qk-layernorm --embedding-init-method-std 0.1"),
        ("deepseek", "--apply-wd-to-qk-layernorm"),
        ("qwen3", "--apply-wd-to-qk-layernorm --rmsnorm-weight-decay-mult 0.5"),
        ("qwen2", "--rmsnorm-weight-decay-mult 0 --decoupled-lr 1e-2 --decoupled-min-lr 0"),  # at the rate of the rest
    ],
)
def test_nameless_members_are_found_in_their_groups(name, flags, out):
    source, saved, later = run(name, "per-rank plain", "fp32", 2, flags, pp=2)
    assert_carries_on(saved, later, *resume(source, out, 1, flags, pp=1), tolerance=1e-5)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("form", ["per-rank plain", "dp_reshardable"])
def test_experts_take_only_their_own_groups_to_another_expert_parallel_size(form, before, after, out):
    flags = f"{DECOUPLED} --rmsnorm-weight-decay-mult 0.5"
    source, saved, later = run("qwen2-moe", form, "fp32", before, flags, ep=before)
    assert_carries_on(saved, later, *resume(source, out, after, flags, ep=after), tolerance=1e-5)


@pytest.mark.parametrize("flags", ["--rmsnorm-weight-decay-mult 1", "--decoupled-lr 1e-2"])
def test_groups_that_megatron_cannot_load_from_its_own_save_are_refused(flags, out):
    source = run("qwen3", "per-rank plain", "fp32", 1, flags)[0]
    with pytest.raises(ConsumerError, match="parameter group that doesn't match"):
        megatron_trainer().train(source.parent / "start", 1, 1, f"{flags} --load {source}")
    with pytest.raises(streamconv.RefusedError, match=f"{flags.split()[0]} .*cannot tell apart.*--weights-only"):
        streamconv.convert(source, out, to="megatron-dist")
