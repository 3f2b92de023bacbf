"""The constraints that users can name, and the object for each mode."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_choice, check_mode
from slabwise.errors import InputError
from slabwise.methods.cp.constraints.base import Constraint, Free
from slabwise.methods.cp.constraints.non_negative import NonNegative

NAMED: dict[str, type[Constraint]] = {
    "non_negative": NonNegative,
}

ByMode = dict[int, tuple[Any, ...]]
"""For each mode that has any, what the user named."""


def check_constraints(constraints: Any, non_negative: Any, names: Sequence[str]) -> ByMode:
    if not isinstance(constraints, Mapping | None):
        raise InputError(
            'constraints must map modes to constraints, as {0: "non_negative"} does, but it is '
            f"{constraints!r:.60}."
        )
    found = {mode: {"non_negative"} for mode in _listed_modes(non_negative, names)}
    for mode, given in (constraints or {}).items():
        for name in given if isinstance(given, list) else [given]:
            own = found.setdefault(check_mode(mode, names, "constraints"), set())
            own.add(check_choice("A constraint", name, list(NAMED)))
    for mode, own in found.items():
        if len(own) > 1:
            raise InputError(
                f'Mode "{names[mode]}" cannot be {" and ".join(sorted(own))} at once. Keep one.'
            )
    return {mode: tuple(found[mode]) for mode in sorted(found)}


def _listed_modes(modes: Any, names: Sequence[str]) -> Iterable[int]:
    if modes is None or isinstance(modes, bool | np.bool_):
        return range(len(names)) if modes else ()
    if not isinstance(modes, Iterable):  # 0 and 1 could be modes, or stand for False and True
        raise InputError(
            f"non_negative must be True, False or a list of modes such as [0], not {modes!r:.60}."
        )
    listed = [modes] if isinstance(modes, str) else modes
    return [check_mode(mode, names, "non_negative") for mode in listed]


def constraint_of(named: Sequence[Any]) -> Constraint:
    """The object for what was named for one mode."""
    return NAMED[named[0]]() if named else Free()


def non_negative_modes(constraints: ByMode) -> tuple[int, ...]:
    return tuple(mode for mode, named in constraints.items() if "non_negative" in named)
