"""``slabwise ingest`` and ``slabwise export``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    Report,
    data_command,
    decimal_option,
    encoding_option,
    integers,
    names,
    overwrite_option,
    value_column,
)
from slabwise.cli.reports import tensor_report


@click.command()
@click.argument("file")
@click.argument("store")
@click.option("--modes", metavar="A,B,C", callback=names, help="A table's columns of ids.")
@click.option(
    "--value", metavar="COLUMN", help="Its column of values. By default rows are counted."
)
@click.option("--no-value", is_flag=True, help="Every column of coordinate text is an index.")
@click.option("--transform", metavar="log1p|sqrt|binary", help="Applied to summed duplicates.")
@click.option(
    "--index-base", metavar="0|1", callback=integers, help="For all modes, or each as in 1,1,0."
)
@click.option("--shape", metavar="I,J,K", callback=integers, help="The shape of coordinate text.")
@click.option("--variable", metavar="NAME", help="The array to read, if the file holds several.")
@encoding_option
@decimal_option
@click.option("--drop-missing", is_flag=True, help="Drop a table's rows that lack an id or value.")
@click.option("--slab-mode", metavar="MODE", help="The mode to cut along, by number or name.")
@click.option("--dtype", metavar="TYPE", help="The type to store values in, such as float32.")
@overwrite_option
@data_command
def ingest(file: str, store: str, no_value: bool, **options: Any) -> Report:
    """Read FILE, and write it as the store STORE.

    FILE is coordinate text (.tns, .mtx), a table (CSV, Parquet, or a quoted glob of them) or an
    array file (.npy, .npz, .mat, HDF5, NetCDF, Zarr).
    """
    options["value"] = value_column(options["value"], no_value)
    if len(options["index_base"] or ()) == 1:
        (options["index_base"],) = options["index_base"]
    if (options["slab_mode"] or "").removeprefix("-").isdecimal():
        options["slab_mode"] = int(options["slab_mode"])
    return tensor_report(sw.ingest(file, store, **options))


@click.command()
@click.argument("store")
@click.argument("out")
@overwrite_option
@data_command
def export(store: str, out: str, overwrite: bool, engine: Any) -> Report:
    """Write STORE at OUT, a path or a URL, for other programs.

    A tensor becomes a .tns, .parquet or .nc file, by OUT's ending. A model becomes a folder of CSV
    files, or of Parquet files if OUT ends in .parquet.
    """
    from slabwise.engine.settings import open_session
    from slabwise.readers.exporting import PARQUET, write_tables
    from slabwise.readers.tensor_files import write_tensor
    from slabwise.store.header import read_header
    from slabwise.store.location import locate
    from slabwise.store.tensor import TENSOR_KINDS

    if read_header(locate(store))["kind"] in TENSOR_KINDS:
        with open_session(engine) as workspace:
            files = [write_tensor(sw.open_tensor(store), out, workspace, overwrite)]
    else:
        form = "parquet" if out.rstrip("/").lower().endswith(PARQUET) else "csv"
        files = write_tables(_model_tables(sw.load_model(store)), out, overwrite, form)
    return Report("\n".join(f"Wrote {path}" for path in files), {"files": list(map(str, files))})


def _model_tables(model: Any) -> dict[str, Any]:
    """A table for each mode, by its name, and one of the weights or of the core."""
    import pandas as pd

    if isinstance(model, sw.FactorGraphModel):
        weights = {name: getattr(model, name) for name in ("node_weights", "edge_weights")}
        weights["intercept"] = model.intercept.to_frame()
        return {"predictions": model.to_frame()} | weights
    if isinstance(model, sw.Regression):
        table = model.summary().table
        return {"coefficients": table.rename_axis([*table.index.names[:-1], "name"])}
    tables = {name: model.to_frame(name).add_prefix("component_") for name in model.mode_names}
    if isinstance(model, sw.Recommender | sw.TrainModel):
        return tables
    if isinstance(model, sw.TuckerModel):
        cells = pd.MultiIndex.from_product(list(map(range, model.ranks)), names=model.mode_names)
        name, table = "core", pd.DataFrame({"value": model.core.ravel()}, cells)
    else:
        components = pd.RangeIndex(model.rank, name="component")
        name, table = "weights", pd.DataFrame({"weight": model.weights}, components)
    while name in tables:
        name += "_"
    return tables | {name: table}
