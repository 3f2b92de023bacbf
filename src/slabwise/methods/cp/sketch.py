"""The start ``init="sketch"``: CP on a randomised Tucker core, in place of sweeps over the data."""

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.planner import Layout
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.compress.subspaces import Subspaces, oversampled, subspace_pass
from slabwise.methods.cp.small import best_fit, best_fit_bytes, unit_tensors
from slabwise.store.sources import Source

_READS = 4  # two to find the bases, one power step, and the core
_EXTRA_COLUMNS = 10


def _widths(source: Source, rank: int) -> tuple[int, ...]:
    ranks = [min(rank, length) for length in source.extents]
    return oversampled(source.extents, ranks, _EXTRA_COLUMNS)


def sketch_way(source: Source, rank: int, has_gaps: bool) -> Pass:
    if has_gaps:
        raise InputError(
            'init="sketch" needs every cell, and some are missing. Use init="random" or "svd".'
        )
    widths = _widths(source, rank)
    return subspace_pass(source, widths, best_fit_bytes(widths, rank))


def sketched_start(
    session: Session, layout: Layout, rank: int, norm: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """A matrix for each axis, with the largest components first. ``norm`` is the data's."""
    with session.open(layout) as job, session.progress("Sketching", _READS) as progress:
        spaces = Subspaces(job, _widths(layout.source, rank), rng, norm)
        for read in range(1, _READS + 1):
            spaces.read(progress, last=read == _READS)
            if read == _READS or spaces.is_whole:
                break
            spaces.step()
    fit = best_fit(unit_tensors(spaces.core[None], 1)[0][0], rank, rng)
    order = np.argsort(-np.linalg.norm(fit.factors[-1][0], axis=0))
    return [spaces.bases.pop(0) @ factor[0][:, order] for factor in fit.factors]
