"""Atomic writes: a store appears whole, or not at all."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from slabwise.errors import InputError, SlabwiseError, StoreError
from slabwise.sizes import bytes_text
from slabwise.store.claims import Claim, claimed, contents, has_ended, host_name
from slabwise.store.dimensions import name_dimensions
from slabwise.store.header import METADATA, SEGMENTS, find_header, write_header
from slabwise.store.location import (
    Folder,
    Location,
    PathLike,
    Remote,
    locate,
    patiently,
    sync_folder,
)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(path: PathLike | Location, overwrite: bool) -> Location:
    """Refuse a destination where writing would lose something, or cannot succeed."""
    location = locate(path)
    names = contents(location)
    if isinstance(location, Remote):
        if names:
            raise InputError(
                f"{location} already exists, and an object store cannot overwrite it safely. "
                "Choose another URL, or remove the old store first."
            )
        return location
    if names:
        _check_replaceable(location, names, overwrite)
    elif names is not None and (location.path.samefile(".") or os.path.ismount(location.path)):
        raise InputError(
            f"A store cannot replace {location}, which is the current folder or a mount point. "
            "Give it a name inside it."
        )
    _check_folder(location.path if names is None else location.path.parent)
    return location


def _nearest(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def place_beside(location: Location) -> str:
    """The nearest folder that exists above ``location``, or its prefix on an object store."""
    if isinstance(location, Folder):
        return str(_nearest(location.path.parent))
    return location.url.rpartition("/")[0]


def _check_folder(path: Path) -> None:
    nearest = _nearest(path)
    if not nearest.is_dir():
        raise InputError(f"{nearest} exists and is a file, not a store. Choose another path.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {nearest}: {error.strerror}. Choose another path."
        ) from error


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
    ours = {METADATA, SEGMENTS, ".DS_Store", *header["members"]}
    if strangers := [n for n in names if n not in ours and not n.startswith(f".{METADATA}.")]:
        raise InputError(
            f"{location} holds {strangers[0]}, which is no part of the store and would be lost. "
            "Move it out, or choose another path."
        )
    Claim(location, _busy(location)).await_rivals()


def check_writable(path: PathLike | Location, overwrite: bool) -> None:
    """``check_destination``, before long work. On an object store it tries a small write too."""
    if isinstance(target := check_destination(path, overwrite), Remote):
        with claimed(target, _busy(target)):
            pass


def overlaps(path: PathLike, *others: Any) -> bool:
    """Whether one of ``others`` is a path that lies in ``path``, or that holds it."""
    paths = (path, *(other for other in others if isinstance(other, str | os.PathLike) and other))
    place, *rest = (f"{locate(each)}/" for each in paths)
    return any(place.startswith(other) or other.startswith(place) for other in rest)


def check_space(path: PathLike | Location, n_bytes: int, what: str = "The store") -> None:
    """Refuse output that the disk has no room for. An object store has no stated limit."""
    if isinstance(location := locate(path), Folder):
        with location.reporting("write"):
            free = shutil.disk_usage(nearest := _nearest(location.path)).free
        if n_bytes > free:
            other = "path" if location.durable else "scratch folder, with Engine(scratch=...)"
            raise InputError(
                f"{what} would take {bytes_text(n_bytes)}, and the disk of {nearest} has "
                f"{bytes_text(free)} of free space. Free some, or choose another {other}."
            )


@contextmanager
def new_store(
    path: PathLike | Location, kind: str, *, overwrite: bool = False
) -> Iterator[tuple[Location, dict[str, Any]]]:
    """Yield a place for a store's arrays and a dict for its attributes; then publish the store."""
    target = check_destination(path, overwrite)
    attributes: dict[str, Any] = {}
    drafting = _in_place(target) if isinstance(target, Remote) else _drafted(target, overwrite)
    with drafting as (draft, check):
        yield draft, attributes
        name_dimensions(draft, kind, attributes)
        check()
        write_header(draft, kind, attributes)


