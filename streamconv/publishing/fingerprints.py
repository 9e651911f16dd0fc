"""Short texts that tell whether something has changed by accident."""

from collections.abc import Iterable

import msgspec
from zlib_ng.zlib_ng import adler32, crc32


def fingerprint(parts: Iterable[object]) -> str:
    """Two checksums of plain data. A hash would be no safer here, and loading OpenSSL takes 3% of a small job."""
    crc, adler = 0, 1
    for part in parts:
        data = msgspec.msgpack.encode(part, enc_hook=repr)
        crc, adler = crc32(data, crc), adler32(data, adler)
    return f"{crc:08x}{adler:08x}"
