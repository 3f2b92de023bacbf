"""The constraints that users can name, which go together, and the object for each mode."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.checks import check_mode, check_modes, check_tolerance
from slabwise.errors import InputError
from slabwise.methods.cp.constraints.base import Constraint, Free
from slabwise.methods.cp.constraints.penalties import L1, Smooth
from slabwise.methods.cp.constraints.sets import (
    Disjoint,
    Fixed,
    NonNegative,
    Orthogonal,
    Simplex,
    Unimodal,
)

NAMED: dict[str, type[Constraint]] = {
    "non_negative": NonNegative,
    "orthogonal": Orthogonal,
    "simplex": Simplex,
    "unimodal": Unimodal,
}
_IF_NON_NEGATIVE = {"orthogonal": Disjoint, "simplex": Simplex, "unimodal": Unimodal}
_PENALTIES = ("l1", "smooth")
_MOST_L1 = 1e30  # far beyond what leaves any component alive
_MOST_SMOOTH = 1e20  # beyond this, the rounding of a straight line would pay for being bent
_WITH_PENALTIES = {"non_negative", "unimodal", *_PENALTIES}
FIXED = ("fixed",)

ByMode = dict[int, tuple[Any, ...]]
"""For each mode that has any, what the user named: names, and pairs of a name and a strength."""


def check_constraints(
    constraints: Any, non_negative: Any, fixed_modes: Any, names: Sequence[str]
) -> ByMode:
    if not isinstance(constraints, Mapping | None):
        raise InputError(
            'constraints must map modes to constraints, as {0: "non_negative"} does, but it is '
            f"{constraints!r:.60}."
        )
    fixed = check_modes(fixed_modes, names, "fixed_modes")
    bounded = set(_listed_modes(non_negative, names)) - set(fixed)
    found: dict[int, set[Any]] = {mode: {"non_negative"} for mode in bounded}
    for given, own in (constraints or {}).items():
        mode = check_mode(given, names, "constraints")
        for each in [own] if _is_pair(own) or not isinstance(own, list | tuple) else own:
            found.setdefault(mode, set()).add(_check_one(each))
        if mode in fixed and mode in found:
            raise InputError(
                f'Mode "{names[mode]}" is in both fixed_modes and constraints. Keep it in one.'
            )
    named = {mode: tuple(sorted(own, key=_name)) for mode, own in found.items()}
    for mode, own in named.items():
        _check_together(list(map(_name, own)), names[mode])
    named |= dict.fromkeys(fixed, FIXED)
    if sum(own == FIXED or "simplex" in own for own in named.values()) == len(names):
        raise InputError(
            "Every mode is in fixed_modes or is simplex, so none can take the weights. Free one."
        )
    return dict(sorted(named.items()))


def _is_pair(given: Any) -> bool:
    is_two = isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], str)
    return is_two and given[0] in _PENALTIES


def _name(constraint: Any) -> str:
    return constraint if isinstance(constraint, str) else constraint[0]


def _check_one(given: Any) -> Any:
    if _is_pair(given):
        return given[0], check_tolerance(f'The strength of "{given[0]}"', given[1])
    if not isinstance(given, str) or given not in NAMED:
        choices = [*(f'"{name}"' for name in NAMED), *(f'("{n}", strength)' for n in _PENALTIES)]
        raise InputError(f"A constraint must be {' or '.join(choices)}, but it is {given!r:.60}.")
    return given


def _check_together(own: list[str], mode_name: str) -> None:
    others = [name for name in own if name != "non_negative"]
    is_bounded = len(others) == 1 and others[0] in _IF_NON_NEGATIVE
    is_penalised = len(set(own)) == len(own) and set(own) <= _WITH_PENALTIES
    if len(own) > 1 and not (is_bounded or is_penalised):
        clash = others if len(others) > 1 else own
        raise InputError(f'Mode "{mode_name}" cannot be {" and ".join(clash)} at once. Keep one.')


def check_rank(named: ByMode, rank: int, shape: Sequence[int], names: Sequence[str]) -> None:
    for mode, own in named.items():
        if "orthogonal" in own and rank > shape[mode]:
            raise InputError(
                f'Mode "{names[mode]}" has {shape[mode]} rows, so cannot have {rank} orthogonal '
                "columns. Lower the rank."
            )


def _listed_modes(modes: Any, names: Sequence[str]) -> Iterable[int]:
    if modes is None or isinstance(modes, bool | np.bool_):
        return range(len(names)) if modes else ()
    if not isinstance(modes, Iterable):  # 0 and 1 could be modes, or stand for False and True
        raise InputError(
            f"non_negative must be True, False or a list of modes such as [0], not {modes!r:.60}."
        )
    return check_modes(modes, names, "non_negative")


def constraint_of(named: Sequence[Any], norm: float = 1.0) -> Constraint:
    """The object for what was named for one mode, of data that is divided by ``norm``."""
    if named == FIXED:
        return Fixed()
    sets = [each for each in named if isinstance(each, str)]
    strengths = dict(each for each in named if not isinstance(each, str))
    constraint: Constraint = NAMED[sets[0]]() if sets else Free()
    if len(sets) > 1:
        constraint = next(kind for name, kind in _IF_NON_NEGATIVE.items() if name in sets)()
    if strengths.get("l1"):
        constraint = L1(constraint, min(strengths["l1"] / norm, _MOST_L1))
    if strengths.get("smooth"):
        constraint = Smooth(constraint, min(strengths["smooth"], _MOST_SMOOTH))
    return constraint


def non_negative_modes(constraints: ByMode) -> tuple[int, ...]:
    return tuple(mode for mode, named in constraints.items() if "non_negative" in named)


def named_as_json(constraints: ByMode) -> list[list[Any]]:
    return [
        [mode, *(each if isinstance(each, str) else list(each) for each in own)]
        for mode, own in constraints.items()
    ]


def named_from_json(non_negative: Iterable[int], listed: Iterable[list[Any]] | None) -> ByMode:
    named: ByMode = dict.fromkeys(non_negative, ("non_negative",))
    for mode, *own in listed or ():
        named[mode] = tuple(each if isinstance(each, str) else tuple(each) for each in own)
    return named
