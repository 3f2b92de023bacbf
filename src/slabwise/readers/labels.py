"""Ids as labels: their type, and their order."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import filterfalse, islice
from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError, note
from slabwise.lookup import as_written, plain_spelling
from slabwise.readers.files.text import quoted

_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")
_NUMBER = re.compile(r"[-+]?([0-9]++([.,][0-9]*+)?|[.,][0-9]++)([eE][-+]?[0-9]{1,4})?")
_QUANTITY = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(?:[.,]([0-9]{1,24}))?([eE][-+][0-9]{1,3})?")
_GAP = re.compile(r"(?i)n/?a|nan|null|none|-?inf|#[a-z/0]+[!?]?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_UNSEEN = {0xA0: " ", 0x202F: " ", **dict.fromkeys((0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF))}
_LABELS_AT_ONCE = 1 << 16
DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d\d|\d{4})\b")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"\d{{4}}[-/.]\d\d?\b|\d\d?([-/.])\d\d?\1\d\d|\d\d?[-/.]\d{{4}}$|\d\d?:\d\d"
    rf"|\d\d?\W+{_MONTH}\W+\d\d|{_MONTH}\W+(\d\d?\W+)?\d{{4}}",
    re.IGNORECASE,
)


def plain_labels(values: Any) -> np.ndarray:
    """``values`` as int64, float64, datetime64 or strings, in their order."""
    try:
        index = pd.Index(values, tupleize_cols=False)
    except UnicodeEncodeError as error:
        raise not_text(error) from None
    if isinstance(index, pd.CategoricalIndex):
        index = index.astype(index.categories.dtype)
    if index.inferred_type in ("date", "datetime", "datetime64"):
        return _plain_times(index)
    if index.inferred_type == "integer" and index.min() >= -(2**63) and index.max() < 2**63:
        return index.to_numpy(np.int64)
    if index.inferred_type in ("floating", "mixed-integer-float") and all(
        float(value) == value for value in values
    ):
        return index.to_numpy(np.float64)
    texts = [each if type(each) is str else _text(each) for each in values]
    try:
        for text in filterfalse(str.isascii, texts):
            text.encode()
    except UnicodeEncodeError as error:
        raise not_text(error) from None
    return np.array(texts, dtype=object)


def not_text(error: UnicodeEncodeError) -> InputError:
    return InputError(
        f"The label {quoted(error.object)} holds a lone surrogate, so it cannot be saved as text. "
        "Decode its source with the right encoding."
    )


def _text(value: Any) -> str:
    """A typed id among others, spelt as in a text file whatever its precision."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Decimal):
        return text.rstrip("0").rstrip(".") if "." in (text := f"{value:f}") else text
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)


def _plain_times(index: pd.Index) -> np.ndarray:
    """Times as a clock on the spot shows them, or in UTC if that would merge two."""
    times = index if isinstance(index, pd.DatetimeIndex) else pd.to_datetime(index, utc=True)
    if times.tz is not None and times.is_unique and not times.tz_localize(None).is_unique:
        note(f"Times in {times.tz} are labelled in UTC, because some clock times come twice.")
        times = times.tz_convert("UTC")
    return times.tz_localize(None).to_numpy()


