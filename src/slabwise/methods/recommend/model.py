"""``Recommender``: the result of `implicit_als` and of `explicit_als`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from slabwise.checks import check_choice, check_count, check_mode
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.kernels.ranking import Catalogue, pair_products, row_norms
from slabwise.kernels.rows import gram_of
from slabwise.lookup import LabelFinder, factor_frame
from slabwise.methods.recommend import listing
from slabwise.methods.recommend.evaluation import HeldOut
from slabwise.methods.recommend.losses import Biases
from slabwise.methods.recommend.newcomers import solve_newcomer
from slabwise.methods.recommend.ratings import Reading, read_ratings
from slabwise.methods.recommend.scoring import pair_predictions
from slabwise.methods.recommend.seen import Seen
from slabwise.methods.recommend.storage import KIND, write_recommender
from slabwise.readers.files.text import quoted
from slabwise.store.location import PathLike
from slabwise.store.writing import new_store
from slabwise.views import Summarised


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Recommender(Summarised):
    """Factors for users and items, by their own ids.

    From `implicit_als`, a score is ``xᵀy``, and 1 means "likes". From `explicit_als` it is
    ``global_mean`` plus both biases plus ``xᵀy``, clipped to the range of the ratings.

    Attributes
    ----------
    user_factors, item_factors : numpy.ndarray
        A read-only row of length ``rank`` for each id.
    user_ids, item_ids : numpy.ndarray
        The ids in the order of those rows. For a matrix with no labels, its indices.
    global_mean, user_biases, item_biases
        A number and two vectors, or None for an implicit model.
    history : list of float
        The objective after each iteration.
    alpha, l2, solver
        Those of the fit. An explicit model has no ``alpha``.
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
    alpha: float | None
    l2: float
    solver: str
    mode_names: tuple[str, ...]
    _columns: tuple[str, ...]
    _seen: Seen
    _biases: Biases | None = None

    def __post_init__(self) -> None:
        for each in (self.user_factors, self.item_factors, *(self._biases or ())[1:]):
            each.flags.writeable = False  # what is cached depends on them

    @property
    def rank(self) -> int:
        return self.user_factors.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.user_ids), len(self.item_ids)

    @property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        return self.user_ids, self.item_ids

    @property
    def nnz(self) -> int:
        """The count of rated pairs."""
        return len(self._seen.items)

    @property
    def n_iter(self) -> int:
        return len(self.history)

    @property
    def global_mean(self) -> float | None:
        return None if self._biases is None else self._biases.scale.mean

    @property
    def user_biases(self) -> np.ndarray | None:
        return None if self._biases is None else self._biases.users

    @property
    def item_biases(self) -> np.ndarray | None:
        return None if self._biases is None else self._biases.items

    def recommend(
        self,
        user: Any,
        n: int = 10,
        *,
        among: Any = None,
        exclude: Any = None,
        unknown: str = "error",
        engine: Engine | None = None,
    ) -> pd.DataFrame:
        """The best ``n`` items that a user has not rated, or fewer if there are no more.

        Parameters
        ----------
        user : id, or a sequence of ids
        n : int
        among, exclude : sequence of ids, optional
            List only these items, and never these.
        unknown : {"error", "popular"}
            Whether a user who was not in the ratings is an error, or gets the items with the most
            ratings. Their score is then the share of the users who rated them.
        engine : Engine, optional
            The threads to use for a sequence, in this process.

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
        n, allowed = self._length(n), listing.allowed_items(self, among, exclude)
        refuse = check_choice("unknown", unknown, ("error", "popular")) == "error"
        wanted = listing.listed(user)
        if listing.is_several(user):
            users = self._user_index.find(wanted)
            if refuse and (users < 0).any():
                raise _unknown_user(list(wanted)[users.argmin()])
            with open_session(engine) as session:
                lists = listing.lists_of(self, users, n, allowed, session)
            return listing.lists_frame(self, listing.ids_of(self, users, wanted), lists)
        if (at := self._user_index.find_one(wanted[0])) < 0:
            if refuse:
                raise _unknown_user(wanted[0])
            return listing.list_frame(self, *listing.popular_items(self, n, allowed))
        row, seen = self._user_rows(slice(at, at + 1)), self._seen.of_one(at)
        items, products = self._catalogue.best_for_one(row, seen, n, allowed)
        return listing.list_frame(self, items, self._scores(at, products))

    def recommend_all(
        self,
        n: int = 10,
        *,
        out: PathLike | None = None,
        among: Any = None,
        exclude: Any = None,
        overwrite: bool = False,
        engine: Engine | None = None,
    ) -> pd.DataFrame | Path:
        """Every user's list, as ``user``, ``item`` and ``score``, within the engine's budget.

        Parameters
        ----------
        n, among, exclude
            As for `recommend`.
        out : path, optional
            A Parquet or CSV file to stream the lists to. The result is then its path.
        overwrite : bool
        engine : Engine, optional
            Threads or a cluster.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 3]]), rank=8)
        >>> model.recommend_all()[["user", "item"]].to_numpy().tolist()
        [[0, 1], [1, 0]]
        """
        n, allowed = self._length(n), listing.allowed_items(self, among, exclude)
        with open_session(engine) as session:
            return listing.all_lists(self, n, allowed, out, overwrite, session)

    def recommend_for(
        self, items: Any, n: int = 10, *, among: Any = None, exclude: Any = None
    ) -> pd.DataFrame:
        """As `recommend`, for a new user, whose row is solved for exactly.

        Parameters
        ----------
        items : sequence of ids, or dict
            What the user has rated. Each counts 1, unless a dict gives its value, or a Series
            whose index is named as the items' column. An explicit model needs the values. Items
            that the model does not know are left out, with a note.
        n, among, exclude
            As for `recommend`.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> model.recommend_for([0], n=1)["item"].tolist()
        [2]
        """
        n, allowed = self._length(n), listing.allowed_items(self, among, exclude)
        row, bias, rated = solve_newcomer(self, items)
        best, products = self._catalogue.best_for_one(row, rated, n, allowed)
        return listing.list_frame(self, best, self._scores(-1, products + bias))

    def similar_items(
        self, item: Any, n: int = 10, *, among: Any = None, exclude: Any = None
    ) -> pd.DataFrame:
        """The ``n`` other items whose factors have the highest cosine with this one's.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> model.similar_items(0)["item"].tolist()
        [2, 1]
        """
        n, allowed = self._length(n), listing.allowed_items(self, among, exclude)
        if (at := self._item_index.find_one(item)) < 0:
            raise InputError(f"The item {quoted(item)} was not in the ratings. {self._item_hint}")
        lengths = self._item_norms * self._item_norms[at]
        products = np.einsum("ij,j->i", self.item_factors, self.item_factors[at], dtype=float)
        cosines = np.divide(products, lengths, np.zeros_like(lengths), where=lengths > 0)
        cosines, others = cosines.clip(-1, 1), np.arange(len(cosines)) != at
        best = listing.highest(cosines, others if allowed is None else others & allowed, n)
        return listing.list_frame(self, best, cosines[best])

    def score(
        self,
        pairs: Any,
        *,
        unknown: str | None = None,
        engine: Engine | None = None,
        **reading: Any,
    ) -> np.ndarray:
        """The score of each pair of a user and an item, in their order, rated or not.

        Parameters
        ----------
        pairs : table, or sequence of (user, item)
            A table is read by the training columns' names if it has them.
        unknown : {"error", "zero", "nan"}, optional
            Whether an id that was not in the ratings is an error, has a row of zeros and no bias,
            or gives NaN. By default an error, but "zero" for an explicit model, which has a mean.
        engine : Engine, optional
        **reading
            The options of `implicit_als` for a table, such as ``user`` and ``sep``.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> (model.score([(0, 0), (0, 1)]) > 0.5).tolist()
        [True, False]
        """
        with open_session(engine) as session:
            runs = pair_predictions(self, pairs, session, unknown, None, **reading)
            return np.concatenate([np.empty(0), *(run.values for run in runs)])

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
            The options of `implicit_als` for a table, such as ``user`` and ``sep``.

        Returns
        -------
        dict
            ``rmse`` of the scores, against p or against the stars, over the ``n_pairs`` test pairs.
            ``precision``, ``recall`` and ``ndcg`` at ``n``, as means over users. ``n_skipped``
            counts the ratings whose user or item the model does not know.

        Examples
        --------
        >>> model = sw.implicit_als(np.array([[2, 0, 1], [0, 3, 0]]), rank=8)
        >>> model.evaluate(np.array([[0, 1, 0], [0, 0, 0]]))["recall"]
        1.0
        """
        n = check_count("n", n)
        with open_session(engine) as session:
            ratings = read_ratings(
                test, Reading(**reading), session, self._columns, bool(self._biases)
            )
            return HeldOut(ratings, self.labels, session).measures(self, n)

    def to_frame(self, mode: int | str) -> pd.DataFrame:
        """The users' (0) or the items' (1) factors, with a row for each id."""
        mode = check_mode(mode, self.mode_names)
        factor = (self.user_factors, self.item_factors)[mode]
        return factor_frame(factor, self.mode_names[mode], self.labels[mode])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model, with its ids and seen items, as a store. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            attributes |= write_recommender(self, location)

    def _length(self, n: Any) -> int:
        return min(check_count("n", n), len(self.item_ids))

    def _user_rows(self, users: Any) -> np.ndarray:
        """With a 1 for the item's bias, if the catalogue has that."""
        rows = self.user_factors[users]
        if self._biases is None:
            return rows
        return np.concatenate([rows, np.ones((len(rows), 1), rows.dtype)], axis=1)

    def _scores(self, users: Any, products: np.ndarray) -> np.ndarray:
        """From products with the catalogue's rows. A user who is -1 has no bias."""
        if (biases := self._biases) is None:
            return products
        stars = products + biases.scale.mean + biases.users[users] * (users >= 0)
        return np.minimum(np.maximum(stars, biases.scale.lowest), biases.scale.highest)

    def _pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        products = pair_products(self.user_factors, self.item_factors, users, items)
        if self._biases is not None:
            products += self._biases.items[items] * (items >= 0)
        return self._scores(users, products)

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
        if self._biases is None:
            return Catalogue(self.item_factors)
        return Catalogue(np.column_stack([self.item_factors, self._biases.items]))

    @cached_property
    def _popular(self) -> Catalogue:
        return Catalogue(self._seen.item_counts(len(self.item_ids))[:, None])

    @cached_property
    def _item_column(self) -> Any:
        """The ids, as a DataFrame would hold them."""
        ids = self.item_ids
        return ids if ids.dtype.kind in "iuf" else pd.Series(ids).array

    @cached_property
    def _item_norms(self) -> np.ndarray:
        return row_norms(self.item_factors)

    @cached_property
    def _item_gram(self) -> np.ndarray:
        return gram_of(self.item_factors)

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = "Recommender of rank {} for {:,} users and {:,} items".format(
            self.rank, *self.shape
        )
        columns = f", from the columns {', '.join(self._columns)}" * bool(self._columns)
        facts = {"ratings": f"{self.nnz:,}{columns}"}
        if self._biases is not None:
            facts["stars"] = "{2:g} to {3:g}, with a mean of {0:.4g}".format(*self._biases.scale)
        alpha = "" if self.alpha is None else f"alpha={self.alpha:g}, "
        facts["settings"] = f"{alpha}l2={self.l2:g}, {self.solver}, {self.item_factors.dtype}"
        if self.history:
            facts["objective"] = f"{self.history[-1]:.7g} after {self.n_iter} iterations"
        return title, facts


def _unknown_user(user: Any) -> InputError:
    return InputError(
        f"The user {quoted(user)} was not in the ratings. For a new user, pass their items to "
        'recommend_for (--item), or list the most rated items with unknown="popular" '
        "(--unknown popular)."
    )
