"""Where a store lies: a local folder or an fsspec URL, seen as named pieces of bytes."""

import errno
import functools
import os
import re
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from slabwise.errors import InputError, SlabwiseError, StoreError, without_secrets
from slabwise.store.connections import connect, forget_clients

PathLike = str | os.PathLike[str]

RETRY_PAUSES = (0.1, 0.5, 2.0, 5.0)
DEVICE_NAME = re.compile(r"(con|prn|aux|nul|(com|lpt)\d) *(\..*)?", re.IGNORECASE)
"""No file on Windows can have such a name, so none is written anywhere."""
_PIECE_BYTES = 2 << 20
_FLATTENED_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # what pathlib makes of "s3://bucket"


class Folder:
    """A local folder. Writes are synced to the disk, unless it is scratch, so not ``durable``."""

    private = False

    def __init__(self, path: Path, *, durable: bool = True) -> None:
        self.path, self.durable = path, durable

    def __str__(self) -> str:
        return str(self.path)

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name, durable=self.durable)

    def names(self) -> list[str] | None:
        """What is directly inside, or None if there is no such folder."""
        with self.reporting("read"):
            return _unless_absent(lambda path: sorted(os.listdir(path)), self.path)

    def read(self, key: str) -> bytes | None:
        with self.reporting("read"):
            return _unless_absent(Path.read_bytes, self.path / key)

    def size(self, key: str) -> int:
        """The bytes at ``key``, or 0 if that cannot be told. Reading it will say why."""
        with suppress(OSError):
            return (self.path / key).stat().st_size
        return 0

    def read_into(self, key: str, start: int, buffer: Any) -> bool:
        """Fill a buffer of bytes from the byte ``start`` on. False if there are not so many."""
        with self.reporting("read"), suppress(FileNotFoundError), open(self.path / key, "rb") as f:
            f.seek(start)
            return f.readinto(buffer) == len(buffer)
        return False

    def write(self, key: str, *pieces: Any) -> None:
        self.stream(key, pieces)

    def stream(self, key: str, pieces: Iterable[Any]) -> None:
        """``write``, of pieces that need not all be in memory at once."""
        target = self.path / key
        with self.reporting("write"):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fill(target, pieces)

    def _fill(self, target: Path, pieces: Iterable[Any]) -> None:
        # Not emptied first: a task that runs twice must not disturb a reader of its first run.
        with open(target, "wb", opener=_without_emptying) as file:
            file.writelines(pieces)
            if os.fstat(file.fileno()).st_size > file.tell():
                file.truncate()
            if self.durable:
                file.flush()
                os.fsync(file.fileno())

    def replace(self, key: str, content: bytes) -> None:
        """Write ``key`` so that a reader, or a crash, finds the old content or the new."""
        draft = f".{key}.{uuid.uuid4().hex}"
        self.write(draft, content)
        with self.reporting("write"):
            patiently(os.replace, self.path / draft, self.path / key)
            sync_folder(self.path)

    def sync(self) -> None:
        """Make this folder, and every name below it, survive a power cut."""
        if self.durable:
            with self.reporting("write"):
                for folder in (str(self.path.parent), *(found[0] for found in os.walk(self.path))):
                    sync_folder(folder)

    def remove(self) -> None:
        """Remove what can be removed. Tidying up never fails."""
        with suppress(OSError):
            self.path.unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cure = "Check the free space and the permissions"
            if sys.platform == "win32" and isinstance(error, PermissionError):
                cure = "Close whatever has its files open, and check the permissions"
            if not self.durable:
                cure += ", or name another scratch folder with Engine(scratch=...) or --scratch"
            raise StoreError(f"Cannot {verb} {self}: {error}. {cure}.") from error


def _without_emptying(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC, 0o666)


