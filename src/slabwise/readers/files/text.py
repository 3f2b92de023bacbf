"""Text files, opened with the same limits and the same errors for every reader."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TextIO

from slabwise.errors import InputError
from slabwise.readers.files.remote import File, file_size

MAX_LINE_LENGTH = 1_000_000
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@contextmanager
def open_text(path: File, encoding: str | None) -> Iterator[TextIO]:
    """The text of a file, perhaps a compressed one, with every line ending as a newline."""
    unpack = COMPRESSIONS.get(path.suffix.lower(), nullcontext)
    try:
        with path.open("rb") as packed, unpack(packed) as raw:
            yield io.TextIOWrapper(raw, encoding or "utf-8-sig")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). If it is text, name its encoding "
            "with encoding= or --encoding. Windows programs often write cp1252 or utf-16."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Check that the file is whole and is what its name says."
        ) from error


def text_size(path: File) -> int | None:
    """How many bytes of text there are to read, if that is known."""
    return None if path.suffix.lower() in COMPRESSIONS else file_size(path)


def check_encoding(encoding: str) -> None:
    try:
        "text".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"{encoding!r} is not an encoding. Common ones are utf-8, cp1252 and utf-16."
        ) from None


def read_lines(file: TextIO, path: File) -> Iterator[str]:
    """The lines of a file just opened, each checked, and without a byte-order mark."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if "\0" in line:
            raise zero_byte(path, number)
        if len(line) > MAX_LINE_LENGTH:
            raise line_too_long(path, number)
        yield line.removeprefix("\ufeff")


def zero_byte(path: File, number: int) -> InputError:
    return InputError(
        f"{path}, line {number}: there is a zero byte, so the file is damaged, is not text, or is "
        "not UTF-8. If it is UTF-16, name that with encoding= or --encoding."
    )


def line_too_long(path: File, number: int) -> InputError:
    return InputError(
        f"{path}, line {number}: the line is longer than the limit of {MAX_LINE_LENGTH:,} "
        "characters. Put one entry on each line."
    )


def quoted(text: object) -> str:
    """A user's text for a message: short, and with no control characters."""
    text = str(text)
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:60])
    return f'"{shown}{"..." if len(text) > 60 else ""}"'
