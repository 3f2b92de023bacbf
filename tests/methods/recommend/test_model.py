import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from ratings import split_filmtrust, split_movielens
from support import play_counts

import slabwise as sw
from slabwise.cli.main import main
from slabwise.methods.recommend import listing
from slabwise.methods.recommend.fit import fit_and_test

R = play_counts((700, 30))
PAIRS = pd.DataFrame({"user": [900, 900, 17, 17], "item": list("abbc")})
FIXTURE = Path(__file__).parents[2] / "store/fixtures/v1/recommender"


@pytest.fixture(scope="module")
def model():
    return sw.implicit_als(R, rank=7, dtype="float64")


def best(scores, seen, n):
    return [item for item in np.argsort(-scores, kind="stable") if not seen[item]][:n]


def test_lists_are_the_best_unseen_items(model):
    scores, users = model.user_factors @ model.item_factors.T, [5, 3, 3, *range(700)]
    frame = model.recommend(users, 25, engine=sw.Engine(threads=2))
    expected = [(u, i) for u in users for i in best(scores[u], R[u], 25)]
    assert list(zip(frame["user"], frame["item"], strict=True)) == expected
    np.testing.assert_allclose(frame["score"], scores[frame["user"], frame["item"]], atol=1e-12)
    assert model.recommend(5, 4)["item"].tolist() == best(scores[5], R[5], 4)
    assert list(model.recommend(5)) == ["item", "score"]
    assert model.recommend([]).empty


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_a_list_is_never_padded_with_seen_items(form):
    ratings = scipy.sparse.coo_array([[1, 0, 2, 0], [1, 1, 1, 1]]).asformat(form)
    model = sw.implicit_als(ratings, rank=8)
    assert sorted(model.recommend(0, 10)["item"]) == [1, 3]
    assert model.recommend(1).empty


def test_users_and_items_go_by_their_own_ids():
    model = sw.implicit_als(PAIRS, rank=8)
    assert model.recommend(900)["item"].tolist() == model.recommend("900")["item"].tolist() == ["c"]
    for stranger in (0, "0900", 900.5, None, [17, 2**70]):
        with pytest.raises(sw.InputError, match="recommend_for"):
            model.recommend(stranger)
    with pytest.raises(sw.InputError, match='"z" was not in the ratings'):
        model.similar_items("z")


def test_among_and_exclude_limit_every_kind_of_list(model, caplog):
    limits, scores = (
        {"among": {*range(20), 99}, "exclude": ["3", 4]},
        model.user_factors @ model.item_factors.T,
    )
    barred = ~np.isin(np.arange(30), [0, 1, 2, *range(5, 20)])
    expected = best(scores[5], (R[5] > 0) | barred, 30)
    everyone = model.recommend_all(30, **limits)
    for frame in (
        model.recommend(5, 30, **limits),
        model.recommend([5], 30, **limits),
        everyone[everyone["user"] == 5],
    ):
        assert frame["item"].tolist() == expected
    assert 'Left out 1 item(s) of among that were not in the ratings, such as "99"' in caplog.text
    for listed in (model.recommend_for, model.similar_items):
        unlimited = listed(7, 30)["item"]
        assert listed(7, 5, **limits)["item"].tolist() == unlimited[~barred[unlimited]].tolist()[:5]
    assert model.recommend(5, among=[]).empty
    assert model.recommend_all(among=[]).empty
    for among, words in ((["x"], "No item of among"), (barred, "not a mask")):
        with pytest.raises(sw.InputError, match=words):
            model.recommend(5, among=among)


def test_a_stranger_may_get_the_most_rated_items(model):
    shares = (R > 0).mean(axis=0)
    expected = best(shares, np.arange(30) == shares.argmax(), 3)
    options = {"exclude": shares.argmax(), "unknown": "popular"}
    frame = model.recommend("new", 3, **options)
    assert (frame["item"].tolist(), frame["score"].tolist()) == (expected, list(shares[expected]))
    frame = model.recommend(["new", 5], 3, **options)
    assert frame["user"].tolist() == ["new"] * 3 + [5] * 3
    assert frame["item"].tolist() == [*expected, *model.recommend(5, 3, **options)["item"]]


def test_one_list_is_an_ordinary_frame():
    model = sw.implicit_als(PAIRS, rank=8)
    frame = model.recommend(900)
    pd.testing.assert_frame_equal(
        frame, pd.DataFrame({"item": ["c"], "score": model.score([(900, "c")])})
    )
    frame.columns.name, frame.loc[0, "item"], frame["rank"] = "changed", "z", 1
    assert (model.recommend(900).columns.name, model.recommend(900)["item"][0]) == (None, "c")


