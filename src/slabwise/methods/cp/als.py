"""Alternating least squares: the start, the loop of sweeps, and the end."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.jobs import Job
from slabwise.engine.progress import Progress
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.kernels.rows import padded, padded_width
from slabwise.methods.checkpointing import checkpointed
from slabwise.methods.cp.checkpoint import Checkpoint
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.schemes import sweep_schemes, update_order
from slabwise.methods.cp.starts import Start, as_factor
from slabwise.methods.cp.state import State
from slabwise.methods.cp.steps import Setup, Step
from slabwise.methods.cp.svd import SvdWay, singular_start
from slabwise.methods.cp.sweep import fit_of, one_mttkrp, sweep
from slabwise.methods.cp.update import Factor, LeastSquares
from slabwise.methods.plan import Plan, make_plan
from slabwise.methods.surveying import finite_norm, refuse_non_finite
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source

_FLOAT64 = np.dtype(np.float64)


def kernel_dtype(source: Source, norm: float) -> np.dtype:
    """float32 for float32 data, unless products of it could leave float32's range."""
    single = source.dtype.kind == "f" and source.dtype.itemsize == 4
    safe = 1e-8 < norm < 1e20 and math.prod(source.shape) < 2**64
    return np.dtype(np.float32 if single and safe else np.float64)


def checked_norm(source: Source, job: Job) -> float:
    norm = finite_norm(source, job)
    if norm == 0:
        raise InputError("The tensor is all zeros, so there is nothing to fit. Check the data.")
    if not 1e-290 < norm < 1e300:
        raise InputError(f"The data's norm, {norm:.1e}, is at the edge of float64. Rescale it.")
    return norm


class Fitter:
    """One fit. Making it plans the job, so what cannot fit the budget is refused at once."""

    def __init__(self, data: Opened, rank: int, start: Start, session: Session) -> None:
        self._data, self._rank, self._start, self._session = data, rank, start, session
        self._source = source = data.source
        if source.survey is not None:
            refuse_non_finite(source.survey)
        jobs: dict[str, Any] = {f"CP at rank {rank}": sweep_schemes(source, padded_width(rank))}
        if start.name == "svd":
            jobs[f'CP at rank {rank} with init="svd"'] = [SvdWay(source, rank)]
        self._layout, *self._svd_layouts = session.plan_all(source, jobs)

    def plan(self) -> Plan:
        placeholders = [None] * len(self._source.shape)
        plan = make_plan(
            self._layout, sweep, placeholders, self._layout.way, self._setup(1.0, _FLOAT64)
        )
        peaks = [layout.peak_memory for layout in (self._layout, *self._svd_layouts)]
        return replace(plan, peak_memory=max(peaks))

    def fit(
        self,
        n_iter_max: int,
        tol: float,
        checkpoint: Checkpoint | None,
        callback: Callable[[CPModel], Any] | None,
    ) -> CPModel:
        session = self._session
        with (
            session.job(self._source, self._layout) as job,
            checkpointed(checkpoint.write if checkpoint else None) as offer,
            session.progress("CP", n_iter_max) as progress,
        ):
            state = self._first_state(job, checkpoint)
            progress.advance(len(state.history))
            while len(state.history) < n_iter_max and not state.has_converged(tol):
                if state.needs_float64(tol):
                    state = self._in_float64(job, state)
                state = self._swept(job, state, progress)
                offer(state)
                if callback is not None and callback(self._model(state, state.has_converged(tol))):
                    break
            converged = state.has_converged(tol)
            if state.dtype != _FLOAT64:
                state = self._in_float64(job, state)
        return self._model(replace(state, n_reads=session.n_reads), converged)

    def _swept(self, job: Job, state: State, progress: Progress) -> State:
        setup = self._setup(state.norm, state.dtype)
        factors = job.run(sweep, state.factors, self._layout.way, setup, progress=progress)
        history = [*state.history, fit_of(factors, factors[update_order(self._source)[-1]].inner)]
        progress.show(f"sweep {len(history)}, fit {history[-1]:.6f}")
        return replace(state, factors=factors, history=history, n_reads=self._session.n_reads)

    def _setup(self, norm: float, dtype: np.dtype) -> Setup:
        rule = LeastSquares(self._rank, norm, dtype)
        return Setup(self._source.extents, padded_width(self._rank), rule)

    def _model(self, state: State, converged: bool) -> CPModel:
        return state.model(self._data.mode_names, self._data.read_labels(), converged)

    def _first_state(self, job: Job, checkpoint: Checkpoint | None) -> State:
        source, start = self._source, self._start
        norm = checked_norm(source, job)
        if checkpoint and (state := checkpoint.resume(self._fingerprint(job, norm))):
            self._session.n_reads = state.n_reads
            return state
        dtype = kernel_dtype(source, norm)
        if start.name == "svd":
            job.release()
            (layout,) = self._svd_layouts
            with self._session.job(source, layout) as svd_job:
                factors = [
                    as_factor(m, dtype)
                    for m in singular_start(svd_job, layout.way, norm, start.rng)
                ]
        else:
            matrices = start.matrices or (start.rng.random((n, self._rank)) for n in source.shape)
            by_mode = [as_factor(matrix, dtype) for matrix in matrices]
            factors = [by_mode[mode] for mode in source.modes]
        return State(factors, source.modes, self._rank, norm, [], 0)

    def _slab_mttkrp(self, job: Job, factors: list[Factor], setup: Setup) -> np.ndarray:
        return job.run(one_mttkrp, factors, self._layout.way, Step((0,)), setup)

    def _fingerprint(self, job: Job, norm: float) -> list[float]:
        """The norm and, if no store's id vouches for the data, a few random projections of it."""
        if self._data.store_id is not None:
            return [norm]
        rng, setup = np.random.default_rng(0), self._setup(norm, _FLOAT64)
        probes = [Factor(rng.standard_normal((n, setup.width)), np.empty(0)) for n in setup.extents]
        projections = np.einsum("kr,kr->r", self._slab_mttkrp(job, probes, setup), probes[0].matrix)
        return [norm, *projections[:4].tolist()]

    def _in_float64(self, job: Job, state: State) -> State:
        """The state in float64, with its last fit worked out again, which takes a read."""
        wide = [f._replace(matrix=padded(f.matrix, _FLOAT64)) for f in state.factors]
        mttkrp = self._slab_mttkrp(job, wide, self._setup(state.norm, _FLOAT64))
        fit = fit_of(wide, float(np.vdot(mttkrp, wide[0].matrix)) / state.norm)
        return replace(state, factors=wide, history=[*state.history[:-1], fit])
