"""The row of a user who was not in the ratings, from what they have rated."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_real, check_tolerance
from slabwise.engine.sharded import LocalRows
from slabwise.errors import InputError
from slabwise.kernels.rows import aligned, padded_width
from slabwise.methods.recommend.listing import listed, note_unknown_items
from slabwise.methods.recommend.losses import ExplicitLoss, ImplicitLoss, RatingLoss
from slabwise.store.sources import SparseSlab


def solve_newcomer(model: Any, items: Any) -> tuple[np.ndarray, float, np.ndarray]:
    """Their row for `Catalogue`, their bias, and the ascending items that they have rated."""
    (rated, values), biases, rank = _new_ratings(model, items), model._biases, model.rank
    width, dtype = padded_width(rank + 2 * (biases is not None)), model.item_factors.dtype
    fixed, row = aligned((len(rated), width), dtype), aligned((1, width), dtype)
    gram = np.zeros((width, width))
    fixed[:, :rank] = model.item_factors[rated]
    if biases is None:
        loss: RatingLoss = ImplicitLoss(rank, model.l2, model.alpha, "exact")
        gram[:rank, :rank] = model._item_gram
    else:
        loss = ExplicitLoss(rank, model.l2, biases.scale)
        loss.prepare(fixed, 1, biases.items[rated])
    offsets, places = np.array([0, len(rated)]), np.arange(len(rated), dtype=np.uint32)[:, None]
    slab = SparseSlab(slice(0, 1), offsets, places, values.astype(dtype))
    loss.solve(slab, LocalRows(fixed, fixed), gram, 0, row)
    if biases is None:
        return row[:, :rank], 0.0, rated.astype(np.uint32)
    return row[:, [*range(rank), rank + 1]], float(row[0, rank]), rated.astype(np.uint32)


def _new_ratings(model: Any, items: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ascending positions of the known ``items``, and the value of each."""
    wanted, given = _ids_and_values(items, model.mode_names[1])
    explicit = model._biases is not None
    if explicit and given is None:
        raise InputError(
            "This model predicts stars, so it needs the new user's own. Pass {item: stars}, or a "
            "--value for each --item."
        )
    check, dtype = check_real if explicit else check_tolerance, model.item_factors.dtype
    values = (
        np.ones(len(wanted))
        if given is None
        else np.array([check("An item's value", each) for each in given])
    )
    if abs(values).sum() > float(np.finfo(dtype).max):
        raise InputError(f"The items' values overflow {dtype}. Pass smaller ones.")
    known = (found := model._item_index.find(wanted)) >= 0
    if not (known.any() if explicit else values[known].any()):
        raise InputError(
            f"recommend_for needs an item that was in the ratings"
            f"{', with a value above zero' * (not explicit)}. {model._item_hint}"
        )
    note_unknown_items(wanted, found)
    rated, codes, counts = np.unique(found[known], return_inverse=True, return_counts=True)
    return rated, np.bincount(codes, values[known]) / (counts if explicit else 1)


def _ids_and_values(items: Any, column: str) -> tuple[Any, Iterable[Any] | None]:
    """A Series may hold ids, or values by id. Its names tell which, as counts can pass for ids."""
    if isinstance(items, pd.Series) and items.name != column:
        if items.index.name == column:
            return items.index, items.tolist()
        a_column = items.name is not None and items.index.name is None
        if not a_column and not items.index.equals(pd.RangeIndex(len(items))):
            raise InputError(
                "This Series could hold the items' ids, or their values by id. Pass its .tolist() "
                "for the first, or its .to_dict() for the second."
            )
    return listed(items), items.values() if isinstance(items, Mapping) else None
