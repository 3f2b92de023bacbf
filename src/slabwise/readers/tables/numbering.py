"""The ids of one column, numbered as they come and put in order at the end."""

import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slabwise.engine.workspace import Workspace, over_budget
from slabwise.errors import InputError
from slabwise.lookup import as_written
from slabwise.readers.files.text import quoted
from slabwise.readers.labels import not_text, plain_labels, sorted_labels
from slabwise.readers.tables.parts import Distinct

MAX_ID_LENGTH = 100_000
_ORDERED_BY_TYPE = ("timedelta", "interval", "period", "datetime")
_BYTES_AN_ID = 64  # its slot in a hash table, its number, and the sort
_BYTES_AN_OBJECT = 96  # more for a Python object, beside its own size


class _Level(NamedTuple):
    ids: pd.Index
    numbers: np.ndarray


class Numbering:
    """Known ids are kept in pandas' indices, as a dict would cost a microsecond a cell.

    An index cannot grow, so each type of id has a few, of sizes that fall geometrically.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.n_bytes = 0
        self._count = 0
        self._known: dict[str, list[_Level]] = defaultdict(list)
        self._ranking: pd.Index | None = None

    def split(self, cells: Any) -> Distinct:
        """Find the distinct ids in ``cells``, and number none yet: rows may still be dropped."""
        if isinstance(cells, Distinct):
            return cells
        try:
            codes, distinct = pd.factorize(cells)
        except UnicodeEncodeError as error:
            raise not_text(error) from None
        except (TypeError, NotImplementedError) as error:
            raise InputError(
                f"Column {quoted(self.name)} cannot serve as ids ({error}). "
                "Give each row one number, date or string."
            ) from error
        dtype = distinct.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            self._ranking = dtype.categories if dtype.ordered else None
            dtype = dtype.categories.dtype
        ids = pd.Index(distinct, dtype if dtype.kind in "iufM" else object, tupleize_cols=False)
        found = Distinct(codes, ids)
        codes[found.where("")] = -1
        return found

    def number(self, codes: np.ndarray, ids: pd.Index) -> np.ndarray:
        """The number of each cell, none of which is missing."""
        levels, numbers = self._known[str(ids.dtype)], np.zeros(len(ids), np.uint32)
        fresh = np.flatnonzero(np.bincount(codes))
        for level in levels:
            at = level.ids.get_indexer(ids[fresh])
            numbers[fresh[at >= 0]] = level.numbers[at[at >= 0]]
            fresh = fresh[at < 0]
        if len(fresh):
            numbers[fresh] = np.arange(self._count, self._count + len(fresh))
            self._count += len(fresh)
            self.n_bytes += _BYTES_AN_ID * len(fresh)
            if ids.dtype == object:
                self.n_bytes += self._object_bytes(ids.to_numpy()[fresh])
            levels.append(_Level(ids[fresh], numbers[fresh]))
        while len(levels) > 1 and 4 * len(levels[-1].ids) > len(levels[-2].ids):
            levels[-2:] = [_joined(levels[-2:], ids.dtype)]
        return numbers[codes]

    def _object_bytes(self, ids: np.ndarray) -> int:
        """Long text counts three times, as it is copied several times on its way into a store."""
        sizes = np.fromiter(map(sys.getsizeof, ids), np.int64, len(ids))
        for text in map(str, ids[sizes > MAX_ID_LENGTH]):
            if len(text) > MAX_ID_LENGTH:
                raise InputError(
                    f"Column {quoted(self.name)} holds an id of {len(text):,} characters, "
                    f"{quoted(text)}, and the limit is {MAX_ID_LENGTH:,}. Use shorter ids."
                )
        return int((sizes + np.maximum(2 * (sizes - 128), 0) + _BYTES_AN_OBJECT).sum())

    @property
    def is_plain(self) -> bool:
        """Whether these ids lose nothing as plain labels: no order of their own, and no zone."""
        indices = [level.ids for each in self._known.values() for level in each]
        return self._ranking is None and not any(
            getattr(ids, "tz", None) or ids.inferred_type in _ORDERED_BY_TYPE for ids in indices
        )

    def take(self) -> pd.Index:
        """The ids in the order of their numbers. They are forgotten, and numbers start anew."""
        levels = [level for each in self._known.values() for level in each]
        if "object" in self._known:  # floats are about to become text
            levels = [_Level(_beside_text(ids), numbers) for ids, numbers in levels]
        known = _joined(levels, levels[0].ids.dtype if len(self._known) == 1 else object)
        del levels
        self._known.clear()
        self.n_bytes = self._count = 0
        return known.ids[np.argsort(known.numbers, kind="stable")]

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels in order, and the position among them of each number that was given."""
        ids = self.take()
        if self._ranking is None:
            labels, ranks = sorted_labels(ids, self.name)
        else:
            places = self._ranking.get_indexer(ids)
            _, first, ranks = np.unique(places, return_index=True, return_inverse=True)
            labels = plain_labels(ids[first])
        return labels, ranks.astype(np.uint32)


def has_room(numberings: list[Numbering], workspace: Workspace) -> bool:
    """Ids may take half of the budget while they are gathered."""
    return 2 * sum(numbering.n_bytes for numbering in numberings) <= workspace.memory


def check_room(numberings: list[Numbering], workspace: Workspace) -> None:
    if not has_room(numberings, workspace):
        name = max(numberings, key=lambda numbering: numbering.n_bytes).name
        what = f"Holding the distinct ids of column {quoted(name)}"
        cure = ", or more if the rest of the table holds many new ones"
        raise over_budget(
            what, 4 * sum(each.n_bytes for each in numberings), workspace.memory, cure
        )


def _beside_text(ids: pd.Index) -> pd.Index:
    return pd.Index(as_written(ids.to_numpy())) if ids.dtype.kind == "f" else ids


def _joined(levels: list[_Level], dtype: Any) -> _Level:
    """``Index.append`` would pick a type of its own for objects, which might merge ids."""
    first, *rest = (level.ids.astype(dtype, copy=False) for level in levels)
    if first.dtype == object:
        ids = pd.Index(np.concatenate([first, *rest]), object, copy=False, tupleize_cols=False)
    else:
        ids = first.append(rest)
    return _Level(ids, np.concatenate([level.numbers for level in levels]))
