"""The factor-graph learner: accuracy in parts, the cost of a step, and a million nodes in 1 GB."""

import itertools
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import slabwise as sw
from benchmarks.harness import (
    best_time,
    in_new_process,
    megabytes,
    peak_resident,
    print_table,
    timed,
)
from benchmarks.planted_graphs import planted_graph
from slabwise.engine.progress import Progress
from slabwise.engine.settings import open_session
from slabwise.methods.factorgraph import fit
from slabwise.methods.factorgraph.learning import Descent, learn
from slabwise.methods.factorgraph.partition import default_parts, split_nodes
from slabwise.methods.factorgraph.rounds import open_rounds

_NODES, _EDGES_A_NODE = 1_000_000, 4
_STEPS, _TURNS = 4, 7


def _advisor_rows(graph, engine):
    def scores(model):
        return f"{model.accuracy:.4f}, {model.f1:.4f}" + " (not converged)" * (not model.converged)

    for partition, parts in [("metis", 1), *itertools.product(("metis", "random"), (2, 4, 12))]:
        options = {"parts": parts, "partition": partition, "engine": engine}
        models = [sw.fit_factor_graph(graph, cut_edges=e, **options) for e in ("exchange", "drop")]
        yield parts, partition, f"{models[0].cut_fraction:.1%}", *map(scores, models)


def _advisor(settings):
    path = Path(os.environ.get("SLABWISE_TEST_DATA", "")) / "graphs/advisor.txt"
    if not path.exists():
        print("\nThe advisor graph is absent: SLABWISE_TEST_DATA holds no graphs/advisor.txt.")
        return
    engine = sw.Engine(threads=settings.threads, progress=False)
    header = ["Parts", "Partition", "Cut", "Exchange", "Drop"]
    print_table("advisor.txt: accuracy, F1", header, _advisor_rows(sw.read_graph(path), engine))
    command = [sys.executable, "-m", "slabwise", "factor-graph", path]
    runs = {
        "The call": lambda: sw.fit_factor_graph(path, engine=engine),
        "The command": lambda: subprocess.run(command, check=True, capture_output=True),
    }
    rows = ((name, best_time(run)) for name, run in runs.items())
    print_table("advisor.txt, from the file to labels", ["Run", "Seconds"], rows)


def _planted(settings, share=1):
    n_nodes = settings.scaled(_NODES * share)
    return planted_graph(n_nodes, _EDGES_A_NODE * n_nodes)


def _metis_parts(graph):
    classes, _, network, _ = fit.problem_of(graph)
    parts = default_parts(network, len(classes))
    return split_nodes(network, parts, "metis", np.random.default_rng(0))


def _stepper(graph, node_parts, threads, stack):
    """A function that takes steps of learning. Timing whole fits would also time the partition."""
    *_, network, shape = fit.problem_of(graph)
    session = stack.enter_context(open_session(sw.Engine(threads=threads, memory="1GB")))
    rounds = stack.enter_context(open_rounds(session, network, node_parts, True, shape))
    descent = Descent(network, shape, 1.0)
    return lambda: learn(rounds, descent, _STEPS, 0, Progress())


def _step_rows(settings):
    """The two take turns, so that a slow spell of the machine meets both."""
    for share in (0.25, 0.5, 1):
        graph = _planted(settings, share)
        node_parts = _metis_parts(graph)
        with ExitStack() as stack:
            runs = [_stepper(graph, node_parts, n, stack) for n in (1, settings.threads)]
            turns = [[timed(run)[0] / _STEPS for run in runs] for _ in range(1 + _TURNS)]
        one, many = np.median(turns[1:], axis=0)
        sizes = f"{graph.n_nodes:,}", f"{graph.n_edges:,}", int(node_parts.max()) + 1
        yield *sizes, one, many, f"{one / many:.2f}×", f"{1e9 * many / graph.n_edges:.0f} ns"


def _on_saved_graph(path, options):
    """Fit with ``options``, or with None only cut. Then what was resident before, and a result."""
    sw.fit_factor_graph(planted_graph(100, 400), parts=2)  # loads the libraries and the kernels
    graph = sw.Graph(**np.load(path))
    before = peak_resident()
    if options is None:
        parts = _metis_parts(graph)
        return (
            before,
            f"{parts.max() + 1} parts, {np.not_equal(*parts[graph.edges].T).mean():.0%} cut",
        )
    stages = {"cut_within_budget": "cutting", "learn": "learning", "settle": "labelling"}
    seconds = {}
    for name, stage in stages.items():  # this process ends with the fit
        setattr(fit, name, partial(_clocked, getattr(fit, name), stage, seconds))
    total, model = timed(sw.fit_factor_graph, graph, **options)
    seconds["the rest"] = total - sum(seconds.values())
    state = "converged" if model.converged else "not converged"
    return before, (
        f"{model.cut_fraction:.0%} cut; {state} in {model.n_iter} steps; "
        f"accuracy {model.accuracy:.4f}; "
        + ", ".join(f"{stage} {taken:.3g} s" for stage, taken in seconds.items())
    )


def _clocked(function, stage, seconds, *args):
    seconds[stage], result = timed(function, *args)
    return result


def _large_rows(settings):
    graph, path = _planted(settings), settings.folder / "planted-graph.npz"
    np.savez(path, **{n: getattr(graph, n) for n in ("features", "labels", "edges", "held_back")})
    engine = sw.Engine(threads=settings.threads, memory="1GB", progress=False)
    brief = {"partition": "random", "n_iter_max": 20, "tol": 0}
    jobs = {
        "cut": ("The partition alone", None),
        "fit": ("The default fit", {"engine": engine}),
        # A cut edge takes the most memory, and random parts cut nearly all.
        "random": ("20 steps and the labelling, on random parts", {"engine": engine} | brief),
    }
    for job, options in map(jobs.get, settings.chosen(jobs)):
        seconds, peak, (before, result) = in_new_process(_on_saved_graph, path, options)
        yield job, seconds, megabytes(peak), megabytes(peak - before), result


def run(settings):
    if settings.chosen(["advisor"]):
        _advisor(settings)
    if settings.chosen(["steps"]):
        header = ["Nodes", "Edges", "Parts", "1 thread", f"{settings.threads} threads", "Speed-up"]
        title = "Seconds a step on planted graphs of five classes"
        print_table(title, [*header, "For each edge"], _step_rows(settings))
    if settings.chosen(["cut", "fit", "random"]):
        print_table(
            f"A planted graph of {settings.scaled(_NODES):,} nodes, under a budget of 1GB",
            ["Job", "Seconds", "Peak memory", "Added by the call", "Result"],
            _large_rows(settings),
        )
