"""The start ``init="sketch"``: CP on a randomised Tucker core, in place of sweeps over the data."""

from collections.abc import Sequence

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.errors import InputError
from slabwise.methods.compress.cores import EXTRA_COLUMNS
from slabwise.methods.compress.subspaces import Subspaces, oversampled, subspace_pass
from slabwise.methods.cp.cores import best_fit, best_fit_bytes, unit_tensors
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.starts.base import Start, Wanted
from slabwise.store.sources import Source

_READS = 4  # two to find the bases, one power step, and the core


class SketchStart(Start):
    name = "sketch"
    is_near, in_blocks = True, False

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        if loss.gaps:
            raise InputError(
                'init="sketch" needs every cell, and some are missing. Use init="random" or "svd".'
            )
        widths = _widths(source, max(ranks))
        return [subspace_pass(source, widths, best_fit_bytes(widths, max(ranks)))]

    def chosen(self, wanted: Wanted) -> list[np.ndarray]:
        rank, norm = max(wanted.ranks), wanted.problem.loss.norm
        with wanted.own_run() as run, wanted.session.progress("Sketching", _READS) as progress:
            spaces = Subspaces(run, _widths(run.layout.source, rank), self.rng, norm)
            for read in range(1, _READS + 1):
                spaces.read(progress, last=read == _READS)
                if read == _READS or spaces.is_whole:
                    break
                spaces.step()
        fit = best_fit(unit_tensors(spaces.core[None], 1)[0][0], rank, self.rng)
        order = np.argsort(-np.linalg.norm(fit.factors[-1][0], axis=0))
        return [spaces.bases.pop(0) @ factor[0][:, order] for factor in fit.factors]


def _widths(source: Source, rank: int) -> tuple[int, ...]:
    ranks = [min(rank, length) for length in source.extents]
    return oversampled(source.extents, ranks, EXTRA_COLUMNS)
