import re
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import added_memory, play_counts

import slabwise as sw
from slabwise.methods.recommend import training
from slabwise.methods.recommend.columns import ROLES, chosen_columns
from slabwise.readers import opening
from slabwise.readers.storing.entries import Entries

R = play_counts()
EXACT = {"rank": 7, "solver": "exact", "dtype": "float64", "alpha": 2.0, "l2": 0.1}
USERS, ITEMS = np.nonzero(R)
TABLE = pd.DataFrame({"who": USERS, "what": ITEMS, "plays": R[USERS, ITEMS]})


def objective(model, r):
    x, y = model.user_factors.astype(float), model.item_factors.astype(float)
    penalty = (r > 0).sum(1) @ (x**2).sum(1) + (r > 0).sum(0) @ (y**2).sum(1)
    return ((1 + model.alpha * r) * ((r > 0) - x @ y.T) ** 2).sum() + model.l2 * penalty


def gradient(r, x, y, alpha, l2):
    return ((1 + alpha * r) * (x @ y.T - (r > 0))) @ y + l2 * (r > 0).sum(1)[:, None] * x


def assert_same(a, b, tolerance=0):
    np.testing.assert_allclose(a.user_factors, b.user_factors, rtol=0, atol=tolerance)
    np.testing.assert_allclose(a.item_factors, b.item_factors, rtol=0, atol=tolerance)
    np.testing.assert_allclose(a.history, b.history, rtol=tolerance)


def test_exact_solves_satisfy_the_normal_equations():
    before, after = (sw.implicit_als(R, n_iter_max=n, **EXACT) for n in (3, 4))
    assert abs(gradient(R, after.user_factors, before.item_factors, 2, 0.1)).max() < 1e-11
    assert abs(gradient(R.T, after.item_factors, after.user_factors, 2, 0.1)).max() < 1e-11


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("solver", ["cg", "exact"])
def test_the_history_is_the_objective_and_never_rises(solver, dtype):
    model = sw.implicit_als(R, rank=7, n_iter_max=40, solver=solver, dtype=dtype)
    assert (model.user_factors.dtype, model.n_iter) == (dtype, 40)
    assert model.history[-1] == pytest.approx(objective(model, R), rel=1e-12)
    assert (np.diff(model.history) <= 1e-9).all()


@pytest.mark.parametrize("l2", [0, 0.3])
@pytest.mark.parametrize("solver", ["cg", "exact"])
def test_a_rank_above_the_shape_and_empty_rows_are_fine(solver, l2):
    r = np.array([[2, 0, 1, 0], [0, 3, 0, 0], [0, 0, 0, 0]])
    model = sw.implicit_als(r, rank=8, solver=solver, l2=l2)
    scores = model.user_factors @ model.item_factors.T
    np.testing.assert_allclose(scores, r > 0, atol=0.2 if l2 else 1e-3)


