"""What a routine computes, written with indices as in ``einsum``. An index is a small integer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.checks import check_dtype
from slabwise.engine.session import Session
from slabwise.engine.windows import SourceArray
from slabwise.limits import check_shape
from slabwise.lookup import Sides, match_labels, match_modes
from slabwise.methods.algebra.overlap import same_cells, share_cells
from slabwise.readers.opening import Opened, cut_along, open_input, rearranged
from slabwise.store import boxes
from slabwise.store.borrowed import ArraySource
from slabwise.store.chunks import CHUNK_BYTES
from slabwise.store.labels import Labels, default_names
from slabwise.store.mapping import shared_map
from slabwise.store.sources import DenseSource, Source, SparseSource

Indices = tuple[int, ...]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_MOST_TRIPS = 8  # beyond this, a temporary copy costs less than visiting every chunk for each slab


class Operand:
    """A tensor of any order. ``array`` is set if it is a plain array in memory."""

    def __init__(self, tensor: Any, session: Session) -> None:
        self.array: np.ndarray | None = None
        self._opened: Opened | None = None
        if isinstance(tensor, int | float | np.generic):
            tensor = np.asarray(tensor)
        if type(tensor) is np.ndarray and shared_map(tensor) is None:
            check_shape(tensor.shape, least_order=0)
            self.array, self.shape, self.dtype = tensor, tensor.shape, check_dtype(tensor.dtype)
        else:
            self._opened = open_input(tensor, session, least_order=1)
            source = self.source
            self.shape, self.dtype = source.shape, source.dtype
            if type(source) is ArraySource and not (source.read_copies or source.held_bytes):
                self.array = np.asarray(source.array)
        self.ndim = len(self.shape)
        self.is_sparse = self.array is None and isinstance(self.source, SparseSource)
        self.mode_names = self._opened.mode_names if self._opened else default_names(self.ndim)
        given = self.array if self.array is not None else getattr(self.source, "array", None)
        self._given, self._rearranged = given, False

    @functools.cached_property
    def source(self) -> Source:
        if self._opened is not None:
            return self._opened.source
        assert self.array is not None
        return ArraySource(np.atleast_1d(self.array))

    @property
    def is_described(self) -> bool:
        """Whether it may have names or labels. A plain array is spared the search for them."""
        return self._opened is not None

    def follow(self, names: Sequence[str], labels: Labels, sides: Sides, session: Session) -> None:
        """Put the modes in the order of ``names``, and their rows in the order of ``labels``."""
        self.rearrange(match_modes(self.mode_names, names, sides), labels, sides, session)

    def rearrange(
        self, order: Sequence[int], labels: Labels, sides: Sides, session: Session
    ) -> None:
        """Transpose by ``order``, and then put each mode's rows in the order of its ``labels``."""
        names, own = [self.mode_names[n] for n in order], [self.labels[n] for n in order]
        rows = [match_labels(*mode, sides) for mode in zip(own, labels, names, strict=True)]
        moved = {mode: taken for mode, taken in enumerate(rows) if taken is not None}
        if not moved and list(order) == sorted(order):
            return
        if self.array is not None and (not moved or self.array.nbytes <= session.memory // 16):
            self.array = self.array.transpose(order)
            for mode, taken in moved.items():
                self.array = self.array.take(taken, mode)
            self.source = ArraySource(self.array)
            self.source.held_bytes = self.array.nbytes if moved else 0
            self._given = self.array
        else:
            self.source = rearranged(self.source, order, rows, session)
            self.array, self._rearranged = None, True
        self.shape, self.mode_names = self.source.shape, tuple(names)
        self.labels = tuple(labels[n] if n in moved else each for n, each in enumerate(own))

    def cut_along(self, mode: int, session: Session) -> None:
        """Make ``mode`` the slab mode, if reading across the present one would take many trips."""
        source = self.source
        n_slabs = source.n_cells * source.cell_bytes / min(CHUNK_BYTES, session.memory / 16)
        any_cut = source.in_memory and not self.is_sparse
        if source.slab_mode != mode and n_slabs > _MOST_TRIPS and not any_cut:
            source = cut_along(source, mode, session)
        self.source = source.prepared()

    def share_with_workers(self, session: Session) -> None:
        """Load dense data that only this process can read, so that it is sent as an array is."""
        source = self.source
        if session.on_cluster and source.private and isinstance(source, DenseSource):
            needed = 2 * source.n_cells * source.cell_bytes
            cure = ", or pass the path of a store or a .npy file"
            session.require(needed, "Sending the second tensor to the workers", cure)
            cells = SourceArray(source, source.n_cells // 8 + 1)[boxes.whole(source.shape)]
            self.source = ArraySource(cells)

    def overlaps(self, out: np.ndarray, *, unless_same: bool) -> bool:
        """Whether writing ``out`` may change cells. ``unless_same`` lets each cell be its own."""
        if self._given is None or not share_cells(self._given, out):
            return False
        return self._rearranged or not (unless_same and same_cells(self._given, out))

    @functools.cached_property
    def labels(self) -> Labels:
        return (None,) * self.ndim if self._opened is None else self._opened.read_labels()


class IndexedOperand(NamedTuple):
    """An operand, with an index for each of its modes."""

    operand: Operand
    indices: Indices

    @property
    def stored(self) -> Indices:
        """The indices in storage order."""
        return tuple(self.indices[mode] for mode in self.operand.source.modes)


def whole_factor(operand: Operand) -> IndexedOperand:
    return IndexedOperand(operand, tuple(range(operand.ndim)))


def precedence(operand: Operand) -> tuple[bool, int, bool]:
    """Highest for the operand that gains most from being read once, in its own order."""
    if operand.array is not None:
        return False, operand.array.size, False
    return operand.is_sparse, operand.source.n_cells, not operand.source.in_memory


class Product:
    """The product of ``factors``, summed over every index that is not in ``result``.

    The ``driver`` is the factor that a pass reads slab by slab: a sparse one, or else the largest.
    The ``partners`` are in the order of their use. Only one may have indices of the result.
    ``renamed`` gives, for an index of the result, the summed one whose mode name it inherits.
    """

    def __init__(
        self,
        factors: Sequence[IndexedOperand],
        result: Sequence[int],
        renamed: dict[int, int] | None = None,
    ) -> None:
        self.factors, self.result, self.renamed = factors, tuple(result), renamed or {}
        self.lengths = {
            index: length
            for operand, indices in factors
            for index, length in zip(indices, operand.shape, strict=True)
        }
        self.shape = tuple(self.lengths[index] for index in self.result)
        self.driver, *self.partners = sorted(
            factors, key=lambda factor: precedence(factor.operand), reverse=True
        )

    @classmethod
    def of(cls, operand: Operand) -> "Product":
        """The operand by itself."""
        return cls([whole_factor(operand)], range(operand.ndim))

    @property
    def order(self) -> Indices:
        """The result's indices, from the one that varies slowest as the driver is read."""
        factors = (self.driver, *self.partners)
        return tuple(i for factor in factors for i in factor.stored if i in self.result)


@dataclass
class Update:
    """``alpha * product + beta * addend``. The addend, if any, has the result's shape."""

    product: Product
    alpha: float = 1.0
    beta: float = 0.0
    addend: Operand | None = None

    @property
    def operands(self) -> list[Operand]:
        """The factors', and the addend."""
        operands = [factor.operand for factor in self.product.factors]
        return [*operands, self.addend] if self.addend else operands

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """float32 if every operand is, and otherwise float64."""
        single = all(o.dtype.kind == "f" and o.dtype.itemsize == 4 for o in self.operands)
        return FLOAT32 if single else FLOAT64

    def overlaps(self, out: np.ndarray) -> bool:
        """Whether writing a part of ``out`` may change a cell that is yet to be read."""
        cellwise = not self.product.partners
        return any(
            factor.operand.overlaps(out, unless_same=cellwise) for factor in self.product.factors
        ) or bool(self.addend and self.addend.overlaps(out, unless_same=True))
