"""The commands that validate, apply and update a CP model."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.cp import fit_arguments, fit_options
from slabwise.cli.options import (
    data_command,
    given,
    input_argument,
    model_argument,
    one_mode,
    out_table_option,
    overwrite_option,
    plot_option,
    rank_option,
)
from slabwise.cli.outputs import Outputs, write_table
from slabwise.cli.reports import Report, json_rows, model_report, tensor_report
from slabwise.errors import note


def _mode_option(text: str, required: bool = True) -> Any:
    return click.option("--mode", required=required, metavar="MODE", callback=one_mode, help=text)


def _loaded(path: str, method: str) -> Any:
    if not hasattr(model := sw.load_model(path), method):
        raise sw.InputError(
            f"{path} holds a {type(model).__name__}, which has no {method}. Give a CP model."
        )
    return model


@click.command("split-half")
@input_argument
@rank_option
@_mode_option("The mode to split, by number or name.")
@click.option("--n-starts", type=int, help="Starts for each half, of which the best is kept.")
@fit_options
@plot_option("Save a picture of both halves' loadings here.")
@overwrite_option
@data_command
def split_half(tensor: str, **options: Any) -> Report:
    """Fit CP to two random halves of INPUT, and compare them."""
    outputs = Outputs.taken_from(options, tensor)
    halves = sw.split_half(tensor, **fit_arguments(options))
    outputs.draw(halves.plot)
    fields = {"match": halves.match, "mode": halves.mode, "matches": halves.matches.tolist()}
    return Report(
        repr(halves), fields | {"models": [model_report(m).fields for m in halves.models]}
    )


@click.command()
@model_argument
@input_argument
@_mode_option("The mode whose slices are measured, by number or name.")
@out_table_option
@plot_option("Save a picture of leverage against residual here.")
@overwrite_option
@data_command
def residuals(
    path: str, tensor: str, mode: Any, out: str | None, engine: Any, **options: Any
) -> Report:
    """Give the residual and the leverage of each slice of INPUT."""
    outputs = Outputs.taken_from(options, tensor)
    model = _loaded(path, "residuals" if outputs.plot is None else "plot_leverage")
    table = model.residuals(tensor, mode, engine=engine)
    report = _table_report(table, out, outputs.overwrite, engine)
    outputs.draw(lambda: model.plot_leverage(table))
    return report


@click.command()
@model_argument
@input_argument
@_mode_option("The mode along which the slices are new, by number or name.")
@out_table_option
@overwrite_option
@data_command
def project(
    path: str, tensor: str, mode: Any, out: str | None, overwrite: bool, engine: Any
) -> Report:
    """Give the loadings, residual and leverage of the new slices in INPUT."""
    table = _loaded(path, "project").project(tensor, mode, as_frame=True, engine=engine)
    return _table_report(table, out, overwrite, engine)


def _table_report(table: Any, out: str | None, overwrite: bool, engine: Any) -> Report:
    from slabwise.readers.describing import distinct_names
    from slabwise.readers.exports.tables import csv_text

    table = table.reset_index(names=distinct_names([*table.columns, table.index.name])[-1])
    if out is not None:
        return write_table(table, out, overwrite, engine, "residual")
    return Report("".join(csv_text([table])).removesuffix("\n"), {"table": json_rows(table)})


@click.command()
@model_argument
@input_argument
@click.option("--out", required=True, metavar="STORE", help="Write the filled tensor here.")
@_mode_option("A mode whose slices are new to the model.", required=False)
@overwrite_option
@data_command
def impute(path: str, tensor: str, **options: Any) -> Report:
    """Fill the missing cells of INPUT from MODEL."""
    Outputs.taken_from(dict(options), tensor, path)
    return tensor_report(_loaded(path, "impute").impute(tensor, **options))


@click.command()
@model_argument
@click.argument("tensor", metavar="STORE")
@click.option("--out", metavar="MODEL", help="Save the new model here. It may be MODEL itself.")
@_mode_option("The mode that has grown. By default the store's slab mode.", required=False)
@click.option("--half-life", type=float, help="Halve a slice's weight with each so many after it.")
@click.option("--n-iter-max", type=int, help="The sweeps over the new slices. By default 3.")
@click.option("--reread", is_flag=True, help="Read the old slices too.")
@overwrite_option
@data_command
def update(path: str, tensor: str, **options: Any) -> Report:
    """Bring MODEL up to date with what has been appended to STORE."""
    outputs = Outputs.taken_from(options, tensor)
    model = _loaded(path, "update").update(tensor, **given(options))
    outputs.save(model)
    if outputs.out is None:
        note(f"The new model is not saved. To replace the old, add --out {path} --overwrite.")
    return model_report(model)
