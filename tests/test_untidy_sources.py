"""Checkpoints as people really have them: the clean result, or a message that names the cause."""

import collections
import json
import os
import zipfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import streamconv
from tests.eager import same_bits
from tests.models import build, config_of, contents, edit_config, resave, tiny, weights

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
UP, HEAD, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "lm_head.weight", "model.embed_tokens.weight"
TARGETS = [("--to", "megatron", "--tp", 2, "--pp", 2), ("--to", "hf")]


@pytest.fixture
def source(tmp_path):
    """A tied Llama in three shards."""
    streamconv.convert(tiny("llama3").path, folder := tmp_path / "source", to="hf", max_shard_size="80kB")
    (folder / "streamconv.json").unlink()
    assert (folder / SHARD).exists()
    return folder


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def renamed(change):
    return lambda folder: resave(folder, lambda state: {change(name): tensor for name, tensor in state.items()})


def as_bin(change=dict, **options):
    return lambda folder: resave(folder, change, "pytorch_model.bin", **options)


def as_hub_cache(folder):
    blobs, snapshot = folder.parent / "repo/blobs", folder.parent / "repo/snapshots/abc"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for n, path in enumerate(list(folder.iterdir())):
        path.rename(blobs / str(n))
        (snapshot / path.name).symlink_to(f"../../blobs/{n}")
    return snapshot


def with_odd_shard_names(folder):
    names = {
        path.name: new
        for path, new in zip(sorted(folder.glob("model-*")), ["z.safetensors-1-of-9", "part two", "a.txt"], strict=True)
    }
    for old, new in names.items():
        (folder / old).rename(folder / new)
    edit_index(folder, lambda listed: listed.update({key: names[shard] for key, shard in listed.items()}))
    return folder


def as_sharded_bin(folder):
    listed = {}
    for n, names in enumerate([list(weights(folder))[::2], list(weights(folder))[1::2]], 1):
        torch.save(
            {name: weights(folder)[name] for name in names}, folder / (shard := f"pytorch_model-{n:05d}-of-00002.bin")
        )
        listed |= dict.fromkeys(names, shard)
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": listed}))
    return folder


def beside(name):
    def add(folder):
        (torch.save if name.endswith(".bin") else save_file)({"tok_embeddings.weight": torch.ones(2)}, folder / name)
        return folder

    return add


def as_views(state):
    """Of one storage, at offsets, and the matrices column by column."""
    flat, start, views = torch.cat([torch.ones(3), *(t.t().flatten() for t in state.values())]), 3, {}
    for name, tensor in state.items():
        views[name] = flat[start : (start := start + tensor.numel())].view(tensor.t().shape).t()
    return views


def read_only(folder):
    for path in *folder.iterdir(), folder:
        path.chmod(0o555)
    return folder


def configured(**changes):
    return lambda folder: edit_config(folder, **changes) or folder


def in_the_older_spelling(folder):
    rope = config_of(folder)["rope_parameters"]
    scaling = {"type" if key == "rope_type" else key: value for key, value in rope.items() if key != "rope_theta"}
    edit_config(
        folder,
        rope_parameters=...,
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling,
        dtype=...,
        torch_dtype="float32",
    )
    return folder


