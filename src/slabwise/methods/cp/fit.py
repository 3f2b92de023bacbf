"""``cp`` and ``plan_cp``."""

from collections.abc import Callable, Mapping
from typing import Any

from slabwise.checks import check_count, check_tolerance
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.cp.checkpoint import SweepCheckpoint
from slabwise.methods.cp.doubts import warn_about
from slabwise.methods.cp.ending import at_hand, check_out, written_to
from slabwise.methods.cp.fitting import fit_models
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import check_options
from slabwise.methods.cp.planning import sweep_plan
from slabwise.methods.cp.sharded.planning import plan_whole_or_sharded, sparing_labels
from slabwise.methods.cp.starts.auto import check_start
from slabwise.methods.cp.state import Stop
from slabwise.methods.plan import Plan
from slabwise.readers.opening import open_input
from slabwise.store.location import PathLike, locate


def cp(
    tensor: Any,
    rank: int,
    *,
    loss: str | tuple[str, float] = "gaussian",
    n_iter_max: int = 500,
    tol: float = 1e-7,
    init: Any = "auto",
    random_state: Any = 0,
    n_starts: int = 1,
    non_negative: Any = False,
    constraints: Mapping[Any, Any] | None = None,
    fixed_modes: Any = (),
    l2: float = 0.0,
    missing: str = "nan",
    accelerate: bool | None = None,
    checkpoint: PathLike | None = None,
    callback: Callable[[CPModel], Any] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> CPModel:
    """Fit a CP (PARAFAC) model by alternating updates of its factors.

    Parameters
    ----------
    tensor : tensor
        A `Tensor`, a path or URL, or a dense or sparse array, of order 2 or more.
    rank : int
        The count of components.
    loss : {"gaussian", "poisson", "bernoulli", "huber"} or ("huber", delta)
        Least squares; counts; 0/1 cells with ``P(1) = 1 - exp(-m)``; or dense or listed cells with
        outliers, whose residuals beyond ``delta`` count only in proportion. By default that is
        1.345 times the noise that a first fit leaves. Poisson and Bernoulli factors are
        non-negative.
    n_iter_max : int
        The most sweeps to run, counting those before a checkpoint.
    tol : float
        Stop when a sweep changes the fit by less than this. 0 runs every sweep.
    init : {"auto", "random", "svd", "sketch"}, model or list of arrays
        The start. By default it is searched for, on compressed data where that is possible, so
        that few sweeps are left to do; with ``tol=0`` that is ``"random"``. The others are uniform
        random factors, each unfolding's leading singular vectors, CP of a Tucker core that takes 4
        reads, a model (also TensorLy's or pyttb's), or a (length, rank) matrix for each mode. A
        model with labels is matched by label, and may lack some or have others.
    random_state : int, numpy.random.Generator or None
        The seed of the starts.
    n_starts : int
        Starts to run. They share each read, and the best is returned. The first is ``init``, and
        the others are random.
    non_negative : bool or list of modes
        Keep the factors of all modes, or of these, at 0 or above.
    constraints : dict, optional
        For some modes, a constraint or a list of them: ``"non_negative"``, ``"unimodal"`` (one
        peak, and non-negative), ``"orthogonal"``, ``"simplex"`` (each row holds fractions that sum
        to 1), ``("l1", strength)`` or ``("smooth", strength)``. The last two add ``strength`` times
        the sum of the sizes, or of the squared second differences, of ``factor * weights``.
    fixed_modes : list of modes
        Their columns keep the directions that ``init`` gives them, and the components its order.
        A list for ``init`` may have None for the other modes.
    l2 : float
        Minimise ``deviance + l2 Σ ‖factor‖²``, in the data's units, where the factors hold the
        weights. The Gaussian deviance is ``‖X - M‖²``.
    missing : {"nan", "unlisted"}
        Which cells are unknown, and so left out of the fit. NaN and masked cells always are. A
        sparse tensor's absent cells are zeros, or with ``"unlisted"`` unknown.
    accelerate : bool, optional
        Start each sweep beyond the last model, and throw away a sweep that makes it worse. By
        default it is on, unless ``tol`` is 0.
    checkpoint : str or path, optional
        Where to save progress. The same call then resumes from there.
    callback : callable, optional
        Called with the best model so far after each sweep. A true result stops the fit.
    out : str or path, optional
        Where to save the model. The result then reads its large factors from there, on demand.
    overwrite : bool
        Replace a store at ``out``.
    engine : Engine, optional
        The threads or cluster, and the memory budget. Factors beyond it go to its scratch space.

    Returns
    -------
    CPModel

    Warns
    -----
    ConvergenceWarning
        If ``n_iter_max`` sweeps did not meet a ``tol`` above 0, if they met it only on a plateau,
        or if components mean little: they nearly cancel, have vanished, or are those of a matrix.
    UserWarning
        If a row has no observed cell.

    Examples
    --------
    >>> x = np.einsum("i,j,k->ijk", [3.0, 4.0], [1.0, 0.0], [0.0, 2.0])
    >>> model = sw.cp(x, 1)
    >>> model.weights.round(6), model.factors[0].ravel().round(6)
    (array([10.]), array([0.6, 0.8]))
    """
    rank, n_iter_max = check_count("rank", rank), check_count("n_iter_max", n_iter_max)
    tol = check_tolerance("tol", tol)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the model, but it is {callback!r:.60}.")
    check_out(out, overwrite, tensor, checkpoint)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        options = check_options(
            data,
            rank,
            tol,
            loss=loss,
            n_starts=n_starts,
            non_negative=non_negative,
            constraints=constraints,
            fixed_modes=fixed_modes,
            l2=l2,
            missing=missing,
            accelerate=accelerate,
        )
        start = check_start(init, random_state, data, rank, tol == 0, options.fixed_modes)
        session.destination = None if out is None else locate(out)
        data, saved = sparing_labels(data, rank, start, options, session), None
        if checkpoint is not None:
            # With accelerate as it was given, a resumed fit may have another tol, even 0.
            given = {"accelerate": None if accelerate is None else options.accelerate}
            settings = {"rank": rank} | options.settings | given
            saved = SweepCheckpoint(checkpoint, data, start, settings, n_iter_max, session)
        stop = Stop(n_iter_max, tol)
        (model,) = fit_models(
            data, [rank], start, options, stop, session, saved, callback, plan_whole_or_sharded
        )
        model = at_hand(model, session) if out is None else written_to(model, out, overwrite)
    warn_about(model, n_iter_max, tol)
    return model


def plan_cp(
    tensor: Any,
    rank: int,
    *,
    loss: str | tuple[str, float] = "gaussian",
    tol: float = 1e-7,
    init: Any = "auto",
    n_starts: int = 1,
    non_negative: Any = False,
    constraints: Mapping[Any, Any] | None = None,
    fixed_modes: Any = (),
    l2: float = 0.0,
    missing: str = "nan",
    accelerate: bool | None = None,
    engine: Engine | None = None,
) -> Plan:
    """Work out the tasks, reads and memory of `cp`, or refuse a budget that is too small.

    No cell of a store or an array is read. Text and unsorted sparse data must be read and sorted
    first, because the plan depends on the count of entries in each slice. Only a store knows of
    its NaN without a read. For an array this is the plan for complete data, and `cp` plans again
    if it finds gaps.

    Parameters
    ----------
    tensor, rank, tol, init, n_starts, missing, accelerate, engine
        As in `cp`.
    loss, non_negative, constraints, fixed_modes, l2
        As in `cp`.

    Returns
    -------
    Plan

    Examples
    --------
    >>> plan = sw.plan_cp(np.ones((20, 30, 40)), 3, engine=sw.Engine(memory="50MB"))
    >>> plan.peak_memory <= 50_000_000
    True
    """
    rank, tol = check_count("rank", rank), check_tolerance("tol", tol)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        options = check_options(
            data,
            rank,
            tol,
            loss=loss,
            n_starts=n_starts,
            non_negative=non_negative,
            constraints=constraints,
            fixed_modes=fixed_modes,
            l2=l2,
            missing=missing,
            accelerate=accelerate,
        )
        start = check_start(init, 0, data, rank, tol == 0, options.fixed_modes)
        sparing_labels(data, rank, start, options, session)
        planned = plan_whole_or_sharded(data.source, [rank], start, options, session)
        return sweep_plan(data.source, [rank], options, planned)
