"""Belief propagation in plain NumPy and in logarithms: the readable twin of ``beliefs``."""

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax


def propagate(
    scores: np.ndarray,
    weights: np.ndarray,
    edges: np.ndarray,
    edge_types: np.ndarray,
    n_rounds: int,
    damping: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The beliefs of nodes, (n, K), and of edges, (m, K, K), in the last round from a cold start.

    ``scores`` is (n, K), with -inf for what a known label rules out. ``weights`` is (types, K, K).
    """
    pair_weights = weights[edge_types]
    messages = np.full((len(edges), 2, scores.shape[1]), 1 / scores.shape[1])
    for _ in range(n_rounds):
        with np.errstate(divide="ignore"):
            logs = np.log(messages)
        pulls = logsumexp(pair_weights[:, None] + logs[:, ::-1, None, :], axis=3)
        totals = scores.copy()
        np.add.at(totals, edges, pulls)
        totals = log_softmax(totals, axis=1)
        messages = damping * messages + (1 - damping) * softmax(totals[edges] - pulls, axis=2)
    joint = logs[:, 0, :, None] + pair_weights + logs[:, 1, None, :]
    return np.exp(totals), softmax(joint, axis=(1, 2))
