"""The losses that users can name, and what each goes with."""

from collections.abc import Sequence
from typing import Any

from slabwise.checks import check_tolerance
from slabwise.errors import InputError
from slabwise.methods.cp.constraints.named import FIXED, ByMode
from slabwise.methods.cp.losses.counts import Bernoulli, Poisson
from slabwise.methods.cp.losses.gaps import WithGaps
from slabwise.methods.cp.losses.huber import Huber
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.objective import Loss

COUNTS = {"poisson": Poisson, "bernoulli": Bernoulli}
_NAMES = ("gaussian", *COUNTS, "huber")


def check_loss(loss: Any, has_zeros: bool) -> tuple[str, float | None]:
    """Its name, and Huber's delta if given. Sparse data ``has_zeros`` that it does not list."""
    name, delta = loss, None
    if isinstance(loss, list | tuple) and len(loss) == 2 and str(loss[0]) == "huber":
        name, delta = "huber", check_tolerance('The delta of "huber"', loss[1])
        if not delta:
            raise InputError('The delta of "huber" must be above 0. Leave it out to have it found.')
    if not isinstance(name, str) or name not in _NAMES:
        names = ", ".join(f'"{each}"' for each in _NAMES)
        raise InputError(f'loss must be {names} or ("huber", delta), but it is {loss!r:.60}.')
    if name == "huber" and has_zeros:
        raise InputError(
            'loss="huber" must visit every cell, so cannot take the zeros of a sparse tensor. Make '
            'it dense, pass missing="unlisted" if the other cells are unknown, or for counts use '
            'loss="poisson".'
        )
    return name, delta


def bounded_for(loss: str, named: ByMode, names: Sequence[str]) -> ByMode:
    """The constraints, with the bound at 0 that counts put on every mode."""
    if loss not in COUNTS:
        return named
    for mode, own in named.items():
        if "orthogonal" in own:
            raise InputError(
                f'Mode "{names[mode]}" cannot be orthogonal under loss="{loss}", which needs '
                'loadings above 0. For few components in each row, try ("l1", strength).'
            )
    bounded = {mode: named.get(mode, ()) for mode in range(len(names))}
    return {
        mode: own if own == FIXED or "non_negative" in own else ("non_negative", *own)
        for mode, own in bounded.items()
    }


def loss_of(name: str, gaps: bool, norm: float, delta: float | None) -> Loss:
    if name == "gaussian":
        return (WithGaps if gaps else LeastSquares)(norm)
    return COUNTS[name](norm, gaps) if name in COUNTS else Huber(norm, gaps, delta or 0.0)


def refuse_saturated(loss: Loss) -> None:
    if isinstance(loss, Bernoulli) and loss.is_saturated:
        raise InputError(
            'Every observed cell is 1, so loss="bernoulli" has nothing to fit. It needs zeros '
            'too: a sparse tensor has them unless missing="unlisted".'
        )


def expected(name: str, m: Any) -> Any:
    """The mean of a cell whose model is ``m``."""
    return COUNTS[name]().expected(m) if name in COUNTS else m
