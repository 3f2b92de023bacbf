from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from ratings import split_filmtrust, split_movielens

import slabwise as sw

FIXTURE = Path(__file__).parents[2] / "store/fixtures/v2/recommender"
SMALL = pd.DataFrame({"user": [900, 900, 17, 17], "item": list("abbc"), "stars": [5, 0, 2, -1]})


def planted(noise, shape=(150, 100), seed=0):
    """Every star, and a table of three in ten of them."""
    rng = np.random.default_rng(seed)
    x, y = (rng.standard_normal((length, 4)) / 2 for length in shape)
    stars = 3 + x[:, :1] + y[:, 0] + 2 * x[:, 1:] @ y[:, 1:].T
    users, items = np.nonzero(rng.random(shape) < 0.3)
    given = stars[users, items] + noise * rng.standard_normal(len(users))
    return stars, pd.DataFrame({"user": users, "item": items, "stars": given})


STARS, TABLE = planted(0.5)
EVERY_PAIR = np.argwhere(np.ones(STARS.shape))


@pytest.fixture(scope="module")
def model():
    return sw.explicit_als(TABLE, rank=5, l2=0.02, dtype="float64")


def unclipped(model):
    products = model.user_factors @ model.item_factors.T
    return TABLE.stars.mean() + model.user_biases[:, None] + model.item_biases + products


def ridge_solution(others, targets):
    """The bias, and then the factors."""
    design = np.column_stack([np.ones(len(others)), others])
    penalty = np.diag([2, *[0.02 * TABLE.stars.std(ddof=0) * (100 + len(others))] * 5])
    return np.linalg.solve(design.T @ design + penalty, design.T @ targets)


def test_the_fit_minimises_the_stated_objective(model):
    errors = TABLE.stars - unclipped(model)[TABLE.user, TABLE.item]
    expected = errors @ errors + 2 * (sum(model.user_biases**2) + sum(model.item_biases**2))
    for ids, rows in ((TABLE.user, model.user_factors), (TABLE.item, model.item_factors)):
        expected += 0.02 * TABLE.stars.std(ddof=0) * (100 + np.bincount(ids)) @ (rows**2).sum(1)
    assert model.history[-1] == pytest.approx(expected, rel=1e-10)
    assert (np.diff(model.history) < 0).all()
    rated = TABLE[TABLE.item == 7]
    targets = rated.stars - model.global_mean - model.user_biases[rated.user]
    solution = ridge_solution(model.user_factors[rated.user], targets)
    np.testing.assert_allclose([model.item_biases[7], *model.item_factors[7]], solution, atol=1e-10)


def test_scores_lists_and_the_rmse_are_clipped_stars(model):
    raw, rated = unclipped(model), TABLE.item[TABLE.user == 3]
    expected = raw.clip(TABLE.stars.min(), TABLE.stars.max())
    np.testing.assert_allclose(model.score(EVERY_PAIR), expected.ravel())
    best = [item for item in np.argsort(-raw[3]) if item not in set(rated)][:10]
    for frame in (model.recommend(3), model.recommend([3]), model.recommend_all()[30:40]):
        assert frame["item"].tolist() == best
        np.testing.assert_allclose(frame["score"], expected[3, best])
    rmse = np.sqrt(np.mean((STARS - expected) ** 2))
    assert model.evaluate(STARS)["rmse"] == pytest.approx(rmse, rel=1e-6)
    generous = replace(model, item_factors=100 * model.item_factors)
    assert (
        generous.recommend(3)["score"][0] == generous.score(EVERY_PAIR).max() == TABLE.stars.max()
    )


def test_a_stranger_gets_the_mean_and_the_other_s_bias(model):
    scores = model.score([(-5, 2), (3, "new"), (-5, "new")]) - model.global_mean
    np.testing.assert_allclose(scores, [model.item_biases[2], model.user_biases[3], 0], atol=1e-12)


def test_a_new_user_gets_the_exact_solution(model):
    items, stars = [4, 9, 20], np.array([5, 0, 3.5])
    targets = stars - model.global_mean - model.item_biases[items]
    bias, *row = ridge_solution(model.item_factors[items], targets)
    frame = model.recommend_for(dict(zip(items, stars, strict=True)), 100)
    expected = model.global_mean + bias + model.item_biases + model.item_factors @ row
    np.testing.assert_allclose(frame["score"], np.sort(np.delete(expected, items))[::-1])
    with pytest.raises(sw.InputError, match="item: stars"):
        model.recommend_for(items)


