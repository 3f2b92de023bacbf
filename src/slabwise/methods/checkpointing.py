"""When to write a checkpoint, and whether one belongs to this call."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from slabwise.errors import InputError
from slabwise.store.header import Attributes

T = TypeVar("T")
_WORK_PER_WRITE = 30  # so that checkpoints take about 3% of a run


@contextmanager
def checkpointed(write: Callable[[T], None] | None) -> Iterator[Callable[[T], None]]:
    """Yield a function to be offered each new state.

    It writes the first, and then as often as is cheap. On leaving, also by Ctrl-C or an error, the
    last state offered is written.
    """
    unwritten: list[T] = []
    due = 0.0

    def offer(state: T) -> None:
        nonlocal due
        if write is None:
            return
        unwritten[:] = [state]
        if (start := time.monotonic()) >= due:
            write(state)
            unwritten.clear()
            due = start + (time.monotonic() - start) * (1 + _WORK_PER_WRITE)

    try:
        yield offer
    finally:
        if write is not None and unwritten:
            write(unwritten[0])


def foreign_checkpoint(state: Attributes, difference: str) -> InputError:
    path = str(state.location).rpartition("/")[0]
    return InputError(
        f"The checkpoint {path} was made {difference}. Repeat the call that made it, or start "
        "afresh by removing it or naming another path."
    )


def check_settings(state: Attributes, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if (theirs := state["settings"].get(name)) != value:
            raise foreign_checkpoint(state, f"with {name}={theirs}, not {value}")
