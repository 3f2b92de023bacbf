"""``slabwise predict``, for every kind of model that can."""

import math
from collections.abc import Iterator
from typing import Any

import click

import slabwise as sw
from slabwise.cli.factorgraph import graph_options
from slabwise.cli.options import (
    data_command,
    given,
    model_argument,
    names,
    out_table_option,
    overwrite_option,
    table_options,
)
from slabwise.cli.reports import (
    Report,
    files_report,
)

_TEXT = ("encoding", "decimal", "sep", "header")
_ROWS = ("keep", "unknown", "drop_missing")
_GRAPH = (
    *("edges", "node", "label", "features", "categorical"),
    *("source", "target", "edge_type", "edge_weight", "unknown_nodes", "index_base"),
)


@click.command()
@model_argument
@click.argument("table")
@out_table_option
@click.option(
    "--keep", metavar="A,B", callback=names, help="Columns, such as an id, to carry through."
)
@click.option(
    "--unknown",
    metavar="error|nan|base|zero",
    help="For a label or category that the model has not seen: stop (the default), give no "
    "prediction, take a regression's first category, or give a recommender's id a row of zeros.",
)
@click.option(
    "--drop-missing/--no-drop-missing",
    default=None,
    help="Give a row with a missing cell no prediction, or stop. By default, as in the fit.",
)
@click.option(
    "--modes", metavar="A,B,C", callback=names, help="Each mode's column, if not named for it."
)
@graph_options
@table_options
@overwrite_option
@data_command
def predict(
    path: str, table: str, out: str | None, overwrite: bool, engine: Any, **options: Any
) -> Report:
    """Give what MODEL predicts for each row of TABLE.

    For a regression, TABLE has the features. For CP, Tucker or a tensor train, it has a column
    for each mode, of labels or else of indices from 0. For a recommender, it has users and items.
    For a factor graph, it is OpenCRF text or, with --edges, a table of nodes.
    """
    from slabwise.engine.settings import open_session
    from slabwise.methods.predictions import delivered

    model = sw.load_model(path)
    with open_session(engine) as session:
        runs = _runs(model, path, table, given(options), engine, session)
        if out is not None:
            return files_report(delivered(runs, True, out, overwrite, session))
        if click.get_current_context().params["as_json"]:
            return Report("", _json_fields(delivered(runs, True, None, False, session)))
        return Report(_print_all_but_the_end(runs), {})


def _runs(
    model: Any, path: str, table: str, options: dict[str, Any], engine: Any, session: Any
) -> Iterator[Any]:
    from slabwise.methods.predictions import cell_predictions
    from slabwise.readers.options import Options

    def take(kind: str, *known: str) -> None:
        for name in options.keys() - {*known, *_TEXT}:
            flag = name.replace("_", "-")
            raise sw.InputError(f"--{flag} does not apply to {kind}. Leave it out.")

    if isinstance(model, sw.FactorGraphModel):
        from slabwise.methods.factorgraph.predicting import node_predictions

        take("a factor graph", "keep", *_GRAPH)
        return iter([node_predictions(model, table, session, engine, **options)])
    if isinstance(model, sw.Recommender):
        take("a recommender", "modes", *_ROWS)
        return _scored_pairs(model, table, session, **options)
    text = Options(**{name: options.pop(name) for name in _TEXT if name in options})
    if isinstance(model, sw.Regression):
        take("a regression", *_ROWS)
        return model._predictions(table, text, session, **options)
    if not hasattr(model, "predict"):
        raise sw.InputError(f"{path} holds a {type(model).__name__}, which predicts no cells.")
    take("a model of a tensor", "modes", *_ROWS)
    return cell_predictions(model, table, text, session, **options)


def _scored_pairs(
    model: Any, table: str, session: Any, modes: list[str] | None = None, **options: Any
) -> Iterator[Any]:
    from slabwise.methods.recommend.scoring import pair_predictions

    if modes is not None:
        if len(modes) != 2:
            raise sw.InputError("--modes must name two columns: of the users, and of the items.")
        options["user"], options["item"] = modes
    options.setdefault("keep", ())
    return pair_predictions(model, table, session, **options)


def _json_fields(frame: Any) -> dict[str, Any]:
    """A gap is null. The columns beside the predictions go under ``columns``."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        return value if isinstance(value, int | None) else str(value)

    columns = {
        name: list(map(cell, column.astype(object).where(column.notna(), None).tolist()))
        for name, column in frame.items()
    }
    fields = {"n_rows": len(frame), "predictions": columns.pop("prediction")}
    return fields | ({"columns": columns} if columns else {})


def _print_all_but_the_end(runs: Iterator[Any]) -> str:
    """Print the predictions as they come, but hold some back: a short table's fault prints none."""
    from slabwise.readers.exports.tables import csv_text

    held = ""
    for text in csv_text(run.to_frame() for run in runs):
        if len(held) > 1 << 16:
            click.echo(held, nl=False)
            held = ""
        held += text
    return held.removesuffix("\n")
