"""The names of modes, and the labels along them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.store.header import (
    METADATA,
    Attributes,
    check_id,
    crc_of,
    damaged,
    encode_document,
    group_document,
    read_document,
)
from slabwise.store.location import Location
from slabwise.store.spill import Shelf, SpilledArray

Labels = tuple[np.ndarray | None, ...]
"""For each mode, its labels, or None if it has none. Text is an object array of ``str``."""

_STRING_BYTES = 96  # beside its characters, as a ``str`` and as NumPy holds it on the way there


def default_names(ndim: int) -> tuple[str, ...]:
    return tuple(f"mode_{mode}" for mode in range(ndim))


@dataclass(frozen=True)
class ShelvedIds:
    """Numbers or times on a shelf, or text, as its UTF-8 and the ``offsets`` in that."""

    cells: SpilledArray
    offsets: SpilledArray | None = None

    @classmethod
    def put(cls, ids: np.ndarray, shelf: Shelf) -> "ShelvedIds":
        if ids.dtype != object:
            return cls(shelf.put(ids))
        import pyarrow as pa

        _, ends, text = pa.array(ids, pa.large_string()).buffers()
        offsets = np.frombuffer(ends, np.int64, len(ids) + 1)
        return cls(shelf.put(np.frombuffer(text, np.uint8, offsets[-1])), shelf.put(offsets))

    @property
    def dtype(self) -> np.dtype:
        return self.cells.dtype if self.offsets is None else np.dtype(object)

    @property
    def n_bytes(self) -> int:
        """What they take once they are read."""
        each = 0 if self.offsets is None else _STRING_BYTES
        return len(self.cells) * self.cells.dtype.itemsize + each * len(self)

    def __len__(self) -> int:
        return len(self.cells) if self.offsets is None else len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.offsets is None:
            return self.cells[rows]
        import pyarrow as pa

        span = range(len(self))[rows]
        offsets = self.offsets[span.start : span.stop + 1]
        buffers = map(pa.py_buffer, (offsets - offsets[0], self.cells[offsets[0] : offsets[-1]]))
        return pa.LargeStringArray.from_buffers(len(span), *buffers).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class ShelvedLabels:
    """A mode's labels in scratch space, in ``runs`` that each fit in memory."""

    runs: Sequence[ShelvedIds]

    @property
    def n_bytes(self) -> int:
        return sum(run.n_bytes for run in self.runs)

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __getitem__(self, index: int) -> Any:
        for run in self.runs:
            if index < len(run):
                return run[index : index + 1][0]
            index -= len(run)
        raise IndexError(index)


def write_labels(location: Location, mode_names: Sequence[str], labels: Labels) -> dict[str, Any]:
    """Write the arrays ``labels/<mode>``, and return the attributes that go with them."""
    for mode, values in enumerate(labels):
        if values is not None:
            write_mode_labels(location, f"labels/{mode}", mode_names[mode], values)
    return finish_labels(location, mode_names, labels)


def finish_labels(location: Location, mode_names: Sequence[str], labels: Labels) -> dict[str, Any]:
    """``write_labels``, where each mode's array is written already."""
    if labelled := [mode for mode, values in enumerate(labels) if values is not None]:
        location.write(f"labels/{METADATA}", group_document({}))
    return {"mode_names": list(mode_names), "labelled_modes": labelled}


def write_mode_labels(
    location: Location, name: str, mode_name: str, values: np.ndarray | ShelvedLabels
) -> None:
    if isinstance(values, ShelvedLabels):
        document, _ = _encoded(values.runs[0][:1], mode_name)
        document["shape"] = document["chunk_grid"]["configuration"]["chunk_shape"] = [len(values)]
        location.stream(f"{name}/c/0", _as_one_chunk(values))
    else:
        document, chunk = _encoded(values, mode_name)
        location.write(f"{name}/c/0", chunk)
    location.write(f"{name}/{METADATA}", encode_document(document))


def _encoded(values: np.ndarray, mode_name: str) -> tuple[dict[str, Any], bytes]:
    """The metadata and the one chunk of a Zarr array."""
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
    return json.loads(files[METADATA].to_bytes()), files["c/0"].to_bytes()


def _as_one_chunk(labels: ShelvedLabels) -> Iterator[bytes]:
    """A chunk is its items, after their count if they are text, and then its checksum."""
    head = len(labels).to_bytes(4, "little") * (labels.runs[0].dtype == object)
    crc = crc_of(head)
    yield head
    for run in labels.runs:
        items = _encoded(run[:], "run")[1][len(head) : -4]
        crc = crc_of(items, crc)
        yield items
    yield crc.to_bytes(4, "little")


def read_labels(header: Attributes) -> Labels:
    modes, labelled = range(len(header["mode_names"])), header["labelled_modes"]
    return tuple(read_mode_labels(header, mode) if mode in labelled else None for mode in modes)


def read_mode_labels(header: Attributes, mode: int) -> np.ndarray:
    parts = [_read(header, path) for path, _ in label_arrays(header, mode)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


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
    location = header.location
    document, chunk = read_document(location, f"{name}/{METADATA}"), location.read(f"{name}/c/0")
    if document is None or chunk is None:
        check_id(location, header.get("id"), name)
        raise damaged(location, f"{name}/{METADATA if document is None else 'c/0'} is missing")
    return decoded(location, name, document, chunk)


def decoded(location: Location, name: str, document: dict[str, Any], chunk: bytes) -> np.ndarray:
    """The labels in an array's one chunk."""
    import zarr
    from zarr.core.buffer.cpu import Buffer

    contents = {METADATA: json.dumps(document).encode(), "c/0": chunk}
    files: Any = {key: Buffer.from_bytes(content) for key, content in contents.items()}
    try:
        values = np.asarray(zarr.open_array(zarr.storage.MemoryStore(files), mode="r")[:])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise damaged(location, f"chunk {name}/c/0 cannot be read ({error})") from error
    return values.astype(object) if values.dtype.kind == "T" else values
