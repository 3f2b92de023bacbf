"""``CPModel.update``: ALS on the old model joined to the new slices.

The old model stands in for the slices that are not read. What a read of them would gather follows
from its factors alone, so the state is the saved model itself.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, note
from slabwise.kernels.rows import realigned
from slabwise.methods.cp.constraints.base import presented
from slabwise.methods.cp.constraints.penalties import slopes
from slabwise.methods.cp.diagnostics.against import Kruskal, as_visited, even_shares, options_of
from slabwise.methods.cp.diagnostics.deviances import settled_rows
from slabwise.methods.cp.diagnostics.soaring import grown_ratio
from slabwise.methods.cp.factors import (
    FLOAT64,
    Factor,
    as_factor,
    column_lengths,
    directions,
    overlap_of,
    with_gram,
)
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.growth import Arrivals, arrivals
from slabwise.methods.cp.loop import sums_for, updated
from slabwise.methods.cp.losses.counts import Counts
from slabwise.methods.cp.objective import Objective, Read
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import survey_of
from slabwise.store.sources import DenseSource

_PLACING_READS = 40


def updated_fields(
    model: Fitted,
    tensor: Any,
    mode: int | None,
    half_life: float | None,
    n_iter: int,
    reread: bool,
    engine: Engine | None,
) -> dict[str, Any]:
    """The fields of the model that change."""
    with open_session(engine) as session:
        new = arrivals(model, tensor, mode, reread, session)
        if new is None:
            note("The data has no slice that the model lacks, so the model stays as it is.")
            return {}
        new = new._replace(data=replace(new.data, source=as_visited(model, new.data.source)))
        source, decay = new.data.source, _decay(model, new, half_life)
        objective, share = _objective(model, new, session)
        held = 8 * (6 + 5 * objective.loss.lags) * objective.columns.width * sum(new.shape)
        sweeps = objective.loss.sweeps(source, (model.rank,), False, held)
        layout = session.plan(source, sweeps, f"Updating CP at rank {model.rank}")
        with session.open(layout) as run, session.progress("Updating", n_iter) as progress:
            if source.survey and source.survey.norm:
                objective = objective._replace(loss=objective.loss.against(run))
            joined = JoinedFit(run, objective, StandIn.of(model, new, objective, share), new, decay)
            joined.place_slices()
            history = []
            for _ in range(n_iter):
                history.append(joined.sweep())
                progress.advance(1)
        fields = _normalised(model, joined.factors, source.modes, objective)
        grown = Kruskal(fields["weights"], fields["factors"])
        fields["peak_ratio"] = grown_ratio(model, grown, new, session)
    is_whole = len(new.slices) == new.shape[new.mode]
    return fields | {
        "fit": history[-1],
        "deviance": joined.deviance if math.isfinite(joined.deviance) else None,
        "history": history,
        "n_iter": n_iter,
        "n_reads": session.n_reads,
        "n_updated": 0 if is_whole else len(new.slices),
        "mode_order": (new.mode, *(mode for mode in source.modes if mode != new.mode)),
        "labels": new.labels,
        "_store_id": new.data.store_id,
        "preprocessing": new.data.preprocessing,
        "explained_variance": None,
        "other_fits": (),
        "other_matches": (),
    }


def _objective(model: Fitted, new: Arrivals, session: Session) -> tuple[Objective, float]:
    """For a read of the new slices. Also the share of the cells that are observed."""
    source, options = new.data.source, options_of(model)
    for mode in options.fixed_modes:
        if new.shape[mode] > model.shape[mode]:
            raise InputError(
                f'Mode "{model.mode_names[mode]}" is fixed, and has new rows, whose loadings are '
                "not known. Fit again with cp, and an init that has them."
            )
    found, is_dense = survey_of(source, session), isinstance(source, DenseSource)
    widened = sum(n > old for n, old in zip(new.shape, model.shape, strict=True)) > 1
    gaps = has_gaps(source, model.missing, found) or bool(model.unobserved)
    norm = found.norm or float(model.weights.max()) or 1.0
    loss = options.loss(gaps or (is_dense and widened), norm)
    constraints, columns = options.constraints(source.modes, norm), loss.columns((model.rank,))
    source.survey, share = found, new.density if model.missing == "unlisted" else 1.0
    if is_dense and found.n_missing < source.n_cells:
        share = 1 - found.n_missing / source.n_cells
    return Objective(loss, columns, source.extents, source.n_cells, FLOAT64, constraints), share


def _decay(model: Fitted, new: Arrivals, half_life: float | None) -> np.ndarray | None:
    """Each slice's weight, as a column. Times count in their order, wherever they lie."""
    if half_life is None:
        return None
    timed = [n for n, own in enumerate(new.labels) if own is not None and own.dtype.kind == "M"]
    if timed and new.mode not in timed:
        name = model.mode_names[timed[0]]
        raise InputError(
            f'half_life would forget along "{model.mode_names[new.mode]}", but the times are in '
            f'"{name}". Pass mode="{name}", and best cut the store along it.'
        )
    labels: Any = new.labels[new.mode]
    places = labels.argsort().argsort() if timed else np.arange(new.shape[new.mode])
    return 0.5 ** ((len(places) - 1 - places[:, None]) / half_life)


