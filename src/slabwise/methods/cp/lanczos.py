"""A matrix's top singular vectors, by Lanczos's method on ``XᵀX`` or ``X Xᵀ``.

Where the two largest singular values differ by a share g, the power method needs about ``1 / g``
reads for each digit, and this about ``1 / √g``.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from slabwise.engine.session import Session
from slabwise.kernels.rows import padded
from slabwise.methods.cp.lineup import Lineup
from slabwise.methods.cp.schemes import mttkrp_scheme
from slabwise.methods.cp.steps import Setup
from slabwise.methods.cp.sweep import one_mttkrp
from slabwise.methods.cp.update import Factor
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

    setup = Setup(source.extents, Lineup([1]), np.dtype(np.float64))
    short = int(np.argmin(source.extents))
    length = source.extents[short]
    held = 8 * (2 * _BASIS + 8) * length + 16 * max(source.extents)
    schemes = [replace(mttkrp_scheme(source, setup.width, axis), held=held) for axis in (0, 1)]
    # The product for axis 1 has the larger partial results, so its plan does for both.
    with (
        session.open(session.plan(source, schemes[1:], 'init="svd"')) as job,
        session.progress("Lanczos", None) as progress,
    ):
        norm = usable_norm(surveyed(source, job))

        def product(vector: np.ndarray, axis: int) -> np.ndarray:
            """The vector for ``axis``, from one for the other."""
            factors = [
                Factor(padded(np.zeros((n, 1)), setup.dtype), np.empty(0)) for n in setup.extents
            ]
            factors[1 - axis].matrix[:, 0] = vector.ravel()
            scheme = schemes[axis]
            sums = job.compute(
                one_mttkrp, factors, scheme, scheme.steps[0], setup, progress=progress
            )
            return sums[:, 0] / norm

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
