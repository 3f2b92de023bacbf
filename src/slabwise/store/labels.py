"""The names of modes, and the labels along them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.store.chunks import encode_array
from slabwise.store.header import METADATA, Attributes, damaged, group_document
from slabwise.store.location import Location

Labels = tuple[np.ndarray | None, ...]
"""For each mode, its labels, or None if it has none. Text is an object array of ``str``."""


def default_names(ndim: int) -> tuple[str, ...]:
    return tuple(f"mode_{mode}" for mode in range(ndim))


def write_labels(location: Location, mode_names: Sequence[str], labels: Labels) -> dict[str, Any]:
    """Write the arrays ``labels/<mode>``, and return the attributes that go with them."""
    labelled = {mode: values for mode, values in enumerate(labels) if values is not None}
    if labelled:
        location.write(f"labels/{METADATA}", group_document({}))
    for mode, values in labelled.items():
        data = values.astype(np.dtypes.StringDType()) if values.dtype == object else values
        for key, content in encode_array(data=data, chunks=data.shape).items():
            location.write(f"labels/{mode}/{key}", content)
    return {"mode_names": list(mode_names), "labelled_modes": list(labelled)}


def read_labels(header: Attributes) -> Labels:
    return tuple(
        _read(header.location, f"labels/{mode}") if mode in header["labelled_modes"] else None
        for mode in range(len(header["mode_names"]))
    )


def _read(location: Location, name: str) -> np.ndarray:
    import zarr
    from zarr.core.buffer.cpu import Buffer

    files: dict[str, Any] = {}
    for key in (METADATA, "c/0"):
        content = location.read(f"{name}/{key}")
        if content is None:
            raise damaged(location, f"{name}/{key} is missing")
        files[key] = Buffer.from_bytes(content)
    try:
        values = np.asarray(zarr.open_array(zarr.storage.MemoryStore(files), mode="r")[:])
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(location, f"chunk {name}/c/0 cannot be read ({error})") from error
    return values.astype(object) if values.dtype.kind == "T" else values
