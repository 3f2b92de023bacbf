"""What one call may use in this process: memory, threads, scratch space and a progress bar."""

import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import locket

from slabwise.engine.progress import Progress, progress_bar
from slabwise.errors import InputError, SlabwiseError, StoreError
from slabwise.sizes import bytes_text
from slabwise.store.claims import has_ended, host_name
from slabwise.store.location import Folder, Location, Remote
from slabwise.store.spill import Shelf

_PREFIX = "slabwise-"


class OverBudgetError(InputError):
    """Work cannot fit the budget. A method that has a thriftier plan may catch this."""

    needed = 0


class OutOfMemoryError(SlabwiseError, MemoryError):
    """The system refused memory, whatever the budget had allowed."""


def over_budget(what: str, needed: int, budget: int, cure: str = "") -> InputError:
    """The refusal of work that cannot fit, with the smallest budget that would do."""
    enough = bytes_text(needed)
    refusal = OverBudgetError(
        f"{what} needs a memory budget of at least {enough}, and the budget is "
        f'{bytes_text(budget)}. Pass Engine(memory="{enough}") or --memory {enough}{cure}.'
    )
    refusal.needed = needed
    return refusal


def out_of_reach(fault: str) -> InputError:
    return InputError(
        f"{fault}. Workers read the data themselves: put it on a shared file system or an object "
        "store. For a temporary store, name a shared folder or a URL with Engine(scratch=...) or "
        "--scratch."
    )


def all_planned(*steps: Callable[[], Any]) -> list[Any]:
    """The result of each step of planning, or the refusal whose budget does for them all."""
    results, refusals = [], []
    for step in steps:
        try:
            results.append(step())
        except OverBudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.needed)
    return results


class Workspace(ExitStack):
    """The resources of one call. Leaving it removes its scratch and closes what it opened."""

    def __init__(
        self,
        memory: int,
        threads: int,
        scratch: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__()
        self.memory = memory
        self.threads = threads
        self._scratch = scratch
        self._progress = progress
        self._own_scratch: Path | None = None

    @property
    def scratch_is_remote(self) -> bool:
        return "://" in str(self._scratch)

    def __exit__(self, *details: Any) -> Any:
        handled, error = super().__exit__(*details), details[1]
        self._own_scratch = None
        if isinstance(error, MemoryError) and not isinstance(error, SlabwiseError) and not handled:
            raise OutOfMemoryError(
                f"The system gave no more memory, under a budget of {bytes_text(self.memory)}"
                f"{f' ({error})' if str(error) else ''}. Free some, or state a smaller budget "
                "with Engine(memory=...) or --memory."
            ) from error
        return handled

    def folder(self) -> Path:
        """A new empty folder in the scratch space, or if that is a URL in the system's."""
        try:
            if self._own_scratch is None:
                named = None if self.scratch_is_remote else self._scratch
                parent = Path(named or tempfile.gettempdir()).absolute()
                self._own_scratch = self.enter_context(_held_folder(parent))
            return Path(tempfile.mkdtemp(dir=self._own_scratch))
        except OSError as error:
            raise InputError(
                f"Cannot write to the scratch folder: {error}. "
                "Name another with Engine(scratch=...) or --scratch."
            ) from error

    def place(self) -> Location:
        """A new empty place for a temporary store, which workers may have to read."""
        if not self.scratch_is_remote:
            return Folder(self.folder(), durable=False)
        return self.enter_context(_held_prefix(Remote(str(self._scratch))))

    def apart(self) -> "Workspace":
        """A workspace in the same scratch space, which does not end when this one does."""
        return Workspace(self.memory, self.threads, self._scratch)

    def shelf(self, room: int = 0) -> Shelf:
        """Where a task leaves arrays for later ones. ``room`` bytes may stay in memory."""
        return Shelf(self, room)

    def check_wanted(self) -> None:
        """On a worker, this stops a task whose caller has given up."""

    def with_memory(self, memory: int) -> "Workspace":
        """A workspace with another budget, which ends when this one does."""
        return self.enter_context(Workspace(memory, self.threads, self._scratch, self._progress))

    def require(self, needed: int, what: str, cure: str = "") -> None:
        """Refuse ``what`` unless the budget is at least ``needed`` bytes."""
        if needed > self.memory:
            raise over_budget(what, needed, self.memory, cure)

    def progress(self, title: str, total: float | None) -> AbstractContextManager[Progress]:
        return progress_bar(self._progress, title, total)


@contextmanager
def _held_folder(parent: Path) -> Iterator[Path]:
    """A new folder, under a lock that the system gives up when this process ends in any way."""
    parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(parent)
    root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with ExitStack() as held:
            with suppress(OSError, locket.LockError):  # with no locks, it is never cleared
                held.enter_context(locket.lock_file(str(root / "lock"), timeout=0))
                _host_mark(root).touch()
            (root / "data").mkdir()
            yield root / "data"
    finally:
        _remove(root)


@contextmanager
def _held_prefix(parent: Remote) -> Iterator[Remote]:
    """An object store has no locks, so the name tells a later run whether its process lives."""
    mine = f"{_PREFIX}{host_name()}-"
    with suppress(StoreError):
        for name in parent.names() or ():
            if (own := re.fullmatch(rf"{mine}(\d+)-\w{{32}}", name)) and has_ended(int(own[1])):
                parent.child(name).remove()
    root = parent.child(f"{mine}{os.getpid()}-{uuid.uuid4().hex}")
    try:
        yield root
    finally:
        root.remove()


def clear_abandoned(parent: str | os.PathLike[str]) -> None:
    """Remove the scratch that killed runs of this user, on this machine, left in ``parent``."""
    with suppress(OSError), os.scandir(parent) as entries:
        for root in [Path(entry).absolute() for entry in entries if entry.name.startswith(_PREFIX)]:
            with suppress(OSError, locket.LockError):
                is_own = not hasattr(os, "getuid") or root.lstat().st_uid == os.getuid()
                if is_own and not root.is_symlink() and _host_mark(root).exists():
                    with locket.lock_file(str(root / "lock"), timeout=0):
                        pass  # so its run has ended
                    _remove(root)


def _host_mark(root: Path) -> Path:
    """On a shared disk a lock may hold for one machine only. A copy has another name."""
    return root / f"{root.name}.on.{socket.gethostname()}"


def _remove(root: Path) -> None:
    """What cannot go now keeps its mark, for a later run. That is no reason to lose a result."""
    shutil.rmtree(root / "data", ignore_errors=True)
    if not os.path.exists(root / "data"):
        shutil.rmtree(root, ignore_errors=True)
