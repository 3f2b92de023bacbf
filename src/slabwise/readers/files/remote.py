"""A user's file at a URL, with as much of ``pathlib.Path`` as the readers use."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, SlabwiseError, without_secrets
from slabwise.store.connections import connect, forget_clients
from slabwise.store.spill import writing_scratch

_BLOCK = 2**22


class RemoteFile:
    """``key`` is the path in ``filesystem``, and ``size`` is None if the server gave none."""

    def __init__(self, filesystem: Any, key: str, size: int | None = None) -> None:
        self.filesystem, self.key, self.size = filesystem, key, size
        self.is_web = is_web_url(key)
        path = PurePosixPath(key.partition("?")[0] if self.is_web else key)
        self.name, self.stem, self.suffix = path.name, path.stem, path.suffix
        self.parts = path.parts

    def __str__(self) -> str:
        return without_secrets(self.filesystem.unstrip_protocol(self.key))

    @property
    def parent(self) -> "RemoteFile":
        return RemoteFile(self.filesystem, self.key.rpartition("/")[0])

    def __truediv__(self, name: str) -> "RemoteFile":
        return RemoteFile(self.filesystem, f"{self.key}/{name}")

    def files(self) -> list["RemoteFile"]:
        """Every file below this folder."""
        with _reporting(self):
            found = self.filesystem.find(self.key, detail=True)
        return [
            RemoteFile(self.filesystem, key, facts.get("size"))
            for key, facts in sorted(found.items())
            if facts["type"] == "file" and not key.endswith("/")
        ]

    def read_range(self, start: int, stop: int) -> bytes:
        with _reporting(self):
            return self.filesystem.cat_file(self.key, start=start, end=stop)

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        """From the web it is a stream that cannot seek, as not every server gives ranges."""
        with (
            _reporting(self),
            self.filesystem.open(self.key, mode, block_size=0 if self.is_web else _BLOCK) as file,
        ):
            yield file


File = Path | RemoteFile


@contextmanager
def _reporting(name: object) -> Iterator[None]:
    """Each protocol's client raises types of its own."""
    try:
        yield
    except (SlabwiseError, UnicodeError, MemoryError):
        raise
    except Exception as error:
        forget_clients()
        cure = "Check the URL and credentials, and that the file is whole"
        if isinstance(error, ImportError) and str(name).startswith("s3"):
            cure = "Install Slabwise's s3 extra"
        cause = str(error) or type(error).__name__
        raise InputError(f"Cannot read {name}: {cause}. {cure}.") from None


def find_remote(url: str) -> tuple[list[RemoteFile], RemoteFile | None]:
    """The file at ``url`` or the matches of a pattern; or a folder's files, and that folder."""
    with _reporting(url):
        filesystem, key = connect(url)
        place = RemoteFile(filesystem, key)
        try:
            facts = filesystem.info(key)
        except FileNotFoundError:
            found = filesystem.glob(key, detail=True) if is_pattern(url) else {}
        else:
            if facts["type"] == "directory":
                return place.files(), place
            found = {key: facts}
    files = ((key, facts) for key, facts in sorted(found.items()) if facts["type"] == "file")
    return [RemoteFile(filesystem, key, facts.get("size")) for key, facts in files], None


def is_web_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def is_pattern(url: str) -> bool:
    """On the web, a question mark starts the query."""
    return glob.has_magic(url.partition("?")[0] if is_web_url(url) else url)


def file_size(file: File) -> int | None:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def local_copy(file: File, workspace: Workspace) -> Path:
    """The file itself if it is local, and otherwise a copy in the scratch space."""
    if isinstance(file, Path):
        return file
    copy = workspace.folder() / file.name
    with file.open() as source:
        while block := source.read(_BLOCK):
            with writing_scratch(copy.parent), copy.open("ab") as target:
                target.write(block)
    copy.touch()
    return copy
