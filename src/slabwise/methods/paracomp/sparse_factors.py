"""``sparse_factor_cp``: CP with sparse factors, from one replica (Sidiropoulos and Kyrillidis)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_counts, check_random_state
from slabwise.engine.passes import Memory
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, warn
from slabwise.methods.compress.passes import modes_to_survey, norm_after_read
from slabwise.methods.compress.replicas import Projection, projections_of, replica_pass
from slabwise.methods.cp import cores
from slabwise.methods.cp.factors import directions
from slabwise.methods.cp.model import CPModel
from slabwise.methods.paracomp.design import check_unique, is_unique
from slabwise.methods.paracomp.recovery import CANDIDATES, recover
from slabwise.methods.paracomp.weighing import weighed_model, weighing_pass
from slabwise.methods.surveying import refuse_non_finite
from slabwise.readers.opening import open_input
from slabwise.sizes import shape_text
from slabwise.store.sources import Source

_SPARE_ROWS = 8


def sparse_factor_cp(
    tensor: Any,
    rank: int,
    *,
    nonzeros: int | Sequence[int],
    compressed_shape: int | Sequence[int] | None = None,
    random_state: Any = 0,
    engine: Engine | None = None,
) -> CPModel:
    """Fit a CP model whose factor columns are sparse, from one small compressed tensor.

    It takes two reads: one to compress, and one for the weights and the fit.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 3 or more, with no missing cells.
    rank : int
    nonzeros : int or list of int
        The most non-zeros in a column, for all modes or for each. For a dense mode, its length.
    compressed_shape : int or list of int, optional
        By default ``2 n log(length / n) + 8`` for a mode with n non-zeros, or its whole length.
    random_state : int, numpy.random.Generator or None
    engine : Engine, optional

    Returns
    -------
    CPModel
        Its ``fit`` is measured on the data. ``converged`` tells whether recovery succeeded.

    Warns
    -----
    ConvergenceWarning
        If no column with so few non-zeros explains a compressed one.

    Examples
    --------
    >>> x = np.zeros((100, 100, 100))
    >>> x[7, [20, 90], 33] = 3, 4
    >>> model = sw.sparse_factor_cp(x, 1, nonzeros=2)
    >>> np.flatnonzero(model.factors[1]), model.weights.round(6)
    (array([20, 90]), array([5.]))
    """
    rank, rng = check_count("rank", rank), check_random_state(random_state)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source = data.source
        counts = tuple(
            map(min, check_counts("nonzeros", nonzeros, len(source.shape)), source.shape)
        )
        widths = _check_widths(compressed_shape, source.shape, counts, rank)
        compressing, weighing = _planned(source, widths, rank, session)
        projections = projections_of(source, widths, 0, 1, rng)
        with session.open(compressing) as run, session.progress("Compressing", 1) as bar:
            sums = run.reduce(
                compressing.chosen, projections, 1, modes_to_survey(source), progress=bar
            )
        norm = norm_after_read(source, sums.survey)
        fit = cores.best_fit(cores.unit_tensors(sums.arrays.pop(), norm)[0][0], rank, rng)
        matrices, failures = _recovered(fit, projections, [counts[mode] for mode in source.modes])
        model = weighed_model(data, matrices, norm, session, weighing)
    failed = {
        data.mode_names[m]: n for m, n in sorted(zip(source.modes, failures, strict=True)) if n
    }
    if failed:
        where = ", ".join(f'{count} of {rank} in mode "{name}"' for name, count in failed.items())
        message = (
            f"Recovery failed for some columns ({where}): none with so few non-zeros explains the "
            f"compressed tensor. The fit is {model.fit:.4f}. Raise nonzeros or compressed_shape, "
            "check the rank, or use cp if the factors are not sparse."
        )
        warn(message)
    return replace(model, converged=not failed)


def _check_widths(
    given: Any, shape: Sequence[int], counts: Sequence[int], rank: int
) -> tuple[int, ...]:
    check_unique(shape, rank, "sparse_factor_cp")
    usual = tuple(
        min(max(math.ceil(2 * n * max(math.log(length / n), 2)) + _SPARE_ROWS, rank + 2), length)
        for n, length in zip(counts, shape, strict=True)
    )
    if given is None:
        return usual
    widths = tuple(map(min, check_counts("compressed_shape", given, len(shape)), shape))
    cure = f"Pass compressed_shape={usual}, or leave it out."
    for mode, (width, count) in enumerate(zip(widths, counts, strict=True)):
        if width < min(2 * count, shape[mode]):
            raise InputError(
                f"Mode {mode} is compressed to {width}, but {count} non-zeros cannot be identified "
                f"from fewer than {min(2 * count, shape[mode])} rows. {cure}"
            )
    if not is_unique(widths, rank):
        raise InputError(f"{shape_text(widths)} is too small to identify {rank} components. {cure}")
    return widths


def _planned(source: Source, by_mode: Sequence[int], rank: int, session: Session) -> list[Layout]:
    refuse_non_finite(source.survey)
    widths = tuple(by_mode[mode] for mode in source.modes)
    atoms = max(
        min(n, CANDIDATES) * w * (w < n) for n, w in zip(source.shape, by_mode, strict=True)
    )
    held = max(cores.best_fit_bytes(widths, rank), 8 * (4 * atoms + 2 * rank * sum(source.shape)))
    compressing = replica_pass(source, widths, 1, Memory(held, 0, 0))
    runs: list[Any] = [
        (source, [compressing], f"Compressing to {shape_text(by_mode)}"),
        (source, [weighing_pass(source, rank)], f"CP at rank {rank}"),
    ]
    return session.plan_all(runs)


def _recovered(
    fit: cores.Fits, projections: Sequence[Projection], counts: Sequence[int]
) -> tuple[list[np.ndarray], list[int]]:
    """For each axis, the sparse factor and the count of its columns that failed."""
    weights = np.linalg.norm(fit.factors[-1][0], axis=0)
    units = [directions(factor[0]) for factor in fit.factors]
    grams, cells = [unit.T @ unit for unit in units], math.prod(map(len, units))
    matrices, failures = [], []
    for axis, (projection, unit, count) in enumerate(zip(projections, units, counts, strict=True)):
        # Least squares' standard error of each column, if the fit's residual is white noise.
        spread = np.linalg.pinv(np.prod(grams[:axis] + grams[axis + 1 :], axis=0)).diagonal()
        noises = np.sqrt(np.abs(spread) * fit.errors[0] * len(unit) / cells) / (weights + 1e-100)
        found = [
            recover(projection, column, count, noise)
            for column, noise in zip(unit.T, noises, strict=True)
        ]
        matrices.append(np.column_stack([column for column, _ in found]))
        failures.append(sum(not succeeded for _, succeeded in found))
    return matrices, failures
