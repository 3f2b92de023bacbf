"""The commands that validate, apply and update a CP model."""

import json
from typing import Any

import click

import slabwise as sw
from slabwise.cli.cp import fit_arguments, fit_options, save_outputs
from slabwise.cli.fitting import save_model
from slabwise.cli.options import Report, check_outputs, data_command, given, overwrite_option
from slabwise.cli.reports import model_report, tensor_report


def _mode(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text is not None and text.removeprefix("-").isdecimal() else text


def _mode_option(text: str, required: bool = True) -> Any:
    return click.option("--mode", required=required, metavar="MODE", callback=_mode, help=text)


_model_argument = click.argument("path", metavar="MODEL")
_input_argument = click.argument("tensor", metavar="INPUT")
_table_option = click.option(
    "--out", metavar="FILE", help="Write CSV or Parquet here. By default CSV is printed."
)


def _loaded(path: str, method: str) -> Any:
    if not hasattr(model := sw.load_model(path), method):
        raise sw.InputError(
            f"{path} holds a {type(model).__name__}, which has no {method}. Give a CP model."
        )
    return model


@click.command("split-half")
@_input_argument
@click.option("--rank", type=int, required=True, help="The count of components.")
@_mode_option("The mode to split, by number or name.")
@click.option("--n-starts", type=int, help="Starts for each half, of which the best is kept.")
@fit_options
@click.option("--plot", metavar="PNG", help="Save a picture of both halves' loadings here.")
@overwrite_option
@data_command
def split_half(tensor: str, plot: str | None, overwrite: bool, **options: Any) -> Report:
    """Fit CP to two random halves of INPUT, and compare them."""
    check_outputs(tensor, None, None, plot, overwrite)
    halves = sw.split_half(tensor, **fit_arguments(options))
    save_outputs(None, None, halves.plot, plot, overwrite)
    fields = {"match": halves.match, "mode": halves.mode, "matches": halves.matches.tolist()}
    return Report(
        repr(halves), fields | {"models": [model_report(m).fields for m in halves.models]}
    )


@click.command()
@_model_argument
@_input_argument
@_mode_option("The mode whose slices are measured, by number or name.")
@_table_option
@click.option("--plot", metavar="PNG", help="Save a picture of leverage against residual here.")
@overwrite_option
@data_command
def residuals(
    path: str, tensor: str, mode: Any, out: str | None, plot: Any, overwrite: bool, engine: Any
) -> Report:
    """Give the residual and the leverage of each slice of INPUT."""
    check_outputs(tensor, None, None, plot, overwrite)
    model = _loaded(path, "residuals" if plot is None else "plot_leverage")
    table = model.residuals(tensor, mode, engine=engine)
    report = _table_report(table, "residual", out, overwrite, engine)
    save_outputs(None, None, lambda: model.plot_leverage(table), plot, overwrite)
    return report


@click.command()
@_model_argument
@_input_argument
@_mode_option("The mode along which the slices are new, by number or name.")
@_table_option
@overwrite_option
@data_command
def project(
    path: str, tensor: str, mode: Any, out: str | None, overwrite: bool, engine: Any
) -> Report:
    """Give the loadings, residual and leverage of the new slices in INPUT."""
    table = _loaded(path, "project").project(tensor, mode, as_frame=True, engine=engine)
    return _table_report(table, "residual", out, overwrite, engine)


def _table_report(table: Any, mark: str, out: str | None, overwrite: bool, engine: Any) -> Report:
    from slabwise.engine.settings import open_session
    from slabwise.readers.describing import distinct_names
    from slabwise.readers.exports.tables import csv_text, write_frames

    table = table.reset_index(names=distinct_names([*table.columns, table.index.name])[-1])
    if out is not None:
        with open_session(engine) as workspace:
            written = write_frames([table], out, workspace, overwrite, mark)
        return Report(f"Wrote {written}", {"files": [str(written)]})
    rows = table.to_json(orient="records", double_precision=15, date_format="iso")  # NaN is null
    return Report("".join(csv_text([table])).removesuffix("\n"), {"table": json.loads(rows)})


@click.command()
@_model_argument
@_input_argument
@click.option("--out", required=True, metavar="STORE", help="Write the filled tensor here.")
@_mode_option("A mode whose slices are new to the model.", required=False)
@overwrite_option
@data_command
def impute(path: str, tensor: str, **options: Any) -> Report:
    """Fill the missing cells of INPUT from MODEL."""
    for source in (tensor, path):
        check_outputs(source, None, options["out"], None, options["overwrite"])
    return tensor_report(_loaded(path, "impute").impute(tensor, **options))


@click.command()
@_model_argument
@click.argument("tensor", metavar="STORE")
@click.option("--out", metavar="MODEL", help="Save the new model here. It may be MODEL itself.")
@_mode_option("The mode that has grown. By default the store's slab mode.", required=False)
@click.option("--half-life", type=float, help="Halve a slice's weight with each so many after it.")
@click.option("--n-iter-max", type=int, help="The sweeps over the new slices. By default 3.")
@click.option("--reread", is_flag=True, help="Read the old slices too.")
@overwrite_option
@data_command
def update(path: str, tensor: str, out: str | None, overwrite: bool, **options: Any) -> Report:
    """Bring MODEL up to date with what has been appended to STORE."""
    from slabwise.errors import note

    check_outputs(tensor, None, out, None, overwrite)
    model = _loaded(path, "update").update(tensor, **given(options))
    save_model(model, out, overwrite)
    if out is None:
        note(f"The new model is not saved. To replace the old, add --out {path} --overwrite.")
    return model_report(model)
