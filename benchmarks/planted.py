"""A spread of planted CP problems, made from seeds."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    seed: int
    shape: tuple
    rank: int
    kind: str  # of factors: gaussian, uniform or sparse
    span: float  # the largest weight over the smallest
    cosine: float  # between columns, for Gaussian factors
    noise: float
    gaps: float
    non_negative: bool

    def __str__(self):
        parts = ["×".join(map(str, self.shape)), f"rank {self.rank}", self.kind]
        parts += [f"span {self.span:g}"] * (self.span > 1) + [f"noise {self.noise:g}"]
        parts += [f"cosine {self.cosine:g}"] * (self.cosine > 0)
        parts += [f"gaps {self.gaps:g}"] * (self.gaps > 0) + ["non-negative"] * self.non_negative
        return ", ".join(parts)


def case(seed, cells):
    """A problem of about that many cells."""
    rng = np.random.default_rng([15, seed])
    order = int(rng.choice([3, 3, 3, 4, 5]))
    ratios = rng.uniform(0.7, 1.4, order)
    shape = tuple(np.round(ratios * (cells / ratios.prod()) ** (1 / order)).astype(int).tolist())
    rank = int(rng.choice([3, 4, 5, 8, 10, 15, 20, 30]))
    kind = str(rng.choice(["gaussian", "gaussian", "uniform", "sparse"]))
    span, cosine = float(rng.choice([1, 1, 10, 100])), float(rng.choice([0, 0.5, 0.8, 0.9, 0.95]))
    noise, gaps = float(rng.choice([0, 0.01, 0.1, 0.3])), float(rng.choice([0] * 6 + [0.2, 0.6]))
    bounded = bool(kind != "gaussian" and rng.random() < 0.5)
    return Case(seed, shape, rank, kind, span, cosine * (kind == "gaussian"), noise, gaps, bounded)


def planted(case):
    """The tensor, and the factors that made it."""
    rng, factors = np.random.default_rng([16, case.seed]), []
    for length in case.shape:
        size = length, case.rank
        if case.kind == "gaussian":
            shared = np.sqrt(case.cosine) * rng.standard_normal((length, 1))
            factor = shared + np.sqrt(1 - case.cosine) * rng.standard_normal(size)
        else:
            factor = rng.random(size)
        if case.kind == "sparse":
            factor *= rng.permuted(np.indices(size)[0] < max(length // 4, 2), axis=0)
        factors.append(factor / np.linalg.norm(factor, axis=0))
    factors[0] *= np.geomspace(1, 1 / case.span, case.rank)
    rows = factors[0]
    for factor in factors[1:-1]:
        rows = (rows[:, None] * factor).reshape(-1, case.rank)
    x = (rows @ factors[-1].T).reshape(case.shape)
    size = case.noise * np.linalg.norm(x) / np.sqrt(x.size)
    for part in x:
        part += size * rng.standard_normal(part.shape) if size else 0
        if case.gaps:
            part[rng.random(part.shape) < case.gaps] = np.nan
    return x, factors
