"""Split halves, held-out cells, and the doubts that a model carries."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sparse
from support import full, planted, read_matrix, sparse_planted, unlisted

import slabwise as sw
from slabwise.engine.settings import open_session
from slabwise.methods.cp.diagnostics import holding_out
from slabwise.methods.cp.diagnostics.choosing import by_holdout, suggest
from slabwise.readers.opening import open_input

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
QUICK = {"n_starts": 1, "n_iter_max": 60, "tol": 1e-5}


def with_gaps(x, share):
    return np.where(np.random.default_rng(5).random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize("given", [np.asarray, sparse.COO])
def test_split_halves_agree_at_the_true_rank_only(given):
    x = planted((9, 21, 10), 2, 0.1)
    halves = sw.split_half(given(x), 2, 1)
    rows = [model.labels[1] for model in halves.models]
    assert sorted(np.concatenate(rows)) == list(range(21))
    for model, own in zip(halves.models, rows, strict=True):
        assert model.fit == pytest.approx(sw.cp(x[:, own], 2).fit, abs=1e-5)
    assert halves.match == sw.factor_match(*halves.models, skip_modes=[1]) > 0.99
    too_high = sw.split_half(given(x), 3, 1, n_iter_max=50)
    assert too_high.match < 0.9
    assert "does not confirm components" in repr(too_high)


@pytest.mark.parametrize("kind", ["nan", "unlisted", "sparse"])
def test_the_held_out_error_picks_a_planted_rank(kind):
    x = with_gaps(planted((12, 13, 14), 2, 0.2), 0.3 * (kind != "sparse"))
    given = {"nan": np.asarray, "unlisted": unlisted, "sparse": sparse.COO}[kind](x)
    missing = "unlisted" if kind == "unlisted" else "nan"
    scan = sw.scan_ranks(given, range(1, 5), holdout=0.2, missing=missing, **QUICK)
    assert scan.suggested_rank == scan.table["holdout_error"].idxmin() == 2
    assert "held-out error" in repr(scan)
    rng = np.random.default_rng(0).spawn(1)[0]
    keys = [rng.integers(2**32, size=n, dtype=np.uint32) for n in x.shape]
    held = holding_out.Lottery(keys, 0.2).draws(np.ix_(*keys))
    assert held.mean() == pytest.approx(0.2, abs=0.03)
    for cells, error in [(held, scan.table["holdout_error"][2]), (~held, 1 - scan.table["fit"][2])]:
        squares = np.nansum((x - full(*scan.models[2]))[cells] ** 2) / np.nansum(x[cells] ** 2)
        assert error == pytest.approx(np.sqrt(squares))


def test_a_large_sparse_tensor_is_thinned_and_its_zeros_count():
    x, factors = sparse_planted((300, 300, 300), 2, 15)
    assert sw.scan_ranks(x, range(1, 5), holdout=0.1, **QUICK).suggested_rank == 2
    with open_session(None) as session:
        held = holding_out.HeldCells(open_input(x, session), 0.2, "nan", 0, session)
        assert held.error(np.full(2, 0.5), factors) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("options", [{"holdout": 1}, {"holdout": "a"}, {"l2": [1, 2]}, {"l2": []}])
def test_a_bad_holdout_is_refused(options):
    with pytest.raises(sw.InputError, match="holdout"):
        sw.scan_ranks(np.ones((3, 4, 5)), [1], **options)


@pytest.mark.slow
def test_a_model_that_soars_in_the_gaps_says_so_and_held_out_cells_choose_l2(command_line):
    x = np.asarray(pytest.importorskip("tensorly.datasets").load_covid19_serology().tensor)
    gone = np.random.default_rng(1).random((len(x), 1, x.shape[2])) < 0.2
    gappy = np.where(gone, np.nan, x)
    with pytest.warns(sw.ConvergenceWarning, match="times the largest observed value"):
        model = sw.cp(gappy, 2, l2=1, init="random")
    assert model.peak_ratio == pytest.approx(np.abs(full(*model)).max() / np.nanmax(np.abs(gappy)))
    model.save("model")
    for text in (repr(model), model._repr_html_(), command_line("info model")[1]):
        assert "predictions in the gaps are unfounded" in text
    assert json.loads(command_line("info model --json")[1])["doubts"] == list(model.doubts)
    scan = sw.scan_ranks(gappy, [2], holdout=0.1, l2=[1, 30, 1000], **QUICK)
    assert scan.models[2].l2 == scan.table["l2"][2] == 30
    assert 'whole fibres along "mode_1"' in scan.reason


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_an_outlier_does_not_hide_that_a_robust_model_soars_in_the_gaps(kind):
    columns = [np.array([*[1.0] * (n - 1), 30]) for n in (8, 9, 10)]
    x, options = np.einsum("i,j,k", *columns), {"loss": ("huber", 0.01)}
    x[x > 30], x[0, 0, 0] = np.nan, -9999999
    if kind == "sparse":
        x, options["missing"] = sparse.COO(np.nan_to_num(x)), "unlisted"
    with pytest.warns(sw.ConvergenceWarning, match="largest observed value that it fits"):
        model = sw.cp(x, 1, init=[own[:, None] for own in columns], **options)
    assert model.peak_ratio == pytest.approx(30**2, rel=0.01)
    with pytest.warns(sw.ConvergenceWarning, match="largest observed value that it fits"):
        assert model.update(x, reread=True).peak_ratio == pytest.approx(30**2, rel=0.01)


@pytest.mark.parametrize("kind", ["array", "store", "gaps", "sparse"])
def test_the_explained_variance_gives_no_credit_for_an_offset(kind, tmp_path):
    x = with_gaps(288 + planted((6, 7, 8), 3), 0.2 * (kind == "gaps"))
    x[0] *= kind != "sparse"
    given = sparse.COO(x) if kind == "sparse" else x
    model = sw.cp(sw.save_tensor(x, tmp_path / "x") if kind == "store" else given, 1)
    expected = 1 - np.nanmean((x - full(*model)) ** 2) / np.nanvar(x)
    assert model.explained_variance == pytest.approx(expected, abs=1e-6)
    assert f"explained variance: {expected:.2%}" in repr(model)
    assert not model.doubts


def test_spectra_stay_upright_when_the_amounts_are_centred():
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 20)[:, None]
    amounts, peaks = rng.random((12, 3)), np.exp(-50 * (grid - [0.2, 0.5, 0.8]) ** 2)
    for sign in (1, -1):
        x = sign * full(np.ones(3), [amounts - amounts.mean(axis=0), peaks, peaks[::-1]])
        model = sw.cp(x, 3, tol=1e-10)
        assert min(model.factors[1].min(), model.factors[2].min()) > -1e-3
        np.testing.assert_allclose(full(*model), x, atol=1e-4)


def test_a_matrix_and_a_component_of_no_weight_are_doubted():
    with pytest.warns(sw.ConvergenceWarning, match="rotation of the components is arbitrary"):
        sw.cp(planted((6, 7), 2), 2)
    x = np.zeros((3, 3, 3))
    x[0, 0, 0], x[1, 1, 1] = 1, -1
    with pytest.warns(sw.ConvergenceWarning, match=r"Components \[1\] have a weight of 0"):
        model = sw.cp(x, 2, non_negative=True)
    model = dataclasses.replace(model, weights=np.array([1.0, 0.0]))
    assert set(model.top()["component"]) == {0}
    assert not any(bar.get_width() for bar in model.plot().axes[-1].patches)


def test_an_idle_slice_has_the_least_residual_and_the_most_leverage():
    rng = np.random.default_rng(0)
    days = 1 + 0.1 * rng.standard_normal((30, 2))
    days[11] = 0.2
    x = rng.poisson(full(np.full(2, 400), [days, rng.random((6, 2)) ** 3, rng.random((7, 2)) ** 3]))
    table = sw.cp(x, 2).residuals(x, 0)
    assert table["residual"].idxmin() == table["leverage"].idxmax() == 11


def test_the_commands_validate_score_impute_and_update(command_line):
    x = with_gaps(planted((5, 6, 12), 2, 0.01), 0.1)
    names, days = ["a", "b", "day"], [f"=d{n}" for n in range(12)]
    for path, part in (("x", slice(10)), ("new", slice(10, 12))):
        sw.save_tensor(x[:, :, part], path, mode_names=names, labels={"day": days[part]})

    def run(line):
        status, out, errors = command_line(f"{line} --json")
        assert status == 0, errors
        return json.loads(out)

    assert run("split-half x --rank 2 --mode day --plot halves.png")["match"] > 0.99
    scan = run("ranks x --ranks 1-2 --n-starts 1 --holdout 0.1 --l2-choices 0,99 --out model")
    assert (scan["suggested_rank"], scan["table"][1]["l2"]) == (2, 0)
    model = sw.load_model("model")
    table = run("residuals model x --mode day --plot leverage.png")["table"]
    assert {path.name for path in Path().glob("*.png")} == {"halves.png", "leverage.png"}
    assert [row["leverage"] for row in table] == pytest.approx(
        model.residuals("x", 2)["leverage"].tolist()
    )
    header, first, _ = command_line("project model new --mode 2")[1].splitlines()
    assert header == "day,component_0,component_1,residual,norm,fit,n_observed,leverage"
    assert not first.lstrip('"').startswith("=")
    assert float(first.split(",")[1]) == pytest.approx(model.project("new", 2)[0, 0])
    for flags, status in (("", 0), ("", 2), ("--overwrite", 0)):
        assert command_line(f"project model new --mode 2 --out scores.csv {flags}")[0] == status
    run("impute model x --out filled")
    filled = np.where(np.isnan(x[:, :, :10]), full(*model), x[:, :, :10])
    np.testing.assert_allclose(sw.open_tensor("filled").to_numpy(), filled)
    sw.append("x", "new")
    assert run("update model x --out model --overwrite")["n_updated"] == 2
    assert sw.load_model("model").labels[2].tolist() == days


@pytest.mark.parametrize(
    ("fits", "cores", "agreements", "expected"),
    [  # the scans of TensorLy's Kinetic data, of sugar, and of amino acids with scatter masked
        ([0.8767, 0.9541, 0.9653, 0.9714], [100, -187, -764, -7e6], [1, 1, 1, 0.5], 3),
        (
            [0.7761, 0.9044, 0.9427, 0.9688, 0.9761],
            [100, 100, 81, 7, -453],
            [1, 1, 1, 0.96, 0.8],
            4,
        ),
        ([0.4186, 0.6575, 0.9827, 0.9883, 0.9893], [100, 100, 100, 0, -92], [1, 1, 1, 1, 1], 3),
        ([0.5974, 0.6818], [100, -30], [1, 0.5], 1),
    ],
)
def test_a_low_core_consistency_yields_to_a_stable_rank_that_explains_much(
    fits, cores, agreements, expected
):
    ranks = range(1, len(fits) + 1)
    columns = {"rank": ranks, "fit": fits, "core_consistency": cores, "agreement": agreements}
    table = pd.DataFrame(columns, ranks).assign(degenerate=False)
    rank, reason = suggest(table, (60, 50, 40), 120_000)
    assert rank == expected
    assert ("sound core" in reason) == (rank > 1 and cores[rank - 1] > 80)


def test_a_faint_component_does_not_count_for_its_sound_core():
    fits, cores = [0.403259, 0.636317, 0.974951, 0.978595], [100, 100, 99.9, 92.5]  # amino acids
    columns = {"rank": range(1, 5), "fit": fits, "core_consistency": cores, "agreement": 1.0}
    table = pd.DataFrame(columns, range(1, 5)).assign(degenerate=False)
    rank, reason = suggest(table, (5, 201, 61), 61_305)
    assert (rank, "Rank 4 has a sound core too" in reason) == (3, True)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([0.6, 0.37, 0.0243, 0.0190, 0.0163], 3),  # artefacts go on gaining
        ([0.6, 0.37, 0.1020, 0.1000, 0.1002], 4),  # a faint component, and then only noise
        ([0.6, 0.37, 0.1002, 0.1000, 0.1003], 3),
        ([0.6, 0.37, 0.0100, 1e-6, 1e-7], 4),
    ],
)
def test_a_faint_component_counts_where_the_held_out_error_stops_at_it(errors, expected):
    table = pd.DataFrame({"holdout_error": errors, "fit": 1 - np.array(errors)}, range(1, 6))
    assert by_holdout(table.assign(agreement=1.0, degenerate=False), 3)[0] == expected


@pytest.mark.slow
def test_rank_one_is_no_evidence_of_a_sound_core():
    x = np.asarray(pytest.importorskip("tensorly.datasets").load_IL2data().tensor)
    assert sw.scan_ranks(x, range(1, 4), **QUICK | {"n_starts": 2}).suggested_rank > 1


def test_the_amino_acids_have_rank_three_by_held_out_cells_and_with_scatter_masked(real_data):
    x = read_matrix(real_data, "claus").astype(float)
    assert sw.scan_ranks(x, range(2, 6), holdout=0.1, **QUICK).suggested_rank == 3
    x[:, np.arange(250, 451)[:, None] < np.arange(240, 301) + 15] = np.nan
    assert sw.scan_ranks(x, range(2, 6), non_negative=True, **QUICK).suggested_rank == 3


def test_dorrit_s_known_outliers_have_the_most_leverage(real_data):
    x = read_matrix(real_data, "dorrit")[:, ::4]
    table = sw.cp(x, 4, non_negative=True, tol=1e-5).residuals(x, 0)
    assert set(table["leverage"].nlargest(3).index) == {1, 2, 4}  # QAB, QAC and QAE
