"""``scan_ranks`` and its result."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_count, check_tolerance
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.cp.diagnostics.choosing import AGREED, SOUND_CORE, suggest
from slabwise.methods.cp.diagnostics.consistency import CoreFinder
from slabwise.methods.cp.doubts import warn_about
from slabwise.methods.cp.factors import cancelling_pair
from slabwise.methods.cp.fitting import fit_models, plan_runs
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import check_options
from slabwise.methods.cp.starts.named import check_start
from slabwise.methods.cp.state import Stop
from slabwise.readers.opening import open_input
from slabwise.views import html_view

_HEADER = ("rank", "fit", "core consistency", "agreement", "sweeps", "notes")


@dataclass(frozen=True, eq=False, kw_only=True)
class RankScan:
    """CP models of several ranks, compared. Get one from `scan_ranks`.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each rank, also indexed by it: ``rank``, ``fit``, ``core_consistency``,
        ``agreement`` (the median `factor_match` of the other starts with the best), ``n_iter``,
        ``converged`` and ``degenerate``.
    models : dict
        The best `CPModel` of each rank, by rank.
    suggested_rank : int
    reason : str
        Why that rank is suggested.
    n_reads : int
        All the trips over the data.

    Examples
    --------
    >>> scan = sw.scan_ranks(np.ones((3, 4, 5)), [1, 2])
    >>> scan.models[scan.suggested_rank].rank
    1
    """

    table: pd.DataFrame
    models: dict[int, CPModel]
    suggested_rank: int
    reason: str
    n_reads: int

    def plot(self) -> Any:
        """A Matplotlib figure of the fit, core consistency and agreement against the rank."""
        from slabwise.plots.fits import plot_scan

        starts = [model.other_fits for model in self.models.values()]
        return plot_scan(self.table, starts, self.suggested_rank, self.reason, (SOUND_CORE, AGREED))

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for row in self.table.itertuples():
            core = f"{row.core_consistency:{'.1f' if row.core_consistency > -1e4 else '.1e'}}"
            agreement = "" if math.isnan(row.agreement) else f"{row.agreement:.3f}"
            notes = ["suggested"] * (row.rank == self.suggested_rank)
            notes += ["not converged"] * (not row.converged) + ["degenerate"] * row.degenerate
            numbers = (str(row.rank), f"{row.fit:.6f}", core, agreement, str(row.n_iter))
            rows.append((*numbers, ", ".join(notes)))
        return rows

    def __repr__(self) -> str:
        lines = [
            "{:>4}  {:>9}  {:>16}  {:>9}  {:>6}  {}".format(*row).rstrip()
            for row in (_HEADER, *self._rows())
        ]
        advice = textwrap.wrap(f"Suggested rank: {self.suggested_rank}. {self.reason}", 80)
        return "\n".join([*lines, "", *advice])

    def _repr_html_(self) -> str:
        facts = {"suggested rank": str(self.suggested_rank), "reason": self.reason}
        return html_view("Rank scan", facts, _HEADER, self._rows())


def scan_ranks(
    tensor: Any,
    ranks: Iterable[int],
    *,
    n_starts: int = 4,
    n_iter_max: int = 500,
    tol: float = 1e-7,
    random_state: Any = 0,
    non_negative: Any = False,
    l2: float = 0.0,
    missing: str = "nan",
    accelerate: bool | None = None,
    engine: Engine | None = None,
) -> RankScan:
    """Fit CP at several ranks, and suggest one. All ranks and starts share each read.

    Parameters
    ----------
    tensor : tensor
    ranks : iterable of int
        Such as ``range(1, 9)``.
    n_starts : int
        Starts for each rank. One is ``init="svd"``, and the others are random.
    n_iter_max, tol, random_state, non_negative, l2, missing, accelerate, engine
        As in `cp`. Its warnings are given for the suggested rank only.

    Returns
    -------
    RankScan

    Examples
    --------
    >>> x = np.zeros((4, 4, 4))
    >>> x[np.diag_indices(3, ndim=3)] = [3, 2, 1]
    >>> sw.scan_ranks(x, range(1, 5), n_starts=1).suggested_rank
    3
    """
    ranks, n_iter_max = _check_ranks(ranks), check_count("n_iter_max", n_iter_max)
    tol = check_tolerance("tol", tol)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source = data.source
        start = check_start("svd", random_state, data, ranks[-1])
        options = check_options(
            data,
            tol,
            n_starts=n_starts,
            non_negative=non_negative,
            l2=l2,
            missing=missing,
            accelerate=accelerate,
        )
        plan_runs(source, ranks, start, options, session)  # its refusal names the larger budget
        finder = CoreFinder(source, ranks, missing, session)
        models = fit_models(data, ranks, start, options, Stop(n_iter_max, tol), session)
        table = _table(models, finder.consistencies(models))
    n_cells = source.n_cells if missing == "unlisted" else math.prod(source.shape)
    n_missing = source.survey.n_missing if source.survey else 0
    rank, reason = suggest(table, source.shape, n_cells - n_missing)
    by_rank = dict(zip(ranks, models, strict=True))
    warn_about(by_rank[rank], n_iter_max, tol)
    return RankScan(
        table=table, models=by_rank, suggested_rank=rank, reason=reason, n_reads=session.n_reads
    )


def _check_ranks(ranks: Any) -> list[int]:
    if isinstance(ranks, str) or not isinstance(ranks, Iterable) or not (listed := list(ranks)):
        raise InputError(f"ranks must list ranks, as range(1, 9) does, but it is {ranks!r:.60}.")
    return sorted({check_count("Each rank", rank) for rank in listed})


def _table(models: list[CPModel], consistencies: list[float]) -> pd.DataFrame:
    rows = [
        {
            "rank": model.rank,
            "fit": model.fit,
            "core_consistency": consistency,
            "agreement": float(np.median(model.other_matches or [math.nan])),
            "n_iter": model.n_iter,
            "converged": model.converged,
            "degenerate": bool(cancelling_pair(*model) or model.runaways),
        }
        for model, consistency in zip(models, consistencies, strict=True)
    ]
    return pd.DataFrame(rows, index=[model.rank for model in models])
