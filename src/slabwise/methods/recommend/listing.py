"""A recommender's lists: the items on offer, the lists of some users or all, and their frames."""

import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.arrays import ArrowStringArray

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.engine.threads import spread
from slabwise.errors import InputError, note
from slabwise.kernels.ranking import Catalogue, Lists
from slabwise.methods.recommend.evaluation import THREAD_BYTES, batches, runs_of, threads_within
from slabwise.methods.recommend.seen import Seen
from slabwise.readers.exports.tables import write_frames
from slabwise.readers.files.text import quoted
from slabwise.store.borrowed import array_source
from slabwise.store.sources import DenseSlab

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # before pandas 3

    def create_dataframe_from_blocks(blocks: Any, index: Any, columns: Any) -> pd.DataFrame:
        return pd.DataFrame({columns[at[0]]: cells.ravel() for cells, at in blocks}, index)


_COLUMNS, _PLACES = pd.Index(["item", "score"]), (np.array([0]), np.array([1]))
_ONE, _TEXT = (str, int), pa.large_string()
_FEW_IDS = 256  # Arrow converts this many in the time that it needs to set out on a take
_MOST_ROUND_BYTES = 256 << 20
_LEAST_BYTES = 32 << 20
_FRAME_ROW_BYTES = 400  # in a frame, and then in a writer


def is_several(ids: Any) -> bool:
    return not isinstance(ids, _ONE) and isinstance(ids, Iterable) and getattr(ids, "ndim", 1) > 0


def listed(ids: Any) -> Any:
    """One id or several, as something with a length."""
    if not is_several(ids):
        return [ids[()] if isinstance(ids, np.ndarray) else ids]
    if getattr(ids, "ndim", 1) > 1:
        raise InputError("The ids must be a flat sequence, such as one column of a table.")
    return ids if isinstance(ids, np.ndarray | pd.Series | pd.Index) else list(ids)


def allowed_items(model: Any, among: Any, exclude: Any) -> np.ndarray | None:
    """Whether each item may be listed, or None if all may."""
    if among is None and exclude is None:
        return None
    allowed = np.full(len(model.item_ids), among is None)
    for name, ids in (("among", among), ("exclude", exclude)):
        if ids is None or not len(wanted := listed(ids)):
            continue
        if getattr(wanted, "dtype", None) == np.bool_:
            raise InputError(f"{name} takes ids, not a mask. Pass model.item_ids[mask].")
        found = model._item_index.find(wanted)
        if name == "among" and (found < 0).all():
            raise InputError(f"No item of among was in the ratings. {model._item_hint}")
        note_unknown_items(wanted, found, f" of {name}")
        allowed[found[found >= 0]] = name == "among"
    return allowed


def note_unknown_items(wanted: Any, found: np.ndarray, of: str = "") -> None:
    if (unknown := found < 0).any():
        first = quoted(list(wanted)[unknown.argmax()])
        note(
            f"Left out {unknown.sum():,} item(s){of} that were not in the ratings, such as {first}."
        )


