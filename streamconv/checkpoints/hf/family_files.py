"""A --family file: its code, with that of the modules that it imports, and the families that it defines."""

import ast
import functools
import importlib.util
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

from streamconv.families import FAMILIES
from streamconv.model.family import Family

# A family's code is not looked for in these.
LIBRARIES = sys.stdlib_module_names | {"streamconv", "msgspec", "numpy", "torch", "transformers"}
_imported: dict[str, bytes] = {}  # each module's code when a family file last ran


def code_of(path: Path) -> dict[str, bytes]:
    """The file's code under its name, and that of each module that it imports, directly or not, under the module's."""
    with suppress(Exception):  # it may change where modules are looked for. Planning reports a failure
        families_in(path.absolute())
    with _importing_beside(path):
        return _code_of(path)


def _code_of(path: Path) -> dict[str, bytes]:
    found = {path.name: path.read_bytes()}
    waiting = list(_imports(found[path.name], ""))
    while waiting:
        name = waiting.pop()
        if name not in found and (spec := _spec_of(name)) and str(spec.origin).endswith(".py"):
            found[name] = Path(str(spec.origin)).read_bytes()
            waiting += _imports(found[name], spec.parent or "")
    return found


def families_in(path: Path) -> list[Family]:
    with _importing_beside(path):
        return _run(path, tuple(_code_of(path).items()))


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """Lets the file import the modules in its own folder."""
    sys.path.append(folder := str(path.absolute().parent))
    try:
        yield
    finally:
        with suppress(ValueError):
            del sys.path[-1 - sys.path[::-1].index(folder)]


@functools.lru_cache(8)
def _run(path: Path, code: tuple[tuple[str, bytes], ...]) -> list[Family]:
    """Runs a --family file: once for as long as its code is unchanged, so that its classes stay the same."""
    modules = dict(code[1:])
    if any(_imported.get(name, text) != text for name, text in modules.items()):
        for name in modules:  # Python would go on with the old code
            sys.modules.pop(name, None)
    _imported.update(modules)
    values = runpy.run_path(str(path)).values()
    return [value for value in values if isinstance(value, Family) and value is not FAMILIES.get(value.model_type)]


@functools.lru_cache(256)
def _imports(code: bytes, package: str) -> list[str]:
    """The names that may be modules which this code imports, with the packages above them."""
    with suppress(SyntaxError, ValueError, ImportError):  # running it reports these
        names = [name for node in ast.walk(ast.parse(code)) for name in _imported_by(node, package)]
        paths = [name.split(".") for name in names if name.partition(".")[0] not in LIBRARIES]
        return [".".join(parts[:depth]) for parts in paths for depth in range(1, len(parts) + 1)]
    return []


def _imported_by(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)


def _spec_of(name: str) -> ModuleSpec | None:
    """Finds a module as an import would, but runs none of the packages above it."""
    parent = name.rpartition(".")[0]
    places = None
    if parent and not ((above := _spec_of(parent)) and (places := above.submodule_search_locations)):
        return None
    with suppress(ImportError, KeyError):  # a namespace package within one that is not imported yet
        return next(filter(None, (finder.find_spec(name, places) for finder in sys.meta_path)), None)
    return None
