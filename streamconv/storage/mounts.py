"""What kind of file system holds a path, and what that kind can be trusted with."""

import functools
import os
import re
from pathlib import Path

LOCAL_FILE_SYSTEMS = {"", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
# These keep what several hosts write to different pages of one file. Others may not: SeaweedFS silently loses it.
CLUSTER_FILE_SYSTEMS = {"beegfs", "ceph", "gpfs", "lustre", "nfs", "nfs4", "panfs", "wekafs"}
# These take one writer for each file, in order, and have no atomic rename.
OBJECT_MOUNTS = ("mountpoint-s3", "s3fs", "gcsfuse", "goofys", "geesefs", "rclone", "blobfuse")
# A file system's own entries: its snapshots, and deleted files that a reader still has open.
HOUSEKEEPING = re.compile(r"lost\+found|\.snap(shots?)?|\.zfs|\.nfs[0-9a-zA-Z]+|\.fuse_hidden\w+|\.smbdelete\w+")


@functools.cache
def file_system(path: str) -> str:
    """The type of the file system that holds `path`, or "" where the system has no /proc to tell."""
    mounts = mount_points()
    return next((mounts[str(p)] for p in (Path(path), *Path(path).parents) if str(p) in mounts), "")


def mount_points() -> dict[str, str]:
    """The type of file system at each mount point."""
    table, mounts = Path("/proc/self/mounts"), {}
    if not table.exists():
        return {}
    for line in os.fsdecode(table.read_bytes()).splitlines():
        device, point, kind, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), point)
        mounts[point] = f"fuse.{device}" if kind == "fuse" else kind
    return mounts


def is_remote(url: str) -> bool:
    return "://" in url or file_system(os.path.dirname(url)) not in LOCAL_FILE_SYSTEMS


def takes_writers_on_several_nodes(folder: str) -> bool:
    return file_system(folder) in LOCAL_FILE_SYSTEMS | CLUSTER_FILE_SYSTEMS


def is_object_store(folder: str) -> bool:
    return file_system(folder).removeprefix("fuse.").startswith(OBJECT_MOUNTS)
