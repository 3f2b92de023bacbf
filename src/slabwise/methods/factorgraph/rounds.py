"""A round of propagation on one part, and the sums that it gives."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slabwise.kernels.beliefs import edge_tables, kernels
from slabwise.methods.factorgraph.parts import Part

DAMPING = 0.3
"""The old message's share in the new one."""
CLAMPED, FREE = 0, 1
"""The phases: with the known labels fixed, and with none. Prediction has only the first."""
_NO_LABELS = np.empty(0, np.int32)

Messages = Mapping[int, np.ndarray]
"""For each part that some of a part's ends lead to, (phases, ends, classes) float32."""


class Weights(NamedTuple):
    """``nodes`` is (features, classes). ``edges`` is (types, classes, classes), and symmetric."""

    nodes: np.ndarray
    edges: np.ndarray


class Sums(NamedTuple):
    """What a round adds up over nodes and edges. Prediction fills in only ``totals``."""

    totals: np.ndarray
    """(phases, types, classes): the new messages."""
    pairs: np.ndarray
    """(phases, types, classes, classes): the edges' beliefs, with their ends in any order."""
    features: np.ndarray
    """(features, classes): the features times the free beliefs less the clamped ones."""
    variances: np.ndarray
    """(1, classes): p (1 - p) of the free beliefs."""


class Round:
    """Updates every message of ``part`` once, from those that it ``sent`` and ``received`` last.

    Messages inside the part are overwritten. Those to other parts are new arrays, as the old ones
    may be in use there. With none yet, all are uniform. Each end adds its type's row of
    ``fields``, (phases, types, classes), to its node's scores.
    """

    def __init__(
        self, part: Part, weights: Weights, fields: np.ndarray, sent: Messages, received: Messages
    ) -> None:
        n_phases, n_types, n_classes = fields.shape
        self._part, self._kernels = part, kernels(n_classes)
        self._tables = [edge_tables(weights.edges + field[:, None]) for field in fields]
        self._scores = np.ascontiguousarray(part.features @ weights.nodes)
        if len(loops := part["loops"]):
            np.add.at(self._scores, loops[:, 0], weights.edges.diagonal(0, 1, 2)[loops[:, 1]])
        self._kernels.centre(self._scores)
        self._potentials = np.exp(self._scores)
        if not sent:
            sent = received = {
                other: np.full((n_phases, len(ends), n_classes), 1 / n_classes, np.float32)
                for other, ends in part.runs.items()
            }
        self._old = sent
        self._received = {n: own if n == part.number else received[n] for n, own in sent.items()}
        self.sent = {
            other: own if other == part.number else np.empty_like(own[:n_phases])
            for other, own in sent.items()
        }
        self._totals = np.zeros(fields.shape)
        self._pairs = np.zeros((n_phases, n_types if n_phases > 1 else 0, n_classes, n_classes))
        self.change = 0.0
        self.beliefs = [self._run(phase) for phase in range(n_phases)]

    def _run(self, phase: int) -> np.ndarray:
        part, steps, (n_nodes, n_classes) = self._part, self._kernels, self._scores.shape
        tables, pairs = self._tables[phase], self._pairs[phase]
        products = np.ones((part.n_cells, n_classes))
        beliefs = np.empty(products.shape, np.float32)
        incoming = {
            other: (ends, self._received[other][phase], int(other == part.number), tables)
            for other, ends in part.runs.items()
        }
        for run in incoming.values():
            steps.receive(*run, products)
        labels = part["known"] if phase == CLAMPED else _NO_LABELS
        steps.believe(self._scores, self._potentials, products, part["hubs"], labels, beliefs)
        sums = pairs.reshape(-1, n_classes), self._totals[phase]
        for other, run in incoming.items():
            old, new = self._old[other][phase], self.sent[other][phase]
            counted = part.first_ends[other] if len(pairs) else (0, 0)
            change = steps.reply(*run, beliefs, DAMPING, old, new, counted, *sums)
            self.change = max(self.change, change)
        if len(pairs):
            pairs *= tables.reshape(pairs.shape).mT
            if len(loops := part["loops"]):
                np.add.at(np.einsum("taa->ta", pairs), loops[:, 1], beliefs[loops[:, 0]])
        return beliefs[:n_nodes]

    def sums(self) -> Sums:
        variances = np.zeros((1, self._scores.shape[1]))
        if len(self.beliefs) == 1:
            return Sums(self._totals, self._pairs, variances[:0], variances)
        contrast = self._scores  # no longer needed
        self._kernels.contrast(self.beliefs[FREE], self.beliefs[CLAMPED], contrast, variances)
        return Sums(self._totals, self._pairs, self._part.transposed @ contrast, variances)
