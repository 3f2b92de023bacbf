"""A graph from a table of nodes and a table of edges."""

import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import LabelFinder
from slabwise.readers.files.paths import find_files
from slabwise.readers.files.text import quoted
from slabwise.readers.graphs.columns import GraphColumns, edge_columns, listed, node_columns
from slabwise.readers.graphs.gathering import check_room, numbered
from slabwise.readers.graphs.graph import DROP_CURE, MOST_WEIGHT, WEIGHT_CURE, Graph, drops_edges
from slabwise.readers.objects import is_data_frame
from slabwise.readers.options import Options
from slabwise.readers.tables.numbering import Numbering
from slabwise.readers.tables.parts import MISSING_WORDS, Distinct, Part
from slabwise.readers.tables.scanning import Scan
from slabwise.readers.tables.table import open_table

_UNKNOWN = {*MISSING_WORDS, "?"} - {"none"}  # which is as likely a class
_TRUTH = dict.fromkeys(("1", "true", "yes", "test"), True)
_TRUTH |= dict.fromkeys(("0", "false", "no", "train", ""), False)
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))[.,]0")


def read_tables(
    nodes: Any,
    edges: Any,
    given: GraphColumns,
    options: Options,
    unknown_nodes: str,
    workspace: Workspace,
) -> Graph:
    expected = given.given("node", "label", "held_back", "features", "categorical")
    node_parts = _open("nodes", nodes, options, workspace, expected)
    expected = given.given("source", "target", "edge_type", "edge_weight")
    edge_parts = _open("edges", edges, options, workspace, expected)
    columns, names = node_columns(node_parts[0], given), edge_columns(edge_parts[0], given)
    found, n_bytes = _read_nodes(node_parts, columns, workspace)
    where = f"column {quoted(columns.node)} of {node_parts[0].name}"
    finder = _Finder(found["node_ids"], where, drops_edges(unknown_nodes))
    found |= _read_edges(edge_parts, *names, finder, n_bytes, workspace)
    return Graph(**found, unknown_nodes=unknown_nodes)


def _open(name: str, table: Any, options: Options, workspace: Workspace, expected: list) -> list:
    if is_data_frame(table):
        return open_table(table, Options(), workspace)
    if not isinstance(table, str | os.PathLike):
        raise InputError(
            f"{name} must be a path or a DataFrame, not a {type(table).__name__}. For arrays, "
            "use slabwise.Graph."
        )
    return open_table(find_files(table), options, workspace, expected)


class _IdColumn:
    """The cells of a column of ids, gathered run by run."""

    def __init__(self, numbering: Numbering) -> None:
        self._numbering, self._runs = numbering, [np.empty(0, np.int32)]

    def add(self, cells: Distinct) -> np.ndarray:
        numbers, there = np.full(len(cells.codes), -1, np.int32), cells.codes >= 0
        if there.any():
            numbers[there] = self._numbering.number(cells.codes[there], cells.ids)
        self._runs.append(numbers)
        return numbers

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values, sorted, and each cell's position among them, or -1 if empty."""
        numbers = np.concatenate(self._runs)
        if numbers.max(initial=-1) < 0:
            return np.empty(0, object), numbers
        values, positions = self._numbering.finish()
        return values, np.append(positions, -1).astype(np.int32)[numbers]


def _read_nodes(parts: list[Part], names: GraphColumns, workspace: Workspace) -> tuple[dict, int]:
    """Arguments of ``Graph``, and their bytes."""
    marks = listed(names.held_back)
    scan = Scan(
        parts,
        [names.node, *listed(names.label), *marks, *names.categorical],
        names.features,
        text_cure=lambda _: " Or list the column in categorical=, or leave it out with features=.",
        missing_cure="delete the row",
        n_needed_ids=1,
    )
    columns, blocks, n_bytes = list(map(_IdColumn, scan.numberings)), [], 0
    for run in scan:
        before = scan.n_rows - run.n_kept
        numbers, *_ = map(_IdColumn.add, columns, run.ids)
        if (repeats := numbers != np.arange(before, scan.n_rows)).any():
            row = int(repeats.argmax())
            raise InputError(
                f"{run.place(row)}: the id {quoted(run.ids[0].ids[run.ids[0].codes[row]])} in "
                f"column {quoted(names.node)} comes twice. Give each node one row, or name the "
                "column of ids with node= or --node."
            )
        blocks.append(run.numbers)
        n_bytes = 8 * len(scan.names) * scan.n_rows
        check_room(2 * n_bytes + sum(each.n_bytes for each in scan.numberings), workspace)
    scan.finish()
    (ids, order), *rest = (column.finish() for column in columns)
    labels = (ids[:0], np.full(len(order), -1)) if names.label is False else rest.pop(0)
    found = {"node_ids": ids[order], **_labels(*labels, names.unknown, names.label)}
    found["held_back"] = _marks(*rest.pop(0), marks[0]) if marks else None
    return found | _features(np.concatenate(blocks), rest, names), n_bytes


