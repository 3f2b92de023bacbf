"""From factors that were found on compressed data to a model: their weights and true fit."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.kernels.rows import padded_width
from slabwise.methods.cp.lineup import Lineup
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import Options
from slabwise.methods.cp.schemes import Scheme, mttkrp_scheme
from slabwise.methods.cp.starts import as_factor
from slabwise.methods.cp.state import State, best_model
from slabwise.methods.cp.steps import Setup
from slabwise.methods.cp.sweep import one_mttkrp
from slabwise.methods.cp.update import gram_product, with_gram
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source

_FLOAT64 = np.dtype(np.float64)


def weighing_way(source: Source, rank: int) -> Scheme:
    return mttkrp_scheme(source, padded_width(rank), 0)


def weighed_model(
    data: Opened, matrices: Sequence[np.ndarray], norm: float, session: Session, layout: Layout
) -> CPModel:
    """The best model with these columns, by axis. It takes one read, and counts as no sweep."""
    source, rank, scheme = data.source, matrices[0].shape[1], layout.chosen
    factors = [as_factor(matrix, _FLOAT64) for matrix in matrices]
    setup = Setup(source.extents, Lineup([rank]), _FLOAT64)
    with session.open(layout) as job, session.progress("Weighing", 1) as progress:
        mttkrp = job.compute(one_mttkrp, factors, scheme, scheme.steps[0], setup, progress=progress)
    inners, gram = np.einsum("kr,kr->r", mttkrp, factors[0].matrix) / norm, gram_product(factors)
    weights = np.linalg.lstsq(gram, inners, rcond=1e-12)[0]
    fit = 1 - math.sqrt(max(1 - 2 * weights @ inners + weights @ gram @ weights, 0))
    factors[0] = with_gram(factors[0].matrix * weights)
    model = best_model(
        [State(factors, source.modes, rank, norm, [fit], unobserved=(np.empty(0),) * len(factors))],
        [True],
        Options(),
        n_reads=session.n_reads,
        mode_names=data.mode_names,
        labels=data.read_labels(),
    )
    return replace(model, history=[], n_iter=0)