class StandIn(NamedTuple):
    """The old model by axis, with zeros for new labels, as data for the cells that are not read.

    A cell counts by the product of its rows' ``weights``. That is the ``share`` of the cells that
    were observed, or 0 in a row of which the model knows nothing.
    """

    matrices: list[np.ndarray]
    weights: list[np.ndarray]
    pulls: list[Any]

    @classmethod
    def of(cls, model: Fitted, new: Arrivals, objective: Objective, share: float) -> "StandIn":
        shares, stand_in = even_shares(model, objective.loss.norm), cls([], [], [])
        read = new.slices[new.slices < model.shape[new.mode]]
        unread = 1 - np.square(directions(model.factors[new.mode])[read]).sum() / model.rank
        old = [with_gram(model.factors[mode] * shares) for mode in new.data.source.modes]
        for mode, slope in zip(
            new.data.source.modes, slopes(old, objective.constraints), strict=True
        ):
            matrix, weights = np.zeros((new.shape[mode], model.rank)), np.zeros(new.shape[mode])
            matrix[: model.shape[mode]] = model.factors[mode] * shares
            weights[: model.shape[mode]] = share if mode == new.mode else 1
            weights[model.unobserved.get(mode, [])] = 0
            # The old residuals held the penalty in balance. Without them, each update would shrink.
            pull = np.zeros(matrix.shape)
            pull[: model.shape[mode]] = slope * (1 if mode == new.mode else unread)
            if mode == new.mode:
                weights[read] = 0
                pull = pull * (weights[:, None] > 0)
            for parts, own in zip(stand_in, (matrix, weights, pull), strict=True):
                parts.append(own)
        return stand_in

    def shares(self, axis: int, norm: float) -> np.ndarray:
        """The counts that the old model's components had of each row's cells."""
        totals = zip(self.weights, self.matrices, strict=True)
        exposure = _product(w @ matrix for n, (w, matrix) in enumerate(totals) if n != axis)
        slopes = self.weights[axis][:, None] * exposure + self.pulls[axis] * norm
        return self.matrices[axis] * np.maximum(slopes, 0)

    def faded(self, axis: int, decay: np.ndarray) -> "StandIn":
        weights = [w * decay[:, 0] if n == axis else w for n, w in enumerate(self.weights)]
        return self._replace(weights=weights)

    def sums(self, factors: Sequence[Factor], axis: int, objective: Objective) -> np.ndarray:
        """What a read of these cells would gather for the rows of ``axis``."""
        (own,), derived = objective.columns.blocks, slice(objective.columns.span, None)
        sides = [
            (self.matrices[n], self.weights[n], factor.matrix)
            for n, factor in enumerate(factors)
            if n != axis
        ]
        cross = _product((old.T * weights) @ now[:, own] for old, weights, now in sides)
        sums, weights = np.zeros(factors[axis].matrix.shape), self.weights[axis][:, None]
        norm = objective.loss.norm
        if isinstance(objective.loss, Counts):
            sums[:, own] = self.shares(axis, norm)
        else:
            sums[:, own] = (self.matrices[axis] @ cross * weights + self.pulls[axis]) * norm
        sums[:, derived] = weights * _product(each @ now[:, derived] for _, each, now in sides)
        return sums


def _product(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.multiply, arrays)


