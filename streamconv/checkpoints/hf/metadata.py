"""The `__metadata__` of a source's safetensors files."""

from collections.abc import Mapping

from streamconv.errors import some

FORMATS = ("pt", "tf", "flax", "mlx")  # transformers refuses a file that states another
LARGEST_VALUE = 1 << 20


def merged(by_file: Mapping[str, Mapping[str, str]], is_kept: bool) -> tuple[dict[str, str], dict[str, str]]:
    """The metadata for every shard of the output, and the reason for what is left.

    A key on which the source's shards differ describes one of them, and the output is cut otherwise.
    """
    values: dict[str, set[str]] = {}
    for _, stated in sorted(by_file.items()):
        for key, value in stated.items():
            values.setdefault(key, set()).add(value)
    kept = {key: min(found) for key, found in sorted(values.items()) if is_kept and _can_travel(key, found)}
    lost = sorted(key for key, found in values.items() if key not in kept and (key, found) != ("format", {"pt"}))
    reason = "not true of the output's shards" if is_kept else "only an hf output of an hf source keeps it"
    name = f"__metadata__ ({some([key[:80] for key in lost])})".encode(errors="backslashreplace").decode()
    return kept, {name: reason} if lost else {}


def _can_travel(key: str, values: set[str]) -> bool:
    value = min(values)
    return len(values) == 1 and len(value) <= LARGEST_VALUE and (key != "format" or value in FORMATS)
