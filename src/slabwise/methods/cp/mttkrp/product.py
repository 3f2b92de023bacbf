"""``mttkrp``: the matricised tensor times Khatri-Rao product."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.kernels.rows import padded
from slabwise.lookup import match_labels
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.loop import sums_for
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.mttkrp.sweeps import sweep_of
from slabwise.methods.cp.objective import Objective, Read
from slabwise.methods.cp.starts.given import check_factors
from slabwise.methods.surveying import finite_norm, refuse_non_finite
from slabwise.readers.multipliers import row_labels
from slabwise.readers.opening import open_input

_SIDES = ("its factor", "the tensor")


def mttkrp(
    tensor: Any, factors: Sequence[Any], mode: int | str, *, engine: Engine | None = None
) -> np.ndarray:
    """The matricised tensor times the Khatri-Rao product of the other modes' factors.

    It takes one read, and forms neither the unfolding nor the Khatri-Rao product.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 2 or more.
    factors : list of arrays
        For each mode, a (length, rank) matrix. The one for ``mode`` is not used, and may be None.
        A DataFrame's rows are matched by label.
    mode : int or str
    engine : Engine, optional

    Returns
    -------
    numpy.ndarray
        Of shape (length of ``mode``, rank): float32 if the tensor and the factors all are, and
        otherwise float64.

    Examples
    --------
    >>> x = np.arange(8).reshape(2, 2, 2)
    >>> sw.mttkrp(x, [None, np.ones((2, 1)), np.ones((2, 1))], 0)
    array([[ 6.],
           [22.]])
    """
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source, mode = data.source, check_mode(mode, data.mode_names)
        matrices = check_factors(factors, source.shape, None, "factors", unused=mode)
        for n, own in enumerate(map(row_labels, factors)):
            if n != mode and own is not None:
                rows = match_labels(own, data.labels[n], data.mode_names[n], _SIDES)
                matrices[n] = matrices[n] if rows is None else matrices[n][rows]
        rank = matrices[mode].shape[1]
        single = {source.dtype, *(matrix.dtype for matrix in matrices)} == {np.dtype(np.float32)}
        dtype = np.dtype(np.float32 if single else np.float64)
        loss, axis = LeastSquares(), source.modes.index(mode)
        objective = Objective(loss, loss.columns((rank,)), source.extents, source.n_cells, dtype)
        a_pass = sweep_of(source, objective.columns, [Read((axis,))])
        refuse_non_finite(source.survey)
        with (
            session.open(session.plan(source, [a_pass], f"MTTKRP at rank {rank}")) as run,
            session.progress("MTTKRP", 1) as progress,
        ):
            inputs = [Factor(padded(matrices[n], dtype), np.empty(0)) for n in source.modes]
            product = sums_for(run, a_pass, inputs, axis, objective, progress)
            with np.errstate(over="ignore"):
                result = np.ascontiguousarray(product[:, :rank], dtype)
            if not np.isfinite(result).all():
                finite_norm(source, run)  # names the cell, if the data is to blame
                raise InputError(f"The product overflows {dtype}. Scale the data or factors down.")
    return result
