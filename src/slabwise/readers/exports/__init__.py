"""Tensors and tables, written as files for other programs."""
