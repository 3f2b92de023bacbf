"""Ids that no one task holds: those of several tasks, or more than the budget has room for.

A task numbers ids as they come, and shelves them as a *lot* when its room is full or its rows end.
Samples of the lots split the ids' order into ranges that fit in memory. Each range is put in order
by itself, and so each lot learns the positions of its ids among the labels.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from slabwise.engine.crew import Crew
from slabwise.engine.workspace import Workspace
from slabwise.errors import held_notes, note
from slabwise.lookup import as_written
from slabwise.machine import return_freed_memory
from slabwise.readers import labels as rules
from slabwise.readers.tables.numbering import Numbering, check_room
from slabwise.store.labels import ShelvedIds, ShelvedLabels
from slabwise.store.spill import Shelf, SpilledArray

_RANGES_A_BUDGET = 8  # putting text in order takes a few times its size
_LEAST_BYTES = 32 << 20  # of ids, for a range to be worth a task of its own


class Lot(NamedTuple):
    """Distinct ids in the order of their numbers, and what it takes to plan their ranges."""

    ids: ShelvedIds | pd.Index
    n_bytes: int
    sample: np.ndarray | None = None
    witnesses: Sequence[str] = ()


def return_freed_ids() -> None:
    """Arrow, through which text passes, has a pool of its own."""
    pa.default_memory_pool().release_unused()
    return_freed_memory()


def shelve_lot(numbering: Numbering, shelf: Shelf, memory: int) -> Lot:
    """Empty ``numbering``."""
    n_bytes, is_plain = numbering.n_bytes, numbering.is_plain
    if not is_plain:
        return Lot(numbering.take(), n_bytes)
    ids = rules.plain_labels(numbering.take())
    per_range = len(ids) * (memory // _RANGES_A_BUDGET) // n_bytes
    sample = ids[:: min(per_range // 64 + 1, 4096)].copy()
    witnesses = rules.witnesses(ids if ids.dtype == object else [str(ids[0])])
    return Lot(ShelvedIds.put(ids, shelf), n_bytes, sample, witnesses)


def number_lots(
    lots: Sequence[Lot], name: str, crew: Crew
) -> tuple[ShelvedLabels, list[SpilledArray]]:
    """The labels of column ``name``, and for each lot the positions of its ids among them."""
    if (split := _find_split(lots, crew)) is None:
        order = partial(_order_all, name)
        ((run, ranks),) = _each(crew, order, [[lot.ids for lot in lots]])
        bounds = itertools.pairwise(np.cumsum([0, *(len(lot.ids) for lot in lots)]).tolist())
        return ShelvedLabels([run]), [ranks.part(slice(*pair)) for pair in bounds]
    dealt = _each(crew, partial(_deal_lot, split), [lot.ids for lot in lots])
    ranges = _each(crew, partial(_order_range, name, split, dealt), range(split.n_ranges))
    labels = ShelvedLabels([each.labels for each in ranges])
    for text in [text for each in ranges for text in each.notes][:1]:
        note(text)
    firsts = np.cumsum([0, *map(len, labels.runs)]).tolist()
    if looks := [each.looks for each in ranges if each.looks is not None]:
        found = _each(crew, partial(_find_twins, looks, firsts), range(split.n_ranges))
        if n_twins := sum(count for count, _, _ in found):
            _, second, first = min((each for each in found if each[0]), key=lambda each: each[1])
            rules.note_twins([labels[first], labels[second]], n_twins, name)
    counts = np.array([np.diff(each.bounds) for each in dealt])
    collect = partial(_positions, [each.ranks for each in ranges], firsts)
    return labels, _each(crew, collect, list(zip(dealt, counts.cumsum(0) - counts, strict=True)))


class _RangeSplit(NamedTuple):
    """Ids become ``dtype``, and then keys, which ``splitters`` cut into ranges."""

    dtype: np.dtype
    key: Callable[[np.ndarray], np.ndarray]
    witnesses: Sequence[str]
    splitters: np.ndarray

    @property
    def n_ranges(self) -> int:
        return len(self.splitters) + 1


class _Dealt(NamedTuple):
    """Items by range: those of range r lie at ``bounds[r]``, and came from ``origins``."""

    items: Any
    origins: SpilledArray
    bounds: np.ndarray

    def rows(self, number: int) -> slice:
        return slice(*self.bounds[number : number + 2].tolist())


class _OrderedRange(NamedTuple):
    labels: ShelvedIds
    ranks: SpilledArray  # of its ids, lot by lot
    looks: _Dealt | None  # hashes, which are the same for labels that look alike
    notes: list[str]


def _find_split(lots: Sequence[Lot], crew: Crew) -> _RangeSplit | None:
    """None if one range will do, or if the ids' order can be told only from them all."""
    n_bytes, room = sum(lot.n_bytes for lot in lots), crew.workspace.memory // _RANGES_A_BUDGET
    count = max(-(-n_bytes // room), crew.n_tasks(n_bytes, _LEAST_BYTES, room))
    samples = [lot.sample for lot in lots if lot.sample is not None]
    if count == 1 or len(samples) < len(lots):
        return None
    dtypes, witnesses = {sample.dtype for sample in samples}, list[str]()
    dtype = samples[0].dtype
    key: Any = as_written if dtype.kind == "f" else np.asarray
    if dtypes - {np.dtype(np.int64)} == {np.dtype(object)}:
        dtype = np.dtype(object)
        witnesses = rules.witnesses([text for lot in lots for text in lot.witnesses])
        if (key := rules.range_key(witnesses)) is None:
            return None
    elif len(dtypes) > 1:
        return None
    keys = np.sort(np.concatenate([key(_as_type(sample, dtype)) for sample in samples]))
    splitters = np.unique(keys[len(keys) * np.arange(count) // count])[1:]
    return _RangeSplit(dtype, key, witnesses, splitters)


def _as_type(ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ids if ids.dtype == dtype else np.array(list(map(str, ids.tolist())), object)


def _each(crew: Crew, function: Callable, items: Sequence[Any]) -> list[Any]:
    """``function(workspace, shelf, item)`` for each item, in a few tasks."""
    found = crew.map(partial(_for_group, function), crew.groups(items), "Numbering")
    results = list(itertools.chain.from_iterable(found))
    return_freed_ids()
    return results


def _for_group(function: Callable, workspace: Workspace, items: Sequence[Any]) -> list[Any]:
    shelf = workspace.shelf()
    return [function(workspace, shelf, item) for item in items]


def _deal(ranges: np.ndarray, n_ranges: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(ranges.astype(np.min_scalar_type(n_ranges)), kind="stable")
    return order.astype(np.uint32), np.append(0, np.bincount(ranges, minlength=n_ranges).cumsum())


def _deal_lot(split: _RangeSplit, _: Workspace, shelf: Shelf, lot: ShelvedIds) -> _Dealt:
    ids = _as_type(lot[:], split.dtype)
    order, bounds = _deal(split.splitters.searchsorted(split.key(ids), "right"), split.n_ranges)
    return _Dealt(ShelvedIds.put(ids[order], shelf), shelf.put(order), bounds)


def _order_all(
    name: str, workspace: Workspace, shelf: Shelf, lots: Sequence[Any]
) -> tuple[ShelvedIds, SpilledArray]:
    numbering, numbers = Numbering(name), []
    for ids in lots:
        numbers.append(numbering.number(*numbering.split(ids[:])))
        check_room([numbering], workspace)
    labels, ranks = numbering.finish()
    return ShelvedIds.put(labels, shelf), shelf.put(ranks[np.concatenate(numbers)])


def _order_range(
    name: str, split: _RangeSplit, dealt: list[_Dealt], _: Workspace, shelf: Shelf, number: int
) -> _OrderedRange:
    """The witnesses make this range take its ids for what the whole column takes them."""
    pieces = [each.items[each.rows(number)] for each in dealt]
    codes, ids = pd.factorize(np.concatenate([*pieces, np.array(split.witnesses, split.dtype)]))
    del pieces
    with held_notes() as notes:
        labels, ranks = rules.ordered_labels(pd.Index(ids, ids.dtype), name)
    ranks = ranks[codes[: len(codes) - len(split.witnesses)]]
    is_own = np.bincount(ranks, minlength=len(labels)) > 0
    labels, ranks, looks = labels[is_own], (is_own.cumsum(dtype=np.uint32) - 1)[ranks], None
    if labels.dtype == object:
        hashes = pd.util.hash_array(
            np.array(list(map(rules.look, labels)), object), categorize=False
        )
        order, bounds = _deal((hashes % split.n_ranges).astype(np.int64), split.n_ranges)
        looks = _Dealt(shelf.put(hashes[order]), shelf.put(order), bounds)
    return _OrderedRange(ShelvedIds.put(labels, shelf), shelf.put(ranks), looks, notes)


def _find_twins(
    looks: list[_Dealt], firsts: list[int], _: Workspace, __: Shelf, number: int
) -> tuple[int, int, int]:
    """How many labels look like an earlier one, the position of the first, and of that one."""
    hashes = np.concatenate([each.items[each.rows(number)] for each in looks])
    if not len(twins := np.flatnonzero(pd.Index(hashes).duplicated())):
        return 0, 0, 0
    pairs = zip(looks, firsts, strict=False)
    places = np.concatenate([each.origins[each.rows(number)] + first for each, first in pairs])
    return len(twins), int(places[twins[0]]), int(places[(hashes == hashes[twins[0]]).argmax()])


def _positions(
    ranks: list[SpilledArray], firsts: list[int], _: Workspace, shelf: Shelf, lot: tuple
) -> SpilledArray:
    dealt, starts = lot
    origins = dealt.origins[:]
    positions = np.empty(len(origins), np.uint32)
    for number, start in enumerate(starts.tolist()):
        own = origins[dealt.rows(number)]
        positions[own] = ranks[number][start : start + len(own)] + firsts[number]
    return shelf.put(positions)
