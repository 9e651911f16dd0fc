"""The JSON and YAML files beside the weights."""

import json
from collections import Counter
from typing import Any

from streamconv.containers.damage import LARGEST_HEADER, MOST_TENSORS, parsing, require_at_most
from streamconv.storage import File

LARGEST_YAML = 4 << 20


def parse_json(data: bytes) -> dict[str, Any]:
    require_at_most(data.count(b","), 8 * MOST_TENSORS, "values")
    return _mapping(json.loads(data, object_pairs_hook=_without_duplicates))


def read_json(file: File) -> dict[str, Any]:
    with parsing(file, "JSON file"):
        require_at_most(file.size, LARGEST_HEADER, "bytes")
        return parse_json(file.read())


def read_json_list(file: File) -> list[Any]:
    with parsing(file, "JSON file"):
        require_at_most(file.size, LARGEST_HEADER, "bytes")
        return list(parse_json(b'{"items":%b}' % file.read())["items"])


def read_yaml(file: File) -> dict[str, Any]:
    import yaml

    with parsing(file, "YAML file"):
        require_at_most(file.size, LARGEST_YAML, "bytes")
        return _mapping(yaml.safe_load(file.read()))


def json_bytes(document: object) -> bytes:
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def _mapping(document: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError("it holds no keys and values")
    return document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} is stored twice")
    return document
