import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sparse
from scipy.sparse import coo_array, csr_array
from support import added_memory

import slabwise as sw
from slabwise.kernels.roots import polar_mixes
from slabwise.methods.parafac2 import slices as reads

FIXTURE = Path(__file__).parents[2] / "store/fixtures/v1/parafac2"
QUICK = {"n_starts": 1, "n_iter_max": 12, "tol": 0}


def ragged(lengths=(9, 30, 14, 3, 22, 17, 25, 11, 8, 19), width=8, noise=0.0):
    """The slices, and A, each B and C."""
    rng = np.random.default_rng(0)
    a, c, h = 0.2 + rng.random((len(lengths), 3)), rng.random((width, 3)) ** 2, np.eye(3) + 0.2
    b = [np.linalg.qr(rng.standard_normal((n, 3))).Q @ h for n in lengths]
    slices = [own * row @ c.T for own, row in zip(b, a, strict=True)]
    return [x + noise * rng.standard_normal(x.shape) for x in slices], (a, b, c)


def shifted():
    """Three peaks that come earlier or later, as in chromatograms."""
    rng, times = np.random.default_rng(1), np.arange(80)[:, None]
    a, c = 0.2 + rng.random((12, 3)), rng.random((20, 3)) ** 2
    b = [np.exp(-((times - [30, 37, 46] - rng.integers(-9, 9)) ** 2) / 30) for _ in a]
    return [own * row @ c.T for own, row in zip(b, a, strict=True)], (a, b, c)


def rebuilt(model):
    return [model.B(k) * model.weights * row @ model.C.T for k, row in enumerate(model.A)]


def true_fit(slices, model):
    x = np.vstack(slices)
    return 1 - np.linalg.norm(x - np.vstack(rebuilt(model))) / np.linalg.norm(x)


@pytest.mark.parametrize("rank", [1, 2, 7])
def test_polar_factors_equal_lapack_s(rank):
    rng = np.random.default_rng(0)
    z, d = rng.standard_normal((70, rank + 2, rank)), 1 + rng.random((70, rank))
    z[1], z[2, :, 0], z[3], h = 0, 0, np.eye(rank + 2, rank), np.eye(rank) + np.tri(rank) / 3
    left, values, right = np.linalg.svd(z * d[:, None] @ h.T, full_matrices=False)
    expected = left * (values > 1e-9)[:, None] @ right
    mixes, diagonals = polar_mixes(z.mT @ z, d, h)
    np.testing.assert_allclose(z @ mixes, expected, atol=1e-10)
    np.testing.assert_allclose(diagonals, np.einsum("knr,knr->kr", z, expected @ h), atol=1e-10)


@pytest.mark.parametrize(("make", "non_negative"), [(ragged, False), (shifted, True)])
def test_planted_factors_are_recovered(make, non_negative):
    slices, (a, b, c) = make()
    model = sw.parafac2(slices, 3, non_negative=non_negative)
    profiles = list(map(model.B, range(len(a))))
    ours, truth = [model.A, np.vstack(profiles), model.C], [a, np.vstack(b), c]
    assert sw.factor_match((model.weights, ours), (np.ones(3), truth)) > 0.999
    assert true_fit(slices, model) == pytest.approx(model.fit, abs=1e-7)
    assert (model.fit > 0.9999, model.converged, model.n_reads) == (True, True, 2)
    assert min(model.A.min(), model.C.min()) >= (0 if non_negative else -1e-3)
    for own in profiles:
        np.testing.assert_allclose(own.T @ own, model.H.T @ model.H, atol=1e-12)


@pytest.mark.parametrize(("rank", "best"), [(2, 0.5447307), (3, 0.6254824), (4, 0.6940393)])
def test_the_vowels_fit_as_well_as_tensorly_s_best(real_data, rank, best):
    """Of TensorLy 0.10's defaults, from the seeds 0 to 4."""
    data = np.load(real_data / "tensors/vowels.npz")
    slices = np.split(data["rows"], data["lengths"].cumsum()[:-1])
    assert true_fit(slices, sw.parafac2(slices, rank, tol=1e-6)) > best


def test_loadings_of_mixed_signs_are_recovered():
    _, (a, b, c) = ragged([12] * 30)
    a *= np.random.default_rng(2).choice([-1, 1], a.shape)
    model = sw.parafac2([own * row @ c.T for own, row in zip(b, a, strict=True)], 3, tol=1e-6)
    assert sw.factor_match((None, [abs(model.A), model.C]), (None, [abs(a), c])) > 0.999


