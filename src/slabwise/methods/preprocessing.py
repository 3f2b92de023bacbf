"""``preprocess``: centring across modes and scaling within them (Bro and Smilde, 2003)."""

import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.checks import check_modes
from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, note, warn
from slabwise.methods.surveying import survey_of
from slabwise.readers.describing import refuse_infinite
from slabwise.readers.opening import Opened, open_input
from slabwise.readers.preprocessed import PreprocessedTensor, Preprocessing, refuse_sparse
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.sources import DenseSlab, Source, SparseSource
from slabwise.store.tensor import Tensor

_MOST_ROUNDS, _SETTLED = 100, 1e-9
_ROUNDING = 1e-13  # a spread this far below the mean is what rounding leaves of a constant


def preprocess(
    tensor: Any,
    *,
    center: int | str | Sequence[int | str] | None = None,
    scale: int | str | Sequence[int | str] | None = None,
    engine: Engine | None = None,
) -> Tensor:
    """Centre a tensor across modes, and then scale it within modes, without copying it.

    Missing cells stay missing, and count in no mean. A model of the result remembers the means
    and the scales, so that its ``predict`` and ``project`` work in the data's own units.

    Parameters
    ----------
    tensor : tensor
        Dense, or sparse if it is only scaled.
    center : int, str or list, optional
        Subtract from each cell the mean along this mode, which is usually that of the samples.
    scale : int, str or list, optional
        Divide each slice of this mode, usually that of the variables, by its root mean square.
    engine : Engine, optional
        The threads or cluster, and the memory budget.

    Returns
    -------
    Tensor
        It reads ``tensor`` whenever it is used. `save_tensor` writes its values as a store.

    Examples
    --------
    >>> x = np.array([[1.0, 10.0], [3.0, 50.0], [np.nan, 30.0]])
    >>> sw.preprocess(x, center=0, scale=1).to_numpy().round(2)
    array([[-1.  , -1.22],
           [ 1.  ,  1.22],
           [  nan,  0.  ]])
    """
    with ExitStack() as files, open_session(engine) as session:
        raw = open_input(tensor, files.enter_context(open_session(engine)))
        if raw.preprocessing is not None:
            raise InputError(
                "This tensor is preprocessed already. Give all of its modes to one call, as in "
                "preprocess(tensor, center=[0, 1], scale=2)."
            )
        across = _check_across(center, raw)
        within = check_modes(scale, raw.mode_names, "scale")
        if not across and not within:
            raise InputError("Name a mode to centre across with center=, or to scale with scale=.")
        if across:
            refuse_sparse(raw.source)
        for mode in set(across) & set(within):
            note(
                f'Scaling within "{raw.mode_names[mode]}" moves the means across it away from 0. '
                "It is usual to centre across the samples and to scale within the variables."
            )
        source = raw.source.prepared()
        found = _measured(source, Preprocessing(), across, within, raw.mode_names, session)
        facts = {name: getattr(raw, name) for name in ("mode_names", "transform", "table_options")}
        result = PreprocessedTensor(source, found, facts, raw.labels)
        weakref.finalize(source, files.pop_all().close)  # some formats are read from scratch space
        return result


def as_fitted(
    data: Opened, preprocessing: Preprocessing, session: Session, new: int | None = None
) -> Opened:
    """Data in the user's units, preprocessed as a model's data was.

    ``data`` is ``unprocessed``, with its modes and rows in the model's order. The slices of the
    mode ``new`` are not the model's, so what belongs to a single slice is measured anew.
    """
    if new is None:
        return data.preprocessed(preprocessing)
    shared, data = preprocessing.shared_along(new), replace(data, source=data.source.prepared())
    across = [mode for mode in preprocessing.means if mode not in shared.means]
    within = [mode for mode in preprocessing.scales if mode not in shared.scales]
    return data.preprocessed(
        _measured(data.source, shared, across, within, data.mode_names, session)
    )


def _check_across(center: Any, data: Opened) -> list[int]:
    for mode in (modes := check_modes(center, data.mode_names, "center")):
        if data.shape[mode] == 1:
            raise InputError(
                f'Mode "{data.mode_names[mode]}" has length 1, so centring across it would leave '
                "only zeros. Centre across another mode."
            )
    return modes


