"""Several files as one dense tensor: stacked along a new mode, or joined along time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import labels_text, match_labels, match_modes
from slabwise.readers.arrays import netcdf
from slabwise.readers.arrays.lazy import full_box
from slabwise.readers.arrays.matrix_text import TABLE_CURE, MatrixText
from slabwise.readers.describing import distinct_names, names_and_labels, with_new_mode
from slabwise.readers.files.remote import File, local_copy
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import DenseInput, Input, SparseInput
from slabwise.readers.options import Options
from slabwise.readers.tables.numbers import DecimalMarks, Mark
from slabwise.sizes import shape_text
from slabwise.store import boxes
from slabwise.store.borrowed import unmasked
from slabwise.store.labels import Labels

ReadFile = Callable[[File, Workspace], Input]
_STACKED = {"stacked": True}


class MatrixFile(NamedTuple):
    name: str
    cells: np.ndarray
    mode_names: tuple[str, ...]
    labels: Labels


def file_labels(paths: Sequence[File]) -> np.ndarray:
    """The files' names, with as much of their folders as tells them apart."""
    from slabwise.readers.labels import plain_labels

    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        levels = zip(*(path.parts for path in paths), strict=False)
        shared = next(n for n, level in enumerate(levels) if len(set(level)) > 1)
        names = ["/".join(path.parts[shared:]) for path in paths]
    return plain_labels(names)


class TextMatrices:
    """Reads the text files of a series. The first two show where the labels are in all."""

    def __init__(self, paths: Sequence[File], options: Options, workspace: Workspace) -> None:
        options.only(("encoding", "decimal", "sep", "header"), "files read without modes")
        first, *others = (MatrixText(path, options, workspace) for path in paths[:2])
        self._options = options
        self.borders = first.borders(options.header, next(iter(others), None))
        self._marks, self._seen = DecimalMarks(str(paths[0]), first.sep), set[Mark]()
        places = " and ".join(name for name, has in self.borders._asdict().items() if has)
        labels = f"labels in its first {places}" if places else "no labels"
        titles = f", below {len(first.titles)} line(s) of title" if first.titles else ""
        titles += f", and without {first.n_remarks} line(s) of remarks" * bool(first.n_remarks)
        note(f"Reading each file as a matrix, with {labels}{titles}. {TABLE_CURE}")

    def __call__(self, path: File, workspace: Workspace) -> DenseInput:
        text = MatrixText(path, self._options, workspace)
        matrix = text.matrix(self.borders)
        marks = {} if self._options.decimal else text.marks(self._marks)
        if marks.keys() - self._seen:
            self._seen |= marks.keys()
            for mark in marks:
                self._marks.add(mark, functools.partial(marks.__getitem__, mark))
            self._marks.check()
        return matrix


def _opened(read: ReadFile, path: File, workspace: Workspace) -> DenseInput:
    """With names and labels for every mode."""
    data = read(path, workspace)
    if isinstance(data, SparseInput):
        raise InputError(
            f"{path} is sparse, and only dense arrays are stacked. Ingest the files one by one, "
            "or as one table."
        )
    check_dtype(data.array.dtype, f"The array in {path}")
    return DenseInput(data.array, *names_and_labels(data))


def each_matrix(
    paths: Sequence[File], read: ReadFile, workspace: Workspace
) -> Iterator[MatrixFile]:
    """One file at a time, whatever its count of rows."""
    for name, path in zip(file_labels(paths), paths, strict=True):
        with workspace.with_memory(workspace.memory) as own:
            data: Any = _opened(read, path, own)
            if len(data.shape) != 2:
                raise InputError(
                    f"{path} holds an array of {shape_text(data.shape)}, not a matrix."
                )
            own.require(16 * data.shape[0] * data.shape[1], f"Reading the matrix in {path}")
            cells = np.array(unmasked(data.array[boxes.whole(data.shape)]), np.float64)
        yield MatrixFile(name, cells, data.mode_names, data.labels)


