"""From ``init`` and ``random_state`` to a ``Start``."""

import numbers
from collections.abc import Sequence
from typing import Any

from slabwise.checks import check_random_state
from slabwise.errors import InputError
from slabwise.methods.cp.starts.auto import AutoStart
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.cp.starts.given import GivenStart, given_matrices
from slabwise.methods.cp.starts.sketch import SketchStart
from slabwise.methods.cp.starts.svd import SvdStart
from slabwise.readers.opening import Opened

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
