"""Several starts and acceleration, and every option under budgets, checkpoints and clusters."""

import functools
import re

import numpy as np
import pytest
import sparse
from support import added_memory, assert_same_model, full, planted, unlisted

import slabwise as sw
from slabwise.engine import planner

pytestmark = pytest.mark.filterwarnings("ignore::slabwise.ConvergenceWarning")
EVERYTHING = {"n_starts": 2, "non_negative": [0, 1], "l2": 0.01, "accelerate": True}


def collinear(seed=0):
    rng, mixing = np.random.default_rng(seed), np.linalg.cholesky(0.9 + 0.1 * np.eye(3)).T
    x = full(np.ones(3), [np.linalg.qr(rng.standard_normal((20, 3))).Q @ mixing for _ in range(3)])
    return x + 0.02 * x.std() * rng.standard_normal(x.shape)


def gapped(shape):
    x = np.abs(planted(shape, 2, 0.1))
    return np.where(np.random.default_rng(0).random(shape) < 0.3, np.nan, x)


def least_budget(function, *arguments, **options):
    with pytest.raises(sw.InputError, match="needs a memory budget") as refusal:
        function(*arguments, engine=sw.Engine(memory=1), **options)
    return sw.Engine(memory=re.search(r"--memory (\S+B)", str(refusal.value))[1])


def test_starts_equal_separate_fits_and_take_the_reads_of_the_longest():
    x, draws = np.random.default_rng(3).standard_normal((6, 7, 8)), np.random.default_rng(5)
    singles = [sw.cp(x, 2, init="random", random_state=draws, accelerate=False) for _ in range(4)]
    singles.sort(key=lambda single: -single.fit)
    model = sw.cp(x, 2, init="random", n_starts=4, random_state=5, accelerate=False)
    assert_same_model(model, singles[0], 1e-7)
    assert model.n_reads == max(single.n_reads for single in singles)
    assert model.other_fits == pytest.approx([single.fit for single in singles[1:]])
    assert model.other_matches == pytest.approx([sw.factor_match(model, s) for s in singles[1:]])
    assert min(model.other_matches) < 0.9


def test_many_starts_of_small_slices_still_take_one_read_a_sweep():
    x, three = planted((50, 50, 50), 2, 0.1), {"n_iter_max": 3, "tol": 0}
    single, eight = sw.cp(x, 4, **three), sw.cp(x, 4, n_starts=8, **three)
    assert eight.n_reads == single.n_reads == 4
    assert min(abs(fit - single.fit) for fit in (eight.fit, *eight.other_fits)) < 1e-10


def test_starts_take_turns_where_the_budget_is_short(tmp_path):
    tensor = sw.save_tensor(planted((3000, 4, 5), 2, 0.1), tmp_path / "x", slab_mode=0)
    options = {"n_starts": 4, "tol": 0}
    engine = least_budget(sw.plan_cp, tensor, 2, **options)
    roomy, tight = (sw.cp(tensor, 2, n_iter_max=3, engine=e, **options) for e in (None, engine))
    assert_same_model(tight, roomy, 1e-8)
    planned = 3 * sw.plan_cp(tensor, 2, engine=engine, **options).n_reads
    assert roomy.n_reads < planned <= tight.n_reads <= planned + 1  # sharding takes one


@pytest.mark.parametrize("seed", range(3))
def test_acceleration_halves_the_sweeps_and_never_lowers_the_fit(seed):
    x = collinear(seed)
    plain, fast = (
        sw.cp(x, 3, init="random", n_iter_max=3000, accelerate=on) for on in (False, None)
    )
    assert fast.converged
    assert fast.n_reads <= plain.n_reads / 2
    assert fast.fit >= plain.fit - 1e-7
    assert np.diff(fast.history).min() > -1e-12
    assert fast.fit == pytest.approx(1 - np.linalg.norm(x - full(*fast)) / np.linalg.norm(x))


def test_with_no_tolerance_the_default_is_plain():
    fits = [sw.cp(collinear(), 3, tol=0, n_iter_max=40, accelerate=a) for a in (None, False, True)]
    assert fits[0].history == fits[1].history
    assert fits[2].fit > fits[1].fit


