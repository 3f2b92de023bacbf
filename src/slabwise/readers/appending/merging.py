"""New entries, merged with those that their slices hold already."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.errors import InputError
from slabwise.readers.describing import cell_text
from slabwise.readers.routing import stored_batches
from slabwise.readers.storing.sorting import TRANSFORMS, KeyCode
from slabwise.store.labels import Labels
from slabwise.store.sources import SparseSource

Keyed = tuple[np.ndarray, np.ndarray]
"""Ascending keys of cells, and their float64 values."""

_INVERSES: dict[str, Any] = {"log1p": np.expm1, "sqrt": np.square, "binary": np.array}


def untransformed(stored: np.ndarray, transform: str | None) -> np.ndarray:
    """The sums that gave these stored values. Whole numbers come back exactly."""
    if transform is None:
        return stored.astype(np.float64)
    sums = _INVERSES[transform](stored.astype(np.float64))
    with np.errstate(all="ignore"):
        is_whole = TRANSFORMS[transform](sums.round()).astype(stored.dtype) == stored
    return np.where(is_whole, sums.round(), sums)


@dataclass(frozen=True)
class Merger:
    """``new`` has raw sums for the store's ``slices``. ``old`` has the first few, as stored."""

    old: SparseSource | None
    new: SparseSource
    slices: np.ndarray
    labels: Labels
    transform: str | None
    holds_means: bool

    def entries(self, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Sorted coordinates in storage order, and the values to store, a part at a time."""
        code = KeyCode(self.new.shape, self.new.modes)
        streams = [_keyed(source, code, step) for source in (self.old, self.new)]
        held = [(np.empty(0, code.dtype), np.empty(0))] * 2
        while True:
            held = [h if len(h[0]) else next(s, h) for h, s in zip(held, streams, strict=True)]
            if not (lasts := [keys[-1] for keys, _ in held if len(keys)]):
                return
            ends = [keys.searchsorted(min(lasts), "right") for keys, _ in held]
            pairs = list(zip(held, ends, strict=True))
            old, new = ((keys[:end], values[:end]) for (keys, values), end in pairs)
            held = [(keys[end:], values[end:]) for (keys, values), end in pairs]
            keys, values = self._merged(old, new, code)
            yield code.unpack(keys), values

    def _merged(self, old: Keyed, new: Keyed, code: KeyCode) -> Keyed:
        (keys, values), (new_keys, sums) = old, new
        places = keys.searchsorted(new_keys)
        is_there = keys.searchsorted(new_keys, "right") > places

        def refuse(bad: np.ndarray, fault: str) -> None:
            if bad.any():
                first, *rest = code.unpack(new_keys[bad][:1])[0]
                cell = cell_text([self.slices[first], *rest], self.new.modes, self.labels)
                raise InputError(f"Cell ({cell}) {fault}.")

        again = "is in the store already, which keeps {}. Ingest all of the data afresh"
        if self.holds_means:
            refuse(is_there, again.format("its mean, but not its count"))
        if self.transform == "binary":
            refuse(is_there & (sums < 0), again.format("no sum to take a negative value from"))
        with np.errstate(all="ignore"):
            if self.old is not None:
                before = values[places[is_there]].astype(self.old.dtype)
                sums[is_there] += untransformed(before, self.transform)
            refuse(np.isinf(sums), "would be infinite. Scale the data down")
            if self.transform is not None:
                sums = TRANSFORMS[self.transform](sums)
                refuse(~np.isfinite(sums), f'would have no "{self.transform}". Correct its value')
        values[places[is_there]] = sums[is_there]
        is_new = ~is_there
        places = places[is_new]
        return np.insert(keys, places, new_keys[is_new]), np.insert(values, places, sums[is_new])


def _keyed(source: SparseSource | None, code: KeyCode, step: int) -> Iterator[Keyed]:
    for coords, values in () if source is None else stored_batches(source, step):
        if len(values):
            yield code.pack(coords), values.astype(np.float64)
