"""S3 and its like, as a store and as a volume. A draft is a multipart upload. The AWS variables apply."""

import errno
import functools
import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from streamconv.errors import RefusedError, SourceChangedError
from streamconv.storage.files import File, Folder
from streamconv.storage.remote import side_by_side
from streamconv.storage.volumes import Write

try:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
except ModuleNotFoundError:
    raise RefusedError("s3:// needs boto3. Install streamconv with its `s3` extra, or `pip install boto3`.") from None

ERROR_NUMBERS = {403: errno.EACCES, 404: errno.ENOENT, 409: errno.EEXIST, 412: errno.EEXIST, 507: errno.ENOSPC}
_making_client = threading.Lock()


def resolve(location: str) -> tuple[str, str]:
    url = location.rstrip("/")
    folder, _, name = url.rpartition("/")
    if _address(url)["Key"] and name in listing(folder).files:
        pointer = get(url) if name == "latest" else None
        return (f"{folder}/{pointer.decode().strip()}", "") if pointer else (folder, name)
    return url, ""


def listing(url: str) -> Folder:
    found, folders = {}, []
    for page in _pages(url, Delimiter="/"):
        for entry in page.get("Contents", ()):
            if name := entry["Key"].rpartition("/")[2]:
                found[name] = File(f"{url}/{name}", entry["Size"], entry["ETag"])
        folders += [entry["Prefix"].split("/")[-2] for entry in page.get("CommonPrefixes", ())]
    return Folder(url, found, tuple(folders))


def read(file: File, start: int, stop: int) -> bytes:
    try:
        with _request(file.url) as client:
            reply = client.get_object(**_address(file.url), Range=f"bytes={start}-{stop - 1}", IfMatch=file.version)
            return reply["Body"].read()  # type: ignore[no-any-return]
    except (FileExistsError, FileNotFoundError):
        raise SourceChangedError.of(file.url) from None


def files(url: str) -> dict[str, int]:
    skip = len(_prefix(url))
    entries = (entry for page in _pages(url) for entry in page.get("Contents", ()))
    return {entry["Key"][skip:]: entry["Size"] for entry in entries if not entry["Key"].endswith("/")}


def get(url: str) -> bytes | None:
    with suppress(FileNotFoundError), _request(url) as client:
        return client.get_object(**_address(url))["Body"].read()  # type: ignore[no-any-return]
    return None


def put(url: str, data: bytes, scratch: str = "") -> None:
    with _request(url) as client:
        client.put_object(**_address(url), Body=data)


def claim(url: str, data: bytes) -> bool:
    with suppress(FileExistsError), _request(url) as client:
        client.put_object(**_address(url), Body=data, IfNoneMatch="*")
        return True
    return False


def point(url: str, name: str, scratch: str) -> None:
    put(url, f"{name}\n".encode())


def remove(folder: str, paths: Sequence[str]) -> None:
    def delete(path: str) -> None:
        with _request(folder) as client:
            client.delete_object(**_address(f"{folder}/{path}"))

    side_by_side(delete, paths, folder)


def draft(url: str, size: int, staged_at: str) -> str:
    with _request(url) as client:
        return f"{url} {client.create_multipart_upload(**_address(url))['UploadId']}"


def is_draft(draft: str) -> bool:
    with suppress(FileNotFoundError), _request(draft.rpartition(" ")[0]) as client:
        client.list_parts(**_upload(draft), MaxParts=1)
        return True
    return False


@contextmanager
def writer(draft: str, number: int, start: int, stop: int) -> Iterator[Write]:
    """The server checks the part against the checksum that boto3 sends, and refuses one that comes after the commit."""
    part = io.BytesIO()
    yield part.writelines
    part.seek(0)
    with _request(draft.rpartition(" ")[0]) as client:
        client.upload_part(**_upload(draft), PartNumber=number + 1, Body=part)


def commit(draft: str, url: str) -> None:
    with _request(url) as client:
        pages = client.get_paginator("list_parts").paginate(**_upload(draft))
        parts = [{key: part[key] for key in ("ETag", "PartNumber")} for page in pages for part in page["Parts"]]
        client.complete_multipart_upload(**_upload(draft), MultipartUpload={"Parts": parts})


def abandon(url: str) -> None:
    address = _address(url)
    with suppress(FileNotFoundError), _request(url) as client:
        pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=address["Bucket"], Prefix=address["Key"])
        for upload in [upload for page in pages for upload in page.get("Uploads", ())]:
            if upload["Key"] == address["Key"]:
                client.abort_multipart_upload(**address, UploadId=upload["UploadId"])


def _address(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _upload(draft: str) -> dict[str, str]:
    url, _, upload = draft.rpartition(" ")
    return _address(url) | {"UploadId": upload}


def _prefix(url: str) -> str:
    return _address(f"{url}/")["Key"]


def _pages(url: str, **options: str) -> list[dict[str, Any]]:
    with _request(url) as client:
        paginator = client.get_paginator("list_objects_v2")
        return list(paginator.paginate(Bucket=_address(url)["Bucket"], Prefix=_prefix(url), **options))


@functools.cache
def _client() -> Any:
    try:
        return boto3.Session().client("s3", config=Config(max_pool_connections=64, retries={"mode": "standard"}))
    except ValueError:
        raise RefusedError("The S3 endpoint is no URL. Check AWS_ENDPOINT_URL and the AWS profile.") from None


@contextmanager
def _request(url: str) -> Iterator[Any]:
    """Errors become OSErrors that keep only the error's code: a server's message may quote the access key."""
    try:
        with _making_client:
            client = _client()
        yield client
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise OSError(ERROR_NUMBERS.get(status, errno.EIO), f"S3 says {error.response['Error']['Code']}", url) from None
    except NoCredentialsError:
        raise OSError(errno.EACCES, "no AWS credentials (set AWS_PROFILE or the key variables)", url) from None
    except BotoCoreError as error:
        raise OSError(errno.EIO, f"S3 cannot be reached ({type(error).__name__})", url) from None
