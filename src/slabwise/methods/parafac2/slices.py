"""The two reads of the slices themselves: one makes their stand-ins, and one their profiles.

The fit depends on a slice only through ``XᵀX``, so any matrix with that product can stand in.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from slabwise.engine.session import Session
from slabwise.engine.settings import Engine
from slabwise.engine.threads import one_blas_thread, ordered_map
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey, survey
from slabwise.methods.compress.unfoldings import Room, in_hand
from slabwise.methods.surveying import checked_norm
from slabwise.readers.inputs import LEAST_BUDGET, SparseInput
from slabwise.readers.opening import sparse_source, temporary_store
from slabwise.readers.ragged import Matrix, Ragged, slice_name
from slabwise.readers.storing.saving import save_tensor
from slabwise.store import boxes
from slabwise.store.borrowed import ArraySource
from slabwise.store.sources import Source
from slabwise.store.tensor import source_of

T = TypeVar("T")
_EXACT_COLUMNS = 128  # a wider slice keeps only its leading directions
_BATCH_CELLS = 1 << 20


class StandIns(NamedTuple):
    """A (slices, rows, columns) tensor, padded with zeros, and the data's norm and row counts."""

    source: Source
    norm: float
    lengths: np.ndarray


def _mapped(
    function: Callable[[int, Matrix], T], data: Ragged, session: Session, title: str
) -> Iterator[T]:
    """``function(k, slice)`` in order, on as many threads as a quarter of the budget allows."""
    room, each = session.memory // 4, (48 if data.is_sparse else 32) * max(data.largest, 1)
    session.require(2 * each, "The largest slice")
    threads = max(min(session.threads, room // each - 1), 1)
    count = max(min(room // (threads + 1), 32 * _BATCH_CELLS) // (each + 1000), 1)
    numbered = enumerate(data.read())
    batches = iter(lambda: list(itertools.islice(numbered, count)), [])
    with one_blas_thread(), session.progress(title, data.shape[0]) as progress:
        for results in ordered_map(lambda own: [function(*pair) for pair in own], batches, threads):
            progress.advance(len(results))
            yield from results


def _checked(k: int, matrix: Any, data: Ragged, rank: int) -> tuple[Any, float]:
    """The slice in float64, without any rows of NaN that pad its end, and its norm."""
    matrix = matrix.astype(float, copy=data.is_sparse)
    if data.is_sparse:
        matrix.sum_duplicates()
    found = _surveyed(matrix)
    if found.n_missing and not data.is_sparse:
        matrix = matrix[: np.flatnonzero(~np.isnan(matrix).all(axis=1)).max(initial=-1) + 1]
        found = _surveyed(matrix)
    if cell := found.missing or found.infinite:
        row, column = [own[cell[0]] for own in matrix.tocoo().coords] if data.is_sparse else cell
        raise InputError(
            f"Row {row}, column {column} of {slice_name(k, data.labels[0])} is "
            f"{'NaN' if found.missing else 'infinite'}. Fill it in, or drop that row. Only whole "
            "rows at the end of a slice may be NaN."
        )
    if matrix.shape[0] < rank:
        raise InputError(
            f"The rank is {rank}, but {slice_name(k, data.labels[0])} has only {matrix.shape[0]} "
            f"rows. Leave it out{', or lower the rank' if matrix.shape[0] else ''}."
        )
    return matrix, found.norm


def _surveyed(matrix: Any) -> Survey:
    cells = matrix.data if sparse.issparse(matrix) else matrix
    if cells.flags.c_contiguous and 1e-200 < (squares := np.vdot(cells, cells)) < 1e200:
        return Survey(math.sqrt(squares))  # as nearly all are, in a tenth of the time
    return survey(cells, boxes.whole(cells.shape), range(cells.ndim))


def stand_ins(data: Ragged, rank: int, session: Session, rng: np.random.Generator) -> StandIns:
    """Sparse slices would grow if they were compressed, so they stand for themselves."""
    count, height, width = data.shape
    height = min(height, width, width if width <= _EXACT_COLUMNS else 2 * rank + 10)
    probes = None if data.is_sparse or height == width else rng.standard_normal((width, height))
    norms, lengths = np.empty(count), np.empty(count, np.int64)

    def stand_in(k: int, given: Matrix) -> Any:
        matrix, norms[k] = _checked(k, given, data, rank)
        lengths[k] = matrix.shape[0]
        if data.is_sparse:
            rows = np.repeat(np.arange(lengths[k]), np.diff(matrix.indptr))
            return np.column_stack([np.full(len(rows), k), rows, matrix.indices]), matrix.data
        return _shortened(matrix, norms[k] or 1, height, probes)

    results = _mapped(stand_in, data, session, "Compressing")
    if data.is_sparse:
        entries = SparseInput(data.shape, _joined(results), np.dtype(float))
        source: Source = sparse_source(entries, 0, session, spared=session.memory // 2)
    else:
        source = stacked((own[None] for own in results), (count, height, width), session)
    peak = norms.max() or 1
    return StandIns(source, checked_norm(Survey(peak * np.linalg.norm(norms / peak))), lengths)


def _joined(entries: Iterator[Any]) -> Iterator[Any]:
    """Fewer batches, as the sort has a cost for each."""
    batch, size = [], 0
    for own in entries:
        batch.append(own)
        if (size := size + len(own[1])) >= 1 << 14:
            yield tuple(map(np.concatenate, zip(*batch, strict=True)))
            batch, size = [], 0
    if size:
        yield tuple(map(np.concatenate, zip(*batch, strict=True)))


def _shortened(x: np.ndarray, norm: float, height: int, probes: np.ndarray | None) -> np.ndarray:
    if len(x) <= height:
        return np.vstack([x, np.zeros((height - len(x), x.shape[1]))])
    if not 1e-50 < norm < 1e50:
        return norm * _shortened(x / norm, 1, height, probes)
    if probes is None:
        return gram_roots(x.T @ x)
    basis = np.linalg.qr(x @ probes).Q
    for _ in range(2):
        basis = np.linalg.qr(x @ (x.T @ basis)).Q
    return basis.T @ x


def gram_roots(grams: np.ndarray) -> np.ndarray:
    """Square matrices ``S`` with ``SᵀS = gram``."""
    try:
        return np.linalg.cholesky(grams).mT
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(grams)
        return np.sqrt(np.maximum(values, 0))[..., None] * vectors.mT


def stacked(runs: Iterable[np.ndarray], shape: tuple[int, int, int], session: Session) -> Source:
    """Runs of matrices as one tensor: in memory if it is small, and otherwise in scratch space."""
    matrices = itertools.chain.from_iterable(runs)
    if 8 * math.prod(shape) > session.memory // 8:
        engine = Engine(threads=1, memory=max(session.memory // 4, LEAST_BUDGET), progress=False)
        path: Any = temporary_store(session)
        return source_of(save_tensor(matrices, path, slab_mode=0, engine=engine))
    cells = np.empty(shape)
    for k, matrix in enumerate(matrices):
        cells[k] = matrix
    source = ArraySource(cells)
    source.held_bytes = cells.nbytes
    return source


def projections(
    data: Ragged, found: StandIns, factors: list[np.ndarray], session: Session
) -> tuple[np.ndarray, float]:
    """Every ``P_k``, one under another, and the true fit. ``factors`` are A, H and C."""
    (a, h, c), offsets = factors, np.append(0, found.lengths.cumsum())
    result = Room(session.with_memory(session.memory // 2), "PARAFAC2", "").empty(
        (int(offsets[-1]), len(h))
    )
    unit, gram = c / found.norm, c.T @ c

    def project(k: int, matrix: Any) -> tuple[np.ndarray, float]:
        scores, own = (matrix if data.is_sparse else matrix[: found.lengths[k]]) @ unit, h * a[k]
        left, values, right = np.linalg.svd(scores @ own.T, full_matrices=False)
        return left @ right, 2 * values.sum() - np.vdot(own.T @ own, gram)

    kept = np.empty(len(a))
    for k, (rows, kept[k]) in enumerate(_mapped(project, data, session, "Profiles")):
        result[slice(offsets[k], offsets[k + 1]), slice(0, len(h))] = rows
    return in_hand(result), 1 - math.sqrt(max(1 - kept.sum(), 0))
