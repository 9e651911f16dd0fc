"""Models on the Hugging Face Hub: hf://org/name[@revision]. Inside, a URL is hf://org/name@commit/path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

from streamconv.errors import RefusedError
from streamconv.storage import local
from streamconv.storage.files import File, Folder


def resolve(location: str) -> tuple[str, str]:
    repo, _, revision = location.removeprefix("hf://").rstrip("/").partition("@")
    with _explained(location, RefusedError):
        if hub.is_offline_mode():
            return hub.snapshot_download(repo, revision=revision or None, allow_patterns=[]), ""
        return f"hf://{repo}@{hub.model_info(repo, revision=revision or None).sha}", ""


def listing(url: str) -> Folder:
    repo, commit, path = _parts(url)
    with _explained(url, RefusedError):
        entries = {e.path.rpartition("/")[2]: e for e in hub.list_repo_tree(repo, path or None, revision=commit)}
    files = {n: File(f"{url}/{n}", e.size, commit) for n, e in sorted(entries.items()) if isinstance(e, hub.RepoFile)}
    return Folder(url, files, tuple(sorted(entries.keys() - files.keys())))


def read(file: File, start: int, stop: int) -> bytes:
    repo, commit, path = _parts(file.url)
    if isinstance(cached := hub.try_to_load_from_cache(repo, path, revision=commit), str):
        return local.read(local.stat(cached), start, stop)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with _explained(file.url, OSError):
        response = http_backoff("GET", hub.hf_hub_url(repo, path, revision=commit), headers=headers)
        hf_raise_for_status(response)
    if len(response.content) != stop - start:
        raise OSError(f"{file.url}: asked for {stop - start} bytes and got {len(response.content)}")
    return bytes(response.content)


def download(file: File) -> File:
    """The file's copy in the hub cache of this machine."""
    repo, commit, path = _parts(file.url)
    with _explained(file.url, OSError):
        return local.stat(hub.hf_hub_download(repo, path, revision=commit))


def _parts(url: str) -> tuple[str, str, str]:
    repo, _, rest = url.removeprefix("hf://").partition("@")
    commit, _, path = rest.partition("/")
    return repo, commit, path


@contextmanager
def _explained(url: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class, and differ between its releases
        cause = re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0])  # a signed URL is a credential
        fix = "Check the name and the network; for a private or gated model, run `hf auth login`."
        raise kind(f"{url} cannot be read ({type(error).__name__}: {cause}). {fix}") from None
