"""``Tensor``: a stored tensor, as users see it."""

import functools
import math
import struct
from contextlib import suppress
from typing import Any

import numpy as np

from slabwise.errors import InputError
from slabwise.machine import free_memory
from slabwise.sizes import bytes_text, shape_text
from slabwise.store import dense, sparse
from slabwise.store.header import Attributes, damaged, read_header
from slabwise.store.indexing import parse_key, read_dense_part, read_sparse_part
from slabwise.store.labels import Labels, read_labels, reading_bytes
from slabwise.store.location import Location, PathLike, address, locate
from slabwise.store.segments import LAST_LATE, Joined, joined_segments, read_index
from slabwise.store.sources import DenseSource, SparseSource
from slabwise.store.unread_labels import UnreadLabels
from slabwise.views import html_view, label_text, text_view

TENSOR_KINDS: dict[str, Any] = {dense.KIND: dense.DenseStore, sparse.KIND: sparse.SparseStore}
Stored = dense.DenseStore | sparse.SparseStore | Joined


class Tensor:
    """A tensor in a store. Get one from `open_tensor`, `save_tensor` or `ingest`.

    Opening reads no data. ``tensor[...]`` reads a part, by integers and slices: a NumPy array
    from a dense tensor, and a ``sparse.COO`` from a sparse one.

    Examples
    --------
    >>> tensor = sw.save_tensor(np.arange(24).reshape(2, 3, 4), "counts.zarr")
    >>> tensor.shape, tensor.slab_mode
    ((2, 3, 4), 2)
    >>> tensor[1, :, 0]
    array([12, 16, 20])
    """

    def __init__(self, header: Attributes) -> None:
        self._header = header
        read = TENSOR_KINDS[header["kind"]] if header["format_version"] == 1 else joined_segments
        self._source: Stored = read(header)

    @property
    def path(self) -> str:
        """The store's absolute path or URL."""
        return address(self._header.location)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each mode."""
        return self._source.shape

    @property
    def ndim(self) -> int:
        """The count of modes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type in which values are stored."""
        return self._source.dtype

    @property
    def nnz(self) -> int:
        """The count of stored entries: those listed if sparse, and every cell if dense."""
        return self._source.n_cells

    @property
    def is_sparse(self) -> bool:
        """Whether the store lists entries, and not every cell."""
        return isinstance(self._source, SparseSource)

    @property
    def slab_mode(self) -> int:
        """The mode along which the store is cut."""
        return self._source.slab_mode

    @property
    def mode_names(self) -> tuple[str, ...]:
        """The name of each mode."""
        return tuple(self._header["mode_names"])

    @property
    def transform(self) -> str | None:
        """What `ingest` applied to the values, such as ``"log1p"``, or None."""
        return self._header.get("transform")

    @functools.cached_property
    def labels(self) -> Labels:
        """For each mode, an array of its labels, or None if it has none."""
        labels = read_labels(self._header)
        self._source.check_identity()
        return labels

    def __getitem__(self, key: Any) -> Any:
        return self._read(key, None)

    def _read(self, key: Any, engine: Any) -> Any:
        ranges, picked = parse_key(key, self.shape)
        if isinstance(self._source, DenseSource):
            _check_room(math.prod(map(len, ranges)) * self.dtype.itemsize, engine)
            return read_dense_part(self._source, ranges)[picked]
        return read_sparse_part(
            self._source, ranges, picked, lambda size: _check_room(size, engine)
        )

    def to_numpy(self, *, engine: Any = None) -> np.ndarray:
        """The whole tensor, unless it exceeds the free memory or the ``engine``'s budget."""
        if not self.is_sparse:
            return self._read(..., engine)
        _check_room(math.prod(self.shape) * self.dtype.itemsize, engine)
        return self._read(..., engine).todense()

    def to_sparse(self, *, engine: Any = None) -> Any:
        """The whole tensor as a ``sparse.COO``, unless it would not fit."""
        from sparse import COO

        whole = self._read(..., engine)
        if self.is_sparse:
            return whole
        entry_bytes = 16 * self.ndim + 2 * self.dtype.itemsize  # COO copies the coordinates
        _check_room(whole.nbytes + whole.size + np.count_nonzero(whole) * entry_bytes, engine)
        return COO.from_numpy(whole)

    def to_dask(self) -> Any:
        """A lazy Dask array, chunked along the slab mode. Its blocks are sparse if this is."""
        import dask.array

        source = self._source
        if isinstance(source, DenseSource):
            chunks = tuple(source.chunks[axis] for axis in np.argsort(source.modes))
            meta = np.empty((0,) * self.ndim, self.dtype)
        else:
            step = max(source.extents[0] * sparse.CHUNK_ENTRIES // max(self.nnz, 1), 1)
            chunks = tuple(step if mode == self.slab_mode else -1 for mode in range(self.ndim))
            meta = self[(slice(0, 0),) * self.ndim]
        name = f"slabwise-{self._header['id']}"
        return dask.array.from_array(self, chunks, name, asarray=False, fancy=False, meta=meta)

    def verify(self) -> None:
        """Read every chunk, and raise a `StoreError` that names the first one that is bad."""
        self._source.verify()
        read_labels(self._header)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_numpy(), dtype)

    def __reduce__(self) -> tuple:
        return Tensor, (self._header,)

    def _title(self) -> str:
        kind = f"sparse, {self.nnz:,} entries" if self.is_sparse else "dense"
        kind += f", after {self.transform}" if self.transform else ""
        size = bytes_text(self.nnz * self._source.cell_bytes)
        return f"Tensor {shape_text(self.shape)} ({kind}, {self.dtype}, {size})"

    def __repr__(self) -> str:
        modes = f"{', '.join(self.mode_names)}; cut along {self.mode_names[self.slab_mode]}"
        return text_view(self._title(), {"modes": modes, "store": str(self._header.location)})

    def _repr_html_(self) -> str:
        facts = {"store": str(self._header.location), "cut along": self.mode_names[self.slab_mode]}
        if n_missing := self._header["n_missing"]:
            facts["missing cells"] = f"{n_missing:,}"
        lengths = (f"{length:,}" for length in self.shape)
        rows = zip(self.mode_names, lengths, map(_labels_text, self.labels), strict=True)
        return html_view(self._title(), facts, ["mode", "length", "labels"], rows)


