"""Matrices with the same columns and any numbers of rows, as something to read more than once."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from slabwise.checks import check_dtype, check_mode
from slabwise.engine.session import Session
from slabwise.engine.windows import BoxReader, SourceArray
from slabwise.errors import InputError
from slabwise.lookup import match_labels
from slabwise.readers.describing import check_labels, distinct_names, is_made_up
from slabwise.readers.files.paths import is_file_list
from slabwise.readers.formats import is_zarr, matrix_files
from slabwise.readers.objects import axes_of, dense_cells
from slabwise.readers.opening import cut_along, open_input
from slabwise.readers.preprocessed import Preprocessing
from slabwise.sizes import shape_text
from slabwise.store import boxes
from slabwise.store.labels import Labels
from slabwise.store.mapping import copied, shared_map
from slabwise.store.sources import DenseSource, Source, SparseSource
from slabwise.store.spill import SpillFile
from slabwise.views import label_text

Matrix: TypeAlias = np.ndarray | sparse.csr_array


@dataclass(frozen=True)
class Ragged:
    """``read()`` gives the slices in order: all dense, or all sparse.

    ``shape`` is (slices, the most rows, columns), and ``largest`` the most cells or entries in a
    slice. Names and labels are of the slices and of the columns. ``n_reads`` went into making this.
    ``preprocessing``, of a tensor that had any, is by slice, row and column.
    """

    read: Callable[[], Iterator[Matrix]]
    shape: tuple[int, int, int]
    largest: int
    is_sparse: bool
    mode_names: tuple[str, ...]
    labels: Labels
    n_reads: int = 0
    preprocessing: Preprocessing | None = None
    transform: str | None = None


def slice_name(number: int, labels: Sequence[Any] | np.ndarray | None) -> str:
    return f"slice {number}" + ("" if labels is None else f' ("{label_text(labels[number]):.80}")')


def open_ragged(given: Any, slice_mode: Any, session: Session, **reading: Any) -> Ragged:
    """``reading`` has the options for files of matrices."""
    is_path = isinstance(given, str | os.PathLike)
    if is_path and slice_mode is None:
        is_files = not os.path.exists(given) and any(mark in str(given) for mark in "*?[")
        is_files |= os.path.isdir(given) and not is_zarr(given)
    else:
        is_files = is_file_list(given)
    if reading and not is_files:
        raise InputError(f"{next(iter(reading))} is for files of matrices. Leave it out.")
    is_series = isinstance(given, Iterable) and not (is_path or hasattr(given, "shape"))
    is_series = (is_series and not hasattr(given, "data_vars")) or _holds_objects(given)
    if not (is_files or is_series):
        return _from_tensor(given, 0 if slice_mode is None else slice_mode, session)
    if slice_mode is not None:
        raise InputError("slice_mode is for a three-way tensor, not for slices. Leave it out.")
    gathered = _Gathered(session)
    if is_files:
        for file in matrix_files(given, session, **reading):
            gathered.add(file.cells, file.name, (file.mode_names, file.labels))
    elif hasattr(given, "ngroups"):  # pandas' groups come with the columns that tell them apart
        for key, frame in given:
            item = frame.drop(columns=list(given.exclusions), errors="ignore")
            gathered.add(item, key, axes_of(item))
    elif isinstance(given, Mapping):
        for key, item in given.items():
            gathered.add(item, key, axes_of(item), lasts=isinstance(given, dict))
    else:
        for item in given:
            gathered.add(item, None, axes_of(item), lasts=isinstance(given, list | tuple))
    return gathered.finish()


def _holds_objects(given: Any) -> bool:
    """As NumPy and MATLAB files hold matrices of unequal shapes."""
    return isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1


class _Gathered:
    """Keeps each slice: the user's own array if it ``lasts``, or else a copy, perhaps spilled."""

    def __init__(self, session: Session) -> None:
        self._spill, self._room = SpillFile(session), session.memory // 8
        self._kept: list[tuple[tuple[int, int], list[Any]]] = []
        self._keys: list[Any] = []
        self._columns: tuple[str, np.ndarray, str] | None = None
        self._is_sparse, self._largest, self._n_reads = False, 0, 0

    def add(self, item: Any, key: Any, axes: Any, *, lasts: bool = False) -> None:
        self._keys += [] if key is None else [key]
        name = slice_name(len(self._kept), self._keys or None)
        matrix = self._aligned(_as_matrix(item, name), axes, name)
        if not self._kept:
            self._is_sparse = sparse.issparse(matrix)
        elif matrix.shape[1] != (width := self._kept[0][0][1]):
            raise InputError(
                f"There are {matrix.shape[1]:,} columns in {name}, but {width:,} in slice 0. "
                "Slices may differ only in their rows."
            )
        if self._is_sparse:
            matrix = matrix if sparse.issparse(matrix) else sparse.csr_array(matrix.astype(float))
            arrays = [matrix.data, matrix.indices, matrix.indptr]
            lasts = lasts and getattr(item, "format", None) == "csr"
        else:
            arrays = [matrix.toarray() if sparse.issparse(matrix) else matrix]
            lasts = lasts and isinstance(item, np.ndarray) and np.may_share_memory(item, arrays[0])
        self._largest = max(self._largest, arrays[0].size)
        if not lasts:
            self._room -= sum(array.nbytes for array in arrays)
            arrays = list(map(np.array if self._room >= 0 else self._spill.append, arrays))
            self._n_reads = 1
        self._kept.append((matrix.shape, arrays))

    def _aligned(self, matrix: Any, axes: Any, name: str) -> Any:
        if axes is None or (own := axes[1][1]) is None:
            return matrix
        self._columns = self._columns or (axes[0][1], own, name)
        mode, known, first = self._columns
        order = match_labels(own, known, _named(mode, "column"), (name, first))
        return matrix if order is None else matrix[:, order]

    def finish(self) -> Ragged:
        if not self._kept:
            raise InputError("There are no slices. Has the iterator been used up already?")
        kept, is_sparse = self._kept, self._is_sparse

        def read() -> Iterator[Matrix]:
            for shape, arrays in kept:
                own = [_loaded(array[:]) for array in arrays]
                yield sparse.csr_array(tuple(own), shape) if is_sparse else own[0]

        mode, columns, _ = self._columns or ("", None, "")
        names = distinct_names(["slice", _named(mode, "column")])
        shape = (len(kept), max(own[0] for own, _ in kept), kept[0][0][1])
        keys = [str(key) if isinstance(key, tuple) else key for key in self._keys]
        labels = (*check_labels([keys or None], shape[:1], names[:1]), columns)
        return Ragged(read, shape, self._largest, is_sparse, names, labels, self._n_reads)


