"""When to write a checkpoint, and whether one belongs to this call."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from slabwise.errors import InputError, StoreError, warn
from slabwise.store.checkpoints import held_checkpoint
from slabwise.store.claims import Claim
from slabwise.store.header import Attributes
from slabwise.store.location import PathLike

T = TypeVar("T")
_WORK_PER_WRITE = 30  # so that checkpoints take about 3% of a run


@contextmanager
def checkpointed(write: Callable[[T], None] | None) -> Iterator[Callable[[T], None]]:
    """Yield a function to be offered each new state.

    It writes the first, and then as often as is cheap. On leaving, also by Ctrl-C or an error, the
    last state offered is written. Only the first write may end the fit by failing: after that,
    there is work to lose.
    """
    unwritten: list[T] = []
    due, warned = 0.0, False

    def write_last() -> None:
        nonlocal warned
        try:
            if write is not None and unwritten:
                write(unwritten[0])
                unwritten.clear()
        except StoreError as error:
            if not due:
                unwritten.clear()
                raise
            if not warned:
                warn(f"The fit goes on, but its checkpoint is behind. {error}", RuntimeWarning)
            warned = True

    def offer(state: T) -> None:
        nonlocal due
        if write is None:
            return
        unwritten[:] = [state]
        if (start := time.monotonic()) >= due:
            write_last()
            due = start + (time.monotonic() - start) * (1 + _WORK_PER_WRITE)

    try:
        yield offer
    finally:
        write_last()


def foreign_checkpoint(state: Attributes, difference: str) -> InputError:
    path = os.path.dirname(str(state.location))
    return InputError(
        f"The checkpoint {path} was made {difference}. Repeat the call that made it, or start "
        "afresh by removing it or naming another path."
    )


def own_checkpoint(
    path: PathLike,
    kind: str,
    settings: dict[str, Any],
    n_iter_max: int,
    same_data: dict[str, Any] | None = None,
    *,
    workspace: ExitStack,
) -> tuple[Claim, Attributes | None]:
    """The claim on a checkpoint, which lasts as long as ``workspace``, and its latest state if any.

    One from another call is refused, and so is one that another fit is using. ``same_data`` has
    the attributes that identify the data, as far as they are known before a read.
    """
    claim, saved = workspace.enter_context(held_checkpoint(path))
    if saved is None:
        return claim, None
    if saved["kind"] != kind:
        raise foreign_checkpoint(saved, "by another method")
    if any(saved[name] != value for name, value in (same_data or {}).items()):
        raise foreign_checkpoint(saved, "for other data")
    for name, value in settings.items():
        if (theirs := saved["settings"].get(name)) != value:
            raise foreign_checkpoint(saved, f"with {name}={theirs}, not {value}")
    if saved["n_iter"] > n_iter_max:
        raise foreign_checkpoint(saved, f"after {saved['n_iter']} iterations, beyond n_iter_max")
    return claim, saved
