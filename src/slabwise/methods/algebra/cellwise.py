"""``scale``, ``axpy``, ``inner`` and ``norm``: routines that take tensors cell by cell."""

import math
from typing import Any

import numpy as np

from slabwise.checks import check_real
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.methods.algebra.arguments import match_cells
from slabwise.methods.algebra.results import deliver
from slabwise.methods.algebra.terms import Operand, Product, Update, precedence, whole_factor
from slabwise.methods.surveying import survey_of


def scale(
    tensor: Any,
    alpha: float,
    *,
    out: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Any:
    """``alpha * tensor``.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse.
    alpha : float
    out, overwrite, engine
        As in `ttv`. ``out`` may be the tensor itself.

    Returns
    -------
    numpy.ndarray, sparse.COO or Tensor
        Sparse if the tensor is.

    Examples
    --------
    >>> sw.scale([[1, 2], [3, 4]], 0.5, out="halved.zarr")[1]
    array([1.5, 2. ])
    """
    with open_session(engine) as session:
        x = Operand(tensor, session)
        update = Update(Product.of(x), check_real("alpha", alpha))
        return deliver(update, out, overwrite, session, sparse=x.is_sparse)


def axpy(
    alpha: float,
    x: Any,
    y: Any,
    *,
    out: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Any:
    """``alpha * x + y``. Unlike BLAS's, it changes ``y`` only if that is also ``out``.

    Parameters
    ----------
    alpha : float
    x, y : tensor
        Of one shape, each dense or sparse. Modes are matched by name and rows by label, and the
        result is arranged as ``x`` is. Stores may be cut along different modes.
    out, overwrite, engine
        As in `ttv`. ``out`` may be ``x`` or ``y``.

    Returns
    -------
    numpy.ndarray, sparse.COO or Tensor
        Sparse if both tensors are.

    Examples
    --------
    >>> y = np.ones(3)
    >>> sw.axpy(2, [1, 2, 3], y, out=y)
    array([3., 5., 7.])
    """
    with open_session(engine) as session:
        terms = [(check_real("alpha", alpha), Operand(x, session)), (1.0, Operand(y, session))]
        first, second = terms[0][1], terms[1][1]
        if isinstance(out, np.ndarray) and second.overlaps(out, unless_same=False):
            first, second = second, first  # y's cells must stay under y's labels
        match_cells(first, second, session)
        terms.sort(key=lambda term: precedence(term[1]), reverse=True)
        (weight, driver), addend = terms
        update = Update(Product.of(driver), weight, *addend)
        return deliver(update, out, overwrite, session, sparse=driver.is_sparse)


def inner(a: Any, b: Any, *, engine: Engine | None = None) -> float:
    """The sum of the products of two tensors' cells.

    Parameters
    ----------
    a, b : tensor
        Of one shape, each dense or sparse. Modes are matched by name and rows by label. Stores
        may be cut along different modes.
    engine : Engine, optional

    Examples
    --------
    >>> sw.inner([[1, 2], [3, 4]], np.eye(2))
    5.0
    """
    with open_session(engine) as session:
        x, y = Operand(a, session), Operand(b, session)
        x, y = sorted((x, y), key=precedence, reverse=True)
        match_cells(x, y, session)
        return _inner(x, y, session)


def norm(tensor: Any, *, engine: Engine | None = None) -> float:
    """The Frobenius norm, with no overflow or underflow on the way. A store knows its own.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse. If a cell is NaN or masked, the norm is NaN.
    engine : Engine, optional

    Examples
    --------
    >>> sw.norm([[3, 0], [0, 4]])
    5.0
    """
    with open_session(engine) as session:
        x = Operand(tensor, session)
        if x.array is not None:
            if not x.ndim:
                return abs(float(x.array))
            squares, limits = _inner(x, x, session), np.finfo(np.float32)
            if limits.tiny / limits.eps * x.array.size < squares < math.inf:
                return math.sqrt(squares)
        found = survey_of(x.source, session)
    return math.nan if found.n_missing else math.inf if found.infinite else found.norm


def _inner(x: Operand, y: Operand, session: Session) -> float:
    return deliver(Update(Product([whole_factor(x), whole_factor(y)], ())), None, False, session)
