"""``parafac2``."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_flag, check_random_state, check_tolerance
from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, warn
from slabwise.methods.compress.cores import EXTRA_COLUMNS
from slabwise.methods.cp.constraints.base import Constraint, Free
from slabwise.methods.cp.constraints.sets import NonNegative
from slabwise.methods.cp.factors import as_factor
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.methods.parafac2.model import Parafac2Model
from slabwise.methods.parafac2.race import advanced, normal_form, winner
from slabwise.methods.parafac2.slices import StandIns, gram_roots, projections, stacked, stand_ins
from slabwise.methods.parafac2.sweeps import run_bytes, runs, sweep_of
from slabwise.readers.ragged import open_ragged
from slabwise.store.joined import some_slices
from slabwise.store.sources import Source

_POWER_STEPS = 3


def parafac2(
    slices: Any,
    rank: int,
    *,
    slice_mode: int | str | None = None,
    non_negative: bool = False,
    n_starts: int = 6,
    n_iter_max: int = 2000,
    tol: float = 1e-8,
    random_state: Any = 0,
    engine: Engine | None = None,
    **reading: Any,
) -> Parafac2Model:
    """Fit PARAFAC2 to matrices that share their columns, in at most 3 reads.

    Slice k is close to ``B_k diag(weights * A[k]) Cᵀ``. Each has its own profiles ``B_k``, which
    may differ in length or be shifted, so long as ``B_kᵀ B_k`` is the same for all.

    Parameters
    ----------
    slices : list, dict or iterator of matrices; pattern or list of files; or three-way tensor
        Dense or sparse. A dict's keys and the files' names label the slices. Labelled columns are
        matched by label. Rows of NaN at the end of a slice are padding.
    rank : int
        At most the count of columns, and of each slice's rows.
    slice_mode : int or str, optional
        The mode along which a tensor is cut, by default 0. The last of the others is the columns.
    non_negative : bool
        Keep A and C at 0 or more. The profiles are always free.
    n_starts : int
        The first is from singular vectors, and the others are random. The best goes on to the end.
    n_iter_max : int
    tol : float
        Stop when a sweep changes the fit by less than this.
    random_state : int, numpy.random.Generator or None
    engine : Engine, optional
    **reading
        For files: ``variable``, ``sep``, ``header``, ``decimal`` and ``encoding``, as in `ingest`.

    Returns
    -------
    Parafac2Model

    Examples
    --------
    >>> runs = [np.outer(np.hanning(n), [1, 2, 2]) for n in (5, 8, 6)]
    >>> model = sw.parafac2(runs, 1)
    >>> round(model.fit, 6), model.B(1).shape, model.C[:, 0].round(3)
    (1.0, (8, 1), array([0.333, 0.667, 0.667]))
    """
    rank, n_starts = check_count("rank", rank), check_count("n_starts", n_starts)
    stop = Stop(check_count("n_iter_max", n_iter_max), check_tolerance("tol", tol))
    rng = check_random_state(random_state)
    non_negative = check_flag("non_negative", non_negative)
    if unknown := reading.keys() - {"variable", "sep", "header", "decimal", "encoding"}:
        raise TypeError(f"parafac2() got an unexpected keyword argument {min(unknown)!r}")
    shared = NonNegative() if non_negative else Free()
    with open_session(engine) as session:
        data = open_ragged(slices, slice_mode, session, **reading)
        if data.shape[0] < 2:
            raise InputError("There is only one slice, and PARAFAC2 needs two or more. Give more.")
        if rank > data.shape[2]:
            raise InputError(
                f"The rank is {rank}, but the slices have only {data.shape[2]} columns. Lower it."
            )
        found = stand_ins(data, rank, session, rng)
        search = _Search(found, rank, [shared, Free(), shared], session)
        best, history = search.best(n_starts, stop, rng)
        weights, (a, h, c) = normal_form(best.matrices)
        stack, fit = projections(data, found, [a * weights, h, c], session)
    model = Parafac2Model(
        weights=weights * found.norm,
        A=a,
        C=c,
        H=h,
        projections=stack,
        offsets=np.append(0, found.lengths.cumsum()),
        fit=fit,
        history=history,
        converged=stop.has_converged(best),
        n_reads=data.n_reads + 2,
        non_negative=non_negative,
        mode_names=data.mode_names,
        labels=data.labels,
        preprocessing=data.preprocessing,
        transform=data.transform,
    )
    if stop.tol and not model.converged:
        warn(f"The fit had not converged after {model.n_iter} sweeps. Raise n_iter_max, or tol.")
    for doubt in model.doubts:
        warn(doubt)
    return model


@dataclass(frozen=True)
class _Search:
    """The starts race on the slices as seen in a few leading columns. The winner then sees all."""

    found: StandIns
    rank: int
    constraints: Sequence[Constraint]
    session: Session

    @property
    def _spared(self) -> int:
        """Half for slices that were copied from an iterator, and half for narrowed stand-ins."""
        return 0 if self.session.on_cluster else self.session.memory // 4

    def best(self, n_starts: int, stop: Stop, rng: Any) -> tuple[Iterate, list[float]]:
        source = self.found.source
        basis = self._basis(min(self.rank + EXTRA_COLUMNS, source.extents[2]), rng)
        states = [self._start(basis, rng if n else None) for n in range(n_starts)]
        if basis.shape[1] == source.extents[2]:
            best = self._race(source, None, states, stop)
            return best, list(best.history)
        early = replace(stop, n_iter_max=9 * stop.n_iter_max // 10)
        first = self._race(self._narrowed(basis), basis, states, early)
        rest = replace(stop, n_iter_max=stop.n_iter_max - len(first.history))
        best = self._race(source, None, [Iterate(first.factors, self.rank)], rest, is_polish=True)
        return best, [*first.history, *best.history]

    def _race(
        self,
        source: Source,
        basis: np.ndarray | None,
        states: list[Iterate],
        stop: Stop,
        is_polish: bool = False,
    ) -> Iterate:
        loss, session, rank = LeastSquares(), self.session, self.rank
        held = 3 * sum(factor.matrix.nbytes for state in states for factor in state.factors)
        held += self._spared // 2
        held += self.found.source.held_bytes * (source is not self.found.source)
        choices = [loss.columns((rank,) * n) for n in (len(states), 1)]
        sweeps = [sweep_of(source, self.found.norm, basis, rank, own, held) for own in choices]
        layout = session.plan(source, sweeps, f"PARAFAC2 at rank {rank}")
        extents = tuple(len(factor.matrix) for factor in states[0].factors)
        with session.open(layout) as run, session.progress("PARAFAC2", None) as bar:
            problem = Problem(run, layout.chosen, extents, source.n_cells, loss, self.constraints)
            if is_polish:
                return advanced(problem, states[0], stop, bar)
            return winner(problem, states, stop, bar, int(self.found.lengths.sum()) * extents[2])

    def _start(self, basis: np.ndarray, rng: np.random.Generator | None) -> Iterate:
        rank, count = self.rank, self.found.source.extents[0]
        a, c = np.ones((count, rank)), basis[:, :rank].copy()
        if rng is not None:
            c = c @ np.linalg.qr(rng.standard_normal((rank, rank))).Q
        matrices = [a / np.sqrt(count * rank), np.eye(rank), self.constraints[2].start(c)]
        return Iterate(list(map(as_factor, matrices)), rank)

    def _pass(self, fold: Any, merge: Any, width: int, result: int) -> Pass:
        source = self.found.source

        def memory(size: SlabSize) -> Memory:
            shared = 8 * 5 * source.extents[2] * width + self._spared
            return Memory(shared, result, run_bytes(source, size, width))

        return Pass(fold, merge, memory, whole_slices=True)

    def _basis(self, width: int, rng: np.random.Generator) -> np.ndarray:
        """The leading eigenvectors of ``Σ X_kᵀ X_k``, by subspace iteration."""
        source, session = self.found.source, self.session
        image = rng.standard_normal((source.extents[2], width))
        a_pass = self._pass(power_step, np.add, width, image.nbytes)
        with session.open(session.plan(source, [a_pass], "The start of PARAFAC2")) as run:
            for _ in range(1 if width == len(image) else _POWER_STEPS):
                image = run.reduce(a_pass, np.linalg.qr(image).Q, self.found.norm)
        return np.linalg.svd(image, full_matrices=False).U

    def _narrowed(self, basis: np.ndarray) -> Source:
        """Stand-ins for the slices times ``basis``, made a window of slices at a time."""
        source, session, width = self.found.source, self.session, basis.shape[1]
        count, step = source.extents[0], max(session.memory // (64 * 8 * width**2), 1)
        a_pass = self._pass(narrowed_slabs, operator.add, width, 8 * min(step, count) * width**2)

        def windows() -> Iterator[np.ndarray]:
            for start in range(0, count, step):
                own = range(start, min(start + step, count))
                part = source if len(own) == count else some_slices(source, own)
                yield from session.reduce(part, a_pass, basis, self.found.norm, what="Narrowing")

        return stacked(windows(), (count, width, width), session)


def power_step(slabs: Iterator[Any], basis: np.ndarray, norm: float) -> np.ndarray:
    image, unit = np.zeros(basis.shape), basis / norm
    for run in runs(slabs, basis.shape[1]):
        run.add_back(run.times(unit), image)
    return image / norm


def narrowed_slabs(slabs: Iterator[Any], basis: np.ndarray, norm: float) -> list[np.ndarray]:
    unit = basis / norm
    return [norm * gram_roots(run.grams(run.times(unit))) for run in runs(slabs, basis.shape[1])]