class Remote:
    """A prefix on an object store. Credentials come from each process's own environment.

    A URL that holds a password is ``private``: it is neither shown nor sent to another process.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.private = str(self) != self.url
        self._written: set[str] = set()

    def __str__(self) -> str:
        return without_secrets(self.url)

    def __reduce__(self) -> tuple:
        return Remote, (str(self),)

    def __deepcopy__(self, _: Any) -> "Remote":
        return self

    @functools.cached_property
    def _opened(self) -> tuple[Any, str, Any]:
        """The file system, the path in it, and a lock if it is one connection, as for FTP."""
        with self.reporting("reach"):
            try:
                filesystem, root = connect(self.url)
            except (ImportError, ValueError) as error:
                cure = "Install Slabwise's s3 extra" if self.url[:2] == "s3" else "Check the URL"
                raise InputError(f"Cannot use {self}: {error}. {cure}.") from None
        return filesystem, root, nullcontext() if filesystem.async_impl else threading.Lock()

    @property
    def filesystem_and_key(self) -> tuple[Any, str]:
        return self._opened[:2]

    def child(self, name: str) -> "Remote":
        filesystem, root, lock = self._opened
        child = Remote(f"{self.url}/{name}")
        child._opened, child._written = (filesystem, f"{root}/{name}", lock), self._written
        return child

    def names(self) -> list[str] | None:
        """What is directly inside, or None if there is no such prefix."""
        filesystem, root, lock = self._opened
        with self.reporting("read"), lock, unless_unlisted():
            found = (entry["name"] for entry in filesystem.ls(root, detail=True))
            # S3 lists the marker of an empty folder as that folder's child.
            paths = (path.rstrip("/") for path in found if path != f"{root}/")
            return sorted(path.rpartition("/")[2] for path in paths)
        return None

    def read(self, key: str, **span: int) -> bytes | None:
        filesystem, root, lock = self._opened
        with self.reporting("read"), lock, suppress(FileNotFoundError):
            for pause in RETRY_PAUSES:
                try:
                    return filesystem.cat_file(f"{root}/{key}", **span)
                except Exception as error:
                    if not is_passing(error):
                        raise
                    time.sleep(pause)
            return filesystem.cat_file(f"{root}/{key}", **span)
        return None

    def read_into(self, key: str, start: int, buffer: Any) -> bool:
        content = self.read(key, start=start, end=start + len(buffer)) or b""
        memoryview(buffer)[: len(content)] = content
        return len(content) == len(buffer)

    def size(self, key: str) -> int:
        filesystem, root, lock = self._opened
        with suppress(Exception), lock:
            return filesystem.size(f"{root}/{key}") or 0
        return 0

    def write(self, key: str, *pieces: Any) -> None:
        filesystem, root, lock = self._opened
        path = f"{root}/{key}"
        self._written.add(path)
        with self.reporting("write"), lock:
            if not filesystem.async_impl:  # object stores have no folders
                filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(path, b"".join(pieces))

    def stream(self, key: str, pieces: Iterable[Any]) -> None:
        """An object store takes them in parts, and shows the object when it has the last."""
        filesystem, root, _ = self._opened
        if not filesystem.async_impl:
            return self.write(key, *pieces)
        self.expect([key])
        with self.reporting("write"):
            with filesystem.open(f"{root}/{key}", "wb", 8 << 20, autocommit=False) as file:
                for piece in pieces:
                    file.write(piece)
            file.commit()

    def expect(self, names: Iterable[str]) -> None:
        """Count ``names`` among `written_names`, as other processes write them for this one."""
        self._written.update(f"{self._opened[1]}/{name}" for name in names)

    def replace(self, key: str, content: bytes) -> None:
        """One object is put whole or not at all."""
        self.write(key, content)

    def sync(self) -> None:
        """An object is durable once it is put."""

    def written_names(self) -> set[str]:
        """The names directly inside under which this object, or a child of it, has written."""
        start = f"{self._opened[1]}/"
        inside = (path[len(start) :] for path in list(self._written) if path.startswith(start))
        return {path.partition("/")[0] for path in inside}

    def remove(self) -> None:
        """Remove what can be removed, key by key: ``rm`` would take the path as a pattern."""
        filesystem, root, lock = self._opened
        with suppress(Exception), lock:
            if filesystem.isfile(root):
                filesystem.rm_file(root)
                return
            found = filesystem.find(root, withdirs=not filesystem.async_impl, detail=True)
            for path in sorted(found, reverse=True):
                is_folder = found[path].get("type") == "directory" and not filesystem.async_impl
                with suppress(FileNotFoundError):
                    (filesystem.rmdir if is_folder else filesystem.rm_file)(path)

    @contextmanager
    def reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except SlabwiseError:
            raise
        except Exception as error:  # object stores' clients raise types of their own
            forget_clients()
            raise StoreError(
                f"Cannot {verb} {self}: {str(error) or type(error).__name__}. "
                "Check the URL and credentials."
            ) from (None if self.private else error)


Location = Folder | Remote


def _unless_absent(read: Callable[[Path], Any], path: Path) -> Any:
    """Windows calls a name invalid that cannot exist, as a pattern cannot, or a file's child."""
    try:
        return read(path)
    except OSError as error:
        is_invalid = sys.platform == "win32" and error.errno == errno.EINVAL
        if is_invalid or isinstance(error, FileNotFoundError | NotADirectoryError):
            return None
        raise


