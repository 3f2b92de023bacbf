"""Atomic writes: a store appears whole, or not at all."""

import ctypes
import glob
import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from slabwise.errors import InputError, StoreError
from slabwise.store.header import METADATA, find_header, header_document
from slabwise.store.location import Folder, Location, PathLike, Remote, locate, sync_folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(path: PathLike | Location, overwrite: bool) -> Location:
    """Refuse a destination where writing would lose something."""
    location = locate(path)
    names = location.names()
    if isinstance(location, Remote):
        if names:
            raise InputError(
                f"{location} already exists, and an object store cannot overwrite it safely. "
                "Choose another URL, or remove the old store first."
            )
    elif names is None:
        _check_new_folder(location.path)
    elif names:
        _check_replaceable(location, names, overwrite)
    elif location.path.samefile("."):
        raise InputError("A store cannot replace the current folder. Give it a name inside it.")
    return location


def _check_new_folder(path: Path) -> None:
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))
    if not nearest.is_dir():
        raise InputError(f"{nearest} exists and is a file, not a store. Choose another path.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to the folder {nearest}. Choose another path.")


def _check_replaceable(location: Folder, names: list[str], overwrite: bool) -> None:
    header = find_header(location)
    if header is None:
        raise InputError(
            f"{location} exists and is not a Slabwise store, so it is never overwritten. "
            "Choose another path."
        )
    if not overwrite:
        raise InputError(
            f"{location} already exists. Choose another path, or replace it with "
            "overwrite=True or --overwrite."
        )
    if strangers := set(names) - {METADATA, ".DS_Store", *header["members"]}:
        raise InputError(
            f"{location} holds {min(strangers)}, which is no part of the store and would be lost. "
            "Move it out, or choose another path."
        )


@contextmanager
def new_store(
    path: PathLike | Location, kind: str, *, overwrite: bool = False
) -> Iterator[tuple[Location, dict[str, Any]]]:
    """Yield a place for a store's arrays and a dict for its attributes; then publish the store."""
    target = check_destination(path, overwrite)
    store_id = uuid.uuid4().hex
    attributes: dict[str, Any] = {}
    drafting = _claimed(target) if isinstance(target, Remote) else _drafted(target, overwrite)
    with drafting as draft:
        yield draft, attributes
        attributes["members"] = [name for name in draft.names() or () if name[0] != "."]
        draft.write(METADATA, header_document(kind, store_id, attributes))


def check_writable(path: PathLike, overwrite: bool) -> None:
    """``check_destination``, before long work. On an object store it tries a small write too."""
    if isinstance(target := check_destination(path, overwrite), Remote):
        with _claimed(target):
            pass


@contextmanager
def _claimed(target: Remote) -> Iterator[Location]:
    """An object store has no rename, so a writer takes the prefix itself, by a mark of its own.

    Of two writers at most one finds its mark alone, so all that appears after that is its own.
    """
    claim = f".writing-{uuid.uuid4().hex}"
    target.write(claim, b"")
    try:
        if target.names() != [claim]:
            raise InputError(f"Another process is writing {target}. Choose another URL.")
        try:
            yield target
        except BaseException:
            with suppress(StoreError):
                for name in target.names() or ():
                    if not name.startswith(".writing-"):
                        target.child(name).remove()
            raise
    finally:
        target.child(claim).remove()


@contextmanager
def _drafted(target: Folder, overwrite: bool) -> Iterator[Location]:
    draft = _draft_beside(target)
    try:
        yield draft
        check_destination(target, overwrite)  # the write may have taken hours
        _publish(draft, target)
    finally:
        draft.remove()


def _draft_beside(target: Folder) -> Folder:
    """A hidden name beside ``target``. Drafts that killed processes left there are removed."""
    prefix = f".{target.path.name[:100]}.draft.{socket.gethostname()}."
    for stale in target.path.parent.glob(glob.escape(prefix) + "*"):
        owner = stale.name.removeprefix(prefix).partition(".")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            Folder(stale).remove()
    name = f"{prefix}{os.getpid()}.{uuid.uuid4().hex[:8]}"
    return Folder(target.path.with_name(name), durable=target.durable)


def _publish(draft: Folder, target: Folder) -> None:
    """Give the draft the target's name. A store that had that name gets the draft's."""
    try:
        if target.path.exists():
            shutil.copymode(target.path, draft.path)
        if draft.durable:
            for folder, _, _ in os.walk(draft.path):
                sync_folder(folder)
        if not target.names():
            os.rename(draft.path, target.path)
        elif not _exchange(draft.path, target.path):
            # Not named as a draft, so that it is never tidied away if the process dies here.
            aside = target.path.with_name(f"{target.path.name}.replaced-{uuid.uuid4().hex[:8]}")
            os.rename(target.path, aside)
            os.rename(draft.path, target.path)
            os.rename(aside, draft.path)
        if draft.durable:
            sync_folder(target.path.parent)
    except OSError as error:
        raise StoreError(f"Cannot write {target}: {error}. Choose another path.") from error


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0