def test_zeros_are_ratings_and_repeats_are_averaged():
    repeated = pd.concat([SMALL.assign(stars=SMALL.stars + change) for change in (-1, 1)])
    dense = np.array([[np.nan, 2, -1], [5, 0, np.nan]])
    sparse = scipy.sparse.coo_array(([5, 0, 2, -2, 0], ([1, 1, 0, 0, 0], [0, 1, 1, 2, 2])))
    first, *others = (sw.explicit_als(each, rank=5) for each in (SMALL, repeated, dense, sparse))
    assert (first.nnz, first.global_mean) == (4, 1.5)
    assert all(other.history == first.history for other in others)
    assert sw.explicit_als(np.nan_to_num(dense), rank=5).nnz == 3
    with pytest.raises(sw.InputError, match="needs a column of ratings"):
        sw.explicit_als(SMALL[["user", "item"]])


def test_the_scale_of_the_stars_does_not_matter():
    a, b = (sw.explicit_als(TABLE.assign(stars=TABLE.stars * k - k), rank=5) for k in (1, 20))
    np.testing.assert_allclose(20 * a.score(EVERY_PAIR), b.score(EVERY_PAIR), atol=0.5)


@pytest.mark.parametrize("noise", [0.05, 2])
def test_the_chosen_l2_is_about_as_good_as_the_best(noise):
    stars, table = planted(noise)

    def error(l2):
        scores = sw.explicit_als(table, rank=5, l2=l2).score(EVERY_PAIR)
        return np.sqrt(np.mean((scores - stars.ravel()) ** 2) + noise**2)

    assert error(None) < 1.1 * min(map(error, (0.001, 0.01, 0.05, 0.2)))


def test_threads_a_checkpoint_and_init_carry_on_the_same_fit(tmp_path):
    options = {"rank": 5, "dtype": "float64"}
    whole = sw.explicit_als(TABLE, n_iter_max=4, **options)
    part = sw.explicit_als(TABLE, n_iter_max=2, checkpoint=tmp_path / "c", **options)
    assert whole.l2 == part.l2 != 0.055
    for more in (
        {"n_iter_max": 4, "engine": sw.Engine(threads=2, slices_per_task=40)},
        {"n_iter_max": 4, "checkpoint": tmp_path / "c"},
        {"n_iter_max": 2, "init": part},
    ):
        scores = sw.explicit_als(TABLE, **more, **options).score(EVERY_PAIR)
        np.testing.assert_allclose(scores, whole.score(EVERY_PAIR), atol=1e-9)
    with pytest.raises(sw.InputError, match="from implicit_als"):
        sw.implicit_als(np.eye(3), init=part)


def test_a_model_of_format_2_opens():
    """The fixture is the model of ``SMALL``."""
    loaded, fitted = sw.load_model(FIXTURE), sw.explicit_als(SMALL, rank=5, l2=0.05)
    assert (loaded.global_mean, loaded.alpha) == (1.5, None)
    pd.testing.assert_frame_equal(loaded.recommend_all(), fitted.recommend_all(), atol=1e-4)


def test_the_commands_fit_test_predict_and_export(command_line):
    SMALL.to_csv("r.csv", index=False)
    status, output, _ = command_line("explicit-als r.csv --rank 5 --test r.csv --out m")
    assert (status, f"RMSE: {SMALL.stars.std(ddof=0):.4f} before" in output) == (0, True)
    model = sw.load_model("m")
    assert command_line("predict m r.csv --out p.csv")[0] == command_line("export m e")[0] == 0
    np.testing.assert_allclose(pd.read_csv("p.csv")["prediction"], model.score("r.csv"))
    np.testing.assert_allclose(pd.read_csv("e/item.csv")["bias"], model.item_biases, rtol=1e-6)
    assert command_line("recommend m --item a --value 5 --item b --value 1")[1].split()[2] == "c"


@pytest.mark.slow
@pytest.mark.parametrize("split", [split_movielens, split_filmtrust])
def test_the_defaults_beat_biases_alone(real_data, split):
    table, is_test = split(real_data / "ratings")
    train, test = table[~is_test], table[is_test]
    biases_alone = sw.explicit_als(train, rank=5, l2=1e9).evaluate(test)["rmse"]
    assert sw.explicit_als(train).evaluate(test)["rmse"] < biases_alone - 0.015
