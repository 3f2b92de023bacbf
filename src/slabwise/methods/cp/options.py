"""What a CP fit is asked for, beside its rank and its start."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_choice, check_count, check_mode, check_tolerance
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.readers.describing import refuse_infinite
from slabwise.readers.opening import Opened
from slabwise.store.sources import DenseSource, Source


@dataclass(frozen=True)
class Options:
    """The defaults are plain ALS. ``non_negative`` lists modes, ascending."""

    n_starts: int = 1
    non_negative: tuple[int, ...] = ()
    l2: float = 0.0
    missing: str = "nan"
    accelerate: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint must agree on, as JSON holds it."""
        return vars(self) | {"non_negative": list(self.non_negative)}


def check_options(
    data: Opened,
    n_starts: Any,
    non_negative: Any,
    l2: Any,
    missing: Any,
    accelerate: Any,
    tol: float,
) -> Options:
    if not (accelerate is None or isinstance(accelerate, bool | np.bool_)):
        raise InputError(f"accelerate must be True, False or None, but it is {accelerate!r:.60}.")
    check_choice("missing", missing, ("nan", "unlisted"))
    if missing == "unlisted" and isinstance(data.source, DenseSource):
        raise InputError(
            'missing="unlisted" is for sparse tensors, and this one is dense. Put NaN in its '
            "missing cells and leave the option out, or pass only the known cells, as a sparse.COO."
        )
    return Options(
        check_count("n_starts", n_starts),
        _bounded_modes(non_negative, data.mode_names),
        check_tolerance("l2", l2),
        missing,
        tol > 0 if accelerate is None else bool(accelerate),
    )


def _bounded_modes(modes: Any, names: tuple[str, ...]) -> tuple[int, ...]:
    if modes is None or isinstance(modes, bool | np.bool_):
        return tuple(range(len(names))) if modes else ()
    if isinstance(modes, str):
        modes = [modes]
    if not isinstance(modes, Iterable):  # 0 and 1 could be modes, or stand for False and True
        raise InputError(
            f"non_negative must be True, False or a list of modes such as [0], not {modes!r:.60}."
        )
    return tuple(sorted({check_mode(mode, names, "non_negative") for mode in modes}))


def has_gaps(source: Source, missing: str, found: Survey | None) -> bool:
    """Whether some cells are known to be missing. Cells that no fit can use are refused."""
    if found is not None:
        refuse_infinite(found.infinite)
    if not isinstance(source, DenseSource):
        return missing == "unlisted"
    return found is not None and found.n_missing > 0
