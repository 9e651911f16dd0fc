"""The Python files that travel: those that a config's `auto_map` names, and those that they import. None is run."""

import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence

from streamconv.checkpoints.side_files.names import TOKENIZER_CONFIG, WEIGHTS, is_of_model
from streamconv.containers.documents import read_json
from streamconv.errors import RefusedError
from streamconv.storage import File, Folder

LARGEST_CODE = 4 << 20


def named_in(beside: Mapping[str, File], folders: Sequence[Folder], tokenizer: Folder | None) -> dict[str, File]:
    """The code that the configs among `beside` need. Each module comes with the imports of its own folder.

    A tokenizer's code comes from the `tokenizer` folder, and a model's from the first of `folders` that has it.
    """
    code: dict[str, File] = {}
    trees = {folder.url: _Tree(folder) for folder in (*folders, *filter(None, [tokenizer]))}
    for module, is_for_tokenizer in dict.fromkeys(_entries(beside)):
        places = [trees[folder.url] for folder in ([tokenizer] if tokenizer and is_for_tokenizer else folders)]
        for path, file in next(filter(None, (tree.with_imports(module) for tree in places)), {}).items():
            if (other := code.setdefault(path, file)) != file and other.read() != file.read():
                raise RefusedError(
                    f"The remote code needs both {other.url} and {file.url}, which differ and have one name. "
                    "Make them equal, or give --hf-config and --tokenizer the same folder."
                )
            if tokenizer and is_for_tokenizer:
                code = _data_of(file, tokenizer) | code
    return code


def _data_of(module: File, folder: Folder) -> dict[str, File]:
    """The files beside a tokenizer's code that it names in quotes, such as a vocabulary with a name of its own."""
    quoted = set(re.findall(r"""['"]([\w.-]+\.\w+)['"]""", module.read(0, LARGEST_CODE).decode(errors="replace")))
    names = sorted(name for name in quoted & folder.files.keys() if not (is_of_model(name) or name.endswith(WEIGHTS)))
    return {name: folder.files[name] for name in names if not name.startswith(".")}


def _entries(beside: Mapping[str, File]) -> Iterator[tuple[str, bool]]:
    """Yields each module that a config names, and whether it is the tokenizer's."""
    for name, file in beside.items():
        if name.endswith("config.json"):
            config = read_json(file)
            classes = config.get("auto_map")
            named = classes if isinstance(classes, dict) else {"AutoTokenizer": classes}
            for kind, references in (named | {"pipelines": config.get("custom_pipelines")}).items():
                for module in re.findall(r"([\w.]+)\.\w+['\"]", repr(references)):
                    yield module.replace(".", "/"), name == TOKENIZER_CONFIG or kind == "AutoTokenizer"


class _Tree:
    """A folder of code. Only the sub-packages that are imported are listed."""

    def __init__(self, folder: Folder) -> None:
        self.listed = {"": folder}

    def with_imports(self, module: str) -> dict[str, File]:
        found: dict[str, File] = {}
        wanted = [module]
        while wanted:
            for path in _paths_of(wanted.pop()):
                if path not in found and (file := self._file(path)):
                    found[path] = file
                    wanted += _imports(file, posixpath.dirname(path))
        return found

    def _file(self, path: str) -> File | None:
        holder, name = posixpath.split(path)
        folder = self._folder(holder)
        return folder.files.get(name) if folder else None

    def _folder(self, path: str) -> Folder | None:
        if path not in self.listed:
            holder, name = posixpath.split(path)
            parent = self._folder(holder)
            if parent is None or name not in parent.folders:
                return None
            self.listed[path] = parent.child(name)
        return self.listed[path]


def _paths_of(module: str) -> list[str]:
    """The files that importing a module may run: its own, and those of its packages."""
    parts = [part for part in module.split("/") if part][:32]
    return ["/".join(parts) + ".py", *("/".join(parts[: n + 1]) + "/__init__.py" for n in range(len(parts)))]


def _imports(file: File, package: str) -> Iterator[str]:
    """Yields the modules that a file may import from its own tree. An imported name may be a module, too."""
    above = package.split("/") if package else []
    for level, module, names in _relative_imports(file.read(0, LARGEST_CODE)):
        if level - 1 <= len(above):
            base = "/".join([*above[: len(above) - level + 1], *module.split(".")])
            yield from (base, *(f"{base}/{name}" for name in names))


def _relative_imports(code: bytes) -> list[tuple[int, str, list[str]]]:
    """The dots, the module and the names of each `from .module import names`."""
    import ast

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those for a stray backslash in a docstring
            nodes = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom) and node.level]
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # it may be written for a newer Python
        pattern = r"\bfrom[ \t]+(\.+)([\w.]*)[ \t]*import\b[ \t]*(\([^()]*\)|(?:\\\n|.)*)"
        found = re.findall(pattern, code.decode(errors="replace"))
        return [(len(dots), module, re.findall(r"\w+", names)) for dots, module, names in found]
    return [(node.level, node.module or "", [alias.name for alias in node.names]) for node in nodes]
