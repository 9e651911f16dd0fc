"""Every option of real Megatron-LM: an export has the logits of the model that it builds, or is refused by name."""

import functools
import itertools
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import streamconv
from streamconv.blocks import moe
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.checkpoints.megatron.inert_args import COPIED, INERT, INERT_PREFIXES
from streamconv.checkpoints.megatron.pinned_args import EXTRAS, ONLY
from streamconv.checkpoints.megatron.run_config import IN_RUN_CONFIG
from streamconv.checkpoints.megatron.saved_args import RENAMED
from streamconv.model.block import shipped_kinds
from streamconv.model.ignoring import IgnoredSettings
from tests.checkpoints.megatron_flips import DENSE, FLIPS, GPT, LATENT, MOE, NOISY, NOT_RUNNABLE, WITH, YARN
from tests.consumers.client import ConsumerError, consumer, megatron_te_trainer, megatron_trainer
from tests.models import DATA, config_of, edit_weights, logits_of

IDS = np.random.RandomState(0).randint(101, size=(2, 24))
# The model's config reads some of these under another name, and some not at all though they seem to shape the model.
MODEL_GROUPS = ("network size", "moe", "mla", "wide residual", "heterogeneous architecture")
SHARES = 8
SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 48, "vocab_size": 100}
SIZES |= {"max_position_embeddings": 64}
# The args that turn on the block that reads an option.
SPARSE_ATTENTION = {"experimental_attention_variant": "dsa"}
BLOCK_OF = dict.fromkeys(("dsa_fwd_use_dense_attn", "dsa_indexer_mode"), SPARSE_ATTENTION)
BLOCK_OF |= {"moe_use_norm_before_up_proj": {"num_experts": 4}}


def megatron(impl="local"):
    return consumer("megatron_cpu.te_options" if impl == "te" else "megatron_cpu.options", "megatron-0.21.0")


def saved(folder, flags, impl="local"):
    """Has Megatron save the model for these flags, and returns its logits for the real tokens."""
    shutil.rmtree(folder, ignore_errors=True)
    if impl == "local":
        flags = f"--transformer-impl local {flags}"
    return megatron(impl).save(folder, flags, IDS)[..., :101]


def gap(left, right):
    return float(np.nan_to_num(np.abs(left[..., :101] - right[..., :101]), nan=np.inf).max())


def is_inert(key):
    return key in INERT or any(key in kind.INERT_ARGS for kind in shipped_kinds()) or key.startswith(INERT_PREFIXES)


def names_of(key):
    """The words that a message may have for an arg: its own name, and that of each setting that it is read into."""
    key = RENAMED.get(key, key)
    dialect = dialect_of({"num_experts": 4}, ())
    return {key, *(field for field in dialect.settings if key in dialect.keys_of(field))}


@functools.cache
def model_options():
    options = megatron().options()
    with tempfile.TemporaryDirectory() as folder:
        read = {key for base in (GPT, YARN, LATENT) for key in megatron().read_by_the_model_config(Path(folder), base)}
    read |= set(megatron().config_fields())
    return {key: option for key, option in options.items() if key in read or option["group"] in MODEL_GROUPS}


def flips_of(key, option):
    """Yields each way to change an option: its name in NOT_RUNNABLE, the flags before, and the flags after."""
    usual = LATENT if option["group"] == "mla" else MOE if "moe" in key or "expert" in key else DENSE
    for base in WITH.get(key, [usual]):
        for switch in option["switches"]:
            yield key, base, base.replace(switch, "") if switch in base.split() else f"{base} {switch}"
        if option["flag"]:
            for value in values_of(key, option, base.split()):
                yield f"{key}={value}" if option["choices"] else key, base, f"{base} {option['flag']} {value}"


def values_of(key, option, base):
    if key in FLIPS:
        return FLIPS[key]
    before = dict(itertools.pairwise(base)).get(option["flag"], option["default"])
    if option["choices"]:
        return [choice for choice in option["choices"] if str(choice) != str(before)]
    if option["type"] == "int":
        return [2 * int(before or 1)]
    assert option["type"] == "float", f"{key} needs a value in FLIPS"
    return [float(before or 1) / 2]


@functools.cache
def logits_before(flags, impl):
    with tempfile.TemporaryDirectory() as folder:
        return saved(Path(folder, "run"), flags, impl)


def without_prediction_layers(tensors):
    return {name: tensor for name, tensor in tensors.items() if not re.search(r"layers\.[2-9]\.", name)}


