"""Reading from S3 and its like, and the client for it. The AWS variables apply."""

import errno
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from streamconv.errors import RefusedError, SourceChangedError
from streamconv.storage.files import File, Folder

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
    if address_of(url)["Key"] and name in listing(folder).files:
        pointer = get(url) if name == "latest" else None
        return (f"{folder}/{pointer.decode().strip()}", "") if pointer else (folder, name)
    return url, ""


def listing(url: str) -> Folder:
    found, folders = {}, []
    for page in pages_below(url, Delimiter="/"):
        for entry in page.get("Contents", ()):
            if name := entry["Key"].rpartition("/")[2]:
                found[name] = File(f"{url}/{name}", entry["Size"], entry["ETag"])
        folders += [entry["Prefix"].split("/")[-2] for entry in page.get("CommonPrefixes", ())]
    return Folder(url, found, tuple(folders))


def read(file: File, start: int, stop: int) -> bytes:
    try:
        with request(file.url) as client:
            reply = client.get_object(**address_of(file.url), Range=f"bytes={start}-{stop - 1}", IfMatch=file.version)
            return reply["Body"].read()  # type: ignore[no-any-return]
    except (FileExistsError, FileNotFoundError):
        raise SourceChangedError.of(file.url) from None


def get(url: str) -> bytes | None:
    with suppress(FileNotFoundError), request(url) as client:
        return client.get_object(**address_of(url))["Body"].read()  # type: ignore[no-any-return]
    return None


def address_of(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def prefix_of(url: str) -> str:
    return address_of(f"{url}/")["Key"]


def pages_below(url: str, **options: str) -> list[dict[str, Any]]:
    with request(url) as client:
        paginator = client.get_paginator("list_objects_v2")
        return list(paginator.paginate(Bucket=address_of(url)["Bucket"], Prefix=prefix_of(url), **options))


@functools.cache
def _client() -> Any:
    try:
        return boto3.Session().client("s3", config=Config(max_pool_connections=64, retries={"mode": "standard"}))
    except ValueError:
        raise RefusedError("The S3 endpoint is no URL. Check AWS_ENDPOINT_URL and the AWS profile.") from None


@contextmanager
def request(url: str) -> Iterator[Any]:
    """Yields the S3 client, and turns its errors into OSErrors.

    They keep only the error's code: a server's message may quote the access key.
    """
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
