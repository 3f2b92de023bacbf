"""A recommender's scores for a table of users and items, in the order of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_choice
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import LabelFinder
from slabwise.methods.predictions import KeepingScan, Predicted
from slabwise.methods.recommend.columns import ROLES, chosen_columns
from slabwise.methods.recommend.ratings import Reading
from slabwise.readers.files.text import quoted
from slabwise.readers.formats import table_source
from slabwise.readers.tables.scanning import RowBatch

_FATES = {"zero": "are scored with a row of zeros for it", "nan": "have no score"}


def pair_predictions(
    model: Any,
    pairs: Any,
    workspace: Workspace,
    unknown: str | None = None,
    keep: Sequence[str] | None = None,
    **options: Any,
) -> Iterator[Predicted]:
    """Unless ``keep`` is None, its columns and the ids' come too. See `Recommender.score`."""
    usual = "error" if model.global_mean is None else "zero"
    unknown = check_choice("unknown", usual if unknown is None else unknown, ("error", *_FATES))
    if isinstance(pairs := _as_table(pairs), pd.DataFrame) and not len(pairs):
        return
    reading = replace(Reading(**options), value=False)
    parts, named = reading.open(table_source(pairs), model._columns, workspace, keep or ())
    ids = chosen_columns(parts[0], named)
    sides = [_Side("user", model._user_index, unknown), _Side("item", model._item_index, unknown)]
    scan = KeepingScan(parts, () if keep is None else [*keep, *ids], ids, (), reading.drop_missing)
    for run, kept in scan:
        users, items = (side.rows(run, at) for at, side in enumerate(sides))
        scores = np.full(len(run.numbers), np.nan)
        is_blank = (np.minimum(users, items) < 0) & (unknown == "nan")
        scores[run.kept] = np.where(is_blank, np.nan, model._pair_scores(users, items))
        yield Predicted(kept, scores)
    for side in sides:
        side.tell_of_unknown()


class _Side:
    """Finds the users, or the items, and counts those that the model does not know."""

    def __init__(self, role: str, finder: LabelFinder, unknown: str) -> None:
        self._role, self._finder, self._unknown = role, finder, unknown
        self._n_unknown, self._example = 0, ""

    def rows(self, run: RowBatch, index: int) -> np.ndarray:
        codes, ids = run.ids[index]
        found = self._finder.find(ids.to_numpy())[codes[run.kept]]
        if count := int((found < 0).sum()):
            row = int(np.arange(len(codes))[run.kept][found.argmin()])
            self._n_unknown, self._example = self._n_unknown + count, quoted(ids[codes[row]])
            if self._unknown == "error":
                raise InputError(
                    f"{run.place(row)}: the {self._role} {self._example} was not in the ratings. "
                    'Leave such pairs out, or set unknown (--unknown) to "zero" for a row of '
                    'zeros, or to "nan" for no score.'
                )
        return found

    def tell_of_unknown(self) -> None:
        if self._n_unknown:
            note(
                f"{self._n_unknown:,} pair(s) name {'an' if self._role == 'item' else 'a'} "
                f"{self._role} that was not in the ratings, such as {self._example}, and "
                f"{_FATES[self._unknown]}."
            )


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
