"""DeepSeek-V4: its three sets of names, its prediction layer, its release, and its training."""

import json

import numpy as np
import pytest
import torch
import transformers

import streamconv
from streamconv.checkpoints.megatron.args_account import dialect_of
from streamconv.families.deepseek_v4 import DEEPSEEK_V4
from streamconv.model.rules import Rule
from tests.consumers.client import ConsumerError, consumer, megatron_bridge, megatron_te_trainer
from tests.eager import same_bits
from tests.models import build, config_of, edit_weights, label, logits_of, tiny, weights, world
from tests.runs import BUCKETS, FORMS, SAVED_AFTER, assert_carries_on
from tests.sources import save_tokenizer

NAME, FAR = "deepseek-v4", 1e-2
TABLE = "layers.0.ffn.gate.tid2eid"
SWAPPED_SCALES = tuple(f"moe_streams.{part}_scale" for part in ("write", "read", "mix"))


def gap(checkpoint, layout=None, more=""):
    return tiny(NAME).gap(megatron_te_trainer().logits(checkpoint, tiny(NAME).ids, world(layout or {}), more))


@pytest.mark.parametrize(
    "ending",
    [
        "0.attn.attn_sink",
        "2.attn.compressor.ape",
        "1.attn.indexer.weights_proj.weight",
        "hc_head_base",
        "tid2eid",
    ],
)
def test_the_logits_show_rows_in_another_order(ending, tmp_path, out):
    source = tiny(NAME).copy(tmp_path / "source")
    edit_weights(source, lambda tensors: {k: t.flip(0) if k.endswith(ending) else t for k, t in tensors.items()})
    streamconv.convert(source, out, to="megatron")
    assert gap(out) > FAR


def test_the_logits_show_a_connections_scales_in_another_order(out):
    family = DEEPSEEK_V4.variant(layer={SWAPPED_SCALES: Rule("hc_ffn_scale", bare=True)})
    streamconv.convert(tiny(NAME).path, out, to="megatron", family=family, ignore_setting=["*"])
    assert gap(out) > FAR


@pytest.mark.parametrize("is_renamed", [True, False], ids=["as saved", "as in memory"])
def test_the_names_of_transformers_are_copied_and_become_the_released_ones(is_renamed, tmp_path, out):
    build(NAME).save_pretrained(source := tmp_path / "source", save_original_format=is_renamed)
    assert weights(source).keys() != weights(tiny(NAME).path).keys()
    streamconv.convert(source, tmp_path / "copy", to="hf")
    assert same_bits(weights(tmp_path / "copy"), weights(source))
    streamconv.convert(source, tmp_path / "run", to="megatron")
    streamconv.convert(tmp_path / "run", out, to="hf")
    assert same_bits(weights(out), weights(tiny(NAME).path))


def test_names_that_no_form_has_are_still_copied(tmp_path, out):
    source = tiny(NAME).copy(tmp_path / "source", num_nextn_predict_layers=1)
    edit_weights(source, lambda tensors: {name.replace(".ffn.", ".moe."): t for name, t in tensors.items()})
    streamconv.convert(source, out, to="hf")
    assert same_bits(weights(out), weights(source)) and config_of(out) == config_of(source)


