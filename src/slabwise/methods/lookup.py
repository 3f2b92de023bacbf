"""From a user's labels or indices to positions along a mode."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.errors import InputError


def factor_frame(factor: np.ndarray, name: str, labels: np.ndarray | None) -> pd.DataFrame:
    """A copy of a mode's factor, with a row for each label and a column for each component."""
    index = pd.RangeIndex(len(factor), name=name) if labels is None else pd.Index(labels, name=name)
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


def positions_of_labels(wanted: pd.Series, labels: np.ndarray, name: str) -> np.ndarray:
    """Where each of ``wanted`` is in ``labels``. A number and its text find the same label."""
    codes, distinct = pd.factorize(wanted, use_na_sentinel=False)
    known = pd.Index(labels, dtype=labels.dtype)
    once = np.flatnonzero(~known.duplicated(keep=False))
    keys = pd.Index([_as_label(value, labels.dtype) for value in distinct], dtype=object)
    found = known[once].astype(object).get_indexer(keys)
    if (found < 0).any():
        value, key = distinct[found.argmin()], keys[found.argmin()]
        fault = "is on several indices" if key in known else "is not a label"
        examples = ", ".join(map(str, known[:3]))
        raise InputError(
            f'"{value}" {fault} of mode "{name}". Give labels such as {examples}, or pass an '
            "array of indices."
        )
    return once[found[codes]]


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
