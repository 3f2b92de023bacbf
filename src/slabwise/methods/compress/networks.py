"""The arrays of a Tucker model and of a tensor train, and the cells that they stand for."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.chains import along, chain, cheapest_order, unfolded
from slabwise.methods.compress.cores import hosvd
from slabwise.methods.compress.corners import frontier
from slabwise.methods.compress.unfoldings import parts_of, tails_of

_CORE_TILE = 1 << 22
_ENTRY_CELLS = 1 << 17  # of the rows that are gathered for a run of entries


def _runs(indices: Sequence[np.ndarray], width: int) -> Iterator[list[np.ndarray]]:
    step = max(_ENTRY_CELLS // width, 1)
    return ([own[n : n + step] for own in indices] for n in range(0, len(indices[0]), step))


class Tucker(NamedTuple):
    """A `TensorNetwork`: a core, perhaps mapped from a file, times a factor along each axis."""

    core: np.ndarray
    factors: list[np.ndarray]

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self.factors, self.core]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    def cells(self, box: Sequence[slice]) -> np.ndarray:
        rows, total = [f[side].T for f, side in zip(self.factors, box, strict=True)], None
        for part, cells in parts_of(self.core, _CORE_TILE):
            own = [matrix[side] for matrix, side in zip(rows, part, strict=True)]
            for axis in cheapest_order(cells.shape, {n: m.shape[1] for n, m in enumerate(own)}):
                cells = along(cells, own[axis].astype(float), axis, tuned=False)
            total = cells if total is None else np.add(total, cells, out=total)
        assert total is not None
        return total

    def entries(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        flat, values = self.core.reshape(len(self.core), -1).astype(float, copy=False), []
        for first, *others in _runs(indices, flat.shape[1]):
            rows = self.factors[0][first] @ flat
            for factor, own in zip(self.factors[1:], others, strict=True):
                rows = np.einsum(
                    "ea,eab->eb", factor[own], rows.reshape(len(own), len(factor.T), -1)
                )
            values.append(rows[:, 0])
        return np.concatenate(values)

    def grams(self) -> list[np.ndarray]:
        return [factor.T.astype(float) @ factor for factor in self.factors]

    def curvature(self, axis: int, grams: Sequence[np.ndarray]) -> np.ndarray:
        """The Gram matrix of what a row of that axis's factor multiplies."""
        weighted = chain(self.core, {n: gram for n, gram in enumerate(grams) if n != axis})
        return unfolded(weighted, axis) @ unfolded(self.core, axis).T

    def slice_energies(self, mode: int, unit: float) -> np.ndarray:
        scaled, factor = Tucker(self.core / np.float64(unit), self.factors), self.factors[mode]
        return np.einsum("ia,ia->i", factor @ scaled.curvature(mode, self.grams()), factor)

    def orthonormal(self, ranks: Sequence[int] | None = None) -> "Tucker":
        """The same tensor in its singular vectors, or in the leading ``ranks`` of them."""
        bases, triangles = zip(*map(np.linalg.qr, self.factors), strict=True)
        core = chain(self.core, [triangle.T for triangle in triangles])
        turns = hosvd(core / (np.abs(core).max() or 1), ranks or core.shape)
        return Tucker(chain(core, turns), [a @ b for a, b in zip(bases, turns, strict=True)])

    def smaller(self) -> tuple[np.ndarray, np.ndarray]:
        is_turned = all(np.allclose(gram, np.eye(len(gram)), atol=1e-4) for gram in self.grams())
        return frontier((self if is_turned else self.orthonormal()).core, self.shape)


class Train(NamedTuple):
    """A `TensorNetwork`: a cell is the product of one matrix from each of ``arrays``."""

    arrays: list[np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(core.shape[1] for core in self.arrays)

    def cells(self, box: Sequence[slice]) -> np.ndarray:
        """The smallest product of two neighbours first, so that none outgrows the region."""
        parts = [core[:, own].astype(float) for core, own in zip(self.arrays, box, strict=True)]
        shape = [part.shape[1] for part in parts]
        while len(parts) > 1:
            sizes = [a[..., 0].size * b[0].size for a, b in itertools.pairwise(parts)]
            n = sizes.index(min(sizes))
            a, b = parts[n : n + 2]
            parts[n : n + 2] = [np.tensordot(a, b, 1).reshape(len(a), -1, b.shape[2])]
        return parts[0].reshape(shape)

    def entries(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        values = []
        for run in _runs(indices, max(core[:, 0].size for core in self.arrays)):
            rows = np.ones((len(run[0]), 1))
            for core, own in zip(self.arrays, run, strict=True):
                rows = np.einsum("ea,aeb->eb", rows, core[:, own])
            values.append(rows[:, 0])
        return np.concatenate(values)

    def slice_energies(self, mode: int, unit: float) -> np.ndarray:
        left = _triangles(self.arrays[:mode])[-1]
        right = _triangles([core.T for core in self.arrays[:mode:-1]])[-1]
        slices = left @ self.arrays[mode].transpose(1, 0, 2) @ right.T
        return np.square(slices / unit).sum(axis=(1, 2))

    def smaller(self) -> tuple[np.ndarray, np.ndarray]:
        lefts, rights = _triangles(self.arrays), _triangles([core.T for core in self.arrays[::-1]])
        norm = abs(lefts[-1].item())
        bonds = zip(lefts[1:-1], rights[-2:0:-1], strict=True)
        tails = [tails_of(np.linalg.svdvals(a @ b.T / norm) ** 2) for a, b in bonds]
        steps = [(train_size(r, self.shape), loss) for r, loss in shrinking(tails, self.shape, 1)]
        sizes, dropped = np.array(steps[::-1]).T
        return sizes, dropped


def _triangles(cores: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each count of cores, the R of a QR factorisation of their product."""
    triangles: list[Any] = [np.ones((1, 1))]
    for core in cores:
        matrix = np.tensordot(triangles[-1], core, 1).reshape(-1, core.shape[2])
        triangles.append(np.linalg.qr(matrix, mode="r"))
    return triangles


def train_size(ranks: Sequence[int], lengths: Sequence[int]) -> int:
    return sum(map(math.prod, zip(ranks, lengths, ranks[1:], strict=False)))


def shrinking(
    tails: Sequence[np.ndarray], lengths: Sequence[int], most_loss: float
) -> Iterator[tuple[list[int], float]]:
    """Ever lower ranks, and the sum of their ``tails``. Each step saves most for what it loses."""
    ranks = [1, *(len(own) - 1 for own in tails), 1]
    loss = sum(float(own[-1]) for own in tails)
    while True:
        yield list(ranks), loss
        steps = []
        for n, own in enumerate(tails):
            more = float(own[ranks[n + 1] - 1] - own[ranks[n + 1]])
            if ranks[n + 1] > 1 and loss + more <= most_loss:
                saved = ranks[n] * lengths[n] + lengths[n + 1] * ranks[n + 2]
                steps.append((more / saved, more, n + 1))
        if not steps:
            return
        _, more, bond = min(steps)
        ranks[bond], loss = ranks[bond] - 1, loss + more
