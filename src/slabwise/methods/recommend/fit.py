"""``implicit_als`` and ``explicit_als``: a recommender from a log of plays, or from stars."""

from dataclasses import fields
from typing import Any

from slabwise.checks import check_count
from slabwise.engine.settings import Engine, open_session
from slabwise.methods.plan import Plan
from slabwise.methods.recommend.evaluation import HeldOut, most_popular
from slabwise.methods.recommend.model import Recommender
from slabwise.methods.recommend.ratings import Reading, read_ratings
from slabwise.methods.recommend.settings import AlsSettings, ExplicitSettings
from slabwise.methods.recommend.training import Training
from slabwise.store.location import PathLike


def implicit_als(
    ratings: Any,
    *,
    user: Any = None,
    item: Any = None,
    value: Any = None,
    rank: int = AlsSettings.rank,
    alpha: float = AlsSettings.alpha,
    l2: float = AlsSettings.l2,
    n_iter_max: int = AlsSettings.n_iter_max,
    solver: str = AlsSettings.solver,
    dtype: Any = AlsSettings.dtype,
    random_state: Any = AlsSettings.random_state,
    init: Recommender | PathLike | None = None,
    checkpoint: PathLike | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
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
        A table's columns. By default the first three, unless their names say otherwise. With two
        columns, or ``value=False``, rows are counted.
    rank : int
        The length of each user's and each item's row. With ``init``, by default its rank.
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
    init : Recommender or path, optional
        A model of older ratings. Each user and item that it knows starts from its row, by id, so
        that a few iterations do. ``ratings`` must hold the old ratings too.
    checkpoint : str or path, optional
        Where to save progress. The same call resumes from it.
    encoding, decimal, sep, header, drop_missing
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
    settings = AlsSettings(rank, alpha, l2, n_iter_max, solver, dtype, random_state, init)
    reading = Reading(user, item, value, encoding, decimal, drop_missing, sep, header)
    with open_session(engine) as session:
        return Training(ratings, reading, settings, session, checkpoint).run()


def explicit_als(
    ratings: Any,
    *,
    user: Any = None,
    item: Any = None,
    value: Any = None,
    rank: int = ExplicitSettings.rank,
    l2: float | None = None,
    n_iter_max: int = ExplicitSettings.n_iter_max,
    dtype: Any = ExplicitSettings.dtype,
    random_state: Any = ExplicitSettings.random_state,
    init: Recommender | PathLike | None = None,
    checkpoint: PathLike | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
    drop_missing: bool = False,
    engine: Engine | None = None,
) -> Recommender:
    """Fit a recommender that predicts stars, by alternating least squares.

    A rating is predicted as ``mean + a + b + xᵀy``, with a bias for the user and one for the item.
    The fit minimises the squared errors of the listed ratings, plus ``l2 s (100 + n) ‖x‖²`` and
    ``min(100 l2, 5) a²`` for each user of n ratings, and the same for each item. s is the ratings'
    standard deviation, so their scale does not matter.

    Parameters
    ----------
    ratings : table or matrix
        As for `implicit_als`. But a listed zero is a rating, ratings may be negative, and those of
        the same pair are averaged. In an array NaN means no rating, or zero if there is no NaN.
    user, item, value : str, optional
        A table's columns. By default the first three, unless their names say otherwise.
    rank : int
        The length of each user's and each item's row. With ``init``, by default its rank.
    l2 : float, optional
        By default that of ``init``, or else 0.055, halved or doubled for as long as that clearly
        helps on a tenth of the ratings, which is held out meanwhile.
    n_iter_max : int
        The iterations to run on all the ratings. Each solves for the users and then for the items.
    dtype, random_state, init, checkpoint, encoding, decimal, sep, header, drop_missing, engine
        As for `implicit_als`.

    Examples
    --------
    >>> stars = np.array([[5, 4, np.nan], [4, np.nan, 1], [np.nan, 3, 1]])
    >>> liked, disliked = sw.explicit_als(stars).score([(2, 0), (0, 2)])
    >>> bool(liked > disliked)
    True
    """
    settings = ExplicitSettings(
        rank, l2=l2, n_iter_max=n_iter_max, dtype=dtype, random_state=random_state, init=init
    )
    reading = Reading(user, item, value, encoding, decimal, drop_missing, sep, header)
    with open_session(engine) as session:
        return Training(ratings, reading, settings, session, checkpoint).run()


def plan_half_step(ratings: Any, *, engine: Engine | None = None, **settings: Any) -> Plan:
    """The graph that solves for the users, to look at. This reads the ratings."""
    with open_session(engine) as session:
        return Training(ratings, Reading(), AlsSettings(**settings), session).half_step_plan()


def fit_and_test(
    ratings: Any,
    test: Any,
    n: int,
    *,
    explicit: bool = False,
    checkpoint: PathLike | None = None,
    engine: Engine | None = None,
    **options: Any,
) -> tuple[Recommender, dict[str, Any]]:
    """A fit and `Recommender.evaluate`, with ``rmse_before`` and ``most_popular``.

    The test is read first, so that a fault in it is found before the training. For explicit
    ratings, the RMSE before is that of their mean.
    """
    read = {each.name: options.pop(each.name) for each in fields(Reading) if each.name in options}
    settings = (ExplicitSettings if explicit else AlsSettings)(**options)
    reading, n = Reading(**read), check_count("n", n)
    with open_session(engine) as session:
        training = Training(ratings, reading, settings, session, checkpoint)
        tested = read_ratings(test, reading, session, training.columns, explicit)
        held_out = HeldOut(tested, training.ids, session)
        layouts = training.plan(held_out.held_bytes)
        before = _rmse_before(held_out, training.model(training.start()))
        model = training.run(layouts)
        baselines = {"rmse_before": before, "most_popular": most_popular(held_out, model, n)}
        return model, held_out.measures(model, n) | baselines


def _rmse_before(held_out: HeldOut, start: Recommender) -> float:
    mean = start.global_mean
    return held_out.rmse(start._pair_scores if mean is None else lambda *_: mean)
