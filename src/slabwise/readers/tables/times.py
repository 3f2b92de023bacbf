"""A column of times as a regular axis: buckets, and the holes in an axis that has none."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from slabwise.errors import InputError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.labels import DATE, DAY_AND_MONTH

_CALENDAR = re.compile(r"([1-9]\d{0,3})?(?:(W)(?:-([A-Z]{3}))?|([MQY])[SE]?)")
_WEEKDAYS = ("THU", "FRI", "SAT", "SUN", "MON", "TUE", "WED")  # from 1 January 1970
_MONTHS = {"M": 1, "Q": 3, "Y": 12}
_DAY = 86_400 * 10**6
_COUNTS_TIME = re.compile(r"(?i)(.*[ _])?(year|month|week|day|hour|minute|time|step|period)s?")


class Bucket:
    """Spans of time of one length, each labelled by its start.

    They are counted from 1970, so that other data gets the same ones. As in pandas, "W" is
    "W-SUN", the week that ends on Sunday.
    """

    def __init__(self, freq: Any) -> None:
        self.freq, self._unit, self._origin = freq, "us", 0
        match = _CALENDAR.fullmatch(freq) if isinstance(freq, str) else None
        if match and match[4]:
            self._unit, self._step = "M", int(match[1] or 1) * _MONTHS[match[4]]
        elif match and (last := match[3] or "SUN") in _WEEKDAYS:
            self._step = int(match[1] or 1) * 7 * _DAY
            self._origin = (_WEEKDAYS.index(last) + 1) * _DAY
        else:
            self._step = _microseconds(freq)

    def starts(self, times: np.ndarray) -> np.ndarray:
        """The start of each time's bucket."""
        return self._start(self._number(times))

    def count(self, first: Any, last: Any) -> int:
        return int(self._number(last) - self._number(first)) + 1

    def between(self, first: Any, last: Any) -> np.ndarray:
        """The start of every bucket from that of ``first`` to that of ``last``."""
        return self._start(np.arange(self._number(first), self._number(last) + 1))

    def _number(self, times: Any) -> Any:
        ticks = np.asarray(times).astype(f"M8[{self._unit}]").astype(np.int64)
        return (ticks - self._origin) // self._step

    def _start(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers * self._step + self._origin).astype(f"M8[{self._unit}]").astype("M8[us]")


