"""A real consumer in a process of its own, whose functions a test calls."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.consumers import environments

MEGATRON_VERSIONS = ("0.16.1", "0.21.0")
BRIDGE_PACKAGES = ("megatron-0.21.0", "megatron-bridge-0.8.0", "bridge-needs")


class ConsumerError(Exception):
    pass


class Consumer:
    def __init__(self, module, *packages, under=(), **variables):
        """`under` is a command that starts it."""
        path = [Path(__file__).parents[2], *map(environments.folder, packages)]
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*under, sys.executable, "-m", "tests.consumers.serve", f"tests.consumers.{module}"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "OMP_NUM_THREADS": "1"} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        atexit.register(self.close)

    def close(self):
        """It ends, with whatever it started, when its input does."""
        self.process.communicate(timeout=60)

    def __getattr__(self, name):
        def call(*args, **options):
            pickle.dump((name, args, options), self.process.stdin)
            self.process.stdin.flush()
            try:
                succeeded, reply = pickle.load(self.process.stdout)
            except EOFError:
                succeeded, reply = False, "The consumer ended."
            if not succeeded:
                raise ConsumerError(f"{Path(self.log.name).read_text()[-1500:]}\n{reply}")
            return reply

        return call


consumer = functools.cache(Consumer)


def megatron_core(version):
    return consumer("megatron_cpu.core", f"megatron-{version}")


def megatron_trainer():
    return consumer("megatron_cpu.trainer", "megatron-0.21.0")


def megatron_te_trainer():
    return consumer("megatron_cpu.te_trainer", "megatron-0.21.0")


def megatron_bridge():
    return consumer("bridge.calls", *BRIDGE_PACKAGES, HF_HUB_OFFLINE="1")


def cerebras(release):
    return consumer(
        "cerebras_load", f"cerebras-{release}", "cerebras-needs", PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION="python"
    )


def flash_attn():
    return consumer("flash_gpt", "flash-attn", "transformers-4")


def old_transformers():
    return consumer("old_transformers", "transformers-4")
