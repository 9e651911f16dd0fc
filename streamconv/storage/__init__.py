"""Bytes at a path or URL."""

from streamconv.storage.files import Buffer, File, Folder, read_many, store_for

__all__ = ["Buffer", "File", "Folder", "read_many", "store_for"]
