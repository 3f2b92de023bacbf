"""``Recommender``: the result of `implicit_als`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_count, check_mode, check_tolerance
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.threads import spread
from slabwise.errors import InputError, note
from slabwise.kernels.implicit import solve_exact
from slabwise.kernels.ranking import Catalogue, Lists
from slabwise.kernels.rows import aligned, gram_of, padded
from slabwise.lookup import LabelFinder, factor_frame
from slabwise.methods.recommend.evaluation import HeldOut, batches, threads_within
from slabwise.methods.recommend.ratings import Reading, read_ratings
from slabwise.methods.recommend.seen import Seen
from slabwise.methods.recommend.storage import KIND, write_recommender
from slabwise.readers.text import quoted
from slabwise.store.location import PathLike
from slabwise.store.writing import new_store
from slabwise.views import Summarised


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Recommender(Summarised):
    """Factors for users and items, by their own ids. A score is ``xᵀy``, and 1 means "likes".

    Attributes
    ----------
    user_factors, item_factors : numpy.ndarray
        A read-only row of length ``rank`` for each id.
    user_ids, item_ids : numpy.ndarray
        The ids in the order of those rows. For a matrix with no labels, its indices.
    history : list of float
        The objective after each iteration.
    alpha, l2, solver
        As they were given to `implicit_als`.
    mode_names : tuple of str
        What the ratings call the users and the items.

    Examples
    --------
    >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
    >>> model.recommend(0)["item"].tolist()
    [1]
    """

    user_factors: np.ndarray
    item_factors: np.ndarray
    user_ids: np.ndarray
    item_ids: np.ndarray
    history: list[float]
    alpha: float
    l2: float
    solver: str
    mode_names: tuple[str, ...]
    _columns: tuple[str, ...]
    _seen: Seen

    def __post_init__(self) -> None:
        for factor in (self.user_factors, self.item_factors):  # what is cached depends on them
            factor.flags.writeable = False

    @property
    def rank(self) -> int:
        return self.user_factors.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.user_ids), len(self.item_ids)

    @property
    def nnz(self) -> int:
        """The count of rated pairs."""
        return len(self._seen.items)

    @property
    def n_iter(self) -> int:
        return len(self.history)

    def recommend(self, user: Any, n: int = 10, *, engine: Engine | None = None) -> pd.DataFrame:
        """The best ``n`` items that a user has not rated, or fewer if there are no more.

        Parameters
        ----------
        user : id, or a sequence of ids
            For everyone, pass ``user_ids``.
        n : int
        engine : Engine, optional
            The threads to use, in this process.

        Returns
        -------
        DataFrame
            ``item`` and ``score``, the best first, and for a sequence ``user`` before them.
            Ties go to the earlier of ``item_ids``.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 3]]), rank=8)
        >>> model.recommend([0, 1])[["user", "item"]].to_numpy().tolist()
        [[0, 1], [1, 0]]
        """
        n, wanted = self._length(n), _listed(user)
        users = self._user_index.find(wanted)
        if (users < 0).any():
            raise InputError(
                f"The user {quoted(list(wanted)[users.argmin()])} was not in the ratings. For a "
                "new user, pass their items to recommend_for, or to slabwise recommend as --item."
            )
        lists, catalogue = Lists.empty(len(users), n), self._catalogue

        def rank(batch: slice) -> None:
            factors, seen = self.user_factors[users[batch]], self._seen.of(users[batch])
            lists.items[batch], lists.scores[batch] = catalogue.best(factors, seen, n)

        runs = batches(self._seen.counts(users) + n)
        with open_session(engine) as session:
            spread(rank, runs, threads_within(session, len(runs)))
        frame = self._frame(lists)
        if _is_several(user):
            frame.insert(0, "user", self.user_ids[users].repeat((lists.items >= 0).sum(axis=1)))
        return frame

    def recommend_for(self, items: Any, n: int = 10) -> pd.DataFrame:
        """As `recommend`, for a new user, whose row is solved for exactly.

        Parameters
        ----------
        items : sequence of ids, or dict
            What the user has rated. Each counts 1, unless a dict gives its value, or a Series
            whose index is named as the items' column. Items that the model does not know are
            left out, with a note.
        n : int

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> model.recommend_for([0], n=1)["item"].tolist()
        [2]
        """
        n, (rated, values) = self._length(n), self._new_ratings(items)
        fixed, offsets = padded(self.item_factors[rated], self._dtype), np.array([0, len(rated)])
        gram, row = np.zeros((fixed.shape[1],) * 2), aligned((1, fixed.shape[1]), self._dtype)
        gram[: self.rank, : self.rank] = self._item_gram
        run = offsets, np.arange(len(rated), dtype=np.uint32)[:, None], values.astype(self._dtype)
        solve_exact(run, fixed, gram, self.alpha, self.l2, row)
        seen = Seen(offsets, rated.astype(np.uint32))
        return self._frame(self._catalogue.best(row[:, : self.rank], seen, n))

    def similar_items(self, item: Any, n: int = 10) -> pd.DataFrame:
        """The ``n`` other items whose factors have the highest cosine with this one's.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> model.similar_items(0)["item"].tolist()
        [2, 1]
        """
        n, (at,) = self._length(n), self._item_index.find([item])
        if at < 0:
            raise InputError(f"The item {quoted(item)} was not in the ratings. {self._item_hint}")
        lengths = self._catalogue.norms * self._catalogue.norms[at]
        products = np.einsum("ij,j->i", self.item_factors, self.item_factors[at], dtype=float)
        cosines = np.divide(products, lengths, np.zeros_like(lengths), where=lengths > 0)
        lists, itself = Lists.empty(1, n), Seen(np.array([0, 1]), np.array([at], np.uint32))
        lists.offer(np.array([0]), np.arange(len(cosines)), cosines.clip(-1, 1)[None], itself)
        return self._frame(lists.in_order())

    def evaluate(
        self, test: Any, n: int = 10, *, engine: Engine | None = None, **reading: Any
    ) -> dict[str, Any]:
        """Measure the model on ratings that it was not trained on, within the engine's budget.

        Parameters
        ----------
        test : table or matrix
            As for `implicit_als`. A table is read by the training columns' names if it has them.
        n : int
            The length of each user's list.
        engine : Engine, optional
        **reading
            ``user``, ``item``, ``value``, ``encoding``, ``decimal`` and ``drop_missing``, as for
            `implicit_als`.

        Returns
        -------
        dict
            ``rmse`` of ``p − xᵀy`` over the ``n_pairs`` test pairs. ``precision``, ``recall`` and
            ``ndcg`` at ``n``, as means over users. ``n_skipped`` counts the ratings whose user or
            item the model does not know.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> model.evaluate(np.array([[0, 1, 0], [0, 0, 0]]))["recall"]
        1.0
        """
        n = check_count("n", n)
        with open_session(engine) as session:
            ratings = read_ratings(test, Reading(**reading), session, self._columns)
            return HeldOut(ratings, (self.user_ids, self.item_ids), session).measures(self, n)

    def to_frame(self, mode: int | str) -> pd.DataFrame:
        """The users' (0) or the items' (1) factors, with a row for each id."""
        mode = check_mode(mode, self.mode_names)
        factor, ids = (self.user_factors, self.item_factors), (self.user_ids, self.item_ids)
        return factor_frame(factor[mode], self.mode_names[mode], ids[mode])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model, with its ids and seen items, as a store. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            attributes |= write_recommender(self, location)

    def _new_ratings(self, items: Any) -> tuple[np.ndarray, np.ndarray]:
        """The ascending positions of the known ``items``, and the sum of the values of each."""
        wanted, given = _ids_and_values(items, self.mode_names[1])
        values = np.array([check_tolerance("An item's value", value) for value in given])
        if values.sum() > float(np.finfo(self._dtype).max):
            raise InputError(f"The items' values overflow {self._dtype}. Pass smaller ones.")
        found = self._item_index.find(wanted)
        if not values[found >= 0].any():
            raise InputError(
                f"recommend_for needs an item that was in the ratings, with a value above zero. "
                f"{self._item_hint}"
            )
        if (unknown := found < 0).any():
            first = quoted(list(wanted)[unknown.argmax()])
            note(
                f"Left out {unknown.sum():,} item(s) that were not in the ratings, such as {first}."
            )
        rated, codes = np.unique(found[~unknown], return_inverse=True)
        return rated, np.bincount(codes, values[~unknown])

    def _length(self, n: Any) -> int:
        return min(check_count("n", n), len(self.item_ids))

    def _frame(self, lists: Lists) -> pd.DataFrame:
        filled = lists.items >= 0
        columns = {"item": self.item_ids[lists.items[filled]], "score": lists.scores[filled]}
        return pd.DataFrame(columns, copy=False)

    @property
    def _dtype(self) -> np.dtype:
        return self.item_factors.dtype

    @property
    def _item_hint(self) -> str:
        return f"Give ids such as {', '.join(map(quoted, self.item_ids[:3]))}."

    @cached_property
    def _user_index(self) -> LabelFinder:
        return LabelFinder(self.user_ids)

    @cached_property
    def _item_index(self) -> LabelFinder:
        return LabelFinder(self.item_ids)

    @cached_property
    def _catalogue(self) -> Catalogue:
        return Catalogue(self.item_factors)

    @cached_property
    def _item_gram(self) -> np.ndarray:
        return gram_of(self.item_factors)

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = "Recommender of rank {} for {:,} users and {:,} items".format(
            self.rank, *self.shape
        )
        columns = f", from the columns {', '.join(self._columns)}" * bool(self._columns)
        facts = {
            "ratings": f"{self.nnz:,}{columns}",
            "settings": f"alpha={self.alpha:g}, l2={self.l2:g}, {self.solver}, {self._dtype}",
        }
        if self.history:
            facts["objective"] = f"{self.history[-1]:.7g} after {self.n_iter} iterations"
        return title, facts


def _ids_and_values(items: Any, column: str) -> tuple[Any, Iterable[Any]]:
    """A Series may hold ids, or values by id. Its names tell which, as counts can pass for ids."""
    if isinstance(items, pd.Series) and items.name != column:
        if items.index.name == column:
            return items.index, items.tolist()
        a_column = items.name is not None and items.index.name is None
        if not a_column and not items.index.equals(pd.RangeIndex(len(items))):
            raise InputError(
                "This Series could hold the items' ids, or their values by id. Pass its .tolist() "
                "for the first, or its .to_dict() for the second."
            )
    wanted = _listed(items)
    return wanted, items.values() if isinstance(items, Mapping) else [1] * len(wanted)


def _is_several(ids: Any) -> bool:
    return isinstance(ids, Iterable) and not isinstance(ids, str) and getattr(ids, "ndim", 1) > 0


def _listed(ids: Any) -> Any:
    """One id or several, as something with a length."""
    if not _is_several(ids):
        return [ids[()] if isinstance(ids, np.ndarray) else ids]
    if getattr(ids, "ndim", 1) > 1:
        raise InputError("The ids must be a flat sequence, such as one column of a table.")
    return ids if isinstance(ids, np.ndarray | pd.Series | pd.Index) else list(ids)
