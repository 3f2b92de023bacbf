"""How fits went: one fit's convergence, and a scan over ranks."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker

from slabwise.plots.figures import Picture

_MOST_MARKERS = 60
_LEAST_ERROR = 1e-8  # a fit resolves no smaller one
_LOWEST_CORE = -20.0  # lower values, which can reach -1e10, are drawn here


def _panels(titles: Sequence[str], xlabel: str, title: str) -> tuple[Picture, Any]:
    figure = Picture((3.7 * len(titles) + 0.4, 3.5), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    row = figure.subplots(1, len(titles), sharex=True)
    for axes, name in zip(row, titles, strict=True):
        axes.set_title(name, fontsize=10)
        axes.set_xlabel(xlabel)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", useOffset=False)
    return figure, row


def plot_convergence(history: Sequence[float], title: str) -> Picture:
    """The fit after each sweep and, on a log scale, how much each sweep changed it."""
    figure, (left, right) = _panels(["fit", "change in fit"], "sweep", title)
    sweeps, changes = np.arange(1, len(history) + 1), np.abs(np.diff(history))
    style = {"marker": "o" if len(history) <= _MOST_MARKERS else "", "markersize": 3}
    left.plot(sweeps, history, **style)
    if (moved := changes > 0).any():  # a sweep that acceleration threw away changes nothing
        right.semilogy(sweeps[1:][moved], changes[moved], **style)
    return figure


def plot_compression(
    sizes: np.ndarray, errors: np.ndarray, own: tuple[int, float], n_cells: int, title: str
) -> Picture:
    """The errors of cuts of a model against their sizes, and its ``own`` size and error."""
    figure = Picture((6.4, 4.2), layout="constrained")
    figure.suptitle(textwrap.fill(title, 75), fontsize=10, parse_math=False)
    axes = figure.subplots()
    axes.loglog(sizes, np.maximum(errors, _LEAST_ERROR), ".-", markersize=3, label="cuts of it")
    label = f"this model: {n_cells / own[0]:,.1f} times smaller"
    axes.loglog(own[0], max(own[1], _LEAST_ERROR), "o", color="C3", label=label)
    axes.set(xlabel="numbers stored", ylabel="relative error")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    return figure


def plot_scan(
    table: Any,
    other_fits: Sequence[Sequence[float]],
    suggested: int,
    reason: str,
    bounds: tuple[float, float],
) -> Picture:
    """``bounds`` are the least core consistency and agreement that count as good."""
    titles = ["fit", "core consistency (%)", "agreement between starts"]
    titles += ["held-out error"] * ("holdout_error" in table)
    title = f"Suggested rank: {suggested}\n{textwrap.fill(reason, 130)}"
    figure, (fits, cores, matches, *held) = _panels(titles, "rank", title)
    ranks, consistency = table["rank"].to_numpy(), table["core_consistency"].to_numpy()
    fits.plot(ranks, table["fit"], "o-", label="best start")
    if others := [(r, fit) for r, own in zip(ranks, other_fits, strict=True) for fit in own]:
        fits.plot(*zip(*others, strict=True), "_", color="0.45", label="other starts", zorder=1)
    else:
        matches.text(0.5, 0.5, "only one start", ha="center", transform=matches.transAxes)
    if (doubtful := table["degenerate"].to_numpy()).any():
        fits.plot(ranks[doubtful], table["fit"][doubtful], "X", color="C3", label="degenerate")
    fits.legend(loc="lower right", frameon=False, fontsize=8)
    low = consistency < _LOWEST_CORE
    cores.plot(ranks, np.maximum(consistency, _LOWEST_CORE), "o-", markevery=(~low).tolist())
    if low.any():
        cores.plot(ranks[low], [_LOWEST_CORE] * low.sum(), "v", color="C3", label="off the scale")
        cores.legend(loc="upper right", frameon=False, fontsize=8)
    cores.set_ylim(_LOWEST_CORE - 6, 106)
    matches.plot(ranks, table["agreement"], "o-")
    matches.set_ylim(0, 1.05)
    for axes, bound in zip((cores, matches), bounds, strict=True):
        axes.axhline(bound, color="0.6", linewidth=0.8, linestyle=":")
    for axes in held:
        axes.plot(ranks, table["holdout_error"], "o-")
        if table["holdout_error"].max() > 1.5:  # a model that runs away would flatten the rest
            axes.set_ylim(0, 1.5)
    for axes in (fits, cores, matches, *held):
        axes.axvline(suggested, color="C2", linewidth=8, alpha=0.2, zorder=0)
    return figure
