"""Learning: one round of propagation in each phase, then one step of the weights, and again.

The loss is ``log Z(free) - log Z(clamped) + l2 ‖θ‖² / 2``, where θ is the node weights and the
upper triangle of each type's edge weights. Messages lag behind the weights, so there is no loss to
search a line on. Steps are scaled by the curvature instead, and judged by the gradient alone.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.progress import Progress
from slabwise.errors import InputError
from slabwise.methods.factorgraph.curvature import Curvature
from slabwise.methods.factorgraph.parts import Network
from slabwise.methods.factorgraph.passes import Rounds, Shape
from slabwise.methods.factorgraph.rounds import CLAMPED, FREE, Sums, Weights
from slabwise.methods.factorgraph.steering import Steering

# Steps are in units of the step that would be right if nodes did not affect each other.
_RATE, _MOMENTUM = 0.1, 0.97
_LEAD = 0.7  # the next round runs this far ahead of the weights, which damps their swings
_MEMORY = 0.9  # how slowly an estimate of curvature falls
_PACE = 0.05  # of the steering's target
_MOST_GAIN = 8
_RUN = 1 << 16


class Learnt(NamedTuple):
    weights: Weights
    shares: np.ndarray
    """The mean clamped message of each edge type."""
    history: list[float]


def learn(
    rounds: Rounds, descent: "Descent", n_iter_max: int, tol: float, progress: Progress
) -> Learnt:
    weights, history = descent.weights(), []
    steering = Steering(np.full((2, *weights.edges.shape[:2]), 1 / weights.edges.shape[2]))
    for count in range(1, n_iter_max + 1):
        weights = descent.weights()
        sums, _ = rounds.run(weights, steering.fields(weights), descent.bounds)
        steering.follow(sums.totals, max(_PACE, 1 / count))
        history.append(descent.step(sums))
        progress.show(f"step {count}, gradient {history[-1]:.1e}")
        progress.advance(1)
        if has_converged(history, tol):
            break
    return Learnt(weights, steering.shares[CLAMPED], history)


def has_converged(history: list[float], tol: float) -> bool:
    """Known labels take a few rounds to reach the edges, and a swing may pass through zero."""
    return len(history) >= 3 and max(history[-3:]) < tol


def gradient_of(sums: Sums, weights: Weights, l2: float) -> Weights:
    """Both entries of a pair of classes hold the derivative by their one weight."""
    edges = _unordered(sums.pairs[FREE] - sums.pairs[CLAMPED])
    return Weights(sums.features + l2 * weights.nodes, edges + l2 * weights.edges)


def _unordered(pairs: np.ndarray) -> np.ndarray:
    return pairs + pairs.mT * (1 - np.eye(pairs.shape[-1]))


class Descent:
    """Steps with momentum. Weights are held as one matrix: the nodes' rows, then the edges'."""

    def __init__(self, network: Network, shape: Shape, l2: float) -> None:
        self._shape, self._l2 = shape, l2
        with np.errstate(over="ignore", invalid="ignore"):
            self._curvature = Curvature(network.features, l2)
        if not np.isfinite(self._curvature.squares).all():
            raise InputError("The features are so large that their squares overflow. Rescale them.")
        self.bounds = np.sqrt(len(network.known) * self._curvature.squares)[:, None]
        self._n_known = np.count_nonzero(network.known >= 0)
        self._n_edges, self._crowding = _edge_counts(network, shape.n_types)
        size = (shape.n_features + shape.n_types * shape.n_classes, shape.n_classes)
        self._base, self._velocity, self._direction, self._gradient = np.zeros((4, *size))
        self._variance, self._pairs, self._caution = 0.0, np.zeros(1), 1.0
        self._gain = 1.0

    def weights(self) -> Weights:
        """Those for the next round."""
        nodes, edges = self._split(self._base - _LEAD * self._caution * self._direction)
        # Only the penalty cares about a constant in a type's weights, and it wants this one.
        upper = np.triu_indices(self._shape.n_classes)
        return Weights(nodes, edges - edges[:, *upper].mean(axis=1)[:, None, None])

    def step(self, sums: Sums) -> float:
        """Move on from a round at ``weights()``, and return the size of its gradient."""
        parts = gradient_of(sums, self.weights(), self._l2)
        self._adapt_gain(parts.edges)
        gradient, direction = self._join(parts), self._join(self._scaled(parts, sums))
        if np.vdot(self._velocity, gradient) < 0:  # uphill
            self._velocity /= 2
        now, before = np.vdot(direction, gradient), np.vdot(self._direction, self._gradient)
        swings = np.vdot(direction, self._gradient) < -0.3 * math.sqrt(abs(now * before))
        self._caution = 0.8 * self._caution if swings else min(1.01 * self._caution, 1)
        self._velocity = _MOMENTUM * self._velocity + _RATE * self._caution * direction
        self._base -= self._velocity
        self._direction, self._gradient = direction, gradient
        return self._size(parts)

    def _adapt_gain(self, gradient: np.ndarray) -> None:
        """Strong edges are far less stiff than their counts say, so a steady drift speeds up."""
        velocity = self._split(self._velocity).edges
        norms = np.linalg.norm(velocity) * np.linalg.norm(gradient)
        steady = np.vdot(velocity, gradient) > 0.7 * norms
        self._gain = min(max(self._gain * (1.02 if steady else 0.9), 1), _MOST_GAIN)

    def _scaled(self, gradient: Weights, sums: Sums) -> Weights:
        """The gradient over the curvature. A node's edges move it together, so count more."""
        k, n_nodes = self._shape.n_classes, self._shape.n_nodes
        variance = max(sums.variances.max() / n_nodes * k / (k - 1), 0.01)
        self._variance = _falling(self._variance, variance)
        self._pairs = _falling(self._pairs, _unordered(sums.pairs.mean(axis=0)))
        rounded = 1.1 ** math.ceil(math.log(self._variance, 1.1))
        nodes = self._curvature.solve(rounded, gradient.nodes)
        stiffness = self._pairs * (1 + self._crowding * self._variance) + max(self._l2, 0.1)
        edges = self._gain * gradient.edges / stiffness
        return Weights(nodes - nodes.mean(axis=1, keepdims=True), edges)

    def _size(self, gradient: Weights) -> float:
        """The norm of the gradient for each known label, in units where features have norm 1."""
        nodes = np.vdot(gradient.nodes, self._curvature.solve(1.0, gradient.nodes))
        edges = gradient.edges**2 / (self._n_edges / self._shape.n_classes + max(self._l2, 0.1))
        return math.sqrt(max(nodes + edges.sum(), 0) / self._n_known)

    def _split(self, matrix: np.ndarray) -> Weights:
        n_features, k = self._shape.n_features, self._shape.n_classes
        return Weights(matrix[:n_features], matrix[n_features:].reshape(-1, k, k))

    def _join(self, weights: Weights) -> np.ndarray:
        return np.vstack([weights.nodes, weights.edges.reshape(-1, self._shape.n_classes)])


def _falling(old: Any, new: Any) -> Any:
    return np.maximum(new, _MEMORY * old + (1 - _MEMORY) * new)


def _edge_counts(network: Network, n_types: int) -> tuple[np.ndarray, np.ndarray]:
    """For each type, its edges, and the mean degree of the nodes at their ends."""
    degrees = np.zeros(len(network.known), np.int64)
    np.add.at(degrees, network.edges, 1)
    counts, sums = np.zeros((2, n_types))
    for start in range(0, len(network.edges), _RUN):
        edges, types = network.edges[start : start + _RUN], network.edge_types[start : start + _RUN]
        counts += np.bincount(types, minlength=n_types)
        sums += np.bincount(types, degrees[edges].mean(axis=1), n_types)
    return counts[:, None, None], (sums / counts.clip(1))[:, None, None]
