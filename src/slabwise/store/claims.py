"""One writer at a time, on a disk or an object store, neither of which need offer a lock.

A writer puts a small file, its *claim*, into the folder, and then lists the folder. Of two writers
at most one finds its claim alone. If both see the other's, both withdraw and try again later. The
holder rewrites its claim every few seconds, so one that was killed is known by its silence, or
sooner, on the same machine, by the end of its process.
"""

import functools
import os
import random
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from slabwise.errors import InputError, StoreError, note
from slabwise.store.location import Folder, Location

PREFIX = ".writing-"
BEAT_SECONDS, SILENCE_SECONDS = 3.0, 30.0
_WITHDRAWN = b"withdrawn"  # for a bucket that gives the right to put, but not to delete
_ours: set[tuple[str, str]] = set()


@functools.cache
def host_name() -> str:
    """Differs wherever process ids do, as between containers that share a host name."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"


def contents(location: Location) -> list[str] | None:
    """``location.names()``, without claims."""
    names = location.names()
    return None if names is None else [name for name in names if not name.startswith(PREFIX)]


def has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return not psutil.pid_exists(pid)


class Claim:
    """The right to write at ``location``. Get one from ``claimed``."""

    def __init__(self, location: Location, refusal: str) -> None:
        self.location, self._refusal = location, refusal
        pid = os.getpid()
        self.name = f"{PREFIX}{host_name()}-{pid}-{self._stamp(pid)}-{uuid.uuid4().hex[:12]}"

    def is_held(self) -> bool:
        """False once another writer has taken this one for dead, or the store has been replaced."""
        return self.location.read(self.name) not in (None, _WITHDRAWN)

    def check(self) -> None:
        if not self.is_held():
            raise StoreError(
                f"{self.location} was replaced or taken over by another process while this one "
                "was writing to it. Run one at a time."
            )

    def take(self) -> None:
        while True:
            start = time.monotonic()
            self.location.write(self.name, b"")
            if not self._rivals():
                self.location.write(self.name, b"held")
                return
            self.withdraw(self.name)
            time.sleep(random.SystemRandom().uniform(0, 4 * (time.monotonic() - start)))
            self.await_rivals()

    def await_rivals(self) -> None:
        """Return once there are none, and refuse as soon as one shows that it holds and lives."""
        first_seen: dict[str, tuple[bytes, float]] = {}
        pause = 0.01
        while rivals := self._rivals():
            for name, state in rivals.items():
                before, since = first_seen.setdefault(name, (state, time.monotonic()))
                if state and (state != before or self._lives(name)):
                    raise InputError(self._refusal)
                if time.monotonic() - since > SILENCE_SECONDS:
                    note(f"A process that was writing {self.location} has stopped. Taking over.")
                    self.withdraw(name)
            time.sleep(pause := min(2 * pause, BEAT_SECONDS / 4))

    def beat(self, stop: threading.Event) -> None:
        while not stop.wait(BEAT_SECONDS):
            with suppress(StoreError):
                if self.is_held():
                    self.location.write(self.name, f"held {time.time()}".encode())

    def withdraw(self, name: str) -> None:
        with suppress(StoreError):
            self.location.child(name).remove()
            if self.location.read(name) is not None:
                self.location.write(name, _WITHDRAWN)

    def _rivals(self) -> dict[str, bytes]:
        """The others' claims: empty while a writer only asks. Dead writers' are cleared."""
        rivals = {}
        for name in self.location.names() or ():
            if not name.startswith(PREFIX) or name == self.name:
                continue
            if (state := self.location.read(name)) is None or state == _WITHDRAWN:
                continue
            if self._lives(name) is False:
                self.withdraw(name)
            else:
                rivals[name] = state
        return rivals

    def _lives(self, name: str) -> bool | None:
        """Whether a claim's writer is running, or None if only its beat can tell."""
        host, pid, stamp, *_ = [*name.removeprefix(PREFIX).split("-"), "", ""]
        if host != host_name() or not pid.isdecimal():
            return None
        if int(pid) == os.getpid():
            return (str(self.location), name) in _ours
        return False if has_ended(int(pid)) else stamp == self._stamp(int(pid)) or None

    def _stamp(self, pid: int) -> str:
        """Tells a process from a later one with its id, and a folder from a copy of it."""
        started = 0.0
        with suppress(psutil.Error):
            started = psutil.Process(pid).create_time()
        return f"{zlib.crc32(os.fsencode(f'{started:.0f} {self.location}')):08x}"


@contextmanager
def claimed(location: Location, refusal: str) -> Iterator[Claim]:
    """Be the only writer at ``location``, or raise an `InputError` that says ``refusal``."""
    claim, stop = Claim(location, refusal), threading.Event()
    heart = threading.Thread(target=claim.beat, args=(stop,), name="slabwise-claim", daemon=True)
    is_new = isinstance(location, Folder) and location.names() is None
    _ours.add((str(location), claim.name))
    try:
        claim.take()
        heart.start()
        yield claim
    finally:
        stop.set()
        if heart.is_alive():
            heart.join()
        claim.withdraw(claim.name)
        _ours.discard((str(location), claim.name))
        if is_new and heart.ident and isinstance(location, Folder):
            with suppress(OSError):
                location.path.rmdir()  # only if nothing came of the claim
