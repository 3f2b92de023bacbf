"""The choice of a solver and its settings, checked."""

from dataclasses import dataclass
from typing import Any

from slabwise.checks import check_count, check_real, check_tolerance
from slabwise.errors import InputError

_DEFAULTS = {"qr": (1, 0.0), "newton": (100, 1e-8), "gd": (10_000, 1e-10), "lbfgs": (1000, 1e-10)}


@dataclass(frozen=True)
class Solver:
    name: str
    l2: float
    n_iter_max: int
    tol: float
    step: float | None

    @property
    def is_exact(self) -> bool:
        return self.name in ("qr", "newton")

    @property
    def is_strict(self) -> bool:
        """Whether the tolerance is as tight as the default, so that exact answers are expected."""
        return self.tol <= _DEFAULTS[self.name][1]


def check_solver(
    logistic: bool, name: Any, l2: Any, n_iter_max: Any, tol: Any, step: Any
) -> Solver:
    names = ("newton" if logistic else "qr", "gd", "lbfgs")
    if not isinstance(name, str) or name not in names:
        raise InputError(
            f'solver must be "{names[0]}", "gd" or "lbfgs" for '
            f"{'logistic' if logistic else 'linear'} regression, but it is {name!r:.60}."
        )
    if step is not None and (step := check_real("step", step)) <= 0:
        raise InputError(f"step must be above 0, but it is {step:g}.")
    if step is not None and name != "gd":
        raise InputError(f'step is for solver="gd", and the solver is "{name}". Leave it out.')
    most, least = _DEFAULTS[name]
    return Solver(
        name,
        check_tolerance("l2", l2),
        most if n_iter_max is None else check_count("n_iter_max", n_iter_max),
        least if tol is None else check_tolerance("tol", tol),
        step,
    )
