"""The tensors that the benchmarks run on, made from seeds."""

import functools

import numpy as np
from scipy.linalg import khatri_rao

import slabwise as sw

SPARSE = {  # shape, Zipf exponent, non-zeros
    "text": ((12_000, 9_000, 29_000), 1.0, 10_000_000),
    "hyper": ((500_000, 200_000, 2_000), 0.8, 10_000_000),
    "four": ((183, 24, 1_140, 1_717), 0.9, 4_000_000),
    "long-sparse": ((5_000_000, 300, 300), 0.5, 4_000_000),
    "thin-sparse": ((50_000, 40_000, 3), 0.8, 4_000_000),
    "uniform": ((20_000, 20_000, 20_000), 0.0, 4_000_000),
    "fibres": ((100, 5_000, 100), 0.0, 4_000_000),
    "five": ((1_600, 4_000, 1_600, 4_000, 50_000), 1.0, 4_000_000),
}
DENSE = {
    "dense": (400, 400, 800),
    "oblong": (900, 130, 1_000),
    "dense4": (80, 100, 100, 160),
    "long-first": (80_000, 20, 20),
    "long-last": (20, 20, 80_000),
    "thin-first": (3, 3_000, 3_500),
    "thin-last": (3_000, 3_500, 3),
    "dense5": (30, 30, 30, 30, 40),
}
MAIN = ["dense", "oblong", "dense4", "text", "hyper", "four"]


def zipf_sampler(shape, exponent, rng):
    """A function that draws n cells. Each mode follows a Zipf law over permuted indices."""
    laws = [np.cumsum(np.arange(1, length + 1) ** -exponent) for length in shape]
    orders = [rng.permutation(length) for length in shape]

    def draw(n):
        return [
            order[np.searchsorted(law, rng.random(n) * law[-1])]
            for law, order in zip(laws, orders, strict=True)
        ]

    return draw


def _distinct_cells(draw, shape, nnz):
    drawn, cells = np.empty(0, np.int64), []
    while len(cells) < 0.99 * nnz:
        drawn = np.concatenate([drawn, np.ravel_multi_index(draw(nnz - len(cells)), shape)])
        cells, counts = np.unique(drawn, return_counts=True)
    return cells, counts


def zipf_entries(shape, exponent, nnz, seed=0):
    """Coordinates (n, ndim) and values log1p(count), with n within 1% of nnz."""
    draw = zipf_sampler(shape, exponent, np.random.default_rng(seed))
    cells, counts = _distinct_cells(draw, shape, nnz)
    return np.column_stack(np.unravel_index(cells, shape)), np.log1p(counts)


def planted_factors(shape, rank, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((length, rank)) for length in shape]


def planted_slices(factors, noise=0.1, seed=1):
    """The last mode's slices of a CP model, plus uniform noise of that relative size."""
    rng = np.random.default_rng(seed)
    *first, b, c = factors
    a, shape = functools.reduce(khatri_rao, first), tuple(map(len, factors[:-1]))
    width = noise * np.sqrt(12 * a.shape[1])
    for row in c:
        yield ((a * row) @ b.T).reshape(shape) + width * (rng.random(shape) - 0.5)


def write_tns(path, coords, values):
    """FROSTT text, counting from 1."""
    import duckdb

    table = {f"mode{n}": column + 1 for n, column in enumerate(coords.T)} | {"value": values}
    with duckdb.connect() as connection:
        connection.register("entries", table)
        connection.table("entries").write_csv(str(path), sep=" ", header=False)


def sparse_files(name, settings):
    """The paths of a sparse workload as text and as a store. They are made on first use."""
    text, store = settings.folder / f"{name}.tns", settings.folder / f"{name}.zarr"
    if not store.exists():
        shape, exponent, nnz = SPARSE[name]
        write_tns(text, *zipf_entries(shape, exponent, settings.scaled(nnz)))
        sw.ingest(text, store)
    return text, store


def dense_files(name, settings):
    """The paths of a dense workload, planted rank 16 plus noise, as .npy and as a store."""
    array, store = settings.folder / f"{name}.npy", settings.folder / f"{name}.zarr"
    if not store.exists():
        *sides, length = DENSE[name]
        factors = planted_factors((*sides, settings.scaled(length)), 16)
        np.save(array, np.ascontiguousarray(sw.save_tensor(planted_slices(factors), store)[...]))
    return array, store


def store_of(name, settings):
    return (dense_files if name in DENSE else sparse_files)(name, settings)[1]


def single_store_of(name, settings):
    """The workload in float32."""
    if not (path := settings.folder / f"{name}-float32.zarr").exists():
        sw.save_tensor(store_of(name, settings), path, dtype="float32")
    return path


def write_zipf_parts(folder, shape, exponent, nnz, part=2_000_000):
    """About nnz distinct cells as Parquet files, in bounded memory and in no order.

    A part holds only some indices of mode 0, so that no cell is in two parts.
    """
    import duckdb

    folder.mkdir()
    n_parts = -(-nnz // part)
    narrow = (shape[0] // n_parts, *shape[1:])
    rng = np.random.default_rng(0)
    draw = zipf_sampler(narrow, exponent, rng)
    for number in range(n_parts):
        cells, counts = _distinct_cells(draw, narrow, nnz // n_parts)
        order = rng.permutation(len(cells))
        first, *others = np.unravel_index(cells[order], narrow)
        columns = [first * n_parts + number, *others]
        table = {f"mode{n}": column for n, column in enumerate(columns)} | {"count": counts[order]}
        with duckdb.connect() as connection:
            connection.register("entries", table)
            connection.table("entries").write_parquet(str(folder / f"part-{number:04}.parquet"))