class JoinedFiles:
    """The arrays of several files as one to slice, each matched to the first by name and label.

    With ``lengths``, they follow one another along their own mode ``axis``. Without, each is one
    slice of a new first mode. One file is open at a time.
    """

    def __init__(
        self,
        paths: Sequence[File],
        read: ReadFile,
        workspace: Workspace,
        dtype: Any,
        axis: int = 0,
        lengths: Sequence[int] | None = None,
    ) -> None:
        self._paths, self._read, self._workspace = paths, read, workspace
        self._axis, self._is_new = axis, lengths is None
        self._starts = np.cumsum([0, *(lengths or [1] * len(paths))])
        self._files = workspace.with_memory(workspace.memory)
        self.first: Any = _opened(read, paths[0], self._files)
        self._current = (0, self.first, *self._matching(self.first, paths[0]))
        shape, chunks = self.first.shape, getattr(self.first.array, "chunks", None)
        if self._is_new:  # what is in memory was read whole
            chunks = shape if type(self.first.array) is np.ndarray else chunks
            shape, chunks = (1, *shape), chunks and (1, *chunks)
        self.shape = (*shape[:axis], int(self._starts[-1]), *shape[axis + 1 :])
        self.dtype, self.chunks = np.dtype(dtype), chunks
        self.slowest_first = (axis, *(mode for mode in range(len(shape)) if mode != axis))

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        box, axis, starts = full_box(key, self.shape), self._axis, self._starts
        block = np.empty(boxes.extents(box), self.dtype)
        first, last = starts.searchsorted([box[axis].start, box[axis].stop - 1], "right") - 1
        for index in range(first, last + 1):
            start, stop = np.clip(starts[index : index + 2], box[axis].start, box[axis].stop)
            part, own = list(box), list(box)
            part[axis] = slice(start, stop)
            own[axis] = slice(start - starts[index], stop - starts[index])
            if stop > start:
                block[boxes.within(tuple(part), box)] = self._cells(index, own[self._is_new :])
        return block

    def _cells(self, index: int, sides: list[slice]) -> np.ndarray:
        if self._current[0] != index:
            self._files.close()
            data = _opened(self._read, self._paths[index], self._files)
            self._current = (index, data, *self._matching(data, self._paths[index]))
        _, data, order, rows = self._current
        wanted = {mode: own[sides[mode]] for mode, own in rows.items()}
        for mode, own in wanted.items():
            sides[mode] = slice(int(own.min()), int(own.max()) + 1)
        cells = unmasked(data.array[tuple(sides[m] for m in np.argsort(order))]).transpose(order)
        for mode, own in wanted.items():
            cells = cells.take(own - sides[mode].start, mode)
        return cells

    def _matching(self, data: Any, path: File) -> tuple[tuple[int, ...], dict[int, np.ndarray]]:
        """How to transpose a file's array, and the rows to take from the modes in another order."""
        first, sides, rows = self.first, (f"the file {path}", str(self._paths[0])), {}
        order = match_modes(data.mode_names, first.mode_names, sides)
        for mode, own in enumerate(order):
            if mode == self._axis and not self._is_new:
                continue
            name = first.mode_names[mode]
            taken = match_labels(data.labels[own], first.labels[mode], name, sides)
            if taken is not None:
                rows[mode] = taken
            if data.shape[own] != first.shape[mode]:
                raise InputError(
                    f"{path} holds an array of {shape_text(data.shape)}, but {sides[1]} one of "
                    f"{shape_text(first.shape)}. Give the files one shape, or fit matrices whose "
                    "counts of rows differ with parafac2."
                )
        return order, rows


def read_stack(paths: Sequence[File], read: ReadFile, workspace: Workspace) -> DenseInput:
    """A slice for each file, along a first mode that is labelled by their names."""
    array = JoinedFiles(paths, read, workspace, np.float64)
    first = array.first
    names, labels = with_new_mode(first.mode_names, first.labels, 0, "file", file_labels(paths))
    header = {"header": read.borders.row} if isinstance(read, TextMatrices) else {}
    return DenseInput(array, names, labels, 0, _STACKED | header)


def read_netcdfs(paths: Sequence[File], variable: str | None, workspace: Workspace) -> DenseInput:
    """Files joined in the order of their times. Those that have no time are stacked."""
    local = {path: local_copy(path, workspace) for path in paths}
    periods = []
    for path in paths:
        with workspace.with_memory(workspace.memory) as files:
            periods.append(netcdf.period_of(netcdf.open_variable(local[path], variable, files)))
        variable = periods[0].variable
        _check_alike(periods[-1], periods[0], path, paths[0])

    def read(path: File, files: Workspace) -> DenseInput:
        return netcdf.read_netcdf(local[path], variable, files)

    name, times = periods[0].time, None
    if name is None:
        return read_stack(paths, read, workspace)
    order = [n for n, period in enumerate(periods) if period.length != 0] or [0]
    if all(periods[n].labels is not None for n in order):
        order.sort(key=lambda n: periods[n].labels[0])
        times = _joined_times([periods[n].labels for n in order], [paths[n] for n in order])
    paths, axis = [paths[n] for n in order], periods[order[0]].axis
    dtype = np.result_type(*{period.dtype for period in periods})
    lengths = None if axis is None else [periods[n].length for n in order]
    array = JoinedFiles(paths, read, workspace, dtype, axis or 0, lengths)
    names, labels = array.first.mode_names, array.first.labels
    if axis is None:
        return DenseInput(array, distinct_names((name, *names)), (times, *labels), 0, _STACKED)
    return DenseInput(array, names, (*labels[:axis], times, *labels[axis + 1 :]), axis)


def _check_alike(period: netcdf.Period, first: netcdf.Period, path: File, first_path: File) -> None:
    for what, own, known in (
        ("the time dimension", period.time, first.time),
        ("the units", period.units, first.units),
        ("times in", period.clock, first.clock),
    ):
        if own != known:
            raise InputError(
                f"{quoted(first.variable)} has {what} {quoted(own)} in {path}, but {quoted(known)} "
                f"in {first_path}. Make the files agree, or join them with xarray and pass that."
            )


def _joined_times(parts: list[np.ndarray], paths: list[File]) -> np.ndarray:
    times = np.concatenate(parts)
    order = np.argsort(times, kind="stable")
    if (twice := np.flatnonzero(times[order[1:]] == times[order[:-1]])).size:
        places = order[twice[0] : twice[0] + 2]
        one, other = np.cumsum(list(map(len, parts))).searchsorted(places, "right")
        raise InputError(
            f"{paths[one]} and {paths[other]} both hold the time {labels_text(times[places[:1]])}. "
            "Name files whose times do not overlap."
        )
    return times
