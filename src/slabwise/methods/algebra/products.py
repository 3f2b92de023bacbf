"""``ttv``, ``ttm``, ``ttt`` and ``outer``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.checks import check_real
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.algebra.arguments import (
    check_lengths,
    check_modes,
    check_vectors,
    is_several,
    match_matrix,
    match_pairs,
)
from slabwise.methods.algebra.results import deliver
from slabwise.methods.algebra.terms import IndexedOperand, Operand, Product, Update, whole_factor
from slabwise.readers.multipliers import as_matrix
from slabwise.store.borrowed import ArraySource

Modes = int | str | Sequence[int | str]


def ttv(
    tensor: Any,
    vector: Any,
    mode: Modes,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Any:
    """Tensor times vector: ``alpha * (tensor ×_mode vector) + beta * out``.

    An array in memory is used where it lies, in any permuted layout, with no unfolding.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 1 or more.
    vector : array or list of arrays
        As long as ``mode``, or one for each of several modes. A Series or a DataArray is matched
        to the mode by label.
    mode : int, str or list
        The mode or modes to sum over. The result has the others, in their order.
    alpha, beta : float
        As in BLAS. With ``beta=0``, what ``out`` held is never read.
    out : numpy.ndarray, str or path, optional
        An array of floats to set, or the path of a store for a result too big for memory.
    overwrite : bool
        Replace a store that is at ``out``. Adding to one with ``beta`` replaces it too.
    engine : Engine, optional
        The threads or cluster, and the memory budget.

    Returns
    -------
    numpy.ndarray, float, sparse.COO or Tensor
        ``out`` if it is an array, and a `Tensor` if it is a path. With no ``out``: a float if no
        mode is left, and else a ``sparse.COO`` if the tensor is sparse. The dtype is float32 if
        every operand's is, and otherwise float64.

    Examples
    --------
    >>> x = np.arange(8).reshape(2, 2, 2)
    >>> sw.ttv(x, [1, 10], 1)
    array([[20., 31.],
           [64., 75.]])
    >>> sw.ttv(x, [[1, 10], [1, 0]], [1, 2])
    array([20., 64.])
    """
    with open_session(engine) as session:
        x = Operand(tensor, session)
        vectors = check_vectors(vector, mode, x)
        factors = [
            IndexedOperand(Operand(array, session), (index,)) for index, array in vectors.items()
        ]
        kept = [index for index in range(x.ndim) if index not in vectors]
        update = _update(Product([whole_factor(x), *factors], kept), alpha, beta)
        return deliver(update, out, overwrite, session, sparse=x.is_sparse)


def ttm(
    tensor: Any,
    matrix: Any,
    mode: int | str,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Any:
    """Tensor times matrix: ``alpha * (tensor ×_mode matrix) + beta * out``.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 1 or more.
    matrix : tensor or DataFrame
        Of shape (L, length of ``mode``), or the transpose if its first mode has ``mode``'s name.
        Its labels are matched to the mode's.
    mode : int or str
        The mode whose length becomes L. For a matrix in every mode, `compress` takes one read.
    alpha, beta, out, overwrite, engine
        As in `ttv`.

    Returns
    -------
    numpy.ndarray or Tensor
        Dense, whatever the operands are.

    Examples
    --------
    >>> sw.ttm(np.ones((2, 3, 4)), np.ones((5, 3)), 1).shape
    (2, 5, 4)
    """
    with open_session(engine) as session:
        x, m = Operand(tensor, session), Operand(as_matrix(matrix), session)
        shapes = f"The tensor has shape {x.shape}, and the matrix {m.shape}."
        if is_several(mode):
            raise InputError(f"{shapes} ttm takes one mode. For a matrix in each, use compress.")
        (summed,) = check_modes(mode, x, "mode", shapes)
        if m.ndim == 2 and m.is_described:
            match_matrix(m, x, summed, session)
        if m.ndim != 2 or m.shape[1] != x.shape[summed]:
            raise InputError(f"{shapes} Mode {summed} needs the shape (L, {x.shape[summed]}).")
        if x.is_sparse and m.array is not None and m.array.nbytes <= session.memory // 16:
            m.array = np.asfortranarray(m.array)  # each entry picks out a column
            m.source = ArraySource(m.array)
            m.source.held_bytes = m.array.nbytes
        result = [x.ndim if index == summed else index for index in range(x.ndim)]
        product = Product(
            [whole_factor(x), IndexedOperand(m, (x.ndim, summed))], result, {x.ndim: summed}
        )
        return deliver(_update(product, alpha, beta), out, overwrite, session)


def ttt(
    a: Any,
    b: Any,
    modes_a: Modes,
    modes_b: Modes,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Any:
    """Tensor times tensor: ``alpha * numpy.tensordot(a, b, (modes_a, modes_b)) + beta * out``.

    Parameters
    ----------
    a, b : tensor
        Each dense or sparse.
    modes_a, modes_b : int, str or list
        The modes to sum over, in pairs of equal length, whose rows are matched by label.
    alpha, beta, out, overwrite, engine
        As in `ttv`.

    Returns
    -------
    numpy.ndarray, float or Tensor
        Dense, with the other modes of ``a`` and then those of ``b``. A float if there are none.

    Examples
    --------
    >>> sw.ttt(np.ones((2, 3, 4)), np.ones((4, 3, 1)), [1, 2], [1, 0])
    array([[12.],
           [12.]])
    """
    with open_session(engine) as session:
        x, y = Operand(a, session), Operand(b, session)
        shapes = f"The tensors have the shapes {x.shape} and {y.shape}."
        first = check_modes(modes_a, x, "modes_a", shapes)
        second = check_modes(modes_b, y, "modes_b", shapes)
        match_pairs(x, y, dict(zip(first, second, strict=False)), session)
        check_lengths(x, y, first, second)
        update = _contraction(x, y, dict(zip(second, first, strict=True)), alpha, beta)
        return deliver(update, out, overwrite, session)


def outer(
    a: Any,
    b: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Any:
    """The outer product: ``alpha * (a ∘ b) + beta * out``.

    Parameters
    ----------
    a, b : tensor
        Each dense or sparse.
    alpha, beta, out, overwrite, engine
        As in `ttv`.

    Returns
    -------
    numpy.ndarray, sparse.COO or Tensor
        With the modes of ``a`` and then those of ``b``. It is sparse if both are.

    Examples
    --------
    >>> sw.outer([1, 2], [[1, 10]])
    array([[[ 1., 10.]],
    <BLANKLINE>
           [[ 2., 20.]]])
    """
    with open_session(engine) as session:
        x, y = Operand(a, session), Operand(b, session)
        update = _contraction(x, y, {}, alpha, beta)
        sparse = all(factor.operand.is_sparse for factor in update.product.factors)
        return deliver(update, out, overwrite, session, sparse=sparse)


def _update(product: Product, alpha: Any, beta: Any) -> Update:
    return Update(product, check_real("alpha", alpha), check_real("beta", beta))


def _contraction(x: Operand, y: Operand, pairs: dict[int, int], alpha: Any, beta: Any) -> Update:
    """``pairs`` has, for each summed mode of ``y``, the mode of ``x`` that goes with it."""
    for number, other in ((x, y), (y, x)):
        if number.array is not None and not number.ndim:  # a plain number has nothing to slice
            update = _update(Product.of(other), alpha, beta)
            return replace(update, alpha=update.alpha * float(number.array))
    indices = tuple(pairs.get(mode, x.ndim + mode) for mode in range(y.ndim))
    result = [index for index in (*range(x.ndim), *indices) if index not in pairs.values()]
    return _update(Product([whole_factor(x), IndexedOperand(y, indices)], result), alpha, beta)
