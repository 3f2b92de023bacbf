"""``CPModel.project``: one update of one factor, from new data, with the others held."""

from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.threads import by_row_blocks
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.methods.cp.constraints.non_negative import NonNegative
from slabwise.methods.cp.constraints.ridge import ridge_strength
from slabwise.methods.cp.diagnostics.against import Fitted, model_input
from slabwise.methods.cp.factors import FLOAT64, as_factor, gram_product
from slabwise.methods.cp.loop import sums_for
from slabwise.methods.cp.mttkrp.sweeps import sweep_of
from slabwise.methods.cp.objective import Objective, Read
from slabwise.methods.cp.options import FitOptions, has_gaps
from slabwise.methods.cp.systems import Gram
from slabwise.methods.surveying import surveyed
from slabwise.store.sources import Source

_MOST_ROUNDS = 2000  # of HALS, which starts from the unconstrained solution and seldom needs 20
_SETTLED = 1e-13


def project(model: Fitted, new_slices: Any, mode: int, engine: Engine | None) -> np.ndarray:
    if isinstance(new_slices, list | tuple):
        try:
            new_slices = np.array(new_slices, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"new_slices is no array of numbers ({error}). Make it one.") from None
    if isinstance(new_slices, np.ndarray) and new_slices.ndim == len(model.shape) - 1:
        new_slices = np.expand_dims(new_slices, mode)
    with open_session(engine) as session:
        data = model_input(model, model.shape, new_slices, session, free=mode)
        return _projected(model, data.source, mode, session, data.source.survey)


def _projected(
    model: Fitted, source: Source, mode: int, session: Session, found: Survey | None
) -> np.ndarray:
    """An array is taken to be complete, and read again only if the result shows that it is not."""
    gaps, axis = has_gaps(source, model.missing, found), source.modes.index(mode)
    loss = FitOptions().loss(gaps, float(model.weights[0]) or 1.0)
    objective = Objective(loss, loss.columns((model.rank,)), source.extents, source.n_cells)
    held = 8 * 2 * model.rank * source.shape[mode]
    a_pass = sweep_of(source, objective.columns, [Read((axis,))], held)
    alive = model.weights > 0
    with (
        session.open(session.plan(source, [a_pass], "Projecting")) as run,
        session.progress("Projecting", 1) as progress,
    ):
        matrices = (
            np.zeros((source.shape[n], model.rank)) if n == mode else model.factors[n] * alive
            for n in source.modes
        )
        factors = objective.joined([list(map(as_factor, matrices))])
        mttkrp = sums_for(run, a_pass, factors, axis, objective, progress)
        if np.isfinite(mttkrp).all():
            return _solved(model, mode, mttkrp, gram_product(factors, axis), objective)
        if found is not None:
            raise InputError("The projection overflows float64. Scale the data down.")
        found = surveyed(source, run)
    del factors, mttkrp
    return _projected(model, source, mode, session, found)


def _solved(
    model: Fitted, mode: int, mttkrp: np.ndarray, product: np.ndarray, objective: Objective
) -> np.ndarray:
    """The unknowns are the loadings times the weights, so each has a ridge of its own."""
    weights = np.where(model.weights > 0, model.weights, 1.0)
    ridge = np.array([ridge_strength(model.l2, weight, len(model.shape)) for weight in weights])
    gram = Gram(product[: model.rank, : model.rank], ridge, FLOAT64)

    def solve(block: slice) -> np.ndarray:
        system = objective.loss.system(mttkrp[block], gram, objective.columns, 0)
        rows = system.solved()
        for _ in range(_MOST_ROUNDS if mode in model.non_negative else 0):
            before, rows = rows, NonNegative().update(system, np.maximum(rows, 0))
            if (np.abs(rows - before).max(axis=1) <= _SETTLED * rows.max(axis=1)).all():
                break
        return rows * (weights[0] / weights)

    return np.concatenate(by_row_blocks(solve, len(mttkrp)))
