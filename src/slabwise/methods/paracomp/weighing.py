"""From factors that were found on compressed data to a model: their weights and true fit."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.methods.cp.ending import model_of
from slabwise.methods.cp.factors import gram_product, overlap_of, unit_columns, with_gram
from slabwise.methods.cp.loop import sums_for
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.mttkrp.sweeps import sweep_of
from slabwise.methods.cp.objective import Objective, Read, Sweep, side_by_side
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.state import Iterate
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source


def weighing_pass(source: Source, rank: int) -> Sweep:
    return sweep_of(source, side_by_side((rank,)), [Read((0,))])


def weighed_model(
    data: Opened, matrices: Sequence[np.ndarray], norm: float, session: Session, layout: Layout
) -> CPModel:
    """The best model with these columns, by axis. It takes one read, and counts as no sweep."""
    source, rank = data.source, matrices[0].shape[1]
    factors = [with_gram(unit_columns(matrix)[0]) for matrix in matrices]
    objective = Objective(LeastSquares(), side_by_side((rank,)), source.extents, source.n_cells)
    with session.open(layout) as run, session.progress("Weighing", 1) as progress:
        mttkrp = sums_for(run, layout.chosen, factors, 0, objective, progress)
    inners, gram = overlap_of(mttkrp, factors[0].matrix) / norm, gram_product(factors)
    weights = np.linalg.lstsq(gram, inners, rcond=1e-12)[0]
    fit = 1 - math.sqrt(max(1 - 2 * weights @ inners + weights @ gram @ weights, 0))
    factors[0] = with_gram(factors[0].matrix * weights)
    states = [Iterate(factors, rank, (fit,))]
    model = model_of(data, states, [True], FitOptions(), norm, n_reads=session.n_reads)
    return replace(model, history=[], n_iter=0)
