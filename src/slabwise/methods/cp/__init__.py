"""CP decomposition by alternating least squares."""
