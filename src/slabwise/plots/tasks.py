"""A task graph, drawn from top to bottom."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.collections import LineCollection

from slabwise.plots.figures import Picture


def plot_tasks(names: Sequence[str], needs: Sequence[Sequence[int]]) -> Picture:
    """Task n is a ``names[n]``, and waits for the earlier tasks ``needs[n]``."""
    depths: list[int] = []
    rows: dict[int, list[int]] = defaultdict(list)
    for task, earlier in enumerate(needs):
        depths.append(1 + max((depths[other] for other in earlier), default=-1))
        rows[depths[-1]].append(task)
    places = np.empty((len(names), 2))
    for depth, tasks in rows.items():
        places[tasks] = [((n + 0.5) / len(tasks), depth) for n in range(len(tasks))]
    figure = Picture((8, 0.45 * len(rows) + 0.6), layout="constrained")
    axes = figure.subplots()
    edges = [(other, task) for task, earlier in enumerate(needs) for other in earlier]
    # Edges that skip rows carry factors to later steps. Faint, they leave the main path clear.
    shades = ["0.4" if depths[b] - depths[a] == 1 else "0.88" for a, b in edges]
    order = np.argsort(shades, kind="stable")[::-1]
    lines = [places[list(edges[n])] for n in order]
    axes.add_collection(LineCollection(lines, colors=[shades[n] for n in order], linewidths=0.6))
    kinds = list(dict.fromkeys(names))
    sizes = [min(140, (400 / len(rows[depth])) ** 2 + 1) for depth in depths]
    colours = [f"C{kinds.index(name)}" for name in names]
    axes.scatter(places[:, 0], places[:, 1], s=sizes, c=colours, zorder=2)
    texts = [_row_text([names[task] for task in tasks]) for tasks in rows.values()]
    axes.set_yticks(list(rows), texts)
    axes.set(xticks=[], xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), title=f"{len(names):,} tasks")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _row_text(names: list[str]) -> str:
    kinds = dict.fromkeys(names)
    return ", ".join(f"{names.count(kind):,} × {kind.replace('_', ' ')}" for kind in kinds)
