"""PARACOMP's choice of replicas, and the refusal of one that cannot identify the factors.

The choice depends on the tensor's shape and the rank alone, so the engine does not change results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from slabwise.checks import check_count, check_counts
from slabwise.errors import InputError
from slabwise.sizes import shape_text

_SPARE = 1.5  # rows of the merged system for each unknown, so that replicas can be left out
_REPLICA_CELLS = 1 << 15
_TOTAL_CELLS = 1 << 24  # smaller replicas are chosen where they would hold more than this
_FEWEST_ANCHORS = 2  # one row fixes a scale, but cannot tell components apart


@dataclass(frozen=True)
class Design:
    """``count`` replicas of the shape ``widths``, by mode, which share ``anchors`` rows."""

    widths: tuple[int, ...]
    anchors: int
    count: int

    def fewest(self, shape: Sequence[int], spare: float = 1.0) -> int:
        """The replicas that give every mode ``spare`` times as many rows as it has unknowns."""
        pairs = zip(shape, self.widths, strict=True)
        ratios = [(n - self.anchors) / (width - self.anchors) for n, width in pairs if width < n]
        return math.ceil(spare * max(ratios, default=1 / spare) - 1e-9)


def choose_design(shape: Sequence[int], rank: int, replica_shape: Any, n_replicas: Any) -> Design:
    count = None if n_replicas is None else check_count("n_replicas", n_replicas)
    check_unique(shape, rank, "paracomp")
    # Fibres through the anchors then determine a replica's factors, which gives it a start.
    anchors = max(4, math.ceil((2 * rank) ** (1 / (len(shape) - 1))))
    if replica_shape is None:
        return _own_design(shape, rank, anchors, count)
    given = check_counts("replica_shape", replica_shape, len(shape))
    widths = tuple(map(min, given, shape))
    shortest = min((w for w, n in zip(widths, shape, strict=True) if w < n), default=2 * anchors)
    if shortest <= _FEWEST_ANCHORS or not is_unique(widths, rank):
        enough = _own_design(shape, rank, anchors, None).widths
        raise InputError(
            f"Replicas of {shape_text(widths)} are too small to identify {rank} components. "
            f"Pass replica_shape={enough}, or leave it out."
        )
    preferred = max(min(anchors, shortest // 2), shortest // 6, _FEWEST_ANCHORS)
    if count is None:
        return _with_spares(Design(widths, preferred, 1), shape)
    for fewer in range(preferred, _FEWEST_ANCHORS - 1, -1):
        if (design := Design(widths, fewer, count)).fewest(shape) <= count:
            return design
    raise InputError(
        f"{count} replicas of {shape_text(widths)} cannot identify the factors of a "
        f"{shape_text(shape)} tensor. That takes n_replicas={design.fewest(shape)} or more, and "
        f"{_with_spares(Design(widths, preferred, 1), shape).count} leaves some to spare. Or pass "
        f"replica_shape={_own_design(shape, rank, anchors, count).widths}."
    )


def _own_design(shape: Sequence[int], rank: int, anchors: int, count: int | None) -> Design:
    least = max(rank + 2, 2 * anchors)
    usual = max(round(_REPLICA_CELLS ** (1 / len(shape))), 2 * rank)
    largest = max(min(usual, max(shape) // 3), least)
    if count is not None:
        sides = [max(anchors + math.ceil(_SPARE * (n - anchors) / count), largest) for n in shape]
        return Design(tuple(map(min, sides, shape)), anchors, count)
    for side in range(largest, least - 1, -1):
        widths = tuple(min(side, n) for n in shape)
        design = _with_spares(Design(widths, max(anchors, side // 4), 1), shape)
        if design.count * math.prod(widths) <= _TOTAL_CELLS:
            break
    return design


def _with_spares(design: Design, shape: Sequence[int]) -> Design:
    return replace(design, count=design.fewest(shape, _SPARE))


def is_unique(shape: Sequence[int], rank: int) -> bool:
    """Kruskal's condition, for factors in general position."""
    return rank == 1 or sum(min(n, rank) for n in shape) >= 2 * rank + len(shape) - 1


def check_unique(shape: Sequence[int], rank: int, method: str) -> None:
    if not is_unique(shape, rank):
        most = max(r for r in range(1, min(rank, sum(shape))) if is_unique(shape, r))
        raise InputError(
            f"{method} needs components that are unique, and those of a {shape_text(shape)} "
            f"tensor are sure to be so only up to rank {most}, not {rank}. "
            "Lower the rank, or use cp."
        )