UNTIDY = {
    "a hub cache of symlinks": as_hub_cache,
    "shards with any names": with_odd_shard_names,
    "a .bin beside safetensors": beside("pytorch_model.bin"),
    "consolidated.safetensors beside the shards": beside("consolidated.safetensors"),
    "the path of the index": lambda folder: folder / INDEX,
    "the path of the single file": lambda folder: resave(folder) / "model.safetensors",
    "the path of a file in a hub cache": lambda folder: as_hub_cache(folder) / INDEX,
    "spaces and accents": lambda folder: folder.rename(folder.with_name("mon modèle [v2] 100%")),
    "read-only": read_only,
    "a trailing slash": lambda folder: f"{folder}/",
    "a tilde": lambda folder: "~/source",
    "wrappers in front": renamed(lambda name: f"module._orig_mod.{name}"),
    "wrappers in the middle": renamed(
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.module.mlp._orig_mod.")
    ),
    "a .bin": as_bin(collections.OrderedDict),
    "a sharded .bin": as_sharded_bin,
    "parameters in protocol 4": as_bin(
        lambda state: {k: torch.nn.Parameter(t) for k, t in state.items()}, pickle_protocol=4
    ),
    "under state_dict": as_bin(lambda state: {"epoch": 3, "state_dict": state}),
    "under model": as_bin(lambda state: {"model": state, "optimizer": {"state": {0: torch.ones(1)}}}),
    "the old format": as_bin(_use_new_zipfile_serialization=False),
    "views": as_bin(as_views),
    "views in the old format": as_bin(as_views, _use_new_zipfile_serialization=False),
    "a stale inv_freq": lambda folder: resave(
        folder, lambda s: s | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}
    ),
    "a tied head as a second name": as_bin(lambda state: state | {HEAD: state[EMBEDDING]}),
    "a tied head stored anyway": lambda folder: resave(folder, lambda state: state | {HEAD: state[EMBEDDING].clone()}),
    "a base model's names": renamed(lambda name: name.removeprefix("model.")),
    "fields left to their defaults": configured(hidden_act=..., attention_bias=..., mlp_bias=..., architectures=...),
    "the spelling of transformers 4": in_the_older_spelling,
    "a config with a BOM": lambda folder: (
        (p := folder / "config.json").write_text(p.read_text(), "utf-8-sig") and folder
    ),
}


