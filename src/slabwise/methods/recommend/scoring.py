"""A recommender's scores for a table of users and items, in the order of its rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_choice
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import labels_text
from slabwise.methods.recommend.columns import ROLES
from slabwise.methods.recommend.ratings import Reading, read_ratings
from slabwise.readers.files import table_source


def scored_frames(
    model: Any, pairs: Any, workspace: Workspace, unknown: str | None = None, **reading: Any
) -> Iterator[pd.DataFrame]:
    """Runs of ``user``, ``item`` and ``score``. `Recommender.score` describes the arguments."""
    usual = "error" if model.global_mean is None else "zero"
    unknown = check_choice("unknown", usual if unknown is None else unknown, ("error", "zero"))
    if isinstance(pairs := _as_table(pairs), pd.DataFrame) and not len(pairs):
        return
    entries = read_ratings(
        pairs, Reading(value=False, **reading), workspace, model._columns
    ).entries
    assert entries.labels is not None
    labels: Any = entries.labels
    places = [model._user_index.find(labels[0]), model._item_index.find(labels[1])]
    for role, ids, found in zip(ROLES, labels, places, strict=False):
        if len(new := ids[found < 0]) and unknown == "error":
            raise InputError(
                f"The {role}(s) {labels_text(new)} were not in the ratings. Leave those pairs out, "
                'or give such ids a row of zeros with unknown="zero".'
            )
        if len(new):
            note(
                f"The {role}(s) {labels_text(new)} were not in the ratings, so have rows of zeros."
            )
    for codes, _ in entries.batches:
        users, items = codes.T
        scores = model._pair_scores(places[0][users], places[1][items])
        yield pd.DataFrame({"user": labels[0][users], "item": labels[1][items], "score": scores})


def _as_table(pairs: Any) -> Any:
    if table_source(pairs) is not None:
        return pairs
    if isinstance(pairs, dict):
        return pd.DataFrame(pairs)
    if isinstance(pairs, list | tuple | zip | np.ndarray):
        rows = pairs if isinstance(pairs, np.ndarray) else np.array(list(pairs), object)
        if rows.shape[1:] == (2,) or rows.shape == (0,):
            return pd.DataFrame(rows.reshape(-1, 2), columns=list(ROLES[:2])).infer_objects()
    raise InputError(
        "pairs must be a table with a column of users and one of items, or a list of (user, item), "
        f"but it is {pairs!r:.60}."
    )
