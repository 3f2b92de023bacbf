"""From several starts to one model, and the signs of its loadings.

Each sign in a row of A has a minimum of its own, which no small step leaves. So some sweeps try
other signs. But where profiles hardly overlap, it is the noise that would choose among them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.methods.compress.cores import peak_signs
from slabwise.methods.cp.factors import as_factor, directions
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.momentum import Stepper
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.methods.parafac2.sweeps import FullMomentum, with_flips

_FIRST_ROUND, _SECOND_ROUND = 16, 45  # the sweeps after which half of the starts go on, and one
_TRIAL_SWEEPS = 60
_NEARLY = 100  # times tol: a fit that gains less in a sweep has nearly settled
_WORTH_A_SIGN = 4  # in units of the noise's variance. Chance gives about 2.5


def winner(
    problem: Problem, states: list[Iterate], stop: Stop, bar: Progress, n_cells: int
) -> Iterate:
    """``n_cells`` counts the cells of the slices themselves."""
    for best in _raced(problem, states, stop, bar):
        if positive := _without_signs(problem, best, stop, bar, n_cells):
            return positive
    return best


def _without_signs(
    problem: Problem, best: Iterate, stop: Stop, bar: Progress, n_cells: int
) -> Iterate | None:
    """The model from loadings that are all positive, if only chance makes ``best`` any better."""
    weights, (a, h, c) = normal_form(best.matrices)
    if not (n_negative := int((a < 0).sum())) or len(best.history) >= stop.n_iter_max:
        return None
    rest = replace(stop, n_iter_max=stop.n_iter_max - len(best.history))
    start = Iterate(list(map(as_factor, [abs(a) * weights, h, c])), best.rank)
    trial = advanced(
        problem, start, replace(rest, n_iter_max=min(rest.n_iter_max, _TRIAL_SWEEPS)), bar
    )
    allowed = math.sqrt(best.cost * (1 + _WORTH_A_SIGN * n_negative / n_cells))
    if math.sqrt(trial.cost) > allowed + 100 * max(stop.tol, best.resolution):
        return None
    trial = advanced(problem, trial, rest, bar)
    return replace(trial, history=best.history + trial.history)


def advanced(problem: Problem, state: Iterate, stop: Stop, bar: Progress) -> Iterate:
    als(problem, states := [state], stop, FullMomentum(stop.tol, problem.constraints), progress=bar)
    return states[0]


def _raced(problem: Problem, states: list[Iterate], stop: Stop, bar: Progress) -> Iterator[Iterate]:
    """Ever fewer starts go on. Other signs may mislead early on, so at first only half try them.

    It gives the winner at its end, and once before that if it has long had little to gain.
    """
    momentum, count, last = FullMomentum(stop.tol, problem.constraints), len(states), 0
    was_shown = False
    while True:
        last = min(last + max(last // 3, 4), stop.n_iter_max)
        als(problem, states, replace(stop, n_iter_max=last), momentum, progress=bar)
        is_early = last <= _FIRST_ROUND and not all(map(stop, states))
        if problem.constraints[0].signed:
            _try_signs(
                problem, states, range(len(states))[1::2] if is_early else range(len(states)), stop
            )
        if not is_early or last == _FIRST_ROUND:
            states.sort(key=lambda state: state.cost if state.history else 0)
            del states[1 if last > _SECOND_ROUND else -(-count // 2) :]
        if all(map(stop, states)):
            yield states[0]
            return
        recent = states[0].history[-_TRIAL_SWEEPS:]
        is_near = recent[-1] - recent[0] < _NEARLY * stop.tol * _TRIAL_SWEEPS
        if is_near and last > 2 * _TRIAL_SWEEPS and not was_shown:
            was_shown = True
            yield states[0]


def _try_signs(problem: Problem, states: list[Iterate], which: range, stop: Stop) -> None:
    """One sweep with flips. It breaks the momentum, so is kept only where it gains more."""
    places = [n for n in which if len(states[n].history) < stop.n_iter_max]
    trials, flipping = (
        [states[n] for n in places],
        problem._replace(sweep=with_flips(problem.sweep)),
    )
    als(flipping, trials, lambda _: False, Stepper(), watch=lambda _: True)
    for n, trial in zip(places, trials, strict=True):
        usual = max(*states[n].changes, 10 * stop.tol, 10 * trial.resolution)
        if trial.history[-1] - states[n].history[-1] > usual:
            states[n] = trial


def normal_form(matrices: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Descending weights and unit columns. The signs that are free make A and C lean positive."""
    weights = np.prod([np.linalg.norm(matrix, axis=0) for matrix in matrices], axis=0)
    order = np.argsort(-weights, kind="stable")
    a, h, c = (directions(matrix[:, order]) for matrix in matrices)
    h, c = h * peak_signs(c), c * peak_signs(c)
    if (a < 0).any():
        lead = np.linalg.eigh(a.T @ a)[1][:, -1]
        signs = np.where(lead < 0, -1, 1)
        a, h = a * signs * np.where(a @ lead < 0, -1, 1)[:, None], h * signs
    return weights[order], [a, h, c]
