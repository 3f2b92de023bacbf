"""``tucker``: at given ranks, or to a stated error."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from slabwise.checks import (
    check_count,
    check_counts,
    check_flag,
    check_random_state,
    check_tolerance,
)
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.kernels.chains import chain
from slabwise.methods.compress.cores import EXTRA_COLUMNS, hooi, hosvd, peak_signs
from slabwise.methods.compress.corners import best_corner, turned
from slabwise.methods.compress.descent import Request, TuckerFit, by_descent
from slabwise.methods.compress.model import TuckerModel
from slabwise.methods.compress.networks import Tucker
from slabwise.methods.compress.reducing import (
    Goal,
    allowance,
    check_target,
    held_as,
    reduced,
    vouched_fit,
)
from slabwise.methods.compress.residuals import lists_gaps
from slabwise.methods.compress.subspaces import Subspaces, oversampled, subspace_pass
from slabwise.methods.compress.unfoldings import Room, in_hand, rearranged
from slabwise.methods.surveying import GapsError, refuse_non_finite
from slabwise.readers.opening import open_input
from slabwise.sizes import shape_text
from slabwise.store.sources import Source

_SKETCH_READS = 6
_SLOW_GROWTH = 1e-3  # a very sparse tensor's fit begins far under any tol, and then grows
_PROJECTION_SHARE = 0.15  # of the error's energy. The rest is left for choosing the corner


def tucker(
    tensor: Any,
    ranks: int | Sequence[int] | None = None,
    *,
    error: float | None = None,
    non_negative: bool = False,
    missing: str = "nan",
    n_iter_max: int = 0,
    tol: float = 1e-7,
    random_state: Any = 0,
    engine: Engine | None = None,
) -> TuckerModel:
    """Fit a Tucker model: at given ranks in at most 6 reads, or to a stated error in at most 4.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 2 or more. At given ranks, NaN cells are left out of the fit,
        which then takes more reads.
    ranks : int or list of int, optional
        The core's length along each mode, or one length for all.
    error : float, optional
        In place of ``ranks``: a bound on ``‖X - M‖ / ‖X‖``, from 5e-7 up. It always holds.
    non_negative : bool
        Keep the core and the factors at 0 or more. It needs ``ranks``, and takes more reads.
    missing : "nan" or "unlisted"
        With "unlisted", the cells that a sparse tensor does not list are missing, and not zeros.
    n_iter_max : int
        The most sweeps of higher-order orthogonal iteration (HOOI) to add. Each takes one more
        read, and none lowers the fit. With gaps or ``non_negative``, the most steps of the
        descent, where 0 stands for 500.
    tol : float
        Stop when a read changes the fit by less than this. 0 takes every read.
    random_state : int, numpy.random.Generator or None
    engine : Engine, optional

    Returns
    -------
    TuckerModel

    Examples
    --------
    >>> x = np.add.outer(np.add.outer(np.arange(30), np.arange(40)), np.arange(50))
    >>> model = sw.tucker(x, error=1e-4)
    >>> model.ranks, round(model.compression_ratio), model[1, 2, :3].round(6)
    ((2, 2, 2), 242, array([3., 4., 5.]))
    """
    error, n_iter_max = check_target(ranks, error), check_count("n_iter_max", n_iter_max, least=0)
    tol, rng = check_tolerance("tol", tol), check_random_state(random_state)
    non_negative = check_flag("non_negative", non_negative)
    if error is not None and (non_negative or missing != "nan" or n_iter_max):
        raise InputError(
            "error does not go with non_negative, missing or n_iter_max. Give ranks with those."
        )
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source = data.source
        if error is None:
            ranks = _check_ranks(ranks, source.shape)
            by_axis, unlisted = [ranks[mode] for mode in source.modes], lists_gaps(source, missing)
            request = Request(by_axis, non_negative, unlisted, n_iter_max, tol, rng)
            (core, factors), history, converged = _at_ranks(source, request, session)
            core = np.ascontiguousarray(core.transpose(np.argsort(source.modes)))
            n_reads = session.n_reads
        else:
            (core, factors), fit, n_reads = _within(source, error, session, rng)
            history, converged = [fit], True
        return TuckerModel(
            core=core,
            factors=[factors[axis] for axis in np.argsort(source.modes)],
            fit=history[-1],
            history=history,
            n_reads=n_reads,
            mode_names=data.mode_names,
            labels=data.read_labels(),
            preprocessing=data.preprocessing,
            transform=data.transform,
            non_negative=non_negative,
            converged=converged,
        )


def _within(
    source: Source, error: float, session: Session, rng: np.random.Generator
) -> tuple[Tucker, float, int]:
    """The model, whose core alone is in the user's order of modes, its fit, and the reads."""
    allowed, dtype = allowance(error, source)
    room = Room(
        session, f"Tucker to an error of {error:g}", ", or allow a larger error, or give ranks"
    )
    goal = Goal(allowed, _PROJECTION_SHARE)
    found, least = turned(reduced(source, goal, session, room, rng), allowed, room, rng)
    ranks, kept = best_corner(found.core, source.extents, least, 1 - allowed, room)
    dtype, back = held_as(dtype, found.norm), np.argsort(source.modes).tolist()
    core = in_hand(rearranged(found.core, ranks, back, room, found.norm, dtype))
    factors = [np.array(found.bases[n][:, :rank], dtype, order="C") for n, rank in enumerate(ranks)]
    return Tucker(core, factors), vouched_fit(kept, error), found.n_reads


