"""Writing to S3. A draft is a multipart upload, and completing it commits it."""

import errno
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from streamconv.storage import s3
from streamconv.storage.files import Buffer
from streamconv.storage.remote import side_by_side
from streamconv.storage.s3 import address_of, request
from streamconv.storage.volumes import Receipt


class S3Writer:
    """Uploads a range of a draft in parts.

    The server checks each part against the checksum that boto3 sends, and refuses one after the commit.
    """

    def __init__(self, draft: str, start: int, part_size: int) -> None:
        self.draft, self.part_size = draft, part_size
        self.number = start // part_size + 1
        self.part = io.BytesIO()
        self.receipts: list[Receipt] = []

    def write(self, buffers: list[Buffer]) -> None:
        for data in buffers:
            while len(data) > (room := self.part_size - self.part.tell()):
                self.part.write(data[:room])
                self.upload()
                data = data[room:]
            self.part.write(data)

    def upload(self) -> None:
        self.part.seek(0)
        with request(_url_of(self.draft)) as client:
            reply = client.upload_part(**_upload_of(self.draft), PartNumber=self.number, Body=self.part)
        self.receipts.append((self.number, reply["ETag"].strip('"')))
        self.number, self.part = self.number + 1, io.BytesIO()


class S3Volume:
    def files(self, url: str) -> dict[str, int]:
        return {path: size for path, (size, _) in _objects(url).items()}

    def stamps(self, url: str, paths: Sequence[str]) -> list[str]:
        found = _objects(url)
        return [found[path][1] if path in found else "" for path in paths]

    def get(self, url: str) -> bytes | None:
        return s3.get(url)

    def put(self, url: str, data: bytes, scratch: str = "") -> None:
        with request(url) as client:
            client.put_object(**address_of(url), Body=data)

    def claim(self, url: str, data: bytes) -> bool:
        with suppress(FileExistsError), request(url) as client:
            client.put_object(**address_of(url), Body=data, IfNoneMatch="*")
            return True
        return False

    def point(self, url: str, name: str, scratch: str) -> None:
        self.put(url, f"{name}\n".encode())

    def require_removable(self, folder: str, paths: Sequence[str]) -> None:
        """Does nothing: S3 cannot tell whether a delete is allowed without trying it."""

    def remove(self, folder: str, paths: Sequence[str]) -> None:
        def delete(path: str) -> None:
            with request(f"{folder}/{path}") as client:
                client.delete_object(**address_of(f"{folder}/{path}"))

        side_by_side(delete, paths, folder)

    def draft(self, url: str, size: int, staged_at: str) -> str:
        with request(url) as client:
            return f"{url} {client.create_multipart_upload(**address_of(url))['UploadId']}"

    def is_draft(self, draft: str, size: int) -> bool:
        with suppress(FileNotFoundError), request(_url_of(draft)) as client:
            client.list_parts(**_upload_of(draft), MaxParts=1)
            return True
        return False

    @contextmanager
    def writer(self, draft: str, start: int, stop: int, part_size: int) -> Iterator[S3Writer]:
        writer = S3Writer(draft, start, part_size)
        yield writer
        writer.upload()

    def unconfirmed(self, draft: str, receipts: Sequence[Receipt]) -> set[Receipt]:
        with request(_url_of(draft)) as client:
            pages = client.get_paginator("list_parts").paginate(**_upload_of(draft))
            listed = {(part["PartNumber"], part["ETag"].strip('"')) for page in pages for part in page.get("Parts", ())}
        return set(receipts) - listed

    def commit(self, draft: str, receipts: Sequence[Receipt], size: int) -> None:
        """Completes the upload from the parts that workers reported, as a listing may lack some.

        If the object then has another size, it is deleted again.
        """
        url = _url_of(draft)
        parts = [{"PartNumber": number, "ETag": f'"{tag}"'} for number, tag in sorted(receipts)]
        with request(url) as client:
            client.complete_multipart_upload(**_upload_of(draft), MultipartUpload={"Parts": parts})
            if (found := client.head_object(**address_of(url))["ContentLength"]) != size:
                client.delete_object(**address_of(url))
                raise OSError(errno.EIO, f"S3 made {found:,} bytes of an upload of {size:,}", url)

    def abandon(self, url: str) -> None:
        """Give up every draft for `url`."""
        address = address_of(url)
        with suppress(FileNotFoundError), request(url) as client:
            paginator = client.get_paginator("list_multipart_uploads")
            pages = paginator.paginate(Bucket=address["Bucket"], Prefix=address["Key"])
            for upload in [upload for page in pages for upload in page.get("Uploads", ())]:
                if upload["Key"] == address["Key"]:
                    client.abort_multipart_upload(**address, UploadId=upload["UploadId"])


def _objects(url: str) -> dict[str, tuple[int, str]]:
    """The size and the ETag of each object below `url`."""
    skip = len(s3.prefix_of(url))
    entries = (entry for page in s3.pages_below(url) for entry in page.get("Contents", ()))
    return {entry["Key"][skip:]: (entry["Size"], entry["ETag"]) for entry in entries if entry["Key"][skip:]}


def _url_of(draft: str) -> str:
    return draft.rpartition(" ")[0]


def _upload_of(draft: str) -> dict[str, str]:
    return address_of(_url_of(draft)) | {"UploadId": draft.rpartition(" ")[2]}