def _named(name: str | None, default: str) -> str:
    return default if not name or is_made_up(name) else name


def _loaded(array: np.ndarray) -> np.ndarray:
    mapped = shared_map(array)
    return array if mapped is None or not array.size else copied(array, mapped)


def _as_matrix(item: Any, name: str) -> Any:
    try:
        if hasattr(item, "fill_value") and hasattr(item, "asformat"):
            item = item.asformat("coo").to_scipy_sparse()
        matrix = item if sparse.issparse(item) else dense_cells(item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The data of {name} does not make a matrix: {error}") from error
    if matrix.ndim != 2:
        raise InputError(
            f"The shape of {name} is {matrix.shape}, but each slice must be a matrix. Give it rows "
            "and columns, or leave it out."
        )
    check_dtype(matrix.dtype, f"The data of {name}")
    return sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix


def _from_tensor(tensor: Any, slice_mode: Any, session: Session) -> Ragged:
    data = open_input(tensor, session)
    if len(data.shape) != 3:
        raise InputError(
            f"The data has the shape {shape_text(data.shape)}. Give a three-way tensor, a list of "
            'matrices, or a pattern such as "runs/*.csv".'
        )
    mode = check_mode(slice_mode, data.mode_names, "slice_mode")
    rows, columns = (n for n in range(3) if n != mode)
    source = data.source.prepared()
    shape = data.shape[mode], data.shape[rows], data.shape[columns]
    is_sparse = isinstance(source, SparseSource)
    if recut := source.slab_mode != mode and (is_sparse or not source.in_memory):
        source = cut_along(source, mode, session)
    cells = min(session.memory // 256, 1 << 22)
    largest = shape[1] * shape[2]
    if isinstance(source, SparseSource):
        largest = int(np.diff(source.offsets).max())

    def read() -> Iterator[Matrix]:
        return _sparse_slices(source, cells) if is_sparse else _dense_slices(source, mode, cells)

    names = distinct_names(
        _named(data.mode_names[n], own) for n, own in [(mode, "slice"), (columns, "column")]
    )
    labels = data.labels[mode], data.labels[columns]
    units = data.preprocessing and data.preprocessing.transposed((mode, rows, columns))
    return Ragged(read, shape, largest, is_sparse, names, labels, int(recut), units, data.transform)


def _dense_slices(source: Source, mode: int, cells: int) -> Iterator[np.ndarray]:
    assert isinstance(source, DenseSource)
    array, steps = SourceArray(source, cells), list(source.shape)
    steps[mode] = max(cells * source.shape[mode] // source.n_cells, 1)
    for box in boxes.tiles(boxes.whole(source.shape), steps):
        yield from np.moveaxis(array[box], mode, 0)


def _sparse_slices(source: Source, cells: int) -> Iterator[sparse.csr_array]:
    assert isinstance(source, SparseSource)
    count, *shape = source.extents
    offsets, first = source.offsets, 0
    while first < count:
        last = max(int(np.searchsorted(offsets, offsets[first] + cells, "right")) - 1, first + 1)
        box = (slice(first, last), *boxes.whole(shape))
        slabs = list(BoxReader(source, cells).parts(box)) if offsets[last] > offsets[first] else []
        coords = np.concatenate([np.empty((0, 2), np.int64), *(slab.coords for slab in slabs)])
        values = np.concatenate([np.empty(0), *(slab.values for slab in slabs)])
        for k in range(first, last):
            own = slice(offsets[k] - offsets[first], offsets[k + 1] - offsets[first])
            starts = np.searchsorted(coords[own, 0], np.arange(shape[0] + 1))
            yield sparse.csr_array((values[own], coords[own, 1], starts), shape)
        first = last
