"""From a .tns file to a model after 20 sweeps at rank 16, start-up included."""

import subprocess
import sys

from benchmarks import peers
from benchmarks.harness import in_new_process, megabytes, print_table, timed
from benchmarks.workloads import SPARSE, sparse_files, write_tns, zipf_entries

_BUDGET = "500MB"
_SCRIPT = """
import sys
from benchmarks.harness import peak_resident
from slabwise.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print(peak_resident())
"""


def _ours(path, settings):
    options = f"--rank 16 --n-iter-max 20 --tol 0 --threads {settings.threads} --memory {_BUDGET}"
    line = [sys.executable, "-c", _SCRIPT, "cp", path, *options.split()]
    seconds, result = timed(subprocess.run, line, check=True, capture_output=True, text=True)
    return seconds, int(result.stdout.split()[-1])


def _splatt(path, threads):
    runs = ((peers.run_splatt(path, 16, threads, 20, s), s) for s in peers.SPLATT_SETTINGS[:3])
    return min((seconds, peak, setting) for (seconds, peak, _), setting in runs)


def _row(name, path, settings):
    seconds, peak = min(_ours(path, settings) for _ in range(2))
    ours = f"{seconds:.3g} s, {megabytes(peak)}"
    if not peers.find_splatt():
        return name, ours, None, None
    theirs, peak, setting = in_new_process(_splatt, path, settings.threads)[2]
    return (
        name,
        ours,
        f"{theirs:.3g} s, {megabytes(peak)} (`{setting}`)",
        f"{theirs / seconds:.2f}×",
    )


def run(settings):
    shape, exponent, nnz = SPARSE["text"]
    files = {"text, a tenth": settings.folder / "text-tenth.tns"}
    write_tns(files["text, a tenth"], *zipf_entries(shape, exponent, settings.scaled(nnz // 10)))
    files |= {name: sparse_files(name, settings)[0] for name in settings.only or ["text"]}
    print_table(
        f"From a .tns file to a model: time and peak memory, under a budget of {_BUDGET}",
        ["Workload", "Slabwise", "SPLATT", "Speed-up"],
        (_row(name, path, settings) for name, path in files.items()),
    )
