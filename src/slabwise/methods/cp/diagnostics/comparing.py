"""``core_consistency`` and ``factor_match``."""

from typing import Any

import numpy as np

from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.cp.diagnostics.against import model_input
from slabwise.methods.cp.diagnostics.consistency import CoreFinder
from slabwise.methods.cp.factors import match_of, unit_columns, with_gram
from slabwise.methods.cp.starts.given import check_factors, split_model
from slabwise.sizes import shape_text


def core_consistency(tensor: Any, model: Any, *, engine: Engine | None = None) -> float:
    """How well a CP model's components explain the data without interacting, in per cent.

    It is ``100 (1 - ‖G - I‖² / rank)``, where ``G`` is the least-squares Tucker core for the
    model's factors, with the weights spread evenly over the modes. It is near 100 at a sound rank,
    and falls, often far below 0, at too high a one. It takes one read. Missing cells are filled
    from the model.

    Parameters
    ----------
    tensor : tensor
        The data that the model was fitted to.
    model : CPModel or (weights, factors)
        TensorLy's and pyttb's models are taken too.
    engine : Engine, optional

    Returns
    -------
    float

    Examples
    --------
    >>> x = np.einsum("i,j,k->ijk", [1.0, 2.0], [1.0, 3.0], [1.0, 5.0])
    >>> round(sw.core_consistency(x, sw.cp(x, 1)), 6)
    100.0
    """
    given, matrices = _checked_model(model, "model")
    rank = len(given)
    units, logs = zip(*map(unit_columns, matrices), strict=True)
    factors = [unit[:, :rank] for unit in units]
    factors[0] *= np.sign(given)
    weights = np.abs(given) * np.exp(np.sum(logs, axis=0)[:rank])
    with open_session(engine) as session:
        data = model_input(model, list(map(len, matrices)), tensor, session)
        finder = CoreFinder(data.source, [rank], getattr(model, "missing", "nan"), session)
        return finder.consistencies([(weights, factors)])[0]


def factor_match(model_a: Any, model_b: Any) -> float:
    """How alike two CP models' components are, from 0 to 1.

    It is the mean, over optimally paired components, of the product of |cosine| over the modes.
    Weights, signs and order do not count. If the ranks differ, the larger model's extra components
    are left out.

    Parameters
    ----------
    model_a, model_b : CPModel or (weights, factors)
        Models of one shape. TensorLy's and pyttb's are taken too.

    Returns
    -------
    float

    Examples
    --------
    >>> a, b = np.eye(3)[:, :2], np.ones((4, 2))
    >>> sw.factor_match(([1, 2], [a, b]), ([5, 1], [-a[:, ::-1], b]))
    1.0
    """
    a, b = _checked_model(model_a, "model_a")[1], _checked_model(model_b, "model_b")[1]
    if (shape_a := list(map(len, a))) != (shape_b := list(map(len, b))):
        raise InputError(
            f"model_a has the shape {shape_text(shape_a)}, and model_b {shape_text(shape_b)}. "
            "Compare models of one shape."
        )
    left, right = ([with_gram(unit_columns(m)[0]) for m in matrices] for matrices in (a, b))
    return match_of(left, right, a[0].shape[1], b[0].shape[1])


def _checked_model(model: Any, name: str) -> tuple[np.ndarray, list[np.ndarray]]:
    weights, factors = split_model(model)
    if not (
        isinstance(factors, list | tuple)
        and len(factors) > 1
        and all(hasattr(factor, "__len__") and len(factor) for factor in factors)
    ):
        raise InputError(
            f"{name} must be a CP model or a pair (weights, factors), with a matrix for each mode, "
            f"but it is {model!r:.60}."
        )
    matrices = check_factors(factors, list(map(len, factors)), None, name)
    rank = matrices[0].shape[1]
    weights = np.ones(rank) if weights is None else np.asarray(weights)
    if (
        weights.shape != (rank,)
        or weights.dtype.kind not in "iuf"
        or not np.isfinite(weights).all()
    ):
        raise InputError(f"{name}'s weights must be {rank} finite numbers, one a component.")
    return weights, matrices