def test_noise_does_not_choose_the_signs_of_peaks_that_do_not_overlap():
    rng = np.random.default_rng(3)
    a, c = 0.2 + rng.random((40, 3)), rng.random((8, 3))
    slices = [np.eye(20, 3) * row @ c.T + 0.03 * rng.standard_normal((20, 8)) for row in a]
    model = sw.parafac2(slices, 3, tol=1e-6)
    assert sw.factor_match((None, [model.A, model.C]), (None, [a, c])) > 0.97


def padded(slices):
    return np.stack([np.pad(x, [(0, 30 - len(x)), (0, 0)], constant_values=np.nan) for x in slices])


FORMS = {
    "iterator": lambda xs, _: (iter(xs), {}),
    "tasks": lambda xs, _: (iter(xs), {"engine": sw.Engine(threads=2, slices_per_task=3)}),
    "sparse": lambda xs, _: ([csr_array(xs[0]), sparse.COO(xs[1]), *map(coo_array, xs[2:])], {}),
    "padded": lambda xs, _: (padded(xs).transpose(1, 2, 0), {"slice_mode": 2}),
    "store": lambda xs, path: (sw.save_tensor(padded(xs), path), {}),
    "sparse store": lambda xs, path: (
        sw.save_tensor(sparse.COO(np.nan_to_num(padded(xs))), path),
        {},
    ),
    "huge": lambda xs, _: ([1e200 * x for x in xs], {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_model(tmp_path, form):
    slices, _ = ragged(width=15, noise=0.02)
    slices[4][3:7] = slices[4][:, 2] = slices[6][:] = 0
    given, options = FORMS[form](slices, tmp_path / "x")
    model, expected = sw.parafac2(given, 3, **QUICK, **options), sw.parafac2(slices, 3, **QUICK)
    assert model.fit == pytest.approx(expected.fit, abs=1e-9)
    np.testing.assert_allclose(model.C, expected.C, atol=1e-7)
    np.testing.assert_allclose(model.B(1), expected.B(1), atol=1e-7)
    assert model.n_reads <= 3


def test_wide_slices_lose_next_to_nothing(monkeypatch):
    slices, _ = ragged(width=40, noise=0.02)
    exact = sw.parafac2(slices, 3, n_starts=1, tol=1e-6)
    monkeypatch.setattr(reads, "_EXACT_COLUMNS", 0)
    model = sw.parafac2(slices, 3, n_starts=1, tol=1e-6)
    assert true_fit(slices, model) == pytest.approx(model.fit)
    assert model.fit == pytest.approx(exact.fit, abs=1e-4)


def test_columns_are_matched_by_label_and_the_model_is_saved(tmp_path):
    from tensorly.parafac2_tensor import parafac2_to_slices

    slices, _ = ragged()
    frames = {f"<{k}>": pd.DataFrame(x, columns=list("abcdefgh")) for k, x in enumerate(slices)}
    frames["<1>"] = frames["<1>"].iloc[:, ::-1]
    sw.parafac2(frames, 3, **QUICK).save(tmp_path / "m")
    model = sw.load_model(tmp_path / "m")
    assert model.fit == pytest.approx(true_fit(slices, model))
    np.testing.assert_array_equal(model.profiles().loc["<1>"], model.B("<1>"))
    assert list(model.to_frame("column").index) == list("abcdefgh")
    np.testing.assert_allclose(
        parafac2_to_slices(model.to_tensorly())[2], rebuilt(model)[2], atol=1e-12
    )
    frames["<2>"] = frames["<2>"].rename(columns={"a": "z"})
    with pytest.raises(sw.InputError, match=r'"z" only in slice 2 \("<2>"\)'):
        sw.parafac2(frames, 3)


def test_the_key_of_pandas_groups_is_a_label_and_no_column():
    slices, _ = ragged()
    frame = pd.concat(pd.DataFrame(x).assign(patient=500 + k) for k, x in enumerate(slices))
    model = sw.parafac2(frame.groupby("patient"), 3, **QUICK)
    assert model.fit == pytest.approx(sw.parafac2(slices, 3, **QUICK).fit)
    np.testing.assert_array_equal(model.B(503), model.B(3))


def test_a_preprocessed_model_predicts_in_the_user_s_units(tmp_path):
    slices = [x * 10.0 ** np.arange(8) + 288 for x in ragged(lengths=(9, 14, 6, 11))[0]]
    scaled = sw.preprocess(padded(slices).transpose(1, 2, 0), scale=1)
    sw.parafac2(scaled, 6, slice_mode=2, **QUICK).save(tmp_path / "m")
    model = sw.load_model(tmp_path / "m")
    assert "scaled within column" in repr(model)
    scales = np.sqrt(np.square(np.vstack(slices)).mean(axis=0))
    np.testing.assert_allclose(model.predict(1), rebuilt(model)[1] * scales)
    stored = sw.load_model(FIXTURE.parents[1] / "v2/preprocessed-parafac2")
    np.testing.assert_allclose(stored.predict(1), [[99, 196], [101, 204]])


def test_a_model_of_format_1_opens():
    model = sw.load_model(FIXTURE)
    np.testing.assert_allclose(rebuilt(model)[1], np.outer([1, 3, 5], [1, 2]))
    assert list(model.labels[0]) == ["ann", "bo"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ones((2, 8)), "slice 2 has only 2 rows"),
        (np.ones((0, 8)), "slice 2 has only 0 rows"),
        ([], r"slice 2 is \(0,\)"),
        (np.ones((5, 7)), "7 columns in slice 2, but 8"),
        (np.where(np.eye(5, 8, 3), np.nan, 1), "Row 0, column 3 of slice 2 is NaN"),
        (np.where(np.eye(5, 8, 3), np.inf, 0), "Row 0, column 3 of slice 2 is infinite"),
        (np.ones((5, 8), complex), "slice 2 is complex"),
    ],
)
def test_a_bad_slice_is_named(bad, message):
    slices, _ = ragged()
    with pytest.raises(sw.InputError, match=message):
        sw.parafac2([*slices[:2], bad, *slices[2:]], 3)


@pytest.mark.parametrize(
    ("slices", "options", "message"),
    [
        ([], {}, "no slices"),
        ([np.zeros((4, 4))] * 2, {}, "all zeros"),
        ([csr_array((4, 4))] * 2, {}, "all zeros"),
        ([np.ones((4, 4))], {}, "only one slice"),
        ([np.ones((4, 1))] * 2, {}, "only 1 columns"),
        (np.ones((4, 4)), {}, "three-way"),
        ([np.ones((4, 4))], {"slice_mode": 0}, "Leave it out"),
    ],
)
def test_bad_input_is_refused(slices, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.parafac2(slices, 2, **options)


def test_the_command_reads_files(command_line):
    slices, _ = ragged(noise=0.01)
    for k, x in enumerate(slices):
        pd.DataFrame(x, columns=list("abcdefgh")).to_csv(f"run{k + 1}.csv", index=False)
    line = "parafac2 run*.csv --rank 3 --n-starts 1 --n-iter-max 12 --tol 0 --out m --plot m.png"
    status, output, _ = command_line(f"{line} --json")
    assert (status, Path("m.png").exists()) == (0, True)
    assert json.loads(output)["fit"] == pytest.approx(sw.parafac2(slices, 3, **QUICK).fit)
    assert "10 slices of 3 to 30 rows" in command_line("info m")[1]
    assert command_line("export m tables")[0] == 0
    profiles = pd.read_csv("tables/profiles.csv", index_col=[0, 1])
    np.testing.assert_allclose(profiles.loc["run10.csv"], sw.load_model("m").B(9))


def test_a_cluster_gives_the_model_of_threads(client):
    slices, options = ragged(width=15, noise=0.02)[0], QUICK | {"n_iter_max": 3}
    theirs = sw.parafac2(slices, 3, engine=sw.Engine(client), **options)
    assert theirs.fit == pytest.approx(sw.parafac2(slices, 3, **options).fit, abs=1e-10)


@pytest.mark.slow
def test_an_iterator_far_beyond_the_budget():
    call = (
        "rng = np.random.default_rng(0); c = rng.random((2, 60))\n"
        "slices = (np.linalg.qr(rng.random((900 + k % 99, 2))).Q @ c for k in range({}))\n"
        "engine = sw.Engine(memory=16e6, slices_per_task=50)\n"
        "assert sw.parafac2(slices, 2, n_starts=1, tol=1e-4, engine=engine).fit > 0.999"
    )
    assert added_memory(call.format(10), call.format(150)) < 16e6
