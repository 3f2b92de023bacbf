"""A graph is held in memory, so a reader stops once it outgrows the budget."""

from slabwise.engine.workspace import Workspace

_SMALL_BYTES = 16 << 20  # lost beside the interpreter, so that the one refusal is the plan's


def check_room(n_bytes: int, workspace: Workspace) -> None:
    if n_bytes > _SMALL_BYTES:
        workspace.require(n_bytes, "Holding the graph", ", or more for the rows still to come")
