"""The arguments of ``CPModel.plot_scores``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError
from slabwise.lookup import compare_labels, labels_text
from slabwise.readers.arrays.labelled import index_labels


def checked_pair(components: Any, rank: int) -> list[int]:
    pair = np.ravel(components)
    if len(pair) != 2 or pair.dtype.kind not in "iu" or not ((pair >= 0) & (pair < rank)).all():
        raise InputError(
            f"components must be two numbers from 0 to {rank - 1}, but it is {components!r:.60}."
        )
    return pair.tolist()


def rows_by_group(groups: Any, index: pd.Index) -> dict[Any, np.ndarray]:
    """A Series or a dict goes by label, and may have more. Anything else goes by position."""
    if groups is None:
        return {}
    by_label = isinstance(groups, Mapping | pd.Series)
    groups = pd.Series(groups)
    if by_label and not isinstance(groups.index, pd.RangeIndex):
        known, wanted = map(index_labels, (groups.index, index))
        wanted = np.arange(len(index)) if wanted is None else wanted
        assert known is not None
        rows, new, _ = compare_labels(known, wanted, index.name, ("groups", "the model"))
        if len(new):
            raise InputError(f"groups lacks {labels_text(wanted[new])}. Give each label a group.")
        groups = groups.iloc[rows]
    if len(groups) != len(index):
        raise InputError(
            f'groups has {len(groups):,} values, but mode "{index.name}" has {len(index):,} rows. '
            "Give one for each, or a Series by label."
        )
    codes, names = pd.factorize(groups, sort=groups.dtype != object, use_na_sentinel=False)
    return {names[code]: rows for code, rows in pd.Series(codes).groupby(codes).indices.items()}
