"""Zarr arrays that other programs wrote, in version 2 or 3.

Each array is opened by its own metadata, since what a group has consolidated may be out of date.
"""

from contextlib import suppress
from typing import Any

import zarr

from slabwise.store.location import unless_unlisted
from slabwise.store.retrying import RetryingStore, open_store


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
