"""A real network file system that loses writes when two of its clients share a file."""

import hashlib
import json
import os
import shutil
import threading

import pytest

import streamconv
from tests.consumers import environments
from tests.consumers.client import Consumer
from tests.execution import rig
from tests.models import SMOLLM2, contents, real

pytestmark = pytest.mark.xdist_group("two clients")
PATIENCE = 600  # a client that hangs can only be ended from outside its namespaces


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    """The rig, the shared folder, and that folder as the other client shows it."""
    if not (shutil.which("fusermount3") and shutil.which("ip") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
        pytest.skip("It needs /dev/fuse, and the packages fuse3 and iproute2.")
    weed, folder = environments.program("weed"), tmp_path_factory.mktemp("seaweed")
    under = rig.namespaces("--net", "--pid", "--fork", "--mount-proc", "--kill-child")
    clients = Consumer("two_clients", under=under, **rig.loopback("two"))
    (limit := threading.Timer(PATIENCE, clients.process.kill)).start()
    try:
        yield clients, clients.start(folder, weed), folder / "first"
    finally:
        limit.cancel()
        clients.process.kill()
        clients.process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def on_threads(source, folder, **options):
    streamconv.convert(source, folder, **options)
    digests = {path: hashlib.sha256(data).hexdigest() for path, data in contents(folder, manifest=True).items()}
    shutil.rmtree(folder)
    return digests


@pytest.mark.parametrize(
    "options", [{"to": "hf"}, {"to": "megatron", "tp": 3}, {"to": "megatron-dist"}], ids=lambda options: options["to"]
)
def test_two_nodes_write_the_bytes_of_the_thread_engine(options, mount, out):
    (clients, shared, other_view), source, name = mount, real(SMOLLM2).path, options["to"]
    flags = [f"--{key}={value}" for key, value in options.items()]
    status, result, err = clients.streamconv("convert", source, shared / name, *flags, "--ray=auto", "--json")
    assert status == 0 and "warning" not in err, err
    written = sorted(json.loads(result)["by_node"].values())
    assert len(written) == 2 and written[0] > (0 if name == "hf" else 0.25 * sum(written))  # hf has one large file
    assert clients.digests(shared / name) == clients.digests(other_view / name) == on_threads(source, out, **options)


def test_a_source_on_the_mount_is_converted_verified_and_replaced_there(mount):
    clients, shared, _ = mount
    assert clients.streamconv("convert", rig.source(), shared / "source", "--to=hf", "--max-shard-size=3MB")[0] == 0
    for tp in 2, 4:
        flags = "--to=megatron", f"--tp={tp}", "--ray=auto", "--verify", "--overwrite"
        status, _, err = clients.streamconv("convert", shared / "source", shared / "ranks", *flags)
        assert status == 0 and "warning" not in err, err
    assert clients.streamconv("diff", shared / "ranks", rig.source())[0] == 0


def test_the_source_through_the_other_client_is_still_the_source(mount):
    clients, shared, other_view = mount
    assert clients.streamconv("convert", rig.source(), shared / "same", "--to=hf")[0] == 0
    before = clients.digests(other_view / "same")
    status, _, err = clients.streamconv(
        "convert", other_view / "same", shared / "same", "--to=hf", "--dtype=bf16", "--overwrite"
    )
    assert status == 2 and "inside the source" in err and clients.digests(shared / "same") == before


def test_the_files_of_a_frozen_node_are_begun_again_under_other_names(mount, out):
    clients, shared, other_view = mount
    job = {"source": rig.source(0, 768), "destination": shared / "frozen", "ray": "auto", "task_timeout": 5}
    status, err = clients.convert_and_freeze_a_node(json.dumps([job | rig.LAYOUT, {"pause_past": 0.2}], default=str))
    assert status == 0 and "The output is begun again" in err, err
    assert clients.digests(other_view / "frozen") == on_threads(job["source"], out, **rig.LAYOUT)
