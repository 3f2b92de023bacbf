"""``y[o, l, j] = Σ_k m[l, k] x[o, k, j]``: every dense product, seen around the summed modes.

``x`` and ``y`` are contiguous. The work is a DOT, one GEMV, a loop of GEMVs or GEMMs, or a
compiled loop, in pieces that threads share.
"""

import functools

import numpy as np

from slabwise.engine.threads import spread, threads_for
from slabwise.machine import core_count
from slabwise.store import boxes
from slabwise.store.boxes import Box

_SMALL_CELLS = 1 << 16  # less work than this is not worth loading a compiled loop
_GEMV_CELLS = 1 << 19  # of a matrix that BLAS shares well among its threads
_DOT_CELLS = 4096  # summed in the data's precision; those sums are added in float64
_UNPACKED = 1_000_000  # OpenBLAS does a GEMM of up to this many products with no packed copy
_LEAST_ROWS, _MOST_ROWS, _LEAST_COLUMNS = 8, 192, 64  # of such a GEMM
_MOST_STREAMS = 16  # rows, far apart in memory, that such a GEMM can read at speed
_PACKED_COLUMNS = 1024
_PIECE_CELLS = 1 << 19
_TINY_SLICE = 64  # a call of BLAS for each smaller slice would cost more than a copy


def times_matrix(x: np.ndarray, m: np.ndarray, y: np.ndarray, threads: int) -> None:
    (outer, n, inner), height, cells = x.shape, len(m), max(x.size, y.size)
    every_core = threads >= core_count() > 1  # only then may BLAS use threads of its own
    threads = threads_for(cells * max(min(n, height) // 8, 1), threads)
    suits_blas = _suits_gemv(outer, n, inner) if height == 1 else _suits_gemm(x.shape, height)
    if height == outer == inner == 1 and n > _DOT_CELLS:
        y[...] = _dot(x.reshape(-1), m[0], threads)
    elif cells < _SMALL_CELLS or (every_core and suits_blas):
        _by_blas(x, m, y)
    elif height == 1:
        _times_vector(x, np.ascontiguousarray(m[0]), y[:, 0], threads)
    elif inner == 1 and n > 1 and not suits_blas:
        _by_row_panels(x[:, :, 0], np.ascontiguousarray(m.T), y[:, :, 0], threads)
    else:
        _by_panels(x, m, y, threads)


def _suits_gemm(shape: tuple[int, ...], height: int) -> bool:
    """Whether whole GEMMs beat panels that are small enough for BLAS to multiply unpacked."""
    outer, n, inner = shape
    if inner == 1:
        return n * height * _LEAST_ROWS > _UNPACKED
    return n > _MOST_STREAMS and (n * inner >= _GEMV_CELLS or outer == 1)


def _suits_gemv(outer: int, n: int, inner: int) -> bool:
    """BLAS is slow where a side is short, and a loop of small GEMVs stays on one thread."""
    if inner == 1:
        return n >= 512 and outer >= 64
    return n >= 32 and inner >= 512 and n * inner >= _GEMV_CELLS


def _by_blas(x: np.ndarray, m: np.ndarray, y: np.ndarray) -> None:
    if x.shape[2] == 1:
        (np.multiply if x.shape[1] == 1 else np.matmul)(x[:, :, 0], m.T, out=y[:, :, 0])
    elif x.shape[1] == 1:
        np.multiply(m, x, out=y)
    elif x[0].size < _TINY_SLICE < len(x):
        rows = x.transpose(1, 0, 2).reshape(x.shape[1], -1)
        y[...] = (m @ rows).reshape(len(m), len(x), -1).transpose(1, 0, 2)
    else:
        np.matmul(m, x, out=y)


def _dot(x: np.ndarray, v: np.ndarray, threads: int) -> float:
    end = len(x) // _DOT_CELLS * _DOT_CELLS
    rows, weights = x[:end].reshape(-1, _DOT_CELLS), v[:end].reshape(-1, _DOT_CELLS)

    def part_sum(part: slice) -> float:
        return np.vecdot(rows[part], weights[part]).sum(dtype=np.float64)

    return sum(spread(part_sum, _cuts(len(rows), threads), threads)) + float(x[end:] @ v[end:])


def _cuts(length: int, threads: int, grain: int = 1) -> list[slice]:
    """Several pieces for each thread, so that one that is held up does not hold up the rest."""
    step = -(-length // (grain * (4 * threads if threads > 1 else 1))) * grain
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _times_vector(x: np.ndarray, v: np.ndarray, y: np.ndarray, threads: int) -> None:
    from slabwise.kernels.ttv import times_vector

    outer, n, inner = x.shape
    all_o, all_k, all_j = boxes.whole(x.shape)
    if threads == 1 or outer >= 8 * threads:
        pieces = [(part, all_k, all_j) for part in _cuts(outer, threads, grain=4)]
    elif inner >= 4096 * threads:
        parts = _cuts(inner, -(-threads // outer), grain=4096)
        pieces = [(slice(o, o + 1), all_k, part) for o in range(outer) for part in parts]
    elif n < 64 * threads:
        pieces = [(part, all_k, all_j) for part in _cuts(outer, threads)]
    else:

        def part_sum(part: slice) -> np.ndarray:
            sums = np.empty_like(y)
            times_vector(x, v, sums, (all_o, part, all_j))
            return sums

        np.sum(spread(part_sum, _cuts(n, threads, grain=64), threads), axis=0, out=y)
        return
    # Neighbours do not run at once, or both would have the new page that they share zeroed.
    apart = [piece for turn in range(4) for piece in pieces[turn::4]]
    spread(functools.partial(times_vector, x, v, y), apart, threads)


def _by_row_panels(x: np.ndarray, weights: np.ndarray, y: np.ndarray, threads: int) -> None:
    """``y = x @ weights``. NumPy loops over the panels of a piece, without the GIL."""
    n_rows = min(_UNPACKED // weights.size, _MOST_ROWS)

    def multiply(piece: slice) -> None:
        end = piece.stop - (piece.stop - piece.start) % n_rows
        panels, results = (a[piece.start : end].reshape(-1, n_rows, a.shape[1]) for a in (x, y))
        np.matmul(panels, weights, out=results)
        np.matmul(x[end : piece.stop], weights, out=y[end : piece.stop])

    spread(multiply, _cuts(len(x), threads, grain=n_rows), threads)


def _by_panels(x: np.ndarray, m: np.ndarray, y: np.ndarray, threads: int) -> None:
    outer, n, inner = x.shape
    columns = _UNPACKED // m.size if m.size * _LEAST_COLUMNS <= _UNPACKED else _PACKED_COLUMNS
    width = boxes.grown((1,), (inner,), columns)[0]
    copies = n * inner < _TINY_SLICE
    depth = (_SMALL_CELLS if copies else _PIECE_CELLS) // (max(n, len(m)) * width)
    steps = (max(depth, 1) if inner > 1 else max(depth, _PACKED_COLUMNS), width)

    def multiply(panel: Box) -> None:
        _by_blas(x[panel[0], :, panel[1]], m, y[panel[0], :, panel[1]])

    spread(multiply, list(boxes.tiles(boxes.whole((outer, inner)), steps)), threads)
