"""Sources over data that is used where it lies: arrays, mapped files and others' Zarr arrays."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.errors import StoreError, without_secrets
from slabwise.kernels.survey import Survey
from slabwise.store.boxes import Box
from slabwise.store.mapping import copied, shared_map, transient
from slabwise.store.sources import DenseSlab, DenseSource, SparseSource, storage_order


def modes_by_stride(array: np.ndarray) -> tuple[int, ...]:
    """An array's modes from the slowest in memory to the fastest."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    if array.flags.f_contiguous:
        return tuple(reversed(range(array.ndim)))
    return tuple(sorted(range(array.ndim), key=lambda mode: -abs(array.strides[mode])))


def unmasked(block: Any) -> np.ndarray:
    """A plain array, with NaN in the cells that were masked."""
    if not np.ma.is_masked(block):
        return np.asarray(block)
    return block.astype(block.dtype if block.dtype.kind == "f" else np.float64).filled(np.nan)


class ArraySource(DenseSource):
    """A NumPy array in memory, perhaps masked."""

    in_memory = True

    def __init__(self, array: np.ndarray) -> None:
        masked = np.ma.is_masked(array)
        dtype = np.dtype(np.float64) if masked and array.dtype.kind != "f" else array.dtype
        modes = modes_by_stride(array)
        # A leading mode of length 1 is not slower than the next, and would give a single slice.
        first = next((mode for mode in modes if array.shape[mode] > 1), modes[0])
        super().__init__(array.shape, dtype, (first, *(mode for mode in modes if mode != first)))
        self._cells = (array if masked else np.asarray(array)).transpose(self.modes)
        self.contiguous = self._cells.flags.c_contiguous and self._cells.flags.aligned
        self.read_copies = 3 if masked else 0

    @property
    def array(self) -> np.ndarray:
        return self._cells.transpose(np.argsort(self.modes))

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        return (DenseSlab(box, unmasked(self._cells[box])) for box in spans)


class MappedSource(ArraySource):
    """A ``numpy.memmap`` or a view of one.

    Workers map the file themselves only if it was opened ``by_name``: the file behind a user's own
    map may have been replaced since.
    """

    in_memory = False

    def __init__(self, array: np.ndarray, whole: np.memmap, by_name: bool = True) -> None:
        super().__init__(array)
        self._whole, self.private = whole, not (by_name and whole.filename)
        start = whole.offset + array.ctypes.data - whole.ctypes.data
        self._recipe = (whole.filename, start, array.shape, array.dtype, array.strides)

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        fetch = transient if self._cells.flags.c_contiguous else copied
        return (DenseSlab(box, fetch(self._cells[box], self._whole)) for box in spans)

    def __reduce__(self) -> tuple:
        return _map_again, (_file_version(self._recipe[0]), *self._recipe)


class _AbsentSource(DenseSource):
    """Stands in, on a worker, for a file that the worker cannot see."""

    def __init__(self, path: str) -> None:
        self._path = path

    def unreachable(self) -> str:
        return self._path

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        raise StoreError(f"A worker cannot see {self._path}. Put it where every worker can.")


def _file_version(path: Any) -> tuple[int, int] | None:
    if path is None or not os.path.isfile(path):
        return None
    return os.path.getsize(path), int(os.path.getmtime(path))


def _map_again(
    version: Any, path: Any, start: int, shape: Any, dtype: Any, strides: Any
) -> DenseSource:
    if version is None or _file_version(path) != version:
        return _AbsentSource(str(path))
    whole = np.memmap(path, mode="r")
    return MappedSource(np.ndarray(shape, dtype, whole, start, strides), whole)


def array_source(array: np.ndarray, by_name: bool = False) -> ArraySource:
    whole = shared_map(array)
    if whole is None or np.ma.is_masked(array):
        return ArraySource(array)
    return MappedSource(array, whole, by_name)


def is_zarr_array(array: Any) -> bool:
    return type(array).__module__.startswith("zarr.")


class ZarrSource(DenseSource):
    """Someone else's Zarr array, read through Zarr: an absent chunk is the fill value."""

    def __init__(self, array: Any) -> None:
        import zarr

        from slabwise.store.foreign import RetryingStore, public_address

        # Workers open folders and URLs. To open a zip file again, say, could empty it.
        store, self._name = array.store, without_secrets(str(array.store_path))
        self._address: tuple[str, dict[str, Any]] | None = None
        if isinstance(store, zarr.storage.LocalStore):
            self._address = str(Path(store.root).absolute()), {}
        elif isinstance(store, zarr.storage.FsspecStore):
            self._address = public_address(store)
            store = RetryingStore(store.fs, True, store.path, store.allowed_exceptions)
        self._path, self._metadata, self._config = array.path, array.metadata, array.config
        self._array = self._array_in(store)
        fortran = array.metadata.zarr_format == 2 and array.order == "F"
        super().__init__(
            array.shape, array.dtype, storage_order(array.ndim, fortran * (array.ndim - 1))
        )
        self.private = self._address is None
        self.grain = tuple(min(array.chunks[mode], array.shape[mode]) for mode in self.modes)
        # Zarr decodes several chunks at once, each from a compressed copy into a full one.
        self.read_bytes = 2 * math.prod(array.chunks) * array.dtype.itemsize
        self.read_copies, self.contiguous = 2, not fortran

    def __getstate__(self) -> dict[str, Any]:
        """Without the array, whose file system would bring its keys along."""
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @functools.cached_property
    def _array(self) -> Any:
        import zarr

        from slabwise.store.foreign import open_store

        assert self._address is not None
        store = open_store(*self._address)
        return self._array_in(
            zarr.storage.LocalStore(store, read_only=True) if isinstance(store, str) else store
        )

    def _array_in(self, store: Any) -> Any:
        import zarr

        place = zarr.storage.StorePath(store, self._path)
        return zarr.Array(zarr.AsyncArray(self._metadata, place, self._config))

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        for box in spans:
            where = tuple(box[axis] for axis in np.argsort(self.modes))
            yield DenseSlab(box, self._read(where).transpose(self.modes))

    def _read(self, where: Box) -> np.ndarray:
        try:
            return self._array[where]
        except MemoryError:
            raise
        except Exception as error:  # each codec and each client has errors of its own
            sides = ", ".join(f"{side.start}:{side.stop}" for side in where)
            raise StoreError(
                f"Cannot read [{sides}] of the Zarr array {self._name}: {error}. "
                "Check that it can be reached and is whole, or write it again."
            ) from (None if self.private else error)

    def unreachable(self) -> str | None:
        import zarr

        try:
            seen = zarr.open_array(self._array.store, path=self._array.path, mode="r").shape
        except Exception:
            seen = None
        return None if seen == self.shape else self._name


class EntriesSource(SparseSource):
    """Sorted sparse entries in memory."""

    in_memory = True

    def __init__(
        self,
        shape: Sequence[int],
        slab_mode: int,
        entries: tuple[np.ndarray, np.ndarray, np.ndarray],
        survey: Survey,
    ) -> None:
        self._offsets, self._coords, self._values = entries
        super().__init__(shape, self._values.dtype, slab_mode)
        self.survey = survey
        self.held_bytes = self._offsets.nbytes

    @property
    def offsets(self) -> np.ndarray:
        return self._offsets

    @property
    def n_cells(self) -> int:
        return len(self._values)

    def read_entries(self, runs: Iterable[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((self._coords[run], self._values[run]) for run in runs)