def test_every_kind_of_input_gives_the_same_model(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    TABLE.to_csv(tmp_path / "a.txt", index=False, header=False, sep=" ")
    (tmp_path / "a.dat").write_text((tmp_path / "a.txt").read_text().replace(" ", "::"))
    halves = pd.concat([TABLE.assign(plays=TABLE.plays / 2)] * 2)
    rows = TABLE.loc[TABLE.index.repeat(TABLE.plays), ["who", "what"]]
    stores = sw.save_tensor(R, tmp_path / "d"), sw.ingest(rows, tmp_path / "s", modes=list(rows))
    files = [tmp_path / name for name in ("a.csv", "a.txt", "a.dat", "s")]
    expected = sw.implicit_als(R, rank=8, n_iter_max=2)
    for ratings in (scipy.sparse.csc_matrix(R), halves, rows, *stores, *files):
        assert_same(sw.implicit_als(ratings, rank=8, n_iter_max=2), expected)
    named = {"user": "who", "item": "what", "value": "plays"}
    assert_same(sw.implicit_als(TABLE.iloc[:, ::-1], rank=8, n_iter_max=2, **named), expected)


def test_threads_and_tasks_change_only_the_rounding():
    engine = sw.Engine(threads=2, slices_per_task=7)
    threaded = sw.implicit_als(R, engine=engine, **EXACT)
    assert_same(threaded, sw.implicit_als(R, **EXACT), 1e-10)
    assert_same(threaded, sw.implicit_als(R, engine=engine, **EXACT))


@pytest.mark.parametrize(
    ("ratings", "options", "words"),
    [
        (TABLE.assign(plays=3 - TABLE.index), {}, 'row 4 (counting from 0): "-1" in column'),
        (scipy.sparse.csr_array([[1, 0], [0, -2]]), {}, "row 1, column 1"),
        (scipy.sparse.csr_array([[1, np.nan]]), {}, "is NaN"),
        (np.zeros((2, 2)), {}, "No rating is above zero"),
        (np.ones((2, 2, 2)), {}, "users by items"),
        (R, {"user": "who"}, "applies to a table"),
        (TABLE, {"user": "plays", "item": "what"}, "which column holds the value"),
        (TABLE[["who"]], {}, "which column holds the item"),
        (TABLE.assign(plays="2020-01-31"), {}, "count rows with value=False"),
        (R, {"solver": "lu"}, "solver must be"),
        (R, {"dtype": "int32"}, "dtype must be"),
        (R, {"alpha": -1}, "alpha must be"),
        (R, {"alpha": 1e38}, "overflowed"),
    ],
)
def test_bad_input_is_named(ratings, options, words):
    with pytest.raises(sw.InputError, match=re.escape(words)):
        sw.implicit_als(ratings, rank=8, **options)


@pytest.mark.parametrize(
    ("header", "given", "expected"),
    [
        ("item_id,user_id,rating", {}, "user_id,item_id,rating"),
        (",Rating,movieId,CustomerID", {}, "CustomerID,movieId,Rating"),
        ("product,customer,qty", {}, "customer,product,qty"),
        ("item,who,n", {}, "who,item,n"),
        ("user,item,timestamp,stars", {}, "user,item,stars"),
        ("user,item,timestamp", {}, "user,item"),
        ("date,user,song", {}, "user,song"),
        ("who,what,n,artist", {}, "who,what,n"),
        ("user,song,plays,rating", {}, "user,song,plays"),
        ("item_id,user_id,rating", {"user": "item_id"}, "item_id,user_id,rating"),
        ("client,account,n", {}, "client,account,n"),
        ("song,artist,user,plays", {"item": "song"}, "user,song,plays"),
        ("a,b,c", {"user": "b", "item": "a"}, "b,a,c"),
        ("artist,tag,n", {}, "artist,tag,n"),
        ("article,word,count", {"value": "count"}, "article,word,count"),
        ("user,score,plays", {}, "user,score,plays"),
        ("user,item,hours,rating", {}, "user,item,hours"),
        ("game,player,score", {}, "player,game,score"),
        ("film,renter,n", {}, "renter,film,n"),
        ("store,customer,amount", {}, "customer,store,amount"),
        ("follower,user,n", {}, "follower,user,n"),
        ("a,b,c,rating", {}, "a,b,rating"),
        ("artist,tag,date,count", {}, "artist,tag,count"),
        ("a,b,c,user", {}, "which column holds the item"),
        ("user,item,timestamp,a,b", {}, "which column holds the value"),
        ("date,user,song,album", {}, "which column holds the item"),
    ],
)
def test_columns_go_by_name_and_doubt_is_refused(header, given, expected):
    part, named = SimpleNamespace(name="t", columns=header.split(",")), map(given.get, ROLES)
    part.is_numeric = lambda at: at > 1 or part.columns[at] == "Rating"
    if expected.startswith("which"):
        with pytest.raises(sw.InputError, match=expected):
            chosen_columns(part, list(named))
    else:
        assert chosen_columns(part, list(named)) == expected.split(",")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("item_id,user_id,rating/tea,ann,3/rum,bo,4", {}, ["ann", "bo"]),
        ("guest,tea,3/2,rum,4/3,gin,5", {"header": False}, ["2", "3", "guest"]),
        ("user,item,2024/bo,rum,4/cy,gin,5", {"header": True}, ["bo", "cy"]),
        ("a,b~tea~3/c,d~rum~4", {"sep": "~", "header": False}, ["a,b", "c,d"]),
        ("ann,tea,NA/bo,rum,4/cy,gin,5", {}, "line 1"),
        ("ann,tea,/bo,rum,4/cy,gin,5", {}, "line 1"),
    ],
)
def test_a_first_row_is_read_rightly_or_asked_about(text, options, expected, tmp_path):
    (path := tmp_path / "r.csv").write_text(text.replace("/", "\n") + "\n")
    for given in (options, {})[: 1 + ("header" in options and "sep" not in options)]:
        try:
            found = sw.implicit_als(path, rank=8, n_iter_max=0, **given).user_ids.tolist()
        except sw.InputError as error:
            found = str(error)
        if isinstance(expected, str):
            assert expected in found
        else:
            assert found == expected or (given != options and "header=" in found)


