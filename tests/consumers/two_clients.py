"""Two Ray nodes, each with its own FUSE client of one real SeaweedFS, at the same path.

It runs in network, mount and PID namespaces of its own, whose end takes the servers along.
"""

import ctypes
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

CLONE_FS, CLONE_NEWNS = 0x200, 0x20000
NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
SERVER = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=512 -volume.max=30 -filer"
assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0" and os.getpid() == 1
cluster = Cluster(enable_token_auth=True)
nodes = []


def start(folder, weed):
    """Returns the folder that both nodes share. Commands see it through the second node's client."""

    def spawn(*words):
        subprocess.Popen([weed, *words], cwd=folder, stdout=sys.stderr)

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in "data", "first", "second", "first.cache", "second.cache", "shared":
        (folder / name).mkdir()
    spawn("server", "-dir=data", *SERVER.split())
    _until(lambda: _listens(18888))
    time.sleep(3)  # a client that asks for the free space too early remembers that there is none
    for name in "first", "second":
        places = f"-dir={folder / name}", f"-cacheDir={folder / name}.cache", f"-localSocket={name}.sock"
        spawn("mount", "-filer=127.0.0.1:8888", *places)
        _until(lambda name=name: os.path.ismount(folder / name) and shutil.disk_usage(folder / name).free > 1 << 30)
    subprocess.run(["mount", "--bind", folder / "first", folder / "shared"], check=True)
    nodes.append(cluster.add_node(**NODE, include_dashboard=False))
    assert ctypes.CDLL(None).unshare(CLONE_FS | CLONE_NEWNS) == 0  # the first node keeps its own mounts
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", folder / "second", folder / "shared"], check=True)
    nodes.append(cluster.add_node(**NODE, dashboard_agent_listen_port=0))
    return folder / "shared"


def streamconv(*argv):
    """The exit status, the output and the messages."""
    argv = [sys.executable, "-m", "streamconv", *map(str, argv)]
    done = subprocess.run(argv, env=os.environ | {"RAY_ADDRESS": cluster.address}, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def convert_and_freeze_a_node(job):
    """The second node stops part of the way through, and wakes up after the job."""
    argv = [sys.executable, "-m", "tests.execution.faulty", job]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(argv, env=os.environ | {"RAY_ADDRESS": cluster.address}, text=True, **pipes)
    process.stdout.readline()
    raylet = psutil.Process(nodes[1].all_processes["raylet"][0].process.pid)
    frozen = [raylet, *raylet.children(recursive=True)]
    for member in frozen:
        member.send_signal(signal.SIGSTOP)
    _, err = process.communicate("\n")
    for member in frozen:
        member.send_signal(signal.SIGCONT)
    time.sleep(2)  # for it to do its worst
    return process.returncode, err


def digests(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def _until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "SeaweedFS did not start"
        time.sleep(0.2)
