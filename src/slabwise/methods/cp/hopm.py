"""``hopm``: the higher-order power method, which is ALS at rank 1."""

from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_tolerance
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import note, warn
from slabwise.methods.cp.fitting import fit_models
from slabwise.methods.cp.lanczos import top_singular_vectors
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.planning import plan_runs
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.cp.starts.given import GivenStart
from slabwise.methods.cp.starts.named import check_start
from slabwise.methods.cp.state import Stop
from slabwise.methods.surveying import survey_of, usable_norm
from slabwise.readers.opening import Opened, open_input

_ROUNDING = 8  # in units of the last place: a smaller move says nothing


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
        (model,) = fit_models(data, [1], start, FitOptions(), stop, session, callback=settled)
    if tol > 0 and not settled.converged:
        message = f"The vectors still moved after {n_iter_max} sweeps. Raise n_iter_max, or tol."
        warn(message)
    return replace(model, converged=settled.converged)


def _as_columns(init: Any) -> Any:
    def is_vector(item: Any) -> bool:
        return np.iterable(item) and np.isscalar(next(iter(item), None))

    vectors = isinstance(init, list | tuple) and all(map(is_vector, init))
    return [np.reshape(vector, (-1, 1)) for vector in init] if vectors else init


def _affordable(start: Start, data: Opened, session: Session) -> Start:
    """The start, or a random one if singular vectors do not fit the budget."""
    source = data.source
    source.survey = survey_of(source, session)  # so that no later step reads for it
    usable_norm(source.survey)
    if start.name != "svd":
        return start
    plain = Start(start.rng)
    plan_runs(source, [1], plain, FitOptions(), session)  # or refuses
    try:
        if len(source.shape) == 2:
            start = GivenStart(start.rng, matrices=top_singular_vectors(source, start.rng, session))
        plan_runs(source, [1], start, FitOptions(), session)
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