def test_init_is_matched_by_id(caplog):
    old = sw.implicit_als(TABLE[(TABLE.who % 7 > 0) & (TABLE.what > 2)], rank=7)
    today = TABLE[TABLE.who != 1].iloc[:, ::-1]
    start = sw.implicit_als(today, init=old, n_iter_max=0)
    assert "1 user(s) of init are not in these ratings" in caplog.text
    for mode, known in enumerate((old.user_ids[1:], old.item_ids)):
        pd.testing.assert_frame_equal(
            start.to_frame(mode).loc[known], old.to_frame(mode).loc[known]
        )
    for ratings, options, words in (
        (TABLE, {"rank": 64}, "init has rank 7"),
        (TABLE, {"user": "what", "item": "who"}, "the other way round"),
        (TABLE.assign(what=TABLE.what + 99), {}, "none of these items"),
        (R, {}, "a matrix with no labels"),
    ):
        with pytest.raises(sw.InputError, match=words):
            sw.implicit_als(ratings, init=old, **options)


def test_yesterday_s_model_reaches_a_fresh_fit_in_a_third_of_the_iterations():
    old = sw.implicit_als(TABLE[(TABLE.who != 20) & (TABLE.index % 50 > 0)], rank=7)
    warm, fresh = sw.implicit_als(TABLE, init=old, n_iter_max=5), sw.implicit_als(TABLE, rank=7)
    assert warm.history[-1] < 1.0005 * fresh.history[-1] < fresh.history[4]


def test_too_large_an_l2_is_warned_of_and_a_short_run_is_not():
    with pytest.warns(sw.ConvergenceWarning, match="drives the factors to zero"):
        assert abs(sw.implicit_als(R, rank=8, l2=10).user_factors).max() < 1e-6
    with warnings.catch_warnings(action="error"):
        sw.implicit_als(R, rank=8, n_iter_max=1)


def test_a_fit_that_is_stopped_in_mid_iteration_resumes_to_the_same_bits(tmp_path, monkeypatch):
    options, calls = {"rank": 7, "n_iter_max": 6, "checkpoint": tmp_path / "c"}, []
    build = training.HalfStep.build

    def interrupted(*arguments):
        calls.append(build(*arguments))
        if len(calls) == 7:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(training.HalfStep, "build", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sw.implicit_als(R, **options)
    done = sw.load_model(tmp_path / "c").n_iter
    resumed = sw.implicit_als(R, **options)
    assert len(calls) == 7 + 2 * (6 - done) < 19
    assert_same(resumed, sw.implicit_als(R, rank=7, n_iter_max=6))
    assert_same(resumed, sw.load_model(tmp_path / "c"))
    with pytest.raises(sw.InputError, match="for other data"):
        sw.implicit_als(2 * R, **options)
    with pytest.raises(sw.InputError, match=r"with l2=0\.3, not 0\.5"):
        sw.implicit_als(R, l2=0.5, **options)


def test_ratings_that_go_by_way_of_scratch_give_the_same_model_and_lists(tmp_path, monkeypatch):
    expected = sw.implicit_als(TABLE, rank=8)
    monkeypatch.setattr(Entries, "in_memory", None)
    monkeypatch.setattr(opening, "_SMALL_BYTES", 0)
    model = sw.implicit_als(TABLE, rank=8, engine=sw.Engine(memory="50MB", scratch=tmp_path))
    assert not list(tmp_path.iterdir())
    assert_same(model, expected)
    model.save(tmp_path / "m")
    for each in (model, sw.load_model(tmp_path / "m")):
        pd.testing.assert_frame_equal(each.recommend([7, 2, 3]), expected.recommend([7, 2, 3]))


@pytest.mark.slow
def test_the_budget_that_a_refusal_names_is_kept_to(tmp_path):
    rng = np.random.default_rng(0)
    cells = rng.integers(600_000, size=2_200_000), rng.integers(5000, size=2_200_000)
    ratings = scipy.sparse.coo_array((np.ones(2_200_000, np.float32), cells))
    tensor = sw.save_tensor(ratings, tmp_path / "r")
    with pytest.raises(sw.InputError, match="needs a memory budget") as refusal:
        sw.implicit_als(tensor, rank=8, engine=sw.Engine(threads=2, memory="16MB"))
    least = float(re.search(r"at least ([\d.]+)MB", str(refusal.value))[1])
    work = (
        f"engine = sw.Engine(threads=2, memory='{least}MB', scratch=sys.argv[1] + '/scratch')\n"
        "sw.implicit_als(sys.argv[1] + '/r', rank=8, n_iter_max=1, engine=engine)"
    )
    warm_up = (
        "engine = sw.Engine(slices_per_task=1)\n"
        "sw.implicit_als(np.eye(3), rank=8, engine=engine).save(sys.argv[1] + '/w')"
    )
    assert added_memory(warm_up, work, tmp_path) < least * 1e6 < 60e6
    assert not list((tmp_path / "scratch").iterdir())
