"""Learning: one round of propagation in each phase, then one step of the weights, and again.

The loss is ``log Z(free) - log Z(clamped) + l2 ‖θ‖² / 2``, where θ is the node weights but for the
intercept, and the upper triangle of each type's edge weights. Messages lag behind the weights, so
there is no loss to search a line on. Steps are scaled by the curvature instead, and judged by the
gradient alone.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from slabwise.engine.progress import Progress
from slabwise.errors import InputError
from slabwise.methods.factorgraph.labelling import Steering
from slabwise.methods.factorgraph.parts import Network
from slabwise.methods.factorgraph.rounds import (
    CLAMPED,
    FREE,
    GraphSizes,
    Rounds,
    RoundSums,
    Weights,
)

# Steps are in units of the step that would be right if nodes did not affect each other.
_RATE, _MOMENTUM = 0.1, 0.97
_LEAD = 0.7  # the next round runs this far ahead of the weights, which damps their swings
_MEMORY = 0.9  # how slowly an estimate of curvature falls
_PACE = 0.05  # of the steering's target
_MOST_GAIN = 8
_MOST_EXACT = 1024
_N_DIRECTIONS = 16
_RUN_CELLS = 1 << 19
_JITTER = 1e-12  # of the diagonal, for features that repeat each other when l2 is 0


class Learnt(NamedTuple):
    weights: Weights
    shares: np.ndarray
    """The mean clamped message of each edge type."""
    history: list[float]


def learn(
    rounds: Rounds, descent: "Descent", n_iter_max: int, tol: float, progress: Progress
) -> Learnt:
    weights, history = descent.weights(), []
    uniform = np.full((2, *weights.edges.shape[:2]), 1 / weights.edges.shape[2])
    steering = Steering(uniform, rounds.typical)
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


def gradient_of(sums: RoundSums, weights: Weights, node_l2: Any, l2: float) -> Weights:
    """Both entries of a pair of classes hold the derivative by their one weight."""
    edges = _unordered(sums.pairs[FREE] - sums.pairs[CLAMPED])
    return Weights(sums.features + node_l2 * weights.nodes, edges + l2 * weights.edges)


def _unordered(pairs: np.ndarray) -> np.ndarray:
    return pairs + pairs.mT * (1 - np.eye(pairs.shape[-1]))


class Descent:
    """Steps with momentum. Weights are held as one matrix: the nodes' rows, then the edges'."""

    def __init__(self, network: Network, shape: GraphSizes, l2: float) -> None:
        self._shape, self._l2 = shape, l2
        self._node_l2 = l2 * (np.arange(shape.n_features) < network.features.shape[1])[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            self._curvature = FeatureGram(network, self._node_l2)
        if not np.isfinite(self._curvature.squares).all():
            raise InputError("The features are so large that their squares overflow. Rescale them.")
        self.bounds = np.sqrt(len(network.known) * self._curvature.squares)[:, None]
        self._n_known = np.count_nonzero(network.known >= 0)
        self._typical, self._n_edges, self._crowding = _edge_counts(network, shape.n_types)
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

    def step(self, sums: RoundSums) -> float:
        """Move on from a round at ``weights()``, and return the size of its gradient."""
        parts = gradient_of(sums, self.weights(), self._node_l2, self._l2)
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

    def _scaled(self, gradient: Weights, sums: RoundSums) -> Weights:
        """The gradient over the curvature. A node's edges move it together, so count more."""
        k, n_nodes = self._shape.n_classes, self._shape.n_nodes
        variance = max(sums.variances.max() / n_nodes * k / (k - 1), 0.01)
        self._variance = _falling(self._variance, variance)
        self._pairs = _falling(self._pairs, _unordered(sums.pairs.mean(axis=0)))
        rounded = 1.1 ** math.ceil(math.log(self._variance, 1.1))
        nodes = self._curvature.solve(rounded, gradient.nodes)
        stiffness = self._pairs * self._typical * (1 + self._crowding * self._variance)
        stiffness += max(self._l2, 0.1)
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


