"""How well factors predict and rank ratings that were held out, a batch of users at a time."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.threads import spread
from slabwise.errors import InputError, note
from slabwise.kernels.ranking import Catalogue
from slabwise.lookup import LabelFinder
from slabwise.methods.recommend.ratings import ROLES, Ratings
from slabwise.methods.recommend.seen import Seen
from slabwise.readers.inputs import Batch, SparseInput
from slabwise.readers.opening import sparse_source

_BATCH_USERS, _BATCH_ENTRIES = 512, 1 << 16
_THREAD_BYTES = 8 << 20  # a batch's entries and lists, and a block of scores
_PAIRS = 2048


def batches(weights: np.ndarray) -> list[slice]:
    """Runs of users that are few, and whose ``weights`` are small in sum, but for the last's."""
    shares = np.maximum(weights, _BATCH_ENTRIES // _BATCH_USERS)
    numbers = (np.cumsum(shares) - shares) // _BATCH_ENTRIES
    bounds = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))


def threads_within(session: Session, n_batches: int) -> int:
    return max(min(session.threads, session.memory // 2 // _THREAD_BYTES, n_batches), 1)


class HeldOut:
    """Test ratings, sorted by user, with the users and items numbered as a model numbers them."""

    def __init__(self, test: Ratings, ids: tuple[np.ndarray, ...], session: Session) -> None:
        entries, self._session, self.n_skipped = test.entries, session, 0
        places = list(map(_places, entries.labels or (None, None), entries.shape, ids, ROLES))
        shape, known = (len(ids[0]), len(ids[1])), self._known(entries, places)
        data = SparseInput(shape, known, np.dtype(np.float32), counting=True)
        self._source = sparse_source(data, 0, session)
        if not self._source.n_cells:
            raise InputError(
                f"None of the {self.n_skipped:,} test ratings has a user and an item that the "
                "model knows. Check the columns, or name them with user= and item=."
            )
        if self.n_skipped:
            note(f"Skipped {self.n_skipped:,} test rating(s) of an unknown user or item.")
        self._users = np.flatnonzero(np.diff(self._source.offsets))

    @property
    def held_bytes(self) -> int:
        source = self._source
        entries = source.n_cells * source.cell_bytes * source.in_memory
        return entries + source.held_bytes + self._users.nbytes

    def _known(self, entries: SparseInput, places: list[np.ndarray]) -> Iterator[Batch]:
        for coords, values in entries.batches:
            coords = np.column_stack([places[mode][coords[:, mode]] for mode in (0, 1)])
            known = (coords >= 0).all(axis=1)
            self.n_skipped += len(values) - int(known.sum())
            yield coords[known], values[known] > 0

    def measures(self, model: Any, n: int) -> dict[str, Any]:
        seen = model._seen
        ranked = self.ranking(model.user_factors, model._catalogue, seen, n)
        if n_seen := self._summed(functools.partial(_count_seen, seen), seen.counts(self._users)):
            note(
                f"{n_seen:,} of the {self._source.n_cells:,} test pairs were in the training too. "
                "They are never listed, so they count as misses."
            )
        counts = {"n_pairs": self._source.n_cells, "n_skipped": self.n_skipped}
        return {"rmse": self.rmse(model)} | ranked | counts

    def rmse(self, model: Any) -> float:
        """Of ``p − xᵀy``."""
        return math.sqrt(self._summed(functools.partial(_squares, model), 0) / self._source.n_cells)

    def ranking(
        self, users: np.ndarray, catalogue: Catalogue, seen: Seen, n: int
    ) -> dict[str, float]:
        length = min(n, len(catalogue.factors))
        score = functools.partial(_ranking_sums, users, catalogue, seen, length)
        hits, recall, ndcg, count = self._summed(score, seen.counts(self._users) + length).tolist()
        count = max(count, 1)
        return {"precision": hits / n / count, "recall": recall / count, "ndcg": ndcg / count}

    def _summed(self, function: Any, more_weight: Any) -> Any:
        """The sum over batches of ``function(users, rows, items, relevant)``.

        A test pair is user ``users[rows[k]]`` with ``items[k]``.
        """
        offsets = self._source.offsets
        counts = np.diff(offsets)[self._users]

        def of_batch(batch: slice) -> Any:
            users = self._users[batch]
            run = slice(int(offsets[users[0]]), int(offsets[users[-1] + 1]))
            coords, values = next(self._source.read_entries([run]))
            rows = np.repeat(np.arange(len(users)), counts[batch])
            result = function(users, rows, coords[:, 0], values > 0)
            progress.advance(1)
            return result

        runs = batches(counts + more_weight)
        with self._session.progress("Evaluating", len(runs)) as progress:
            return sum(spread(of_batch, runs, threads_within(self._session, len(runs))))


def _places(labels: np.ndarray | None, length: int, ids: np.ndarray, role: str) -> np.ndarray:
    """For each of the test's users or items, the model's number for it, or -1."""
    if labels is not None:
        return LabelFinder(ids).find(labels)
    if not np.array_equal(ids, np.arange(len(ids))):
        raise InputError(
            f"The test ratings are a matrix with no labels, but the model knows each {role} by an "
            "id. Pass them as a table."
        )
    return np.where(np.arange(length) < len(ids), np.arange(length), -1)


def _squares(
    model: Any, users: np.ndarray, rows: np.ndarray, items: np.ndarray, relevant: np.ndarray
) -> float:
    total = 0.0
    for start in range(0, len(rows), _PAIRS):
        part = slice(start, start + _PAIRS)
        x, y = model.user_factors[users[rows[part]]], model.item_factors[items[part]]
        total += np.square(relevant[part] - np.einsum("ij,ij->i", x, y, dtype=float)).sum()
    return total


def _count_seen(
    seen: Seen, users: np.ndarray, rows: np.ndarray, items: np.ndarray, relevant: np.ndarray
) -> int:
    rated = (np.arange(len(users)).repeat(seen.counts(users)) << 32) + seen.of(users).items
    return int(np.isin((rows[relevant] << 32) + items[relevant], rated, assume_unique=True).sum())


def _ranking_sums(
    factors: np.ndarray,
    catalogue: Catalogue,
    seen: Seen,
    n: int,
    users: np.ndarray,
    rows: np.ndarray,
    items: np.ndarray,
    relevant: np.ndarray,
) -> np.ndarray:
    """The sums of hits, recall and NDCG over the users with a relevant item, and their count."""
    listed = catalogue.best(factors[users], seen.of(users), n).items
    pairs = (rows[relevant] << 32) + items[relevant]
    hits = np.isin((np.arange(len(users))[:, None] << 32) + listed, pairs) & (listed >= 0)
    wanted = np.bincount(rows[relevant], minlength=len(users))
    hits, wanted = hits[wanted > 0], wanted[wanted > 0]
    gains = 1 / np.log2(np.arange(2, n + 2))
    ndcg = hits @ gains / np.cumsum(gains)[np.minimum(wanted, n) - 1]
    return np.array([hits.sum(), (hits.sum(axis=1) / wanted).sum(), ndcg.sum(), len(wanted)])


def most_popular(held_out: HeldOut, seen: Seen, n_items: int, n: int) -> dict[str, float]:
    """The ranking measures of recommending to everyone the items with the most ratings."""
    counts, step = np.zeros(n_items), max(n_items, 1 << 18)
    for start in range(0, len(seen.items), step):
        counts += np.bincount(seen.read(start, start + step), minlength=n_items)
    everyone = np.ones((len(seen.offsets) - 1, 1))
    return held_out.ranking(everyone, Catalogue(counts[:, None]), seen, n)
