"""Values that belong to one task each: arguments, and state that outlives a graph."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple


class PerTask(NamedTuple):
    """An argument of which task t gets ``parts[t]``. The parts are handles or plain values.

    With ``changed`` the step may overwrite its part. It runs after the earlier steps that take the
    same handle, and these must return no view of it. A cluster hands the step a copy.
    """

    parts: Sequence[Any]
    changed: bool = False


class State:
    """A value for each task, which stays where the task runs from one graph to the next.

    Get one from ``Session.state``. Any run of that session may use it, through ``Flow.parts`` and
    ``Flow.keep``. The method counts it in its ``Memory``: twice, unless steps change it in place.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)

    def fetch(self) -> list[Any]:
        """The values, in this process. Steps with ``PerTask(changed=True)`` may alter them."""
        return list(self.values)


def count_of(args: Sequence[Any], default: int) -> int:
    """How many tasks ``args`` have parts for."""
    return next((len(arg.parts) for arg in args if isinstance(arg, PerTask)), default)


def share_of(args: Sequence[Any], task: int) -> list[Any]:
    return [arg.parts[task] if isinstance(arg, PerTask) else arg for arg in args]


def changed_places(args: Sequence[Any]) -> tuple[int, ...]:
    return tuple(n for n, arg in enumerate(args) if isinstance(arg, PerTask) and arg.changed)


def with_copies(args: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [copy.deepcopy(arg) if n in places else arg for n, arg in enumerate(args)]
