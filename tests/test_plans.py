"""The task cutter."""

import io
import os
import tempfile
import zipfile
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load
from torch.distributed import checkpoint

from streamconv.containers import dcp_writing, safetensors, torch_save
from streamconv.containers.extents import ALIGNMENT
from streamconv.execution.driver import drive, file_records
from streamconv.execution.thread_engine import ThreadEngine
from streamconv.job import Job
from streamconv.plans import OutputFile, Parts, Plan, cut
from streamconv.storage.local_volume import LocalVolume
from tests.eager import lazy, same_bits


def write(plan, folder, task_size, smallest=ALIGNMENT):
    tasks, done = cut(plan, Parts(smallest, are_equal=smallest > ALIGNMENT), task_size), {}
    drafts = {file.path: LocalVolume().draft("", file.size, str(folder / file.path)) for file in plan.files}
    list(drive(ThreadEngine(Job(source="", workers=3)), tasks, done, drafts))
    for file in plan.files:
        windows = [window for task in tasks for window in task.windows if window.path == file.path]
        assert [w.start for w in windows] == [0, *(w.stop for w in windows[:-1])] and windows[-1].stop == file.size
        (part_size,) = {window.part_size for window in windows}
        assert part_size >= smallest and part_size % ALIGNMENT == 0
        assert all(window.start % (part_size if smallest > ALIGNMENT else ALIGNMENT) == 0 for window in windows)
    for record in file_records(plan, tasks, done):
        assert record.crc32 == zlib.crc32((folder / record.path).read_bytes())
    return [window for task in tasks for window in task.windows]


@st.composite
def state_dicts(draw):
    generator, state = torch.Generator().manual_seed(draw(st.integers(0, 99))), {}
    for n in range(draw(st.integers(1, 5))):
        shape = draw(st.sampled_from([(), (0, 3), (7,), (128, 128), (301, 203), (3, 40_001), (2, 90, 333)]))
        state[f"t{n}"] = (torch.randn(shape, generator=generator) * 50).to(
            draw(st.sampled_from([torch.int8, torch.bfloat16, torch.float64]))
        )
    return state


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(state_dicts(), min_size=1, max_size=3), st.integers(1, 1 << 20), st.sampled_from([1, 3]))
def test_any_cut_gives_files_that_torch_zipfile_and_safetensors_load(tmp_path_factory, states, task_size, smallest):
    folder, files = tmp_path_factory.mktemp("cut"), []
    for n, state in enumerate(states):
        flipped = {
            name: lazy(t.mT.contiguous()).permute((1, 0)) if t.ndim == 2 else lazy(t) for name, t in state.items()
        }
        files += (
            OutputFile(f"{n}.pt", torch_save.lay_out(flipped), "siblings"),
            OutputFile(f"{n}.st", safetensors.lay_out(flipped)),
        )
    write(Plan(tuple(files)), folder, task_size, smallest * ALIGNMENT)
    for n, state in enumerate(states):
        assert zipfile.ZipFile(folder / f"{n}.pt").testzip() is None
        assert same_bits(torch.load(folder / f"{n}.pt", weights_only=True), state)
        assert same_bits(load((folder / f"{n}.st").read_bytes()), state)


@pytest.mark.parametrize("smallest", [ALIGNMENT, 2 * ALIGNMENT], ids=["any parts", "equal parts"])
@pytest.mark.parametrize("task_size", [1, 1 << 19])
def test_no_chunk_of_a_distributed_checkpoint_waits_and_torch_loads_them(task_size, smallest, tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_writing, "LARGEST_CHUNK", 50_000)
    monkeypatch.setattr(dcp_writing, "SHORTEST_RUN", 100_000)
    whole = torch.randn(3, 1001, 257)
    layouts, metadata = dcp_writing.lay_out(
        [
            dcp_writing.Chunk("w", (3, 1001, 257), (n, row, 0), part)
            for n in range(3)
            for row, part in dcp_writing.cut_rows(lazy(whole[n]))
        ],
        {},
    )
    files = [OutputFile(path, extents, cuts=cuts) for path, (extents, cuts) in layouts.items()]
    plan = Plan((*files, OutputFile.of(".metadata", metadata)))
    windows = write(plan, tmp_path, task_size, smallest)
    assert not any(window.is_late for window in windows)
    assert any(window.lead_in for window in windows) == (smallest > ALIGNMENT)
    checkpoint.load(state := {"w": torch.zeros_like(whole)}, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(state["w"], whole)
    for info in checkpoint.FileSystemReader(tmp_path).read_metadata().storage_data.values():
        assert (
            zipfile.ZipFile(
                io.BytesIO((tmp_path / info.relative_path).read_bytes()[info.offset :][: info.length])
            ).testzip()
            is None
        )


def test_a_write_that_the_kernel_cuts_short_is_carried_on(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda descriptor, parts, at: os.pwrite(descriptor, b"".join(parts)[:997], at))
    state = {f"t{n}": torch.randn(n) for n in range(1500)}
    write(Plan((OutputFile("0.st", safetensors.lay_out({n: lazy(t) for n, t in state.items()})),)), tmp_path, 1 << 30)
    assert same_bits(load((tmp_path / "0.st").read_bytes()), state)


def test_windows_on_tmpfs_keep_what_their_neighbours_wrote():
    state = {"t": torch.randn(5_000_001)}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write(Plan((OutputFile("0.pt", torch_save.lay_out({"t": lazy(state["t"])})),)), Path(folder), 5 * ALIGNMENT)
        assert same_bits(torch.load(f"{folder}/0.pt"), state)
