"""Sizes as people read them."""

import math
from collections.abc import Sequence


def bytes_text(n_bytes: float) -> str:
    """Three digits, rounded up, so that a budget quoted in a message is enough.

    >>> bytes_text(1_234_000_000)
    '1.24GB'
    """
    power = min(int(math.log10(max(n_bytes, 1))) // 3, 5)
    value = n_bytes / 1000**power
    step = 100 if value < 10 else 10 if value < 100 else 1
    return f"{math.ceil(value * step) / step:g}{('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def count_text(count: int, noun: str) -> str:
    """A count as ``1 sweep`` or ``1,200 sweeps``."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape_text(shape: Sequence[int]) -> str:
    """A shape as ``5 × 201 × 61``."""
    return " × ".join(f"{length:,}" for length in shape)
