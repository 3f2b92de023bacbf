"""A mode's rows along an axis: their order, their names, and a line through their loadings."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import dates, ticker

from slabwise.views import label_text

MOST_BARS = 31
_FEWEST_POINTS = 7
_MOST_POINTS = 2000  # of a line: several for each pixel
_LABEL_LENGTH = 24
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d)?)?)?")
_CLOCK = re.compile(r"(\d{1,2}):(\d\d)(?::\d\d)?")
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?")
_CALENDARS = (
    "monday tuesday wednesday thursday friday saturday sunday",
    "january february march april may june july august september october november december",
)


def line_positions(labels: np.ndarray) -> np.ndarray | None:
    """The labels as numbers or times along an axis, or None if they are few, or categories."""
    if len(labels) < _FEWEST_POINTS:
        return None
    if labels.dtype != object:
        return labels
    if all(map(_ISO_DATE.fullmatch, labels)):
        with suppress(ValueError):
            return labels.astype("datetime64[s]")
    if len(labels) > MOST_BARS and all(map(_CLOCK.fullmatch, labels)):
        return np.array([int(h) + int(m) / 60 for h, m, *_ in (t.split(":") for t in labels)])
    if len(labels) > MOST_BARS and all(map(_NUMBER.fullmatch, labels)):
        return labels.astype(float if any("." in label for label in labels) else np.int64)
    return None


def in_order(labels: np.ndarray) -> np.ndarray:
    """The rows by number, time, weekday or month. Text that differs only in its numbers, as
    ``week 9`` and ``week 10`` do, goes by those. Other text stays as it is."""
    if labels.dtype != object:
        return np.argsort(labels, kind="stable")
    if all(map(_NUMBER.fullmatch, labels)):
        return np.argsort(labels.astype(float), kind="stable")
    words = [label.strip(" .").casefold() for label in labels[: MOST_BARS + 1]]
    for names in map(str.split, _CALENDARS):
        places = [[n for n, name in enumerate(names) if name.startswith(word)] for word in words]
        if len(labels) <= len(names) and all(len(own) == 1 for own in places):
            return np.argsort(np.ravel(places), kind="stable")
    parts = [re.split(r"(\d{1,18})", label) for label in labels]
    if len({tuple(own[::2]) for own in parts}) > 1:
        return np.arange(len(labels))
    return np.array(sorted(range(len(parts)), key=lambda n: list(map(int, parts[n][1::2]))))


def short_texts(labels: Any) -> list[str]:
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "M":
        labels = np.datetime_as_string(labels, unit="auto")
    texts = (label_text(" ".join(str(label).split())) for label in labels)
    return [t if len(t) <= _LABEL_LENGTH else t[: _LABEL_LENGTH - 1] + "…" for t in texts]


def _outline(loadings: np.ndarray) -> np.ndarray:
    """Few enough points to draw at once, with every run's peak and trough among them."""
    if len(loadings) <= _MOST_POINTS:
        return np.arange(len(loadings))
    step = -(-2 * len(loadings) // _MOST_POINTS)
    runs = np.pad(loadings, (0, -len(loadings) % step), mode="edge").reshape(-1, step)
    starts = np.arange(len(runs)) * step
    return np.unique([starts + runs.argmin(axis=1), starts + runs.argmax(axis=1)])


def draw_line(
    axes: Any, positions: np.ndarray, loadings: np.ndarray, colour: str, **style: Any
) -> Any:
    order = np.argsort(positions, kind="stable")
    order = order[_outline(loadings[order])]
    (line,) = axes.plot(positions[order], loadings[order], color=colour, linewidth=0.9, **style)
    axes.margins(x=0)
    if positions.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        axes.xaxis.get_offset_text().set_visible(False)
    else:
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(5, integer=positions.dtype.kind in "iu", steps=[1, 2, 5, 10])
        )
    return line
