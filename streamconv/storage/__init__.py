"""Bytes at a path or URL."""

from streamconv.storage.files import Buffer, File, Folder, store_for
from streamconv.storage.mounts import is_remote
from streamconv.storage.remote import read_many, side_by_side

__all__ = ["Buffer", "File", "Folder", "is_remote", "read_many", "side_by_side", "store_for"]
