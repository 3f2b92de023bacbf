"""OpenCRF text: a line for each node, and a line ``#edge i j type [weight]`` for each edge."""

import math
import re
from array import array
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.readers.files.remote import File
from slabwise.readers.files.text import open_text, quoted, read_lines
from slabwise.readers.graphs.gathering import check_room, numbered
from slabwise.readers.graphs.graph import DROP_CURE, MOST_WEIGHT, WEIGHT_CURE, Graph, drops_edges
from slabwise.readers.labels import note_lookalikes
from slabwise.readers.options import Options

_COMMENT = re.compile(r"\s*#(?!\W*edges?\W+\d)", re.IGNORECASE)
_TRIANGLE = re.compile(r"\s*#(triangles?\s*$|\W*triangles?\W+\d+\W+\d)", re.IGNORECASE)
_LIKE_A_FACTOR = re.compile(r"\s*#+\s*[^\W\d]\S*(\s+\d+){2}(\s|$)")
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
        self.weights, self.edge_words = array("d"), 0
        self.doubtful_lines = array("q")

    @property
    def n_bytes(self) -> int:
        numbers = 32 * len(self.labels) + 12 * len(self.values) + 40 * len(self.edge_types)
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
            _, first, second, name = [*words, _UNTYPED][:4] if len(words) <= 5 else words
            self.ends.extend((int(first), int(second)))
            self.weights.extend(map(float, words[4:]))
        except (ValueError, OverflowError):
            raise _LineError(
                f"{quoted(' '.join(words))} is no edge. Write #edge, two node numbers, a type "
                "and perhaps a weight"
            ) from None
        self.edge_words = self.edge_words or len(words)
        if len(words) != self.edge_words:
            what = "type" if 3 in (len(words), self.edge_words) else "weight"
            raise _LineError(f"some edges have a {what} and some have none. Give each a {what}")
        if self.weights and not 0 <= self.weights[-1] <= MOST_WEIGHT:
            raise _LineError(f"the weight is {words[4]}. {WEIGHT_CURE}")
        self.edge_types.append(self.type_names.setdefault(name, len(self.type_names)))
        self.edge_lines.append(line)

    def comment(self, text: str, line: int) -> None:
        if _TRIANGLE.match(text):
            raise _LineError(
                "#triangle joins three nodes in one factor, and this model has only pairs. Write "
                "each triangle as three #edge lines of a type of their own, or delete it"
            )
        if _LIKE_A_FACTOR.match(text):
            self.doubtful_lines.append(line)


def read_opencrf(path: File, options: Options, unknown_nodes: str, workspace: Workspace) -> Graph:
    parser = _Parser()
    with (
        open_text(path, options.encoding) as file,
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
                elif _COMMENT.match(line):
                    parser.comment(line, number)
                else:
                    parser.node(words)
            except _LineError as error:
                raise InputError(f"{path}, line {number}: {error}.") from None
    if not parser.labels:
        raise InputError(f"{path} has no nodes. Check the step that made it.")
    if lines := parser.doubtful_lines:
        note(
            f"{path}: took {len(lines):,} line(s) of a # word and numbers, such as line "
            f"{lines[0]}, as comments. Only #edge joins nodes."
        )
    base = _index_base(parser, options.index_base, path)
    if not drops_edges(unknown_nodes):
        _check_ends(parser, base, path)
    return _graph(parser, base, unknown_nodes)


def _index_base(parser: _Parser, given: Any, path: File) -> int:
    """OpenCRF counts nodes from 1, but one of its versions counts from 0."""
    if given is not None:
        if given not in (0, 1):
            raise InputError(f"index_base must be 0 or 1, but it is {given!r:.60}.")
        return int(given)
    ends = np.asarray(parser.ends)
    if not (ends == 0).any() or (ends == len(parser.labels)).any():
        return 1
    note(
        f"{path}: an edge names node 0, so nodes are counted from 0. If they count from 1, pass "
        "index_base=1 to read_graph, or --index-base 1."
    )
    return 0


def _check_ends(parser: _Parser, base: int, path: File) -> None:
    ends, last = np.asarray(parser.ends), len(parser.labels) - 1 + base
    if (absent := (ends < base) | (ends > last)).any():
        at = int(absent.argmax())
        raise InputError(
            f"{path}, line {parser.edge_lines[at // 2]}: there is no node {ends[at]}. Nodes count "
            f"from {base} to {last}, in the order of their lines. Correct it, name the first "
            f"node's number with index_base= or --index-base, or {DROP_CURE}."
        )


def _graph(parser: _Parser, base: int, unknown_nodes: str) -> Graph:
    n_nodes, edges = len(parser.labels), np.asarray(parser.ends).reshape(-1, 2)
    edges -= base
    offsets = np.asarray(parser.offsets, np.int32 if len(parser.values) < 2**31 else np.int64)
    content = (np.asarray(parser.values), np.asarray(parser.columns), offsets)
    features = scipy.sparse.csr_array(content, (n_nodes, len(parser.feature_names)))
    features.sum_duplicates()
    classes, kinds = list(parser.label_names)[1:], list(parser.type_names)
    note_lookalikes(classes, "label")
    note_lookalikes(kinds, "type")
    labels, label_names = numbered(parser.labels, pd.Index(classes), "label")
    types, type_names = numbered(parser.edge_types, pd.Index(kinds), "type")
    return Graph(
        features,
        labels,
        edges,
        types,
        np.asarray(parser.held_back, bool),
        edge_weights=np.asarray(parser.weights) if parser.weights else None,
        unknown_nodes=unknown_nodes,
        node_ids=np.arange(base, n_nodes + base),
        feature_names=list(parser.feature_names),
        label_names=label_names,
        type_names=type_names,
    )
