"""A tensor in text, as a sparse stream or a dense array."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.limits import check_shape
from slabwise.readers.coordinates.entries import LineFormat, read_entries, read_rows
from slabwise.readers.coordinates.header import Header, read_header
from slabwise.readers.files.remote import File
from slabwise.readers.files.shares import Share, cut_text, read_shares, readers_of
from slabwise.readers.inputs import Batch, DenseInput, SharedBatches, SparseInput
from slabwise.readers.options import Options
from slabwise.sizes import shape_text
from slabwise.store.spill import SpillFile, Spool


def read_coordinates(
    path: File, options: Options, workspace: Workspace
) -> DenseInput | SparseInput:
    takes = ("value", "transform", "index_base", "shape", "encoding")
    options.only(takes, f"{path}, which is read as coordinate text")
    if options.value is not None and options.value is not False:
        raise InputError(
            f"{path} is read as coordinate text, whose value is its last column. Leave value out, "
            "or if there is no such column, pass value=False or --no-value."
        )
    header = read_header(path, options.encoding, has_value=options.value is None)
    if header.dense_order:
        options.only(("encoding",), f"{path}, which holds a dense tensor")
        return _read_dense(path, options.encoding, header, workspace)
    if options.value is False and header.has_value:
        options.only(takes[1:], f"{path}, whose header says that it has values")
    layout = LineFormat(
        _bases(path, header, options.index_base),
        _lengths(path, header, options.shape),
        header.has_value,
    )
    return _read_sparse(path, options.encoding, header, layout, workspace)


def _whole_numbers(given: Any, name: str, path: File, order: int) -> tuple[int, ...]:
    try:
        numbers = tuple(operator.index(each) for each in given)
    except TypeError:
        raise InputError(f"{name} must be whole numbers, not {given!r}.") from None
    if len(numbers) != order:
        raise InputError(
            f"{name} has {len(numbers)} numbers, but {path} has {order} modes. Give one for each. "
            "If the file has no value column, pass value=False or --no-value."
        )
    return numbers


def _bases(path: File, header: Header, given: Any) -> tuple[int | None, ...]:
    if given is None:
        return (header.base,) * header.order
    each = given if isinstance(given, Iterable) else [given] * header.order
    bases = _whole_numbers(each, "index_base", path, header.order)
    if not set(bases) <= {0, 1}:
        raise InputError(f"index_base must be 0 or 1, or one of those for each mode, not {given}.")
    return bases


def _lengths(path: File, header: Header, given: Any) -> tuple[int | None, ...]:
    if given is None:
        return header.shape or (None,) * header.order
    shape = _whole_numbers(given, "shape", path, header.order)
    check_shape(shape)
    if header.shape not in (None, shape):
        raise InputError(
            f"{path} declares the shape {header.shape}, not {shape}. Leave shape out, "
            "or correct the file's header."
        )
    return shape


class _ParsedLines(NamedTuple):
    spool: Spool
    n_entries: int
    extent: np.ndarray  # each mode's smallest and largest index, in rows of shape (order, 2)
    sides: set[bool]  # of the diagonal


def _parse_share(
    encoding: str | None, header: Header, layout: LineFormat, workspace: Workspace, share: Share
) -> _ParsedLines:
    spool, count, extents, sides = Spool(workspace.shelf(workspace.memory // 5)), 0, [], set()
    for coords, values in read_entries(share.parts[0], encoding, header.n_lines, layout, workspace):
        extents.append([(column.min(), column.max()) for column in coords.T])
        if header.mirror:
            rows, columns = coords.T
            sides.update(np.unique((rows > columns)[rows != columns]).tolist())
        spool.add((coords, values))
        count += len(values)
    extent = np.array(extents, np.int64).reshape(-1, header.order, 2)
    return _ParsedLines(spool, count, np.sort(extent, axis=0)[[0, -1]] if count else extent, sides)


def _read_sparse(
    path: File, encoding: str | None, header: Header, layout: LineFormat, workspace: Workspace
) -> SparseInput:
    crew, size = readers_of([path], workspace)
    shares = [Share([path], 0)]
    if crew.is_remote:
        shares = [Share([x], size, x) for x in cut_text(path, encoding, header.n_lines, size)]

    def parsed(layout: LineFormat) -> list[_ParsedLines]:
        parse = partial(_parse_share, encoding, header, layout)
        return [found for _, found in read_shares(crew, parse, shares)]

    found = parsed(layout)
    _check_count(path, header.count, sum(each.n_entries for each in found))
    extent = np.concatenate([each.extent for each in found])
    smallest, largest = extent[..., 0].min(0, initial=1), extent[..., 1].max(0, initial=0)
    bases = np.array([smallest.min() if base is None else base for base in layout.bases])
    needed = (largest + 1 - bases).tolist()
    shape = tuple(length or need for length, need in zip(layout.lengths, needed, strict=True))
    if any(map(operator.gt, needed, shape)):  # only now is that known: go back for the line
        del found[:]
        try:
            parsed(LineFormat(tuple(bases.tolist()), layout.lengths, layout.has_value))
        except InputError as error:
            raise InputError(f"{error} {_why_from_zero(smallest)}") from None
    if None in layout.bases and not bases.any():
        note(f"{path}: {_why_from_zero(smallest)}")
    if header.last_could_be_index and None in layout.lengths:
        note(
            f"{path}: read as order {header.order} ({shape_text(shape)}), with the last column as "
            "the values. If that column is an index, pass value=False or --no-value."
        )
    batches = SharedBatches([each.spool for each in found], crew if crew.is_remote else None)
    batches = batches.then(partial(_from_zero, bases.astype(np.uint32)))
    if header.mirror:
        _check_one_side(path, {side for each in found for side in each.sides})
        batches = batches.then(partial(_mirrored, header.mirror))
    settled = {"index_base": bases.tolist()} if header.base is None else {}
    return SparseInput(shape, batches, np.dtype(np.float64), is_indexed=True, settled=settled)


def _why_from_zero(smallest: Sequence[int] | np.ndarray) -> str:
    text = "Indices are counted from 0 in every mode, because the file holds an index 0."
    if not any(smallest):
        return text
    each = ",".join(map(str, smallest))
    return (
        f"{text} If only the modes with a 0 do so, pass index_base=[{each}] or --index-base {each}."
    )


def _from_zero(bases: np.ndarray, batch: Batch) -> Batch:
    coords, values = batch
    coords -= bases if bases.min() != bases.max() else bases[0]  # a scalar is five times as fast
    return coords, values


def _check_one_side(path: File, sides: set[bool]) -> None:
    if len(sides) == 2:
        raise InputError(
            f"{path} has entries on both sides of the diagonal, but its first line says that "
            'one side mirrors the other. List one side, or end that line in "general".'
        )


def _mirrored(sign: int, batch: Batch) -> Batch:
    coords, values = batch
    off = coords[:, 0] != coords[:, 1]
    return np.concatenate([coords, coords[off, ::-1]]), np.append(values, sign * values[off])


def _read_dense(
    path: File, encoding: str | None, header: Header, workspace: Workspace
) -> DenseInput:
    assert header.shape is not None
    spill, layout = SpillFile(workspace), LineFormat((), (), has_value=True)
    runs: Iterator[np.ndarray]
    if header.by_rows:
        runs = read_rows(path, encoding, header.n_lines, header.shape[-1])
    else:
        runs = (run for _, run in read_entries(path, encoding, header.n_lines, layout, workspace))
    count = sum(len(spill.append(values)) for values in runs)
    if not header.mirror:
        _check_count(path, math.prod(header.shape), count)
        return DenseInput(spill.mapped(np.float64, header.shape, header.dense_order))
    n = header.shape[0]
    _check_count(path, n * (n + header.mirror) // 2, count)
    workspace.require(32 * n * n, f"Mirroring the matrix in {path}")
    columns, rows = np.triu_indices(n, header.mirror < 0)
    matrix, values = np.zeros((n, n)), spill.read(0, count, np.dtype(np.float64))
    matrix[columns, rows], matrix[rows, columns] = header.mirror * values, values
    return DenseInput(matrix)


def _check_count(path: File, declared: int | None, found: int) -> None:
    if declared not in (None, found):
        raise InputError(
            f"{path} has {found:,} entries, but its header calls for {declared:,}. "
            "Check that the file is whole, or correct the header."
        )
