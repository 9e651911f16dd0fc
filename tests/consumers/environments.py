"""The real consumers, each installed on first use into a folder of its own under `.consumers/`.

They share the test environment's torch. `python -m tests.consumers.environments` installs them all ahead of time.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(os.environ.get("STREAMCONV_CONSUMERS", Path(__file__).parents[2] / ".consumers"))
OLD_WHEELS = "--no-deps --python-version 3.8 --only-binary :all: --platform manylinux2014_x86_64"
PACKAGES = {
    "megatron-0.16.1": "--no-deps megatron-core==0.16.1",
    # It declares Python 3.12, and has a wheel for 3.11. This one has megatron.training too.
    "megatron-0.21.0": "--no-deps --ignore-requires-python --only-binary :all: megatron-core==0.21.0",
    "megatron-bridge-0.8.0": "--no-deps --no-compile --ignore-requires-python megatron-bridge==0.8.0",
    "bridge-needs": "--no-deps hydra-core==1.3.4 antlr4-python3-runtime==4.9.3 pillow",
    "mbridge": "--no-deps mbridge==0.15.1",  # a peer in the benchmarks
    "transformers-4": "--no-deps transformers==4.57.6 tokenizers>=0.22,<0.23 huggingface_hub>=0.34,<1",
    "flash-attn": "--no-deps --no-build-isolation flash-attn==2.8.3.post1",
    "cerebras-needs": "pandas protobuf<5 grpcio dill PyJWT tblib psutil==7.1.3 tabulate tensorboard zstandard "
    "multiprocess",
    "cerebras-2.0.3": f"{OLD_WHEELS} cerebras-pytorch==2.0.3 cerebras-appliance==2.0.3",
    "cerebras-2.2.1": f"{OLD_WHEELS} cerebras-pytorch==2.2.1 cerebras-appliance==2.2.1",
    "cerebras-2.10.0": "--no-deps cerebras-pytorch==2.10.0 cerebras-appliance==2.10.0",
}
PROGRAMS = {"minio": "minio-server", "weed": "seaweedfs"}
# flash-attn's setup would otherwise compile its kernels, or ask GitHub for a wheel.
BUILD = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"}


is_quick = False


def skip_if_quick():
    if is_quick:
        pytest.skip("--quick leaves out real consumers, servers and downloads.")


def folder(name):
    skip_if_quick()
    command = [sys.executable, "-m", "pip", "install", "--quiet", *PACKAGES[name].split(), "--target"]
    return _installed(name, command, PACKAGES[name] + sys.version)


def program(name):
    """From PATH, or else from conda-forge. Without either, the test is skipped."""
    skip_if_quick()
    package = PROGRAMS[name]
    if found := shutil.which(name):
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"It needs `{name}` on PATH, or `micromamba` to fetch {package} from conda-forge.")
    command = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", package, "--prefix"]
    return str(_installed(name, command, "") / "bin" / name)


def _installed(name, command, recipe):
    ROOT.mkdir(exist_ok=True)
    target = ROOT / name
    stamp = target / f".installed-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    with FileLock(ROOT / f"{name}.lock"):
        if not stamp.exists():
            shutil.rmtree(target, ignore_errors=True)
            done = subprocess.run([*command, target], env=os.environ | BUILD, capture_output=True, text=True)
            assert done.returncode == 0, f"{name} did not install:\n{done.stdout}{done.stderr}"
            stamp.touch()
    return target


if __name__ == "__main__":
    for package in PACKAGES:
        print(folder(package))
    for name in PROGRAMS:
        print(program(name))