def as_released(folder):
    """With the release's keys, an fp8 weight, and an expert in pairs of fp4."""
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    tiny(NAME).copy(folder, quantization_config=scheme, expert_dtype="fp4")

    def quantise(tensors):
        dense, expert = "layers.0.attn.wkv", "layers.0.ffn.experts.0.w1"
        tensors[f"{dense}.weight"] = tensors[f"{dense}.weight"].to(torch.float8_e4m3fn)
        tensors[f"{expert}.weight"] = torch.ones(28, 20, dtype=torch.int8)
        for module, shape in (dense, (1, 1)), (expert, (28, 2)):
            tensors[f"{module}.scale"] = torch.full(shape, 127, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    edit_weights(folder, quantise)
    return folder


def test_the_quantised_release_is_copied_and_otherwise_refused_by_name(refused, tmp_path):
    source = as_released(tmp_path / "source")
    streamconv.convert(source, tmp_path / "copy", to="hf")
    assert same_bits(weights(tmp_path / "copy"), weights(source))
    assert config_of(tmp_path / "copy") == config_of(source)
    for options in "--to megatron-bridge", "--to megatron --dtype bf16", "--to hf --dtype bf16":
        assert "fp4 experts" in refused(source, *options.split())


def test_the_keys_of_the_release_say_what_those_of_transformers_do():
    released = {"compress_ratios": [0, 0, 4, 128, 0], "num_hidden_layers": 4, "num_hash_layers": 2}
    released |= {"qk_rope_head_dim": 32, "rope_scaling": {"type": "yarn", "factor": 16, "beta_slow": 2}}
    saved = transformers.DeepseekV4Config(**json.loads(json.dumps(released))).to_dict()
    arch = DEEPSEEK_V4.dialect.read(released, "")
    assert "compress_ratios" not in saved and arch == DEEPSEEK_V4.dialect.read(saved, "")
    assert (arch.compress_ratios, arch.hash_layers, arch.rotated_dim) == ((0, 0, 4, 128), 2, 32)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("--to megatron --tp 2", "Give --tp 1"),
        ("--to megatron-dist --layer-keys separate", "Give --layer-keys hybrid"),
        ("--to megatron-dist --megatron-impl local", "--megatron-impl te. Give that."),
        ("--to megatron --experts sequential", "--experts grouped. Give that."),
        ("--to megatron --extra-vocab 3", "table of experts"),
        ("--to megatron-bridge --pp-layout E|ttttL", "so that it has at least 1"),
    ],
)
def test_what_megatron_cannot_build_is_refused_with_the_cure(options, cure, refused):
    assert cure in refused(tiny(NAME).path, *options.split())


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_megatron_fails_on_a_tokenizer_of_another_size_as_the_note_says(to, out):
    assert "a tokenizer of exactly 101" in " ".join(streamconv.convert(tiny(NAME).path, out, to=to).summary.notes)
    with pytest.raises(ConsumerError, match="tid2eid"):
        gap(out, more="--vocab-size 99")


def test_a_table_that_int32_cannot_hold_fails(tmp_path, out):
    source = tiny(NAME).copy(tmp_path / "source")
    edit_weights(source, lambda tensors: tensors | {TABLE: tensors[TABLE] + (1 << 32)})
    with pytest.raises(streamconv.StreamconvError, match="int32"):
        streamconv.convert(source, out, to="megatron")


PLAIN = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 48, "vocab_size": 100}
PLAIN |= {"max_position_embeddings": 64, "num_experts": 4}
ATTENTION = {"experimental_attention_variant": "dsv4_hybrid", "csa_compress_ratios": [0, 0], "qk_layernorm": True}
ATTENTION |= {"csa_compress_rotary_base": 10.0, "rotary_scaling_factor": 1.0, "q_lora_rank": 8}
WHOLE = ATTENTION | {"enable_mhc_connections": True}


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ({"enable_mhc_connections": True}, "enable_mhc_connections"),
        ({"moe_num_hash_layers": 1}, "moe_num_hash_layers"),
        (ATTENTION, "dsv4_hybrid"),
        (WHOLE | {"qk_layernorm": False}, "qk_layernorm"),
        (WHOLE | {"csa_dense_mode": True}, "csa_dense_mode"),
        (WHOLE | {"rotary_percent": 0.5}, "rotary_percent"),
        (WHOLE | {"mhc_learned_output_contract": False}, "mhc_learned_output_contract"),
    ],
)
def test_its_args_are_refused_for_a_model_that_no_blocks_cover(args, name):
    dialect_of(PLAIN | WHOLE, ()).read(PLAIN | WHOLE, "the args")
    with pytest.raises(streamconv.RefusedError, match=name):
        dialect_of(PLAIN | args, ()).read(PLAIN | args, "the args")


def test_a_run_with_the_streams_epsilon_outside_the_root_is_kept_and_exported_only_on_request(refused, tmp_path):
    key, run = "mhc_norm_eps_inside_sqrt", tmp_path / "run"
    streamconv.convert(tiny(NAME).path, run, to="megatron-bridge")
    file = run / "iter_0000000/run_config.yaml"
    file.write_text(file.read_text().replace(f"{key}: true", f"{key}: false"))
    assert f"--ignore-setting {key}" in refused(run, "--to", "hf")
    (run / "config.json").unlink()
    assert f"--ignore-setting {key}" in refused(run, "--to", "hf")
    streamconv.convert(run, tmp_path / "hf", to="hf", ignore_setting=[key])
    streamconv.convert(run, tmp_path / "other", to="megatron")
    assert key.replace("_", "-") not in (tmp_path / "other/megatron_flags.sh").read_text()