def _measured(
    raw: Source,
    known: Preprocessing,
    across: list[int],
    within: list[int],
    names: Sequence[str],
    session: Session,
) -> Preprocessing:
    """``known``, with means and scales for further modes. One read for each, as a rule.

    Two scalings undo each other in part, and so do two centrings around gaps. They take turns
    until they settle.
    """
    means, scales, ndim = dict(known.means), dict(known.scales), len(raw.shape)
    n_bytes = sum(8 * math.prod(raw.shape) // raw.shape[mode] for mode in across)
    n_bytes += sum(32 * raw.shape[mode] for mode in within)
    session.require(3 * n_bytes // 2, "Keeping the means and scales of the tensor")

    def centre(mode: int) -> float:
        means.setdefault(mode, np.zeros([1 if m == mode else n for m, n in enumerate(raw.shape)]))
        source, largest, gaps = _exact(raw, Preprocessing(means)), 0.0, False
        for part, step, has_gaps in _averages(source, [mode], 1, session):
            means[mode][part] += step
            largest, gaps = max(largest, _peak(step)), gaps or has_gaps
        return largest / (max(map(_peak, means.values())) or 1) if gaps else 0.0

    def rescale(mode: int) -> float:
        others = [m for m in range(ndim) if m != mode]
        step = np.empty([n if m == mode else 1 for m, n in enumerate(raw.shape)])
        source = _exact(raw, Preprocessing(means, scales))
        for part, squares, _ in _averages(source, others, 2, session):
            step[part] = np.sqrt(squares)
        floor = _ROUNDING * sum(_peak(mean, tuple(others)) for mean in means.values())
        for scale in scales.values():
            floor = floor / scale.min(tuple(others), keepdims=True)
        if (flat := ~(step > floor)).any() and mode not in scales:
            note(f'{flat.sum():,} slice(s) of "{names[mode]}" do not vary, and are not scaled.')
        step[flat] = 1
        scales[mode] = scales.get(mode, 1) * step
        return _peak(step - 1)

    for improve, modes in ((centre, across), (rescale, within)):
        rounds = (max(map(improve, modes), default=0) for _ in range(_MOST_ROUNDS))
        if not any(change < _SETTLED or len(modes) == 1 for change in rounds):
            warn(
                f"The means or scales of {' and '.join(names[mode] for mode in modes)} had not "
                f"settled after {_MOST_ROUNDS} rounds, so only the last of these modes is exact."
            )
    return Preprocessing(means, scales)


def _exact(raw: Source, so_far: Preprocessing) -> Source:
    """The data as preprocessed so far, without the rounding to float32."""
    source = so_far.source(raw)
    source.dtype = np.dtype(np.float64)
    return source


def _peak(array: np.ndarray, axes: tuple[int, ...] | None = None) -> Any:
    """The largest magnitude, leaving NaN aside."""
    options: Any = {"axis": axes, "keepdims": axes is not None, "initial": 0}
    return np.maximum(np.fmax.reduce(array, **options), -np.fmin.reduce(array, **options))


def _averages(
    source: Source, summed: list[int], power: int, session: Session
) -> Iterator[tuple[Box, np.ndarray, bool]]:
    """Means of the observed cells to ``power``, over the modes ``summed``, in one read.

    They come a panel at a time: its box in the result, its means, and whether it had gaps.
    """
    axes = tuple(map(source.modes.index, summed))
    extents = [1 if axis in axes else n for axis, n in enumerate(source.extents)]
    is_sparse, back = isinstance(source, SparseSource), np.argsort(source.modes)
    most = math.prod(extents) if is_sparse else max(session.memory // 256 // session.threads, 1024)
    steps = boxes.grown([1] * len(extents), extents, most)

    def memory(size: SlabSize) -> Memory:
        panel = 16 * math.prod(steps)
        return Memory(shared=panel, partial=panel, scratch=26 * size.cells + panel * is_sparse)

    fold: Any = _sum_entries if is_sparse else _sum_cells
    a_pass: Pass[np.ndarray] = Pass(fold, operator.iadd, memory, seconds_per_cell=3e-9)
    layout = session.plan(source, [a_pass], "Preprocessing")
    n_summed = math.prod(source.extents[axis] for axis in axes)
    panels = list(boxes.tiles(boxes.whole(extents), steps))
    with session.progress("Centring" if power == 1 else "Scaling", len(panels)) as progress:
        for panel in panels:
            box = [slice(0, n) if a in axes else panel[a] for a, n in enumerate(source.extents)]
            with session.open(layout.within(tuple(box))) as run:
                totals, gaps = run.reduce(a_pass, panel, axes, power, progress=progress)
            if not np.isfinite(totals).all():
                refuse_infinite(survey_of(source, session).infinite)
                raise InputError("The data's squares are beyond float64. Scale the data down.")
            with np.errstate(invalid="ignore"):
                means = totals / (float(n_summed) - gaps)
            yield tuple(panel[axis] for axis in back), means.transpose(back), bool(gaps.any())


def _sum_cells(
    slabs: Iterator[DenseSlab], panel: Box, axes: tuple[int, ...], power: int
) -> np.ndarray:
    """The sums over ``axes``, and the counts of the gaps in them."""
    sums = np.zeros((2, *boxes.extents(panel)))
    for box, cells in slabs:
        sides = enumerate(boxes.within(box, panel))
        part = tuple(slice(None) if axis in axes else side for axis, side in sides)
        terms = cells if power == 1 else np.square(cells)
        if np.isnan(total := terms.sum(axes, keepdims=True)).any():
            gaps = np.isnan(terms)
            total = np.where(gaps, 0, terms).sum(axes, keepdims=True)
            sums[1][part] += gaps.sum(axes, keepdims=True)
        sums[0][part] += total
    return sums


def _sum_entries(slabs: Iterator[Any], panel: Box, axes: tuple[int, ...], power: int) -> np.ndarray:
    """As ``_sum_cells``, where one axis is left. The zeros add nothing, and are no gaps."""
    (axis,) = set(range(len(panel))) - set(axes)
    sums = np.zeros((2, *boxes.extents(panel)))
    for slices, offsets, coords, values in slabs:
        own = np.arange(slices.start, slices.stop)
        indices = coords[:, axis - 1] if axis else np.repeat(own, np.diff(offsets))
        np.add.at(sums[0].reshape(-1), indices, values**power)
    return sums
