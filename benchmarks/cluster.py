"""Seconds a sweep on a LocalCluster of one-thread processes, beside as many threads."""

from distributed import Client, LocalCluster

import slabwise as sw
from benchmarks.harness import print_table
from benchmarks.sweeps import our_sweep
from benchmarks.workloads import store_of


def _row(name, settings, client):
    store = store_of(name, settings)
    threads = our_sweep(store, 16, sw.Engine(threads=settings.threads, progress=False))
    cluster = our_sweep(store, 16, sw.Engine(client, progress=False), long=21)
    return name, threads, cluster, f"{cluster / threads:.2f}×"


def run(settings):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=settings.threads, **options) as cluster, Client(cluster) as client:
        print_table(
            "Threads and a cluster: seconds a sweep at rank 16",
            ["Workload", "Threads", "Cluster", "Ratio (target: 1.25×)"],
            (_row(name, settings, client) for name in settings.only or ["dense", "text"]),
        )
