"""Unimodal, orthogonal and simplex factors, the penalties l1 and smooth, and fixed modes."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import sparse
import xarray as xr
from click.testing import CliRunner
from scipy.optimize import isotonic_regression
from support import assert_same_model, full, with_noise

import slabwise as sw
from slabwise.cli.main import commands
from slabwise.kernels.peaks import nearest_peak

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
ROWS = 40
PEAKS = np.exp(-0.5 * ((np.arange(ROWS)[:, None] - [10, 20, 28]) / 3.5) ** 2)
RNG = np.random.default_rng(0)
CLUSTERS = np.eye(3)[np.arange(ROWS) % 3] * (1 + RNG.random((ROWS, 1)))


def is_unimodal(factor):
    steps = np.sign(np.diff(factor, axis=0)).T
    return factor.min() >= 0 and all((np.diff(own[own != 0]) <= 0).all() for own in steps)


def is_orthogonal(factor):
    return np.allclose(factor.T @ factor, np.eye(3), rtol=0, atol=1e-13)


def is_simplex(factor):
    return factor.min() >= 0 and np.allclose(factor.sum(axis=1), 1, rtol=0, atol=1e-13)


CASES = {
    "unimodal": ("unimodal", PEAKS, is_unimodal),
    "orthogonal": ("orthogonal", np.linalg.qr(RNG.standard_normal((ROWS, 3))).Q, is_orthogonal),
    "simplex": ("simplex", RNG.dirichlet([0.4] * 3, ROWS), is_simplex),
    "l1": (
        ("l1", 0.02),
        CLUSTERS * RNG.choice([-1, 1], (ROWS, 1)),
        lambda f: (f == 0).mean() > 0.2,
    ),
    "smooth": (("smooth", 3), PEAKS, lambda f: np.abs(np.diff(f, 2, axis=0)).max() < 0.05),
    "clusters": (["orthogonal", "non_negative"], CLUSTERS, lambda f: ((f != 0).sum(1) <= 1).all()),
    "three": (["unimodal", ("smooth", 1), ("l1", 0.005)], PEAKS, is_unimodal),
}


def planted_in(mode, factor, noise=0.3):
    """Of norm 1 without the noise."""
    rng = np.random.default_rng(1)
    factors = [rng.standard_normal((n, 3)) for n in (8, 9)]
    factors.insert(mode, factor)
    clean = full(np.ones(3), factors)
    return with_noise(clean / np.linalg.norm(clean), noise), (np.ones(3), factors)


def test_the_nearest_peak_is_the_best_of_all_splits():
    rng = np.random.default_rng(0)
    for n in (1, 2, 3, *[9] * 20):
        values, weights = rng.standard_normal(n) + 0.5, rng.random(n) + 0.1

        def side(part, rising, values=values, weights=weights):
            fit = isotonic_regression(values[part], weights=weights[part], increasing=rising)
            return fit.x.clip(0) if len(values[part]) else []

        fits = [np.r_[side(slice(k), True), side(slice(k, n), False)] for k in range(n + 1)]
        best = min(fits, key=lambda fit: weights @ (fit - values) ** 2)
        np.testing.assert_allclose(nearest_peak(values, weights), best, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_a_constraint_holds_and_recovers_factors_that_obey_it_better(name):
    constraint, factor, holds = CASES[name]
    x, truth = planted_in(1, factor)
    model = sw.cp(x, 3, constraints={1: constraint})
    assert holds(model.factors[1])
    assert model.converged
    assert (np.diff(model.weights) <= 0).all()
    assert model.fit == pytest.approx(1 - np.linalg.norm(x - full(*model)) / np.linalg.norm(x))
    assert sw.factor_match(model, truth) > sw.factor_match(sw.cp(x, 3), truth)


@pytest.mark.parametrize("name", CASES)
def test_it_holds_in_the_slab_mode_with_gaps_and_however_the_data_is_cut(name, tmp_path):
    constraint, factor, holds = CASES[name]
    x = planted_in(0, factor)[0]
    x[np.random.default_rng(2).random(x.shape) < 0.2] = np.nan
    data = sw.save_tensor(x.astype(np.float32), tmp_path / "x", slab_mode=0)
    options = {"constraints": {0: constraint}, "tol": 0, "n_starts": 2, "accelerate": True}
    whole = sw.cp(data, 3, n_iter_max=12, **options)
    assert holds(whole.factors[0])
    options |= {"engine": sw.Engine(threads=1, slices_per_task=20), "checkpoint": tmp_path / "c"}
    sw.cp(data, 3, n_iter_max=5, **options)
    assert_same_model(sw.cp(data, 3, n_iter_max=12, **options), whole, 1e-6)
    whole.save(tmp_path / "m")
    assert sw.load_model(tmp_path / "m").constraints == whole.constraints


@pytest.mark.parametrize(
    "own", [[("l1", 0.02)], [("smooth", 3)], [("smooth", 3), ("l1", 0.02), "non_negative"]]
)
def test_no_small_move_lowers_the_stated_objective(own):
    x, strengths = 5 * planted_in(1, PEAKS)[0], dict(each for each in own if len(each) == 2)
    model = sw.cp(x, 3, constraints={1: own}, tol=1e-12)

    def objective(factors):
        held = (
            factors[1]
            * model.weights
            * np.prod([np.linalg.norm(f, axis=0) for f in factors[::2]], 0)
        )
        penalty = strengths.get("l1", 0) * np.abs(held).sum()
        penalty += strengths.get("smooth", 0) * np.square(np.diff(held, 2, axis=0)).sum()
        return np.square(x - full(model.weights, factors)).sum() + penalty

    least = objective(model.factors)
    for mode, row, step in itertools.product(range(3), range(8), (-1e-4, 1e-4)):
        moved = [factor.copy() for factor in model.factors]
        moved[mode][row * (5 if mode == 1 else 1), row % 3] += step
        if "non_negative" not in own or moved[1].min() >= 0:
            assert objective(moved) > least


@pytest.mark.parametrize(("name", "mode"), [("simplex", 0), ("l1", 0), ("l1", 1), ("smooth", 1)])
def test_projecting_and_updating_keep_to_the_fit(name, mode):
    constraint, factor, holds = CASES[name]
    x = planted_in(mode, factor)[0]
    model = sw.cp(x, 3, constraints={mode: constraint}, tol=1e-11)
    np.testing.assert_allclose(model.project(x, 0), model.factors[0], atol=1e-4)
    grown = sw.cp(x[:-1], 3, constraints={mode: constraint}).update(x)
    assert holds(grown.factors[mode])
    assert np.linalg.norm(full(*grown) - full(*model)) < 0.05


def test_the_search_on_large_sparse_data_ends_within_the_constraint():
    x = sparse.random((60, 50, 40), 0.01, random_state=0)
    model = sw.cp(x, 3, constraints=dict.fromkeys(range(3), "unimodal"), n_iter_max=3)
    assert model.start == "pruning"
    assert all(map(is_unimodal, model.factors))


def test_smoothness_fills_a_row_that_was_never_observed():
    x = planted_in(1, PEAKS, 0.01)[0]
    hidden, x[:, 20] = x[:, 20].copy(), np.nan
    with pytest.warns(UserWarning, match="from the constraint alone"):
        model = sw.cp(x, 3, constraints={1: ("smooth", 0.01)})
    assert np.linalg.norm(full(*model)[:, 20] - hidden) < 0.05 * np.linalg.norm(hidden)


@pytest.mark.parametrize("options", [{}, {"l2": 1e-3, "n_starts": 3}, {"non_negative": True}])
@pytest.mark.parametrize("mode", [0, 2])
def test_fixed_columns_keep_their_directions_signs_and_order(mode, options):
    known = PEAKS * [0.1, -5, 1]
    x, truth = planted_in(mode, known, 0.05)
    init = [known if n == mode else None for n in range(3)]
    model = sw.cp(x.astype(np.float32), 3, init=init, fixed_modes=[mode], **options)
    units = known / np.linalg.norm(known, axis=0)
    np.testing.assert_allclose(model.factors[mode], units, rtol=0, atol=1e-14)
    assert model.fixed_modes == (mode,)
    assert options or sw.factor_match(model, truth) > 0.9


def test_known_spectra_are_matched_by_label():
    waves = 300 + np.arange(ROWS)
    x = xr.DataArray(planted_in(2, PEAKS)[0], dims=("a", "b", "nm"), coords={"nm": waves})
    known = pd.DataFrame(PEAKS, waves)[::-1]
    model = sw.cp(x, 3, init=[None, None, known], fixed_modes=["nm"])
    np.testing.assert_allclose(model.factors[2], PEAKS / np.linalg.norm(PEAKS, axis=0))
    with pytest.raises(sw.InputError, match=r"339.*not in init"):
        sw.cp(x, 3, init=[None, None, known[1:]], fixed_modes=["nm"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": {0: ["unimodal", "orthogonal"]}}, "orthogonal and unimodal at once"),
        ({"constraints": {0: ["simplex", ("l1", 1)]}}, "l1 and simplex at once"),
        ({"constraints": {0: [("l1", 2), ("l1", 1)]}}, "l1 and l1 at once"),
        ({"constraints": {0: "l1"}}, r'\("l1", strength\)'),
        ({"constraints": {0: ("smooth", -1)}}, 'strength of "smooth"'),
        ({"constraints": {0: "orthogonal"}}, "has 2 rows, so cannot have 3 orthogonal"),
        ({"constraints": dict.fromkeys(range(3), "simplex")}, "none can take the weights"),
        ({"fixed_modes": [0]}, "fixed_modes needs their columns"),
        ({"fixed_modes": [0], "constraints": {0: "unimodal"}}, "both fixed_modes and constraints"),
        ({"fixed_modes": [0], "init": [np.eye(2, 3), None, None]}, "Column 2 .* no direction"),
    ],
)
def test_what_has_no_meaning_is_refused_before_any_read(options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.cp(np.full((2, 4, 5), np.inf), 3, **options)


def test_the_commands_take_constraints_and_fixed_modes(tmp_path):
    np.save(tmp_path / "x.npy", planted_in(1, PEAKS)[0])

    def run(command, flags):
        result = CliRunner().invoke(commands, [command, str(tmp_path / "x.npy"), "--json", *flags])
        return json.loads(result.stdout)

    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    flags = ["--constraints", "1=unimodal", "--constraints", "1=l1:0.001", "--out", first]
    run("ranks", ["--ranks", "3", "--n-starts", "1", *flags])
    assert sw.load_model(first).constraints == {1: (("l1", 0.001), "unimodal")}
    run("cp", ["--rank", "3", "--init", first, "--fixed-modes", "1", "--out", second])
    np.testing.assert_allclose(*(sw.load_model(path).factors[1] for path in (first, second)))


def test_the_greatest_smoothing_gives_straight_lines():
    x = np.einsum("i,j,k", np.linspace(1, 2, 19), *np.random.default_rng(0).random((2, 10)))
    noisy = x + 0.01 * np.random.default_rng(1).standard_normal(x.shape)
    model = sw.cp(noisy, 1, constraints={0: ("smooth", 1e300)})
    assert np.abs(np.diff(model.factors[0], 2, axis=0)).max() < 1e-9
    assert model.fit > 0.95
