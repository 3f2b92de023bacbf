"""A matrix's top singular vectors, by Lanczos's method on ``XᵀX`` or ``X Xᵀ``.

Where the two largest singular values differ by a share g, the power method needs about ``1 / g``
reads for each digit, and this about ``1 / √g``.
"""

from contextlib import suppress

import numpy as np

from slabwise.engine.session import Session
from slabwise.kernels.rows import padded
from slabwise.methods.cp.factors import FLOAT64, Factor
from slabwise.methods.cp.loop import sums_for
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.mttkrp.sweeps import sweep_of
from slabwise.methods.cp.objective import Objective, Read
from slabwise.methods.surveying import surveyed, usable_norm
from slabwise.store.sources import Source

_BASIS = 20
_MOST_RESTARTS = 300
_TOLERANCE = 1e-13


def top_singular_vectors(
    source: Source, rng: np.random.Generator, session: Session
) -> list[np.ndarray]:
    """A column for each mode, in the direction of its top singular vector."""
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