@pytest.mark.parametrize("name", ["lists.parquet", "lists.csv"])
def test_all_lists_are_streamed_in_rounds(model, name, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_MOST_ROUND_BYTES", 100_000)
    path = model.recommend_all(
        4, out=tmp_path / name, engine=sw.Engine(threads=2, slices_per_task=99)
    )
    written = pd.read_csv(path) if "csv" in name else pd.read_parquet(path)
    pd.testing.assert_frame_equal(written, model.recommend(model.user_ids, 4))
    with pytest.raises(sw.InputError, match="already exists"):
        model.recommend_all(out=path)
    with pytest.raises(sw.InputError, match=r"needs a memory budget.*with out="):
        model.recommend_all(engine=sw.Engine(memory="1MB"))


def test_pairs_are_scored_in_their_order_by_the_columns_names():
    model = sw.implicit_als(PAIRS, rank=8)
    expected = (model.user_factors @ model.item_factors.T)[[1, 0, 1, 1], [2, 0, 0, 2]]
    pairs = [(900, "c"), (17, "a"), ("900", "a"), (900, "c")]
    table = pd.DataFrame({"day": 1, "item": list("caac"), "user": [900, 17, 900, 900]})
    for given in (pairs, table, np.array(pairs)):
        np.testing.assert_allclose(model.score(given), expected, atol=1e-6)
    assert model.score([]).shape == (0,)
    assert model.score([(5, "a"), (17, "z")], unknown="zero").tolist() == [0, 0]
    gappy = model.score([(None, "a"), (17, "z"), (17, "a")], unknown="nan", drop_missing=True)
    np.testing.assert_allclose(gappy, [np.nan, np.nan, expected[1]], atol=1e-6)
    for given, words in (([(17, "z")], '"z" was not in the ratings'), ([1, 2], "list of")):
        with pytest.raises(sw.InputError, match=words):
            model.score(given)


def test_a_listed_zero_is_seen_but_not_liked():
    model = sw.implicit_als(PAIRS.assign(stars=[0, 5, 5, 5]), rank=8)
    assert model.recommend(900)["item"].tolist() == ["c"]
    assert abs(model.item_factors[0]).max() < 1e-9


def test_a_new_user_gets_the_exact_solution(model, caplog):
    y, r = model.item_factors, np.zeros(30)
    r[[4, 9]] = 2, 1
    x = np.linalg.solve((y.T * (1 + r)) @ y + 0.3 * 2 * np.eye(7), ((1 + r) * (r > 0)) @ y)
    for items in ([9, 4, 4], {4: 2, "9": 1, 99: 5}):
        frame = model.recommend_for(items, 30)
        assert frame["item"].tolist() == best(y @ x, r, 30)
        np.testing.assert_allclose(frame["score"], y[frame["item"]] @ x, atol=1e-12)
    assert "Left out 1 item" in caplog.text
    with pytest.raises(sw.InputError, match="needs an item that was in the ratings"):
        model.recommend_for([99])


def test_a_series_of_counts_does_not_pass_for_ids():
    users, songs = np.nonzero(R)
    model = sw.implicit_als(pd.DataFrame({"user": users, "song": songs}), rank=8)
    played = pd.Series([9, 4, 4], [70, 3, 12], name="song")
    for items in (played, played.rename("id"), played.value_counts(), pd.Series([9, 4, 4])):
        pd.testing.assert_frame_equal(model.recommend_for(items), model.recommend_for({4: 2, 9: 1}))
    with pytest.raises(sw.InputError, match="to_dict"):
        model.recommend_for(pd.Series({4: 2, 9: 1}))
    with pytest.raises(sw.InputError, match="overflow float32"):
        model.recommend_for({4: 1e300})


def test_test_pairs_that_were_trained_on_are_pointed_out(caplog):
    model = sw.implicit_als(PAIRS, rank=8)
    assert model.evaluate(pd.DataFrame({"user": [900], "item": ["c"]}))["recall"] == 1
    assert "in the training too" not in caplog.text
    assert model.evaluate(pd.DataFrame({"user": [900, 900], "item": ["a", "c"]}))["recall"] == 0.5
    assert "1 of the 2 test pairs were in the training too" in caplog.text


def test_similar_items_go_by_cosine(model):
    unit = model.item_factors / np.linalg.norm(model.item_factors, axis=1, keepdims=True)
    frame = model.similar_items(3, 99)
    assert frame["item"].tolist() == best(unit @ unit[3], np.arange(30) == 3, 99)
    np.testing.assert_allclose(frame["score"], unit[frame["item"]] @ unit[3])


def test_the_measures_match_a_plain_count_and_strangers_are_skipped(model):
    test = (np.random.default_rng(1).random(R.shape) < 0.15) & (R == 0)
    scores, gains, rows = model.user_factors @ model.item_factors.T, 1 / np.log2([2, 3, 4]), []
    for u in np.flatnonzero(test.any(axis=1)):
        hits, t = test[u, best(scores[u], R[u], 3)], test[u].sum()
        rows.append((hits.sum() / 3, hits.sum() / t, hits @ gains / gains[:t].sum()))
    expected = dict(zip(("precision", "recall", "ndcg"), np.mean(rows, axis=0), strict=True))
    expected |= {"rmse": np.sqrt(np.mean((1 - scores[test]) ** 2)), "n_pairs": test.sum()}
    table = pd.DataFrame([*np.argwhere(test), (700, 1), (1, "new")], columns=["u", "i"])
    assert model.evaluate(table, 3) == pytest.approx(expected | {"n_skipped": 2})
    assert model.evaluate(test, 3) == pytest.approx(expected | {"n_skipped": 0})
    with pytest.raises(sw.InputError, match="None of the 2 test ratings"):
        model.evaluate(table[-2:])


def test_a_test_is_read_by_the_training_names_and_indices_do_not_pass_for_ids():
    model = sw.implicit_als(PAIRS, rank=8)
    assert model.evaluate(pd.DataFrame({"day": ["x"], "item": ["c"], "user": [900]}))["ndcg"] == 1
    with pytest.raises(sw.InputError, match="Pass them as a table"):
        model.evaluate(np.ones((2, 3)))


def test_a_saved_model_recommends_the_same(model, tmp_path):
    model.save(tmp_path / "m")
    loaded = sw.load_model(tmp_path / "m")
    assert (repr(loaded), loaded.history) == (repr(model), model.history)
    pd.testing.assert_frame_equal(loaded.recommend(range(700)), model.recommend(range(700)))


def test_a_model_of_format_1_opens_here_and_in_zarr():
    model, group = sw.load_model(FIXTURE), zarr.open_group(FIXTURE, mode="r")
    assert (model.user_ids.tolist(), model.item_ids.tolist()) == ([17, 900], ["a", "b", "c"])
    assert group["seen_items"][:].tolist() == [1, 2, 0, 1]
    assert model.recommend(900).to_numpy().tolist() == [["c", pytest.approx(0.1058, abs=1e-4)]]


def test_names_stay_text_in_html():
    assert "<b>" not in sw.implicit_als(PAIRS.add_prefix("<b>"), rank=8)._repr_html_()


def test_the_commands_fit_test_and_recommend(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as ending:
            main(line.split())
        return ending.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    Path("train.dat").write_text("900::a::1\n900::b::1\n17::b::1\n17::c::1\n")
    Path("test.txt").write_text("900 c 1\n5 c 1\n")
    fit = "implicit-als train.dat --rank 8 --test test.txt --quiet"
    fields = json.loads(run(f"{fit} --out m --json")[1])
    assert fields["rmse_before"] == pytest.approx(1, abs=0.01)
    assert (fields["ndcg"], fields["n_skipped"], fields["most_popular"]["recall"]) == (1, 1, 1)
    assert "before training" in run(fit)[1]
    for who in ("--user 900", "--item a --item b"):
        assert json.loads(run(f"recommend m {who} --json")[1])["item"] == ["c"]
    assert run("recommend m --similar-items a -n 1")[1].split()[2] == "b"
    assert run("recommend m --user 1")[0] == run("recommend m")[0] == 2
    Path("stock.txt").write_text("c\nb\n")
    assert run("recommend m --all --among @stock.txt --out all.csv")[0] == 0
    assert pd.read_csv("all.csv")[["user", "item"]].to_numpy().tolist() == [[900, "c"]]
    stranger = run("recommend m --user 1 --unknown popular --exclude a,c --json")[1]
    assert json.loads(stranger) == {"item": ["b"], "score": [1]}
    again = json.loads(run("implicit-als train.dat --init m --n-iter-max 1 --json")[1])
    assert (again["rank"], again["history"][0] < fields["history"][-1] + 1e-6) == (8, True)
    assert "2 users and 3 items" in run("info m")[1]
    assert run("export m csv")[0] == 0
    assert pd.read_csv("csv/column2.csv")["column2"].tolist() == ["a", "b", "c"]
    Path("bad.txt").write_text("1 2 3\n1 3 -1\n")
    assert "bad.txt, line 2" in run("implicit-als bad.txt")[1]


@pytest.mark.parametrize(
    ("split", "popular", "untuned", "tuned"),
    [(split_movielens, 0.0869, 0.1083, 0.1286), (split_filmtrust, 0.5633, 0.2302, 0.6047)],
)
def test_the_defaults_come_near_the_tuned_implicit_package(
    real_data, split, popular, untuned, tuned
):
    table, is_test = split(real_data / "ratings")
    _, measures = fit_and_test(table[~is_test], table[is_test], 10)
    assert measures["most_popular"]["ndcg"] == pytest.approx(popular, abs=1e-4)
    assert measures["ndcg"] > max(0.92 * tuned, untuned, popular)
