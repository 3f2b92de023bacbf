"""``slabwise implicit-als``, ``slabwise explicit-als`` and ``slabwise recommend``."""

from pathlib import Path
from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    checkpoint_option,
    data_command,
    given,
    model_argument,
    names,
    options_of,
    out_option,
    overwrite_option,
    table_options,
    value_column,
)
from slabwise.cli.outputs import Outputs, write_table
from slabwise.cli.reports import (
    Report,
    files_report,
)
from slabwise.views import label_text

_MEASURES = {"precision": "precision", "recall": "recall", "ndcg": "NDCG"}
_column_options = options_of(
    click.argument("ratings"),
    click.option("--user", metavar="COLUMN", help="By default the one so named, or the first."),
    click.option("--item", metavar="COLUMN", help="By default the one so named, or the second."),
    click.option("--value", metavar="COLUMN", help="By default the one so named, or the third."),
)
_fitting_options = options_of(
    click.option("--dtype", metavar="float32|float64", help="By default float32."),
    click.option("--random-state", type=int, help="The seed of the start. By default 0."),
    click.option("--init", metavar="MODEL", help="Start from this model of older ratings, by id."),
    table_options,
    click.option("--drop-missing", is_flag=True, help="Drop rows that lack an id or the value."),
    click.option("--test", metavar="FILE", help="Measure the model on these ratings."),
    click.option("--n", "-n", default=10, help="The length of the lists that --test measures."),
    checkpoint_option,
    out_option,
    overwrite_option,
    data_command,
)


@click.command("implicit-als")
@_column_options
@click.option("--no-value", is_flag=True, help="Count rows instead.")
@click.option("--rank", type=int, help="The length of a user's or an item's row. By default 64.")
@click.option("--alpha", type=float, help="The confidence in a unit of rating. By default 1.")
@click.option("--l2", type=float, help="The penalty for each rating of a row. By default 0.3.")
@click.option("--n-iter-max", type=int, help="The iterations to run. By default 15.")
@click.option("--solver", metavar="cg|exact", help="By default conjugate gradients.")
@_fitting_options
def implicit_als(value: str | None, no_value: bool, **options: Any) -> Report:
    """Fit a recommender to a log of plays or purchases.

    RATINGS is a table with a row for each rating, or a matrix of users by items.
    """
    return _fitted(False, value=value_column(value, no_value), **options)


@click.command("explicit-als")
@_column_options
@click.option("--rank", type=int, help="The length of a user's or an item's row. By default 30.")
@click.option("--l2", type=float, help="The penalty. By default chosen on held-out ratings.")
@click.option("--n-iter-max", type=int, help="The iterations to run. By default 10.")
@_fitting_options
def explicit_als(**options: Any) -> Report:
    """Fit a recommender that predicts stars.

    RATINGS is a table with a row for each rating, or a matrix of users by items.
    """
    return _fitted(True, **options)


def _fitted(explicit: bool, ratings: str, test: str | None, n: int, **options: Any) -> Report:
    from slabwise.methods.recommend.fit import fit_and_test

    outputs = Outputs.taken_from(options, ratings)
    measures: dict[str, Any] = {}
    if test is None:
        model = (sw.explicit_als if explicit else sw.implicit_als)(ratings, **given(options))
    else:
        model, measures = fit_and_test(ratings, test, n, explicit=explicit, **given(options))
    report = outputs.deliver(model)
    text = report.text + (_measures_text(measures, n) if measures else "")
    return Report(text, report.fields | measures)


def _measures_text(measures: dict[str, Any], n: int) -> str:
    lines = [
        f"\n\nOn {measures['n_pairs']:,} test pairs ({measures['n_skipped']:,} skipped)",
        f"  RMSE: {measures['rmse_before']:.4f} before training, {measures['rmse']:.4f} after",
        f"  {'':<16}{'model':>8}{'most popular':>14}",
    ]
    for name, title in _MEASURES.items():
        ours, baseline = measures[name], measures["most_popular"][name]
        lines.append(f"  {f'{title}@{n}':<16}{ours:8.4f}{baseline:14.4f}")
    return "\n".join(lines)


def _item_ids(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Ids between commas, or ``@FILE`` for a file with an id on each line."""
    from slabwise.readers.files.text import open_text

    ids: list[str] = []
    for text in texts:
        if text.startswith("@"):
            with open_text(Path(text[1:]).expanduser(), None) as file:
                ids += filter(None, map(str.strip, file))
        else:
            ids += names(context, flag, text) or ()
    return ids if texts else None


@click.command()
@model_argument
@click.option("--user", "users", metavar="ID", multiple=True, help="A user. May be repeated.")
@click.option("--all", "everyone", is_flag=True, help="Or every user.")
@click.option("--item", "items", metavar="ID", multiple=True, help="Or each item of a new user.")
@click.option("--value", "values", type=float, multiple=True, help="Their value for each --item.")
@click.option("--similar-items", "like", metavar="ID", help="Or list the items most like this one.")
@click.option("--n", "-n", default=10, help="The length of each list.")
@click.option("--among", metavar="A,B|@FILE", multiple=True, callback=_item_ids, help="Only these.")
@click.option(
    "--exclude", metavar="A,B|@FILE", multiple=True, callback=_item_ids, help="Not these."
)
@click.option("--unknown", metavar="error|popular", default="error", help="For an unknown --user.")
@click.option("--out", metavar="FILE", help="Write the lists here, as Parquet or CSV.")
@overwrite_option
@data_command
def recommend(
    path: str,
    users: tuple[str, ...],
    everyone: bool,
    items: tuple[str, ...],
    values: tuple[float, ...],
    like: str | None,
    unknown: str,
    out: str | None,
    overwrite: bool,
    engine: Any,
    **options: Any,
) -> Report:
    """List the best items for a user, by the recommender MODEL."""
    if bool(users) + everyone + bool(items) + (like is not None) != 1:
        raise sw.InputError("Give one of --user, --all, --item and --similar-items.")
    if values and not len(values) == len(items) == len(set(items)):
        raise sw.InputError("Give each --item once, and one --value for each.")
    model = sw.load_model(path)
    if not isinstance(model, sw.Recommender):
        raise sw.InputError(f"{path} is no recommender. Fit one with slabwise implicit-als.")
    if everyone:
        lists: Any = model.recommend_all(out=out, overwrite=overwrite, engine=engine, **options)
    elif users:
        wanted = users if len(users) > 1 else users[0]
        lists = model.recommend(wanted, unknown=unknown, engine=engine, **options)
    elif items:
        rated = dict(zip(items, values, strict=True)) if values else items
        lists = model.recommend_for(rated, **options)
    else:
        lists = model.similar_items(like, **options)
    if out is None:
        return _lists_report(lists)
    if not everyone:
        write_table(lists, out, overwrite, engine)
    return files_report(out)


def _lists_report(frame: Any) -> Report:
    fields = {
        name: list(map(label_text, column)) if column.dtype.kind == "M" else column.tolist()
        for name, column in frame.items()
    }
    formats = {"user": label_text, "item": label_text, "score": "{:.4f}".format}
    text = frame.to_string(index=False, formatters=formats) if len(frame) else "No item is left."
    return Report(text, fields)
