"""What the readers of files share: the room that a graph may take, and its names as numbers."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.workspace import Workspace
from slabwise.errors import note
from slabwise.readers.files.text import quoted
from slabwise.readers.labels import look, ordered_labels

_SMALL_BYTES = 16 << 20  # lost beside the interpreter, so that the one refusal is the plan's


def check_room(n_bytes: int, workspace: Workspace) -> None:
    """A graph is held in memory, so a reader stops once it outgrows the budget."""
    if n_bytes > _SMALL_BYTES:
        workspace.require(n_bytes, "Holding the graph", ", or more for the rows still to come")


def numbered(codes: Any, distinct: pd.Index, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """``distinct[codes]`` as numbers and names. Whole numbers from 0 need no names. -1 stays."""
    if not len(distinct):
        return np.full(len(codes), -1), None
    names, numbers = ordered_labels(distinct, name)
    if names.dtype.kind == "i" and names[0] >= 0 and names[-1] < 2**31:
        return np.append(names[numbers], -1).astype(np.int32)[codes], None
    _note_stray_point(names, name)
    return np.append(numbers, -1).astype(np.int32)[codes], names


def _note_stray_point(names: np.ndarray, what: str) -> None:
    """It would become a class or a type of its own, unseen. `note_lookalikes` has other slips."""
    plain = {look(name): name for name in map(str, names)}
    for key, name in plain.items():
        if key.endswith(".") and (other := plain.get(key.rstrip("."))):
            note(
                f"{quoted(other)} and {quoted(name)} count as two values of {quoted(what)}. If "
                "they are one, spell them alike."
            )
            return
