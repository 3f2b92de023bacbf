"""Unimodal regression in linear time, by pooling adjacent violators from both ends (Stout)."""

import functools
from typing import Any

import numpy as np

from slabwise.kernels.jit import array, compile_kernel


def nearest_peak(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The non-negative vector that rises and then falls, with the least weighted squared error."""
    values, weights, n = values.astype(np.float64, copy=False), weights / weights.max(), len(values)
    (rising, falling), result = np.zeros((2, n + 1)), np.empty(n)
    _rising_kernel()(values, weights, rising, result)
    _rising_kernel()(values[::-1], weights[::-1], falling, result)
    peak = int((rising + falling[::-1]).argmax())
    _rising_kernel()(values[:peak], weights[:peak], rising, result[:peak])
    _rising_kernel()(values[peak:][::-1], weights[peak:][::-1], falling, result[peak:][::-1])
    return result


@functools.cache
def _rising_kernel() -> Any:
    def rise(values: Any, weights: Any, gains: Any, out: Any) -> None:
        """``gains[i]`` is the squared norm of the fit to the first i values."""
        n, top = len(values), 0
        means, masses, starts = np.empty(n), np.empty(n), np.empty(n, np.int64)
        for i in range(n):
            mean, mass, start = values[i], weights[i], i
            while top and means[top - 1] >= mean:
                top -= 1
                mean += (means[top] - mean) * masses[top] / (mass + masses[top])
                mass, start = mass + masses[top], starts[top]
            means[top], masses[top], starts[top] = mean, mass, start
            gains[i + 1] = gains[start] + (mass * mean * mean if mean > 0 else 0.0)
            top += 1
        for i in range(n - 1, -1, -1):
            top -= i < starts[top - 1]
            out[i] = means[top - 1] if means[top - 1] > 0 else 0.0

    given, out = array(np.float64, 1, "A"), array(np.float64, 1, "A", writable=True)
    return compile_kernel(rise, (given, given, out, out))