def _labels_text(labels: np.ndarray | None) -> str:
    if labels is None:
        return ""
    shown = labels if len(labels) <= 5 else labels[[0, 1, 2, -1]]
    if shown.dtype.kind == "M":
        shown = np.datetime_as_string(shown, unit="auto")
    texts = list(map(label_text, shown))
    return ", ".join(texts if len(labels) <= 5 else [*texts[:3], "…", texts[3]])


def source_of(tensor: Tensor) -> Stored:
    return tensor._source


def unread_label_bytes(tensor: Tensor) -> int:
    return 0 if "labels" in vars(tensor) else reading_bytes(tensor._header)


def unread_labels(tensor: Tensor) -> UnreadLabels:
    return UnreadLabels(tensor._header)


def store_id(tensor: Tensor) -> str:
    return tensor._header["id"]


def record_of(tensor: Tensor) -> dict[str, Any]:
    """The attributes that say how the data was ingested, which a copy keeps."""
    header = tensor._header
    return {name: header[name] for name in ("transform", "ingest") if name in header}


def changed_slices(tensor: Tensor, since_id: str | None) -> np.ndarray | None:
    """The slices that the store had under that id, and that have got late events since.

    None if it never had that id. Each append gives a new one.
    """
    header = tensor._header
    if since_id == header["id"]:
        return np.empty(0, np.int64)
    if since_id not in header.get("earlier_ids", ()):
        return None
    n_appends = header["earlier_ids"].index(since_id)
    last_late = read_index(header)[: header["earlier_lengths"][n_appends], LAST_LATE]
    return np.flatnonzero(last_late > n_appends)


def _check_room(n_bytes: int, engine: Any) -> None:
    budget = None if engine is None else engine.memory
    room = min(free_memory(), budget or math.inf)
    if n_bytes > room:
        raise InputError(
            f"That would take {bytes_text(n_bytes)} of memory, and there is room for "
            f"{bytes_text(room)}. Read a part with tensor[...], or use to_dask()."
        )


def open_tensor(path: PathLike | Location) -> Tensor:
    """Open a stored tensor, without reading its data.

    Parameters
    ----------
    path : str or path
        A folder or an fsspec URL that `save_tensor` or `ingest` wrote.

    Examples
    --------
    >>> _ = sw.save_tensor(np.ones((2, 3, 4)), "ones.zarr")
    >>> sw.open_tensor("ones.zarr").shape
    (2, 3, 4)
    """
    header = read_header(locate(path))
    if header["kind"] not in TENSOR_KINDS:
        raise InputError(
            f"{header.location} holds a model ({header['kind']}), not a tensor. "
            "Open it with load_model."
        )
    with suppress(TypeError, struct.error):
        if dense.attributes_crc(header) == header["crc32c"]:
            return Tensor(header)
    raise damaged(header.location, "its attributes fail their checksum")
