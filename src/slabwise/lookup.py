"""From names, labels and indices to positions. Two labelled things are matched here.

pandas is imported only where there are labels to look up, since it is slow to load.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slabwise.errors import InputError
from slabwise.views import label_text

if TYPE_CHECKING:
    import pandas as pd

Sides = tuple[str, str]
"""What an error calls the two things, such as ``("the model", "the data")``."""

_FLOAT32_FRACTIONS = 2**16  # further up, 3000000.25 would be spelt as another id, 3000000.2
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*+))(?:\.0++|,00?)")
_DATE = re.compile(r"\d{4}-\d\d-")
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d)(:\d\d)?(?:\.0++)?")


def plain_spelling(text: str) -> str:
    """An id without what programs add to a whole number or to a time when they save it.

    >>> [plain_spelling(text) for text in ("101.0", "007", "1.50", "2024-01-31T00:00:00")]
    ['101', '007', '1.50', '2024-01-31']
    """
    if match := _WHOLE.fullmatch(text):
        return match[1]
    if match := _MOMENT.fullmatch(text):
        return f"{match[1]} {match[2]}{match[3] or ':00'}".removesuffix(" 00:00:00")
    return text


def as_written(numbers: np.ndarray) -> np.ndarray:
    """Floats as float64, in which a fraction that came from float32 is as its text spells it.

    >>> as_written(np.float32([0.1, 2.5])).tolist()
    [0.1, 2.5]
    """
    wide = np.array(numbers, np.float64)
    at = np.flatnonzero((np.abs(wide) < _FLOAT32_FRACTIONS) & (wide != np.rint(wide)))
    at = at[wide[at] == wide[at].astype(np.float32)]
    wide[at] = wide[at].astype(np.float32).astype(str).astype(np.float64)
    return wide


def match_modes(names: Sequence[str], wanted: Sequence[str], sides: Sides) -> tuple[int, ...]:
    """For each mode of ``wanted``, its number in ``names``: the axes for ``np.transpose``.

    A name on both sides pairs its modes, and the others pair by position. The names that are
    made up for want of any, such as ``mode_0``, pair nothing.
    """
    if len(names) != len(wanted):
        raise InputError(
            f"{sides[0].capitalize()} has {len(names)} modes ({', '.join(names)}), but {sides[1]} "
            f"has {len(wanted)} ({', '.join(wanted)}). They must have the same modes."
        )
    made_up = r"mode_\d+" if set(names) == set(wanted) else r"(mode|dim)_\d+"
    shared = {name for name in names if name in wanted and not re.fullmatch(made_up, name)}
    others = [mode for mode, name in enumerate(names) if name not in shared]
    places = [mode for mode, name in enumerate(wanted) if name not in shared]
    if len(others) > 1 and others != places:
        raise InputError(
            f"The modes of {sides[0]} ({', '.join(names)}) cannot be paired with those of "
            f"{sides[1]} ({', '.join(wanted)}). Give them the same names."
        )
    rest = iter(others)
    return tuple(names.index(name) if name in shared else next(rest) for name in wanted)


class Overlap(NamedTuple):
    """How the labels of one mode differ between two things."""

    rows: np.ndarray  # for each wanted label, its position in the known ones, or -1
    new: np.ndarray  # the positions of the wanted labels that are not known
    absent: np.ndarray  # the positions of the known labels that are not wanted


def compare_labels(known: np.ndarray, wanted: np.ndarray, name: str, sides: Sides) -> Overlap:
    """Where ``wanted`` are in ``known``, for a call in which labels may come and go.

    Labels that repeat are refused, unless ``wanted`` merely continues ``known``.
    """
    if _same_labels(known, wanted[: len(known)]):
        rows = np.arange(len(wanted))
        rows[len(known) :] = -1
    else:
        for labels, side in zip((known, wanted), sides, strict=True):
            _refuse_repeats(labels, name, side)
        rows = LabelFinder(known).find(wanted)
    found = np.zeros(len(known), bool)
    found[rows[rows >= 0]] = True
    return Overlap(rows, np.flatnonzero(rows < 0), np.flatnonzero(~found))


def match_labels(
    known: np.ndarray | None, wanted: np.ndarray | None, name: str, sides: Sides
) -> np.ndarray | None:
    """The ``rows`` for which ``known[rows]`` is ``wanted``, or None if positions serve as they are.

    They serve if the order is the same, or if a side has no labels. A label on one side only is
    an error.
    """
    if known is None or wanted is None or _same_labels(known, wanted):
        return None
    rows, new, absent = compare_labels(known, wanted, name, sides)
    faults = [
        f"{labels_text(labels)} only in {side}"
        for labels, side in zip((known[absent], wanted[new]), sides, strict=True)
        if len(labels)
    ]
    if faults:
        raise InputError(
            f'Mode "{name}" has {", and ".join(faults)}. Give both the same labels, in any order.'
        )
    return None if np.array_equal(rows, np.arange(len(known))) else rows


def extend_labels(
    known: np.ndarray, own: np.ndarray, name: str, sides: Sides
) -> tuple[np.ndarray, np.ndarray]:
    """``known`` followed by those of ``own`` that it lacks, and the position there of each.

    Whole numbers become floats, and numbers become text, if the new labels call for it.
    """
    import pandas as pd

    _refuse_repeats(own, name, sides[0])
    if own.dtype.kind == known.dtype.kind:  # hashing the few is quicker than hashing the many
        found = pd.Index(own, dtype=own.dtype).get_indexer(pd.Index(known, dtype=known.dtype))
        rows, there = np.full(len(own), -1), np.flatnonzero(found >= 0)
        _refuse_repeats(known[there], name, sides[1])
        rows[found[there]] = there
        if own.dtype.kind == "f" and (lost := rows < 0).any():
            rows[lost] = LabelFinder(known).find(own[lost])
        if own.dtype == object and (
            dated := [n for n in np.flatnonzero(rows < 0) if _DATE.match(own[n])]
        ):
            rows[dated] = LabelFinder(known).find(own[dated])
    else:
        _refuse_repeats(known, name, sides[1])
        rows = LabelFinder(known).find(own)
        if known.dtype == object and own.dtype.kind == "i" and (lost := rows < 0).any():
            rows[lost] = LabelFinder(known).find([f"{label}.0" for label in own[lost]])
    if not len(new := own[rows < 0]):
        return known, rows
    if new.dtype.kind != known.dtype.kind:
        known, new = _of_one_kind(known, new, name, sides)
    places, distinct = pd.factorize(new)
    rows[rows < 0] = len(known) + places
    return np.concatenate([known, distinct]), rows


def _of_one_kind(
    known: np.ndarray, new: np.ndarray, name: str, sides: Sides
) -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    def texts(labels: np.ndarray) -> np.ndarray:
        spelt = _as_labels(labels, np.dtype(object))
        return np.array(list(map(plain_spelling, spelt)), object)

    if known.dtype == object:
        return known, texts(new)
    converted = _as_labels(new, known.dtype)
    lost = np.array([label is None for label in converted]) | (new.dtype.kind == "M")
    if lost.any() and "M" in (known.dtype.kind, new.dtype.kind):
        raise InputError(
            f'Mode "{name}" has labels such as {labels_text(known[:1])} in {sides[1]}, and '
            f"{labels_text(new[lost])} in {sides[0]}. Give times in both, or in neither."
        )
    if lost.any() or (known.dtype.kind == "i" and max(map(abs, converted)) >= 2**63):
        return texts(known), texts(new)
    new = pd.Index(converted).to_numpy()
    if known.dtype.kind == "i" and (new % 1).any():
        return known.astype(np.float64), new
    return known, new if known.dtype.kind == "M" else new.astype(known.dtype)


def labels_text(labels: np.ndarray) -> str:
    """The first few labels, for a message."""
    shown = labels[:3]
    shown = np.datetime_as_string(shown, unit="auto") if shown.dtype.kind == "M" else shown
    listed = ", ".join(f'"{label_text(label):.60}"' for label in shown)
    return listed + (f" and {len(labels) - 3:,} more" if len(labels) > 3 else "")


def _same_labels(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or (a.dtype.kind == b.dtype.kind and np.array_equal(a, b))


def _refuse_repeats(labels: np.ndarray, name: str, side: str) -> None:
    import pandas as pd

    repeated = labels[pd.Index(labels, dtype=labels.dtype).duplicated()]
    if len(repeated):
        raise InputError(
            f'Mode "{name}" of {side} has {labels_text(repeated[:1])} on several indices, so it '
            "cannot be matched by label. Make its labels distinct."
        )


def label_index(labels: np.ndarray | None, length: int, name: str) -> pd.Index:
    import pandas as pd

    return pd.RangeIndex(length, name=name) if labels is None else pd.Index(labels, name=name)


def factor_frame(factor: np.ndarray, name: str, labels: np.ndarray | None) -> pd.DataFrame:
    """A copy of a mode's factor, with a row for each label and a column for each component."""
    import pandas as pd

    index = label_index(labels, len(factor), name)
    return pd.DataFrame(
        np.asarray(factor), index, pd.RangeIndex(factor.shape[1], name="component"), copy=True
    )


