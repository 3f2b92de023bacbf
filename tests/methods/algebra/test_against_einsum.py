"""Every routine, on tensors of drawn order, layout, dtype and kind, beside ``numpy.einsum``."""

import itertools

import numpy as np
import pytest
import sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import slabwise as sw
from slabwise.engine import planner
from slabwise.methods.algebra import panels, results, terms

ENGINES = [None, sw.Engine(threads=2, slices_per_task=2)]


@pytest.fixture(autouse=True, params=["whole", "in pieces"])
def _cutting(request, monkeypatch):
    """Tiny tensors are cut as huge ones are: many slabs, parts and panels, and temporary copies."""
    if request.param == "in pieces":
        monkeypatch.setattr(planner, "_SLAB_BYTES", [160])
        monkeypatch.setattr(panels, "_PANEL_CELLS", [30])
        monkeypatch.setattr(panels, "_LEAST_PART", 10)
        monkeypatch.setattr(planner, "_LEAST_CELLS", 7)
        monkeypatch.setattr(terms, "CHUNK_BYTES", 40)
        monkeypatch.setattr(results, "_FEW_CELLS", 0)


@pytest.fixture
def paths(tmp_path):
    return (tmp_path / f"{n}.zarr" for n in itertools.count())


def shapes(least, most, cells=150):
    lengths = st.lists(st.sampled_from([1, 1, 2, 3, 4, 5]), min_size=least, max_size=most)
    return lengths.map(lambda shape: _shrunk(shape, cells))


def _shrunk(shape, cells):
    while np.prod(shape) > cells:
        shape[np.argmax(shape)] -= 1
    return tuple(shape)


def tensor(data, shape, paths, kinds=("array", "strided", "store", "coo", "sparse store")):
    """Small whole numbers, whose sums are exact in any order, and one way of holding them."""
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    dtype = data.draw(st.sampled_from(["f8", "f4", "i2"]))
    x = np.asarray(rng.integers(-3, 4, shape) * (rng.random(shape) < 0.7), dtype)
    kind = data.draw(st.sampled_from(kinds)) if shape else "array"
    if kind == "strided":
        return x, np.repeat(x[::-1], 2, axis=-1)[::-1][..., ::2]
    held = sparse.COO.from_numpy(x) if kind in ("coo", "sparse store") else x
    if "store" in kind and x.ndim > 1:
        return x, sw.save_tensor(held, next(paths), slab_mode=int(rng.integers(x.ndim)))
    if kind == "array":
        order = rng.permutation(x.ndim)
        held = x.transpose(order).copy().transpose(np.argsort(order))
    return x, held


def is_sparse(held):
    return isinstance(held, sparse.COO) or getattr(held, "is_sparse", False)


def check(data, paths, routine, expected, operands, *, gives_sparse=False, has_beta=True):
    """Call ``routine`` with a drawn ``out``, and check the result's type, dtype and cells."""
    options = {"engine": data.draw(st.sampled_from(ENGINES))}
    where = data.draw(st.sampled_from(["new", "array", "path"][: 2 + (expected.ndim > 1)]))
    if has_beta:
        options["alpha"] = data.draw(st.sampled_from([1, -2, 0.5]))
        expected = options["alpha"] * expected
    if where == "array":
        options["out"] = np.full(expected.shape, np.nan, order=data.draw(st.sampled_from("CF")))
    elif where == "path":
        options["out"] = next(paths)
    if where != "new" and has_beta and data.draw(st.booleans()):
        kinds = ["array"] if where == "array" else ["store", "sparse store"][: 1 + gives_sparse]
        before, held = tensor(data, expected.shape, paths, kinds)
        out = held.astype(float) if where == "array" else held.path
        options |= {"beta": 3, "out": out, "overwrite": True}
        expected, gives_sparse, operands = expected + 3 * before, is_sparse(held), [*operands, held]
    result = routine(**options)
    if where == "array":
        assert result is options["out"]
    elif not expected.ndim:
        assert type(result) is float
    else:
        assert is_sparse(result) == gives_sparse
        assert isinstance(result, sw.Tensor if where == "path" else sparse.COO | np.ndarray)
        assert result.dtype == ("f4" if all(x.dtype == "f4" for x in operands) else "f8")
        result = result.todense() if isinstance(result, sparse.COO) else np.asarray(result)
    np.testing.assert_array_equal(result, expected, strict=False)
    assert np.shape(result) == expected.shape