def fault_of(key, name, before, after, folder):
    """What is wrong with the export of the model for the flags `after`, or None."""
    errors = []
    for impl in "local", "te":
        try:
            logits = saved(folder / "run", after.replace("{folder}", str(folder)), impl)
            break
        except ConsumerError as error:
            errors.append(str(error).strip().splitlines()[-1][:170])
    else:
        return None if NOT_RUNNABLE & {key, name} else f"Megatron cannot run it: {errors}"
    if NOT_RUNNABLE & {key, name}:
        return "Megatron runs it, so take it out of NOT_RUNNABLE"
    shutil.rmtree(folder / "out", ignore_errors=True)
    try:
        notes = streamconv.convert(folder / "run", folder / "out", to="hf").summary.notes
    except streamconv.RefusedError as error:
        message = str(error).replace(str(folder), "")
        if is_inert(key):
            return f"it is inert, and refused: {message}"
        if "settings that streamconv does not know" in message or "Are they of one save" in message:
            return f"it is refused by mistake: {message}"
        return None if names_of(key) & set(re.findall(r"\w+", message)) else f"the refusal does not name it: {message}"
    if unknown := [note for note in notes if "does not know" in note]:
        return unknown[0]
    if key in NOISY:
        return None if any(key in note for note in notes) else "no note names it"
    if config_of(folder / "out").get("num_nextn_predict_layers"):  # transformers does not build them
        edit_weights(folder / "out", without_prediction_layers)
    most = 0.25 if {"--bf16", "--fp16"} & set(after.split()) else 1e-4  # the two GELUs are under 1e-3 apart
    if (found := gap(logits_of(folder / "out", IDS), logits)) > most:
        return f"the export's logits are off by {found:.2g}"
    if is_inert(key) and (found := gap(logits_before(before, impl), logits)) > most:
        return f"it is inert, and moves Megatron's logits by {found:.2g}"
    return None


@pytest.mark.parametrize("model", [{}, {"num_experts": 4}, {"multi_latent_attention": True}], ids=str)
def test_every_key_of_the_parser_and_of_the_model_config_is_in_a_class(model):
    keys = {*megatron().options(), *(IN_RUN_CONFIG.get(field, field) for field in megatron().config_fields())}
    dialect = dialect_of(SIZES | model, ())
    for key in sorted(keys - {*dialect.keys}):
        assert not dialect.account_for(SIZES | model | {key: 1}, "the args", IgnoredSettings()).unknown


def test_no_key_is_in_two_classes():
    dialects = [dialect_of(model, ()) for model in ({"num_experts": 4}, {"multi_latent_attention": True})]
    mapped = {key for dialect in dialects for field in dialect.settings for key in dialect.keys_of(field)}
    classes = [*mapped, *COPIED, *ONLY, *EXTRAS, *moe.EXTRAS, moe.BALANCING]
    assert [key for key in classes if is_inert(key) or classes.count(key) > 1] == []


def test_the_tables_name_only_options_that_are_flipped():
    options = model_options()
    flips = {name for key, option in options.items() for name, _, _ in flips_of(key, option)}
    assert {*WITH, *FLIPS, *NOISY} - set(options) == NOT_RUNNABLE - {*options, *flips} == set()


def test_an_option_that_cannot_be_run_is_inert_or_refused_by_name():
    for key, _, choice in (name.partition("=") for name in NOT_RUNNABLE):
        if not is_inert(key):
            args = SIZES | BLOCK_OF.get(key, {}) | {key: choice or 1}
            with pytest.raises(streamconv.RefusedError, match=f"{key} is "):
                dialect_of(args, ()).read(args, "the args")


@pytest.mark.parametrize("share", range(SHARES))
def test_an_export_follows_each_option_or_is_refused_by_name(share, tmp_path):
    faults = []
    for key, option in sorted(model_options().items())[share::SHARES]:
        flips = list(flips_of(key, option))
        assert flips, f"{key} has no other value"
        for name, before, after in flips:
            if fault := fault_of(key, name, before, after, tmp_path):
                faults.append(f"{name}: {fault}")
    assert not faults, "\n".join(faults)


ARITHMETIC = (*EXTRAS, *moe.EXTRAS, moe.BALANCING, "rotary_percent", "no_rope_freq", "apply_layernorm_1p")
ARITHMETIC += ("activation_func_clamp_value", "glu_linear_offset")