def positions_of_indices(indices: Any, length: int, name: str) -> np.ndarray:
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iuf" and len(indices):
        raise InputError(
            f'The indices for mode "{name}" have dtype {indices.dtype}, but must be integers. '
            "Labels go in a DataFrame, and only for modes that have them."
        )
    bad = ~((indices >= 0) & (indices < length) & (indices == np.floor(indices)))
    if bad.any():
        raise InputError(
            f'Row {bad.argmax()}: {indices[bad.argmax()]} is no index of mode "{name}". '
            f"Give a whole number from 0 to {length - 1}."
        )
    return indices.astype(np.intp)


class LabelFinder:
    """Finds labels, again and again. A number and its text find the same label."""

    def __init__(self, labels: np.ndarray) -> None:
        import pandas as pd

        known = pd.Index(labels, dtype=labels.dtype)
        self._places = None if known.is_unique else np.flatnonzero(~known.duplicated(keep=False))
        self._known = known if self._places is None else known[self._places]
        self._dtype = labels.dtype

    def find(self, wanted: Any) -> np.ndarray:
        """The position of each, or -1 for one that is no label, or is the label of several."""
        import pandas as pd

        if self._dtype.kind != "O" and getattr(wanted, "dtype", object) == self._dtype:
            found = self._known.get_indexer(keys := wanted)
        else:
            keys = pd.Index(_as_labels(wanted, self._dtype), dtype=object)
            if self._dtype.kind == "i" and keys.inferred_type == "integer":
                keys = keys.infer_objects()  # or else every label would be made an object
            found = self._known.get_indexer(keys)
            if self._dtype.kind == "O":
                self._find_respelt(keys, found, wanted)
        if self._dtype.kind == "f" and (found < 0).any():
            self._find_as_written(np.asarray(keys), found)
        return found if self._places is None else np.append(self._places, -1)[found]

    def find_one(self, wanted: Any) -> int:
        """As `find`, and in a microsecond if ``wanted`` is of the labels' own type."""
        plain: Any = {"i": (int, np.integer), "O": str}.get(self._dtype.kind, ())
        if self._places is None and isinstance(wanted, plain):
            with suppress(KeyError, OverflowError):
                return self._known.get_loc(wanted)
        return int(self.find([wanted])[0])

    def _find_respelt(self, keys: pd.Index, found: np.ndarray, wanted: Any) -> None:
        """Fill in the times, and the floats, that the labels spell in another way."""
        import pandas as pd

        lost = [at for at in np.flatnonzero(found < 0) if keys[at] and keys[at][-1].isdigit()]
        spell: Any = plain_spelling
        if getattr(getattr(wanted, "dtype", None), "kind", "O") == "f":
            spell, texts = _number_or_text, map(str, as_written(keys[lost].to_numpy(float)))
        else:
            lost = [at for at in lost if _DATE.match(keys[at])]
            texts = map(str, keys[lost])
        if lost:
            known = pd.Index(list(map(spell, map(str, self._known))), object)
            found[lost] = _places_in(known, pd.Index(list(map(spell, texts)), object))

    def _find_as_written(self, keys: np.ndarray, found: np.ndarray) -> None:
        """Fill in the numbers that only one side has had as float32."""
        import pandas as pd

        lost = np.flatnonzero(found < 0)
        numbers = as_written(pd.to_numeric(keys[lost], errors="coerce"))
        if (np.modf(numbers)[0] != 0).any():
            found[lost] = _places_in(pd.Index(as_written(self._known.to_numpy())), numbers)