def _edge_counts(network: Network, n_types: int) -> np.ndarray:
    """For each type: its typical strength, its squared strengths' sum, and its ends' mean degree.

    In a degree, and in the mean, an edge of its type's typical strength counts as one.
    """
    typical, degrees = network.typical_strengths(n_types), np.zeros(len(network.known))
    for edges, types, strengths in network.edge_runs():
        np.add.at(degrees, edges.ravel(), np.repeat(strengths / typical[types], 2))
    counts, sums = np.zeros((2, n_types))
    for edges, types, strengths in network.edge_runs():
        shares = strengths / typical[types]
        counts += np.bincount(types, shares, n_types)
        sums += np.bincount(types, shares * degrees[edges].mean(axis=1), n_types)
    return np.array([typical, counts * typical**2, sums / counts.clip(1)])[:, :, None, None]


def curvature_bytes(n_features: int) -> int:
    width = 6 * n_features if n_features <= _MOST_EXACT else 6 * _N_DIRECTIONS
    return 8 * n_features * width + 24 * _RUN_CELLS


class FeatureGram:
    """Solves with ``scale * X'X + diag(l2)``, which puts features of any size on one footing.

    With many features, X'X is its strongest few directions and a diagonal above the rest.
    """

    def __init__(self, network: Network, l2: np.ndarray) -> None:
        self._l2, self._exact = l2, network.n_features <= _MOST_EXACT
        self._factors: dict[float, Any] = {}
        self.squares = sum(np.asarray((run * run).sum(axis=0)) for run in _runs(network))
        self._norms = np.sqrt(np.where(self.squares > 0, self.squares, 1))[:, None]
        if self._exact:
            grams = (run.T @ run for run in _runs(network))
            self._gram = sum(
                each if isinstance(each, np.ndarray) else each.toarray() for each in grams
            )
            self._gram /= self._norms * self._norms.T
        else:
            self._rest, self._directions = _strongest(network, self._norms)

    def solve(self, scale: float, right: np.ndarray) -> np.ndarray:
        """``scale`` should take few values, as each is factorised."""
        if not len(right):
            return right
        if scale not in self._factors:
            kept = {1.0: self._factors[1.0]} if 1.0 in self._factors else {}
            self._factors = kept | {scale: self._factorise(scale)}
        diagonal, factor = self._factors[scale]
        right = right / self._norms
        if self._exact:
            return scipy.linalg.cho_solve(factor, right, check_finite=False) / self._norms
        inner = scipy.linalg.cho_solve(factor, self._directions.T @ (right / diagonal))
        return (right - self._directions @ inner) / (diagonal * self._norms)  # Woodbury's identity

    def _factorise(self, scale: float) -> tuple[np.ndarray, Any]:
        diagonal = self._l2 / self._norms**2 + _JITTER
        if self._exact:
            return diagonal, scipy.linalg.cho_factor(scale * self._gram + np.diag(diagonal[:, 0]))
        diagonal += scale * self._rest
        inner = np.eye(_N_DIRECTIONS) / scale + self._directions.T @ (self._directions / diagonal)
        return diagonal, scipy.linalg.cho_factor(inner)


def _runs(network: Network) -> Iterator[Any]:
    """The features' rows, a few at a time."""
    n_nodes = len(network.known)
    step = max(
        _RUN_CELLS * n_nodes // max(network.features.size + network.intercept * n_nodes, 1), 1
    )
    return (network.feature_rows(slice(at, at + step)) for at in range(0, n_nodes, step))


def _strongest(network: Network, norms: np.ndarray) -> tuple[float, np.ndarray]:
    """For columns of norm 1, a number r and a matrix W such that X'X is about ``r I + W W'``."""
    basis = np.random.default_rng(0).standard_normal((len(norms), _N_DIRECTIONS))
    for _ in range(6):
        basis = np.linalg.qr(basis)[0]
        scaled, before = basis / norms, basis
        basis = sum(run.T @ (run @ scaled) for run in _runs(network)) / norms
    values, rotation = np.linalg.eigh(before.T @ basis)
    rest = max(values[0], 1)
    return rest, before @ rotation * np.sqrt((values - rest).clip(0))
