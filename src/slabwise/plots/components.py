"""The components of a model: a row for each, and a column for each mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker

from slabwise.plots.figures import Picture
from slabwise.plots.rows import MOST_BARS, draw_line, in_order, line_positions, short_texts

_TOP_BARS = 6
_MOST_COMPONENTS = 24
_FEWEST_IDS = 50


def plot_components(
    weights: np.ndarray,
    factors: Sequence[np.ndarray],
    mode_names: Sequence[str],
    labels: Sequence[np.ndarray | None],
    title: str,
    profiles: Sequence[np.ndarray] = (),
) -> Picture:
    """Lines along modes that have an order, and else bars: for all labels, or the top of many.

    ``profiles`` are further factors, of any lengths, which are overlaid in a last column.
    """
    n_columns = len(factors) + bool(profiles)
    n_rows = min(len(weights), _MOST_COMPONENTS)
    if n_rows < len(weights):
        title += f" (the first {n_rows} components)"
    named = [
        np.arange(len(f)) if own is None else own for f, own in zip(factors, labels, strict=True)
    ]
    lines = [_positions(own, f[:, :n_rows]) for f, own in zip(factors, named, strict=True)]
    counts = [len(own) for own, line in zip(named, lines, strict=True) if line is None]
    height = max([1.45, *(0.3 + 0.13 * count for count in counts if count <= MOST_BARS)])
    figure = Picture((3.6 * n_columns + 0.6, height * n_rows + 0.8), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(n_rows, n_columns, squeeze=False)
    modes = zip(grid.T[: len(factors)], factors, mode_names, named, lines, strict=True)
    for column, factor, name, known, positions in modes:
        cut = positions is None and len(known) > MOST_BARS
        part = f" (top {_TOP_BARS} of {len(known):,})" if cut else ""
        column[0].set_title(short_texts([name])[0] + part, parse_math=False, fontsize=11)
        limits = (1.05 * min(factor.min(), 0), 1.05 * max(factor.max(), 1e-9))
        for component, axes in enumerate(column):
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8)
            if positions is None:
                _bars(axes, known, factor[:, component], f"C{component % 10}", limits)
            else:
                axes.axhline(0, color="0.8", linewidth=0.6)
                draw_line(axes, positions, factor[:, component], f"C{component % 10}")
    if profiles:
        _overlaid(grid[:, -1], profiles)
    for component, axes in enumerate(grid[:, 0]):
        axes.set_ylabel(f"component {component}\nweight {weights[component]:.5g}", fontsize=9)
    figure.align_ylabels(grid[:, 0])
    return figure


def _overlaid(column: np.ndarray, profiles: Sequence[np.ndarray]) -> None:
    column[0].set_title(f"profiles of {len(profiles)} slices", fontsize=11)
    for component, axes in enumerate(column):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        for profile in profiles:
            draw_line(axes, np.arange(len(profile)), profile[:, component], f"C{component % 10}")
            axes.lines[-1].set(linewidth=0.6, alpha=0.5)


def _positions(labels: np.ndarray, factor: np.ndarray) -> np.ndarray | None:
    """Where a line runs, or None if the rows are categories."""
    places = line_positions(labels)
    if places is not None and places.dtype.kind in "iu" and _are_ids(factor[np.argsort(places)]):
        return None
    return places


def _are_ids(factor: np.ndarray) -> bool:
    """Whether numbered rows are mere names: a few stand out, unlike their neighbours."""
    if len(factor) < _FEWEST_IDS:
        return False
    centred = factor - factor.mean(axis=0)
    squares = centred**2
    totals = np.maximum(squares.sum(axis=0), np.finfo(float).tiny)
    few = max(_TOP_BARS, len(factor) // 100)
    standing_out = np.partition(squares, -few, axis=0)[-few:].sum(axis=0) / totals
    smoothness = (centred[1:] * centred[:-1]).sum(axis=0) / totals
    return bool(np.median(standing_out) > 0.6 and np.median(smoothness) < 0.2)


def _bars(
    axes: Any, labels: np.ndarray, loadings: np.ndarray, colour: str, limits: tuple[float, float]
) -> None:
    if len(labels) > MOST_BARS:
        shown = np.argsort(-np.abs(loadings), kind="stable")[:_TOP_BARS]
    else:
        shown = in_order(labels)
    axes.barh(range(len(shown)), loadings[shown], color=colour)
    axes.set_yticks(range(len(shown)), short_texts(labels[shown]), parse_math=False)
    axes.invert_yaxis()
    axes.axvline(0, color="0.8", linewidth=0.6)
    axes.set_xlim(limits)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
