"""``compress`` and ``compress_replicas``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.compress.passes import compress_source
from slabwise.readers.multipliers import along_mode
from slabwise.readers.objects import dense_cells
from slabwise.readers.opening import Opened, open_input


def compress(tensor: Any, matrices: Sequence[Any], *, engine: Engine | None = None) -> np.ndarray:
    """Multiply a tensor by a matrix along every mode, in one read.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 2 or more.
    matrices : list of arrays
        For each mode, a matrix of the shape (new length, the mode's length). A DataFrame or a
        DataArray is matched to the mode by name and label, as in `ttm`.
    engine : Engine, optional

    Returns
    -------
    numpy.ndarray
        Of the new lengths: float32 if the tensor and the matrices all are, and otherwise float64.

    Examples
    --------
    >>> x = np.arange(8).reshape(2, 2, 2)
    >>> sw.compress(x, [np.ones((1, 2)), np.ones((1, 2)), np.eye(2)])
    array([[[12., 16.]]])
    """
    return _compressed(tensor, {"matrices": matrices}, engine)[0]


def compress_replicas(
    tensor: Any, replicas: Sequence[Sequence[Any]], *, engine: Engine | None = None
) -> list[np.ndarray]:
    """`compress` for several lists of matrices, all in one read.

    Parameters
    ----------
    tensor : tensor
    replicas : list of lists of arrays
        Each is a list of matrices, as in `compress`. Their shapes may differ.
    engine : Engine, optional

    Returns
    -------
    list of numpy.ndarray

    Examples
    --------
    >>> ones, first = np.ones((1, 2)), np.eye(1, 2)
    >>> sw.compress_replicas(np.array([[1, 2], [3, 4]]), [[ones, ones], [first, ones]])
    [array([[10.]]), array([[3.]])]
    """
    if not isinstance(replicas, list | tuple) or not replicas:
        raise InputError(
            f"replicas must be a list of one or more lists of matrices, but it is {replicas!r:.60}."
        )
    return _compressed(tensor, {f"replicas[{n}]": own for n, own in enumerate(replicas)}, engine)


def _compressed(tensor: Any, named: dict[str, Any], engine: Engine | None) -> list[np.ndarray]:
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source = data.source
        replicas = [_check_matrices(given, data, name) for name, given in named.items()]
        results = compress_source(source, replicas, session)
    for n, matrices in enumerate(replicas):
        if {source.dtype, *(matrix.dtype for matrix in matrices)} == {np.dtype(np.float32)}:
            with np.errstate(over="ignore"):
                results[n] = results[n].astype(np.float32)
            if not np.isfinite(results[n]).all():
                raise InputError("The product overflows float32. Pass the matrices as float64.")
    return results


def _check_matrices(given: Any, data: Opened, name: str) -> list[np.ndarray]:
    shape = data.shape
    if not isinstance(given, list | tuple) or len(given) != len(shape):
        found = f"has {len(given)}" if isinstance(given, list | tuple) else f"is {given!r:.60}"
        raise InputError(
            f"{name} must be a list of {len(shape)} matrices, one for each mode, but it {found}."
        )
    return [_check_matrix(given[n], data, n, f"{name}[{n}]") for n in range(len(shape))]


def _check_matrix(given: Any, data: Opened, mode: int, name: str) -> np.ndarray:
    length = data.shape[mode]
    try:
        matrix = dense_cells(given)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Make it a matrix.") from error
    if matrix.ndim == 2:
        matrix = along_mode(given, matrix, mode, data)
    if matrix.ndim != 2 or matrix.shape[1] != length or not len(matrix):
        flipped = matrix.ndim == 2 and len(matrix) == length
        raise InputError(
            f"{name} has the shape {matrix.shape}, but must have (L, {length}): the new length, "
            f"by the mode's length.{' Transpose it.' if flipped else ''}"
        )
    check_dtype(matrix.dtype, name)
    if not np.isfinite(matrix).all():
        raise InputError(f"{name} holds NaN or infinity. Replace those entries.")
    return matrix
