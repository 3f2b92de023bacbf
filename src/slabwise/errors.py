"""What Slabwise tells its user: errors, warnings and notes."""

import itertools
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_log = logging.getLogger("slabwise")
_held: ContextVar[list[str] | None] = ContextVar("held notes", default=None)
_PACKAGE = os.path.dirname(__file__) + os.sep
_PASSWORD = re.compile(r"(://[^/\s:]*:)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*\?)[^\s'\"]*[^\s'\".:,]")


def without_secrets(text: str) -> str:
    """``text`` with the passwords in its URLs blanked out, and their queries, which may be signed.

    >>> without_secrets("ftp://ann:sesame@host/x and https://host/x?sig=sesame.")
    'ftp://ann:***@host/x and https://host/x?***.'
    """
    return _QUERY.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))


class SlabwiseError(Exception):
    """Base of every error that Slabwise raises on purpose."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(SlabwiseError, ValueError):
    """A bad argument or file. The message names the cause and the cure."""


class NoRowsError(InputError):
    """A table with its columns, but nothing in them."""


class StoreError(SlabwiseError):
    """A store that is damaged, unfinished, too new, or could not be written."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had converged."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn of a doubtful result, at the line from which the user called Slabwise."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda file: file.startswith(_PACKAGE), files)
    warnings.warn(without_secrets(message), category, stacklevel=len(list(ours)) + 1)


def note(message: str) -> None:
    """Tell the user of a choice made on their behalf.

    Notes have the level WARNING so that they reach standard error with no logging set up.
    """
    if (held := _held.get()) is not None:
        held.append(message)
    else:
        _log.warning("%s", without_secrets(message))


@contextmanager
def held_notes() -> Iterator[list[str]]:
    """Gather this thread's notes and show none, as a worker does for its caller."""
    notes: list[str] = []
    token = _held.set(notes)
    try:
        yield notes
    finally:
        _held.reset(token)
