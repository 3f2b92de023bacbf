"""``slabwise factor-graph``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    data_command,
    given,
    names,
    options_of,
    out_option,
    overwrite_option,
    table_options,
)
from slabwise.cli.outputs import Outputs
from slabwise.cli.reports import (
    Report,
    model_report,
)

_FITTING = (
    "fit_intercept",
    "parts",
    "partition",
    "cut_edges",
    "l2",
    "n_iter_max",
    "tol",
    "random_state",
)
_HEADER = '"node","label","p_'
graph_options = options_of(
    click.option("--edges", metavar="TABLE", help="The table of edges, beside one of nodes."),
    click.option("--node", metavar="COLUMN", help="The nodes' ids. By default id, or the first."),
    click.option("--label", metavar="COLUMN", help="Their labels. By default label or class."),
    click.option(
        "--features", metavar="A,B,C", callback=names, help="By default all other columns."
    ),
    click.option(
        "--categorical", metavar="A,B", callback=names, help="Features that are categories."
    ),
    click.option("--source", metavar="COLUMN", help="One end of an edge. By default the first."),
    click.option("--target", metavar="COLUMN", help="The other end. By default the second."),
    click.option("--edge-type", metavar="COLUMN", help="By default type, if there is one."),
    click.option("--edge-weight", metavar="COLUMN", help="By default every edge has the weight 1."),
    click.option(
        "--unknown-nodes", metavar="error|drop", help="What to do with an edge to no node."
    ),
    click.option(
        "--index-base", type=int, metavar="0|1", help="The first node's number in OpenCRF text."
    ),
)


@click.command("factor-graph")
@click.argument("file")
@graph_options
@click.option("--held-back", metavar="COLUMN", help="True where a label is only for scoring.")
@click.option("--unknown", metavar="A,B", callback=names, help="Labels that stand for none.")
@table_options
@click.option("--fit-intercept/--no-fit-intercept", default=None, help="By default one is fitted.")
@click.option("--parts", type=int, help="The parts to cut the graph into. By default, by its size.")
@click.option("--partition", metavar="metis|random", help="How to cut it. By default METIS.")
@click.option("--cut-edges", metavar="exchange|drop", help="By default messages cross the cut.")
@click.option("--l2", type=float, help="The penalty on the weights. By default 1.")
@click.option("--n-iter-max", type=int, help="The most steps to take. By default 1000.")
@click.option("--tol", type=float, help="Stop when the gradient is smaller. By default 1e-4.")
@click.option("--random-state", type=int, help="The seed of the partition. By default 0.")
@click.option("--predictions", metavar="CSV", help="Write each node's label and probabilities.")
@out_option
@overwrite_option
@data_command
def factor_graph(file: str, predictions: str | None, engine: Any, **options: Any) -> Report:
    """Learn from the known labels of a network, and label its other nodes.

    FILE is OpenCRF text or, with --edges, a table with a row for each node.
    """
    from slabwise.readers.exports.tables import check_csv_path, write_csv

    outputs = Outputs.taken_from(options, file)
    if predictions is not None:
        check_csv_path(predictions, _HEADER, outputs.overwrite)
    options = given(options)
    settings = {name: options.pop(name) for name in _FITTING if name in options}
    graph = sw.read_graph(file, **options, engine=engine) if options else file
    model = sw.fit_factor_graph(graph, **settings, engine=engine)
    outputs.save(model)
    if predictions is not None:
        with outputs.keeping(model):
            write_csv(model.to_frame(), predictions, _HEADER, outputs.overwrite)
    return model_report(model)