def sorted_labels(ids: pd.Index, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels of the column ``name`` in order, and the position among them of each id."""
    labels, places = ordered_labels(ids, name)
    if labels.dtype == object:
        note_lookalikes(labels.tolist(), name)
    return labels, places


def ordered_labels(ids: pd.Index, name: str) -> tuple[np.ndarray, np.ndarray]:
    """``sorted_labels``, with no search for labels that look alike."""
    labels = plain_labels(ids)
    if labels.dtype == object and not all(map(_INTEGER.fullmatch, labels)):
        labels = _spelt_alike(labels, name)
    if labels.dtype == object and all(map(_INTEGER.fullmatch, labels)):
        labels = plain_labels([int(label) for label in labels])
    elif labels.dtype == object:
        labels = _as_quantities(labels)
    if labels.dtype.kind == "f":
        labels = _one_precision(labels, name)
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    texts = sorted(set(labels))  # ties, such as 007 and 7, stay in this order
    if ids.inferred_type in ("timedelta", "interval", "period"):
        texts = list(dict.fromkeys(labels[ids.argsort()]))
    elif all(map(_NUMBER.fullmatch, texts)):
        texts.sort(key=lambda text: Decimal(text.replace(",", ".")))
    elif all(map(DATE.match, texts)):
        texts = [texts[at] for at in _time_order(texts, name)]
    else:
        _note_gap(texts, name)
    ordered = np.array(texts, dtype=object)
    return ordered, pd.Index(ordered, dtype=object).get_indexer(pd.Index(labels, dtype=object))


def _note_gap(texts: list[str], name: str) -> None:
    words = list(islice(filterfalse(_NUMBER.fullmatch, texts), 9))
    if len(words) < len(texts) and all(map(_GAP.fullmatch, words)):
        note(
            f"Column {quoted(name)} holds numbers, and {quoted(words[0])}, which is taken for an "
            "id. So its labels are text. If such cells are missing, leave them empty."
        )


def witnesses(texts: Any) -> list[str]:
    """A few of ``texts``, from which `ordered_labels` concludes what it does from them all."""
    tests = (_NUMBER.fullmatch, _is_number_or_gap, DATE.match, _is_whole, _is_int64, _is_quantity)
    return list(dict.fromkeys(x for test in tests for x in islice(filterfalse(test, texts), 1)))


def range_key(texts: Iterable[str]) -> Callable[[np.ndarray], np.ndarray] | None:
    """Keys that rise with the labels of a column, and are the same for ids that are one label.

    None for dates and measures, of which the `witnesses` do not settle the order or the type.
    """
    if not all(map(_NUMBER.fullmatch, texts)):
        return None if all(map(DATE.match, texts)) else np.asarray
    return None if all(map(_is_quantity, texts)) and not all(map(_is_whole, texts)) else _sizes


def _sizes(texts: np.ndarray) -> np.ndarray:
    return np.array([float(text.replace(",", ".")) for text in texts])


def _is_number_or_gap(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _GAP.fullmatch(text))


def _is_whole(text: str) -> bool:
    return bool(_INTEGER.fullmatch(plain_spelling(text)))


def _is_int64(text: str) -> bool:
    return _is_whole(text) and -(2**63) <= int(plain_spelling(text)) < 2**63


def _is_quantity(text: str) -> bool:
    return bool(_QUANTITY.fullmatch(text)) and not _THOUSANDS.fullmatch(text)


def _spelt_alike(labels: np.ndarray, name: str) -> np.ndarray:
    """In a column of numbers or of dates, one spelling for 101 and 101.0, or for a midnight."""
    is_numeric = all(map(_NUMBER.fullmatch, labels))
    if not (is_numeric or all(map(DATE.match, labels))):
        return labels
    plain, shortest, pair = list(map(plain_spelling, labels)), dict[str, str](), None
    for key, text in zip(plain, labels, strict=True):
        if (other := shortest.setdefault(key, text)) != text:
            shortest[key], pair = min(other, text, key=lambda x: (len(x), x)), (other, text)
    if pair:
        _note_as_one(pair, name)
    is_whole = is_numeric and all(map(_INTEGER.fullmatch, plain))
    return np.array(plain if is_whole else [shortest[key] for key in plain], dtype=object)


def _one_precision(labels: np.ndarray, name: str) -> np.ndarray:
    """One label for 0.1 and for float32's 0.1, if both are there."""
    written = as_written(labels)
    if not (twins := (written != labels) & np.isin(written, labels)).any():
        return labels
    _note_as_one((labels[twins][0], written[twins][0]), name)
    return np.where(twins, written, labels)


def _note_as_one(pair: Iterable[Any], name: str) -> None:
    first, second = map(quoted, sorted(pair))
    note(f"Took ids such as {first} and {second} in column {quoted(name)} as one.")


def _as_quantities(labels: np.ndarray) -> np.ndarray:
    """Floats, if the ids are measures such as 250.5, and no codes: 007, or 1.10 beside 1.2."""
    if not all(map(_QUANTITY.fullmatch, labels)) or any(map(_THOUSANDS.fullmatch, labels)):
        return labels
    texts = [text.replace(",", ".") for text in labels]
    decimals = [re.split("[eE]", text)[0].partition(".")[2] for text in texts]
    is_padded = any(each.endswith("0") and each.strip("0") for each in decimals)
    if is_padded and len({len(each) for each in decimals if each}) > 1:
        return labels
    numbers = list(map(float, texts))
    is_exact = all(Decimal(x) == Decimal(repr(y)) for x, y in zip(texts, numbers, strict=True))
    is_apart = len(set(numbers)) == len(set(labels))
    return (
        np.array(numbers)
        if is_exact and is_apart and any(set(x) & set(".eE") for x in texts)
        else labels
    )


def note_lookalikes(texts: list[str], name: str) -> None:
    """Ids that differ only in letter case, padding or encoding may be one, but are not merged."""
    keys = np.fromiter((hash(look(text)) for text in texts), np.int64, len(texts))
    twins = np.flatnonzero(pd.Index(keys).duplicated())
    if len(twins):
        note_twins(
            [texts[at] for at in np.flatnonzero(keys == keys[twins[0]])[:2]], len(twins), name
        )


def note_twins(pair: list[str], n_pairs: int, name: str) -> None:
    is_unseen = len(set(map(_as_seen, pair))) == 1
    first, second = map(ascii if is_unseen else quoted, (text[:60] for text in pair))
    more = f", as are {n_pairs - 1:,} more pair(s)" if n_pairs > 1 else ""
    note(
        f"The ids {first} and {second} in column {quoted(name)} are two labels{more}"
        + (f": both show as {quoted(pair[1])}, but in two Unicode forms" if is_unseen else "")
        + ". If they are one, write them alike."
    )


def look(text: str) -> str:
    """The same for ids that look alike."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", _as_seen(text))
    return " ".join((plain_spelling(text) if text[-1:] in "0" else text).casefold().split())


def _as_seen(text: str) -> str:
    return unicodedata.normalize("NFC", text).translate(_UNSEEN)


def note_new_lookalikes(known: np.ndarray, new: np.ndarray, name: str) -> None:
    """As `note_lookalikes`, between a few new labels and many known ones."""
    import pyarrow as pa
    import pyarrow.compute as pc

    forms = [
        (unicodedata.normalize(form, own), text)
        for text in new
        for own in (look(text), f"{text}.0")
        for form in ("NFC", "NFD")
    ]
    by_form, pairs = dict(forms), {}
    wanted = pa.array(list(by_form), pa.large_string())
    for start in range(0, len(known), _LABELS_AT_ONCE):
        lowered = pc.utf8_lower(pa.array(known[start : start + _LABELS_AT_ONCE], pa.large_string()))
        for at in pc.indices_nonzero(pc.is_in(lowered, wanted)).to_pylist():
            pairs[by_form[lowered[at].as_py()]] = known[start + at]
    note_lookalikes([text for own, old in pairs.items() for text in (old, own)], name)


def _time_order(texts: list[str], name: str) -> Sequence[int]:
    found = [match for match in map(DAY_AND_MONTH.match, texts) if match]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
    order, twins = _order_as(texts, day_first)
    if twins:
        note(
            f"The ids {' and '.join(map(quoted, twins))} in column {quoted(name)} are two labels "
            "for one time. If they are one, write them alike, or pass bucket=."
        )
    in_doubt = found and not day_first and all(int(match[3]) <= 12 for match in found)
    if in_doubt and order != _order_as(texts, day_first=True)[0]:
        note(
            f"Dates such as {quoted(texts[-1])} in column {quoted(name)} are sorted as month, "
            "day, year. If the day comes first, write them as 2024-01-31 to sort them rightly."
        )
    return order


def _order_as(texts: list[str], day_first: bool) -> tuple[list[int], list[str]]:
    """The order by time, and two texts of the same time if there are any."""
    with warnings.catch_warnings(action="ignore"):  # of time zones that it does not know
        times = pd.to_datetime(texts, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    if times.hasnans:
        return list(range(len(texts))), []
    twins = np.flatnonzero(times.isin(times[times.duplicated()][:1]))[:2]
    return times.argsort(kind="stable").tolist(), [texts[at] for at in twins]
