"""Where an export goes. It appears whole or not at all, and replaces only an earlier export."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, StoreError
from slabwise.readers.files.remote import File, RemoteFile, is_web_url
from slabwise.store.location import Remote, expanded, locate, patiently

MARK = {"creator": "slabwise"}
"""By this an export is known, in the formats that have a place for it."""


def destination(path: str | os.PathLike[str]) -> File:
    if not isinstance(location := locate(path), Remote):
        return Path(expanded(path))
    if is_web_url(location.url):
        raise InputError(f"{location} is a web address, which can only be read. Choose another.")
    return RemoteFile(*location.filesystem_and_key)


def _reporting(target: RemoteFile) -> AbstractContextManager[None]:
    return Remote(str(target)).reporting("write")


def kind_at(target: File) -> str | None:
    """Whether there is a "file" or a "directory" at ``target``, or nothing."""
    if isinstance(target, Path):
        return "directory" if target.is_dir() else "file" if os.path.lexists(target) else None
    with _reporting(target):
        try:
            return target.filesystem.info(target.key)["type"]
        except FileNotFoundError:
            return None


def check_replace(target: File, is_ours: Callable[[File], bool], overwrite: bool) -> None:
    if (kind := kind_at(target)) is None:
        return
    try:
        replaceable = kind == "file" and is_ours(target)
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
def new_file(
    target: File,
    is_ours: Callable[[File], bool],
    overwrite: bool,
    workspace: Workspace | None = None,
) -> Iterator[Path]:
    """Yield a local path to write, and then publish that file as ``target``."""
    check_replace(target, is_ours, overwrite)
    with drafts(target.parent, workspace) as folder:
        yield folder / target.name
        check_replace(target, is_ours, overwrite)  # writing may have taken hours
        publish(folder / target.name, target)


@contextmanager
def drafts(folder: File, workspace: Workspace | None = None) -> Iterator[Path]:
    """A hidden folder in ``folder``, from which a rename publishes, or scratch for a URL."""
    cure = "choose another path"
    if isinstance(folder, RemoteFile):
        folder = workspace.folder() if workspace else Path(tempfile.gettempdir())
        cure = "name another scratch folder with --scratch" if workspace else "set TMPDIR"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        hidden = tempfile.TemporaryDirectory(prefix=".slabwise-draft-", dir=folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Allow it, or {cure}.") from error
    try:
        with hidden as name:
            yield Path(name)
    except OSError as error:
        raise StoreError(
            f"Cannot write to {folder}: {error}. Free some space, or {cure}."
        ) from error


def publish(draft: Path, target: File) -> None:
    """An object store shows an object only once all of it has come."""
    if isinstance(target, RemoteFile):
        with _reporting(target):
            if not target.filesystem.async_impl:  # object stores have no folders
                target.filesystem.makedirs(target.parent.key, exist_ok=True)
            target.filesystem.put_file(str(draft), target.key)
        return
    for path in draft.iterdir() if draft.is_dir() else [draft]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    patiently(os.replace, draft, target)


def remove(target: File) -> None:
    if isinstance(target, Path):
        return target.unlink()
    with _reporting(target):
        target.filesystem.rm_file(target.key)