class JoinedFit:
    """``factors`` have all rows, old and new. A read is given only those of the new slices."""

    def __init__(
        self,
        run: Run,
        objective: Objective,
        stand_in: StandIn,
        new: Arrivals,
        decay: np.ndarray | None,
    ) -> None:
        self._run, self._objective, self._stand_in = run, objective, stand_in
        self._slices, self._decay = new.slices, decay
        self.axis = new.data.source.modes.index(new.mode)
        matrices, self.deviance = stand_in.matrices, math.nan
        if isinstance(objective.loss, Counts):  # which could not leave the zeros of new rows
            matrices = [
                c.start(m.copy()) for c, m in zip(objective.constraints, matrices, strict=True)
            ]
        if decay is not None and objective.loss.lags:  # its read cannot weigh slices apart
            decay[new.slices] = decay[new.slices].mean()
        self.factors = objective.joined([list(map(as_factor, matrices))])

    def place_slices(self) -> None:
        """Find the new slices' rows, with the other factors held."""
        objective, axis, (own,) = self._objective, self.axis, self._objective.columns.blocks

        def step(rows: np.ndarray) -> np.ndarray:
            self.factors[axis].matrix[:, own] = rows
            self.step(axis)
            return self.factors[axis].matrix[:, own].copy()

        self.step(axis)
        if objective.loss.lags:
            rows = self.factors[axis].matrix[:, own].copy()
            settled_rows(step, rows, objective.constraints[axis], _PLACING_READS)

    def sweep(self) -> float:
        """Update the other factors, and then that of the slices. Gives the new slices' fit."""
        for axis in range(len(self.factors)):
            if axis != self.axis:
                self.step(axis)
        sums, (loss, columns) = self.step(self.axis), self._objective[:2]
        factors = self._for_read(self.factors)
        found, planned = self._run.layout.source.survey, self._run.layout.chosen
        if found is None or found.norm == 0:
            self.deviance = 0.0
            return 1.0
        overlap = overlap_of(sums, factors[self.axis].matrix)
        if loss.lags:
            overlap = planned.measure(
                self._run.reduce(planned, factors, Read(()), self._objective, None)
            )
        (fit,), (misfit,) = (each(factors, overlap, columns) for each in (loss.fits, loss.misfits))
        self.deviance = ((1 - fit) ** 2 if misfit is None else misfit) * loss.norm * loss.norm
        return fit

    def step(self, axis: int) -> np.ndarray:
        """Update one factor. Gives the sums of the new slices."""
        objective, factors = self._objective, list(self.factors)
        stand_in, shown, weight = self._stand_in, factors, 1.0
        if self._decay is not None and axis != self.axis:
            if objective.loss.lags:
                shown, weight = self.factors, self._decay[self._slices[0], 0]
                stand_in = stand_in.faded(self.axis, self._decay)
            matrix, span = factors[self.axis].matrix, slice(objective.columns.span)
            faded = matrix * self._decay
            factors[self.axis] = Factor(faded, faded[:, span].T @ matrix[:, span])
        read = sums_for(self._run, self._run.layout.chosen, self._for_read(shown), axis, objective)
        sums = stand_in.sums(shown, axis, objective)
        sums[self._slices if axis == self.axis else slice(None)] += weight * read
        self.factors[axis] = updated(sums, factors, axis, objective)
        return read

    def _for_read(self, factors: list[Factor]) -> list[Factor]:
        rows = realigned(factors[self.axis].matrix[self._slices])
        own = with_gram(rows, self._objective.columns.span)
        return [own if axis == self.axis else factor for axis, factor in enumerate(factors)]


def _normalised(
    model: Fitted, factors: list[Factor], modes: Sequence[int], objective: Objective
) -> dict[str, Any]:
    """Weights and unit columns, with the order and the signs that they have."""
    factors = [factors[axis] for axis in np.argsort(modes)]
    lengths = column_lengths(factors, model.rank)
    weights, matrices = lengths.prod(axis=0) * objective.loss.norm, []
    if not np.isfinite(weights).all():
        raise InputError("The data is too far from the model's scale. Check its units.")
    for mode, (factor, own, old) in enumerate(zip(factors, lengths, model.factors, strict=True)):
        units = factor.matrix[:, : model.rank] / np.where(own > 0, own, math.inf)
        units[: len(old), own == 0] = old[:, own == 0]
        matrix, weights = presented(units, weights, objective.constraints[modes.index(mode)])
        matrices.append(matrix)
    rows = (objective.loss.unobserved(factor, objective.columns) for factor in factors)
    unobserved = {mode: own for mode, own in enumerate(rows) if len(own)}
    return {"weights": weights, "factors": matrices, "unobserved": unobserved}
