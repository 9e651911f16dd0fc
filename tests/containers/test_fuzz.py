"""Damaged bytes give a typed error or a result: no other exception, no hang and no large allocation.

STREAMCONV_FUZZ_RUNS=20000 gives the long form.
"""

import os
import random
import shutil
import tracemalloc

import pytest
import torch

import streamconv
from streamconv import manifest
from streamconv.publishing import journal
from streamconv.workers.worker import Done
from tests.models import DATA

RUNS = int(os.environ.get("STREAMCONV_FUZZ_RUNS", "150"))
AWKWARD = [
    b"\xff" * 8,
    b"\x00" * 8,
    b"\xff\xff\xff\x7f",
    b"9" * 12,
    b"-1",
    b"1e999",
    b"null",
    b"[]",
    b"{}",
    b'"',
    b"(",
    b"\x85" * 99,
]
MIXTRAL = "megatron/mlm0.21.0_mixtral_pp2_ep2"


def mutations(data, span):
    rng, region = random.Random(0), range(len(data))[span]
    for _ in range(RUNS):
        mutant = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, other = rng.choice(region), rng.choice(region)
            patch = rng.choice(
                [rng.randbytes(1), bytes([data[at] ^ 1 << rng.randrange(8)]), rng.choice(AWKWARD), data[other:][:9]]
            )
            mutant[at : at + len(patch)] = patch
        yield bytes(mutant[: rng.choice(region)] if rng.random() < 0.05 else mutant)


def survives(parse, mutant):
    """Whether it was refused."""
    tracemalloc.start()
    try:
        parse(mutant)
        return False
    except streamconv.StreamconvError:
        return True
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 200 << 20


@pytest.mark.parametrize(
    ("sample", "file", "span"),
    [
        ("opt/prenorm/hf", "model-00001-of-00002.safetensors", slice(1900)),
        ("opt/prenorm/hf", "model.safetensors.index.json", slice(None)),
        ("opt/prenorm/hf", "config.json", slice(None)),
        ("opt/like350m/hf", "pytorch_model.bin", slice(5000)),
        ("opt/like350m/hf", "pytorch_model.bin", slice(-3000, None)),
        ("opt/like350m/hf", "old format", slice(6000)),
        (
            "megatron/legacy_galactica_tp2_pp2/reference_output",
            "release/mp_rank_00_000/model_optim_rng.pt",
            slice(4500),
        ),
        (f"{MIXTRAL}/torch_dist", "iter_0000001/.metadata", slice(None)),
        ("mega/rotary_scalenorm/original", "model_args.pkl", slice(None)),
        ("mpt/alibi4_bf16/cs22", "config_noeps_to_cs-2.2.yaml", slice(None)),
        ("mpt/alibi4_bf16/cs22", "model_to_cs-2.2.mdl", "spec"),
    ],
)
@pytest.mark.slow
def test_a_damaged_source(sample, file, span, tmp_path):
    source = shutil.copytree(DATA / sample, tmp_path / "source", ignore=shutil.ignore_patterns("run_config.yaml"))
    path = source / file
    if file == "old format":
        torch.save(torch.load(path := source / "pytorch_model.bin"), path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    if span == "spec":
        span = slice(start := data.index(b"800495"), start + 4000)

    def plan(mutant):
        path.write_bytes(mutant)
        streamconv.plan(source, to="megatron" if "prenorm" in sample else "hf")

    assert not survives(plan, data)
    assert sum(survives(plan, mutant) for mutant in mutations(data, span)) > 0


def test_a_damaged_manifest():
    data = (DATA / "outputs/manifest_v1/streamconv.json").read_bytes()

    def parse(mutant):
        assert all(manifest.stays_inside(file.path) for file in manifest.decode(mutant, "out").files)

    assert sum(survives(parse, mutant) for mutant in mutations(data, slice(None))) > 0


def test_a_damaged_journal_record_is_never_believed():
    entry = journal.Entry("plan", drafts={"a": "/b"}, done={3: Done([[1, 2], [3]])})
    data = journal.encode(entry)
    assert journal.decode(data) == entry
    assert all(journal.decode(mutant) is None for mutant in mutations(data, slice(None)) if mutant != data)
