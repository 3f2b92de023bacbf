"""Fit a store on SLURM workers, through dask-jobqueue. Running it again resumes the fit.

python graphs/slurm.py /shared/x.zarr /shared/model.zarr --rank 16 --jobs 20 --interface ib0
"""

import argparse

from dask_jobqueue.slurm import SLURMCluster, SLURMJob
from distributed import Client

import slabwise as sw


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tensor", help="a store that every node can see")
    parser.add_argument("model", help="where to save the model; its checkpoint goes beside it")
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--interface", required=True, help="the private network, such as ib0")
    parser.add_argument("--jobs", type=int, default=10)
    parser.add_argument("--cores", type=int, default=8, help="for each job")
    parser.add_argument("--memory", default="16GiB", help="for each job")
    parser.add_argument("--walltime", default="08:00:00")
    parser.add_argument("--queue")
    parser.add_argument("--dry-run", action="store_true", help="print the job script, and stop")
    options = parser.parse_args()

    # One process a job: the kernels release the GIL, and threads share one copy of the factors.
    names = ("cores", "memory", "walltime", "queue", "interface")
    job = {name: getattr(options, name) for name in names} | {
        "processes": 1,
        "job_name": "slabwise",
        # A worker's status page would listen on every interface, whatever --interface says.
        "worker_extra_args": ["--dashboard-address", "127.0.0.1:0"],
    }
    if options.dry_run:
        print(SLURMJob("tcp://SCHEDULER", name="slabwise-0", **job).job_script())
        return
    with (
        SLURMCluster(scheduler_options={"dashboard_address": "127.0.0.1:0"}, **job) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=options.jobs)
        client.wait_for_workers(options.jobs)  # the plan is made for the workers that are there
        checkpoint = f"{options.model.rstrip('/')}.checkpoint"
        model = sw.cp(options.tensor, options.rank, checkpoint=checkpoint, engine=sw.Engine(client))
    model.save(options.model)
    print(model)


if __name__ == "__main__":
    main()
