"""The labels and edge types of a file, as a ``Graph`` holds them."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.readers.labels import sorted_labels


def numbered(codes: Any, distinct: pd.Index, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """``distinct[codes]`` as numbers and names. Whole numbers from 0 need no names. -1 stays."""
    if not len(distinct):
        return np.full(len(codes), -1), None
    names, numbers = sorted_labels(distinct, name)
    if names.dtype.kind == "i" and names[0] >= 0 and names[-1] < 2**31:
        return np.append(names[numbers], -1).astype(np.int32)[codes], None
    return np.append(numbers, -1).astype(np.int32)[codes], names
