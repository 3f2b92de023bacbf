"""What a user should know about a fitted model before trusting it."""

import math
from collections.abc import Iterator

import numpy as np

from slabwise.errors import warn
from slabwise.methods.cp.factors import cancelling_pair
from slabwise.methods.cp.fitted import Fitted
from slabwise.sizes import count_text
from slabwise.store.matrices import column_products
from slabwise.store.unread_labels import labels_at

FAR_LARGER = 3.0  # than any observed cell: chance alone seldom hides such a cell in a gap
_VANISHED = 1e-9  # of the fit, or of the largest weight
_SAME = 0.9999  # a cosine
_CERTAIN = 40  # a root mean square of m, at which 1 - exp(-m) rounds to 1
_SHOWN = 5


def warn_about(model: Fitted, n_iter_max: int, tol: float) -> None:
    if tol > 0 and model.n_iter == n_iter_max:
        for message in unfinished(model):
            warn(message)
    for message in (*unsound_components(model), *unfounded_cells(model)):
        warn(message)
    for message in unobserved_rows(model):
        warn(message, UserWarning)


def warn_of_plateau(rank: int, init: str) -> None:
    cure = "Lower tol." if init == "auto" else 'Use init="auto", or lower tol.'
    warn(f"At rank {rank} the fit stopped on a plateau that a few more sweeps would leave. {cure}")


def all_doubts(model: Fitted) -> tuple[str, ...]:
    kinds = (unfinished, unsound_components, twins, unfounded_cells, unobserved_rows)
    return tuple(message for kind in kinds for message in kind(model))


def unfinished(model: Fitted) -> Iterator[str]:
    if not model.converged and not model.n_updated:
        sweeps = count_text(model.n_iter, "sweep")
        yield f"The fit had not converged after {sweeps}. Raise n_iter_max, or tol."
    elif not model.converged:
        yield "The fit that this model was updated from had not converged."


def vanished(weights: np.ndarray) -> np.ndarray:
    """Which components have no weight to speak of, so that their columns mean nothing."""
    return weights <= _VANISHED * weights.max()


def _certain(model: Fitted) -> np.ndarray:
    """The components of a model of 0/1 data that have outgrown anything that a cell can show."""
    limit = _CERTAIN * math.sqrt(math.prod(model.shape)) if model.loss == "bernoulli" else math.inf
    return np.flatnonzero(model.weights > limit)


def unsound_components(model: Fitted) -> Iterator[str]:
    if pair := cancelling_pair(*model):
        yield (
            f"Components {pair[0]} and {pair[1]} are degenerate: they nearly cancel (cosine "
            f"{pair[2]:.3f}), so neither means much. Try a lower rank, non_negative or l2."
        )
    has_l1, is_shrunk = (
        "l1" in str(model.constraints),
        model.fit < _VANISHED and not model.n_updated,
    )
    if len(certain := _certain(model)):
        yield (
            f"Components {certain.tolist()} grow without bound, as they make some cells certain to "
            "be 1, so their weights and loadings mean little. Try l2=0.1, or a lower rank."
        )
    elif has_l1 and (not model.weights.any() or is_shrunk):
        yield "The penalty has shrunk every component to nothing. Lower the strength of l1."
    elif model.l2 and is_shrunk:
        yield f"l2={model.l2:g} has shrunk every component to nothing. Lower it."
    elif model.non_negative and not model.weights.any():
        yield (
            "Every component is 0, as the data has no positive part to fit. Negate the data, or "
            "leave one mode free to be negative."
        )
    elif (dead := vanished(model.weights)).any():
        yield (
            f"Components {np.flatnonzero(dead).tolist()} have a weight of 0, or next to it, so "
            f"their loadings mean nothing. Lower the rank{', or l2' * bool(model.l2)}"
            f"{', or the strength of l1' * has_l1}."
        )
    is_matrix = len(model.shape) - model.shape.count(1) == 2
    if is_matrix and model.rank > 1 and not (model.constraints or model.non_negative):
        yield (
            "The data is a matrix, so the rotation of the components is arbitrary: another seed "
            "gives others that fit as well. For definite ones, use tucker, which is then the SVD, "
            "or non_negative."
        )


def twins(model: Fitted) -> Iterator[str]:
    live = ~vanished(model.weights)
    products = np.prod(list(map(column_products, model.factors)), axis=0)
    scales = live / np.sqrt(np.where(live, products.diagonal(), 1))  # a simplex's are not 1
    for first, second in np.argwhere(np.triu(products * np.outer(scales, scales), 1) > _SAME)[:1]:
        yield (
            f"Components {first} and {second} are the same, so only the sum of their weights "
            "means anything. Lower the rank."
        )


def unfounded_cells(model: Fitted) -> Iterator[str]:
    cure = "Try l2, which scan_ranks(holdout=0.1, l2=[1, 10, 100]) can choose, or a lower rank."
    if model.runaways:
        yield (
            f"Components {list(model.runaways)} lie almost wholly in missing cells, so predictions "
            f"there are unfounded. {cure}"
        )
    elif model.peak_ratio is not None and model.peak_ratio > FAR_LARGER:
        yield (
            f"In missing cells the model reaches {model.peak_ratio:,.1f} times the largest "
            f"observed value{' that it fits' * bool(model.delta)}, so predictions in the gaps are "
            f"unfounded. {cure}"
        )


def unobserved_rows(model: Fitted) -> Iterator[str]:
    for mode, rows in model.unobserved.items():
        shown = ", ".join(map(str, labels_at(model.labels, mode, rows[:_SHOWN])))
        count = count_text(len(rows), "row")
        filled = model.factors[mode][rows[:_SHOWN]].any()
        said = "come from the constraint alone" if filled else "are 0, and so are its predictions"
        yield (
            f'Mode "{model.mode_names[mode]}" has {count} with no observed cell '
            f"({shown}{', ...' if len(rows) > _SHOWN else ''}). Such a row's loadings {said}. "
            "The model lists them in .unobserved."
        )