@pytest.mark.parametrize("untidy", UNTIDY)
def test_it_converts_as_a_clean_checkpoint_does(untidy, source, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    location = UNTIDY[untidy](source)
    assert cli("convert", tiny("llama3").path, tmp_path / "clean", *TARGETS[0]).status == 0
    for n, target in enumerate(TARGETS):
        ran = cli("convert", location, tmp_path / f"out {n}", *target)
        assert ran.status == 0 and streamconv.diff(tmp_path / f"out {n}", tiny("llama3").path).same, ran
    assert contents(tmp_path / "out 0/release") == contents(tmp_path / "clean/release")
    assert (tmp_path / "out 0/megatron_flags.sh").read_text() == (tmp_path / "clean/megatron_flags.sh").read_text()
    assert not any(path.is_symlink() for path in (tmp_path / "out 1").iterdir())
    assert not any("module" in name or "_orig" in name or "inv_freq" in name for name in weights(tmp_path / "out 1"))


def test_a_null_head_dim_is_computed(tmp_path, out, cli):
    build("mixtral", head_dim=None, hidden_size=48).save_pretrained(tmp_path / "hf")
    assert (
        config_of(tmp_path / "hf")["head_dim"] is None
        and cli("convert", tmp_path / "hf", out, "--to", "megatron").status == 0
    )
    assert "--kv-channels 6\n" in (out / "megatron_flags.sh").read_text()


def test_attention_masks_scalars_and_empty_tensors_in_a_bin(tmp_path, out, cli):
    masks = {
        "transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).bool(),
        "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    extras = {"scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    source = as_bin(lambda state: state | masks | extras)(tiny("gpt2").copy(tmp_path / "hf"))
    assert list(cli("convert", source, out, "--to", "hf", "--json").json["summary"]["dropped"]) == list(masks)
    assert same_bits(weights(out), weights(tiny("gpt2").path) | extras)


@pytest.mark.parametrize("name", ["llama3", "llama-biased", "qwen3-yarn", "kimi"])
@pytest.mark.parametrize("keeps_config", [True, False])
def test_every_rope_field_survives_the_round_trip(name, keeps_config, tmp_path, out, cli):
    cli("convert", tiny(name).path, tmp_path / "m", "--to", "megatron-dist")
    if not keeps_config:
        (tmp_path / "m/config.json").unlink()
    assert cli("convert", tmp_path / "m", out, "--to", "hf").status == 0
    assert (
        transformers.AutoConfig.from_pretrained(out).rope_parameters.items()
        >= tiny(name).config["rope_parameters"].items()
    )


def in_place_of_a_shard(data):
    return lambda folder: (folder / SHARD).write_bytes(data((folder / SHARD).read_bytes()) if callable(data) else data)


def with_a_name_twice_in_a_header(folder):
    entry = '"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'
    header = f"{{{entry},{entry}}}".encode()
    (folder / SHARD).write_bytes(len(header).to_bytes(8, "little") + header + b"x")


def with_a_name_in_two_shards(folder):
    save_file(
        {name: t.clone() for name, t in load_file(folder / SHARD).items()} | {EMBEDDING: torch.ones(101, 40)},
        folder / SHARD,
    )


def as_adapter(folder):
    resave(folder, name="adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")


def nested(depth):
    return b"\x80\x02" + b"]" * depth + b"a" * (depth - 1) + b"."


def with_pickle(data):
    def write(folder):
        as_bin()(folder)
        with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
            archive.writestr("a/data.pkl", data)

    return write


def sparse(name, start, size):
    def write(folder):
        (folder / name).write_bytes(start)
        os.truncate(folder / name, size)

    return write


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
BROKEN = {
    f"{SHARD} is a Git LFS pointer, not the file itself. Run `git lfs pull`": in_place_of_a_shard(LFS),
    f"{SHARD} is a web page": in_place_of_a_shard(b"<!DOCTYPE html><title>429</title>"),
    "bytes, and its header describes": in_place_of_a_shard(lambda data: data[:-1]),
    "cut short within its header": in_place_of_a_shard(lambda data: data[:50]),
    f"{SHARD} is empty": in_place_of_a_shard(b""),
    "pytorch_model.bin is a Git LFS pointer": lambda folder: (as_bin()(folder) / "pytorch_model.bin").write_bytes(LFS),
    "directory at its end is damaged or cut off": lambda folder: os.truncate(
        as_bin()(folder) / "pytorch_model.bin", 9000
    ),
    f"{SHARD} is missing": lambda folder: (folder / SHARD).unlink(),
    f"puts ghost in {SHARD}, which lacks it": lambda folder: edit_index(
        folder, lambda listed: listed.update(ghost=SHARD)
    ),
    f"holds {UP}, and {INDEX} does not": lambda folder: edit_index(folder, lambda listed: listed.pop(UP)),
    f"{SHARD} is numbered as one of the shards": lambda folder: edit_index(
        folder, lambda listed: [listed.pop(name) for name, shard in list(listed.items()) if shard == SHARD]
    ),
    f"and no {INDEX}": lambda folder: (folder / INDEX).unlink(),
    "so one is stale": beside("model.safetensors"),
    "w is stored twice": with_a_name_twice_in_a_header,
    f"{EMBEDDING} is stored twice, once in": with_a_name_in_two_shards,
    f"{UP} is stored twice, as": lambda folder: resave(
        folder, lambda state: state | {f"module.{UP}": state[UP].clone()}
    ),
    "is [56, 40] where [64, 40] is expected": configured(intermediate_size=64),
    "is [48, 40] where [40, 40] is expected": configured(head_dim=...),
    f"lacks {HEAD}": configured(tie_word_embeddings=False),
    "holds a LoRA adapter": as_adapter,
    "points to ../secret, outside": lambda folder: edit_index(folder, lambda listed: listed.update({UP: "../secret"})),
    "points to /etc/hostname, outside": lambda folder: edit_index(
        folder, lambda listed: listed.update({UP: "/etc/hostname"})
    ),
    "config.json is not a whole JSON file": lambda folder: (folder / "config.json").write_text('{"a": 1,}'),
    "bytes of header, and the limit is": sparse(SHARD, (1 << 30).to_bytes(8, "little"), 2 << 30),
    "bytes, and the limit is 100,000,000": sparse(INDEX, b"{", 1 << 30),
    "levels of nesting, and the limit is": with_pickle(nested(100_000)),
    "levels of nesting in one key": with_pickle(b"\x80\x02})" + b"\x85" * 500_000 + b"Ns."),
    "objects, and the limit is": with_pickle(b"\x80\x02]q\x00" + b"](h\x00h\x00h\x00eq\x00" * 30 + b"."),
    "holds no state dict": lambda folder: as_bin(lambda state: torch.nn.Linear(1, 1))(folder),
}


@pytest.mark.parametrize("cause", BROKEN)
@pytest.mark.parametrize("target", TARGETS, ids=["megatron", "hf"])
def test_it_is_refused_with_its_cause(cause, target, source, refused):
    BROKEN[cause](source)
    assert cause in refused(source, *target)


@pytest.mark.parametrize(("limit", "what"), [("MOST_TENSORS", "tensors"), ("LARGEST_PICKLE", "bytes of pickle")])
def test_too_many_tensors_and_too_large_a_pickle_are_refused(limit, what, source, refused, monkeypatch):
    for module in "safetensors", "torch_save":
        monkeypatch.setattr(f"streamconv.containers.{module}.{limit}", 5, raising=False)
    assert f"{what}, and the limit is 5" in refused(source if what == "tensors" else as_bin()(source), "--to", "hf")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rope_theta": 1.0}, "rope_theta is given twice"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers cannot be 1000000000"),
        ({"hidden_size": "40"}, "hidden_size cannot be '40'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3) does not divide"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"is_causal": False}, "is_causal is False"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "4"}}, "scaling must be numbers"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "mscale_all_dim": 0.7}}, "has no mscale"),
        ({"rope_interleaved": True}, "rope_interleaved is True"),
        ({"model_type": "gemma"}, "`--to hf` works without one"),
        ({"model_type": "granite"}, "docs/adding-a-family.md"),
    ],
)
def test_a_config_that_cannot_be_trusted_is_refused(config, cause, source, refused):
    edit_config(source, **config)
    assert cause in refused(source, "--to", "megatron")


