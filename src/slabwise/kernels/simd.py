"""Vector operations for Numba."""
