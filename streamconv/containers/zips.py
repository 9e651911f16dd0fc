"""Uncompressed zip archives: where their members' bytes lie, and how to lay one out before its data is known."""

import struct
from collections.abc import Iterable

from zlib_ng.zlib_ng import crc32

from streamconv.containers.damage import MOST_TENSORS, require_at_most
from streamconv.containers.extents import Extent, Extents
from streamconv.storage import File, read_many
from streamconv.tensors import Tensor

LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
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


def lay_out(contents: Iterable[tuple[str, bytes | Tensor, str]]) -> tuple[Extent, ...]:
    """An archive of (member name, data, tensor name). It is zip64 at any size, so there is one layout to trust.

    No byte is written twice, so a tensor's CRC, which is known only afterwards, stands in the central directory alone.
    """
    extents, directory = Extents(), []
    for member, data, name in contents:
        path, head = member.encode(), extents.size
        known = isinstance(data, bytes)
        size, crc = (len(data), crc32(data)) if isinstance(data, bytes) else (data.nbytes, 0)
        flags = UTF8 if known else UTF8 | SIZES_FOLLOW
        extra = struct.pack("<HHQQ", 1, 16, size * known, size * known)
        padding = -(head + LOCAL_HEADER.size + len(path) + len(extra) + 4) % DATA_ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        sizes = IN_ZIP64_FIELD, IN_ZIP64_FIELD, len(path), len(extra)
        extents.write(LOCAL_HEADER.pack(b"PK\x03\x04", ZIP64, flags, 0, 0, FIRST_DAY, crc, *sizes) + path + extra)
        directory.append((path, flags, head, size, crc, None if known or not size else extents.size))
        if isinstance(data, bytes):
            extents.write(data)
        else:
            extents.place(data, name)
            extents.write(struct.pack("<4sIQQ", b"PK\x07\x08", 0, size, size))
    start = extents.size
    for path, flags, head, size, crc, tensor_offset in directory:
        extents.write(struct.pack("<4sHHHHHH", b"PK\x01\x02", ZIP64, ZIP64, flags, 0, 0, FIRST_DAY))
        if tensor_offset is None:
            extents.write(struct.pack("<I", crc))
        else:
            extents.write_crc_of(tensor_offset)
        extents.write(
            struct.pack("<IIHHHHHII", IN_ZIP64_FIELD, IN_ZIP64_FIELD, len(path), 28, 0, 0, 0, 0, IN_ZIP64_FIELD)
        )
        extents.write(path + struct.pack("<HHQQQ", 1, 24, size, size, head))
    end, count = extents.size, len(directory)
    extents.write(struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, ZIP64, ZIP64, 0, 0, count, count, end - start, start))
    extents.write(struct.pack("<4sIQI", b"PK\x06\x07", 0, end, 1))
    short = min(count, 0xFFFF), min(count, 0xFFFF), min(end - start, IN_ZIP64_FIELD), min(start, IN_ZIP64_FIELD)
    extents.write(struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *short, 0))
    return extents.finish()
