"""From ``init`` to a ``Start``. ``"auto"`` is the route that suits the data and fits the budget."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slabwise.checks import check_random_state
from slabwise.errors import InputError
from slabwise.methods.cp.losses.huber import Huber
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.cp.starts.compressed import SearchStart, SketchedSearchStart
from slabwise.methods.cp.starts.given import GivenStart, given_matrices
from slabwise.methods.cp.starts.merging import MergingStart
from slabwise.methods.cp.starts.pruning import PruningStart
from slabwise.methods.cp.starts.robust import RobustShrinkingStart, RobustStart
from slabwise.methods.cp.starts.shrinking import ShrinkingStart, observed_share
from slabwise.methods.cp.starts.sketch import SketchStart
from slabwise.methods.cp.starts.svd import SvdStart
from slabwise.readers.opening import Opened
from slabwise.store.sources import DenseSource, Source

_SMALL_CELLS = 1 << 21
_TINY_CELLS = 1 << 16  # so few that even a sparse tensor is best taken as dense
_LEAST_SHARE = 0.04  # of the cells: with fewer non-zeros, dense arithmetic is a waste
_LEAST_OBSERVED = 0.1  # and with fewer cells observed, it is a poor guide


@dataclass(frozen=True)
class AutoStart(Start):
    """If the sweeps are ``counted``, no search may add to them, and the start is random."""

    name = "auto"
    counted: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"init": Start.name if self.counted else self.name}

    def resumes(self, init: str) -> bool:
        return init in (self.name, Start.name)

    def routes(self, source: Source, loss: Loss) -> list[Start]:
        if self.counted:
            return [Start(self.rng, self.seed)]
        cells, gaps = math.prod(source.shape), loss.gaps
        least = _LEAST_OBSERVED if gaps else _LEAST_SHARE if cells > _TINY_CELLS else 0
        is_full = observed_share(source) >= least
        kinds: list[type[Start]] = []
        if isinstance(loss, Huber):
            kinds += [RobustShrinkingStart] * (gaps and not is_full) + [RobustStart]
        elif loss.lags:
            kinds += [MergingStart]
        else:
            kinds += [SearchStart] * (is_full and cells <= _SMALL_CELLS)
            kinds += [SketchedSearchStart] * (is_full and isinstance(source, DenseSource))
            kinds += [ShrinkingStart if gaps else PruningStart, SvdStart]
        return [kind(self.rng, self.seed) for kind in (*kinds, Start)]


_NAMED = {start.name: start for start in (AutoStart, Start, SvdStart, SketchStart)}


def check_start(
    init: Any,
    random_state: Any,
    data: Opened,
    rank: int,
    counted: bool = False,
    fixed: Sequence[int] = (),
) -> Start:
    rng = check_random_state(random_state)
    seed = int(random_state) if isinstance(random_state, numbers.Integral) else None
    if not isinstance(init, str):
        return GivenStart(rng, seed, matrices=given_matrices(init, data, rank, rng, fixed))
    if fixed:
        raise InputError(
            "fixed_modes needs their columns. Give init a model, or a list with a matrix for each "
            "fixed mode and None for the others."
        )
    if init not in _NAMED:
        names = ", ".join(f'"{name}"' for name in _NAMED)
        raise InputError(
            f'init="{init:.60}" is unknown. Use {names}, a model, or a list of factors.'
        )
    return AutoStart(rng, seed, counted) if init == "auto" else _NAMED[init](rng, seed)
