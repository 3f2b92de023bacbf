"""File systems for URLs. Calls share an S3 client, which takes a third of a second to make."""

import os
import time
from typing import Any

_KEPT_SECONDS = 60  # after which an edit to a file of credentials is seen
_kept: dict[tuple, tuple[Any, float]] = {}


def connect(url: str) -> tuple[Any, str]:
    """The file system that serves ``url``, and the path in it. It remembers no listing.

    fsspec's own cache would keep a client whose credentials have left the environment.
    """
    import fsspec

    filesystem, key = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
    if url.startswith(("s3://", "s3a://")):
        setting = os.getpid(), repr(filesystem.storage_options), frozenset(os.environ.items())
        kept, until = _kept.get(setting, (None, 0))
        if time.monotonic() < until:
            return kept, key
        forget_clients()
        _kept[setting] = filesystem, time.monotonic() + _KEPT_SECONDS
    return filesystem, key


def forget_clients() -> None:
    """After a failure the user may mend the credentials, so the next call reads them anew."""
    _kept.clear()
