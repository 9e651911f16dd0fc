"""Uncompressed zip archives: where their members' bytes lie, and how to lay one out before its data is known."""

import struct
from collections.abc import Sequence

from zlib_ng.zlib_ng import crc32

from streamconv.containers.damage import MOST_TENSORS, require_at_most
from streamconv.containers.extents import Extent, Extents
from streamconv.storage import File, read_many
from streamconv.tensors import Tensor

LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
LOCAL_EXTRA = struct.Struct("<HHQQ2sH")  # the zip64 sizes, and torch's field of padding
ENTRY, ENTRY_EXTRA, CRC_IN_ENTRY = struct.Struct("<4sHHHHHHIIIHHHHHII"), struct.Struct("<HHQQQ"), 16
DATA_ALIGNMENT = 64
ZIP64, UTF8, SIZES_FOLLOW, FIRST_DAY, IN_ZIP64_FIELD = 45, 0x800, 0x8, 0x21, 0xFFFF_FFFF


def members(file: File, start: int, stop: int) -> dict[str, tuple[int, int]]:
    """The byte range in `file` of each member of the archive that lies between `start` and `stop`."""
    import zipfile

    try:
        with zipfile.ZipFile(file.open(start, stop)) as archive:
            infos = archive.infolist()
    except zipfile.BadZipFile:
        raise ValueError("the directory at its end is damaged or cut off") from None
    require_at_most(len(infos), MOST_TENSORS, "members")
    heads = [start + info.header_offset for info in infos]
    found = {}
    headers = read_many([(file, head, head + LOCAL_HEADER.size) for head in heads])
    for info, head, header in zip(infos, heads, headers, strict=True):
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was zipped again with compression, which torch.save never uses")
        signature, *_, name_length, extra_length = LOCAL_HEADER.unpack(header)
        data = head + LOCAL_HEADER.size + name_length + extra_length
        if signature != b"PK\x03\x04" or data + info.file_size > stop or info.filename in found:
            raise ValueError(f"its member {info.filename} is damaged")
        found[info.filename] = data, data + info.file_size
    return found


def lay_out(contents: Sequence[tuple[str, bytes | Tensor, str]]) -> tuple[Extent, ...]:
    """An archive of (member name, data, tensor name). It is zip64 at any size, so there is one layout to trust.

    No byte is written twice, so a tensor's CRC, which is known only afterwards, stands in the central directory alone.
    """
    extents, entries, crc_patches = Extents(), bytearray(), []
    for member, data, name in contents:
        path, head = member.encode(), extents.size
        known = isinstance(data, bytes)
        size, crc = (len(data), crc32(data)) if isinstance(data, bytes) else (data.nbytes, 0)
        flags, stated_size = (UTF8, size) if known else (UTF8 | SIZES_FOLLOW, 0)
        padding = -(head + LOCAL_HEADER.size + len(path) + LOCAL_EXTRA.size) % DATA_ALIGNMENT
        extra = LOCAL_EXTRA.pack(1, 16, stated_size, stated_size, b"FB", padding) + b"Z" * padding
        shared = ZIP64, flags, 0, 0, FIRST_DAY, crc, IN_ZIP64_FIELD, IN_ZIP64_FIELD, len(path)
        extents.write(LOCAL_HEADER.pack(b"PK\x03\x04", *shared, len(extra)) + path + extra)
        if isinstance(data, bytes):
            extents.write(data)
        else:
            if size:
                crc_patches.append((len(entries) + CRC_IN_ENTRY, extents.size))
            extents.place(data, name)
            extents.write(struct.pack("<4sIQQ", b"PK\x07\x08", 0, size, size))
        entries += ENTRY.pack(b"PK\x01\x02", ZIP64, *shared, ENTRY_EXTRA.size, 0, 0, 0, 0, IN_ZIP64_FIELD)
        entries += path + ENTRY_EXTRA.pack(1, 24, size, size, head)
    start = extents.size
    extents.write(entries, crc_patches)
    end, count = extents.size, len(contents)
    extents.write(struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, ZIP64, ZIP64, 0, 0, count, count, end - start, start))
    extents.write(struct.pack("<4sIQI", b"PK\x06\x07", 0, end, 1))
    short = min(count, 0xFFFF), min(count, 0xFFFF), min(end - start, IN_ZIP64_FIELD), min(start, IN_ZIP64_FIELD)
    extents.write(struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *short, 0))
    return extents.finish()
