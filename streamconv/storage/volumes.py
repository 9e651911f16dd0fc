"""Storage that outputs are written to."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from streamconv.storage.files import Buffer

# A trace of a write, by which its arrival can be checked later: an offset and the bytes there, in hex; or the number
# of an S3 part and its ETag.
Receipt = tuple[int, str]
LINK, UNREADABLE = -1, -2  # in place of a size: a link, and a folder that may not be read


class Writer(Protocol):
    """Fills a range of a draft from its start. Once its context has ended, the bytes are durable."""

    receipts: list[Receipt]

    def write(self, buffers: list[Buffer]) -> None: ...


class Volume(Protocol):
    """The operations on storage that outputs are written to.

    A draft is a file that many workers fill, and that nobody sees at its URL until it is committed.
    """

    def files(self, url: str) -> dict[str, int]:
        """The size of everything below `url`, by relative path. A link is not followed; an empty folder ends in /."""

    def stamps(self, url: str, paths: Sequence[str]) -> list[str]:
        """For each file, a text that changes whenever it is written. It is empty for a file that is absent."""

    def get(self, url: str) -> bytes | None: ...

    def put(self, url: str, data: bytes, scratch: str = "") -> None:
        """Writes a whole file. With a `scratch` folder on the same volume, it does so atomically and durably."""

    def claim(self, url: str, data: bytes) -> bool:
        """Creates `url` unless it exists, and returns whether it did."""

    def point(self, url: str, name: str, scratch: str) -> None:
        """Make `url` stand for its sibling `name`, atomically."""

    def require_removable(self, folder: str, paths: Sequence[str]) -> None:
        """Raises the OSError that `remove` would, as far as that can be told without removing anything."""

    def remove(self, folder: str, paths: Sequence[str]) -> None:
        """Deletes `paths`, never through a link. Also removes the folders that this leaves empty below `folder`."""

    def draft(self, url: str, size: int, staged_at: str) -> str: ...

    def is_draft(self, draft: str, size: int) -> bool:
        """Whether the draft is still open: False once it is committed, abandoned or plainly not what `draft` made."""

    def writer(self, draft: str, start: int, stop: int, part_size: int) -> AbstractContextManager[Writer]: ...

    def unconfirmed(self, draft: str, receipts: Sequence[Receipt]) -> set[Receipt]:
        """The receipts that the storage, asked afresh, does not confirm."""
