"""Compressed tiles as a source of bytes."""

import struct
from collections.abc import Iterator
from itertools import product
from math import prod

from msgspec import Struct

from streamconv.errors import FailedError
from streamconv.storage import Buffer, File


class Tiled(Struct, frozen=True, gc=False, cache_hash=True):
    """A row-major array that HDF5 keeps in tiles, each perhaps in the framing of its LZ4 filter.

    `shape` and `tile` count bytes along the last axis. `table` has three int64 for each tile, in row-major order: its
    offset in the file, its size there, and whether it is framed.
    """

    file: File
    shape: tuple[int, ...]
    tile: tuple[int, ...]
    table: bytes

    def read(self, start: int, stop: int) -> Buffer:
        import numpy as np

        row_bytes, height = prod(self.shape[1:]), self.tile[0]
        first, last = start // row_bytes, -(-stop // row_bytes)
        columns = list(
            product(*(range(0, length, step) for length, step in zip(self.shape[1:], self.tile[1:], strict=True)))
        )
        table = np.frombuffer(self.table, np.int64).reshape(-1, len(columns), 3)
        out = np.empty((last - first, *self.shape[1:]), np.uint8)
        for tile_row in range(first // height, -(-last // height)):
            top, bottom = max(tile_row * height, first), min((tile_row + 1) * height, last)
            for corner, data in zip(columns, self.tiles(table[tile_row].tolist()), strict=True):
                box = out[
                    top - first : bottom - first, *(slice(c, c + n) for c, n in zip(corner, self.tile[1:], strict=True))
                ]
                tile = np.frombuffer(data, np.uint8).reshape(self.tile)[top - tile_row * height :]
                box[...] = tile[*map(slice, box.shape)]  # tiles at the edges are stored whole
        return out.reshape(-1)[start - first * row_bytes : stop - first * row_bytes].data

    def tiles(self, entries: list[list[int]]) -> Iterator[Buffer]:
        start, stop = min(at for at, _, _ in entries), max(at + size for at, size, _ in entries)
        is_compact = stop - start <= 2 * sum(size for _, size, _ in entries)
        run = memoryview(self.file.read(start, stop) if is_compact else b"")
        for at, size, is_framed in entries:
            data = run[at - start : at - start + size] if is_compact else memoryview(self.file.read(at, at + size))
            try:
                tile = _unframed(data, prod(self.tile)) if is_framed else data
            except (ValueError, struct.error):
                tile = b""
            if len(tile) != prod(self.tile):
                raise FailedError(f"{self.file.url} has a damaged chunk at byte {at:,}. Copy it again.")
            yield tile


def _unframed(data: memoryview, size: int) -> Buffer:
    """Decompresses a tile in the framing of HDF5's LZ4 filter.

    It has the total size and the size of an LZ4 block, then each block after its stored size. A block that did not
    shrink is stored raw.
    """
    from lz4.block import LZ4BlockError, decompress

    total, block = struct.unpack_from(">QI", data)
    if total != size:
        raise ValueError("the tile has another size")
    at, blocks = 12, []
    for done in range(0, size, block):
        (stored,), plain = struct.unpack_from(">I", data, at), min(block, size - done)
        payload = data[at + 4 : at + 4 + stored]
        at += 4 + stored
        try:
            blocks.append(payload if stored == plain else decompress(payload, plain))
        except LZ4BlockError as error:
            raise ValueError(error) from None
    return blocks[0] if len(blocks) == 1 else b"".join(blocks)
