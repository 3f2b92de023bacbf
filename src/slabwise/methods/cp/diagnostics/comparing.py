"""``core_consistency`` and ``factor_match``."""

from typing import Any

import numpy as np

from slabwise.checks import check_modes
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.lookup import match_labels, match_modes
from slabwise.methods.cp.diagnostics.consistency import CoreFinder
from slabwise.methods.cp.diagnostics.matching import ModeList, in_model_units, opened_for, same_rows
from slabwise.methods.cp.factors import best_pairs, unit_columns, with_gram
from slabwise.methods.cp.starts.given import check_factors, split_model
from slabwise.sizes import shape_text

_SIDES = ("model_b", "model_a")


def core_consistency(tensor: Any, model: Any, *, engine: Engine | None = None) -> float:
    """How well a CP model's components explain the data without interacting, in per cent.

    It is ``100 (1 - ‖G - I‖² / rank)``, where ``G`` is the least-squares Tucker core for the
    model's factors, with the weights spread evenly over the modes. It is near 100 at a sound rank,
    and falls, often far below 0, at too high a one. It takes one read. With missing cells,
    the core is fitted to the observed ones, which takes up to 60.

    Parameters
    ----------
    tensor : tensor
        The data that the model was fitted to. Modes are matched by name, and rows by label.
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
        data = same_rows(ModeList.of(model, matrices), opened_for(model, tensor, session), session)
        data = in_model_units(model, data, session)
        finder = CoreFinder(data.source, [rank], getattr(model, "missing", "nan"), session)
        return finder.consistencies([(weights, factors)])[0]


def factor_match(model_a: Any, model_b: Any, *, skip_modes: Any = ()) -> float:
    """How alike two CP models' components are, from 0 to 1.

    It is the mean, over optimally paired components, of the product of absolute cosines over
    the modes. Weights, signs and order do not count. If the ranks differ, the larger model's extra
    components are left out.

    Parameters
    ----------
    model_a, model_b : CPModel or (weights, factors)
        Models of one shape. Modes are matched by name, and rows by label. TensorLy's and pyttb's
        models are taken too.
    skip_modes : list of int or str
        Modes of ``model_a`` to leave out, such as that of the samples if the models had others.

    Returns
    -------
    float

    Examples
    --------
    >>> a, b = np.eye(3)[:, :2], np.ones((4, 2))
    >>> sw.factor_match(([1, 2], [a, b]), ([5, 1], [-a[:, ::-1], b]))
    1.0
    """
    return float(component_matches(model_a, model_b, skip_modes)[1].mean())


def component_matches(model_a: Any, model_b: Any, skip_modes: Any) -> tuple[np.ndarray, np.ndarray]:
    """The partners of ``model_a``'s components, and the match of each pair."""
    a, b = _checked_model(model_a, "model_a")[1], _checked_model(model_b, "model_b")[1]
    ours, theirs = ModeList.of(model_a, a), ModeList.of(model_b, b)
    skipped = check_modes(skip_modes, ours.mode_names, "skip_modes")
    if len(skipped) == len(a):
        raise InputError("skip_modes leaves no mode to compare. Keep at least one.")
    pairs = []
    order = match_modes(theirs.mode_names, ours.mode_names, _SIDES) if len(a) == len(b) else ()
    for mode, other in enumerate(order):
        if mode not in skipped:
            name = ours.mode_names[mode]
            rows = match_labels(theirs.labels[other], ours.labels[mode], name, _SIDES)
            pairs.append((a[mode], b[other] if rows is None else b[other][rows]))
    if not pairs or any(len(left) != len(right) for left, right in pairs):
        raise InputError(
            f"model_a has the shape {shape_text(ours.shape)}, and model_b "
            f"{shape_text(theirs.shape)}. Compare models of one shape, or name the modes that "
            "differ in skip_modes."
        )
    left, right = ([with_gram(unit_columns(m)[0]) for m in own] for own in zip(*pairs, strict=True))
    return best_pairs(left, right, a[0].shape[1], b[0].shape[1])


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
