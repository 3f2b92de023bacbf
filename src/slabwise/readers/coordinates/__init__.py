"""Tensors written as text: FROSTT, Tensor Toolbox, GenTen, ParTI and Matrix Market."""
