"""Updating a model with new slices."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sparse
from support import full, planted, true_fit, unlisted

import slabwise as sw
from slabwise.store.sources import SparseSource

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")


def drifting(shape, drift, seed=0):
    """Of rank 2 in each slice of the last mode, along which the first factor moves."""
    rng = np.random.default_rng(seed)
    a, step, b, c = (rng.random((shape[n], 2)) ** 2 for n in (0, 0, 1, 2))
    moved = a + np.linspace(0, drift, shape[2])[:, None, None] * step
    return np.einsum("kir,jr,kr->ijk", moved, b, c) + 0.01 * rng.standard_normal(shape)


def as_events(x, days):
    cells = np.nonzero(x)
    table = pd.DataFrame({"user": cells[0], "item": cells[1], "day": cells[2], "n": x[cells]})
    return table[table["day"].isin(days)]


@pytest.mark.parametrize("half_life", [None, 2])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_update_is_als_on_the_old_model_joined_to_the_new_slices(is_sparse, half_life):
    x = drifting((5, 6, 9), 1)
    old = sw.cp(x[:, :, :6], 2)
    joined = np.concatenate([full(*old), x[:, :, 6:]], axis=2)
    fading = 0.5 ** (np.arange(9)[::-1] / (half_life or np.inf))
    factors = [*old.factors[:2], np.zeros((9, 2))]
    for mode in [2, 0, 1, 2, 0, 1, 2]:
        root = np.sqrt(fading) if mode < 2 else np.ones(9)
        rest = [f * root[:, None] if n == 2 else f for n, f in enumerate(factors) if n != mode]
        design = np.einsum("ir,jr->ijr", *rest).reshape(-1, 2)
        cells = np.moveaxis(joined * root, mode, -1).reshape(len(design), -1)
        factors[mode] = np.linalg.lstsq(design, cells)[0].T
    new = old.update(sparse.COO(x) if is_sparse else x, n_iter_max=2, half_life=half_life)
    np.testing.assert_allclose(full(*new), full(np.ones(2), factors), atol=1e-9)
    assert new.fit == pytest.approx(true_fit(x[:, :, 6:], (new[0], [*new[1][:2], new[1][2][6:]])))
    assert "on the 3 slices of the last update alone" in repr(new)


@pytest.mark.parametrize(
    ("gaps", "options"),
    [(0, {"non_negative": True}), (0, {"l2": 0.1}), (0.3, {}), (0.6, {"missing": "unlisted"})],
)
def test_daily_updates_end_near_a_fresh_fit_under_the_model_s_own_options(gaps, options):
    x = drifting((12, 10, 40), 0.5)
    gappy = np.where(np.random.default_rng(1).random(x.shape) < gaps, np.nan, x)
    given = unlisted if "missing" in options else np.asarray
    model = first = sw.cp(given(gappy[:, :, :20]), 2, **options)
    for day in range(21, 41):
        model = model.update(given(gappy[:, :, :day]))
    fresh = sw.cp(given(gappy), 2, init=model, **options)
    assert true_fit(x, model) > true_fit(x, fresh) - 0.005
    assert (np.sum(model.factors[1] * first.factors[1], axis=0) > 0.98).all()
    assert "non_negative" not in options or min(map(np.min, model.factors)) >= 0


def test_components_keep_their_order_and_sign_as_their_weights_cross():
    a, b = np.array([[1, 0], [-0.9, 0], [0, 1.0]]), np.eye(2)
    x = full(np.ones(2), [a, b, np.array([[3, 1], [3, 1], [0, 40.0]])])
    x[1, 0, 2] = -30
    old = sw.cp(x[:, :, :2] + 0, 2, init=[a, b, np.ones((2, 2))])
    new = old.update(x)
    assert new.weights[0] < new.weights[1]
    assert new.factors[0][1, 0] < -0.9
    assert all(
        (np.sum(p * q[: len(p)], axis=0) > 0).all() for p, q in zip(old[1], new[1], strict=True)
    )


def test_a_saved_model_reads_only_what_was_appended(tmp_path, monkeypatch, caplog):
    x = np.abs(planted((7, 6, 11), 2))
    x[0, :, :9] = 0  # a user who comes late
    late = as_events(x, [3]).head(2)
    store = tmp_path / "store"
    sw.ingest(as_events(x, range(9)), store, modes=["user", "item", "day"], value="n", slab_mode=2)
    sw.cp(store, 2).save(tmp_path / "model")
    old = sw.load_model(tmp_path / "model")
    assert old.update(store).fit == old.fit
    assert "no slice that the model lacks" in caplog.text
    sw.append(store, pd.concat([as_events(x, [9, 10]), late]))
    x[late["user"], late["item"], 3] *= 2
    read, original = set(), SparseSource.read

    def spy(self, spans):
        for slab in original(self, spans):
            read.update(slab.values.tolist())
            yield slab

    monkeypatch.setattr(SparseSource, "read", spy)
    new = old.update(store)
    assert read == set(x[:, :, [3, 9, 10]].ravel()) - {0}
    assert (new.n_updated, new.labels[0].tolist()) == (3, [1, 2, 3, 4, 5, 6, 0])
    assert new.factors[0][-1].any()
    grown = sw.open_tensor(store).to_numpy()
    whole = new.update(store, reread=True, n_iter_max=20)
    assert (whole.fit, whole.n_updated) == (pytest.approx(true_fit(grown, whole)), 0)
    assert whole.fit >= true_fit(grown, new) > whole.fit - 0.01
    assert new.update(store).history == new.history


def test_new_slices_alone_are_matched_by_label_and_an_empty_day_changes_nothing(tmp_path):
    table = as_events(drifting((5, 4, 8), 1), range(8))
    table["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        table["day"] + (table["day"] == 7), "D"
    )
    options = {"value": "n", "bucket": {"day": "1D"}}
    first, rest = table[table["day"] < "2024-01-07"], table[table["day"] >= "2024-01-07"]
    old = sw.cp(sw.ingest(first, tmp_path / "a", modes=["user", "item", "day"], **options), 2)
    alone = sw.ingest(rest, tmp_path / "b", modes=["day", "item", "user"], **options)
    new = old.update(sw.append(tmp_path / "a", rest))
    np.testing.assert_allclose(full(*old.update(alone)), full(*new), atol=1e-3)
    assert not new.factors[2][7].any()
    nothing = sparse.zeros((5, 4, 10))
    bare = sw.cp(sw.open_tensor(tmp_path / "a").to_sparse(), 2)
    np.testing.assert_allclose(full(*bare.update(nothing))[:, :, :9], full(*bare), atol=1e-9)


@pytest.mark.parametrize("scale", [None, "what"])
def test_a_new_table_is_read_as_the_model_s_store_was(tmp_path, scale):
    events = as_events(drifting((5, 6, 9), 0) ** 2, range(9))
    events["time"] = pd.Timestamp("2024-01-01 09:30") + pd.to_timedelta(events["day"], "D")
    options = {"modes": ["user", "item", "time"], "value": "n", "bucket": {"time": "1D"}}
    options |= {"transform": "sqrt", "mode_names": ["who", "what", "when"]}
    old, new = events[events["day"] < 7], events[events["day"] >= 7]
    store, today = sw.ingest(old, tmp_path / "old", **options), tmp_path / "today.csv"
    sw.cp(sw.preprocess(store, scale=scale) if scale else store, 2).save(tmp_path / "model")
    model, ingested = sw.load_model(tmp_path / "model"), sw.ingest(new, tmp_path / "new", **options)
    new.to_csv(today, index=False)
    expected = model.project(ingested, "when", as_frame=True)
    for table in (new, today):
        pd.testing.assert_frame_equal(model.project(table, "when", as_frame=True), expected)
    np.testing.assert_allclose(model.residuals(today, "when")["fit"], expected["fit"])
    np.testing.assert_allclose(model.update(today).weights, model.update(ingested).weights)


def test_a_new_slice_that_soars_in_its_gaps_is_doubted():
    x = np.einsum("i,j,k->ijk", [1e-3, 1, 1], [1.0, 2], [1.0, 2, 3, 20])
    model = sw.cp(x[:, :, :3], 1)
    x[1, 0, 3] = np.nan  # a large slice is no ground for doubt
    with warnings.catch_warnings(action="error"):
        model.project(x[:, :, 3], 2)
        assert model.update(x).peak_ratio == pytest.approx(1)
    x[1:, :, 3], x[0, :, 3] = np.nan, [1, 2]
    with pytest.warns(sw.ConvergenceWarning, match="333.3 times the largest observed"):
        model.impute(x[:, :, 3:], mode=2)
    with pytest.warns(sw.ConvergenceWarning, match="333.3 times the largest observed"):
        assert "unfounded" in repr(model.update(x))


def test_a_preprocessed_model_predicts_new_slices_in_the_user_s_units():
    x = planted((6, 7, 12), 2) + 5
    model = sw.cp(sw.preprocess(x[:, :, :9], center=0, scale=1), 2, tol=1e-12).update(x)
    np.testing.assert_allclose(model.to_dask().compute(), x, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 4, 2), {}, "2 rows in the data and 5 in the model"),
        ((4, 4, 6), {}, "have all grown"),
        ((3, 4), {}, "same modes"),
        ((3, 4, 6), {"half_life": 0}, "half_life"),
    ],
)
def test_data_that_does_not_continue_the_model_s_is_refused(shape, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.cp(np.ones((3, 4, 5)), 1).update(np.ones(shape), **options)