def _places_in(known: pd.Index, wanted: Any) -> np.ndarray:
    """The position of each, or -1 unless it is there just once."""
    places = np.flatnonzero(~known.duplicated(keep=False))
    return np.append(places, -1)[known[places].get_indexer(wanted)]


def _number_or_text(text: str) -> Any:
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+)?(e[-+]\d+)?", text)
    return float(text.replace(",", ".")) if is_number else text


def positions_of_labels(wanted: pd.Series, labels: np.ndarray, name: str) -> np.ndarray:
    """Where each of ``wanted`` is in ``labels``. One that is not there is an error."""
    import pandas as pd

    codes, distinct = pd.factorize(wanted, use_na_sentinel=False)
    found = LabelFinder(labels).find(distinct)
    if (found < 0).any():
        value, known = distinct[found.argmin()], pd.Index(labels, dtype=labels.dtype)
        several = _as_labels([value], labels.dtype)[0] in known
        fault = "is on several indices" if several else "is not a label"
        examples = ", ".join(map(str, known[:3]))
        raise InputError(
            f'"{value}" {fault} of mode "{name}". Give labels such as {examples}, or pass an '
            "array of indices."
        )
    return found[codes]


def _as_labels(values: Any, dtype: np.dtype) -> list[Any]:
    """Each value as a label of ``dtype`` would hold it, or None if none could."""
    import pandas as pd

    def as_label(value: Any) -> Any:
        try:
            if dtype.kind == "O" and type(value) is str:
                return value
            if pd.isna(value):
                return None
            if dtype.kind == "M":
                is_number = isinstance(value, int | float | np.number)
                return None if is_number else pd.Timestamp(value).tz_localize(None)
            if dtype.kind == "O":
                is_time = isinstance(value, pd.Timestamp | np.datetime64)
                return str(pd.Timestamp(value)).removesuffix(" 00:00:00") if is_time else str(value)
            if isinstance(value, str) and dtype.kind == "i":
                value = plain_spelling(value)
                return int(value) if str(int(value)) == value else None  # 007 is not 7
            return float(value.replace(",", ".")) if isinstance(value, str) else value
        except (TypeError, ValueError):
            return None

    return [as_label(value) for value in values]