def test_all_problems_come_at_once(source, refused):
    in_place_of_a_shard(LFS)(source)
    (source / "model-00003-of-00003.safetensors").unlink()
    message = refused(source, "--to", "megatron", "--tp", 3, "--pp", 3, "--max-shard-size", "1GB")
    causes = (
        "git lfs pull",
        "is missing",
        "--tp 3 does not divide 8 attention heads. Choose 1, 2, 4 or 8.",
        "--pp 3",
        "--max-shard-size",
    )
    assert message.startswith("error: 5 problems\n") and all(cause in message for cause in causes)


def test_an_unknown_tensor_stops_the_job_unless_it_is_dropped_by_name(source, refused, cli, out):
    resave(source, lambda state: state | {"mtp.fc.weight": torch.ones(2)})
    assert "no place for mtp.fc.weight" in refused(source, "--to", "megatron")
    assert "--drop mpt.* matches no tensor" in refused(source, "--to", "hf", "--drop", "mpt.*")
    assert "mtp.fc.weight: named by --drop" in cli("convert", source, out, "--to", "megatron", "--drop", "mtp.*").out


@pytest.mark.parametrize("where", [".", "inner", "..", "../link"])
def test_dst_may_not_be_hold_or_lie_inside_the_source(where, source, cli):
    (source.parent / "link").symlink_to(source)
    before = contents(source.parent)
    ran = cli("convert", source, source / where, "--to", "hf", "--overwrite")
    assert ran.status == 2 and "the source" in ran.err and contents(source.parent) == before


def test_a_tied_head_that_differs_fails_where_only_one_is_kept(source, refused, cli, out):
    resave(source, lambda state: state | {HEAD: state[EMBEDDING].clone().index_fill_(0, torch.tensor([100]), 1)})
    assert f"{HEAD} differs from the embedding" in refused(source, "--to", "megatron", status=1)
    assert cli("convert", source, out, "--to", "hf").status == 0 and same_bits(weights(out), weights(source))