def _at_ranks(source: Source, request: Request, session: Session) -> TuckerFit:
    what = f"Tucker at ranks {shape_text([request.ranks[n] for n in np.argsort(source.modes)])}"
    if not (request.non_negative or request.unlisted):
        with suppress(GapsError):  # of an array, it is the first read that finds them
            return _by_subspaces(source, request, session, what)
    model, history, converged = by_descent(source, request, session, what)
    return TuckerFit(_with_signs(model), history, converged)


def _by_subspaces(source: Source, request: Request, session: Session, what: str) -> TuckerFit:
    refuse_non_finite(source.survey)
    # For a matrix the truncated SVD is the best model, and a read is only half a power step.
    is_matrix = sum(length > 1 for length in source.shape) < 3
    extra = 2 * EXTRA_COLUMNS + max(request.ranks) if is_matrix else EXTRA_COLUMNS
    widths = oversampled(source.extents, request.ranks, extra)
    with (
        session.open(session.plan(source, [subspace_pass(source, widths)], what)) as run,
        session.progress("Tucker", _SKETCH_READS + request.n_iter_max) as progress,
    ):
        spaces = Subspaces(run, widths, request.rng)
        (core, turns), history = _iterate(spaces, request, progress)
    factors = [spaces.bases.pop(0) @ turn for turn in turns]
    return TuckerFit(_with_signs(Tucker(core * spaces.norm, factors)), history, True)


def _check_ranks(given: Any, shape: Sequence[int]) -> tuple[int, ...]:
    ranks = check_counts("ranks", given, len(shape))
    for mode, (rank, length) in enumerate(zip(ranks, shape, strict=True)):
        if rank > length:
            raise InputError(
                f"The rank of mode {mode} is {rank}, but that mode has length {length}. Give "
                f"ranks such as {tuple(map(min, ranks, shape))}."
            )
    return ranks


def _iterate(spaces: Subspaces, request: Request, progress: Progress) -> tuple[Tucker, list[float]]:
    """The model of the last core, and the fit after each read."""
    n_reads, energies, start = _SKETCH_READS + request.n_iter_max, [], None
    for read in range(1, n_reads + 1):
        spaces.read(progress, last=read == n_reads)
        core, factors = hooi(spaces.core, start or hosvd(spaces.core, request.ranks))
        energies.append(float(np.square(core).sum()))
        progress.show(f"read {read}, fit {_fit(energies[-1]):.6f}")
        if read == n_reads or spaces.is_whole or _has_settled(energies, request.tol):
            break
        if read < _SKETCH_READS:
            spaces.step()
        else:
            start = spaces.step_keeping(core, factors)
    return Tucker(core, factors), list(map(_fit, energies))


def _fit(energy: float) -> float:
    return 1 - math.sqrt(max(1 - energy, 0))


def _has_settled(energies: Sequence[float], tol: float) -> bool:
    """A sweep's ranges serve the read after the next, so among sweeps two reads must agree."""
    span = 3 if len(energies) > _SKETCH_READS else 2
    if len(energies) < 3:
        return False
    low, high = min(energies[-span:]), max(energies[-span:])
    return _fit(high) - _fit(low) < tol and high - low <= _SLOW_GROWTH * high


def _with_signs(model: Tucker) -> Tucker:
    """Make each column's largest entry positive. The factors change in place."""
    signs = list(map(peak_signs, model.factors))
    for factor, own in zip(model.factors, signs, strict=True):
        factor *= own
    return Tucker(chain(model.core, map(np.diag, signs)), model.factors)
