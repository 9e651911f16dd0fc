"""Megatron accepts each flags file with its own defaults, before any flag that a CPU needs is added."""

import pytest

import streamconv
from streamconv.families import FAMILIES
from tests.consumers.client import ConsumerError, megatron_te_trainer
from tests.models import CONFIGS, NEWER, label, tiny, world

MODELS = [name for name in CONFIGS if name != "opt-350m"]
NEWER_MODELS = [name for name, (family, _) in NEWER.items() if FAMILIES[family].is_proved_in("megatron-dist")]
OPTIONS = [{"dtype": "bf16"}, {"megatron_impl": "local"}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in MODELS for options in OPTIONS),
        *((name, {"dtype": "bf16"}) for name in NEWER_MODELS),
        ("moonlight", {"tp": 2, "dtype": "fp16", "layer_keys": "hybrid"}),
        ("qwen2-moe", {"tp": 2, "megatron_impl": "local"}),
        ("qwen3", {"pp": 2, "vpp": 2}),
    ],
    ids=label,
)
def test_the_flags_file_launches_with_megatrons_defaults(name, options, out):
    streamconv.convert(tiny(name).path, out, to="megatron-dist", **options)
    megatron_te_trainer().launch(out, world(options))


@pytest.mark.parametrize(
    ("name", "impl", "flag", "problem"),
    [
        ("moonlight", "te", "--no-rope-fusion", "only works with YARN"),
        ("llama", "local", "--no-persist-layer-norm", "persist_layer_norm not supported"),
    ],
)
def test_without_a_flag_that_undoes_a_default_that_check_fails(name, impl, flag, problem, out):
    streamconv.convert(tiny(name).path, out, to="megatron-dist", megatron_impl=impl)
    flags = out / "megatron_flags.sh"
    flags.write_text(flags.read_text().replace(flag, ""))
    with pytest.raises(ConsumerError, match=problem):
        megatron_te_trainer().launch(out, 1)
