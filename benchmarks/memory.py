"""Peak memory against the plan and the budget, for every public function that reads data.

Each call is given 50 MB, or the budget that its refusal names. It needs Linux, where a process
can reset its own peak. ``--only`` takes the names of workloads, and words that a call must hold.
"""

import gc
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow
import sparse

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, peak_resident, print_table
from slabwise.engine import session
from slabwise.machine import return_freed_memory

BUDGET = 50_000_000
FEW = "n_iter_max=2"
# A call that reads ``x``, a store. ``m`` is a CP model of it, ``f`` its factors and ``t`` a Tucker.
OF_TENSORS = [
    f"cp(x, 4, {FEW})",
    f"cp(x, 4, {FEW}, tol=0)",
    f"cp(x, 4, {FEW}, callback=lambda model: None)",
    f"cp(x, 4, {FEW}, init='svd')",
    f"cp(x, 4, {FEW}, init='sketch')",
    f"cp(x, 4, {FEW}, n_starts=20, non_negative=True)",
    f"cp(x, 4, {FEW}, missing=gaps)",
    f"scan_ranks(x, [2, 4], {FEW}, n_starts=2)",
    f"hopm(x, {FEW})",
    "mttkrp(x, f, 0)",
    "core_consistency(x, m)",
    "m.residuals(x, 0)",
    "m.project(x, 0)",
    "m.update(x, reread=True, n_iter_max=1)",
    f"split_half(x, 2, 0, {FEW}, n_starts=1)",
    "compress(x, [each.T for each in f])",
    "compress_replicas(x, [[each.T for each in f]] * 2)",
    "tucker(x, [4, 4, 4])",
    "tensor_train(x, [4, 4])",
    "t.residuals(x, 0)",
    "norm(x)",
    "inner(x, x)",
    "scale(x, 2, out=out)",
    "axpy(2, x, x, out=out)",
    "ttv(x, f[0][:, 0], 0, out=out)",
    "ttv(x, f[2][:, 0], 2, out=out)",
    "ttm(x, f[0].T, 0, out=out)",
    "ttt(x, x, [0, 1], [0, 1])",
    "outer(x, np.ones(2), out=out)",
    "save_tensor(x, out, slab_mode=2)",
]
# These are meant for dense data of low rank.
OF_DENSE = [
    "paracomp(x, 4)",
    "sparse_factor_cp(x, 4, nonzeros=2)",
    "tucker(x, error=0.1)",
    "tensor_train(x, error=0.1)",
    f"parafac2(x, 2, slice_mode=0, n_starts=1, {FEW})",
    "preprocess(x, center=[0], scale=[1])",
    "m.impute(x, out)",
    "append(save_tensor(x, out, engine=engine), x)",
]
# A call that reads the CSV files of ``tables``. ``r`` is a recommender and ``g`` a regression.
OF_TABLES = [
    "ingest(events, out, modes=['user', 'item', 'day'], value='count')",
    f"implicit_als(events, user='user', item='item', value='count', rank=8, {FEW})",
    "r.evaluate(events, user='user', item='item', value='count')",
    f"explicit_als(events, user='user', item='item', value='count', rank=8, {FEW})",
    "r.score(events, user='user', item='item')",
    "r.recommend_all(out=out.with_suffix('.parquet'))",
    "linear_regression(events, 'count', features=['x', 'day'], categorical=['day'])",
    "logistic_regression(events, 'y', features=['x', 'count'])",
    "g.predict(events, out=out.with_suffix('.csv'))",
    "read_graph(nodes, edges)",
    f"fit_factor_graph(graph, {FEW})",
]


def dense_store(folder, size):
    rng = np.random.default_rng(0)
    a, b, c = (rng.random((n, 4)) for n in (max(round(100 * size), 8), 200, 150))
    slices = ((b * row) @ c.T + 0.01 * rng.random((200, 150)) for row in a)
    sw.save_tensor(slices, folder / "x", slab_mode=0)


def sparse_store(folder, n_entries, shape, **options):
    rng = np.random.default_rng(0)
    coords = np.stack([rng.integers(0, n, round(n_entries)) for n in shape])
    entries = sparse.COO(coords, 1 + rng.random(coords.shape[1]), shape)
    sw.save_tensor(entries, folder / "x", slab_mode=0, **options)


def labelled_store(folder, size):
    names = [f"customer-{n:012}@example.org" for n in range(round(50_000 * size))]
    sparse_store(folder, 1e5 * size, (len(names), 30, 20), labels={0: names})


