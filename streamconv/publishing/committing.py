"""Commits complete drafts as the output. An earlier output is removed only once the new one can take its place.

At every step the manifest that is there lists all that is there, so a rerun recognises the files as its own. The file
that loaders open first is absent for as long as the others are being moved.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from streamconv.manifest import NAME, Manifest
from streamconv.publishing.outputs import Output
from streamconv.publishing.staging import Staging
from streamconv.storage import side_by_side
from streamconv.storage.local_volume import move, remove_empty_folders, sync
from streamconv.storage.volumes import Volume

log = logging.getLogger("streamconv")

LARGEST_RESTORED = 16 << 20  # an entry on S3 that is held in memory while it may have to be put back


def commit(stage: Staging, manifest: Manifest, old: Output) -> None:
    if replaced := [path for path in old.own if path not in stage.committed]:
        log.info("Replacing the %d files of the earlier output in %s.", len(replaced), old.url)
    if not stage.destination.is_local:
        _complete_uploads(stage, manifest, old, replaced)
    elif os.path.exists(old.url):
        _rename_files(stage, manifest, old, replaced)
    else:
        stage.volume.put(f"{stage.folder}/{NAME}", manifest.encode(), stage.destination.work)
        for folder, _, _ in os.walk(stage.folder):
            sync(folder)
        move({stage.folder: old.url})


def _rename_files(stage: Staging, manifest: Manifest, old: Output, replaced: list[str]) -> None:
    """Commits into an existing local folder, by renaming each file.

    The earlier files are only set aside, and go with the staging. If any step fails, all are undone.
    """
    aside, new = f"{stage.folder}-replaced", stage.drafts.keys() - stage.committed
    undoing: list[dict[str, str]] = []

    def move_all(paths: Iterable[str], source: str, target: str) -> None:
        targets = {f"{source}/{path}": f"{target}/{path}" for path in paths}
        undoing.append({target: path for path, target in targets.items()})
        move(targets)

    shutil.rmtree(aside, ignore_errors=True)  # left by a run that was killed here
    stage.volume.put(f"{stage.folder}/{NAME}", manifest.encode(), stage.destination.work)
    if earlier := stage.volume.get(f"{old.url}/{NAME}"):
        stage.volume.put(f"{aside}/{NAME}", earlier, stage.destination.work)
    try:
        move_all([path for path in replaced if path in old.entry], old.url, aside)
        move_all([path for path in replaced if path not in old.entry], old.url, aside)
        undoing.append(
            {f"{aside}/{NAME}": f"{old.url}/{NAME}"} if earlier else {f"{old.url}/{NAME}": f"{aside}/{NAME}"}
        )
        move({f"{stage.folder}/{NAME}": f"{old.url}/{NAME}"})
        move_all(sorted(new - {manifest.entry}), stage.folder, old.url)
        remove_empty_folders(old.url, replaced)
        move_all(new & {manifest.entry}, stage.folder, old.url)
    except BaseException:
        with suppress(OSError):  # then the entry stays absent, and a rerun finishes
            for targets in reversed(undoing):
                move({path: target for path, target in targets.items() if os.path.lexists(path)})
            remove_empty_folders(old.url, new)
        raise


def _complete_uploads(stage: Staging, manifest: Manifest, old: Output, replaced: list[str]) -> None:
    """Commits on S3, by completing each multipart upload.

    S3 has no rename. So the largest upload is completed first, and if the store refuses it, nothing has changed.
    """
    from streamconv.storage.s3_volume import S3Volume

    volume, url, receipts = S3Volume(), old.url, stage.receipts()
    new = sorted(stage.drafts.keys() - stage.committed, key=lambda path: -stage.sizes[path])
    body = [path for path in new if path != manifest.entry]

    def complete(path: str) -> None:
        volume.commit(stage.drafts[path], list(receipts[path]), stage.sizes[path])

    if old.manifest and replaced:
        entries = [path for path in replaced if path in (old.manifest.entry, manifest.entry)]
        first, body = body[:1], body[1:]
        leftovers = tuple(file for file in old.manifest.files if file.path not in stage.drafts)
        with _put_back_on_error(volume, old, entries, unless_changed=first):
            volume.remove(url, entries)
            volume.put(f"{url}/{NAME}", replace(manifest, files=manifest.files + leftovers).encode())
            for path in first:
                complete(path)
        volume.remove(url, [path for path in replaced if path not in first + entries])
    volume.put(f"{url}/{NAME}", manifest.encode())
    side_by_side(complete, body, url)
    if manifest.entry in new:
        complete(manifest.entry)


@contextmanager
def _put_back_on_error(volume: Volume, old: Output, entries: list[str], unless_changed: list[str]) -> Iterator[None]:
    """Restores the earlier manifest and `entries` after an OSError, unless a file in `unless_changed` has changed."""
    paths = [NAME, *(path for path in entries if old.files[path] <= LARGEST_RESTORED)]
    saved = side_by_side(lambda path: volume.get(f"{old.url}/{path}"), paths, old.url)
    before = volume.stamps(old.url, unless_changed)
    try:
        yield
    except OSError:
        with suppress(OSError):
            if volume.stamps(old.url, unless_changed) == before:
                for path, data in zip(paths, saved, strict=True):
                    volume.put(f"{old.url}/{path}", data or b"")
        raise