def save_or_rescue(save: Callable[..., None], path: PathLike, overwrite: bool) -> None:
    """``save(path, overwrite=...)``. If that fails, the work is saved elsewhere, and not lost."""
    with rescuing(save):
        save(path, overwrite=overwrite)


@contextmanager
def rescuing(save: Callable[..., None]) -> Iterator[None]:
    """If writing a model's output fails, ``save`` the model where that can be done."""
    try:
        yield
    except (SlabwiseError, OSError) as error:
        for folder in (os.curdir, tempfile.gettempdir()):
            rescue = os.path.join(folder, f"rescued-model-{uuid.uuid4().hex[:8]}.zarr")
            try:
                save(rescue)
            except SlabwiseError:
                continue
            where = os.path.abspath(rescue)
            raise StoreError(f"{error} The model is not lost: it is saved at {where}.") from error
        raise


def _busy(location: Location) -> str:
    return f"Another process is writing {location}. Wait for it, or choose another path."


@contextmanager
def _in_place(target: Remote) -> Iterator[tuple[Location, Callable[[], Any]]]:
    """An object store has no rename, so the writer claims the prefix, and the header comes last."""
    with claimed(target, _busy(target)) as claim:
        check_destination(target, overwrite=False)  # another writer may just have finished
        try:
            yield target, claim.check
        except BaseException:
            with suppress(StoreError):
                if claim.is_held():
                    # The header first, in case it was put and only the reply was lost.
                    for name in sorted(target.written_names() - {claim.name}, key=METADATA.__ne__):
                        target.child(name).remove()
            raise


@contextmanager
def _drafted(target: Folder, overwrite: bool) -> Iterator[tuple[Location, Callable[[], Any]]]:
    draft = _draft_beside(target)
    try:
        yield draft, lambda: check_destination(target, overwrite)  # writing may have taken hours
        _publish(draft, target, overwrite)
    finally:
        draft.remove()


def _draft_beside(target: Folder) -> Folder:
    """A hidden name beside ``target``. Drafts that killed processes left there are removed."""
    prefix = f".{os.fsdecode(os.fsencode(target.path.name)[:100])}.draft.{host_name()}."
    with suppress(OSError):
        for name in os.listdir(target.path.parent):
            owner = name.removeprefix(prefix).partition(".")[0]
            if name.startswith(prefix) and owner.isdecimal() and has_ended(int(owner)):
                Folder(target.path.with_name(name)).remove()
    name = f"{prefix}{os.getpid()}.{uuid.uuid4().hex[:8]}"
    return Folder(target.path.with_name(name), durable=target.durable)


def _publish(draft: Folder, target: Folder, overwrite: bool) -> None:
    """Give the draft the target's name. A store that had that name gets the draft's."""
    with suppress(OSError):
        shutil.copymode(target.path, draft.path)
        target.path.rmdir()  # only if it is empty; Windows renames onto no folder at all
    draft.sync()
    with target.reporting("write"):
        try:
            patiently(os.rename, draft.path, target.path)  # which replaces only an empty folder
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not overwrite:
                check_destination(target, overwrite)
                raise InputError(_busy(target)) from None
            if not _exchange(draft.path, target.path):
                _swap_in_steps(draft.path, target.path)
        if draft.durable:
            sync_folder(target.path.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system can."""
    if sys.platform != "linux":
        return False
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0


def _swap_in_steps(draft: Path, target: Path) -> None:
    # Not named as a draft, so that it is never tidied away if the process dies here.
    aside = target.with_name(f"{target.name}.replaced-{uuid.uuid4().hex[:8]}")
    patiently(os.rename, target, aside)
    try:
        patiently(os.rename, draft, target)
    except OSError:
        patiently(os.rename, aside, target)
        raise
    with suppress(OSError):
        os.rename(aside, draft)
