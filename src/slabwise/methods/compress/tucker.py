"""``tucker``."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_counts, check_random_state, check_tolerance
from slabwise.engine.progress import Progress
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.kernels.chains import chain
from slabwise.methods.compress.cores import hooi, hosvd
from slabwise.methods.compress.model import TuckerModel
from slabwise.methods.compress.subspaces import Subspaces, oversampled, subspace_pass
from slabwise.methods.surveying import refuse_non_finite
from slabwise.readers.opening import open_input
from slabwise.sizes import shape_text

_SKETCH_READS = 6
_EXTRA_COLUMNS = 10
_SLOW_GROWTH = 1e-3  # a very sparse tensor's fit begins far under any tol, and then grows

Small = tuple[np.ndarray, list[np.ndarray]]
"""A core, and its factors in the coordinates of the bases."""


def tucker(
    tensor: Any,
    ranks: int | Sequence[int],
    *,
    n_iter_max: int = 0,
    tol: float = 1e-7,
    random_state: Any = 0,
    engine: Engine | None = None,
) -> TuckerModel:
    """Fit a Tucker model with orthonormal factors, by a randomised method, in at most 6 reads.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 2 or more, with no missing cells.
    ranks : int or list of int
        The core's length along each mode, or one length for all.
    n_iter_max : int
        The most sweeps of higher-order orthogonal iteration (HOOI) to add. Each takes one more
        read, and none lowers the fit.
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
    >>> model = sw.tucker(x, (2, 2, 2))
    >>> model.core.shape, round(model.fit, 6)
    ((2, 2, 2), 1.0)
    """
    n_iter_max = check_count("n_iter_max", n_iter_max, least=0)
    tol, rng = check_tolerance("tol", tol), check_random_state(random_state)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source, ranks = data.source, _check_ranks(ranks, data.source.shape)
        if source.survey is not None:
            refuse_non_finite(source.survey)
        by_axis = [ranks[mode] for mode in source.modes]
        # For a matrix the truncated SVD is the best model, and a read is only half a power step.
        is_matrix = sum(length > 1 for length in source.shape) < 3
        extra = 2 * _EXTRA_COLUMNS + max(ranks) if is_matrix else _EXTRA_COLUMNS
        widths = oversampled(source.extents, by_axis, extra)
        what = f"Tucker at ranks {shape_text(ranks)}"
        with (
            session.open(session.plan(source, [subspace_pass(source, widths)], what)) as run,
            session.progress("Tucker", _SKETCH_READS + n_iter_max) as progress,
        ):
            spaces = Subspaces(run, widths, rng)
            (core, factors), history = _iterate(spaces, by_axis, n_iter_max, tol, progress)
        core, factors = _in_full(core * spaces.norm, factors, spaces.bases)
        axes = np.argsort(source.modes)
        return TuckerModel(
            core=np.ascontiguousarray(core.transpose(axes)),
            factors=[factors[axis] for axis in axes],
            fit=history[-1],
            history=history,
            n_reads=session.n_reads,
            mode_names=data.mode_names,
            labels=data.read_labels(),
        )


def _check_ranks(given: Any, shape: Sequence[int]) -> tuple[int, ...]:
    ranks = check_counts("ranks", given, len(shape))
    for mode, (rank, length) in enumerate(zip(ranks, shape, strict=True)):
        if rank > length:
            raise InputError(
                f"The rank of mode {mode} is {rank}, but that mode has length {length}. Give "
                f"ranks such as {tuple(map(min, ranks, shape))}."
            )
    return ranks


def _iterate(
    spaces: Subspaces, ranks: Sequence[int], n_sweeps: int, tol: float, progress: Progress
) -> tuple[Small, list[float]]:
    """The model of the last core, and the fit after each read."""
    n_reads, energies, start = _SKETCH_READS + n_sweeps, [], None
    for read in range(1, n_reads + 1):
        spaces.read(progress, last=read == n_reads)
        core, factors = hooi(spaces.core, start or hosvd(spaces.core, ranks))
        energies.append(float(np.square(core).sum()))
        progress.show(f"read {read}, fit {_fit(energies[-1]):.6f}")
        if read == n_reads or spaces.is_whole or _has_settled(energies, tol):
            break
        if read < _SKETCH_READS:
            spaces.step()
        else:
            start = spaces.step_keeping(core, factors)
    return (core, factors), list(map(_fit, energies))


def _fit(energy: float) -> float:
    return 1 - math.sqrt(max(1 - energy, 0))


def _has_settled(energies: Sequence[float], tol: float) -> bool:
    """A sweep's ranges serve the read after the next, so among sweeps two reads must agree."""
    span = 3 if len(energies) > _SKETCH_READS else 2
    if len(energies) < 3:
        return False
    low, high = min(energies[-span:]), max(energies[-span:])
    return _fit(high) - _fit(low) < tol and high - low <= _SLOW_GROWTH * high


def _in_full(core: np.ndarray, factors: list[np.ndarray], bases: list[np.ndarray]) -> Small:
    """The model in the data's coordinates, with each column's largest entry positive."""
    full, signs = [], []
    for factor in factors:
        full.append(bases.pop(0) @ factor)
        signs.append(np.where(full[-1].max(axis=0) >= -full[-1].min(axis=0), 1.0, -1.0))
        full[-1] *= signs[-1]
    return chain(core, map(np.diag, signs)), full
