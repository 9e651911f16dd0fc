"""Starting the engine that a job asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

from streamconv.execution.engines import Engine, ray_address
from streamconv.execution.thread_engine import ThreadEngine
from streamconv.job import Job


@contextmanager
def open_engine(job: Job) -> Iterator[Engine]:
    if address := ray_address(job):
        from streamconv.execution.ray_session import connected

        with connected(address, job):
            from streamconv.execution.ray_engine import RayEngine

            engine = RayEngine(job, is_private=address == "local")
            try:
                yield engine
            finally:
                engine.close()
    else:
        yield ThreadEngine(job)
