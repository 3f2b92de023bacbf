"""libsvm text: on each line a label, and then ``index:value`` for each feature that is not 0."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.readers.files.paths import is_parquet, suffix
from slabwise.readers.files.text import open_text, quoted, read_lines
from slabwise.readers.inputs import Batch, SparseInput
from slabwise.store.spill import Spool

_MOST_INDEX = 2**31 - 2
_SUFFIXES = (".libsvm", ".svm", ".svmlight")
_NUMBER = r"[-+]?+(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?+[0-9]++)?+"
_QUERY, _FEATURE = r"\s++qid:-?[0-9]++", rf"\s++[0-9]{{1,10}}+:{_NUMBER}(?!\S)"
_LINE = re.compile(rf"{_NUMBER}(?!\S)({_QUERY})?+(?:{_FEATURE})*+", re.ASCII)


class LibsvmRows(NamedTuple):
    """Column 0 of ``entries`` is the feature whose index is ``first``."""

    entries: SparseInput
    labels: np.ndarray
    first: int


def is_libsvm(path: Path, encoding: str | None) -> bool:
    """By the file's ending or, since most such files have none, by its first lines."""
    if suffix(path) in (*_SUFFIXES, ".csv", ".tsv", ".tab") or is_parquet(path):
        return suffix(path) in _SUFFIXES
    lines = (line for _, line in itertools.islice(_rows(path, encoding), 1000))
    first = next((line for line in lines if not re.fullmatch(_NUMBER, line)), "")
    return bool(re.match(rf"(?:{_NUMBER},?)*(?:{_QUERY})?{_FEATURE}", first))


def own_indices(least: int, most: int) -> range:
    """The format counts features from 1, but some programs write from 0."""
    return range(min(least, 1), most + 1)


def read_libsvm(
    paths: list[Path],
    encoding: str | None,
    workspace: Workspace,
    indices: Callable[[int, int], range] = own_indices,
) -> LibsvmRows:
    """``indices(least, most)`` chooses the features, from the extremes that the files have."""
    spool, labels, n_rows = Spool(workspace.shelf(workspace.memory // 8)), [], 0
    least, most, size = 1, 0, min(workspace.memory // 256, 1 << 20)
    for path in paths:
        for lines in _checked_runs(path, encoding, size):
            own, (coords, values) = _parsed(lines, path, n_rows)
            least, most = coords[:, 1].min(initial=least), coords[:, 1].max(initial=most)
            spool.add((coords, values))
            labels.append(own)
            workspace.require(64 * (n_rows := n_rows + len(own)), "Holding the labels so far")
    if not n_rows or not (chosen := indices(int(least), int(most))):
        lack = "features" if n_rows else "rows"
        raise InputError(f"{paths[0]} has no {lack}. Check the step that made it.")
    entries = SparseInput((n_rows, len(chosen)), _among(iter(spool), chosen), np.dtype(float))
    vector = np.concatenate(labels)
    is_whole = (abs(vector) < 2**53).all() and (vector == np.floor(vector)).all()
    return LibsvmRows(entries, vector.astype(np.int64) if is_whole else vector, chosen.start)


def _rows(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(read_lines(file, path), 1):
            if row := line.partition("#")[0].strip():
                yield number, row


def _checked_runs(path: Path, encoding: str | None, size: int) -> Iterator[dict[int, str]]:
    """Lines of a label and features alone, by number, about ``size`` characters at a time."""
    run, room, n_queries = dict[int, str](), size, 0
    for number, line in _rows(path, encoding):
        match = _LINE.match(line)
        if match is None or match.end() < len(line):
            word = line[match.end() if match else 0 :].split()[0]
            raise InputError(
                f"{path}, line {number}: {quoted(word)} is no {'feature' if match else 'label'}. "
                'A line of libsvm text has one number and then pairs, as in "1 3:0.5 12:-2".'
            )
        n_queries += bool(match[1])
        run[number] = line.replace(match[1], "", 1) if match[1] else line
        if (room := room - len(line)) < 0:
            yield run
            run, room = {}, size
    if run:
        yield run
    if n_queries:
        note(f"{path}: left out the qid of {n_queries:,} rows.")


def _parsed(lines: dict[int, str], path: Path, first_row: int) -> tuple[np.ndarray, Batch]:
    """The labels and the entries."""
    counts = np.array([line.count(":") for line in lines.values()])
    numbers = np.fromstring(" ".join(lines.values()).replace(":", " "), sep=" ")
    starts = np.cumsum(2 * counts + 1) - (2 * counts + 1)
    labels, (indices, values) = numbers[starts], np.delete(numbers, starts).reshape(-1, 2).T
    rows, indices = np.arange(len(lines)).repeat(counts), indices.astype(np.int64)

    def refuse(row: int, fault: str) -> NoReturn:
        raise InputError(f"{path}, line {list(lines)[row]}: {fault}. Correct the line.")

    if not np.isfinite(labels).all():
        refuse(int(np.isfinite(labels).argmin()), "the label is not a finite number")
    for at in np.flatnonzero(~np.isfinite(values))[:1]:
        refuse(rows[at], f"the value of feature {indices[at]} is not a finite number")
    for at in np.flatnonzero(indices > _MOST_INDEX)[:1]:
        refuse(rows[at], f"the index {indices[at]:,} is past the limit of {_MOST_INDEX:,}")
    keys = np.sort(rows * 2**31 + indices, kind="stable")
    for key in keys[1:][keys[1:] == keys[:-1]][:1]:
        refuse(key >> 31, f"feature {key % 2**31} comes twice")
    return labels, (np.column_stack([rows + first_row, indices]), values.copy())


def _among(batches: Iterator[Batch], indices: range) -> Iterator[Batch]:
    n_outside = 0
    for coords, values in batches:
        coords[:, 1] -= indices.start
        inside = (coords[:, 1] >= 0) & (coords[:, 1] < len(indices))
        n_outside += len(values) - int(inside.sum())
        yield (coords, values) if inside.all() else (coords[inside], values[inside])
    if n_outside:
        note(f"Left out {n_outside:,} values of features that the model does not have.")
