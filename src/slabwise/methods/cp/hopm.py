"""``hopm``: the higher-order power method, which is ALS at rank 1."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_tolerance
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import note, warn
from slabwise.kernels.rows import padded
from slabwise.methods.cp.factors import FLOAT64, Factor
from slabwise.methods.cp.fitting import fit_models
from slabwise.methods.cp.loop import sums_for
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.mttkrp.sweeps import sweep_of
from slabwise.methods.cp.objective import Objective, Read
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.planning import Planned, plan_runs
from slabwise.methods.cp.starts.auto import check_start
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.cp.starts.given import GivenStart
from slabwise.methods.cp.state import Stop
from slabwise.methods.surveying import survey_of, surveyed, usable_norm
from slabwise.readers.opening import Opened, open_input
from slabwise.store.sources import Source

_ROUNDING = 8  # in units of the last place: a smaller move says nothing
_BASIS, _MOST_RESTARTS, _TOLERANCE = 20, 300, 1e-13  # of Lanczos's method


def hopm(
    tensor: Any,
    *,
    n_iter_max: int = 1000,
    tol: float = 1e-9,
    init: Any = "svd",
    random_state: Any = 0,
    engine: Engine | None = None,
) -> CPModel:
    """The best rank-1 approximation, by the higher-order power method.

    For a matrix this is the top singular triple. At higher orders there may be several local
    optima, and the start decides which is found.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 2 or more, with no missing cell.
    n_iter_max : int
        The most sweeps to run.
    tol : float
        Stop when a sweep moves no unit vector by more than this. 0 runs every sweep. The fit
        would be no guide, as it settles when the vectors have only half their digits.
    init : {"svd", "random"}, model or list of arrays
        The start: each unfolding's leading singular vector, uniform random vectors, a model of
        rank 1, or a vector for each mode.
    random_state : int, numpy.random.Generator or None
        The seed of the start.
    engine : Engine, optional
        The threads or cluster, and the memory budget.

    Returns
    -------
    CPModel
        Of rank 1.

    Warns
    -----
    ConvergenceWarning
        If ``n_iter_max`` sweeps did not meet a ``tol`` above 0.

    Examples
    --------
    >>> weights, (u, v) = sw.hopm([[3.0, 0.0], [4.0, 0.0], [0.0, 4.9]])
    >>> weights.round(6), u[:2, 0].round(6)
    (array([5.]), array([0.6, 0.8]))
    """
    n_iter_max, tol = check_count("n_iter_max", n_iter_max), check_tolerance("tol", tol)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        start = check_start(_as_columns(init), random_state, data, 1)
        start, settled = _affordable(start, data, session), _Settled(tol, data.source.dtype)
        stop = Stop(n_iter_max, 0.0)
        (model,) = fit_models(
            data, [1], start, FitOptions(), stop, session, callback=settled, planner=_planned
        )
    if tol > 0 and not settled.converged:
        message = f"The vectors still moved after {n_iter_max} sweeps. Raise n_iter_max, or tol."
        warn(message)
    return replace(model, converged=settled.converged)


def _as_columns(init: Any) -> Any:
    def is_vector(item: Any) -> bool:
        return np.iterable(item) and np.isscalar(next(iter(item), None))

    vectors = isinstance(init, list | tuple) and all(map(is_vector, init))
    return [np.reshape(vector, (-1, 1)) for vector in init] if vectors else init


def _planned(
    source: Source, ranks: list[int], start: Start, options: FitOptions, session: Session
) -> Planned:
    """With room for the vectors of two sweeps, and for making and comparing them."""
    return plan_runs(source, ranks, start, options, session, kept=8 * 6 * sum(source.shape))


def _affordable(start: Start, data: Opened, session: Session) -> Start:
    """The start, or a random one if singular vectors do not fit the budget."""
    source = data.source
    source.survey = survey_of(source, session)  # so that no later step reads for it
    usable_norm(source.survey)
    if start.name != "svd":
        return start
    plain = Start(start.rng)
    _planned(source, [1], plain, FitOptions(), session)  # or refuses
    try:
        if len(source.shape) == 2:
            start = GivenStart(
                start.rng, matrices=_top_singular_vectors(source, start.rng, session)
            )
        _planned(source, [1], start, FitOptions(), session)
    except OverBudgetError as refusal:
        note(f"The start is random, which may give a poorer optimum or be slow. {refusal}")
        return plain
    return start


class _Settled:
    """The callback that stops a fit once its vectors stand still."""

    def __init__(self, tol: float, dtype: np.dtype) -> None:
        precision = np.finfo(np.float32 if dtype == np.float32 else np.float64)
        self._least = tol and max(tol, _ROUNDING * float(precision.eps))
        self._vectors: list[np.ndarray] = []
        self.converged = False

    def __call__(self, model: CPModel) -> bool:
        before, self._vectors = self._vectors, model.factors
        if before:
            self.converged = max(map(_distance, before, model.factors)) < self._least
        return self.converged


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """Between two directions. A sign can flip where a vector's largest entries are equal."""
    return float(np.linalg.norm(a - b if np.vdot(a, b) > 0 else a + b))


def _top_singular_vectors(
    source: Source, rng: np.random.Generator, session: Session
) -> list[np.ndarray]:
    """A column for each mode, in the direction of its top singular vector, by Lanczos's method.

    Where the two largest singular values differ by a share g, the power method needs about
    ``1 / g`` reads for each digit, and this about ``1 / √g``.
    """
    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

    loss = LeastSquares()
    objective = Objective(loss, loss.columns((1,)), source.extents, source.n_cells)
    short = int(np.argmin(source.extents))
    length = source.extents[short]
    held = 8 * (2 * _BASIS + 8) * length + 16 * max(source.extents)
    # The product for axis 1 has the larger partial results, so its plan does for both.
    a_pass = sweep_of(source, objective.columns, [Read((1,))], held)
    with (
        session.open(session.plan(source, [a_pass], 'init="svd"')) as run,
        session.progress("Lanczos", None) as progress,
    ):
        norm = usable_norm(surveyed(source, run))

        def product(vector: np.ndarray, axis: int) -> np.ndarray:
            """The vector for ``axis``, from one for the other."""
            factors = [
                Factor(padded(np.zeros((n, 1)), FLOAT64), np.empty(0)) for n in source.extents
            ]
            factors[1 - axis].matrix[:, 0] = vector.ravel()
            return sums_for(run, a_pass, factors, axis, objective, progress)[:, 0] / norm

        gram = LinearOperator(
            (length, length), lambda vector: product(product(vector, 1 - short), short), dtype=float
        )
        vector = rng.standard_normal(length)
        if length > 1:
            with suppress(ArpackNoConvergence):  # then the sweeps do what they can, and warn
                options = {"ncv": min(_BASIS, length), "maxiter": _MOST_RESTARTS, "tol": _TOLERANCE}
                vector = eigsh(gram, 1, which="LA", v0=vector, **options)[1]
        by_axis = {short: vector, 1 - short: product(vector, 1 - short)}
    return [by_axis[source.modes.index(mode)].reshape(-1, 1) for mode in (0, 1)]
