"""Files in shares, which tasks read apart, with the errors of one reader that takes them in turn.

A task that starts in the middle of a text file knows neither its line's number, nor what the lines
above have settled. It guesses. If that turns out to matter, it is told, and runs again.
"""

import codecs
import io
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any, TypeVar

from slabwise.engine.crew import Crew
from slabwise.engine.session import Session
from slabwise.engine.threads import ordered_map
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.files.remote import File, RemoteFile, file_size
from slabwise.readers.files.text import open_text, text_size

T = TypeVar("T")
LEAST_BYTES = 1 << 20  # less is read here sooner than workers can be told of it
_MOST_BYTES = 256 << 20  # of a share, which is what a lost worker costs
_WINDOW = 1 << 16  # in which a cut looks for the start of a row
_CUT_ENCODINGS = ("utf-8", "ascii", "iso8859", "cp125")  # each line of these decodes by itself


class OpenQuoteError(InputError):
    """Text ends inside quotes. If it is a stretch, the fault may be the cut's."""


class Stretch(RemoteFile):
    """Whole lines of a file: its bytes from ``start`` to ``stop``, or to its end.

    It is named as the user named the file, and opens in a process with another working folder.
    ``n_before`` counts the lines above it, once that is known.
    """

    def __init__(self, file: File, start: int = 0, stop: int | None = None) -> None:
        self._file, self._shown = file.absolute() if isinstance(file, Path) else file, str(file)
        self.name, self.suffix, self.size = file.name, file.suffix, file_size(file)
        self.start, self.stop, self.n_before = start, stop, None if start else 0

    def __str__(self) -> str:
        return self._shown

    @property
    def is_whole(self) -> bool:
        return not self.start and self.stop is None

    def is_there(self) -> bool:
        file = self._file
        with suppress(OSError):
            size = file_size(file) if isinstance(file, Path) else file.filesystem.size(file.key)
            return size == self.size
        return False

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        with self._file.open("rb") as file:
            if self.start:
                file.seek(self.start)
            yield file if self.stop is None else io.BufferedReader(_UpTo(file, self.stop))


class _UpTo(io.RawIOBase):
    def __init__(self, file: Any, stop: int) -> None:
        self._file, self._stop = file, stop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: self._stop - self._file.tell()])


def lines_above(path: File, n_header: int) -> tuple[int, int]:
    """How many of the lines of ``path`` are the header's, and how many lie above its first row."""
    if isinstance(path, Stretch) and path.start:
        return 0, path.n_before or 0
    return n_header, n_header


@dataclass
class Share:
    """What one task reads: some ``parts``, or one that is the ``stretch`` of a file that was cut.

    ``known`` is what the stretches of that file have settled so far.
    """

    parts: list[Any]
    n_bytes: int
    stretch: Stretch | None = None
    known: Any = None


def crew_for(workspace: Workspace, n_bytes: int, places: Sequence[Any]) -> Crew:
    """The workers, if ``n_bytes`` are worth their while, and they see ``places``."""
    if isinstance(workspace, Session) and n_bytes >= LEAST_BYTES:
        return workspace.crew(places)
    return Crew(workspace)


def readers_of(files: Sequence[Any], workspace: Workspace) -> tuple[Crew, int]:
    """Who is to read ``files``, and the bytes of a share. None stands for data in memory."""
    if not (getattr(workspace, "on_cluster", False) and all(map(_may_travel, files))):
        return Crew(workspace), 0
    n_bytes = sum(file_size(file) or 0 for file in files)
    crew = crew_for(workspace, n_bytes, [Stretch(files[0]), Stretch(files[-1])])
    return crew, -(-n_bytes // crew.n_tasks(n_bytes, LEAST_BYTES // 2, _MOST_BYTES))


def _may_travel(file: File | None) -> bool:
    """A password stays in this process, and a web server may give a file only once, or whole."""
    if isinstance(file, RemoteFile):
        return not (file.is_web or file.filesystem.storage_options.get("password"))
    return file is not None and file.is_file()


def cut_text(
    file: File,
    encoding: str | None,
    n_header: int,
    size: int,
    begins_row: Callable[[bytes], bool] = bool,
) -> list[Stretch]:
    """Stretches of about ``size`` bytes. A compressed file cannot be cut."""
    total = text_size(file) or 0
    count = round(total / size)
    if count < 2 or not codecs.lookup(encoding or "utf-8").name.startswith(_CUT_ENCODINGS):
        return [Stretch(file)]
    with open_text(file, encoding) as text:
        head = sum(4 * len(line) + 4 for line in islice(text, n_header))

    def next_row(offset: int) -> int:
        if isinstance(file, RemoteFile):
            window = file.read_range(offset, offset + _WINDOW)
        else:
            with Stretch(file, offset).open() as stream:
                window = stream.read(_WINDOW)
        window, at = window[: window.rfind(b"\n") + 1], 0
        while (at := window.find(b"\n", at) + 1) and not begins_row(window[at:]):
            pass
        return at and offset + at

    offsets = [at for n in range(1, count) if (at := total * n // count) > head]
    is_slow = isinstance(file, RemoteFile) and file.filesystem.async_impl
    starts = sorted({0, *ordered_map(next_row, offsets, 16 if is_slow else 1)})
    return [
        Stretch(file, start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True)
    ]


def gathered(shares: Sequence[Share], size: int) -> list[Share]:
    """``shares``, with small neighbours joined."""
    joined = [shares[0]]
    for share in shares[1:]:
        last = joined[-1]
        if last.stretch or share.stretch or last.n_bytes + share.n_bytes // 2 > size:
            joined.append(share)
        else:
            joined[-1] = Share(last.parts + share.parts, last.n_bytes + share.n_bytes)
    return joined


def read_shares(
    crew: Crew,
    read: Callable[[Workspace, Share], T],
    shares: Sequence[Share],
    guessed_right: Callable[[Share, T], bool] = lambda *_: True,
) -> Generator[tuple[Share, T], None, None]:
    """Each share with its result, in order.

    The caller notes in ``read`` and in the shares what each result settles. When a task has failed
    or has not ``guessed_right``, it and the rest are sent again, and its outcome is then final.
    """
    shares, done = list(shares), 0
    while (first := done) < len(shares):
        try:
            with closing(crew.map(read, shares[first:], "Reading")) as results:
                for found in results:
                    if done > first and not guessed_right(shares[done], found):
                        break
                    yield shares[done], found
                    done += 1
        except InputError as error:
            stretch = shares[done].stretch
            if isinstance(error, OpenQuoteError) and stretch and stretch.stop is not None:
                while (following := shares.pop(done + 1).stretch) and following.stop is not None:
                    pass
                stretch.stop = None
            elif done == first:
                raise
        if done < len(shares) and (stretch := shares[done].stretch) and stretch.n_before is None:
            _count_lines_above(crew, [share.stretch for share in shares[: done + 1]])


def _count_lines_above(crew: Crew, stretches: list[Any]) -> None:
    """For the last of ``stretches``, from the nearest one for which that is known."""
    known = max(n for n, each in enumerate(stretches) if each and each.n_before is not None)
    counts = list(crew.map(_count_lines, stretches[known:-1], "Counting lines"))
    for (above, stretch), count in zip(pairwise(stretches[known:]), counts, strict=True):
        stretch.n_before = above.n_before + count


def _count_lines(_: Workspace, stretch: Stretch) -> int:
    with open_text(stretch, "latin-1") as text:
        return sum(block.count("\n") for block in iter(lambda: text.read(1 << 20), ""))
