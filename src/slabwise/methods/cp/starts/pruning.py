"""The route of ``init="auto"`` that needs no core of the data: too many components, pruned."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from slabwise.engine.blocks import BlockMatrix
from slabwise.engine.progress import Progress
from slabwise.engine.threads import task_setting
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.mttkrp.halves import model_cells
from slabwise.methods.cp.starts.base import WideStart, kernel_dtype
from slabwise.methods.cp.starts.compressed import core_widths, search_bytes
from slabwise.methods.cp.starts.newton import Matrices, gram_products
from slabwise.methods.cp.starts.search import WORTHWHILE, HeldTensor, searched
from slabwise.methods.cp.starts.trials import beside, drawn, swept, within
from slabwise.methods.cp.starts.worth import grams_of, pruned, pruning_loss
from slabwise.methods.cp.state import Iterate, Stop, gain_of

_LEAST_SWEEPS, _MOST_SWEEPS = 4, 20
_LEVEL = 0.04
_WASTED = 0.02  # of what a round has gained
_LOW_RANK = 0.25  # of the squared norm: data of which less is explained has components to spare
_ROOT_ERROR = 1e-7  # the root of a Gram matrix's rounding
_MARGIN = 1e6  # a model has no noise, so a swap may help however little it leaves


class PruningStart(WideStart):
    """A few sweeps over the data at twice the rank, of which the best components stay."""

    name = "pruning"

    def widest(self, rank: int) -> int:
        return max(2 * rank, 8)

    def held_bytes(self, extents: Sequence[int], ranks: Sequence[int]) -> int:
        rank, wide = max(ranks), self.widest(max(ranks))
        return 8 * sum(extents) * (6 * wide + sum(ranks)) + nearest_bytes(extents, wide, rank)

    def searched(
        self, wide: Problem, ranks: Sequence[int], progress: Progress
    ) -> Iterable[Matrices]:
        found = self._grown_model(wide, max(ranks), progress)
        return (pruned(found, rank) for rank in ranks)

    def first(self, problem: Problem, matrices: Matrices) -> Iterate:
        return within(problem, matrices, kernel_dtype(problem))

    def _grown_model(self, problem: Problem, rank: int, progress: Progress) -> Matrices:
        """If the spare components cost next to nothing to drop, they may have doubled strong ones
        and so missed weak ones. Then fresh ones try again, on what is left."""
        kept, cost = [np.empty((length, 0)) for length in problem.extents], 1.0
        for _ in range(rank + 1):
            spare = drawn(problem, self.widest(rank) - kept[0].shape[1], self.rng)
            start = within(problem, beside(kept, spare), kernel_dtype(problem))
            stop = _Levelled(_MOST_SWEEPS, 0, 1 - math.sqrt(cost))
            (state,) = swept(problem, [start], stop, progress, problem.run.layout.threads)
            nearest, lost = _nearest(state.matrices, rank, self.rng)
            before, reached = cost, state.cost + max(lost, 0)
            if reached < cost or not kept[0].size:
                kept, cost = nearest, reached
            gains = gain_of(before, state.cost), gain_of(cost, 0)  # made, and left to make
            if lost > _WASTED * (before - state.cost) or min(gains) < WORTHWHILE:
                break
        return kept


@dataclass(frozen=True)
class _Levelled(Stop):
    """Ends once a sweep gains little beside what the sweeps have gained over ``first_fit``."""

    first_fit: float

    def __call__(self, state: Iterate) -> bool:
        if len(state.history) < _LEAST_SWEEPS:
            return False
        least = _LEVEL * (state.history[-1] - self.first_fit) + state.resolution
        return super().__call__(state) or max(state.changes) < least


def nearest_bytes(extents: Sequence[int], wide: int, rank: int) -> int:
    widths = core_widths([min(length, wide) for length in extents], rank)
    return search_bytes(widths, widths, rank, LeastSquares())


def narrowed(matrices: Matrices, rank: int, rng: np.random.Generator) -> Matrices:
    """The nearest model of that rank, however little of the data this one explains."""
    size = math.sqrt(max(grams_of(matrices).prod(axis=0).sum(), 0)) or 1.0
    first, *rest = _nearest([matrices[0] / size, *matrices[1:]], rank, rng)[0]
    return [first * size, *rest]


def _nearest(matrices: Matrices, rank: int, rng: np.random.Generator) -> tuple[Matrices, float]:
    """A model of that rank, and its squared distance from this one.

    Components that share a column can stand for one together, though none can be dropped alone.
    A search on the model's own core sees through that.
    """
    kept, grams = pruned(matrices, rank), grams_of(matrices)
    widths = core_widths([min(matrix.shape) for matrix in matrices], rank)
    bases, total = [], float(grams.prod(axis=0).sum())
    if total < _LOW_RANK or max(widths) < rank:
        return kept, pruning_loss(matrices, rank)
    if isinstance(matrices[0], BlockMatrix):
        return _nearest_by_roots(matrices, rank, rng)
    for matrix, product, width in zip(matrices, gram_products(grams)[0], widths, strict=True):
        span, inner = np.linalg.qr(matrix.astype(np.float64))
        bases.append(span @ np.linalg.eigh(inner @ product @ inner.T)[1][:, -width:])
    cells = model_cells([basis.T @ matrix for basis, matrix in zip(bases, matrices, strict=True)])
    size = math.sqrt(total)
    core = HeldTensor(cells / size, bases, margin=_MARGIN)
    with task_setting(1):
        found = core.outside(searched(core, rank, rng, [kept[0] / size, *kept[1:]], 2)[0])
    return [found.matrices[0] * size, *found.matrices[1:]], found.cost * total


def _nearest_by_roots(
    matrices: Matrices, rank: int, rng: np.random.Generator
) -> tuple[Matrices, float]:
    """Small matrices with the same Gram matrices stand for the same model, in other bases."""
    roots = []
    for matrix, gram in zip(matrices, grams_of(matrices), strict=True):
        values, vectors = np.linalg.eigh(gram)
        roots.append((vectors * np.sqrt(values.clip(0))).T[-min(matrix.shape) :])
    found, lost = _nearest(roots, rank, rng)
    mixes = (np.linalg.lstsq(*pair, _ROOT_ERROR)[0] for pair in zip(roots, found, strict=True))
    return list(map(np.matmul, matrices, mixes)), lost
