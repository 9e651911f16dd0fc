"""Finding what the files of a package define, so that no list of them has to be kept."""

import functools
import importlib
import os
from collections.abc import Iterable
from typing import Any


@functools.cache
def modules_of(package: str) -> list[str]:
    folder = importlib.import_module(package).__path__[0]
    return sorted(name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py") and name[0] != "_")


def defined_in(package: str, modules: Iterable[str]) -> list[Any]:
    """Every value at the top of these modules of the package."""
    return [value for name in modules for value in vars(importlib.import_module(f"{package}.{name}")).values()]
