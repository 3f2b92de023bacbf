"""The lines below a header, parsed on threads. A bad line is an error that names it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

import numpy as np

from slabwise.engine.threads import ordered_map
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.kernels.text import Lines, parse_lines
from slabwise.limits import MAX_MODE_LENGTH
from slabwise.readers.coordinates.header import split_line
from slabwise.readers.files.remote import File
from slabwise.readers.files.shares import lines_above
from slabwise.readers.files.text import (
    MAX_LINE_LENGTH,
    line_too_long,
    open_text,
    quoted,
    read_lines,
    text_size,
)
from slabwise.readers.inputs import Batch

_NUMBER = re.compile(r"[-+]?((\d++(\.\d*+)?|\.\d++)([ed][-+]?\d+)?|nan|inf|infinity)", re.I | re.A)
_MAX_BLOCK = MAX_LINE_LENGTH  # characters: with its results, a block stays in the cache
_MIN_BLOCK = 2**16


@dataclass(frozen=True)
class LineFormat:
    """What each line must hold. A base or a length is None while it is not known."""

    bases: tuple[int | None, ...]
    lengths: tuple[int | None, ...]
    has_value: bool

    def bounds(self, mode: int) -> tuple[int, int]:
        base, length = self.bases[mode], self.lengths[mode] or MAX_MODE_LENGTH
        return (0, length) if base is None else (base, length - 1 + base)


def read_entries(
    path: File, encoding: str | None, skip: int, layout: LineFormat, workspace: Workspace
) -> Iterator[Batch]:
    """Batches of the indices as they are written, and of the values, from line ``skip + 1``."""
    bounds = [layout.bounds(mode) for mode in range(len(layout.bases))]
    lowest, highest = np.array(bounds, np.int64).reshape(-1, 2).T.copy()
    # A block and its results take up to 16 bytes a character, and all get a quarter of the budget.
    threads = max(1, min(workspace.threads, workspace.memory // (64 * _MIN_BLOCK) - 1))
    size = max(_MIN_BLOCK, min(_MAX_BLOCK, workspace.memory // (64 * (threads + 1))))

    def parse(block: bytes) -> tuple[bytes, Lines]:
        return block, parse_lines(block, lowest, highest, layout.has_value)

    skip, n_before = lines_above(path, skip)
    with workspace.progress(f"Reading {path.name}", text_size(path)) as progress:
        for block, lines in ordered_map(parse, _blocks(path, encoding, skip, size), threads):
            if len(block) - block.rfind(b"\n", 0, -1) > MAX_LINE_LENGTH + 1:
                raise line_too_long(path, n_before + lines.n_lines)
            for row, start in lines.left.tolist():
                line = block[start : block.index(b"\n", start)].decode()
                try:
                    lines.coords[row], lines.values[row] = parse_line(line, layout)
                except InputError as error:
                    number = n_before + block.count(b"\n", 0, start) + 1
                    raise InputError(f"{path}, line {number}: {error}") from None
            n_before += lines.n_lines
            progress.advance(len(block))
            if len(lines.values):
                yield lines.coords, lines.values


def read_rows(path: File, encoding: str | None, skip: int, width: int) -> Iterator[np.ndarray]:
    """The rows of a matrix that has one on each line, as GenTen and Tensor Toolbox write it."""
    layout = LineFormat((), (), has_value=True)
    with open_text(path, encoding) as file:
        for number, line in islice(enumerate(read_lines(file, path), 1), skip, None):
            try:
                row = [parse_line(word, layout)[1] for word in split_line(line)]
                if len(row) not in (0, width):
                    raise InputError(
                        f"expected {width:,} values, but found {len(row):,}. Correct it."
                    )
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            if row:
                yield np.array(row)


def _blocks(path: File, encoding: str | None, skip: int, size: int) -> Iterator[bytes]:
    """Runs of whole lines. Only the last line of a run can be longer than ``size``."""
    with open_text(path, encoding) as file:
        for _ in islice(file, skip):
            pass
        while block := _block(file, size):
            yield block


def _block(file: TextIO, size: int) -> bytes:
    text = file.read(size).removeprefix("\ufeff") + file.readline(MAX_LINE_LENGTH)
    return (text if text.endswith("\n") or not text else text + "\n").encode()


def parse_line(line: str, layout: LineFormat) -> tuple[list[int], float]:
    """The indices and value on one line: the plain twin of the kernel, and the last word."""
    words, order = split_line(line), len(layout.bases)
    numbers = [_number(word) for word in words]
    if len(words) != order + layout.has_value:
        parts = [f"{order} indices"] * bool(order) + ["one value"] * layout.has_value
        short = len(words) < order + layout.has_value
        raise InputError(
            f"expected {' and '.join(parts)}, but found {quoted(line.strip())}. Correct the line"
            + (", or if it is the last, check that the file was not cut short." if short else ".")
        )
    if layout.has_value and math.isinf(numbers[-1]):
        raise InputError(f"the value {quoted(words[-1])} is infinite. Correct or remove it.")
    if order and layout.has_value and math.isnan(numbers[-1]):
        raise InputError("the value is NaN, which a sparse tensor cannot list. Remove the line.")
    indices = [_index(words[mode], numbers[mode], mode, layout) for mode in range(order)]
    return indices, numbers[-1] if layout.has_value else 1.0


def _number(word: str) -> float:
    if not _NUMBER.fullmatch(word):
        cure = (
            "Put spaces between numbers, and use a decimal point"
            if "," in word or ";" in word
            else "Correct the line, or start it with # to skip it"
        )
        raise InputError(f"{quoted(word)} is not a number. {cure}.")
    return float(word.lower().replace("d", "e"))  # Fortran writes 1.5D+00


def _index(word: str, number: float, mode: int, layout: LineFormat) -> int:
    lowest, highest = layout.bounds(mode)
    index = f"the index {quoted(word)} in mode {mode}"
    if not number.is_integer():
        raise InputError(f"{index} is not a whole number. Indices come first, and the value last.")
    if number < lowest:
        cure = "pass index_base=0 or --index-base 0" if number == 0 else "correct the line"
        raise InputError(f"{index} is below the first index, {lowest}. To read it, {cure}.")
    if number > highest and layout.lengths[mode] is None:
        raise InputError(
            f"{index} is above the limit of {MAX_MODE_LENGTH:,} on a mode's length. "
            "If the indices are ids, ingest them as a table, which numbers them from 0."
        )
    if number > highest:
        counted = "" if layout.bases[mode] is None else f", counted from {lowest}"
        raise InputError(
            f"{index} is beyond that mode's length, {layout.lengths[mode]}{counted}. "
            "Correct the line, the shape or the index base."
        )
    return int(number)
