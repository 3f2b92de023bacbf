"""Figures for a paper, each on given axes: loadings, scores, and leverage against residual."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from slabwise.errors import InputError
from slabwise.plots.figures import Picture
from slabwise.plots.rows import MOST_BARS, draw_line, in_order, line_positions, short_texts

_MARKERS = "osD^vP<X>*"
_MOST_GROUPS = 40
_VECTOR_POINTS = 5000  # more are drawn as one image, so that a PDF stays small


def _axes(ax: Any) -> Axes:
    if ax is None:
        ax = Picture((5.2, 3.6), layout="constrained").subplots()
        ax.spines[["top", "right"]].set_visible(False)
    if not isinstance(ax, Axes):
        raise InputError(f"ax must be one Matplotlib Axes, but it is {ax!r:.60}.")
    return ax


def _legend(axes: Axes, handles: Sequence[Any], names: Sequence[str]) -> None:
    for text in axes.legend(handles, names, frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)


def _overlay(
    axes: Axes, name: str, labels: np.ndarray | None, factor: np.ndarray, style: str = "-"
) -> list[Any]:
    """A line for each column. Categories stand side by side, by name if they are few."""
    labels = np.arange(len(factor)) if labels is None else labels
    positions = line_positions(labels)
    places = np.argsort(in_order(labels)) if positions is None else positions
    marker = "o" if positions is None and len(labels) <= MOST_BARS else ""
    lines = [
        draw_line(axes, places, column, f"C{r % 10}", linestyle=style, marker=marker, markersize=3)
        for r, column in enumerate(factor.T)
    ]
    if marker:
        axes.set_xticks(places, short_texts(labels), parse_math=False, rotation=90)
        axes.margins(x=0.03)
    axes.set_xlabel(name, parse_math=False)
    axes.set_ylabel("loading")
    return lines


def plot_loadings(name: str, labels: np.ndarray | None, factor: np.ndarray, ax: Any) -> Any:
    lines = _overlay(axes := _axes(ax), name, labels, factor)
    _legend(axes, lines, [f"component {r}" for r in range(len(lines))])
    return axes.figure


def plot_halves(modes: Sequence[tuple[str, Any, np.ndarray, np.ndarray]], title: str) -> Picture:
    """Each of ``modes`` is a name, labels, and the two halves' factors in one order."""
    figure = Picture((4.4 * len(modes), 3.5), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    row = figure.subplots(1, len(modes), squeeze=False)[0]
    for axes, (name, labels, first, second) in zip(row, modes, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        turned = second * np.where((first * second).sum(axis=0) < 0, -1, 1)
        lines = [_overlay(axes, name, labels, *half)[0] for half in ((first, "-"), (turned, "--"))]
    _legend(axes, lines, ["first half", "second half"])
    return figure


def plot_scores(scores: np.ndarray, components: Sequence[int], groups: Any, ax: Any) -> Any:
    """``scores`` has two columns, and ``groups`` maps each name to its rows."""
    if len(groups) > _MOST_GROUPS:
        raise InputError(
            f"groups has {len(groups):,} different values, and a legend holds {_MOST_GROUPS}. "
            "Bin them, as pandas.cut does."
        )
    axes, rasterized = _axes(ax), len(scores) > _VECTOR_POINTS
    points = [
        axes.scatter(
            scores[rows, 0],
            scores[rows, 1],
            s=18,
            marker=_MARKERS[(n + n // 10) % 10],
            rasterized=rasterized,
        )
        for n, rows in enumerate(groups.values() or [slice(None)])
    ]
    if groups:
        _legend(axes, points, short_texts(list(groups)))
    axes.set(xlabel=f"component {components[0]}", ylabel=f"component {components[1]}")
    return axes.figure


def plot_leverage(table: Any, usual: float, n_named: int, ax: Any) -> Any:
    """The ``n_named`` slices of most leverage, and those of most residual, get their labels."""
    axes, points = _axes(ax), table[["leverage", "residual"]].to_numpy()
    axes.scatter(points[:, 0], points[:, 1], s=18, rasterized=len(points) > _VECTOR_POINTS)
    axes.axvline(usual, color="0.6", linewidth=0.8, linestyle=":")
    named = np.unique(np.argsort(-points, axis=0, kind="stable")[:n_named])
    for text, point in zip(short_texts(table.index[named]), points[named], strict=True):
        axes.annotate(text, point, (3, 3), textcoords="offset points", size=8, parse_math=False)
    axes.set(xlabel="leverage", ylabel="residual")
    axes.margins(0.1)
    return axes.figure
