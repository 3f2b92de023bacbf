"""How well factors predict and rank ratings that were held out, a batch of users at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.threads import spread
from slabwise.errors import InputError, note
from slabwise.kernels.ranking import Catalogue
from slabwise.lookup import LabelFinder
from slabwise.methods.recommend.ratings import Ratings, check_indices
from slabwise.methods.recommend.seen import Seen
from slabwise.readers.inputs import Batch, SparseInput
from slabwise.readers.opening import sparse_source

_BATCH_USERS, _BATCH_ENTRIES = 512, 1 << 16
THREAD_BYTES = 8 << 20  # a batch's entries and lists, and a block of scores


def batches(weights: np.ndarray) -> list[slice]:
    """Runs of users that are few, and whose ``weights`` are small in sum, but for the last's."""
    return runs_of(np.maximum(weights, _BATCH_ENTRIES // _BATCH_USERS), _BATCH_ENTRIES)


def runs_of(weights: np.ndarray, most: int) -> list[slice]:
    numbers = (np.cumsum(weights) - weights) // most
    bounds = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
    return list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))


def threads_within(session: Session, n_batches: int) -> int:
    return max(min(session.threads, session.memory // 2 // THREAD_BYTES, n_batches), 1)


class _Pairs(NamedTuple):
    """Test pair k is user ``users[rows[k]]`` with ``items[k]``. Every star rating is relevant."""

    users: np.ndarray
    rows: np.ndarray
    items: np.ndarray
    values: np.ndarray
    relevant: np.ndarray

    @property
    def keys(self) -> np.ndarray:
        """A number for each relevant pair, from its row and its item."""
        return (self.rows[self.relevant] << 32) + self.items[self.relevant]


class HeldOut:
    """Test ratings, sorted by user, with the users and items numbered as a model numbers them."""

    def __init__(self, test: Ratings, ids: tuple[np.ndarray, ...], session: Session) -> None:
        entries, self._session, self.n_skipped = test.entries, session, 0
        check_indices(entries, ids, "The test ratings")
        self._explicit = entries.aggregate == "mean"
        places = [
            LabelFinder(ids[mode]).find(np.arange(entries.shape[mode]) if own is None else own)
            for mode, own in enumerate(entries.labels or (None, None))
        ]
        shape, known = (len(ids[0]), len(ids[1])), self._known(entries, places)
        data = SparseInput(
            shape, known, np.dtype(np.float32), counting=True, aggregate=entries.aggregate
        )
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
            yield coords[known], values[known] if self._explicit else values[known] > 0

    def measures(self, model: Any, n: int) -> dict[str, Any]:
        seen = model._seen
        ranked = self.ranking(model._user_rows, model._catalogue, seen, n)
        if n_seen := self._summed(functools.partial(_count_seen, seen), seen.counts(self._users)):
            note(
                f"{n_seen:,} of the {self._source.n_cells:,} test pairs were in the training too. "
                "They are never listed, so they count as misses."
            )
        counts = {"n_pairs": self._source.n_cells, "n_skipped": self.n_skipped}
        return {"rmse": self.rmse(model._pair_scores)} | ranked | counts

    def rmse(self, score: Callable[[np.ndarray, np.ndarray], Any]) -> float:
        """Of ``score(users, items)``, against explicit ratings, or else against p."""

        def squares(test: _Pairs) -> float:
            targets = test.values.astype(np.float64) if self._explicit else test.relevant
            return np.square(targets - score(test.users[test.rows], test.items)).sum()

        return math.sqrt(self._summed(squares, 0) / self._source.n_cells)

    def ranking(
        self, user_rows: Callable, catalogue: Catalogue, seen: Seen, n: int
    ) -> dict[str, float]:
        length = min(n, len(catalogue.factors))
        score = functools.partial(_ranking_sums, user_rows, catalogue, seen, length)
        hits, recall, ndcg, count = self._summed(score, seen.counts(self._users) + length).tolist()
        count = max(count, 1)
        return {"precision": hits / n / count, "recall": recall / count, "ndcg": ndcg / count}

    def _summed(self, function: Callable[[_Pairs], Any], more_weight: Any) -> Any:
        """The sum of ``function`` over batches of users."""
        offsets = self._source.offsets
        counts = np.diff(offsets)[self._users]

        def of_batch(batch: slice) -> Any:
            users = self._users[batch]
            run = slice(int(offsets[users[0]]), int(offsets[users[-1] + 1]))
            coords, values = next(self._source.read_entries([run]))
            rows = np.repeat(np.arange(len(users)), counts[batch])
            relevant = (values > 0) | self._explicit
            result = function(_Pairs(users, rows, coords[:, 0], values, relevant))
            progress.advance(1)
            return result

        runs = batches(counts + more_weight)
        with self._session.progress("Evaluating", len(runs)) as progress:
            return sum(spread(of_batch, runs, threads_within(self._session, len(runs))))


def _count_seen(seen: Seen, test: _Pairs) -> int:
    users = test.users
    rated = (np.arange(len(users)).repeat(seen.counts(users)) << 32) + seen.of(users).items
    return int(np.isin(test.keys, rated, assume_unique=True).sum())


def _ranking_sums(
    user_rows: Callable, catalogue: Catalogue, seen: Seen, n: int, test: _Pairs
) -> np.ndarray:
    """The sums of hits, recall and NDCG over the users with a relevant item, and their count."""
    users = test.users
    listed = catalogue.best(user_rows(users), seen.of(users), n).items
    hits = np.isin((np.arange(len(users))[:, None] << 32) + listed, test.keys) & (listed >= 0)
    wanted = np.bincount(test.rows[test.relevant], minlength=len(users))
    hits, wanted = hits[wanted > 0], wanted[wanted > 0]
    gains = 1 / np.log2(np.arange(2, n + 2))
    ndcg = hits @ gains / np.cumsum(gains)[np.minimum(wanted, n) - 1]
    return np.array([hits.sum(), (hits.sum(axis=1) / wanted).sum(), ndcg.sum(), len(wanted)])


def most_popular(held_out: HeldOut, model: Any, n: int) -> dict[str, float]:
    """The ranking measures of recommending to everyone the items with the most ratings."""
    return held_out.ranking(lambda users: np.ones((len(users), 1)), model._popular, model._seen, n)
