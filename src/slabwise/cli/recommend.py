"""``slabwise implicit-als`` and ``slabwise recommend``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.fitting import save_model
from slabwise.cli.options import (
    Report,
    check_outputs,
    data_command,
    decimal_option,
    encoding_option,
    given,
    out_option,
    overwrite_option,
    value_column,
)
from slabwise.cli.reports import model_report
from slabwise.views import label_text

_MEASURES = {"precision": "precision", "recall": "recall", "ndcg": "NDCG"}


@click.command("implicit-als")
@click.argument("ratings")
@click.option("--user", metavar="COLUMN", help="By default the first column.")
@click.option("--item", metavar="COLUMN", help="By default the second.")
@click.option("--value", metavar="COLUMN", help="By default the third, if there is one.")
@click.option("--no-value", is_flag=True, help="Count rows instead.")
@click.option("--rank", type=int, help="The length of a user's or an item's row. By default 64.")
@click.option("--alpha", type=float, help="The confidence in a unit of rating. By default 1.")
@click.option("--l2", type=float, help="The penalty for each rating of a row. By default 0.3.")
@click.option("--n-iter-max", type=int, help="The iterations to run. By default 15.")
@click.option("--solver", metavar="cg|exact", help="By default conjugate gradients.")
@click.option("--dtype", metavar="float32|float64", help="By default float32.")
@click.option("--random-state", type=int, help="The seed of the start. By default 0.")
@encoding_option
@decimal_option
@click.option("--drop-missing", is_flag=True, help="Drop rows that lack an id or the value.")
@click.option("--test", metavar="FILE", help="Measure the model on these ratings.")
@click.option("--n", "-n", default=10, help="The length of the lists that --test measures.")
@click.option("--checkpoint", metavar="PATH", help="Save progress here, and resume from it.")
@out_option
@overwrite_option
@data_command
def implicit_als(
    ratings: str,
    test: str | None,
    n: int,
    out: str | None,
    no_value: bool,
    overwrite: bool,
    **options: Any,
) -> Report:
    """Fit a recommender to RATINGS.

    RATINGS is a table with a row for each rating, or a matrix of users by items.
    """
    from slabwise.methods.recommend.fit import fit_and_test

    check_outputs(ratings, options["checkpoint"], out, None, overwrite)
    options["value"] = value_column(options["value"], no_value)
    options = given(options)
    measures: dict[str, Any] = {}
    if test is None:
        model = sw.implicit_als(ratings, **options)
    else:
        model, measures = fit_and_test(ratings, test, n, **options)
    save_model(model, out, overwrite)
    report = model_report(model)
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


@click.command()
@click.argument("path", metavar="MODEL")
@click.option("--user", "users", metavar="ID", multiple=True, help="A user. May be repeated.")
@click.option("--item", "items", metavar="ID", multiple=True, help="Or each item of a new user.")
@click.option("--similar-items", "like", metavar="ID", help="Or list the items most like this one.")
@click.option("--n", "-n", default=10, help="The length of each list.")
@data_command
def recommend(
    path: str, users: tuple[str, ...], items: tuple[str, ...], like: str | None, n: int, engine: Any
) -> Report:
    """List the best items for a user, by the recommender MODEL."""
    if bool(users) + bool(items) + (like is not None) != 1:
        raise sw.InputError("Give one of --user, --item and --similar-items.")
    model = sw.load_model(path)
    if not isinstance(model, sw.Recommender):
        raise sw.InputError(f"{path} is no recommender. Fit one with slabwise implicit-als.")
    if users:
        frame = model.recommend(users if len(users) > 1 else users[0], n, engine=engine)
    else:
        frame = model.recommend_for(items, n) if items else model.similar_items(like, n)
    fields = {
        name: list(map(label_text, column)) if column.dtype.kind == "M" else column.tolist()
        for name, column in frame.items()
    }
    formats = {"user": label_text, "item": label_text, "score": "{:.4f}".format}
    text = frame.to_string(index=False, formatters=formats) if len(frame) else "No item is left."
    return Report(text, fields)
