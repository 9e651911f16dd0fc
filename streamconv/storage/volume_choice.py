"""The volume that a URL lies on."""

from streamconv.errors import RefusedError
from streamconv.storage.local_volume import LocalVolume
from streamconv.storage.volumes import Volume


def volume_for(url: str) -> Volume:
    if "://" not in url:
        return LocalVolume()
    if not url.startswith("s3://"):
        raise RefusedError(f"streamconv cannot write to {url}. Give a folder or s3://bucket/prefix.")
    from streamconv.storage.s3_volume import S3Volume

    return S3Volume()
