"""``scan_ranks`` and its result."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_count, check_tolerance
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import all_planned
from slabwise.errors import InputError
from slabwise.methods.cp.diagnostics.choosing import AGREED, SOUND_CORE, by_holdout, suggest
from slabwise.methods.cp.diagnostics.consistency import CoreFinder
from slabwise.methods.cp.diagnostics.holding_out import HeldCells, check_holdout
from slabwise.methods.cp.doubts import unfounded_cells, warn_about
from slabwise.methods.cp.factors import cancelling_pair
from slabwise.methods.cp.fitting import fit_models
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import check_options
from slabwise.methods.cp.planning import plan_runs
from slabwise.methods.cp.starts.auto import check_start
from slabwise.methods.cp.state import Stop
from slabwise.readers.opening import open_input
from slabwise.views import html_view

_HEADER = ("rank", "fit", "core consistency", "agreement", "sweeps")
_EXTRA = {"holdout_error": "held-out error", "l2": "l2"}


@dataclass(frozen=True, eq=False, kw_only=True)
class RankScan:
    """CP models of several ranks, compared. Get one from `scan_ranks`.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each rank, also indexed by it: ``rank``, ``fit``, ``core_consistency``,
        ``agreement`` (the median `factor_match` of the other starts with the best), ``n_iter``,
        ``converged`` and ``degenerate``. ``holdout`` adds ``holdout_error``, and a list for ``l2``
        adds the one that was chosen.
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

    def _rows(self) -> list[list[str]]:
        """The header, and a row for each rank."""
        extra = [name for name in _EXTRA if name in self.table]
        rows = [[*_HEADER, *(_EXTRA[name] for name in extra), "notes"]]
        for row in self.table.itertuples():
            core = f"{row.core_consistency:{'.1f' if row.core_consistency > -1e4 else '.1e'}}"
            agreement = "" if math.isnan(row.agreement) else f"{row.agreement:.3f}"
            notes = ["suggested"] * (row.rank == self.suggested_rank)
            notes += ["not converged"] * (not row.converged) + ["degenerate"] * row.degenerate
            numbers = (str(row.rank), f"{row.fit:.6f}", core, agreement, str(row.n_iter))
            rows.append([*numbers, *(f"{getattr(row, n):.5g}" for n in extra), ", ".join(notes)])
        return rows

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        widths[1], widths[-1] = 9, 0
        lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
        advice = textwrap.wrap(f"Suggested rank: {self.suggested_rank}. {self.reason}", 80)
        return "\n".join([*lines, "", *advice])

    def _repr_html_(self) -> str:
        facts = {"suggested rank": str(self.suggested_rank), "reason": self.reason}
        header, *rows = self._rows()
        return html_view("Rank scan", facts, header, rows)


