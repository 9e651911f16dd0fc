"""Finding what the files of a package define, so that no list of them has to be kept."""

import importlib
import os
from typing import Any


def defined_in(package: str) -> list[Any]:
    """Every value at the top of each of its modules, in the order of their names."""
    folder = importlib.import_module(package).__path__[0]
    names = sorted(name.removesuffix(".py") for name in os.listdir(folder) if name.endswith(".py") and name[0] != "_")
    return [value for name in names for value in vars(importlib.import_module(f"{package}.{name}")).values()]