@pytest.mark.parametrize("key", [key for key in ARITHMETIC if key != "spec"])
def test_a_reshard_keeps_arithmetic_that_changes_no_tensor(key, tmp_path, out):
    in_parser = {new: old for old, new in RENAMED.items()}.get(key, key)
    option = model_options()[in_parser] | ({"choices": ["sinkhorn"]} if key == moe.BALANCING else {})
    _, before, after = next(flips_of(in_parser, option))
    impl = "te" if key in ("apply_layernorm_1p", "qk_l2_norm") else "local"  # the local layers lack these two
    logits = saved(tmp_path / "run", after, impl)
    assert gap(logits, logits_before(before, impl)) > 1e-2
    streamconv.convert(tmp_path / "run", out, to="megatron")
    trainer = megatron_te_trainer() if impl == "te" else megatron_trainer()
    (resharded,) = trainer.logits(out, IDS, 1)
    if key.startswith("moe_router_force_"):  # each run draws other random numbers
        assert gap(resharded, logits_before(before, impl)) > 1e-2
    else:
        assert gap(resharded, logits) < 1e-4


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (YARN, "yarn"),
        (f"{YARN} --rotary-scaling-factor 1 --rotary-seq-len-interpolation-factor 2", None),
        (f"{DENSE} --rotary-seq-len-interpolation-factor 1", None),
        (f"{DENSE} --rotary-seq-len-interpolation-factor 1 --use-rope-scaling", "llama3"),
    ],
    ids=["yarn", "yarn at factor 1", "interpolation by 1", "interpolation by 1 and llama3"],
)
def test_an_export_has_the_rope_that_megatron_builds(flags, kind, tmp_path, out):
    logits = saved(tmp_path / "run", f"{flags} --ckpt-format torch_dist")
    assert list(tmp_path.glob("run/*/run_config.yaml"))
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert (config_of(out)["rope_scaling"] or {}).get("rope_type") == kind
    assert gap(logits_of(out, IDS), logits) < 1e-4
    streamconv.convert(tmp_path / "run", tmp_path / "resharded", to="megatron")
    assert gap(megatron_trainer().logits(tmp_path / "resharded", IDS, 1)[0], logits) < 1e-4
    assert streamconv.diff(tmp_path / "resharded", out).same


def test_openai_gelu_is_not_what_megatron_core_computes(tmp_path, out):
    logits = saved(tmp_path / "run", f"{GPT} --openai-gelu --no-bias-gelu-fusion")
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert config_of(out)["activation_function"] == "gelu" and gap(logits_of(out, IDS), logits) < 2e-5


@pytest.mark.parametrize("impl", ["local", "te"])
def test_no_flag_gives_latent_norms_the_epsilon_of_transformers_so_both_directions_say_so(impl, tmp_path, out):
    flags = f"{LATENT} --norm-epsilon 1e-2"
    logits = saved(tmp_path / "run", f"{flags} --attention-latent-norm-epsilon 1e-6", impl)
    assert gap(logits, logits_before(flags, impl)) == 0
    exported = streamconv.convert(tmp_path / "run", out, to="hf").summary
    assert gap(logits_of(out, IDS), logits) > 1e-3
    for summary in exported, streamconv.plan(out, to="megatron"):
        assert any("latent norms use the epsilon 0.01" in note for note in summary.notes)


def test_latent_norms_with_the_epsilon_of_transformers_need_no_note(tmp_path, out):
    saved(tmp_path / "run", LATENT)
    exported = streamconv.convert(tmp_path / "run", out, to="hf").summary
    assert not [note for note in (*exported.notes, *streamconv.plan(out, to="megatron").notes) if "epsilon" in note]


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-dist"])
@pytest.mark.parametrize("flags", [GPT, YARN, MOE, LATENT], ids=["gpt", "yarn", "moe", "latent"])
def test_an_ordinary_run_and_its_reshard_have_no_unknown_setting(flags, to, tmp_path, out):
    saved(tmp_path / "run", flags)
    notes = streamconv.convert(tmp_path / "run", out, to=to).summary.notes + streamconv.plan(out, to="hf").notes
    assert not [note for note in notes if "does not know" in note]


def test_the_saves_of_older_releases_have_no_unknown_setting():
    runs = [
        path.parent
        for path in DATA.rglob("latest_checkpointed_iteration.txt")
        if not re.search("killed|lora", str(path))
    ]
    assert len(runs) > 8
    for run in runs:
        assert "does not know" not in str(streamconv.inspect(run)), run
