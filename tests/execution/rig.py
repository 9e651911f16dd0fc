"""Conversions in processes of their own, a private Ray cluster, and sources large enough to have many tasks."""

import ctypes
import functools
import json
import os
import resource
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.consumers.client import consumer
from tests.consumers.minio import free_port
from tests.models import build

ROOT = Path(__file__).parents[2]
LAYOUT = {"to": "megatron", "tp": 2, "pp": 2}
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER, CAP_LEASE = 24, 1, 2, 3, 28
_scratch = tempfile.TemporaryDirectory(prefix="rig", dir="/tmp")  # short, for Ray's sockets


@functools.cache
def source(seed=0, width=256):
    """About 12 MB at the usual width, in several shards."""
    model = build("llama", hidden_size=width, intermediate_size=3 * width, vocab_size=1001)
    model.lm_head.weight.data += seed
    model.save_pretrained(path := Path(_scratch.name, f"source-{seed}-{width}"), max_shard_size=f"{width // 64}MB")
    return path


def command(*argv, env=None, **options):
    argv = [sys.executable, "-m", "streamconv", *map(str, argv)]
    return subprocess.run(argv, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300, **options)


def start(job, fault=None, env=None, **options):
    """`job` is the keywords of `convert`. See faulty.py for `fault`."""
    argv = [sys.executable, "-m", "tests.execution.faulty", json.dumps([job, fault or {}], default=str)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    return subprocess.Popen(argv, cwd=ROOT, env=os.environ | (env or {}), text=True, **pipes, **options)


def convert(job, fault=None, env=None, **options):
    """The exit status, the JSON result, and the messages."""
    process = start(job, fault, env, **options)
    out, err = process.communicate(timeout=300)
    assert "Traceback" not in err, err
    return process.returncode, json.loads(out.splitlines()[-1]) if out.strip() else None, err


def unprivileged():
    """For `preexec_fn`. Root then obeys permissions as any owner does, and cannot lease the files of others."""
    for capability in CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER, CAP_LEASE:
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)


def limited(kind, value):
    """For `preexec_fn`."""
    return lambda: resource.setrlimit(kind, (value, value))


def namespaces(*kinds):
    """The command that runs another in namespaces of its own."""
    argv = ["unshare", *kinds, *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*argv, "true"]).returncode:
        pytest.skip("It needs Linux namespaces, and `unshare` from util-linux.")
    return argv


def loopback(name):
    """The variables that keep Ray on loopback."""
    (home := Path(_scratch.name, name)).mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks cloud metadata addresses
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


@functools.cache
def ray_cluster():
    """A head and two more nodes, on loopback, with one core and one logical GPU each; and what a client needs."""
    env = loopback("ray") | {"STREAMCONV_GPU_STAND_IN": "cpu"}
    cluster, port = consumer("ray_cluster", **env), free_port()
    return cluster, env | {
        "RAY_ADDRESS": cluster.start(port, free_port()),
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}",
    }
