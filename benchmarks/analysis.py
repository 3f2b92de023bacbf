"""Non-negative and masked CP beside TensorLy, the cost of several starts, and acceleration."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

import slabwise as sw
from benchmarks.harness import best_time, installed, print_table, timed

LENGTH = 200
RANK = 8
NOISE = 0.1
MISSING = 0.3
MARGIN = 1e-4  # both sides run until they are this close to the converged fit
MOST_SWEEPS = 200


def noisy(factors, noise, rng):
    x = np.einsum("ir,jr,kr->ijk", *factors, optimize=True)
    return np.ascontiguousarray(x + noise * np.sqrt(np.mean(x**2)) * rng.standard_normal(x.shape))


def direct_fit(x, factors):
    seen = ~np.isnan(x)
    error = x - np.einsum("ir,jr,kr->ijk", *factors, optimize=True)
    return 1 - np.linalg.norm(error[seen]) / np.linalg.norm(x[seen])


def hals(x, start, target):
    """TensorLy's fit as a function of the sweeps, and the sweeps that reach ``target``."""
    from tensorly.decomposition import non_negative_parafac_hals

    def fit(sweeps, factors=start):
        init = (np.ones(RANK), [factor.copy() for factor in factors])
        return non_negative_parafac_hals(x, RANK, n_iter_max=sweeps, init=init, tol=0).factors

    factors, sweeps = start, 0
    while direct_fit(x, factors) < target and sweeps < MOST_SWEEPS:
        factors, sweeps = fit(1, factors), sweeps + 1
    return fit, sweeps


def masked(x, start, target, linesearch):
    from tensorly.decomposition import parafac

    filled, mask, fits = np.nan_to_num(x), 1.0 - np.isnan(x), []

    def fit(sweeps, callback=None):
        # With tol=0 it would never fill the gaps from the model.
        options = {"tol": 1e-300, "linesearch": linesearch, "callback": callback}
        init = (np.ones(RANK), [factor.copy() for factor in start])
        parafac(filled, RANK, n_iter_max=sweeps, init=init, mask=mask, **options)

    def reached(model, _):
        fits.append(direct_fit(x, model.factors))
        return bool(fits[-1] >= target)

    fit(MOST_SWEEPS, reached)
    return fit, len(fits) - 1


def tensorly_time(x, start, target):
    """Seconds and sweeps, at its best settings. The sweeps are counted in a run of their own."""
    from tensorly import tenalg

    def mttkrps(backend):
        tenalg.set_backend(backend)
        product, model = tenalg.unfolding_dot_khatri_rao, (None, start)
        return best_time(lambda: [product(x, model, mode) for mode in range(3)], 2)

    tenalg.set_backend(min(["core", "einsum"], key=mttkrps))
    if np.isnan(x).any():
        ways = [masked(x, start, target, linesearch) for linesearch in (False, True)]
    else:
        ways = [hals(x, start, target)]
    return min((timed(fit, sweeps)[0], sweeps) for fit, sweeps in ways)


def race(settings, name, engine):
    rng, length = np.random.default_rng(1), settings.scaled(LENGTH)
    draw = rng.random if name == "non-negative" else rng.standard_normal
    x = noisy([draw((length, RANK)) for _ in range(3)], NOISE, rng)
    start = [rng.random((length, RANK)) for _ in range(3)]
    if name == "masked":  # from random starts, either side may end in a local minimum
        x[rng.random(x.shape) < MISSING] = np.nan
        unfoldings = (np.moveaxis(np.nan_to_num(x), n, 0).reshape(length, -1) for n in range(3))
        start = [np.linalg.eigh(u @ u.T).eigenvectors[:, : -RANK - 1 : -1] for u in unfoldings]
    tensor = sw.save_tensor(x, settings.folder / f"{name}.zarr", slab_mode=0, overwrite=True)
    options = {"init": start, "non_negative": name == "non-negative", "engine": engine}
    history = np.array(sw.cp(tensor, RANK, **options).history)
    target = history[-1] - MARGIN
    sweeps = int(np.argmax(history >= target)) + 1
    ours = best_time(lambda: sw.cp(tensor, RANK, n_iter_max=sweeps, **options))
    row = [name, f"{target:.4f}", f"{ours:.3g} s, {sweeps} sweeps"]
    if not installed("tensorly"):
        return [*row, None, None]
    theirs, their_sweeps = tensorly_time(x, start, target)
    if their_sweeps == MOST_SWEEPS:
        return [*row, f"not reached in {theirs:.3g} s", f"over {theirs / ours:.1f}×"]
    return [*row, f"{theirs:.3g} s, {their_sweeps} sweeps", f"{theirs / ours:.1f}×"]


def starts(settings, engine):
    rng, length = np.random.default_rng(2), settings.scaled(LENGTH)
    x = noisy([rng.random((length, 4)) for _ in range(3)], NOISE, rng)
    tensor = sw.save_tensor(x, settings.folder / "starts.zarr", overwrite=True)
    for name, options in [
        ("30 sweeps", {"n_iter_max": 30, "tol": 0}),
        ("to convergence", {"init": "random"}),
    ]:

        def fit(n_starts, random_state, options=options):
            return sw.cp(
                tensor, 4, n_starts=n_starts, random_state=random_state, engine=engine, **options
            )

        def one_by_one():
            draws = np.random.default_rng(0)  # the same eight starts
            return [fit(1, draws).n_reads for _ in range(8)]

        reads, longest = fit(8, 0).n_reads, max(one_by_one())
        single, eight = best_time(one_by_one, 2) / 8, best_time(lambda: fit(8, 0))
        yield name, single, eight, f"{eight / single:.1f}×", f"{reads}, {longest}"


def collinear(engine):
    for cosine, noise in [(0.9, 0.0), (0.9, 0.05), (0.95, 0.05)]:
        mixing, sweeps = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(4)).T, []
        for seed in range(5):
            rng = np.random.default_rng(seed)
            bases = [np.linalg.qr(rng.standard_normal((50, 4))).Q for _ in range(3)]
            x = noisy([basis @ mixing for basis in bases], noise, rng)
            plain = sw.cp(x, 4, init="random", accelerate=False, n_iter_max=5000, engine=engine)
            fast = sw.cp(x, 4, init="random", n_iter_max=5000, engine=engine)
            sweeps.append((plain.n_iter, fast.n_iter, fast.fit - plain.fit))
        plain, fast, gain = np.array(sweeps).T
        medians = (round(np.median(counts)) for counts in (plain, fast))
        yield cosine, noise, *medians, f"{(plain / fast).min():.1f}×", f"{gain.min():+.0e}"


def run(settings):
    engine = sw.Engine(threads=settings.threads)
    with threadpool_limits(settings.threads), warnings.catch_warnings(action="ignore"):
        print_table(
            "Time to the same fit",
            ["Model", "Fit", "Slabwise", "TensorLy", "Speed-up"],
            (race(settings, name, engine) for name in settings.chosen(["non-negative", "masked"])),
        )
        if settings.chosen(["starts"]):
            header = ["Run", "One start, s", "Eight, s", "Cost", "Reads of eight, of the longest"]
            print_table("Eight starts at rank 4", header, starts(settings, engine))
        if settings.chosen(["collinear"]):
            header = ["Cosine", "Noise", "Plain", "Accelerated", "Least gain", "Least gain in fit"]
            print_table("Sweeps on collinear data", header, collinear(engine))
