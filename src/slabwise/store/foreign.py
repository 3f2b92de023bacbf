"""Zarr arrays that other programs wrote, in version 2 or 3.

Each array is opened by its own metadata, since what a group has consolidated may be out of date.
Reads at a URL outlast a busy server, and carry no secret to a worker.
"""

import asyncio
from contextlib import suppress
from typing import Any

import fsspec
import zarr

from slabwise.errors import without_secrets
from slabwise.store.location import RETRY_PAUSES, is_passing, unless_unlisted

_HARMLESS = {"anon", "endpoint_url", "region_name", "requester_pays", "use_ssl", "client_kwargs"}
_OF_NO_EFFECT = {"asynchronous", "skip_instance_cache", "use_listings_cache"}


class RetryingStore(zarr.storage.FsspecStore):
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


def public_address(store: zarr.storage.FsspecStore) -> tuple[str, dict[str, Any]] | None:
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


def open_node(location: str) -> Any:
    """The array or the group at ``location``, read-only."""
    return zarr.open(store=open_store(location), mode="r", use_consolidated=False)


def member(group: Any, path: str) -> Any:
    """The array at ``path`` in ``group``, or None. It takes no listing."""
    with suppress(FileNotFoundError, ValueError):
        path = (group.store_path / path.strip("/")).path
        return zarr.open_array(group.store, path=path, zarr_format=group.metadata.zarr_format)
    return None


def arrays_in(group: Any) -> dict[str, Any]:
    """Every array below ``group``, by its path."""
    if _is_on_web(group.store):  # where listings are absent or guessed from a page's links
        whole = zarr.open_group(group.store, mode="r", path=group.path)
        if whole.metadata.consolidated_metadata is not None:
            found = {name: member(group, name) for name, _ in whole.members(max_depth=None)}
            return {name: found[name] for name in sorted(found) if found[name] is not None}
    with unless_unlisted():
        members = sorted(group.members(max_depth=None), key=lambda each: each[0])
        return {name: array for name, array in members if isinstance(array, zarr.Array)}
    return {}


def _is_on_web(store: Any) -> bool:
    return isinstance(store, zarr.storage.FsspecStore) and "http" in store.fs.protocol


def reopened(array: Any) -> Any:
    """``array`` with the metadata that its store now has."""
    with suppress(FileNotFoundError):
        own = zarr.open_array(array.store, path=array.path, zarr_format=array.metadata.zarr_format)
        return zarr.Array(zarr.AsyncArray(own.metadata, array.store_path, array.config))
    return array


def group_of(array: Any) -> Any:
    """The group that holds ``array``, or None if there is none that may be read."""
    store, path = array.store, array.path.rpartition("/")[0]
    if not array.path and isinstance(store, zarr.storage.LocalStore):
        store = zarr.storage.LocalStore(store.root.absolute().parent, read_only=True)
    elif not array.path and isinstance(store, zarr.storage.FsspecStore):
        above = store.path.rstrip("/").rpartition("/")[0]
        store = RetryingStore(store.fs, True, above, store.allowed_exceptions)
    elif not array.path:
        return None
    with suppress(Exception):  # the folder above may be anything, and closed to this user
        version = array.metadata.zarr_format
        return zarr.open_group(
            store, mode="r", path=path, zarr_format=version, use_consolidated=False
        )
    return None


def dimension_names(array: Any) -> tuple[str | None, ...] | None:
    """The names that Zarr v3, or xarray in v2, gives an array's modes."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and any(names) and len(names) == array.ndim else None
