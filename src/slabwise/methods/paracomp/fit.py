"""``paracomp``: CP from many small random replicas (Sidiropoulos, Papalexakis and Faloutsos)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_random_state
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import InputError, note, warn
from slabwise.kernels.survey import Survey
from slabwise.methods.compress.passes import modes_to_survey
from slabwise.methods.compress.replicas import Projection, projections_of, replica_pass
from slabwise.methods.cp.fitting import fit_models
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.starts.given import GivenStart
from slabwise.methods.cp.state import Stop
from slabwise.methods.paracomp.design import Design, choose_design
from slabwise.methods.paracomp.replicas import Aligned, Fitting, fit_replicas, fitting_memory
from slabwise.methods.paracomp.weighing import weighed_model, weighing_pass
from slabwise.methods.surveying import refuse_non_finite
from slabwise.readers.opening import Opened, open_input
from slabwise.sizes import shape_text
from slabwise.store.sources import Source

_ADVICE = 'The data may not have this rank. Try larger replicas, or cp with init="sketch".'


def paracomp(
    tensor: Any,
    rank: int,
    *,
    replica_shape: int | Sequence[int] | None = None,
    n_replicas: int | None = None,
    refine: int = 2,
    random_state: Any = 0,
    engine: Engine | None = None,
) -> CPModel:
    """Fit a CP model to small random replicas of a tensor, made in one read, and merge the fits.

    It suits data that is close to the rank. For other data, use ``cp(init="sketch")``.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 3 or more, with no missing cells.
    rank : int
    replica_shape : int or list of int, optional
        A mode that is no longer than this is left as it is.
    n_replicas : int, optional
        By default, half as many again as are needed to identify the factors.
    refine : int
        The ALS sweeps over the data that follow. With 0, one read gives the weights and the fit.
    random_state : int, numpy.random.Generator or None
    engine : Engine, optional

    Returns
    -------
    CPModel
        Its ``fit`` is measured on the data. ``converged`` tells whether the replicas agreed.

    Warns
    -----
    ConvergenceWarning
        If too few replicas agree, or the model fits the data much worse than it fits them.

    Examples
    --------
    >>> factors = np.random.default_rng(0).standard_normal((3, 60, 2))
    >>> model = sw.paracomp(np.einsum("ir,jr,kr->ijk", *factors), 2, refine=0)
    >>> round(model.fit, 4), model.n_reads
    (1.0, 2)
    """
    rank, refine = check_count("rank", rank), check_count("refine", refine, least=0)
    rng = check_random_state(random_state)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source = data.source
        design = choose_design(source.shape, rank, replica_shape, n_replicas)
        compressing, finishing = _planned(source, rank, design, refine, session)
        projections, norm, replicas = _fitted(source, rank, design, rng, session, compressing)
        kept, doubt = _chosen(replicas, design.fewest(source.shape))
        matrices = list(map(_merged, projections, replicas.factors, [kept] * len(projections)))
        expected = _error_of(replicas, kept, design.widths, rank)
        del projections, replicas
        if refine:
            model = _refined(data, matrices, norm, refine, session)
        else:
            model = weighed_model(data, matrices, norm, session, finishing)
    if doubt := doubt or _shortfall(1 - model.fit, expected):
        warn(f"{doubt} {_ADVICE}")
    return replace(model, converged=not doubt)


def _planned(
    source: Source, rank: int, design: Design, refine: int, session: Session
) -> list[Layout]:
    refuse_non_finite(source.survey)
    widths = tuple(design.widths[mode] for mode in source.modes)
    held = fitting_memory(widths, rank, design.count)
    held = held._replace(shared=held.shared + 16 * rank * sum(source.shape))
    what = f"PARACOMP with {design.count:,} replicas of {shape_text(design.widths)}"
    last = (
        LeastSquares().sweeps(source, (rank,), True, 0) if refine else [weighing_pass(source, rank)]
    )
    first = [replica_pass(source, widths, design.count, held)]
    try:
        return session.plan_all([(source, first, what), (source, last, f"PARACOMP at rank {rank}")])
    except OverBudgetError as error:
        raise InputError(f'{error} Or use cp with init="sketch", which holds one core.') from None


def _fitted(
    source: Source,
    rank: int,
    design: Design,
    rng: np.random.Generator,
    session: Session,
    layout: Layout,
) -> tuple[list[Projection], float, Aligned]:
    """The projections by axis, the data's norm, and the replicas' fits."""
    projections = projections_of(source, design.widths, design.anchors, design.count, rng)
    with session.open(layout) as run, session.progress("PARACOMP", 1) as progress:
        anchors = tuple(projection.anchors for projection in projections)
        seed = int(rng.integers(2**63))
        task = Fitting(rank, anchors, design.count, seed, source.prepared().survey)
        modes = modes_to_survey(source)
        norm, replicas = run.compute(
            fit_replicas, layout.chosen, projections, modes, task, progress=progress
        )
    return projections, norm, replicas


def _chosen(replicas: Aligned, fewest: int) -> tuple[np.ndarray, str]:
    """The replicas to merge, and a doubt if failed ones must be among them."""
    good, count = np.flatnonzero(~replicas.failed()), len(replicas.sizes)
    if len(good) < fewest:
        doubt = (
            f"Only {len(good):,} of {count:,} replicas agree, and identifying the factors takes "
            f"{fewest:,}, so they are unreliable."
        )
        return np.arange(count), doubt
    if len(good) < count:
        note(f"Left out {count - len(good):,} of {count:,} replicas, whose fits failed.")
    return good, ""


def _merged(projection: Projection, factors: np.ndarray, kept: np.ndarray) -> np.ndarray:
    columns = range(factors.shape[2])
    return np.column_stack([projection.solve(kept, factors[kept, :, r]) for r in columns])


def _error_of(replicas: Aligned, kept: np.ndarray, widths: Sequence[int], rank: int) -> float:
    """The relative error that the replicas promise, allowing for the noise that they fit."""
    free = max(1 - rank * (sum(widths) - len(widths) + 1) / math.prod(widths), 0.01)
    total = float(np.linalg.norm(replicas.sizes[kept])) * math.sqrt(free)
    return min(float(np.linalg.norm(replicas.residuals[kept])) / (total or 1), 1)


def _shortfall(error: float, expected: float) -> str:
    if error <= 2 * expected + 1e-4 and 1 - error**2 >= (1 - expected**2) / 2:
        return ""
    return (
        f"The replicas have a fit of {1 - expected:.4f}, but the merged model has only "
        f"{1 - error:.4f} on the data."
    )


def _refined(
    data: Opened, matrices: list[np.ndarray], norm: float, n_sweeps: int, session: Session
) -> CPModel:
    source = data.source
    source.survey = source.survey or Survey(norm)  # the first read has seen every cell
    by_mode = [matrices[axis] for axis in np.argsort(source.modes)]
    start = GivenStart(np.random.default_rng(0), matrices=by_mode)
    ranks = [matrices[0].shape[1]]
    return fit_models(data, ranks, start, FitOptions(), Stop(n_sweeps, 0), session)[0]