def popular_items(model: Any, n: int, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The items with the most ratings, and the share of the users who rated each."""
    popular = model._popular.among(allowed)
    return popular.order[:n], popular.norms[popular.order[:n]] / len(model.user_ids)


def highest(scores: np.ndarray, allowed: np.ndarray, n: int) -> np.ndarray:
    """The ``n`` allowed items of the highest scores, the best first."""
    items = np.flatnonzero(allowed)
    if len(items) > n:
        items = items[scores[items] >= np.partition(scores[items], -n)[-n]]
    return items[np.argsort(-scores[items], kind="stable")[:n]]


def ids_of(model: Any, users: np.ndarray, wanted: Any) -> np.ndarray:
    """The model's own ids, and those that were asked for where it has none."""
    ids = model.user_ids[users]
    if (users >= 0).all():
        return ids
    mixed = np.where(
        users >= 0, pd.Series(ids, dtype=object), pd.Series(list(wanted), dtype=object)
    )
    return pd.Series(mixed).infer_objects().to_numpy()


def list_frame(model: Any, items: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
    """One list. The DataFrame's own constructor would take several times as long as the ranking."""
    column = model._item_column
    if len(items) <= _FEW_IDS and type(column) is ArrowStringArray:
        ids = ArrowStringArray(pa.array(model.item_ids[items].tolist(), _TEXT), dtype=column.dtype)
    else:
        ids = column.take(items)
    blocks = [
        (ids[None] if isinstance(ids, np.ndarray) else ids, _PLACES[0]),
        (scores[None], _PLACES[1]),
    ]
    index = pd.RangeIndex.from_range(range(len(items)))
    return create_dataframe_from_blocks(blocks, index, _COLUMNS.view())


def lists_frame(model: Any, user_ids: Any, lists: Lists) -> pd.DataFrame:
    filled = lists.items >= 0
    frame = list_frame(model, lists.items[filled], lists.scores[filled])
    frame.insert(0, "user", user_ids.repeat(filled.sum(axis=1)))
    return frame


def lists_of(
    model: Any, users: np.ndarray, n: int, allowed: np.ndarray | None, session: Session
) -> Lists:
    """On this process's threads. A user who is -1 gets the popular items."""
    lists, catalogue = Lists.empty(len(users), n), model._catalogue.among(allowed)
    known = np.flatnonzero(users >= 0)

    def rank(batch: slice) -> None:
        some = users[known[batch]]
        items, products = catalogue.best(model._user_rows(some), model._seen.of(some), n)
        lists.items[known[batch]] = items
        lists.scores[known[batch]] = model._scores(some[:, None], products)

    runs = batches(model._seen.counts(users[known]) + n)
    spread(rank, runs, threads_within(session, len(runs)))
    if len(known) < len(users):
        items, shares = popular_items(model, n, allowed)
        lists.items[users < 0, : len(items)], lists.scores[users < 0, : len(items)] = items, shares
    return lists


def all_lists(
    model: Any, n: int, allowed: np.ndarray | None, out: Any, overwrite: bool, session: Session
) -> pd.DataFrame | Path:
    """Every user's list, as one frame or in a file. The users are ranked a round at a time."""
    catalogue, n_users = model._catalogue.among(allowed), len(model.user_ids)
    n = max(min(n, len(catalogue.order)), 1)
    held = 32 * n_users + 24 * len(catalogue.norms) + catalogue.factors.nbytes * bool(model._biases)
    held += 64 * n_users * n * (out is None)
    # Half of what is left is for a round, its frames and their writer, and half for the threads.
    what = f"Listing {n:,} items for each of {n_users:,} users"
    cure = ", or write the lists to a file with out= or --out" * (out is None)
    session.require(held + _LEAST_BYTES + 16 * n * _FRAME_ROW_BYTES, what, cure)
    frames = _all_frames(
        model, n, catalogue, session, min((session.memory - held) // 8, _MOST_ROUND_BYTES), what
    )
    if out is None:
        return pd.concat(list(frames)[1:], ignore_index=True)
    return write_frames(frames, out, session, overwrite)


def _all_frames(
    model: Any, n: int, catalogue: Catalogue, session: Session, room: int, what: str
) -> Iterator[pd.DataFrame]:
    """The first frame is empty, so that a writer can refuse its path before any work is done."""
    yield lists_frame(model, model.user_ids[:0], Lists.empty(0, n))
    user_bytes = 32 * n + 2 * catalogue.factors[0].nbytes + 64
    rounds = runs_of(8 * np.diff(model._seen.offsets) + user_bytes, room)
    room = min(room, 8 * model.nnz + user_bytes * len(model.user_ids))
    step = max(min(max(room // _FRAME_ROW_BYTES, 1 << 13), 1 << 18) // n, 1)

    def memory(size: SlabSize) -> Memory:
        sent = 2 * (catalogue.factors.nbytes + 2 * catalogue.norms.nbytes)
        return Memory(sent + room if session.on_cluster else 4 * room, 0, THREAD_BYTES + 64 * n)

    seconds = 1e-8 + 2e-11 * len(catalogue.order)
    a_pass = Pass(_rank_users, operator.add, memory, whole_slices=True, seconds_per_cell=seconds)
    with session.progress("Recommending", len(rounds)) as bar:
        for each in rounds:
            users = np.arange(each.start, each.stop)
            source, seen = array_source(model._user_rows(users)), model._seen.of(users)
            found = session.reduce(source, a_pass, catalogue, seen, n, what=what, progress=bar)
            del source, seen
            items, products = map(np.concatenate, zip(*found, strict=True))
            del found
            for part in (slice(at, at + step) for at in range(0, len(users), step)):
                lists = Lists(items[part], model._scores(users[part, None], products[part]))
                yield lists_frame(model, model.user_ids[users[part]], lists)
            del items, products, lists


def _rank_users(
    slabs: Iterator[DenseSlab], catalogue: Catalogue, seen: Seen, n: int
) -> list[Lists]:
    found = []
    for box, rows in slabs:
        users = np.arange(box[0].start, box[0].stop)
        for batch in batches(seen.counts(users) + n):
            found.append(
                catalogue.best(np.ascontiguousarray(rows[batch]), seen.of(users[batch]), n)
            )
    return found
