"""``slabwise info`` and ``slabwise export``, which take any store."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    data_command,
    overwrite_option,
)
from slabwise.cli.reports import (
    Report,
    files_report,
    model_report,
    tensor_report,
)

_DECOMPRESSED = (".zarr", ".nc", ".nc4")


def _header(path: str) -> Any:
    from slabwise.store.header import read_header
    from slabwise.store.location import locate

    return read_header(locate(path))


def stored_at(path: str) -> Any:
    """The tensor or the model."""
    from slabwise.store.tensor import TENSOR_KINDS

    return sw.open_tensor(path) if _header(path)["kind"] in TENSOR_KINDS else sw.load_model(path)


@click.command()
@click.argument("path")
@click.option("--verify", is_flag=True, help="Read every chunk, and check its checksum.")
@data_command
def info(path: str, verify: bool, engine: Any) -> Report:
    """Show what the store at PATH holds: a tensor, a model or a checkpoint."""
    if isinstance(found := stored_at(path), sw.Tensor):
        if verify:
            found.verify()
        report, header = tensor_report(found), _header(path)
        missing = f", and {header['n_missing']:,} cells are NaN" if header["n_missing"] else ""
        text = f"{report.text}\n  norm: {header['norm']:.9g}{missing}"
        fields = report.fields | {name: header[name] for name in ("norm", "n_missing")}
    else:
        report = model_report(found)  # loading it has checked every chunk
        text, fields = report.text, report.fields
    if verify:
        return Report(f"{text}\nEvery checksum is right.", fields | {"verified": True})
    return Report(text, fields)


@click.command()
@click.argument("store")
@click.argument("out")
@overwrite_option
@data_command
def export(store: str, out: str, overwrite: bool, engine: Any) -> Report:
    """Write STORE at OUT, a path or a URL, for other programs.

    A tensor becomes a .tns, .parquet or .nc file, by OUT's ending. A model becomes a folder of CSV
    files, or of Parquet files if OUT ends in .parquet. A Tucker model or a tensor train is
    decompressed if OUT ends in .zarr or .nc.
    """
    from slabwise.engine.settings import open_session
    from slabwise.readers.exports.tables import write_tables
    from slabwise.readers.exports.tensors import write_tensor
    from slabwise.readers.files.paths import PARQUET

    found, ending = stored_at(store), out.rstrip("/").lower()
    if isinstance(found, sw.Tensor):
        with open_session(engine) as workspace:
            return files_report(write_tensor(found, out, workspace, overwrite))
    if isinstance(found, sw.TuckerModel | sw.TrainModel) and ending.endswith(_DECOMPRESSED):
        return files_report(_decompressed(found, out, ending.endswith(".zarr"), overwrite, engine))
    form = "parquet" if ending.endswith(PARQUET) else "csv"
    return files_report(*write_tables(_model_tables(found), out, overwrite, form))


def _decompressed(model: Any, out: str, as_store: bool, overwrite: bool, engine: Any) -> Any:
    from slabwise.engine.settings import open_session
    from slabwise.readers.exports.tensors import write_tensor
    from slabwise.readers.inputs import DenseInput
    from slabwise.readers.opening import temporary_store
    from slabwise.readers.storing.saving import write_input

    cells = DenseInput(model, model.mode_names, model.labels)
    with open_session(engine) as session:
        if as_store:
            return write_input(cells, out, session, overwrite=overwrite).path
        tensor = write_input(cells, temporary_store(session), session)
        return write_tensor(tensor, out, session, overwrite)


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
    if isinstance(model, sw.Recommender) and model.global_mean is not None:
        biases = model.user_biases, model.item_biases
        for table, bias in zip(tables.values(), biases, strict=True):
            table["bias"], table["global_mean"] = bias, model.global_mean
    if isinstance(model, sw.Recommender | sw.TrainModel):
        return tables
    if isinstance(model, sw.Parafac2Model):
        name = "profiles_" if "profiles" in tables else "profiles"
        tables[name] = model.profiles().add_prefix("component_")
    if isinstance(model, sw.TuckerModel):
        cells = pd.MultiIndex.from_product(list(map(range, model.ranks)), names=model.mode_names)
        name, table = "core", pd.DataFrame({"value": model.core.ravel()}, cells)
    else:
        components = pd.RangeIndex(model.rank, name="component")
        name, table = "weights", pd.DataFrame({"weight": model.weights}, components)
    while name in tables:
        name += "_"
    return tables | {name: table}
