"""The only builder of Dask graphs: plans, passes, trees, threads or a cluster, and progress."""
