"""The search for the best model of a small tensor in memory: the data itself, or its core."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from slabwise.kernels.gaps import blend_observed
from slabwise.methods.cp.cores import fitted
from slabwise.methods.cp.factors import cancelling_pair, directions
from slabwise.methods.cp.mttkrp.halves import (
    all_mttkrps,
    half_product,
    halves,
    model_cells,
    narrowed_half,
)
from slabwise.methods.cp.starts.algebraic import random_starts, varied_starts
from slabwise.methods.cp.starts.newton import (
    Found,
    Matrices,
    Surface,
    gauss_newton,
    gram_products,
)
from slabwise.methods.cp.starts.trials import beside, shrunk
from slabwise.methods.cp.starts.worth import grams_of, pruned, worths
from slabwise.methods.cp.state import gain_of

TOL = 1e-8  # of the fit
WORTHWHILE = 1e-5  # of the fit: a smaller gain is no reason to search on
CLEAR = 8
_SHARED = 0.998  # a cosine
_RACE = (4, 12)  # starts, and their sweeps
_PROBES = (16, 12)  # rank-1 terms that are fitted to a residual, and their sweeps
_STEPS = 30
_GROWN_STEPS = 10
_LAST_STEPS = 100


def residual_slopes(cells: np.ndarray, norm: float, matrices: Matrices) -> tuple[float, Matrices]:
    """``Slopes``, over the observed cells divided by ``norm``."""
    blend_observed(cells, residual := model_cells(matrices), 1 / norm, -1, 0)
    return float(np.vdot(residual, residual)), all_mttkrps(residual, matrices)


def slopes_of(mttkrps: Matrices, matrices: Matrices, squares: float) -> tuple[float, Matrices]:
    """``Slopes``, from the MTTKRPs of complete data with this squared norm."""
    products = gram_products(grams_of(matrices))[0]
    slopes = [sums - m @ p for sums, m, p in zip(mttkrps, matrices, products, strict=True)]
    return squares - float(np.vdot(mttkrps[0] + slopes[0], matrices[0])), slopes


@dataclass(frozen=True)
class HeldTensor:
    """The data, which may hold NaN, or its core in orthonormal ``bases``.

    ``total`` is the data's squared norm. A model is *clear* if each component is worth ``margin``
    times the residual's best term, so that no swap could help.
    """

    cells: np.ndarray
    bases: Matrices | None = None
    ridge: float = 0.0
    total: float = 1.0
    margin: float = CLEAR

    @functools.cached_property
    def share(self) -> float:
        """Of the cells that are observed."""
        return 1 - np.count_nonzero(np.isnan(self.cells)) / self.cells.size

    @functools.cached_property
    def surface(self) -> Surface:
        """Its caution is about that of a Gaussian prior on the factors."""
        cells, share = self.cells, self.share
        caution = sum(cells.shape) / cells.ndim / cells.size / share
        if share < 1:
            return Surface(functools.partial(residual_slopes, cells, 1), share, self.ridge, caution)
        squares = float(np.vdot(cells, cells))

        def slopes(matrices: Matrices) -> tuple[float, Matrices]:
            return slopes_of(all_mttkrps(cells, matrices), matrices, squares)

        return Surface(slopes, share, self.ridge, caution, max(self.total - squares, 0))

    def inside(self, matrices: Matrices) -> Matrices:
        """The nearest model in the bases."""
        return list(map(np.matmul, (b.T for b in self.bases), matrices)) if self.bases else matrices

    def outside(self, found: Found) -> Found:
        """A model of the core, as one of the data."""
        return found._replace(matrices=list(map(np.matmul, self.bases or [], found.matrices)))

    def descended(self, start: Found, n_steps: int = _STEPS) -> Found:
        """Far enough to compare one minimum with another."""
        return gauss_newton(self.surface, start, n_steps, WORTHWHILE / 30)

    def finished(self, start: Found) -> Found:
        """Under a ridge, a weak component may have a minimum of its own that is worse than 0."""
        surface = self.surface._replace(caution=0)
        best = gauss_newton(surface, start, _LAST_STEPS, TOL)
        sizes = grams_of(best.matrices).prod(axis=0).diagonal()
        for size in np.sort(sizes) if self.ridge else ():
            fewer = Found([matrix * (sizes > size) for matrix in best.matrices])
            if (trial := gauss_newton(surface, fewer, _LAST_STEPS, TOL)).cost > best.cost + TOL:
                break
            best = trial
        return best

    def seen(self, matrices: Matrices) -> Matrices:
        """With the components that lie mostly in the gaps ``shrunk``."""
        if self.share == 1:
            return matrices
        squares = [np.square(directions(matrix)) for matrix in matrices]
        hidden = (all_mttkrps(np.isnan(self.cells).astype(float), squares)[0] * squares[0]).sum(0)
        return shrunk(matrices, np.maximum(1 - hidden, 1e-12) / self.share)

    def missed(self, found: Found, rng: np.random.Generator) -> tuple[Matrices, float]:
        """Distinct rank-1 terms that fit the residual, the best first, and what that one gains."""
        residual, share = self.cells - model_cells(found.matrices), self.share
        np.nan_to_num(residual, copy=False)
        terms = [rng.standard_normal((length, _PROBES[0])) for length in residual.shape]
        # A term on a few cells is found only from one of them.
        count = min(_PROBES[0] // 2, residual.size)
        peaks = np.argpartition(np.abs(residual), -count, axis=None)[-count:]
        for term, rows in zip(terms, np.unravel_index(np.sort(peaks), residual.shape), strict=True):
            term[rows, np.arange(count)] += 10 * math.sqrt(len(term))
        for read in halves(residual.shape) * _PROBES[1]:
            half = half_product(residual, terms, read)
            for axis in read.targets:
                terms[axis] = directions(sums := narrowed_half(half, terms, read, axis))
        sizes = np.linalg.norm(sums, axis=0)
        order = np.argsort(-sizes)
        alike = np.abs(grams_of([term[:, order] for term in terms]).prod(axis=0)) > 0.5
        chosen = order[~np.tril(alike, -1).any(axis=1)]
        terms[0] = terms[0] * sizes / share
        return [term[:, chosen] for term in terms], sizes.max() ** 2 / share


def raced(core: HeldTensor, rank: int, rng: np.random.Generator, varied: bool = True) -> Found:
    """The best of a few starts after a few sweeps, taken to its end. ``core`` has no gaps."""
    size = float(np.linalg.norm(core.cells)) or 1.0
    x, (count, n_sweeps) = core.cells / size, _RACE
    starts = varied_starts(x, rank, count, rng) if varied else random_starts(x.shape, rank, 1, rng)
    fits = fitted(x[None], starts, n_sweeps)
    weights = np.linalg.norm(fits.factors[-1], axis=1)
    sizes = x.ndim * (weights ** (2 / x.ndim)).sum(axis=1)
    chosen = (fits.errors * (1 + core.surface.caution * sizes)).argmin()
    first, *rest = (factor[chosen] for factor in fits.factors)
    return core.descended(Found([first * size, *rest]))


def improved(
    tensor: HeldTensor, best: Found, rng: np.random.Generator, patience: int
) -> tuple[Found, bool]:
    """Swap weak components for terms of the residual, until that has failed ``patience`` times.

    It also ends, and says so, once the model is clear.
    """
    rank, failures = best.matrices[0].shape[1], 0
    for _ in range(rank + 2 * patience):
        terms, gain = tensor.missed(best, rng)
        if _is_clear(tensor, best, gain):
            return best, True
        count = min(1 + rank // 6 + failures, terms[0].shape[1])
        grown = Found(beside(best.matrices, [term[:, :count] for term in terms]))
        grown = tensor.descended(grown, _GROWN_STEPS)
        trial = tensor.descended(Found(pruned(tensor.seen(grown.matrices), rank)))
        failures = 0 if gain_of(best.cost, trial.cost) > WORTHWHILE else failures + 1
        best = min(best, trial, key=lambda found: found.cost)
        if failures >= patience:
            break
    return best, False


def _is_clear(tensor: HeldTensor, found: Found, gain: float) -> bool:
    if gain_of(found.cost, 0) < WORTHWHILE / 10:
        return True
    matrices = tensor.seen(found.matrices)
    weakest = tensor.share * worths(grams_of(matrices))[0].min()
    weights = np.prod([np.linalg.norm(matrix, axis=0) for matrix in matrices], axis=0)
    units = list(map(directions, matrices))
    # Components that share a column can turn within their plane, and so seem worth more.
    shared = any(np.abs(np.triu(u.T @ u, 1)).max() > _SHARED for u in units if len(u) > 2)
    return bool(weakest > tensor.margin * gain) and not (shared or cancelling_pair(weights, units))


def searched(
    core: HeldTensor, rank: int, rng: np.random.Generator, known: Matrices | None, patience: int
) -> tuple[Found, bool]:
    """The best model of a core, and whether it is clear. It goes on from a ``known`` one."""
    best = raced(core, rank, rng) if known is None else core.descended(Found(core.inside(known)))
    best, clear = improved(core, best, rng, 1)
    for _ in range(patience - 1):
        if not clear and gain_of(best.cost, (fresh := raced(core, rank, rng)).cost) > WORTHWHILE:
            best, clear = improved(core, fresh, rng, 1)
    return best, clear