def _microseconds(freq: Any) -> int:
    try:
        spelt = re.sub(r"(?<![a-zA-Z])[Hd]$", lambda match: match[0].swapcase(), freq)
        if (step := to_offset(spelt).nanos // 1000) > 0:
            return step
    except (ValueError, TypeError, OverflowError):
        pass
    raise InputError(
        f'{freq!r:.60} is no length of a bucket. Give one such as "15min", "1h", "1D", "W", "MS", '
        '"QS" or "YS".'
    )


class TimeColumn:
    """Reads one column's ids as times. It learns from them whether the day comes first."""

    def __init__(self, name: str, bucket: Bucket, day_first: bool | None = None) -> None:
        self.name, self.bucket, self.day_first = name, bucket, day_first
        self._is_noted = self._had_doubt = False

    def agrees_with(self, later: "TimeColumn") -> bool:
        """Whether a copy read later rows as it would have, had it known what this one knows."""
        is_alike = later.day_first in (None, self.day_first) and not later._had_doubt
        return self.day_first is None or is_alike

    def learn(self, later: "TimeColumn") -> None:
        self._is_noted |= later._is_noted
        self.day_first = self.day_first if later.day_first is None else later.day_first

    def starts(self, ids: pd.Index) -> np.ndarray | None:
        """The start of each id's bucket, or NaT. None if the order of day and month is in doubt."""
        if ids.dtype.kind == "M":
            times = pd.DatetimeIndex(ids).tz_localize(None).to_numpy()
        elif ids.dtype.kind in "iuf":
            times = self._from_numbers(ids.to_numpy(f"{ids.dtype.kind}8"))
        elif (found := self._from_texts(pd.Index(ids.map(str), object))) is None:
            return None
        else:
            times = found
        return np.where(np.isnat(times), np.datetime64("NaT", "us"), self.bucket.starts(times))

    def _from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Years, dates as 20240131, and Unix times from 1973 on in any unit."""
        times = np.full(len(numbers), np.datetime64("NaT", "us"))
        for low, layout in ((1000, "%Y"), (10**7, "%Y%m%d")):
            if (chosen := (numbers >= low) & (numbers < 3 * low) & (numbers % 1 == 0)).any():
                texts = numbers[chosen].astype(np.int64).astype(str)
                times[chosen] = pd.to_datetime(texts, format=layout, errors="coerce")
        for low in (10**8, 10**11, 10**14, 10**17):
            if (chosen := (numbers >= low) & (numbers < 90 * low)).any():
                own = numbers[chosen]
                ticks = own * (10**14 // low) if low < 10**17 else own // 1000
                times[chosen] = ticks.astype(np.int64).astype("M8[us]")
                if not self._is_noted:
                    note(f"Read column {quoted(self.name)} as Unix time, with buckets in UTC.")
                self._is_noted = True
        return times

    def _from_texts(self, texts: pd.Index) -> np.ndarray | None:
        times = np.full(len(texts), np.datetime64("NaT", "us"))
        is_number = np.asarray(texts.str.fullmatch(r"[0-9]{4,19}(\.[0-9]*)?"), bool)
        times[is_number] = self._from_numbers(texts[is_number].to_numpy().astype(np.float64))
        is_iso = np.asarray(texts.str.match(r"[0-9]{4}-|[0-9]{8}T"), bool)
        times[is_iso] = _parsed(texts[is_iso], "ISO8601", False)
        rest = [at for at in np.flatnonzero(np.isnat(times)) if _has_date(texts[at])]
        found = [match for at in rest if (match := DAY_AND_MONTH.match(texts[at]))]
        for match in found:
            first, second = int(match[1]), int(match[3])
            shown = True if first > 12 or match[2] == "." else False if second > 12 else None
            if None not in (shown, self.day_first) and shown != self.day_first:
                raise InputError(
                    f"Column {quoted(self.name)} has dates with the day first and dates with the "
                    f"month first, such as {quoted(match.string)}. Write them as 2024-01-31."
                )
            self.day_first = self.day_first if shown is None else shown
        if self.day_first is None and any(int(match[1]) != int(match[3]) for match in found):
            self._had_doubt = True
            return None
        for layout in (None, "mixed"):  # the first text's layout is a hundred times as quick
            for has_day in (True, False):
                own = [at for at in rest if bool(DAY_AND_MONTH.match(texts[at])) == has_day]
                times[own] = _parsed(texts[own], layout, has_day and bool(self.day_first))
            rest = [at for at in rest if np.isnat(times[at])]
        return times


def _has_date(text: str) -> bool:
    """pandas would give today's date to a time of day."""
    return bool(DATE.match(text)) and not re.match(r"\d\d?:", text)


def _parsed(texts: pd.Index, layout: str | None, day_first: bool) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(texts, format=layout, dayfirst=day_first, utc=True, errors="coerce")
    return times.tz_localize(None).to_numpy().astype("M8[us]")


def note_holes(labels: np.ndarray, name: str, n_old: int = 1) -> None:
    """Tell of the steps that an axis of evenly spaced times lacks, after its first ``n_old``."""
    points = _as_points(labels, name)
    if points is None or len(points) < 3 or not (steps := np.diff(points).astype(np.int64)).all():
        return
    step = steps.min()
    if (steps % step).any() or 2 * (steps == step).sum() < len(steps):
        return
    steps[: n_old - 1] = step
    if (steps == step).all():
        return
    first = points[(steps > step).argmax()] + step
    cure = f'bucket={{"{name}": "{_freq_text(points, step)}"}} or --bucket'
    if points.dtype.kind == "M":
        first = np.datetime_as_string(first, "M" if points.dtype == "M8[M]" else "auto")
    else:
        cure = f'labels={{"{name}": range({points[0]}, {points[-1] + 1}, {step})}} or --labels'
    note(
        f"Column {quoted(name)} is evenly spaced but for {(steps // step - 1).sum():,} hole(s) "
        f"with no rows, the first at {first}. They are left out. To keep them, ingest with {cure}."
    )


def counts_time(labels: np.ndarray, name: str) -> bool:
    return _as_points(labels, name) is not None


def _as_points(labels: np.ndarray, name: str) -> np.ndarray | None:
    if labels.dtype.kind == "i":
        return labels if _COUNTS_TIME.fullmatch(name) else None
    if labels.dtype == object and all(re.match(r"\d{4}-\d\d", text) for text in labels):
        labels = _parsed(pd.Index(labels, object), "ISO8601", False)
    if labels.dtype.kind != "M" or np.isnat(labels).any():
        return None
    months = labels.astype("M8[M]")
    return months if (months == labels).all() else labels.astype("M8[us]")


def _freq_text(points: np.ndarray, step: int) -> str:
    if points.dtype == "M8[M]":
        return f"{step}MS"
    if step == 7 * _DAY:
        return f"W-{_WEEKDAYS[int(points[0].astype('M8[D]').astype(np.int64) - 1) % 7]}"
    units = {"D": _DAY, "h": _DAY // 24, "min": 60 * 10**6, "s": 10**6, "us": 1}
    return next(f"{step // size}{unit}" for unit, size in units.items() if not step % size)
