"""Where an export goes. It appears whole or not at all, and replaces only an earlier export."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from slabwise.errors import InputError, StoreError

MARK = {"creator": "slabwise"}
"""By this an export is known, in the formats that have a place for it."""


def destination(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise InputError(f"Exports go to this machine, and {path} is a URL. Name a local path.")
    return Path(os.path.expanduser(path))


def check_replace(target: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> None:
    if not os.path.lexists(target):
        return
    try:
        replaceable = is_ours(target)
    except (OSError, ValueError):
        replaceable = False
    if not replaceable:
        raise InputError(
            f"{target} exists and is not an export of Slabwise's, so it is never overwritten. "
            "Choose another path."
        )
    if not overwrite:
        raise InputError(
            f"{target} already exists. Choose another path, or replace it with --overwrite."
        )


@contextmanager
def new_file(target: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> Iterator[Path]:
    """Yield a local path to write, and then publish that file as ``target``."""
    check_replace(target, is_ours, overwrite)
    with drafts(target.parent) as folder:
        yield folder / target.name
        check_replace(target, is_ours, overwrite)  # writing may have taken hours
        publish(folder / target.name, target)


@contextmanager
def drafts(folder: Path) -> Iterator[Path]:
    """A hidden folder inside ``folder``, from which a rename publishes a file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        hidden = tempfile.TemporaryDirectory(prefix=".slabwise-draft-", dir=folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Choose another path.") from error
    try:
        with hidden as name:
            yield Path(name)
    except OSError as error:
        raise StoreError(
            f"Cannot write to {folder}: {error}. Free some space, or choose another path."
        ) from error


def publish(draft: Path, target: Path) -> None:
    for path in draft.iterdir() if draft.is_dir() else [draft]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    os.replace(draft, target)
