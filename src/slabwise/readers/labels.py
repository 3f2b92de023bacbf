"""Ids as labels: their type, and their order."""

import re
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import note
from slabwise.readers.text import quoted

_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]{1,4})?")
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d\d|\d{4})\b")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"\d{{4}}[-/.]\d\d?\b|\d\d?([-/.])\d\d?\1\d\d|\d\d?[-/.]\d{{4}}$|\d\d?:\d\d"
    rf"|\d\d?\W+{_MONTH}\W+\d\d|{_MONTH}\W+(\d\d?\W+)?\d{{4}}",
    re.IGNORECASE,
)


def plain_labels(values: Any) -> np.ndarray:
    """``values`` as int64, float64, datetime64 or strings, in their order."""
    index = pd.Index(values, tupleize_cols=False)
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
    texts = (v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in values)
    return np.array([str(text) for text in texts], dtype=object)


def _plain_times(index: pd.Index) -> np.ndarray:
    """Times as a clock on the spot shows them, or in UTC if that would merge two."""
    times = index if isinstance(index, pd.DatetimeIndex) else pd.to_datetime(index, utc=True)
    if times.tz is not None and times.is_unique and not times.tz_localize(None).is_unique:
        note(f"Times in {times.tz} are labelled in UTC, because some clock times come twice.")
        times = times.tz_convert("UTC")
    return times.tz_localize(None).to_numpy()


def sorted_labels(ids: pd.Index, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The labels of the column ``name`` in order, and the position among them of each id."""
    labels = plain_labels(ids)
    if labels.dtype == object and all(map(_INTEGER.fullmatch, labels)):
        labels = plain_labels([int(label) for label in labels])
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    texts = sorted(set(labels))  # ties, such as 007 and 7, stay in this order
    if ids.inferred_type in ("timedelta", "interval", "period"):
        texts = list(dict.fromkeys(labels[ids.argsort()]))
    elif all(map(_NUMBER.fullmatch, texts)):
        texts.sort(key=lambda text: Decimal(text.replace(",", ".")))
    elif all(map(_DATE.match, texts)):
        texts = [texts[at] for at in _time_order(texts, name)]
    ordered = np.array(texts, dtype=object)
    return ordered, pd.Index(ordered, dtype=object).get_indexer(pd.Index(labels, dtype=object))


def _time_order(texts: list[str], name: str) -> Sequence[int]:
    found = [match for match in map(_DAY_AND_MONTH.match, texts) if match]
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in found)
    order = _order_as(texts, day_first)
    in_doubt = found and not day_first and all(int(match[3]) <= 12 for match in found)
    if in_doubt and order != _order_as(texts, day_first=True):
        note(
            f"Dates such as {quoted(texts[-1])} in column {quoted(name)} are sorted as month, "
            "day, year. If the day comes first, write them as 2024-01-31 to sort them rightly."
        )
    return order


def _order_as(texts: list[str], day_first: bool) -> list[int]:
    with warnings.catch_warnings(action="ignore"):  # of time zones that it does not know
        times = pd.to_datetime(texts, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return list(range(len(texts))) if times.hasnans else times.argsort(kind="stable").tolist()
