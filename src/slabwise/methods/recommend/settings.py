"""The settings of a fit, checked, and its start."""

import numbers
import os
import zlib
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
from slabwise.errors import InputError, note
from slabwise.kernels.implicit import SOLVERS
from slabwise.kernels.rows import aligned, padded_width
from slabwise.lookup import LabelFinder, labels_text
from slabwise.methods.recommend.columns import ROLES
from slabwise.methods.recommend.losses import (
    USUAL_L2,
    ExplicitLoss,
    ImplicitLoss,
    RatingLoss,
    RatingSums,
)
from slabwise.methods.recommend.model import Recommender
from slabwise.methods.recommend.storage import KIND, read_fields
from slabwise.store.header import read_header
from slabwise.store.location import locate

_START_ROWS = 4096
_MOST_RANK = 1024  # a row is held in registers, and longer ones take minutes to compile


class UsualRank(int):
    """The default rank, which gives way to that of ``init``."""


@dataclass(frozen=True)
class AlsSettings:
    """`implicit_als` describes the fields."""

    rank: int = UsualRank(64)
    alpha: float = 1.0
    l2: Any = 0.3
    n_iter_max: int = 15
    solver: str = "cg"
    dtype: Any = "float32"
    random_state: Any = 0
    init: Any = None
    explicit = False

    def __post_init__(self) -> None:
        init = _opened(self.init, self.explicit)
        rank = init.rank if init is not None and isinstance(self.rank, UsualRank) else self.rank
        vars(self).update(
            rank=check_count("rank", rank),
            alpha=check_tolerance("alpha", self.alpha),
            l2=None if self.explicit and self.l2 is None else check_tolerance("l2", self.l2),
            n_iter_max=check_count("n_iter_max", self.n_iter_max, least=0),
            dtype=check_dtype(self.dtype, "dtype"),
            init=init,
        )
        check_random_state(self.random_state)
        if self.rank > _MOST_RANK:
            raise InputError(f"rank must be {_MOST_RANK} or less, but it is {self.rank}.")
        if init is not None and init.rank != self.rank:
            raise InputError(f"init has rank {init.rank}, but rank is {self.rank}. Leave rank out.")
        check_choice("solver", self.solver, list(SOLVERS))
        check_choice("dtype", self.dtype.name, ("float32", "float64"))

    @property
    def width(self) -> int:
        return padded_width(self.rank + 2 * self.explicit)

    @property
    def binding(self) -> dict[str, Any]:
        """What a resumed fit must share with its checkpoint."""
        seed = int(self.random_state) if isinstance(self.random_state, numbers.Integral) else None
        init = None
        if self.init is not None:
            init = f"the model {zlib.crc32(self.init._catalogue.norms.data):08x}"
        same = {name: getattr(self, name) for name in ("rank", "alpha", "l2", "solver")}
        method = {"explicit": self.explicit or None, "init": init}
        return method | same | {"dtype": self.dtype.name, "random_state": seed}

    def loss(self, sums: RatingSums) -> RatingLoss:
        if self.init is not None and (self.init.alpha, self.init.l2) != (self.alpha, self.l2):
            note(
                f"init was fitted with alpha={self.init.alpha:g} and l2={self.init.l2:g}, and this "
                f"fit has alpha={self.alpha:g} and l2={self.l2:g}."
            )
        return ImplicitLoss(self.rank, self.l2, self.alpha, self.solver)

    def start(self, loss: RatingLoss, ids: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        """Both factors, padded for the kernels. Either precision starts from the same numbers."""
        rng = check_random_state(self.random_state)
        factors = [aligned((len(each), self.width), self.dtype) for each in ids]
        for mode, factor in enumerate(factors):
            for first in range(0, len(factor), _START_ROWS):
                block = factor[first : first + _START_ROWS, : self.rank]
                block[...] = loss.start_scale * rng.standard_normal(block.shape, np.float32)
            biases = None if self.init is None else _copy_rows(self.init, mode, ids[mode], factor)
            loss.prepare(factor, mode, biases)
        return factors


@dataclass(frozen=True)
class ExplicitSettings(AlsSettings):
    """`explicit_als` describes the fields. A row and its two further numbers fill 32 columns."""

    rank: int = UsualRank(30)
    l2: Any = None
    n_iter_max: int = 10
    explicit = True

    def loss(self, sums: RatingSums) -> RatingLoss:
        usual = USUAL_L2 if self.init is None else self.init.l2
        return ExplicitLoss(self.rank, usual if self.l2 is None else self.l2, sums.scale)


def _opened(init: Any, explicit: bool) -> Recommender | None:
    if (
        isinstance(init, str | os.PathLike)
        and (header := read_header(locate(init)))["kind"] == KIND
    ):
        init = Recommender(**read_fields(header))
    if init is not None and not (
        isinstance(init, Recommender) and explicit == (init.global_mean is not None)
    ):
        raise InputError(
            f"init must be a model from {'ex' if explicit else 'im'}plicit_als, or its path, "
            f"but it is {init!r:.60}."
        )
    return init


def _copy_rows(init: Recommender, mode: int, ids: np.ndarray, factor: np.ndarray) -> Any:
    """Give each id that ``init`` knows its row. Returns their biases, if it has any."""
    theirs, rows = init.labels[mode], (init.user_factors, init.item_factors)[mode]
    places = LabelFinder(theirs).find(ids)
    known = np.flatnonzero(places >= 0)
    if mode == 1 and not len(known):
        raise InputError(
            f"init knows none of these items: it has {labels_text(theirs)}, and the ratings have "
            f"{labels_text(ids)}. Check the columns, or leave init out."
        )
    if len(known) < len(theirs):
        note(
            f"{len(theirs) - len(known):,} {ROLES[mode]}(s) of init are not in these ratings, and "
            "are left out. To keep them, pass the old ratings too."
        )
    for first in range(0, len(known), _START_ROWS):
        some = known[first : first + _START_ROWS]
        factor[some, : init.rank] = rows[places[some]]
    biases = (init.user_biases, init.item_biases)[mode]
    return None if biases is None else np.append(biases, 0)[places]
