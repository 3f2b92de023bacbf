"""Zarr arrays that other programs wrote, in version 2 or 3."""

from typing import Any

import zarr


def open_arrays(location: str) -> dict[str, Any]:
    """Every array at or below ``location``, read-only, by its path. A lone array's path is ""."""
    node = zarr.open(store=location, mode="r")
    if isinstance(node, zarr.Array):
        return {"": node}
    members = sorted(node.members(max_depth=None), key=lambda member: member[0])
    return {name: member for name, member in members if isinstance(member, zarr.Array)}


def dimension_names(array: Any) -> tuple[str, ...] | None:
    """The names that Zarr v3, or xarray in v2, gives an array's modes."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None
