"""The settings of a fit, checked, and its start."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import (
    check_choice,
    check_count,
    check_dtype,
    check_random_state,
    check_tolerance,
)
from slabwise.errors import InputError
from slabwise.kernels.implicit import SOLVERS
from slabwise.kernels.rows import aligned, padded_width

_START_SCALE = 0.01
_START_ROWS = 4096
_MOST_RANK = 1024  # a row is held in registers, and longer ones take minutes to compile


@dataclass(frozen=True)
class Settings:
    """`implicit_als` describes the fields."""

    rank: int = 64
    alpha: float = 1.0
    l2: float = 0.3
    n_iter_max: int = 15
    solver: str = "cg"
    dtype: Any = "float32"
    random_state: Any = 0

    def __post_init__(self) -> None:
        vars(self).update(
            rank=check_count("rank", self.rank),
            alpha=check_tolerance("alpha", self.alpha),
            l2=check_tolerance("l2", self.l2),
            n_iter_max=check_count("n_iter_max", self.n_iter_max, least=0),
            dtype=check_dtype(self.dtype, "dtype"),
        )
        check_random_state(self.random_state)
        if self.rank > _MOST_RANK:
            raise InputError(f"rank must be {_MOST_RANK} or less, but it is {self.rank}.")
        check_choice("solver", self.solver, list(SOLVERS))
        check_choice("dtype", self.dtype.name, ("float32", "float64"))

    @property
    def width(self) -> int:
        return padded_width(self.rank)

    @property
    def binding(self) -> dict[str, Any]:
        """What a resumed fit must share with its checkpoint."""
        seed = int(self.random_state) if isinstance(self.random_state, numbers.Integral) else None
        same = {name: getattr(self, name) for name in ("rank", "alpha", "l2", "solver")}
        return same | {"dtype": self.dtype.name, "random_state": seed}

    def start(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Both factors, padded for the kernels. Either precision starts from the same numbers."""
        rng = check_random_state(self.random_state)
        factors = [aligned((length, self.width), self.dtype) for length in shape]
        for factor in factors:
            for first in range(0, len(factor), _START_ROWS):
                block = factor[first : first + _START_ROWS, : self.rank]
                block[...] = _START_SCALE * rng.standard_normal(block.shape, np.float32)
        return factors