def test_components_that_cancel_are_warned_of():
    x = np.zeros((2, 2, 2))  # of rank 3, with no best fit of rank 2
    x[0, 0, 1] = x[0, 1, 0] = x[1, 0, 0] = 1
    with pytest.warns(sw.ConvergenceWarning, match="Components 0 and 1 are degenerate"):
        sw.cp(x, 2)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (collinear(), {}),
        (collinear().astype(np.float32), {"n_starts": 2}),
        (gapped((6, 7, 8)), EVERYTHING),
        (unlisted(gapped((6, 7, 8))), {"missing": "unlisted"}),
    ],
)
def test_a_resumed_fit_has_the_bits_of_an_unbroken_one(x, options, tmp_path):
    whole = sw.cp(x, 2, **options)
    for sweeps in (1, 6, 9):
        part = sw.cp(x, 2, n_iter_max=sweeps, checkpoint=tmp_path / "state", **options)
    assert_same_model(sw.load_model(tmp_path / "state"), part, 1e-5)
    resumed = sw.cp(x, 2, checkpoint=tmp_path / "state", **options)
    assert_same_model(resumed, whole, 0)
    assert (resumed.history, resumed.other_fits) == (whole.history, whole.other_fits)


def test_a_restart_is_resumed_too(tmp_path):
    truth = [np.random.default_rng([0, n]).standard_normal((60, 4)) for n in range(3)]
    x = full(np.ones(4), truth)
    x[np.random.default_rng(0).random(x.shape) < 0.9] = np.nan
    fit = functools.partial(sw.cp, unlisted(x), 4, init="random", missing="unlisted")
    assert fit(n_iter_max=20, checkpoint=tmp_path / "state").runaways
    assert_same_model(fit(checkpoint=tmp_path / "state"), fit(), 0)


def test_a_checkpoint_with_other_options_is_refused(tmp_path):
    x = unlisted(gapped((6, 7, 8)))
    sw.cp(x, 2, n_iter_max=1, checkpoint=tmp_path / "state")
    for name, value in (EVERYTHING | {"missing": "unlisted"}).items():
        with pytest.raises(sw.InputError, match=f"with {name}="):
            sw.cp(x, 2, checkpoint=tmp_path / "state", **{name: value})


@pytest.mark.parametrize("listed", [False, True])
def test_threads_cut_slices_and_a_cluster_give_one_result(listed, client, tmp_path, monkeypatch):
    x, options = gapped((230, 240, 3)), EVERYTHING | {"missing": "unlisted" if listed else "nan"}
    options["init"] = "random"  # the default takes another route under the least budget
    tensor = sw.save_tensor(unlisted(x) if listed else x, tmp_path / "x", slab_mode=2)
    reference = sw.cp(tensor, 2, n_iter_max=5, engine=sw.Engine(threads=1), **options)
    monkeypatch.setattr(planner, "_INLINE_SECONDS", 0)
    tight = least_budget(sw.plan_cp, tensor, 2, **options)
    assert sw.plan_cp(tensor, 2, engine=tight, **options).n_reads >= 3
    for engine in (tight, sw.Engine(threads=3), sw.Engine(client)):
        assert_same_model(sw.cp(tensor, 2, n_iter_max=5, engine=engine, **options), reference, 1e-7)
    for method in (
        lambda **on: reference.project(tensor, 1, **on),
        lambda **on: reference.residuals(tensor, 0, **on),
        lambda **on: sw.core_consistency(tensor, reference, **on),
    ):
        for engine in (least_budget(method), sw.Engine(client)):
            np.testing.assert_allclose(method(engine=engine), method(), atol=1e-8)


WORK = """
def work(path, missing, memory):
    tensor, on = sw.open_tensor(path), dict(engine=sw.Engine(memory=memory, threads=2))
    options = dict(n_starts=2, non_negative=True, l2=0.1, missing=missing, n_iter_max=4)
    model = sw.cp(tensor, 2, **options, **on)
    model.project(tensor, 0, **on), model.residuals(tensor, 1, **on)
    sw.core_consistency(tensor, model, **on)
work(sys.argv[1], sys.argv[3], 30_000_000)  # which takes the same start, so loads its kernels
"""


@pytest.mark.parametrize("missing", ["nan", "unlisted"])
def test_the_budget_holds(missing, tmp_path):
    rng, small = np.random.default_rng(0), gapped((150, 160, 170))[::5]
    if missing == "nan":
        large = (np.tile(small[:, :, n], (10, 2)) for n in range(150))  # 115 MB
    else:
        small, large = (
            sparse.COO(rng.integers(0, n, (3, 30 * n)), rng.random(30 * n), shape=(n,) * 3)
            for n in (2000, 20_000)
        )
    paths = [sw.save_tensor(x, tmp_path / name).path for x, name in [(small, "a"), (large, "b")]]
    assert added_memory(WORK, "work(sys.argv[2], sys.argv[3], 45_000_000)", *paths, missing) < 45e6
