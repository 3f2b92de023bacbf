"""The components of a model: a row for each, and a column for each mode."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import dates, ticker

from slabwise.plots.figures import Picture
from slabwise.views import label_text

_MOST_BARS = 6
_MOST_COMPONENTS = 24
_LABEL_LENGTH = 24
_MOST_POINTS = 2000  # of a line: several for each pixel
_FEWEST_IDS = 50
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d)?)?)?")


def plot_components(
    weights: np.ndarray,
    factors: Sequence[np.ndarray],
    mode_names: Sequence[str],
    labels: Sequence[np.ndarray | None],
    title: str,
) -> Picture:
    """Lines along modes that have an order, and bars for the top labels of those that do not."""
    n_rows = min(len(weights), _MOST_COMPONENTS)
    if n_rows < len(weights):
        title += f" (the first {n_rows} components)"
    figure = Picture((3.6 * len(factors) + 0.6, 1.45 * n_rows + 0.8), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(n_rows, len(factors), squeeze=False)
    for column, factor, name, known in zip(grid.T, factors, mode_names, labels, strict=True):
        known = np.arange(len(factor)) if known is None else known
        positions = _positions(known, factor[:, :n_rows])
        cut = positions is None and len(known) > _MOST_BARS
        part = f" (top {_MOST_BARS} of {len(known):,})" if cut else ""
        column[0].set_title(_short(name) + part, parse_math=False, fontsize=11)
        limits = (1.05 * min(factor.min(), 0), 1.05 * max(factor.max(), 0))
        for component, axes in enumerate(column):
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8)
            if positions is None:
                _bars(axes, known, factor[:, component], f"C{component % 10}", limits)
            else:
                _line(axes, positions, factor[:, component], f"C{component % 10}")
    for component, axes in enumerate(grid[:, 0]):
        axes.set_ylabel(f"component {component}\nweight {weights[component]:.5g}", fontsize=9)
    figure.align_ylabels(grid[:, 0])
    return figure


def _positions(labels: np.ndarray, factor: np.ndarray) -> np.ndarray | None:
    """The labels as numbers or times along an axis, or None if they are categories."""
    if labels.dtype == object and all(map(_ISO_DATE.fullmatch, labels)):
        with suppress(ValueError):
            labels = labels.astype("datetime64[s]")
    if labels.dtype == object or len(labels) <= _MOST_BARS:
        return None
    return None if labels.dtype.kind in "iu" and _are_ids(factor[np.argsort(labels)]) else labels


def _are_ids(factor: np.ndarray) -> bool:
    """Whether numbered rows are mere names: a few stand out, unlike their neighbours."""
    if len(factor) < _FEWEST_IDS:
        return False
    centred = factor - factor.mean(axis=0)
    squares = centred**2
    totals = np.maximum(squares.sum(axis=0), np.finfo(float).tiny)
    few = max(_MOST_BARS, len(factor) // 100)
    standing_out = np.partition(squares, -few, axis=0)[-few:].sum(axis=0) / totals
    smoothness = (centred[1:] * centred[:-1]).sum(axis=0) / totals
    return bool(np.median(standing_out) > 0.6 and np.median(smoothness) < 0.2)


def _outline(loadings: np.ndarray) -> np.ndarray:
    """Few enough points to draw at once, with every run's peak and trough among them."""
    if len(loadings) <= _MOST_POINTS:
        return np.arange(len(loadings))
    step = -(-2 * len(loadings) // _MOST_POINTS)
    runs = np.pad(loadings, (0, -len(loadings) % step), mode="edge").reshape(-1, step)
    starts = np.arange(len(runs)) * step
    return np.unique([starts + runs.argmin(axis=1), starts + runs.argmax(axis=1)])


def _line(axes: Any, positions: np.ndarray, loadings: np.ndarray, colour: str) -> None:
    order = np.argsort(positions, kind="stable")
    order = order[_outline(loadings[order])]
    axes.axhline(0, color="0.8", linewidth=0.6)
    axes.plot(positions[order], loadings[order], color=colour, linewidth=0.9)
    axes.margins(x=0)
    if positions.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        axes.xaxis.get_offset_text().set_visible(False)
    else:
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(5, integer=positions.dtype.kind in "iu", steps=[1, 2, 5, 10])
        )


def _bars(
    axes: Any, labels: np.ndarray, loadings: np.ndarray, colour: str, limits: tuple[float, float]
) -> None:
    shown = np.arange(len(labels))
    if len(labels) > _MOST_BARS:
        shown = np.argsort(-np.abs(loadings), kind="stable")[:_MOST_BARS]
    texts = labels[shown]
    texts = np.datetime_as_string(texts, unit="auto") if texts.dtype.kind == "M" else texts
    axes.barh(range(len(shown)), loadings[shown], color=colour)
    axes.set_yticks(range(len(shown)), list(map(_short, texts)), parse_math=False)
    axes.invert_yaxis()
    axes.axvline(0, color="0.8", linewidth=0.6)
    axes.set_xlim(limits)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))


def _short(label: object) -> str:
    text = label_text(" ".join(str(label).split()))
    return text if len(text) <= _LABEL_LENGTH else text[: _LABEL_LENGTH - 1] + "…"
