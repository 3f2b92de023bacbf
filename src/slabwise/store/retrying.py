"""Others' Zarr data at a URL: reads that outlast a busy server, and that carry no secret."""

import asyncio
from typing import Any

import fsspec
from zarr.storage import FsspecStore

from slabwise.errors import without_secrets
from slabwise.store.location import RETRY_PAUSES, is_passing

_HARMLESS = {"anon", "endpoint_url", "region_name", "requester_pays", "use_ssl", "client_kwargs"}
_OF_NO_EFFECT = {"asynchronous", "skip_instance_cache", "use_listings_cache"}


class RetryingStore(FsspecStore):
    """Asks again for a key when the failure may pass."""

    async def get(self, *args: Any, **options: Any) -> Any:
        for pause in RETRY_PAUSES:
            try:
                return await super().get(*args, **options)
            except Exception as error:
                if not is_passing(error):
                    raise
                await asyncio.sleep(pause)
        return await super().get(*args, **options)


def open_store(location: str, options: dict[str, Any] | None = None) -> Any:
    """What to hand to Zarr or xarray in place of a path or a URL."""
    return RetryingStore.from_url(location, options, True) if "://" in location else location


def public_address(store: FsspecStore) -> tuple[str, dict[str, Any]] | None:
    """The URL and options with which a worker opens ``store``, or None if that takes a secret.

    What comes from fsspec's configuration is left out, as each worker has its own.
    """
    filesystem = getattr(store.fs, "sync_fs", store.fs)
    protocols = filesystem.protocol
    configured: dict[str, Any] = {}
    for protocol in [protocols] if isinstance(protocols, str) else protocols:
        configured |= fsspec.config.conf.get(protocol, {})
    options = {
        name: value
        for name, value in filesystem.storage_options.items()
        if name not in _OF_NO_EFFECT and configured.get(name) != value
    }
    url = filesystem.unstrip_protocol(store.path)
    names, text = {*options, *(options.get("client_kwargs") or ())}, f"{url} {options}"
    is_public = names <= _HARMLESS and not filesystem.storage_args and without_secrets(text) == text
    return (url, options) if is_public else None
