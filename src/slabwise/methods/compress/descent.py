"""Tucker with gaps or with bounds, by preconditioned L-BFGS. One read gives the whole gradient.

Axes are in storage order, and models are of the data over its norm. The misfit is ``‖X - M‖² / 2``
over the observed cells. Its gradient is the core and the ranges of ``M - X``, as `subspaces` has
them, with the model's factors as the bases and its core as the guide.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.errors import warn
from slabwise.kernels.chains import chain
from slabwise.kernels.survey import Survey, survey
from slabwise.lookup import labels_text
from slabwise.methods.compress import dense_blocks
from slabwise.methods.compress.networks import Tucker
from slabwise.methods.compress.non_negative import nearest_non_negative, sweep_bytes, unit_columns
from slabwise.methods.compress.passes import Sums
from slabwise.methods.compress.residuals import slice_residuals
from slabwise.methods.compress.sparse_trees import TREE_ENTRIES, entry_runs
from slabwise.methods.compress.subspaces import Subspaces, oversampled, range_slabs, subspace_pass
from slabwise.methods.surveying import checked_norm, survey_of
from slabwise.readers.describing import refuse_infinite
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab, DenseSource, Source

_MOST_STEPS = 500
_STAGE_STEPS = 8
_MEMORY = 8  # the steps that L-BFGS remembers
_SKETCH_READS = 4
_BLOCK_CELLS = 1 << 19
_NOTHING = 1e-12  # of an energy of 1
_RUNAWAY = 5  # times the data's typical size, in the gaps


class Request(NamedTuple):
    """What is asked of a fit at given ranks."""

    ranks: Sequence[int]
    non_negative: bool
    unlisted: bool
    n_iter_max: int
    tol: float
    rng: np.random.Generator


class TuckerFit(NamedTuple):
    model: Tucker
    history: list[float]
    converged: bool


def by_descent(source: Source, request: Request, session: Session, what: str) -> TuckerFit:
    found, ranks = survey_of(source, session), request.ranks
    refuse_infinite(found.infinite)
    norm, n_cells = checked_norm(found), math.prod(source.shape)
    seen = (source.n_cells if request.unlisted else n_cells - found.n_missing) / n_cells
    widths = oversampled(source.extents, ranks, 10)
    size = math.prod(ranks) + sum(map(math.prod, zip(ranks, source.extents, strict=True)))
    held = 8 * (2 * _MEMORY + 10) * size + request.non_negative * sweep_bytes(ranks)
    a_pass = subspace_pass(source, widths, held)
    layout = session.plan(source, [a_pass if seen == 1 else _of_residuals(a_pass, source)], what)
    with session.open(layout) as run, session.progress("Tucker", None) as progress:
        misfit = (_Whole if seen == 1 else _Gaps)(run, progress, norm, seen, widths, request.rng)
        model = misfit.start(ranks)
        if request.non_negative:
            model = nearest_non_negative(model, ranks, request.rng)
        n_steps = request.n_iter_max or _MOST_STEPS
        model, history, converged = _descend(
            misfit, model, n_steps, request.tol, request.non_negative
        )
    if not converged and request.tol:
        warn(f"{what} had not converged after {n_steps} steps. Raise n_iter_max, or tol.")
    energy = float(np.vdot(chain(model.core, model.grams()), model.core))
    if seen < 1 and (excess := math.sqrt(max(energy - 1, 0) * seen / (1 - seen))) > _RUNAWAY:
        warn(
            f"The model is {excess:.3g} times as large in the gaps as the data is elsewhere, so "
            "the observed cells do not pin it down. Lower the ranks."
        )
    core, factors = unit_columns(model) if request.non_negative else model.orthonormal()
    model = Tucker(core * norm, factors)
    if request.non_negative and energy < _NOTHING:
        warn("The model is 0, as the data has no positive part to fit. Negate the data.")
    elif seen < 1:
        _warn_of_empty_slices(model, source, "unlisted" if request.unlisted else "nan", session)
    return TuckerFit(model, history, converged)


def _warn_of_empty_slices(model: Tucker, source: Source, missing: str, session: Session) -> None:
    """Only a mode whose factor has a row of zeros takes a read, to count the observed cells."""
    back = np.argsort(source.modes)
    model = Tucker(model.core.transpose(back), [model.factors[axis] for axis in back])
    for mode, factor in enumerate(model.factors):
        if np.square(factor).sum(axis=1).min() < _NOTHING:
            counts = slice_residuals(model, source, mode, missing, session)["n_observed"]
            if len(empty := np.flatnonzero(counts == 0)):
                warn(
                    f"Mode {mode} has no observed cell at the index {labels_text(empty)}, so the "
                    "model is 0 there. Leave such slices out.",
                    UserWarning,
                )


@dataclass(frozen=True)
class _Whole:
    """The misfit to data with no gaps. ``seen`` is the share of the cells that are observed."""

    run: Run
    progress: Progress
    norm: float
    seen: float
    widths: tuple[int, ...]
    rng: np.random.Generator

    def start(self, ranks: Sequence[int]) -> Tucker:
        """An unbounded model, of these ranks or more."""
        return self._sketch(self.widths, _SKETCH_READS)

    def __call__(self, model: Tucker) -> tuple[float, Tucker]:
        """The misfit and its gradient."""
        (core, ranges), _ = self._read(model)
        grams = model.grams()
        slope = chain(model.core, grams) - core
        slopes = [f @ model.curvature(n, grams) - ranges[n] for n, f in enumerate(model.factors)]
        return max(1 + float(np.vdot(slope - core, model.core)), 0) / 2, Tucker(slope, slopes)

    def _read(self, model: Tucker, *more: Tucker) -> tuple[Tucker, float]:
        bases, guide = list(map(np.ascontiguousarray, model.factors)), model.core.copy()
        sums = self.run.reduce(self.run.layout.chosen, bases, guide, None, *more)
        self.progress.advance(1)
        core, *ranges = (array / self.norm for array in sums.arrays)
        ranges = [own[:, :rank] for own, rank in zip(ranges, core.shape, strict=True)]
        return Tucker(core, ranges), sums.survey.norm / self.norm

    def _sketch(self, widths: tuple[int, ...], n_reads: int, *more: Tucker) -> Tucker:
        spaces = Subspaces(self.run, widths, self.rng, self.norm)
        spaces.read(self.progress, *more)
        for _ in range(0 if spaces.is_whole else n_reads - 1):
            spaces.step()
            spaces.read(self.progress, *more)
        return Tucker(spaces.core, spaces.bases)


class _Gaps(_Whole):
    """The misfit over the observed cells."""

    def start(self, ranks: Sequence[int]) -> Tucker:
        """The ranks double from 1, as strong components would hide weak ones behind the gaps."""
        extents = self.run.layout.source.extents
        model = Tucker(np.zeros([1] * len(ranks)), [np.zeros((n, 1)) for n in extents])
        for doublings in range((max(ranks) - 1).bit_length() + 1):
            own = [min(rank, 1 << doublings) for rank in ranks]
            widths = tuple(min(rank + 5, n) for rank, n in zip(own, self.widths, strict=True))
            rest = self._sketch(widths, _SKETCH_READS - 1, self._in_units(model))
            model = _sum(model, rest._replace(core=rest.core / self.seen)).orthonormal(own)
            model = _descend(self, model, _STAGE_STEPS, 1e-4, False).model
        return model

    def __call__(self, model: Tucker) -> tuple[float, Tucker]:
        (core, ranges), error = self._read(model, self._in_units(model))
        return error**2 / 2, Tucker(-core, [-own for own in ranges])

    def _in_units(self, model: Tucker) -> Tucker:
        return model._replace(core=model.core * self.norm)


def _sum(a: Tucker, b: Tucker) -> Tucker:
    core = np.pad(a.core, [(0, n) for n in b.core.shape])
    core[tuple(slice(n, None) for n in a.core.shape)] = b.core
    return Tucker(core, list(map(np.hstack, zip(a.factors, b.factors, strict=True))))


def _of_residuals(a_pass: Pass[Sums], source: Source) -> Pass[Sums]:
    def memory(size: SlabSize) -> Memory:
        needs, is_dense = a_pass.memory(size), isinstance(source, DenseSource)
        cells = 5 * min(size.cells, _BLOCK_CELLS) if is_dense else 2 * size.cells + (1 << 20)
        return needs._replace(scratch=needs.scratch + 8 * cells)

    seconds = 3 * a_pass.seconds_per_cell
    return replace(a_pass, fold=residual_ranges, memory=memory, seconds_per_cell=seconds)


def residual_ranges(
    slabs: Iterator[Any], bases: list[np.ndarray], guide: np.ndarray, _: None, model: Tucker
) -> Sums:
    """``range_slabs`` of ``X - model`` with zeros in the gaps. The survey has its norm."""
    norms = []

    def residuals() -> Iterator[Any]:
        for slab in slabs:
            if isinstance(slab, DenseSlab):
                for box, cells in dense_blocks.blocks([slab], _BLOCK_CELLS):
                    errors = np.where(np.isnan(cells), 0, cells - model.cells(box))
                    norms.append(_norm(errors))
                    yield DenseSlab(box, errors)
            elif len(slab.values):
                runs = entry_runs(slab, TREE_ENTRIES)
                errors = np.concatenate([own - model.entries(indices) for indices, own in runs])
                norms.append(_norm(errors))
                yield slab._replace(values=errors)

    return Sums(range_slabs(residuals(), bases, guide, None).arrays, Survey(math.hypot(*norms)))


def _norm(cells: np.ndarray) -> float:
    """At any scale. It is infinite if a cell is not finite."""
    found = survey(cells, boxes.whole(cells.shape), range(cells.ndim))
    return math.inf if found.n_missing or found.infinite else found.norm


def _flat(model: Tucker) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.arrays])


def _shaped(vector: np.ndarray, like: Tucker) -> Tucker:
    parts = np.split(vector, np.cumsum([factor.size for factor in like.factors]))
    *factors, core = (part.reshape(a.shape) for part, a in zip(parts, like.arrays, strict=True))
    return Tucker(core, factors)


def _preconditioner(model: Tucker, is_bounded: bool) -> Callable[[np.ndarray], np.ndarray]:
    """The inverse of each array's own Hessian with no gaps: under bounds, of its diagonal."""

    def inverse(gram: np.ndarray) -> np.ndarray:
        gram = np.diag(gram.diagonal()) if is_bounded else gram
        return np.linalg.inv(gram + 1e-12 * (gram.trace() or 1) * np.eye(len(gram)))

    grams = model.grams()
    of_core = list(map(inverse, grams))
    of_factors = [inverse(model.curvature(axis, grams)) for axis in range(len(grams))]

    def apply(vector: np.ndarray) -> np.ndarray:
        core, factors = _shaped(vector, model)
        return _flat(Tucker(chain(core, of_core), list(map(np.matmul, factors, of_factors))))

    return apply


