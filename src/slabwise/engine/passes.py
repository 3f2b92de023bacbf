"""A pass: one read of the data, as a value that the engine plans and runs."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from slabwise.engine.cutting import SlabSize

P = TypeVar("P")


class Memory(NamedTuple):
    """What a pass holds beside the slabs, in bytes."""

    shared: int = 0
    """Once in each process: the inputs and the results."""
    partial: int = 0
    """The result of one task."""
    scratch: int = 0
    """In each running task."""
    state: int = 0
    """Held from pass to pass by all tasks together, each in proportion to its data."""


@dataclass(frozen=True)
class Prepared:
    """A fold that works on ``prepare(slabs)``. Threads keep that for each task until the run is
    released, so the pass counts it as ``state``."""

    prepare: Callable[[Any], Any]
    fold: Callable[..., Any]

    def __call__(self, slabs: Any, *args: Any) -> Any:
        return self.fold(self.prepare(slabs), *args)

    @property
    def func(self) -> Callable[..., Any]:
        """What a graph names the step after, as for ``functools.partial``."""
        return self.fold


def _no_memory(size: SlabSize) -> Memory:
    return Memory()


@dataclass(frozen=True)
class Pass(Generic[P]):
    """Each task folds its slabs into a partial, and a tree merges the partials.

    Only ``fold`` and ``merge`` travel to workers, so ``memory`` may be any closure.
    """

    fold: Callable[..., P]
    """``fold(slabs, *args)``, on an iterator of the task's slabs."""
    merge: Callable[[P, P], P]
    """``merge(left, right)``, in the order of the slabs. It may change and return ``left``."""
    memory: Callable[[SlabSize], Memory] = _no_memory
    """What the pass takes if its largest slab has this size."""
    _: KW_ONLY
    whole_slices: bool = False
    """Whether every slab must hold whole slices."""
    min_slices: int = 1
    """Above 1, the pass saves reads at a cost, so is chosen only for data that is not kept."""
    at_hand: int = 0
    """Above 0, a fold holds all its slabs at once, and pays only for this many slices. So it is
    chosen only for data that stays in this process."""
    seconds_per_cell: float = 1e-9
    """A rough time on one core. It decides only whether to use threads."""
