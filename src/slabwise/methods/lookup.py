"""From a user's labels or indices to positions along a mode."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError


def label_index(labels: np.ndarray | None, length: int, name: str) -> pd.Index:
    return pd.RangeIndex(length, name=name) if labels is None else pd.Index(labels, name=name)


def factor_frame(factor: np.ndarray, name: str, labels: np.ndarray | None) -> pd.DataFrame:
    """A copy of a mode's factor, with a row for each label and a column for each component."""
    index = label_index(labels, len(factor), name)
    return pd.DataFrame(factor, index, pd.RangeIndex(factor.shape[1], name="component"), copy=True)


def positions_of_indices(indices: Any, length: int, name: str) -> np.ndarray:
    indices = np.asarray(indices)
    if indices.dtype.kind not in "iuf" and len(indices):
        raise InputError(
            f'The indices for mode "{name}" have dtype {indices.dtype}, but must be integers. '
            "Labels go in a DataFrame, and only for modes that have them."
        )
    bad = ~((indices >= 0) & (indices < length) & (indices == np.floor(indices)))
    if bad.any():
        raise InputError(
            f'Row {bad.argmax()}: {indices[bad.argmax()]} is no index of mode "{name}". '
            f"Give a whole number from 0 to {length - 1}."
        )
    return indices.astype(np.intp)


class LabelFinder:
    """Finds labels, again and again. A number and its text find the same label."""

    def __init__(self, labels: np.ndarray) -> None:
        known = pd.Index(labels, dtype=labels.dtype)
        self._places = None if known.is_unique else np.flatnonzero(~known.duplicated(keep=False))
        self._known = known if self._places is None else known[self._places]
        self._dtype = labels.dtype

    def find(self, wanted: Any) -> np.ndarray:
        """The position of each, or -1 for one that is no label, or is the label of several."""
        if self._dtype.kind == "i" and getattr(wanted, "dtype", None) == self._dtype:
            found = self._known.get_indexer(wanted)
        else:
            keys = pd.Index([_as_label(value, self._dtype) for value in wanted], dtype=object)
            if self._dtype.kind == "i" and keys.inferred_type == "integer":
                keys = keys.infer_objects()  # or else every label would be made an object
            found = self._known.get_indexer(keys)
        return found if self._places is None else np.append(self._places, -1)[found]


def positions_of_labels(wanted: pd.Series, labels: np.ndarray, name: str) -> np.ndarray:
    """Where each of ``wanted`` is in ``labels``. One that is not there is an error."""
    codes, distinct = pd.factorize(wanted, use_na_sentinel=False)
    found = LabelFinder(labels).find(distinct)
    if (found < 0).any():
        value, known = distinct[found.argmin()], pd.Index(labels, dtype=labels.dtype)
        several = _as_label(value, labels.dtype) in known
        fault = "is on several indices" if several else "is not a label"
        examples = ", ".join(map(str, known[:3]))
        raise InputError(
            f'"{value}" {fault} of mode "{name}". Give labels such as {examples}, or pass an '
            "array of indices."
        )
    return found[codes]


def _as_label(value: Any, dtype: np.dtype) -> Any:
    """``value`` as a label of ``dtype`` would hold it, or None if none could."""
    try:
        if pd.isna(value):
            return None
        if dtype.kind == "M":
            return None if isinstance(value, int | float) else pd.Timestamp(value).tz_localize(None)
        if dtype.kind == "O":
            return str(value).removesuffix(" 00:00:00" if isinstance(value, pd.Timestamp) else "")
        if isinstance(value, str) and dtype.kind == "i":
            return int(value) if str(int(value)) == value else None  # 007 is not 7
        return float(value) if isinstance(value, str) else value
    except (TypeError, ValueError):
        return None