@contextmanager
def unless_unlisted() -> Iterator[None]:
    """Pass over a folder that is absent, or that a web server declines to list."""
    try:
        yield
    except Exception as error:
        is_declined = getattr(error, "status", 0) in (403, 405)
        if not (is_declined or isinstance(error, FileNotFoundError)):
            raise


def is_passing(error: BaseException) -> bool:
    """Whether a web server's failure may pass. The clients of object stores retry by themselves."""
    dropped = ("ServerDisconnectedError", "ClientPayloadError", "ClientOSError")
    busy = getattr(error, "status", None) in (408, 429, 500, 502, 503, 504)
    return busy or type(error).__name__ in dropped


def expanded(name: PathLike) -> str:
    """A user's path or URL, without ``file://``, and with ``~`` spelt out."""
    text = os.fsdecode(name)
    if sys.platform == "win32":
        text = re.sub(r"^file:///(?=[A-Za-z]:)", "", text)
    return os.path.expanduser(text.removeprefix("file://"))


def pieces_of(location: Location, key: str) -> Iterator[bytes]:
    """A file that may be too large to read at once. One that is missing has no pieces."""
    for start in range(0, size := location.size(key), _PIECE_BYTES):
        if not location.read_into(key, start, piece := bytearray(min(_PIECE_BYTES, size - start))):
            raise StoreError(f"{location}/{key} changed while it was being read. Try again.")
        yield bytes(piece)


def locate(path: "PathLike | Location") -> Location:
    """The location that a user's path or URL names."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"Expected a path or a URL, but got {path!r:.60}.")
    text = expanded(os.fsdecode(path).removeprefix("local://"))
    if "://" in text:
        return Remote(text)
    slashed = text.replace(os.sep, "/")
    if not os.path.exists(first := slashed.partition("/")[0]):
        if _FLATTENED_URL.match(slashed):
            raise InputError(
                f"{slashed.replace(':/', '://', 1)} is a URL, but it came with a single slash, as "
                "pathlib writes it. Pass the URL as a string."
            )
        if first.startswith("~"):
            raise InputError(
                f"{text} starts with ~, but there is no user {first[1:]}. "
                "Write ~/ for your home folder, or ./ before a name that starts with ~."
            )
    try:
        if "\0" in text:  # which realpath lets pass on Windows
            raise ValueError("embedded null byte")
        return Folder(Path(os.path.realpath(text)))
    except (OSError, ValueError) as error:
        raise InputError(f"{text!r} cannot be used as a path: {error}. Choose another.") from error


def address(location: Location) -> str:
    """What opens ``location`` again. Unlike ``str``, it keeps a password."""
    return location.url if isinstance(location, Remote) else str(location)


def patiently(rename: Callable[[Path, Path], None], old: Path, new: Path) -> None:
    """Windows renames nothing that is open, as it is for a moment to a reader or a scanner."""
    for pause in RETRY_PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return rename(old, new)
        time.sleep(pause)
    return rename(old, new)


def sync_folder(path: PathLike) -> None:
    """Make the names in a folder survive a power cut, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