def _newton_step(slope: np.ndarray, pairs: deque, guess: Callable, first: float) -> np.ndarray:
    """The two loops of L-BFGS over ``pairs`` of a step and the change of slope that it made."""
    step, shares = -slope, []
    for s, y in reversed(pairs):
        shares.append(s @ step / (s @ y))
        step = step - shares[-1] * y
    if pairs:
        s, y = pairs[-1]
        first = s @ y / (y @ guess(y))
    step = first * guess(step)
    for s, y in pairs:
        step += (shares.pop() - y @ step / (s @ y)) * s
    return step


def _descend(
    misfit: _Whole, model: Tucker, n_steps: int, tol: float, is_bounded: bool
) -> TuckerFit:
    """No step lowers the fit. Entries that rest on their bound are left out of it."""
    value, gradient = misfit(model)
    x, slope, history = _flat(model), _flat(gradient), [1 - math.sqrt(2 * value)]
    pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    for _ in range(n_steps):
        free = (x > 0) | (slope < 0) if is_bounded else 1.0
        guess, first = _preconditioner(model, is_bounded), 1 / (misfit.seen * len(model.arrays))
        step = free * _newton_step(free * slope, pairs, guess, first)
        for shrinks in range(12):
            moved = np.maximum(x + step / 4**shrinks, 0 if is_bounded else -np.inf)
            new_value, gradient = misfit(_shaped(moved, model))
            if new_value < value:
                break
        else:  # rounding has the last word
            return TuckerFit(model, history, True)
        if (s := moved - x) @ (y := free * (_flat(gradient) - slope)) > 0:
            pairs.append((s, y))
        x, value, slope, model = moved, new_value, _flat(gradient), _shaped(moved, model)
        history.append(1 - math.sqrt(2 * value))
        misfit.progress.show(f"fit {history[-1]:.6f}")
        if len(history) > 3 and history[-1] - history[-4] < 3 * tol:
            return TuckerFit(model, history, True)
    return TuckerFit(model, history, False)
