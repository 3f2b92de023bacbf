"""What a CP fit is asked for, beside its rank and its start, and the objects for that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slabwise.checks import check_choice, check_count, check_tolerance
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.constraints.named import (
    FIXED,
    ByMode,
    check_constraints,
    check_rank,
    constraint_of,
    named_as_json,
    named_from_json,
    non_negative_modes,
)
from slabwise.methods.cp.constraints.penalties import Ridge, ridge_strength
from slabwise.methods.cp.constraints.positive import Positive
from slabwise.methods.cp.constraints.sets import Fixed, NonNegative
from slabwise.methods.cp.losses.named import COUNTS, bounded_for, check_loss, loss_of
from slabwise.methods.cp.objective import Loss
from slabwise.readers.describing import refuse_infinite
from slabwise.readers.opening import Opened
from slabwise.store.sources import DenseSource, Source

MOST_STARTS = 10_000


@dataclass(frozen=True)
class FitOptions:
    """The defaults are plain ALS.

    ``upright`` turns one-sided columns the right way up. Plain or counted sweeps are left alone,
    since programs that compare their iterates rely on their signs too.
    """

    n_starts: int = 1
    named: ByMode = field(default_factory=dict)
    l2: float = 0.0
    missing: str = "nan"
    accelerate: bool = False
    loss_name: str = "gaussian"
    delta: float | None = None
    upright: bool = False

    def loss(self, gaps: bool, norm: float = 1.0) -> Loss:
        return loss_of(self.loss_name, gaps, norm, self.delta)

    def loss_for(self, source: Source) -> Loss:
        """As far as it is known without a read, which is enough for a plan."""
        return self.loss(has_gaps(source, self.missing, source.survey))

    def constraints(self, modes: Sequence[int], norm: float = 1.0) -> list[Constraint]:
        """One for each of ``modes``, for data that is divided by ``norm``."""
        own = [constraint_of(self.named.get(mode, ()), norm) for mode in modes]
        if self.loss_name in COUNTS:
            own = [Fixed(Positive(NonNegative())) if c.is_fixed else Positive(c) for c in own]
        strength = ridge_strength(self.l2, norm, len(modes))
        return [Ridge(constraint, strength) for constraint in own] if strength else own

    def uncut_modes(self, ndim: int) -> list[int]:
        """Those whose constraints need whole columns. A simplex needs only their Gram matrix."""
        constraints = enumerate(self.constraints(range(ndim)))
        return [m for m, c in constraints if not c.by_row and "simplex" not in self.named[m]]

    @property
    def fixed_modes(self) -> tuple[int, ...]:
        return tuple(mode for mode, own in self.named.items() if own == FIXED)

    @property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint must agree on, as JSON holds it."""
        bounded = non_negative_modes(self.named)
        are_bounds = self.named == dict.fromkeys(bounded, ("non_negative",))
        return {
            "n_starts": self.n_starts,
            "non_negative": list(bounded),
            "constraints": None if are_bounds else named_as_json(self.named),
            "l2": self.l2,
            "missing": self.missing,
            "loss": None if self.loss_name == "gaussian" else self.loss_name,
            "delta": self.delta,
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "FitOptions":
        named = named_from_json(settings["non_negative"], settings.get("constraints"))
        loss = settings.get("loss") or "gaussian"
        return cls(settings["n_starts"], named, settings["l2"], settings["missing"], loss_name=loss)


def check_options(
    data: Opened,
    rank: int,
    tol: float,
    *,
    loss: Any = "gaussian",
    n_starts: Any = 1,
    non_negative: Any = False,
    constraints: Any = None,
    fixed_modes: Any = (),
    l2: Any = 0.0,
    missing: Any = "nan",
    accelerate: Any = None,
) -> FitOptions:
    if not (accelerate is None or isinstance(accelerate, bool | np.bool_)):
        raise InputError(f"accelerate must be True, False or None, but it is {accelerate!r:.60}.")
    check_choice("missing", missing, ("nan", "unlisted"))
    if missing == "unlisted" and isinstance(data.source, DenseSource):
        raise InputError(
            'missing="unlisted" is for sparse tensors, and this one is dense. Put NaN in its '
            "missing cells and leave the option out, or pass only the known cells, as a sparse.COO."
        )
    if (n_starts := check_count("n_starts", n_starts)) > MOST_STARTS:
        raise InputError(f"n_starts is {n_starts:,}, and the limit is {MOST_STARTS:,}. Lower it.")
    name, delta = check_loss(loss, has_zeros(data.source, missing))
    named = check_constraints(constraints, non_negative, fixed_modes, data.mode_names)
    check_rank(named, rank, data.shape, data.mode_names)
    accelerate = tol > 0 if accelerate is None else bool(accelerate)
    return FitOptions(
        n_starts,
        bounded_for(name, named, data.mode_names),
        check_tolerance("l2", l2),
        missing,
        accelerate,
        name,
        delta,
        upright=accelerate and tol > 0,
    )


def has_gaps(source: Source, missing: str, found: Survey | None) -> bool:
    """Whether some cells are known to be missing. Cells that no fit can use are refused."""
    if found is not None:
        refuse_infinite(found.infinite)
    if not isinstance(source, DenseSource):
        return missing == "unlisted"
    return found is not None and found.n_missing > 0


def has_zeros(source: Source, missing: str) -> bool:
    """Whether the cells that it does not list are zeros."""
    return not isinstance(source, DenseSource) and missing != "unlisted"
