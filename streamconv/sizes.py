"""Numbers of bytes, as people write and read them."""

import re


def parse_size(text: str) -> int:
    """Parses a size such as 5GB. GB is a power of 1000 and GiB of 1024, in any case, as in transformers."""
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise ValueError(text)
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
