"""One look at every cell: the norm, and any cell that is not a finite number."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Cell = tuple[int, ...]
_STEP = 8192  # small enough for BLAS to use one thread, whatever its setting
_ONES = np.ones(_STEP)
_SAFE = (1e-200, 1e200)  # sums of squares in this range have lost nothing to the exponent's limits


class Survey(NamedTuple):
    """The norm of the finite cells, the count of NaN, and the first NaN and infinite cells.

    ``total`` is the sum of the finite cells, or NaN if that is not known.
    """

    norm: float = 0.0
    n_missing: int = 0
    missing: Cell | None = None
    infinite: Cell | None = None
    total: float = math.nan


def merge_surveys(a: Survey, b: Survey) -> Survey:
    return Survey(
        math.hypot(a.norm, b.norm),
        a.n_missing + b.n_missing,
        min(filter(None, (a.missing, b.missing)), default=None),
        min(filter(None, (a.infinite, b.infinite)), default=None),
        sum(each.total for each in (a, b) if each.norm),
    )


def survey(block: np.ndarray, box: Sequence[slice], modes: Sequence[int]) -> Survey:
    """Survey ``block``, which is ``box`` of a tensor and has that tensor's ``modes`` as axes."""

    def cell(start: int, found: np.ndarray) -> Cell | None:
        if not found.any():
            return None
        index = np.unravel_index(start + found.argmax(), block.shape)
        return tuple(int(index[axis] + box[axis].start) for axis in np.argsort(modes))

    flat, norms, faults = block.reshape(-1), [], Survey()
    total = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), 16 * _STEP):
            part = flat[start : start + 16 * _STEP].astype(np.float64, copy=False)
            squares, own = _sums(part)
            if _SAFE[0] < squares < _SAFE[1]:
                norms.append(math.sqrt(squares))
                total += own
                continue
            missing = np.isnan(part)
            found = Survey(
                0.0, int(missing.sum()), cell(start, missing), cell(start, np.isinf(part))
            )
            faults = merge_surveys(faults, found)
            part = part[np.isfinite(part)]
            if peak := float(np.abs(part).max(initial=0)):
                squares, own = _sums(part / peak)
                norms.append(peak * math.sqrt(squares))
                total += peak * own
    return faults._replace(norm=math.hypot(*norms), total=total)


def _sums(values: np.ndarray) -> tuple[float, float]:
    """Of the squares, and of the values."""
    rows, rest = np.split(values, [len(values) // _STEP * _STEP])
    rows = rows.reshape(-1, _STEP)
    return float(np.vecdot(rows, rows).sum() + rest @ rest), float(
        np.vecdot(rows, _ONES).sum() + rest.sum()
    )
