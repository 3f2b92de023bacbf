"""``CPModel.update``: ALS on the old model joined to the new slices.

The old model stands in for the slices that are not read. What a read of them would gather follows
from its factors alone, so the state is the saved model itself.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, note
from slabwise.kernels.rows import realigned
from slabwise.methods.cp.constraints.base import presented
from slabwise.methods.cp.constraints.penalties import slopes
from slabwise.methods.cp.diagnostics.against import Fitted, Kruskal, even_shares, options_of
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
from slabwise.methods.cp.growth import Arrivals, arrivals
from slabwise.methods.cp.loop import solve, sums_for
from slabwise.methods.cp.objective import Objective, Read
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import survey_of
from slabwise.store.sources import DenseSource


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
        source, decay = new.data.source, _decay(model, new, half_life)
        objective, share = _objective(model, new, session)
        held = 8 * 5 * objective.columns.width * sum(new.shape)
        sweeps = objective.loss.sweeps(source, (model.rank,), False, held)
        layout = session.plan(source, sweeps, f"Updating CP at rank {model.rank}")
        with session.open(layout) as run, session.progress("Updating", n_iter) as progress:
            joined = JoinedFit(run, objective, StandIn.of(model, new, objective, share), new, decay)
            joined.step(joined.axis)
            history = []
            for _ in range(n_iter):
                history.append(joined.sweep())
                progress.advance(1)
        fields = _normalised(model, joined.factors, source.modes, objective)
        grown = Kruskal(fields["weights"], fields["factors"])
        fields["peak_ratio"] = grown_ratio(model, grown, source, session)
    is_whole = len(new.slices) == new.shape[new.mode]
    return fields | {
        "fit": history[-1],
        "history": history,
        "n_iter": n_iter,
        "n_reads": session.n_reads,
        "n_updated": 0 if is_whole else len(new.slices),
        "mode_order": (new.mode, *(mode for mode in source.modes if mode != new.mode)),
        "labels": new.labels,
        "store_id": new.data.store_id,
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
        sums[:, own] = (
            self.matrices[axis] @ cross * weights + self.pulls[axis]
        ) * objective.loss.norm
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
        self.factors = objective.joined([list(map(as_factor, stand_in.matrices))])

    def sweep(self) -> float:
        """Update the other factors, and then that of the slices. Gives the new slices' fit."""
        for axis in range(len(self.factors)):
            if axis != self.axis:
                self.step(axis)
        sums, (loss, columns) = self.step(self.axis), self._objective[:2]
        factors = self._for_read(self.factors)
        found = self._run.layout.source.survey
        if found is None or found.norm == 0:
            return 1.0
        return loss.fits(factors, overlap_of(sums, factors[self.axis].matrix), columns)[0]

    def step(self, axis: int) -> np.ndarray:
        """Update one factor. Gives the sums of the new slices."""
        objective, factors = self._objective, list(self.factors)
        if self._decay is not None and axis != self.axis:
            matrix, span = factors[self.axis].matrix, slice(objective.columns.span)
            faded = matrix * self._decay
            factors[self.axis] = Factor(faded, faded[:, span].T @ matrix[:, span])
        read = sums_for(
            self._run, self._run.layout.chosen, self._for_read(factors), axis, objective
        )
        sums = self._stand_in.sums(factors, axis, objective)
        sums[self._slices if axis == self.axis else slice(None)] += read
        arguments = (factors, Read((axis,)), axis, objective, False)
        self.factors[axis] = solve(lambda *_: sums, None, *arguments)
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