def _texts(values: np.ndarray) -> list[str]:
    """A column of whole numbers with gaps is often saved as 1.0, 2.0 and so on."""
    texts = list(map(str, values))
    return [match[1] if (match := _WHOLE.fullmatch(text)) else text for text in texts]


def _labels(values: np.ndarray, cells: np.ndarray, unknown: Any, column: str) -> dict[str, Any]:
    texts = _texts(values)
    if unknown is not None:
        none = set(texts).intersection(_texts(np.array(listed(unknown), object)))
    else:
        none = {text for text in texts if text.lower() in _UNKNOWN}
        if "-1" in texts and set(texts) - none - {"1", "+1"} != {"-1"}:
            none.add("-1")
        if none:
            note(
                f"Took {', '.join(map(quoted, sorted(none)))} in column {quoted(column)} as no "
                "label. To change that, list such values in unknown= or --unknown."
            )
    codes, distinct = pd.Index([None if text in none else text for text in texts]).factorize()
    labels, label_names = numbered(np.append(codes, -1)[cells], distinct, column)
    return {"labels": labels, "label_names": label_names}


def _marks(values: np.ndarray, cells: np.ndarray, column: str) -> np.ndarray:
    for text in (texts := _texts(values)):
        if text.lower() not in _TRUTH:
            raise InputError(
                f"Column {quoted(column)} marks the held-back labels, but holds {quoted(text)}. "
                "Write 1 and 0, true and false, yes and no, or test and train."
            )
    return np.array([_TRUTH[text.lower()] for text in (*texts, "")])[cells]


def _features(numbers: np.ndarray, categories: list, columns: GraphColumns) -> dict[str, Any]:
    """With categories the matrix is sparse. An empty cell is in none of them."""
    blocks, names = [numbers], list(columns.features)
    for name, (values, cells) in zip(columns.categorical, categories, strict=True):
        rows, shape = np.flatnonzero(cells >= 0), (len(cells), len(values))
        blocks.append(scipy.sparse.csr_array((np.ones(len(rows)), (rows, cells[rows])), shape))
        names += [f"{name}={text}" for text in _texts(values)]
    if categories:
        numbers = scipy.sparse.hstack(list(map(scipy.sparse.csr_array, blocks)), "csr")
    return {"features": numbers, "feature_names": names}


class _Finder:
    """The rows of nodes, by their ids. A number and its text are one id.

    An unknown id is an error, or with ``drop`` has the row -1.
    """

    def __init__(self, ids: np.ndarray, where: str, drop: bool) -> None:
        self._finder, self._where, self._drop = LabelFinder(ids), where, drop
        if (repeats := pd.Index(ids).duplicated()).any():
            twice = ids[repeats][0]
            raise InputError(f"The id {quoted(twice)} comes twice in {where}. Give it one row.")

    def rows(self, cells: Distinct, place: Callable[[int], str]) -> np.ndarray:
        rows = self._finder.find(cells.ids).astype(np.int32)[cells.codes]
        if not self._drop and (rows < 0).any():
            row = int(rows.argmin())
            raise InputError(
                f"{place(row)}: there is no node {quoted(cells.ids[cells.codes[row]])} in "
                f"{self._where}. Add a row for it, or {DROP_CURE}."
            )
        return rows


def _read_edges(
    parts: list[Part],
    names: list[str],
    weight: list[str],
    finder: _Finder,
    n_bytes: int,
    workspace: Workspace,
) -> dict[str, Any]:
    scan = Scan(parts, names, weight, missing_cure="delete the row")
    weights = [np.empty((0, len(weight)))]
    blocks, types = [np.empty((0, 2), np.int32)], _IdColumn(scan.numberings[-1])
    for run in scan:
        blocks.append(np.column_stack([finder.rows(cells, run.place) for cells in run.ids[:2]]))
        for cells in run.ids[2:]:
            types.add(cells)
        if (bad := ((run.numbers < 0) | (run.numbers > MOST_WEIGHT)).any(axis=1)).any():
            row = int(bad.argmax())
            raise InputError(
                f"{run.place(row)}: the weight is {run.numbers[row, 0]:g}. {WEIGHT_CURE}."
            )
        weights.append(np.array(run.numbers))
        check_room(n_bytes + 8 * (len(names) + 2 * len(weight)) * scan.n_rows, workspace)
    values, codes = types.finish()
    found: dict[str, Any] = {"edges": np.concatenate(blocks)}
    if weight:
        found["edge_weights"] = np.concatenate(weights)[:, 0]
    if len(values):
        edge_types, type_names = numbered(codes, pd.Index(values), names[2])
        return found | {"edge_types": edge_types, "type_names": type_names}
    return found
