"""Run benchmarks, and print their tables as Markdown."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import Settings, describe_machine
from slabwise.machine import core_count

# Each is a module with a function run(settings).
SUITES = [
    "answers",
    "sweeps",
    "limits",
    "shapes",
    "first_read",
    "startup",
    "analysis",
    "counts",
    "updating",
    "cluster",
    "sharded",
    "file_to_model",
    "tables",
    "ingesting",
    "fuzzing",
    "large_dense",
    "large_sparse",
    "appending",
    "integrity",
    "algebra",
    "scaling",
    "memory",
    "compression",
    "to_an_error",
    "parafac2",
    "recommend",
    "stars",
    "regression",
    "factor_graph",
]
DEFAULT = ["sweeps", "startup"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}, or all")
    parser.add_argument("--threads", type=int, default=core_count())
    parser.add_argument("--scale", type=float, default=1, help="under 1, shrinks the workloads")
    parser.add_argument("--only", nargs="+", default=[], help="names of workloads")
    parser.add_argument("--ranks", nargs="+", type=int, default=[16])
    parser.add_argument("--folder", type=Path, help="keeps the workloads for the next run")
    options = parser.parse_args()
    suites = SUITES if options.suites == ["all"] else options.suites or DEFAULT
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    print(describe_machine(options.threads))
    with tempfile.TemporaryDirectory(prefix="slabwise-benchmarks-") as temporary:
        folder = (options.folder or Path(temporary)).absolute() / f"scale-{options.scale:g}"
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(folder, options.threads, options.scale, options.only, options.ranks)
        for suite in suites:
            importlib.import_module(f"benchmarks.{suite}").run(settings)


if __name__ == "__main__":
    main()
