"""Numeric Zarr arrays whose chunks are raw bytes and a CRC32C.

They are read and written here, because Zarr reads a missing chunk as zeros, copies each chunk
several times, and cannot map one.
"""

import functools
import io
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slabwise.errors import StoreError
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.header import (
    METADATA,
    check_id,
    crc_of,
    damaged,
    encode_document,
    read_document,
    write_header,
)
from slabwise.store.location import Folder, Location
from slabwise.store.mapping import copied, map_range, shared_map

CHUNK_BYTES = 32 << 20
_CRC_STEP = 512 << 10  # bytes: a step's copy stays in the cache
_SETTLED_SECONDS = 2  # a file any younger could change again without a change in its times


@functools.lru_cache(64)
def _sound_files(store_id: str | None, name: str) -> dict[str, tuple[int, ...]]:
    """The files of an array that this process has checked, however often it opens the store."""
    return {}


class ChunkedArray:
    """One array of a store. Shapes, boxes and blocks here have their axes in storage order.

    ``order[n]`` is the array's own axis that is n-th in storage. With ``store_id``, a chunk is
    trusted only while the store at ``location`` is still that one.
    """

    def __init__(
        self,
        location: Location,
        name: str,
        shape: Sequence[int],
        chunks: Sequence[int],
        dtype: np.dtype,
        order: Sequence[int] | None = None,
        store_id: str | None = None,
    ) -> None:
        self.location, self.name, self.store_id = location, name, store_id
        self.shape, self.chunks = tuple(shape), tuple(chunks)
        # By its name, so that it is marked native where it is: C extensions refuse other buffers.
        self.dtype = np.dtype(np.dtype(dtype).newbyteorder("<").str)
        self.order = tuple(order or range(len(shape)))
        self._checked: dict[str, tuple[int, ...]] = {}
        self.written: dict[tuple[int, ...], int] = {}  # each chunk's checksum, by its index

    @classmethod
    def open(cls, location: Location, name: str, store_id: str | None = None) -> "ChunkedArray":
        document = read_document(location, f"{name}/{METADATA}")
        if document is None:
            raise damaged(location, f"{name}/{METADATA} is missing")
        try:
            codecs = {codec["name"]: codec.get("configuration", {}) for codec in document["codecs"]}
            shape, chunks = (
                document["shape"],
                document["chunk_grid"]["configuration"]["chunk_shape"],
            )
            order = codecs.pop("transpose", {"order": range(len(shape))})["order"]
            if list(codecs) != ["bytes", "crc32c"] or codecs["bytes"].get("endian") == "big":
                raise ValueError(f"its codecs are {list(codecs)}")
            shape, chunks = [shape[axis] for axis in order], [chunks[axis] for axis in order]
            array = cls(
                location, name, shape, chunks, np.dtype(document["data_type"]), order, store_id
            )
            grid = [-(-length // step) for length, step in zip(shape, chunks, strict=True)]
            array._listed = np.array(document["attributes"]["crc32c"], np.uint32).reshape(grid)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            fault = f"{name}/{METADATA} is not as Slabwise wrote it ({error})"
            raise damaged(location, fault) from error
        return array

    @functools.cached_property
    def _listed(self) -> np.ndarray:
        """Each chunk's checksum, from the metadata. An array that was not opened reads it now."""
        own = ChunkedArray.open(self.location, self.name)
        if any(getattr(own, n) != getattr(self, n) for n in ("shape", "chunks", "dtype", "order")):
            raise damaged(self.location, f"{self.name} does not match the store's attributes")
        return own._listed

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def own_shape(self) -> tuple[int, ...]:
        """The shape as Zarr shows it."""
        return tuple(self.shape[axis] for axis in np.argsort(self.order))

    def write_metadata(self, dimension_names: Sequence[str] | None = None) -> None:
        back, own_name = np.argsort(self.order), self.name.replace("/", "_")
        codecs = [_named("transpose", order=list(map(int, self.order)))] * any(np.diff(back) < 0)
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(map(int, self.own_shape)),
            "data_type": self.dtype.name,
            "chunk_grid": _named("regular", chunk_shape=[int(self.chunks[n]) for n in back]),
            "chunk_key_encoding": _named("default", separator="/"),
            "fill_value": self.dtype.type(0).item(),
            "codecs": [*codecs, _named("bytes", endian="little"), {"name": "crc32c"}],
            "dimension_names": dimension_names or [f"{own_name}_{n}" for n in range(len(back))],
            "attributes": {"crc32c": [crc for _, crc in sorted(self.written.items())]},
        }
        self.location.write(f"{self.name}/{METADATA}", encode_document(document))

    def write_chunk(self, index: Sequence[int], block: np.ndarray) -> None:
        """Write one chunk. A block at the array's edge is padded, as Zarr asks."""
        if block.shape[1:] != self.chunks[1:]:
            block = np.pad(
                block, [(0, a - b) for a, b in zip(self.chunks, block.shape, strict=True)]
            )
        content = np.ascontiguousarray(block, self.dtype).reshape(-1).view(np.uint8)
        padding = np.zeros(self.chunk_bytes - len(content), np.uint8)
        crc = self.written[tuple(index)] = crc_of(padding, crc_of(content))
        self.location.write(self._key(index), content.data, padding.data, crc.to_bytes(4, "little"))

    def read(self, box: Box, recent: dict[str, np.ndarray] | None = None) -> np.ndarray:
        """The cells of ``box``: a read-only view if they lie in one chunk, otherwise a copy.

        ``recent`` keeps the last chunk that was downloaded, for a caller that reads in sequence.
        """
        parts = list(boxes.tiles(box, self.chunks)) if all(boxes.extents(box)) else []
        if len(parts) == 1:
            return self._read_part(box, {} if recent is None else recent)
        block = np.empty(boxes.extents(box), self.dtype)
        for part in parts:
            block[boxes.within(part, box)] = self._read_part(part, {} if recent is None else recent)
        return block

    def verify(self) -> None:
        """Check every chunk afresh."""
        self._checked.clear()
        _sound_files(self.store_id, self.name).clear()
        for part in boxes.tiles(boxes.whole(self.shape), self.chunks):
            self._read_part(tuple(slice(side.start, side.start + 1) for side in part), {})

    def _key(self, index: Sequence[int]) -> str:
        by_axis = sorted(zip(self.order, index, strict=True))
        return "/".join([self.name, "c", *(str(position) for _, position in by_axis)])

    def _read_part(self, part: Box, recent: dict[str, np.ndarray]) -> np.ndarray:
        key = self._key(boxes.grid_index(part, self.chunks))
        size = self.dtype.itemsize
        strides = [math.prod(self.chunks[axis + 1 :]) * size for axis in range(len(part))]
        sides = list(zip(part, self.chunks, strides, strict=True))
        start = sum(side.start % step * stride for side, step, stride in sides)
        stop = sum((side.stop - 1) % step * stride for side, step, stride in sides) + size
        if isinstance(self.location, Folder):
            content = self._map(self.location, key, start, stop)
        else:
            if key not in recent:
                recent.clear()
                recent[key] = self._download(key)
            content = recent[key][start:stop]
            if len(content) < self.chunk_bytes:  # a view would keep the whole chunk alive
                content = content.copy()
        return np.ndarray(boxes.extents(part), self.dtype, content, strides=strides)

    def _map(self, folder: Folder, key: str, start: int, stop: int) -> np.ndarray:
        try:
            with open(folder.path / key, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                if self._checked.get(key) == identity:
                    return map_range(file, start, stop)
                self.check_identity()
                self._check_size(key, status.st_size)
                sound = _sound_files(self.store_id, self.name)
                changed = max(status.st_ctime, status.st_mtime)  # Windows: ctime is birth
                settled = time.time() - changed > _SETTLED_SECONDS
                content = map_range(file, start, stop)
                if sound.get(key) != identity:
                    crc = _file_crc(file, self.chunk_bytes, content, start)
                    self._check_crc(key, crc, file.read(4))
                    sound[key] = identity if settled else ()
                self._checked[key] = identity
                return content
        except FileNotFoundError as error:
            self.check_identity()
            raise damaged(folder, f"chunk {key} is missing") from error
        except OSError as error:
            raise StoreError(f"Cannot read chunk {key} of {folder}: {error}.") from error

    def _download(self, key: str) -> np.ndarray:
        content = self.location.read(key)
        crc = int.from_bytes((content or b"")[-4:], "little")
        if self._checked.get(key) != (crc,):
            self.check_identity()
        if content is None:
            raise damaged(self.location, f"chunk {key} is missing")
        self._check_size(key, len(content))
        cells = np.frombuffer(content, np.uint8, self.chunk_bytes)
        self._check_crc(key, crc_of(cells), content[-4:])
        self._checked[key] = (crc,)
        return cells

    def check_identity(self) -> None:
        check_id(self.location, self.store_id, self.name)

    def _check_size(self, key: str, size: int) -> None:
        if size != self.chunk_bytes + 4:
            fault = f"chunk {key} has {size:,} bytes instead of {self.chunk_bytes + 4:,}"
            raise damaged(self.location, fault)

    def _check_crc(self, key: str, computed: int, stored: bytes) -> None:
        if computed != int.from_bytes(stored, "little"):
            raise damaged(self.location, f"chunk {key} fails its checksum")
        # Zarr gives an edited chunk a valid checksum, but the store's norm would then be wrong.
        own = key.removeprefix(f"{self.name}/c/").split("/")
        if computed != self._listed[tuple(int(own[axis]) for axis in self.order)]:
            raise damaged(self.location, f"chunk {key} was changed after the store was written")


def _file_crc(file: io.FileIO, n_bytes: int, mapped: np.ndarray, start: int) -> int:
    """Of a file's first bytes. Those from ``start`` that are ``mapped`` already need no copy."""
    buffer = np.empty(min(_CRC_STEP, n_bytes), np.uint8)

    def extended(crc: int, first: int, last: int) -> int:
        file.seek(first)
        while n_read := file.readinto(buffer[: last - first].data):
            crc, first = crc_of(buffer[:n_read], crc), first + n_read
        return crc

    return extended(crc_of(mapped, extended(0, 0, start)), start + len(mapped), n_bytes)


def _named(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


class Chunker:
    """Takes rows in runs of any length, and hands them to ``take`` in blocks of one ``shape``.

    A block is valid only during that call.
    """

    def __init__(
        self, shape: Sequence[int], dtype: Any, take: Callable[[np.ndarray], None]
    ) -> None:
        self._block, self._take, self.n_rows = np.empty(shape, dtype), take, 0

    def add(self, *parts: np.ndarray) -> None:
        """Add rows. Several ``parts`` are matrices, which make the rows when side by side."""
        step, done = len(self._block), 0
        while done < len(parts[0]):
            filled = self.n_rows % step
            count = min(step - filled, len(parts[0]) - done)
            pieces = [part[done : done + count] for part in parts]
            done, self.n_rows = done + count, self.n_rows + count
            if count == step and len(parts) == 1:
                self._take(pieces[0])
                continue
            np.concatenate(pieces, -1, self._block[filled : filled + count], casting="unsafe")
            if filled + count == step:
                self._take(self._block)

    def flush(self) -> None:
        """Hand on the last rows, as a shorter block."""
        if rest := self.n_rows % len(self._block):
            self._take(self._block[:rest])


class ChunkWriter(Chunker):
    """Writes an array whose length is known only at the end, ``chunk_rows`` rows to a chunk."""

    def __init__(
        self, location: Location, name: str, row_shape: Sequence[int], dtype: Any, chunk_rows: int
    ) -> None:
        self._array = array = ChunkedArray(
            location, name, (0, *row_shape), (chunk_rows, *row_shape), dtype
        )
        corner = (0,) * len(row_shape)
        super().__init__(
            array.chunks, dtype, lambda rows: array.write_chunk((len(array.written), *corner), rows)
        )

    def finish(self) -> None:
        array, row_shape = self._array, self._array.shape[1:]
        array.shape = (self.n_rows, *row_shape)
        array.chunks = (max(min(array.chunks[0], self.n_rows), 1), *row_shape)
        self.flush()
        array.write_metadata()

    def finish_store(self, kind: str, **attributes: Any) -> ChunkedArray:
        """Finish a temporary store that has this one array, and open the array."""
        self.finish()
        location = self._array.location
        store_id = write_header(location, kind, attributes)
        return ChunkedArray.open(location, self._array.name, store_id)


def write_array(location: Location, name: str, array: np.ndarray) -> None:
    """Write a numeric array that is in memory, or mapped."""
    mapped = shared_map(array)
    shape = [max(length, 1) for length in array.shape]
    chunks = boxes.grown([1] * array.ndim, shape, CHUNK_BYTES // 4 // array.itemsize)
    target = ChunkedArray(location, name, array.shape, chunks, array.dtype)
    for box in boxes.tiles(boxes.whole(array.shape), chunks):
        block = array[box] if mapped is None else copied(array[box], mapped)
        target.write_chunk(boxes.grid_index(box, chunks), block)
    target.write_metadata()


def read_array(location: Location, name: str, store_id: str | None = None) -> np.ndarray:
    """Read a whole numeric array into memory."""
    source = ChunkedArray.open(location, name, store_id)
    block = source.read(boxes.whole(source.shape))
    return block if block.flags.owndata else block.copy()
