"""Joining a Ray cluster, or starting a private one that has no network contact outside this machine."""

import importlib.util
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from streamconv.errors import RefusedError
from streamconv.execution.engines import local_workers
from streamconv.job import Job

# Left alone, Ray listens on every interface, asks a public address for a route, and reports usage.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def connected(address: str, job: Job) -> Iterator[None]:
    if not importlib.util.find_spec("ray"):
        raise RefusedError("Ray is not installed. Install streamconv with its `ray` extra, or give --ray off.")
    with ExitStack() as stack:
        with _environment(PRIVATE if address == "local" else {}):
            import ray
        if ray.is_initialized():
            if address == "local":
                raise RefusedError("This program is already connected to Ray. Give ray='auto' to use that cluster.")
        elif address == "local":
            _start_private(job, stack)
        else:
            try:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except Exception as error:
                cause = str(error).partition("\n")[0]
                raise RefusedError(f"Ray at {address} cannot be joined ({cause}). Check it, and the token.") from None
            stack.callback(ray.shutdown)
        yield


def _start_private(job: Job, stack: ExitStack) -> None:
    import ray
    from ray._private import ray_constants

    # Unix sockets live below it, and their paths must be short.
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True))
    # The head asks cloud metadata addresses who its provider is, unless its home has this file.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    # Ray reads the variable once, and the calling program may have imported it before.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    stack.callback(ray.shutdown)
    token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN}
    with _environment(PRIVATE | token | {"HOME": scratch, "RAY_TMPDIR": scratch}):
        ray.init(
            address="local",
            num_cpus=local_workers(job),
            resources={name: amount * local_workers(job) for name, amount in (job.ray_resources or {}).items()},
            object_store_memory=100 << 20,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


# Ray keeps the first token that it reads for the life of the process.
_TOKEN = secrets.token_hex(32)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
