"""``ingest`` on workers: the caller's share of the CPU time, faults, and ids beyond the budget."""

import json
import logging
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
from distributed import Client, LocalCluster
from pyarrow import compute, csv, parquet

import slabwise as sw
from benchmarks.harness import in_new_process, megabytes, peak_resident, print_table, timed
from slabwise.engine.cluster_crew import ClusterCrew

_COLUMNS = {"modes": ["user", "item"], "value": "n"}
_STAGES = ("Reading", "Numbering", "Sorting", "Merging", "Writing")


def _events(n_rows, n_users, named=True):
    draw = partial(np.random.default_rng(0).integers, size=n_rows)
    users = pa.array(draw(1, n_users + 1))
    if named:
        users = compute.binary_join_element_wise("u", users.cast(pa.string()), "")
    return pa.table({"user": users, "item": draw(1, 20_001), "n": draw(1, 40) / 4})


def _write(settings):
    folder, n = settings.folder / "ingesting", settings.scaled(10_000_000)
    if not folder.exists():
        folder.mkdir()
        text = partial(csv.WriteOptions, quoting_style="none")
        csv.write_csv(_events(n, n // 100), folder / "events.csv", text())
        csv.write_csv(_events(n // 5, n), folder / "many ids.csv", text())
        # It is not scaled, since a file under 1 MB would never reach the workers.
        csv.write_csv(_events(200_000, 20_000), folder / "small.csv", text())
        parquet.write_table(_events(n, n // 100), folder / "events.parquet")
        entries = _events(n, n // 100, named=False)
        csv.write_csv(entries, folder / "events.tns", text(include_header=False, delimiter=" "))
    return folder


def _content(store):
    """Every byte of a store, but for its id."""
    files = {x.relative_to(store): x.read_bytes() for x in store.rglob("*") if x.is_file()}
    header = json.loads(files.pop(Path("zarr.json")))["attributes"]
    return files, {name: header[name] for name in header.keys() - {"id", "checksums"}}


def _ingest(path, name, **engine):
    options = {} if path.suffix == ".tns" else _COLUMNS
    engine = sw.Engine(progress=False, **engine)
    sw.ingest(path, path.with_name(name), overwrite=True, engine=engine, **options)
    return path.with_name(name)


def _share_row(path, client, threads):
    """The scheduler and the nannies run in this process, so they count as the caller."""
    on_threads, here = timed(_ingest, path, "here", threads=threads)
    workers, caller = sum(client.run(time.process_time).values()), time.process_time()
    on_workers, there = timed(_ingest, path, "there", client=client)
    caller = time.process_time() - caller
    workers = sum(client.run(time.process_time).values()) - workers
    share = f"{caller / (caller + workers):.1%}"
    return (
        path.name,
        on_threads,
        on_workers,
        caller,
        workers,
        share,
        _content(here) == _content(there),
    )


def _disturb(client, event):
    workers = client.run(os.getpid)
    if event == "killed":
        os.kill(workers[min(workers)], signal.SIGKILL)
    elif event == "retired":
        client.retire_workers([min(workers)])
    else:
        client.cluster.scale(len(client.cluster.worker_spec) + 1)


def _held(folder, function, workspace, item):
    """Do a task, but keep its result back until the disturbance has happened."""
    result = function(workspace, item)
    (folder / "begun").touch()
    while not (folder / "disturbed").exists():
        time.sleep(0.01)
    return result


def _is_undisturbed(path, client, event, stage, expected):
    flags, send = path.with_name(f"flags-{time.time_ns()}"), ClusterCrew.map
    flags.mkdir()

    def disturb():
        while not (flags / "begun").exists():
            time.sleep(0.01)
        _disturb(client, event)
        (flags / "disturbed").touch()

    def holding(crew, function, items, title):
        return send(
            crew, partial(_held, flags, function) if title == stage else function, items, title
        )

    client.wait_for_workers(2)
    before, thread = set(os.listdir(path.parent)), threading.Thread(target=disturb, daemon=True)
    thread.start()
    with patch.object(ClusterCrew, "map", holding):
        found = _content(_ingest(path, "there", client=client))
    thread.join()
    return found == expected and set(os.listdir(path.parent)) == before


def _fault_rows(path, client):
    expected = _content(_ingest(path, "there", client=client))
    for stage in _STAGES:
        events = ("killed", "added", "retired")
        row = []
        for event in events:
            client.wait_for_workers(3 if event == "retired" else 2)
            row.append(_is_undisturbed(path, client, event, stage, expected))
        yield stage, *row


def _added_memory(path, memory, threads):
    logging.getLogger("slabwise").setLevel(logging.ERROR)
    pd.read_csv(path, nrows=1000).to_csv(head := path.with_name("head.csv"), index=False)
    _ingest(head, "head", threads=threads)
    before = peak_resident()
    seconds, _ = timed(_ingest, path, memory, memory=memory, threads=threads)
    return seconds, peak_resident() - before


def _spill_rows(path, threads):
    found = []
    for memory in ("2GB", "64MB"):
        seconds, added = in_new_process(_added_memory, path, memory, threads)[2]
        tensor = sw.open_tensor(path.with_name(memory))
        found.append([*tensor.labels, tensor[:, :].coords, tensor[:, :].data])
        is_same = all(map(np.array_equal, found[0], found[-1]))
        yield memory, f"{tensor.shape[0]:,}", seconds, megabytes(added), is_same


def run(settings):
    folder, parts = _write(settings), settings.chosen(["caller", "spill", "faults"])
    logging.getLogger("slabwise").setLevel(logging.ERROR)
    if "spill" in parts:
        header = ["Budget", "Users", "Seconds", "Memory added", "Same tensor"]
        rows = _spill_rows(folder / "many ids.csv", settings.threads)
        print_table("Ids beyond the budget", header, rows)
    if parts == ["spill"]:
        return
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        if "caller" in parts:
            names = ["events.csv", "events.parquet", "events.tns", "many ids.csv"]
            for name in ("small.csv", "events.tns"):  # for the imports and the kernels
                _share_row(folder / name, client, 2)
            print_table(
                f"{settings.scaled(10_000_000):,} events (many ids: a fifth), in seconds",
                [
                    "File",
                    "2 threads",
                    "2 workers",
                    "Caller's CPU",
                    "Workers' CPU",
                    "Share",
                    "Same bytes",
                ],
                (_share_row(folder / name, client, 2) for name in names),
            )
        if "faults" in parts:
            header = ["During", "Killed", "Added", "Retired"]
            rows = _fault_rows(folder / "small.csv", client)
            print_table("The undisturbed store, and nothing left over", header, rows)
