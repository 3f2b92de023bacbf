"""The BMAS routines. Each is a case of ``alpha * (a product of tensors) + beta * addend``."""
