"""``implicit_als``: a recommender from a log of who played, bought or rated what."""

from dataclasses import fields
from typing import Any

from slabwise.checks import check_count
from slabwise.engine.settings import Engine, open_session
from slabwise.methods.plan import Plan
from slabwise.methods.recommend.evaluation import HeldOut, most_popular
from slabwise.methods.recommend.model import Recommender
from slabwise.methods.recommend.ratings import Reading, read_ratings
from slabwise.methods.recommend.settings import Settings
from slabwise.methods.recommend.storage import RecommenderCheckpoint
from slabwise.methods.recommend.training import Training
from slabwise.store.location import PathLike


def implicit_als(
    ratings: Any,
    *,
    user: Any = None,
    item: Any = None,
    value: Any = None,
    rank: int = Settings.rank,
    alpha: float = Settings.alpha,
    l2: float = Settings.l2,
    n_iter_max: int = Settings.n_iter_max,
    solver: str = Settings.solver,
    dtype: Any = Settings.dtype,
    random_state: Any = Settings.random_state,
    checkpoint: PathLike | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    drop_missing: bool = False,
    engine: Engine | None = None,
) -> Recommender:
    """Fit a recommender to implicit feedback, by alternating least squares.

    It minimises ``Σ c (p − xᵀy)² + l2 (Σ n ‖x‖² + Σ m ‖y‖²)`` over every pair of a user and an
    item. For a rating r, ``c = 1 + alpha r``, and p is 1 if r > 0. Elsewhere c is 1 and p is 0.
    n and m count a user's and an item's ratings. Ratings of the same pair are summed.

    Parameters
    ----------
    ratings : table or matrix
        A path, glob or DataFrame with a row for each rating, of any size. Or users by items, as a
        SciPy sparse matrix, an array or a two-way `Tensor`. No rating may be negative.
    user, item, value : str, optional
        A table's columns. By default the first three. With two columns, or ``value=False``,
        rows are counted.
    rank : int
        The length of each user's and each item's row.
    alpha : float
        The confidence that a unit of rating adds.
    l2 : float
        The penalty on a row's squared norm, for each of its ratings.
    n_iter_max : int
        The iterations to run. Each solves for the users and then for the items.
    solver : {"cg", "exact"}
        Three conjugate-gradient steps for each row, or a Cholesky solve in float64.
    dtype : {"float32", "float64"}
        The precision of the factors.
    random_state : int, numpy.random.Generator or None
        The seed of the start.
    checkpoint : str or path, optional
        Where to save progress. The same call resumes from it.
    encoding, decimal, drop_missing
        How to read a table, as for `ingest`.
    engine : Engine, optional
        Threads or a cluster, and the memory budget, which must hold the factors.

    Warns
    -----
    ConvergenceWarning
        If ``l2`` is so large that it drives the factors to zero.

    Examples
    --------
    >>> import pandas as pd
    >>> plays = pd.DataFrame({"user": [900, 900, 17, 17], "song": ["a", "b", "b", "c"]})
    >>> sw.implicit_als(plays, rank=8).recommend(900)["item"].tolist()
    ['c']
    """
    settings = Settings(rank, alpha, l2, n_iter_max, solver, dtype, random_state)
    reading = Reading(user, item, value, encoding, decimal, drop_missing)
    with open_session(engine) as session:
        saved = None if checkpoint is None else RecommenderCheckpoint(checkpoint, settings, session)
        training = Training(read_ratings(ratings, reading, session), settings, session)
        return training.run(training.plan(), saved)


def plan_half_step(ratings: Any, *, engine: Engine | None = None, **settings: Any) -> Plan:
    """The graph that solves for the users, to look at. This reads the ratings."""
    with open_session(engine) as session:
        read = read_ratings(ratings, Reading(), session)
        return Training(read, Settings(**settings), session).half_step_plan()


def fit_and_test(
    ratings: Any,
    test: Any,
    n: int,
    *,
    checkpoint: PathLike | None = None,
    engine: Engine | None = None,
    **options: Any,
) -> tuple[Recommender, dict[str, Any]]:
    """`implicit_als` and `Recommender.evaluate`, with ``rmse_before`` and ``most_popular``.

    The test is read first, so that a fault in it is found before the training.
    """
    read = {each.name: options.pop(each.name) for each in fields(Reading) if each.name in options}
    settings, reading, n = Settings(**options), Reading(**read), check_count("n", n)
    with open_session(engine) as session:
        saved = None if checkpoint is None else RecommenderCheckpoint(checkpoint, settings, session)
        training = Training(read_ratings(ratings, reading, session), settings, session)
        tested = read_ratings(test, reading, session, training.columns)
        held_out = HeldOut(tested, training.ids, session)
        layouts = training.plan(held_out.held_bytes)
        before = held_out.rmse(training.model(settings.start(training.shape)))
        model = training.run(layouts, saved)
        baseline = most_popular(held_out, model._seen, len(model.item_ids), n)
        return model, held_out.measures(model, n) | {
            "rmse_before": before,
            "most_popular": baseline,
        }
