"""What Slabwise tells its user: errors, warnings and notes."""

import itertools
import logging
import os
import sys
import traceback
import warnings

_log = logging.getLogger("slabwise")
_PACKAGE = os.path.dirname(__file__) + os.sep


class SlabwiseError(Exception):
    """Base of every error that Slabwise raises on purpose."""


class InputError(SlabwiseError, ValueError):
    """A bad argument or file. The message names the cause and the cure."""


class StoreError(SlabwiseError):
    """A store that is damaged, unfinished, too new, or could not be written."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had converged."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn of a doubtful result, at the line from which the user called Slabwise."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda file: file.startswith(_PACKAGE), files)
    warnings.warn(message, category, stacklevel=len(list(ours)) + 1)


def note(message: str) -> None:
    """Tell the user of a choice made on their behalf.

    Notes have the level WARNING so that they reach standard error with no logging set up.
    """
    _log.warning("%s", message)
