"""Where a store lies: a local folder or an fsspec URL, seen as named pieces of bytes."""

import functools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from slabwise.errors import InputError, SlabwiseError, StoreError

PathLike = str | os.PathLike[str]


class Folder:
    """A local folder. Writes are synced to the disk, unless it is not ``durable``."""

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        self.path, self.durable = path, durable

    def __str__(self) -> str:
        return str(self.path)

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name, durable=self.durable)

    def names(self) -> list[str] | None:
        """What is directly inside, or None if there is no such folder."""
        with _reporting("read", self):
            return sorted(os.listdir(self.path)) if self.path.is_dir() else None

    def read(self, key: str) -> bytes | None:
        with _reporting("read", self), suppress(FileNotFoundError, NotADirectoryError):
            return (self.path / key).read_bytes()
        return None

    def write(self, key: str, *pieces: Any) -> None:
        target = self.path / key
        with _reporting("write", self):
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(target, "wb") as file:
                file.writelines(pieces)
                if self.durable:
                    file.flush()
                    os.fsync(file.fileno())

    def replace(self, key: str, content: bytes) -> None:
        """Write ``key`` so that a reader, or a crash, finds the old content or the new."""
        draft = f".{key}.{uuid.uuid4().hex}"
        self.write(draft, content)
        with _reporting("write", self):
            os.replace(self.path / draft, self.path / key)
            sync_folder(self.path)

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)


class Remote:
    """A prefix on an object store. Credentials come from each process's own environment."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def __str__(self) -> str:
        return self.url

    def __reduce__(self) -> tuple:
        return Remote, (self.url,)

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        try:
            return fsspec.core.url_to_fs(
                self.url, skip_instance_cache=True, use_listings_cache=False
            )
        except (ImportError, ValueError) as error:
            cure = "Install Slabwise's s3 extra" if self.url.startswith("s3") else "Check the URL"
            raise InputError(f"Cannot use {self.url}: {error}. {cure}.") from error

    def child(self, name: str) -> "Remote":
        filesystem, root = self._opened
        child = Remote(f"{self.url}/{name}")
        child._opened = filesystem, f"{root}/{name}"
        return child

    def names(self) -> list[str] | None:
        """What is directly inside, or None if there is no such prefix."""
        filesystem, root = self._opened
        with _reporting("read", self), suppress(FileNotFoundError):
            paths = filesystem.ls(root, detail=False)
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)
        return None

    def read(self, key: str) -> bytes | None:
        filesystem, root = self._opened
        with _reporting("read", self), suppress(FileNotFoundError):
            return filesystem.cat_file(f"{root}/{key}")
        return None

    def write(self, key: str, *pieces: Any) -> None:
        filesystem, root = self._opened
        with _reporting("write", self):
            filesystem.pipe_file(f"{root}/{key}", b"".join(pieces))

    def replace(self, key: str, content: bytes) -> None:
        """One object is put whole or not at all."""
        self.write(key, content)

    def remove(self) -> None:
        filesystem, root = self._opened
        with suppress(Exception):  # this tidies up, and must not hide the error that led here
            filesystem.rm(root, recursive=True)


Location = Folder | Remote


def locate(path: "PathLike | Location") -> Location:
    """The location that a user's path or URL names."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"Expected a path or a URL, but got {path!r:.60}.")
    text = os.fspath(path).removeprefix("file://").removeprefix("local://")
    return Remote(text) if "://" in text else Folder(Path(text).expanduser().resolve())


def sync_folder(path: PathLike) -> None:
    """Make the names in a folder survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reporting(verb: str, location: Location) -> Iterator[None]:
    # Object stores' clients raise exception types of their own.
    failures = OSError if isinstance(location, Folder) else Exception
    try:
        yield
    except SlabwiseError:
        raise
    except failures as error:
        cure = (
            "the free space and the permissions"
            if failures is OSError
            else "the URL and credentials"
        )
        raise StoreError(f"Cannot {verb} {location}: {error}. Check {cure}.") from error
