"""What Slabwise tells its user: errors, warnings and notes."""

import logging

_log = logging.getLogger("slabwise")


class SlabwiseError(Exception):
    """Base of every error that Slabwise raises on purpose."""


class InputError(SlabwiseError, ValueError):
    """A bad argument or file. The message names the cause and the cure."""


class StoreError(SlabwiseError):
    """A store that is damaged, unfinished, too new, or could not be written."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had converged."""


def note(message: str) -> None:
    """Tell the user of a choice made on their behalf.

    Notes have the level WARNING so that they reach standard error with no logging set up.
    """
    _log.warning("%s", message)
