"""``CPModel.project``: one update of one factor, from new data, with the others held."""

from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.threads import by_row_blocks
from slabwise.errors import InputError
from slabwise.kernels.rows import padded
from slabwise.kernels.survey import Survey
from slabwise.methods.cp.against import check_same_modes
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.cp.ridge import ridge_strength
from slabwise.methods.cp.rules import LeastSquares, NonNegative
from slabwise.methods.cp.schemes import Scheme
from slabwise.methods.cp.steps import Setup, Step
from slabwise.methods.cp.sweep import one_mttkrp
from slabwise.methods.cp.sweeper import FLOAT64, lineup_of
from slabwise.methods.cp.update import gram_product, with_gram
from slabwise.methods.surveying import surveyed
from slabwise.readers.opening import open_input
from slabwise.store.sources import Source

_MOST_ROUNDS = 2000  # of HALS, which starts from the unconstrained solution and seldom needs 20
_SETTLED = 1e-13


def project(model: CPModel, new_slices: Any, mode: int, engine: Engine | None) -> np.ndarray:
    if isinstance(new_slices, list | tuple):
        try:
            new_slices = np.array(new_slices, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"new_slices is no array of numbers ({error}). Make it one.") from None
    if isinstance(new_slices, np.ndarray) and new_slices.ndim == len(model.shape) - 1:
        new_slices = np.expand_dims(new_slices, mode)
    with open_session(engine) as session:
        data = open_input(new_slices, session)
        check_same_modes(data, model.shape, model.labels, free=mode)
        return _projected(model, data.source, mode, session, data.source.survey)


def _projected(
    model: CPModel, source: Source, mode: int, session: Session, found: Survey | None
) -> np.ndarray:
    """An array is taken to be complete, and read again only if the result shows that it is not."""
    gaps, axis = has_gaps(source, model.missing, found), source.modes.index(mode)
    setup = Setup(source.extents, lineup_of((model.rank,), gaps), FLOAT64)
    held = 8 * 2 * model.rank * source.shape[mode]
    scheme = Scheme(source, setup.width, (Step((axis,)),), has_gaps=gaps, held=held)
    alive = model.weights > 0
    with (
        session.open(session.plan(source, [scheme], "Projecting")) as job,
        session.progress("Projecting", 1) as progress,
    ):
        matrices = (
            np.zeros((source.shape[n], model.rank)) if n == mode else model.factors[n] * alive
            for n in source.modes
        )
        factors = [setup.lineup.joined([with_gram(padded(m, FLOAT64))]) for m in matrices]
        mttkrp = job.compute(one_mttkrp, factors, scheme, scheme.steps[0], setup, progress=progress)
        if np.isfinite(mttkrp).all():
            return _solved(model, mode, mttkrp, gram_product(factors, axis), setup)
        if found is not None:
            raise InputError("The projection overflows float64. Scale the data down.")
        found = surveyed(source, job)
    del factors, mttkrp
    return _projected(model, source, mode, session, found)


def _solved(
    model: CPModel, mode: int, mttkrp: np.ndarray, gram: np.ndarray, setup: Setup
) -> np.ndarray:
    """The unknowns are the loadings times the weights, so each has a ridge of its own."""
    weights, ridge = np.where(model.weights > 0, model.weights, 1.0), np.zeros(len(gram))
    ridge[: model.rank] = [ridge_strength(model.l2, weight, len(model.shape)) for weight in weights]
    free, bounded = (
        setup.lineup.solver(rule, gram, ridge, weights[0], FLOAT64)
        for rule in (LeastSquares(), NonNegative())
    )

    def solve(block: slice) -> np.ndarray:
        rows = free(mttkrp[block], np.zeros(mttkrp[block].shape))
        for _ in range(_MOST_ROUNDS if mode in model.non_negative else 0):
            before, rows = rows, bounded(mttkrp[block], np.maximum(rows, 0))
            if (np.abs(rows - before).max(axis=1) <= _SETTLED * rows.max(axis=1)).all():
                break
        return rows[:, : model.rank] * (weights[0] / weights)

    return np.concatenate(by_row_blocks(solve, len(mttkrp)))