def einsum(*arguments):
    return np.asarray(np.einsum(*arguments, dtype=float))


@settings(max_examples=40)
@given(data=st.data(), shape=shapes(1, 10))
def test_ttv(paths, data, shape):
    x, held = tensor(data, shape, paths)
    modes = data.draw(st.lists(st.integers(0, x.ndim - 1), min_size=1, max_size=3, unique=True))
    vectors = [tensor(data, (shape[mode],), paths, ["array", "strided"])[1] for mode in modes]
    pairs = [item for v, mode in zip(vectors, modes, strict=True) for item in (v, [mode])]
    expected = einsum(x, range(x.ndim), *pairs, [n for n in range(x.ndim) if n not in modes])
    given = (vectors, modes) if len(modes) > 1 else (vectors[0], modes[0] - x.ndim)

    def routine(**options):
        return sw.ttv(held, *given, **options)

    check(data, paths, routine, expected, [x, *vectors], gives_sparse=is_sparse(held))


@given(data=st.data(), shape=shapes(1, 5), height=st.integers(1, 4))
def test_ttm(paths, data, shape, height):
    (x, held), mode = tensor(data, shape, paths), data.draw(st.integers(0, len(shape) - 1))
    m, matrix = tensor(data, (height, shape[mode]), paths)
    result = [9 if n == mode else n for n in range(x.ndim)]
    expected = einsum(x, range(x.ndim), m, [9, mode], result)
    check(data, paths, lambda **options: sw.ttm(held, matrix, mode, **options), expected, [x, m])


@settings(max_examples=40)
@given(data=st.data(), shape=shapes(1, 4, 60), free=shapes(0, 2, 6))
def test_ttt(paths, data, shape, free):
    modes_a = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True, min_size=1))
    lengths = [*(shape[mode] for mode in modes_a), *free]
    order = data.draw(st.permutations(range(len(lengths))))
    modes_b = [order.index(n) for n in range(len(modes_a))]
    (x, a), (y, b) = tensor(data, shape, paths), tensor(data, [lengths[n] for n in order], paths)
    expected = np.tensordot(x.astype(float), y, (modes_a, modes_b))
    check(
        data, paths, lambda **options: sw.ttt(a, b, modes_a, modes_b, **options), expected, [x, y]
    )


@given(data=st.data(), first=shapes(1, 3, 24), second=shapes(1, 3, 12))
def test_outer(paths, data, first, second):
    (x, a), (y, b) = tensor(data, first, paths), tensor(data, second, paths)
    expected, both = np.multiply.outer(x, y, dtype=float), is_sparse(a) and is_sparse(b)
    check(data, paths, lambda **o: sw.outer(a, b, **o), expected, [x, y], gives_sparse=both)


@given(data=st.data(), shape=shapes(0, 5))
def test_scale_axpy_inner_and_norm(paths, data, shape):
    (x, a), (y, b) = tensor(data, shape, paths), tensor(data, shape, paths)
    cases = [
        (lambda **o: sw.scale(a, -1.5, **o), -1.5 * x, [x], is_sparse(a)),
        (lambda **o: sw.axpy(2, a, b, **o), 2 * x + y, [x, y], is_sparse(a) and is_sparse(b)),
    ]
    for routine, expected, operands, listed in cases:
        expected = np.asarray(expected)
        check(data, paths, routine, expected, operands, gives_sparse=listed, has_beta=False)
    assert sw.inner(a, b) == (x * y).sum()
    assert sw.norm(a) == pytest.approx(np.sqrt((x * x).sum(dtype=float)), rel=1e-14)
