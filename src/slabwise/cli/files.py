"""``slabwise export``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import Report, data_command, overwrite_option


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
    from slabwise.store.header import read_header
    from slabwise.store.location import locate
    from slabwise.store.tensor import TENSOR_KINDS

    ending = out.rstrip("/").lower()
    if read_header(locate(store))["kind"] in TENSOR_KINDS:
        with open_session(engine) as workspace:
            files = [write_tensor(sw.open_tensor(store), out, workspace, overwrite)]
    elif isinstance(model := sw.load_model(store), sw.TuckerModel | sw.TrainModel) and (
        ending.endswith((".zarr", ".nc", ".nc4"))
    ):
        files = [_decompressed(model, out, ending.endswith(".zarr"), overwrite, engine)]
    else:
        form = "parquet" if ending.endswith(PARQUET) else "csv"
        files = write_tables(_model_tables(model), out, overwrite, form)
    return Report("\n".join(f"Wrote {path}" for path in files), {"files": list(map(str, files))})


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
