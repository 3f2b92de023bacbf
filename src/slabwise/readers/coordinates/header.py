"""What the first lines of a tensor in text say about the rest."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from slabwise.errors import InputError, note
from slabwise.limits import MAX_ORDER, check_shape
from slabwise.readers.files.remote import File
from slabwise.readers.files.text import open_text, quoted, read_lines

SHAPE_COMMENT = "# slabwise shape:"
"""Starts the first line of an exported file. To other programs it is a comment."""

_GENTEN_BASES = {"indices-start-at-zero": 0, "indices-start-at-one": 1}
_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


@dataclass(frozen=True)
class Header:
    """The form of a file. None stands for what the file does not say."""

    order: int
    n_lines: int = 0  # lines to skip before the entries
    shape: tuple[int, ...] | None = None
    count: int | None = None
    base: int | None = None
    has_value: bool = True
    dense_order: str | None = None  # "F" or "C" for a list of values with no indices
    mirror: int = 0  # 1 or -1 if one triangle of a symmetric or skew matrix is listed
    last_could_be_index: bool = False
    by_rows: bool = False  # each line of a matrix holds a row, and not one value


def split_line(line: str) -> list[str]:
    """The words of a line, without its comment."""
    return re.findall(r"[^ \t\n]+", re.split("[#%]", line, maxsplit=1)[0])


def read_header(path: File, encoding: str | None, has_value: bool) -> Header:
    with open_text(path, encoding) as file:
        return _Head(path, read_lines(file, path)).header(has_value)


class _Head:
    """A cursor over the lines that hold words."""

    def __init__(self, path: File, lines: Iterator[str]) -> None:
        self.path = path
        self.lines = lines
        self.number = 0

    def header(self, has_value: bool) -> Header:
        words = self.words(banners=("%%matrixmarket", SHAPE_COMMENT))
        if not words:
            raise InputError(f"{self.path} holds no entries. Check the step that made it.")
        keyword = words[0].lower()
        if keyword == "%%matrixmarket":
            return self.matrix_market([word.lower() for word in words[1:]])
        if keyword == "#":
            shape = self.shape(self.whole(words[3:], len(words[3:]), "the size of each mode"))
            return Header(len(shape), self.number, shape, base=1, has_value=has_value)
        if keyword in ("ktensor", "ttensor"):
            raise self.error("this is a model, not a tensor. Load it with pyttb.import_data.")
        if keyword in ("sptensor", "tensor", "matrix"):
            return self.toolbox(keyword, words[1:], has_value)
        # One word is ParTI's order. Two, too few for an entry, are an order and a count.
        if len(words) < 2 + has_value:
            what = "2 or more indices and a value (with no values, pass value=False or --no-value)"
            order, *count = self.whole(words, len(words), what)
            if not 2 <= order <= MAX_ORDER or len(sizes := self.words()) != order:
                raise self.error(f"expected {what}, or a header of the order and then the sizes.")
            shape = self.shape(self.whole(sizes, order, f"{order} sizes"))
            return Header(order, self.number, shape, next(iter(count), None), has_value=has_value)
        order = len(self.shape((1,) * (len(words) - has_value)))
        doubt = has_value and words[-1].isdigit()
        return Header(order, has_value=has_value, last_could_be_index=doubt)

    def toolbox(self, keyword: str, flags: list[str], has_value: bool) -> Header:
        if flags and flags[0] not in _GENTEN_BASES:
            raise self.error(f"{quoted(flags[0])} is not one of {', '.join(_GENTEN_BASES)}.")
        (order,) = self.whole(self.words(), 1, "the number of modes")
        shape = self.shape(self.whole(self.words(), order, f"{order} sizes"))
        if keyword == "sptensor":
            (count,) = self.whole(self.words(), 1, "the number of entries")
            base = _GENTEN_BASES[flags[0]] if flags else None
            return Header(order, self.number, shape, count, base, has_value)
        header = Header(order, self.number, shape, dense_order="C" if keyword == "matrix" else "F")
        if keyword == "matrix" and len(self.words()) > 1:
            return replace(header, by_rows=True)
        if keyword == "matrix":
            note(f"{self.path}: read the matrix row by row, as pyttb writes it.")
        return header

    def matrix_market(self, banner: list[str]) -> Header:
        kind, layout, field, symmetry = [*banner, "", "", "", ""][:4]
        if field == "complex":
            raise self.error("the values are complex. Save their real parts or their sizes.")
        if kind != "matrix" or layout not in ("coordinate", "array") or symmetry not in _MIRRORS:
            raise self.error('expected a banner such as "matrix coordinate real general".')
        if layout == "array":
            sizes = self.whole(self.words(), 2, "the numbers of rows and columns")
            header = Header(2, self.number, self.shape(sizes), dense_order="F")
        else:
            sizes = self.whole(self.words(), 3, "the numbers of rows, columns and entries")
            header = Header(2, self.number, self.shape(sizes[:2]), sizes[2], 1, field != "pattern")
        if _MIRRORS[symmetry] and sizes[0] != sizes[1]:
            raise self.error(f"a {symmetry} matrix must be square. Correct the header.")
        return replace(header, mirror=_MIRRORS[symmetry])

    def words(self, banners: tuple[str, ...] = ()) -> list[str]:
        """The next line that has words, or that is one of the comments ``banners``."""
        for line in self.lines:
            self.number += 1
            if line.lstrip().lower().startswith(banners):
                return line.split()
            if words := split_line(line):
                return words
        return []

    def whole(self, words: list[str], n: int, what: str) -> tuple[int, ...]:
        if len(words) == n and all(re.fullmatch("[0-9]{1,30}", word) for word in words):
            return tuple(map(int, words))
        found = quoted(" ".join(words)) if words else "the end of the file"
        raise self.error(
            f"expected {what}, but found {found}. Correct the line. If the file is a table, "
            "end its name in .csv and name its columns with modes= or --modes."
        )

    def shape(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        try:
            check_shape(sizes)
        except InputError as error:
            raise self.error(str(error)) from None
        return sizes

    def error(self, text: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {text}")