def with_prediction(folder):
    """The prediction layer is like the first, with the router of the last."""
    generator = torch.Generator().manual_seed(1)

    def add(tensors):
        own = {key.removeprefix("layers.0."): t for key, t in tensors.items() if key.startswith("layers.0.")}
        own |= {key: t for key, t in tensors.items() if key.startswith("hc_head")}
        own["ffn.gate.bias"] = tensors["layers.3.ffn.gate.bias"]
        del own["ffn.gate.tid2eid"]
        own = {key: 0.9 * t.flip(-1) for key, t in own.items()}
        own |= {f"{norm}.weight": torch.rand(40, generator=generator) for norm in ("enorm", "hnorm", "norm")}
        own |= {f"{side}_proj.weight": torch.rand(40, 40, generator=generator) - 0.5 for side in "eh"}
        tensors |= {f"mtp.0.{key}": tensor for key, tensor in own.items()}

    edit_weights(tiny(NAME).copy(folder, num_nextn_predict_layers=1), add)
    return folder


@torch.no_grad()
def predicted_in_transformers(source, scratch):
    """The streams and the next token's embedding are projected and added, and go through a model of one layer."""
    own = {key.removeprefix("mtp.0."): t for key, t in weights(source).items() if key.startswith("mtp.0.")}
    ids, load = torch.from_numpy(tiny(NAME).ids), transformers.AutoModelForCausalLM.from_pretrained

    def projected(values, side):
        gain = own.pop(f"{side}norm.weight")
        return torch.nn.functional.rms_norm(values, (40,), gain, 1e-6) @ own.pop(f"{side}_proj.weight").T

    model, streams = load(tiny(NAME).path, attn_implementation="eager").model, []
    model.hc_head.register_forward_pre_hook(lambda module, inputs: streams.append(inputs[0]))
    model(ids)
    following = model.embed_tokens(ids[:, 1:])
    joined = projected(streams[0][:, :-1], "h") + projected(following, "e")[:, :, None]

    layer = {key if key.startswith(("hc_head", "norm")) else f"layers.0.{key}": t for key, t in own.items()}
    tiny(NAME).copy(scratch, num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    edit_weights(scratch, lambda tensors: {key: tensors[key] for key in ("embed.weight", "head.weight")} | layer)
    alone = load(scratch, attn_implementation="eager").model
    alone.layers[0].register_forward_pre_hook(lambda module, inputs: (joined,))
    return alone(inputs_embeds=following).last_hidden_state.numpy()


def test_megatrons_prediction_equals_one_made_of_the_modules_of_transformers(tmp_path, out):
    source = with_prediction(tmp_path / "source")
    expected = predicted_in_transformers(source, tmp_path / "alone")

    def gap_of_prediction():
        streamconv.convert(source, out, to="megatron", overwrite=True)
        return abs(megatron_te_trainer().predicted(out, tiny(NAME).ids)[:, :-1] - expected).max()

    assert gap_of_prediction() < 1e-3
    first, second = (f"mtp.0.{side}_proj.weight" for side in "eh")
    edit_weights(source, lambda tensors: tensors | {first: tensors[second], second: tensors[first]})
    assert gap_of_prediction() > FAR


def test_bridges_own_import_of_the_prediction_layer_is_ours_and_comes_back(tmp_path, out):
    source = save_tokenizer(with_prediction(tmp_path / "source"))
    megatron_bridge().import_ckpt(source, tmp_path / "theirs")
    streamconv.convert(source, out, to="megatron-bridge", pp=2)
    assert streamconv.diff(tmp_path / "theirs", out).same
    assert tiny(NAME).gap(megatron_bridge().logits(out / "iter_0000000", tiny(NAME).ids, 2)) < 1e-3
    streamconv.convert(tmp_path / "theirs", tmp_path / "run", to="megatron", pp=2, ep=2)
    assert "--moe-flex-dispatcher-backend hybridep" in (tmp_path / "run/megatron_flags.sh").read_text()
    assert gap(tmp_path / "run", {"pp": 2, "ep": 2}, "--moe-token-dispatcher-type alltoall") < 1e-3
    streamconv.convert(tmp_path / "run", tmp_path / "back", to="hf")
    assert same_bits(weights(tmp_path / "back"), weights(source))


def test_a_run_that_megatron_saved_reshards_and_exports_without_a_config(tmp_path, out):
    ids, start, saved = tiny(NAME).ids, tmp_path / "start", tmp_path / "run"
    streamconv.convert(tiny(NAME).path, start, to="megatron", pp=2)
    expected = megatron_te_trainer().save_random(start, saved, ids, 2)[..., :101]
    assert "does not know" not in str(streamconv.inspect(saved))
    streamconv.convert(saved, out, to="megatron-bridge", pp=1, ep=2)
    (found, *_) = megatron_bridge().logits(out / "iter_0000007", ids, 2)
    assert np.abs(found[..., :101] - expected).max() < 1e-3
    streamconv.convert(saved, tmp_path / "hf", to="hf")
    assert config_of(tmp_path / "hf")["compress_ratios"] == [0, 4, 128, 4]
    assert np.abs(logits_of(tmp_path / "hf", ids)[..., :101] - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("form", "dtype", "has_batched_linear", "before", "after"),
    [
        ("dp_reshardable", "fp32", False, {"ep": 2}, {"ep": 1, "pp": 2}),
        ("dp_reshardable", "bf16", False, {"pp": 2}, {"ep": 2, "pp": 1}),
        ("dp_reshardable", "bf16", True, {}, {}),
        ("per-rank distributed", "bf16", True, {}, {}),
        ("per-rank plain", "bf16", True, {}, {}),
        ("torch_dist plain", "bf16", False, {}, {}),
        ("fully_reshardable", "bf16", False, {}, {}),
    ],
    ids=label,
)
def test_training_goes_on_after_a_reshard(form, dtype, has_batched_linear, before, after, tmp_path, out):
    """In bf16 some parameters stay fp32, and Transformer Engine's release decides where one other is created."""
    trainer = megatron_te_trainer()
    if has_batched_linear:
        trainer = consumer("megatron_cpu.te_trainer", "megatron-0.21.0", TE_HAS_BATCHED_LINEAR="1")
    start, run = tmp_path / "start", tmp_path / "run"
    streamconv.convert(with_prediction(tmp_path / "source"), start, to="megatron", dtype=dtype, **before)
    # Buckets that overlap need a gradient for every parameter, and so a whole summary and the indexers' loss.
    batches = f"--global-batch-size {world(before)} --seq-length {132 if BUCKETS in FORMS[form] else 32}"
    flags = f"{FORMS[form]} {batches} --dsa-indexer-loss-coeff 0.01"
    *_, saved, later = trainer.train(start, world(before), SAVED_AFTER + 1, flags, run, SAVED_AFTER)
    streamconv.convert(run, out, to="megatron-dist", **after)
    loaded, stepped = trainer.train(out, world(after), 1, batches)
    # The first connection mixes equal streams, so its gradient is rounding error, which Adam scales up.
    later = {name: value for name, value in later.items() if "decoder.layers.0.hyper_connection" not in name}
    is_same_arithmetic = dtype == "fp32" or before == after
    assert_carries_on(saved, later if is_same_arithmetic else {}, loaded, stepped, tolerance=1e-3)


@pytest.mark.parametrize("options", [{"to": "hf"}, {"to": "megatron", "pp": 2}], ids=label)
def test_the_count_of_prediction_layers_follows_a_drop(options, tmp_path, out):
    streamconv.convert(with_prediction(tmp_path / "source"), tmp_path / "first", **options)
    streamconv.convert(tmp_path / "first", out, to="hf", drop=["*mtp.*"])
    assert same_bits(weights(out), weights(tiny(NAME).path))
    assert config_of(out)["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("to", ["hf", "megatron-dist"])
def test_plain_weights_lose_every_part_of_the_releases_scheme(to, tmp_path, out):
    release = tiny(NAME).copy(tmp_path / "release", quantization_config={"quant_method": "fp8"}, expert_dtype="fp4")
    streamconv.convert(tiny(NAME).path, tmp_path / "trained", to=to)
    streamconv.convert(tmp_path / "trained", out, to="hf", hf_config=release)
    assert not config_of(out).keys() & {"quantization_config", "expert_dtype"}