def tables(folder, size):
    rng, n_rows = np.random.default_rng(0), round(300_000 * size)
    counts = {"user": n_rows // 20, "item": n_rows // 200 + 20, "day": 30, "count": 5, "y": 2}
    events = pd.DataFrame({name: rng.integers(0, n, n_rows) for name, n in counts.items()})
    events = events.assign(user="user-" + events["user"].astype(str), count=events["count"] + 1)
    events.assign(x=rng.random(n_rows).round(4)).to_csv(folder / "events.csv", index=False)
    n_nodes = n_rows // 20
    labels = np.where(rng.random(n_nodes) < 0.5, rng.choice(["a", "b"], n_nodes), "")
    nodes = {"node": range(n_nodes), "label": labels, "x": rng.random(n_nodes).round(4)}
    pd.DataFrame(nodes).to_csv(folder / "nodes.csv", index=False)
    first = rng.integers(0, n_nodes - 9, 3 * n_nodes)
    edges = pd.DataFrame({"source": first, "target": first + rng.integers(1, 9, len(first))})
    edges.drop_duplicates().to_csv(folder / "edges.csv", index=False)


WORKLOADS = {
    "dense": dense_store,
    "sparse": lambda folder, size: sparse_store(folder, 5e5 * size, (2000, 1500, 100)),
    "long": lambda folder, size: sparse_store(folder, 2e4 * size, (round(3e5 * size), 30, 20)),
    "labels": labelled_store,
    "tables": tables,
}
CALLS = {"dense": OF_TENSORS + OF_DENSE, "tables": OF_TABLES}


def names_for(name, folder):
    """What the calls refer to."""
    names = {function: getattr(sw, function) for function in sw.__all__} | {"np": np}
    if name == "tables":
        names |= {file.stem: file for file in folder.glob("*.csv")}
        events, columns = names["events"], {"user": "user", "item": "item", "value": "count"}
        return names | {
            "r": sw.implicit_als(events, **columns, rank=8, n_iter_max=1),
            "g": sw.linear_regression(events, "count", features=["x"]),
            "graph": sw.read_graph(names["nodes"], names["edges"]),
        }
    x = folder / "x"
    model = sw.cp(x, 4, n_iter_max=1, tol=0)
    names |= {"gaps": "nan" if name == "dense" else "unlisted"}
    return names | {"x": x, "m": model, "f": model.factors, "t": sw.tucker(x, [4, 4, 4])}


def added_by(call, names, **settings):
    """The bytes by which a call raises this process's peak, and the most that its plans said."""
    planned, plan_layouts = [0], session.plan_layouts

    def recording(*args):
        layouts = plan_layouts(*args)
        planned.extend(layout.peak_memory for layout in layouts)
        return layouts

    code = compile(f"{call[:-1]}, engine=engine)", "call", "eval")
    folder, session.plan_layouts = Path(tempfile.mkdtemp()), recording
    names = names | {"engine": sw.Engine(**settings), "out": folder / "out"}
    try:
        gc.collect()
        pyarrow.default_memory_pool().release_unused()
        return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
        before = psutil.Process().memory_info().rss
        eval(code, names)
        return peak_resident() - before, max(planned)
    finally:
        session.plan_layouts = plan_layouts
        shutil.rmtree(folder)


def row_of(call, names, budget, threads):
    for n_refusals in range(10):
        try:
            added, planned = added_by(call, names, memory=budget, threads=threads)
            if added > budget:  # once more, in case it loaded a library or compiled a kernel
                added, planned = added_by(call, names, memory=budget, threads=threads)
        except sw.InputError as error:
            if not (named := re.search(r"--memory (\S+B)", str(error))):
                return [f"`{call}`", "", n_refusals, "", "", f"refused: {str(error)[:90]}"]
            budget = sw.Engine(memory=named[1]).memory
        else:
            figures = megabytes(planned) if planned else "", megabytes(added)
            verdict = "OVER" if added > budget else ""
            return [f"`{call}`", megabytes(budget), n_refusals, *figures, verdict]
    return [f"`{call}`", megabytes(budget), n_refusals + 1, "", "", "always refused"]


def measure(name, folder, calls, threads):
    warnings.simplefilter("ignore")
    names = names_for(name, folder)
    rows = (row_of(call, names, BUDGET, threads) for call in calls)
    header = ["Call", "Budget", "Refusals", "Planned", "Added", ""]
    print_table(f"Memory: {folder.name}", header, rows)


def run(settings):
    words = [word for word in settings.only if word not in WORKLOADS]
    for name in [name for name in WORKLOADS if name in settings.only] or WORKLOADS:
        calls = CALLS.get(name, OF_TENSORS)
        calls = [call for call in calls if not words or any(word in call for word in words)]
        for size in (1, 10) if calls else ():
            if not (folder := settings.folder / "memory" / f"{name}-{size}x").exists():
                folder.mkdir(parents=True)
                WORKLOADS[name](folder, size * settings.scale)
            in_new_process(measure, name, folder, calls, settings.threads)