def scan_ranks(
    tensor: Any,
    ranks: Iterable[int],
    *,
    loss: str | tuple[str, float] = "gaussian",
    n_starts: int = 4,
    n_iter_max: int = 500,
    tol: float = 1e-7,
    random_state: Any = 0,
    non_negative: Any = False,
    constraints: Mapping[Any, Any] | None = None,
    l2: float | Iterable[float] = 0.0,
    missing: str = "nan",
    accelerate: bool | None = None,
    holdout: float | None = None,
    engine: Engine | None = None,
) -> RankScan:
    """Fit CP at several ranks, and suggest one. All ranks and starts share each read.

    Parameters
    ----------
    tensor : tensor
    ranks : iterable of int
        Such as ``range(1, 9)``.
    n_starts : int
        Starts for each rank. One is ``init="auto"``, and the others are random.
    holdout : float, optional
        A share of the cells, such as 0.1, to leave out of the fits. The suggestion then follows the
        error on them, ``‖X - M‖ / ‖X‖``, or under another loss the root of their deviance over that
        of their mean.
    l2 : float or list of float
        As in `cp`. With ``holdout``, each rank gets the one of a list that predicts best.
    loss, n_iter_max, tol, random_state, non_negative, constraints, missing, accelerate, engine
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
    tol, holdout = check_tolerance("tol", tol), None if holdout is None else check_holdout(holdout)
    strengths = _check_strengths(l2, holdout)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source = data.source
        start = check_start("auto" if tol else "svd", random_state, data, ranks[-1])
        options = check_options(
            data,
            ranks[-1],
            tol,
            loss=loss,
            n_starts=n_starts,
            non_negative=non_negative,
            constraints=constraints,
            l2=strengths[-1],
            missing=missing,
            accelerate=accelerate,
        )
        _, finder = all_planned(
            lambda: plan_runs(source, ranks, start, options, session),
            lambda: CoreFinder(source, ranks, missing, session),
        )
        held = (
            None
            if holdout is None
            else HeldCells(data, holdout, missing, random_state, session, loss)
        )
        kept, stop = held.kept if held else data, Stop(n_iter_max, tol)
        fits = (
            fit_models(kept, ranks, start, replace(options, l2=each), stop, session)
            for each in strengths
        )
        models, errors = (next(fits), []) if held is None else _best_predictors(fits, held)
        table = _table(models, finder.consistencies(models))
    if held is None:
        squared, noise = _as_squares(table, models[0])
        rank, reason = suggest(squared, source.shape, source.n_observed(missing), noise)
    else:
        table["holdout_error"] = errors
        if len(strengths) > 1:
            table["l2"] = [model.l2 for model in models]
        rank, reason = by_holdout(_as_squares(table, models[0])[0], len(data.shape))
        if held.along is not None:
            reason += (
                f' Like the gaps, whole fibres along "{data.mode_names[held.along]}" were left out.'
            )
    by_rank = dict(zip(ranks, models, strict=True))
    warn_about(by_rank[rank], n_iter_max, tol)
    return RankScan(
        table=table, models=by_rank, suggested_rank=rank, reason=reason, n_reads=session.n_reads
    )


def _as_squares(table: pd.DataFrame, model: CPModel) -> tuple[pd.DataFrame, tuple[float, float]]:
    """With the fits that least squares would give for these deviances, and the bounds that the
    loss puts on a cell's noise, as a share of the deviance at a fit of 0."""
    if model.loss == "gaussian":
        return table, (0, math.inf)
    unit = (1 - model.fit) / model.deviance if model.deviance else 0
    noise = (0, model.delta**2 * unit) if model.delta else (unit, math.inf)
    return table.assign(fit=1 - np.sqrt(1 - table["fit"])), noise


def _check_ranks(ranks: Any) -> list[int]:
    if isinstance(ranks, str) or not isinstance(ranks, Iterable) or not (listed := list(ranks)):
        raise InputError(f"ranks must list ranks, as range(1, 9) does, but it is {ranks!r:.60}.")
    return sorted({check_count("Each rank", rank) for rank in listed})


def _check_strengths(l2: Any, holdout: float | None) -> list[float]:
    several = isinstance(l2, Iterable) and not isinstance(l2, str) and getattr(l2, "ndim", 1) > 0
    strengths = sorted({check_tolerance("l2", each) for each in (l2 if several else [l2])})
    if not strengths or (len(strengths) > 1 and holdout is None):
        raise InputError(
            "l2 must be a number, or a list from which held-out cells choose, with holdout=0.1."
        )
    return strengths


def _best_predictors(
    fits: Iterable[list[CPModel]], held: HeldCells
) -> tuple[list[CPModel], list[float]]:
    """At each rank the model of least error, and that error. One that is in doubt comes last."""
    best: dict[int, tuple[bool, float, CPModel]] = {}
    for model in itertools.chain.from_iterable(fits):
        entry = any(unfounded_cells(model)), held.error_of(model), model
        best[model.rank] = min(best.get(model.rank, entry), entry, key=lambda each: each[:2])
    return [entry[2] for entry in best.values()], [entry[1] for entry in best.values()]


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
