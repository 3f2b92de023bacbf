"""The names of modes, and the labels along them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.store.header import (
    METADATA,
    Attributes,
    check_id,
    damaged,
    encode_document,
    group_document,
    read_document,
)
from slabwise.store.location import Location

Labels = tuple[np.ndarray | None, ...]
"""For each mode, its labels, or None if it has none. Text is an object array of ``str``."""

_STRING_BYTES = 96  # beside its characters, as a ``str`` and as NumPy holds it on the way there


def default_names(ndim: int) -> tuple[str, ...]:
    return tuple(f"mode_{mode}" for mode in range(ndim))


def write_labels(location: Location, mode_names: Sequence[str], labels: Labels) -> dict[str, Any]:
    """Write the arrays ``labels/<mode>``, and return the attributes that go with them."""
    labelled = {mode: values for mode, values in enumerate(labels) if values is not None}
    if labelled:
        location.write(f"labels/{METADATA}", group_document({}))
    for mode, values in labelled.items():
        write_mode_labels(location, f"labels/{mode}", mode_names[mode], values)
    return {"mode_names": list(mode_names), "labelled_modes": list(labelled)}


def write_mode_labels(location: Location, name: str, mode_name: str, values: np.ndarray) -> None:
    import zarr
    from zarr.codecs import Crc32cCodec

    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        data=values.astype(np.dtypes.StringDType()) if values.dtype == object else values,
        chunks=values.shape,
        compressors=Crc32cCodec(),
        dimension_names=[mode_name],
        zarr_format=3,
        config={"write_empty_chunks": True},
    )
    location.write(f"{name}/c/0", files["c/0"].to_bytes())
    location.write(f"{name}/{METADATA}", encode_document(json.loads(files[METADATA].to_bytes())))


def read_labels(header: Attributes) -> Labels:
    def of(mode: int) -> np.ndarray:
        parts = [_read(header, path) for path, _ in label_arrays(header, mode)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    modes = range(len(header["mode_names"]))
    return tuple(of(mode) if mode in header["labelled_modes"] else None for mode in modes)


def reading_bytes(header: Attributes) -> int:
    """The memory that ``read_labels`` takes, from the sizes of the files."""
    location, total = header.location, 0
    for mode in header["labelled_modes"]:
        for name, length in label_arrays(header, mode):
            is_text = b'"vlen-utf8"' in (location.read(f"{name}/{METADATA}") or b"")
            total += 3 * location.size(f"{name}/c/0") + is_text * _STRING_BYTES * length
    return total


def label_arrays(header: Attributes, mode: int) -> list[tuple[str, int]]:
    """The paths and lengths of the arrays that hold a mode's labels: several after an append."""
    if listed := header.get("label_arrays", {}).get(str(mode)):
        return list(listed)
    return [(f"labels/{mode}", header["shape"][mode] if "shape" in header else 0)]


def _read(header: Attributes, name: str) -> np.ndarray:
    import zarr
    from zarr.core.buffer.cpu import Buffer

    location = header.location
    read_document(location, f"{name}/{METADATA}")  # which checks it
    files: dict[str, Any] = {}
    for key in (METADATA, "c/0"):
        content = location.read(f"{name}/{key}")
        if content is None:
            check_id(location, header.get("id"), name)
            raise damaged(location, f"{name}/{key} is missing")
        files[key] = Buffer.from_bytes(content)
    try:
        values = np.asarray(zarr.open_array(zarr.storage.MemoryStore(files), mode="r")[:])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise damaged(location, f"chunk {name}/c/0 cannot be read ({error})") from error
    return values.astype(object) if values.dtype.kind == "T" else values
