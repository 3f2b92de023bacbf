"""A run over slabs that the caller holds, such as a small core. It needs no session and no plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.engine.flow import InlineFlow, Step
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run


class HeldRun(Run):
    """Its one task is the caller's thread, and its reads are not counted. It has no ``layout``."""

    def __init__(self, slabs: Sequence[Any]) -> None:
        self._flow = _HeldFlow(slabs)

    def compute(self, build: Step, *args: Any, progress: Progress | None = None) -> Any:
        with np.errstate(all="ignore"):
            return build(self._flow, *args)

    def release(self) -> None:
        pass

    close = release


class _HeldFlow(InlineFlow):
    def __init__(self, slabs: Sequence[Any]) -> None:
        self._slabs = slabs

    def each(self, function: Step, *args: Any) -> list[Any]:
        return [function(iter(self._slabs), *args)]

    def call(self, function: Step, *args: Any) -> Any:
        return function(*args)
