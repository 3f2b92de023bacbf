"""The core consistency of several models at once (Bro and Kiers, 2003).

The core is found in orthonormal bases of the factors. For complete data it is then a compression.
Over observed cells alone it takes conjugate gradients, with a read for each step.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.kernels.chains import chain
from slabwise.methods.compress.dense_blocks import block_cells, block_extents, blocks
from slabwise.methods.compress.networks import Tucker
from slabwise.methods.compress.passes import add_arrays, core_pass, own_rows, pieces
from slabwise.methods.compress.sparse_trees import entry_runs
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import surveyed
from slabwise.store.boxes import whole
from slabwise.store.sources import DenseSlab, DenseSource, Source

_MOST_READS = 60
_SETTLED = 1e-5  # of the first gradient
_ROUNDING = 1e-13
_RUN_ENTRIES = 1 << 15


class Spanned(NamedTuple):
    """A model with its weights spread evenly, as ``bases[n] @ small[n]`` for each axis."""

    bases: list[np.ndarray]
    small: list[np.ndarray]

    @classmethod
    def of(cls, weights: np.ndarray, factors: Sequence[np.ndarray]) -> "Spanned":
        bases, small = [], []
        for factor in factors:
            left, values, right = np.linalg.svd(factor * weights ** (1 / len(factors)), False)
            kept = values > 1e-15 * values[0]
            bases.append(np.ascontiguousarray(left * kept))
            small.append((values * kept)[:, None] * right)
        return cls(bases, small)

    @property
    def own_core(self) -> np.ndarray:
        model = Kruskal(np.ones(self.small[0].shape[1]), self.small)
        return model.cells(whole(model.shape))

    def consistency(self, core: np.ndarray) -> float:
        core = chain(core, [np.linalg.pinv(matrix).T for matrix in self.small])
        core[np.diag_indices(len(core), core.ndim)] -= 1
        return 100 * (1 - float(np.vdot(core, core)) / len(core))


class CoreRead(NamedTuple):
    """Asks for ``share * X`` less the Tucker model of ``core``, compressed by ``bases``.

    With a ``core``, only observed cells count.
    """

    bases: list[np.ndarray]
    share: float
    core: np.ndarray | None = None


def _consistency_pass(source: Source, ranks: Sequence[int]) -> Pass[list[np.ndarray]]:
    """A compression, with room for the models and for their values at observed cells."""
    extents, rank = source.extents, max(ranks)
    models = 2 * sum(extents) * sum(ranks) + 4 * max(extents) * rank
    shapes = {(rank,) * len(extents): 1 for rank in ranks}
    held = Memory(8 * (models + 6 * sum(map(math.prod, shapes))))
    compression = core_pass(model_cores, add_arrays, source, shapes, held)

    def memory(size: SlabSize) -> Memory:
        needs, errors = compression.memory(size), 8 * (size.cells + 24 * _RUN_ENTRIES)
        if isinstance(source, DenseSource):
            errors = 25 * math.prod(block_extents(size.extents, block_cells(shapes)))
        return needs._replace(scratch=needs.scratch + errors)

    return replace(compression, memory=memory)


class CoreFinder:
    """Making it plans the read, so what cannot fit the budget is refused at once."""

    def __init__(
        self, source: Source, ranks: Sequence[int], missing: str, session: Session
    ) -> None:
        self._source, self._missing, self._session = source, missing, session
        what = f"The core consistency at rank {max(ranks)}"
        self._layout = session.plan(source, [_consistency_pass(source, ranks)], what)

    def consistencies(self, models: Sequence[Any]) -> list[float]:
        """Each model is a pair: weights of 0 or more, and unit columns for each mode."""
        source, session = self._source, self._session
        unit = max(float(weights.max()) for weights, _ in models) or 1.0
        spans = [Spanned.of(w / unit, [factors[n] for n in source.modes]) for w, factors in models]
        with session.open(self._layout) as run, session.progress("Core consistency", None) as bar:

            def read(asked: list[CoreRead]) -> list[np.ndarray]:
                return run.reduce(self._layout.chosen, asked, progress=bar)

            if not (gaps := has_gaps(source, self._missing, source.survey)):
                cores = [core / unit for core in read([CoreRead(s.bases, 1.0) for s in spans])]
                if not _are_finite(cores):
                    gaps = has_gaps(source, self._missing, surveyed(source, run))
            if gaps:
                cores = _side_by_side([_descent(span, 1 / unit) for span in spans], read)
        if not _are_finite(cores):
            raise InputError("The data is too far from the model's scale. Check its units.")
        return [span.consistency(core) for span, core in zip(spans, cores, strict=True)]


def _are_finite(cores: list[np.ndarray]) -> bool:
    return all(np.isfinite(core).all() for core in cores)


Descent = Generator[CoreRead, np.ndarray, np.ndarray]


def _descent(span: Spanned, share: float) -> Descent:
    """Conjugate gradients from the model's own core, which stays where no cell speaks."""
    core = span.own_core
    direction = slope = yield CoreRead(span.bases, share, core)
    squares = np.vdot(slope, slope)
    enough = max(_SETTLED**2 * squares, _ROUNDING**2 * np.vdot(core, core))
    for _ in range(_MOST_READS - 1):
        if squares <= enough:
            break
        change = yield CoreRead(span.bases, 0.0, direction)
        step = -float(squares) / np.vdot(direction, change)
        core, slope = core + step * direction, slope + step * change
        before, squares = squares, np.vdot(slope, slope)
        direction = slope + squares / before * direction
    return core


def _side_by_side(
    descents: list[Descent], read: Callable[[list[CoreRead]], list[np.ndarray]]
) -> list[np.ndarray]:
    """Run them to their ends. Those that still run share each read."""
    asked, cores = dict(enumerate(map(next, descents))), {}
    while asked:
        for n, answer in zip(list(asked), read(list(asked.values())), strict=True):
            try:
                asked[n] = descents[n].send(answer)
            except StopIteration as end:
                cores[n] = end.value
                del asked[n]
    return [cores[n] for n in range(len(descents))]


def model_cores(slabs: Iterator[Any], asked: list[CoreRead]) -> list[np.ndarray]:
    cores = [np.zeros([basis.shape[1] for basis in each.bases]) for each in asked]
    shapes = {core.shape: 1 for core in cores}
    if asked[0].core is None:
        for piece in pieces(slabs, shapes):
            for each, core in zip(asked, cores, strict=True):
                piece.add_core(own_rows(piece, each.bases), core)
        return cores
    for slab in slabs:
        for each, core in zip(asked, cores, strict=True):
            for piece in pieces(_errors(slab, each, block_cells(shapes)), shapes):
                piece.add_core(own_rows(piece, each.bases), core)
    return cores


def _errors(slab: Any, asked: CoreRead, most_cells: int) -> Iterator[Any]:
    assert asked.core is not None
    model = Tucker(asked.core, asked.bases)
    if isinstance(slab, DenseSlab):
        for box, cells in blocks([slab], most_cells):
            errors = asked.share * cells
            errors -= model.cells(box)
            np.copyto(errors, 0, where=np.isnan(cells))
            yield DenseSlab(box, errors)
    elif len(slab.values):
        runs = entry_runs(slab, _RUN_ENTRIES)
        parts = [asked.share * values - model.entries(indices) for indices, values in runs]
        yield slab._replace(values=np.concatenate(parts))
