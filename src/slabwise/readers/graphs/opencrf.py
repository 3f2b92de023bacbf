"""OpenCRF text: a line for each node, and a line ``#edge i j type`` for each edge."""

import math
import re
from array import array
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.graphs.graph import Graph
from slabwise.readers.graphs.naming import numbered
from slabwise.readers.graphs.room import check_room
from slabwise.readers.text import open_text, quoted, read_lines

_COMMENT = re.compile(r"\s*#(?!\W*edges?\W+\d)", re.IGNORECASE)
_UNTYPED = "0"
_LINES_A_CHECK = 1024


class _LineError(Exception):
    """What is wrong with a line, and the cure."""


class _Parser:
    def __init__(self) -> None:
        self.labels, self.held_back = array("i"), array("b")
        self.offsets, self.columns, self.values = array("q", [0]), array("i"), array("d")
        self.ends, self.edge_types, self.edge_lines = array("i"), array("i"), array("q")
        self.label_names: dict[str, int] = {"": -1}
        self.feature_names: dict[str, int] = {}
        self.type_names: dict[str, int] = {}
        self.edge_words = 0

    @property
    def n_bytes(self) -> int:
        numbers = 32 * len(self.labels) + 12 * len(self.values) + 32 * len(self.edge_types)
        return numbers + 200 * len(self.feature_names)

    def node(self, words: list[str]) -> None:
        mark, label = words[0][0], words[0][1:]
        if mark not in "+?*" or (mark == "+" and not label) or ":" in label:
            raise _LineError(
                f"{quoted(words[0])} is no label. In OpenCRF text a line starts with +label, "
                "?label, *label or #edge. If this is a table of nodes, give the table of edges too"
            )
        self.labels.append(self.label_names.setdefault(label, len(self.label_names) - 1))
        self.held_back.append(mark != "+" and bool(label))
        for word in words[1:]:
            name, _, text = word.rpartition(":")
            try:
                value = float(text)
            except ValueError:
                value = math.nan
            if not name or not math.isfinite(value):
                raise _LineError(
                    f"{quoted(word)} is no feature. Write name:value, with a finite number"
                )
            self.columns.append(self.feature_names.setdefault(name, len(self.feature_names)))
            self.values.append(value)
        self.offsets.append(len(self.values))

    def edge(self, words: list[str], line: int) -> None:
        try:
            _, first, second, name = words if len(words) != 3 else [*words, _UNTYPED]
            self.ends.extend((int(first) - 1, int(second) - 1))
        except (ValueError, OverflowError):
            raise _LineError(
                f"{quoted(' '.join(words))} is no edge. Write #edge, two node numbers and a type"
            ) from None
        self.edge_words = self.edge_words or len(words)
        if len(words) != self.edge_words:
            raise _LineError("some edges have a type and some have none. Give each a type")
        self.edge_types.append(self.type_names.setdefault(name, len(self.type_names)))
        self.edge_lines.append(line)


def read_opencrf(path: Path, encoding: str | None, workspace: Workspace) -> Graph:
    parser = _Parser()
    with (
        open_text(path, encoding) as file,
        workspace.progress(f"Reading {path.name}", None) as progress,
    ):
        for number, line in enumerate(read_lines(file, path), 1):
            if not number % _LINES_A_CHECK:
                check_room(parser.n_bytes, workspace)
                progress.advance(_LINES_A_CHECK)
            try:
                if not (words := line.split()):
                    continue
                if words[0].lower() == "#edge":
                    parser.edge(words, number)
                elif not _COMMENT.match(line):
                    parser.node(words)
            except _LineError as error:
                raise InputError(f"{path}, line {number}: {error}.") from None
    return _graph(parser, path)


def _graph(parser: _Parser, path: Path) -> Graph:
    if not (n_nodes := len(parser.labels)):
        raise InputError(f"{path} has no nodes. Check the step that made it.")
    edges = np.asarray(parser.ends).reshape(-1, 2)
    if (absent := (edges < 0) | (edges >= n_nodes)).any():
        at = int(absent.argmax())
        raise InputError(
            f"{path}, line {parser.edge_lines[at // 2]}: there is no node {parser.ends[at] + 1}. "
            f"Nodes count from 1 to {n_nodes}, in the order of their lines."
        )
    offsets = np.asarray(parser.offsets, np.int32 if len(parser.values) < 2**31 else np.int64)
    content = (np.asarray(parser.values), np.asarray(parser.columns), offsets)
    features = scipy.sparse.csr_array(content, (n_nodes, len(parser.feature_names)))
    features.sum_duplicates()
    labels, label_names = numbered(parser.labels, pd.Index(list(parser.label_names)[1:]), "label")
    types, type_names = numbered(parser.edge_types, pd.Index(list(parser.type_names)), "type")
    return Graph(
        features,
        labels,
        edges,
        types,
        np.asarray(parser.held_back, bool),
        node_ids=np.arange(1, n_nodes + 1),
        feature_names=list(parser.feature_names),
        label_names=label_names,
        type_names=type_names,
    )
