"""Arrays in, arrays out: NumPy, BLAS and Numba only."""
