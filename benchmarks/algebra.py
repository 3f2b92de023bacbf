"""``ttv`` and ``ttm`` on arrays in memory, beside one GEMV, NumPy and TensorLy."""

import functools
import math
import time
import timeit

import numpy as np

import slabwise as sw
from benchmarks.harness import best_time, installed, print_table, timed
from slabwise.sizes import shape_text

CELLS = 1 << 25  # 268 MB of float64
ORDERS = range(2, 11)
_BLAS_IDLE_SECONDS = 0.12


def equal_shape(order, cells):
    shape = [math.ceil(cells ** (1 / order))] * order
    for mode in range(order):
        if math.prod(shape) // shape[mode] * (shape[mode] - 1) >= cells:
            shape[mode] -= 1
    return tuple(shape)


def unequal_shape(order, cells):
    """One long mode in the middle, and the others of lengths 2 to 4."""
    short = [2 + mode % 3 for mode in range(order - 1)]
    return (*short[: order // 2], -(-cells // math.prod(short)), *short[order // 2 :])


def run(settings):
    from threadpoolctl import threadpool_limits

    with threadpool_limits(settings.threads):
        for part in settings.chosen(PARTS):
            PARTS[part](settings, sw.Engine(threads=settings.threads))


@functools.cache
def _cells(count):
    return np.random.default_rng(0).random(count)


def _tensor(shape, layout, settings):
    return _cells(2 * settings.scaled(CELLS))[: math.prod(shape)].reshape(shape, order=layout)


def ttv_rows(x, engine):
    """For each mode, our speed over one GEMV's and NumPy's, and the former when busy or with out.

    BLAS's idle threads spin for a while after a call, and take a core from whatever comes next.
    So our calls are timed both straight after BLAS's, and once those threads are asleep.
    """
    flat = x.ravel("K")
    square = flat[: len(flat) // 4096 * 4096].reshape(-1, 4096)
    gemv = functools.partial(np.matmul, square, np.ones(4096))
    for mode, length in enumerate(x.shape):
        v = np.random.default_rng(mode).random(length)
        ours = functools.partial(sw.ttv, x, v, mode, engine=engine)
        result = ours()
        time.sleep(_BLAS_IDLE_SECONDS)
        calls = ours, functools.partial(ours, out=result), gemv, ours
        quiet, into, limit, busy = (best_time(call, 4) for call in calls)
        limit *= (x.size + x.size / length) / square.size
        theirs = _numpy_time(x, v, mode, quiet, result)
        yield limit / quiet, theirs / quiet, limit / busy, limit / into


def _numpy_time(x, v, mode, ours, result):
    """The better of the two calls. One that takes over twice our time is not repeated."""
    kept = [n for n in range(x.ndim) if n != mode]
    calls = [
        lambda: np.tensordot(x, v, (mode, 0)),
        lambda: np.einsum(x, range(x.ndim), v, [mode], kept),
    ]
    times = []
    for call in calls:
        seconds, theirs = timed(call)
        times.append(seconds if seconds > 2 * ours else min(seconds, best_time(call, 3)))
    corner = (slice(-2, None),) * len(kept)
    np.testing.assert_allclose(result[corner], theirs[corner])
    return min(times)


def ttv_map(settings, engine):
    cells, found = settings.scaled(CELLS), {}
    for family, shape_of in (("equal", equal_shape), ("very unequal", unequal_shape)):
        for layout in "CF":
            tensors = (_tensor(shape_of(order, cells), layout, settings) for order in ORDERS)
            found[f"{family} extents, {layout}"] = [list(ttv_rows(x, engine)) for x in tensors]
    tables = {name: np.concatenate(orders) for name, orders in found.items()}
    tables["all"] = np.concatenate(list(tables.values()))
    header = ["Tensors", "Cases", "÷ GEMV: median", "worst", "÷ NumPy: median", "worst"]
    header += ["÷ GEMV, straight after BLAS: median", "worst", "with `out`: median", "worst"]
    rows = (
        [name, len(table), *(float(f(column)) for column in table.T for f in (np.median, min))]
        for name, table in tables.items()
    )
    print_table("Speed of ttv", header, rows)
    plot_map(found, settings.folder / "ttv.png")


def plot_map(found, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 7.5), layout="constrained")
    for axes, (name, orders) in zip(figure.subplots(2, 2).flat, found.items(), strict=True):
        grid = np.full((len(ORDERS), max(ORDERS)), np.nan)
        for row, modes in enumerate(orders):
            for mode, (speed, *_) in enumerate(modes):
                grid[row, mode] = 100 * speed
                axes.text(mode, row, f"{100 * speed:.0f}", ha="center", va="center", size=8)
        image = axes.imshow(grid, "RdBu", vmin=0, vmax=200)
        axes.set(title=name, xlabel="mode", ylabel="order", xticks=range(max(ORDERS)))
        axes.set_yticks(range(len(ORDERS)), map(str, ORDERS))
    figure.colorbar(image, ax=figure.axes, label="speed of ttv, as a percentage of one GEMV's")
    figure.savefig(path, dpi=90)
    print(f"\nThe map is in {path}")


def ttm_table(settings, engine):
    if not installed("tensorly"):
        return print("\nttm: TensorLy is absent")
    from tensorly.tenalg import mode_dot

    def speeds(x, height):
        for mode, length in enumerate(x.shape):
            m = np.random.default_rng(0).random((min(height, length), length))
            theirs = functools.partial(mode_dot, x, m, mode)
            ours = functools.partial(sw.ttm, x, m, mode, engine=engine)
            times = [best_time(call, 3) for call in (theirs, ours)]
            yield f"{times[0] / times[1]:.2f}"

    cells = settings.scaled(CELLS)
    cases = [(equal_shape(3, cells), "C", 16), (equal_shape(3, cells), "F", 16)]
    cases += [(equal_shape(3, cells), "C", 128), (equal_shape(2, cells), "C", 16)]
    cases += [(equal_shape(5, cells), "C", 16), (unequal_shape(4, cells), "C", 8)]
    rows = (
        [
            shape_text(shape),
            layout,
            height,
            ", ".join(speeds(_tensor(shape, layout, settings), height)),
        ]
        for shape, layout, height in cases
    )
    print_table("Speed of ttm ÷ TensorLy's", ["Shape", "Layout", "Rows, at most", "By mode"], rows)


def small_calls(*_):
    x, v, m = np.ones((8, 9, 10)), np.ones(9), np.ones((4, 9))
    pairs = {
        "ttv": (lambda: sw.ttv(x, v, 1), lambda: v @ x),
        "ttm": (lambda: sw.ttm(x, m, 1), lambda: m @ x),
        "ttt": (lambda: sw.ttt(x, x, [0, 1], [0, 1]), lambda: np.tensordot(x, x, ([0, 1], [0, 1]))),
        "outer": (lambda: sw.outer(v, m), lambda: np.multiply.outer(v, m)),
        "inner": (lambda: sw.inner(x, x), lambda: np.vdot(x, x)),
        "norm": (lambda: sw.norm(x), lambda: np.linalg.norm(x)),
        "scale": (lambda: sw.scale(x, 2), lambda: 2 * x),
        "axpy": (lambda: sw.axpy(2, x, x), lambda: 2 * x + x),
    }
    times = [
        [min(timeit.repeat(call, number=100)) * 1e4 for call in pair] for pair in pairs.values()
    ]
    added = [round(ours - theirs) for ours, theirs in times]
    print_table("Microseconds that a call on a small array adds to NumPy's", list(pairs), [added])


PARTS = {"ttv": ttv_map, "ttm": ttm_table, "small": small_calls}
