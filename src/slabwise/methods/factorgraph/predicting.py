"""A model's labels for the nodes of a file, whose columns are read as the model knows them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from slabwise.engine.settings import Engine
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.methods.predictions import KeepingScan, Predicted
from slabwise.readers.files.paths import find_files
from slabwise.readers.graphs.columns import usual_column
from slabwise.readers.graphs.reading import read_graph
from slabwise.readers.options import Options
from slabwise.readers.tables.parts import Part
from slabwise.readers.tables.table import open_table


def node_predictions(
    model: Any,
    nodes: str,
    workspace: Workspace,
    engine: Engine | None,
    keep: Sequence[str] = (),
    **options: Any,
) -> Predicted:
    """``options`` are those of `read_graph`."""
    kept: dict[str, Any] = {}
    if "edges" in options:
        text: dict[str, Any] = {n: options.get(n) for n in ("encoding", "decimal", "sep", "header")}
        named = [options[role] for role in ("node", "label") if role in options]
        parts = open_table(find_files(nodes), Options(**text), workspace, [*named, *keep])
        options = _known_columns(model, parts[0], options) | options
        if keep:
            scan = KeepingScan(parts, keep, keep[:1], (), n_needed_ids=0)
            runs = [pd.DataFrame(cells) for _, cells in scan]
            kept = dict(pd.concat(runs, ignore_index=True).items())
    elif keep:
        raise InputError("--keep is for a table of nodes. Give --edges too, or leave it out.")
    graph = read_graph(nodes, **options, engine=engine)
    kept["node"] = range(graph.n_nodes) if graph.node_ids is None else graph.node_ids
    return Predicted(kept, model.predict_marginals(graph, engine=engine), model.classes.tolist())


def _known_columns(model: Any, part: Part, given: dict[str, Any]) -> dict[str, Any]:
    """The model's features, if the table has them all, and no labels if it seems to have none."""
    names, found = list(map(str, model.node_weights.index)), dict[str, Any]()
    features = set(names).intersection(part.columns)
    dummies = [name for name in names if name not in features]
    categorical = [c for c in part.columns if any(name.startswith(f"{c}=") for name in dummies)]
    starts = tuple(f"{name}=" for name in categorical)
    if not given.keys() & {"features", "categorical"} and all(
        name.startswith(starts) for name in dummies
    ):
        found["features"] = [name for name in part.columns if name in features]
        found["categorical"] = categorical
    taken = [*features, *categorical]
    is_last = not part.has_header and part.columns[-1] not in taken
    if "label" not in given and not is_last and usual_column(part, "label", taken) is None:
        note(f"{part.name} has no column of labels. If some are known, name theirs with --label.")
        found["label"] = False
    return found
