"""The reads of `tucker` and `tensor_train` to a stated error. Axes are in storage order.

One read sketches the modes. The next projects the data on a basis for each, with room to spare.
A projection loses exactly ``‖X‖² - ‖core‖²``, so a poor basis is always found out, and the read is
made again with wider ones. The rest is work on that core. Energies are shares of ``‖X‖²``.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.checks import check_real
from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.kernels.chains import chain
from slabwise.methods.compress import dense_blocks, sparse_trees
from slabwise.methods.compress.passes import modes_to_survey, norm_after_read
from slabwise.methods.compress.sketches import Spectrum, merged, sketch_columns, sketch_passes
from slabwise.methods.compress.unfoldings import Cells, Room, energy
from slabwise.methods.surveying import survey_of, usable_norm
from slabwise.store import boxes
from slabwise.store.sources import DenseSource, Source

SMALL_CELLS = 1 << 22  # a tensor up to this size is not worth a sketch
_LEAST_ERROR = 5e-7
_ROUNDING = 5e-14  # what float64 leaves in doubt of a difference of two energies
_NOTHING = 2e-15  # a sketch shows no smaller loss
_WINDOW_CELLS = [1 << 23, 1 << 21, 1 << 19, 1 << 17, 1 << 15]

Bases = Mapping[int, np.ndarray]
"""Orthonormal columns by axis. An axis with none is kept whole."""


def check_target(ranks: Any, error: Any) -> float | None:
    """The error, or None if it is the ranks that are given."""
    if (ranks is None) == (error is None):
        raise InputError(
            f"Give either ranks or error{'' if ranks is None else ', not both'}. For example, "
            "error=0.01 chooses the ranks that keep the relative error within 1%."
        )
    if error is not None and not 0 <= (error := check_real("error", error)) < 1:
        raise InputError(
            f"error is relative to the data's norm, so must lie between 0 and 1, but it is "
            f"{error:g}. For 1%, give 0.01."
        )
    return error


def allowance(error: float, source: Source) -> tuple[float, np.dtype]:
    """The energy that may be lost, and the type of a model that is no wider than the data."""
    is_single = source.dtype.itemsize <= (4 if source.dtype.kind == "f" else 2)
    if error < _LEAST_ERROR:
        cause = "the precision of float64 sums of squares can vouch for"
        if is_single and source.dtype.kind == "f":
            cause = f"the precision of {source.dtype} data allows"
        raise InputError(
            f"error={error:g} is less than {cause}. Give {_LEAST_ERROR:g} or more, or keep the "
            "data whole with save_tensor."
        )
    blur = 4e-8 * math.sqrt(len(source.shape) + 1)  # from rounding each array to float32
    if is_single and blur <= error / 3:
        # Rounding is at random, so is nearly at right angles to the residual.
        cosine = min(4 / math.sqrt(sum(source.shape)), 1)
        return error**2 - blur**2 - 2 * cosine * error * blur - _ROUNDING, np.dtype(np.float32)
    return error**2 - _ROUNDING, np.dtype(np.float64)


def vouched_fit(kept: float, error: float | None) -> float:
    """The fit of a model that keeps this energy. One that breaks its promise is never returned."""
    found = math.sqrt(max(1 - kept, 0))
    if error is not None and not found <= error:
        raise InputError(
            f"error={error:g} is less than the precision of this data's sums allows: the model "
            f"reached {found:.3g}. Give a larger error."
        )
    return 1 - found


def held_as(dtype: np.dtype, norm: float) -> np.dtype:
    """``dtype``, unless a core of this norm would leave its range."""
    return dtype if 1e-25 < norm < 1e37 else np.dtype(np.float64)


class Goal(NamedTuple):
    """The projection should lose ``spend`` of ``allowed``, or keep ``ranks`` along each axis."""

    allowed: float = 0.0
    spend: float = 0.0
    ranks: Sequence[int] | None = None

    def attempts(self, spectra: Mapping[int, Spectrum]) -> Iterator[tuple[dict[int, int], float]]:
        """The widths to try in turn, each with the loss beyond which they have failed."""
        share = max(self.spend * self.allowed / max(len(spectra), 1), _NOTHING)
        safe = {axis: width for axis, s in spectra.items() if (width := s.width_within(share))}
        bold = dict(safe)
        for axis, spectrum in spectra.items():
            if self.ranks:
                width = 2 * self.ranks[axis] + 10
            elif not (width := spectrum.width_above_noise() or 0):
                continue
            # Every mode sees the same noise, and it is lost only once.
            if width <= spectrum.most and (self.ranks or spectrum.tails[width] < self.allowed):
                bold[axis] = min(width, safe.get(axis, width))
        for widths in [bold] if self.ranks or bold == safe else [bold, safe]:
            expected = sum(spectra[axis].tails[width] for axis, width in widths.items())
            most = 2 * expected + 0.1 * self.allowed + _ROUNDING
            yield widths, most if self.ranks else min(most, 0.98 * self.allowed)


class Reduced(NamedTuple):
    """The data over its ``norm`` is ``core`` times ``bases``, but for the energy ``lost``."""

    core: Cells
    bases: Bases
    norm: float
    lost: float
    n_reads: int


def reduced(
    source: Source, goal: Goal, session: Session, room: Room, rng: Any, n_merged: int = 1
) -> Reduced:
    """At most four reads. The last ``n_merged`` axes are taken as one."""
    tail = source.extents[-n_merged:]
    extents = (*source.extents[:-n_merged], math.prod(tail))
    before = session.n_reads
    norm, attempts = _sketched(source, extents, tail, goal, session, room, rng)
    n_reads = session.n_reads - before
    while True:
        bases, most_loss = attempts.pop(0) if attempts else ({}, math.inf)
        core, bases = _project(source, extents, tail, bases, norm, session, room)
        n_reads, lost = n_reads + 1, max(1 - energy(core, room), 0) if bases else 0
        if lost <= most_loss:
            return Reduced(core, bases, norm, lost, n_reads)
        del core


def _sketched(
    source: Source,
    extents: tuple[int, ...],
    tail: tuple[int, ...],
    goal: Goal,
    session: Session,
    room: Room,
    rng: np.random.Generator,
) -> tuple[float, list[tuple[Bases, float]]]:
    """The data's norm, and ``Goal.attempts`` as bases."""
    if source.survey is not None:
        usable_norm(source.survey)
    columns = sketch_columns(extents, not isinstance(source, DenseSource))
    if math.prod(extents) <= SMALL_CELLS or not columns:
        return usable_norm(survey_of(source, session)), []
    layout = replace(session.plan(source, sketch_passes(extents, columns), room.what), kept_bytes=0)
    columns, seed = layout.chosen.columns, int(rng.integers(2**63))
    with session.open(layout) as run, session.progress("Sketching", 1) as bar:
        arguments = (extents, tail, columns, seed, modes_to_survey(source))
        sketches, found = run.reduce(layout.chosen, *arguments, progress=bar)
    norm = norm_after_read(source, found)
    spectra = {
        axis: Spectrum(np.divide(sketch, norm, out=sketch))
        for axis, sketch in zip(columns, sketches, strict=True)
    }
    return norm, [
        ({axis: room.hold(spectra[axis].basis(n)) for axis, n in widths.items()}, most_loss)
        for widths, most_loss in goal.attempts(spectra)
        if widths
    ]


Parts = dict[tuple[tuple[int, int], ...], np.ndarray]
"""Sums for boxes of the core, by their bounds."""


@dataclass(frozen=True)
class _WindowPass(Pass[Parts]):
    """Makes one window of the core, of the extents ``steps``, in the bases of ``axes``."""

    steps: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()


def _project(
    source: Source,
    extents: tuple[int, ...],
    tail: tuple[int, ...],
    bases: Bases,
    norm: float,
    session: Session,
    room: Room,
) -> tuple[Cells, Bases]:
    """One read, a window of the core at a time. Bases that make a window too large are left out."""
    layout = session.plan(source, list(_window_passes(source, extents, bases, room)), room.what)
    bases = {axis: bases[axis] for axis in layout.chosen.axes}
    core = room.empty(_core_shape(extents, bases))
    windows = list(boxes.tiles(boxes.whole(core.shape), layout.chosen.steps))
    with session.progress("Compressing", len(windows)) as bar:
        for window in windows:
            box = [slice(0, n) if axis in bases else window[axis] for axis, n in enumerate(extents)]
            box[-1:] = box[-1:] if len(tail) == 1 else boxes.whole(tail)
            with session.open(layout.within(tuple(box))) as run:
                parts = run.reduce(layout.chosen, extents, tail, bases, progress=bar)
            block = np.zeros(boxes.extents(window))
            while parts:
                bounds, part = parts.popitem()
                block[boxes.within(tuple(slice(*side) for side in bounds), window)] += part
            core[window] = np.divide(block, norm, out=block)
            block = part = np.empty(0)  # before the next window is read
    return core, bases


def _core_shape(extents: Sequence[int], bases: Bases) -> list[int]:
    return [bases[axis].shape[1] if axis in bases else n for axis, n in enumerate(extents)]


def _window_passes(
    source: Source, extents: tuple[int, ...], bases: Bases, room: Room
) -> Iterator[_WindowPass]:
    is_dense = isinstance(source, DenseSource)
    for cells in _WINDOW_CELLS:
        own = dict(bases)
        # Only an axis that is kept whole can be cut into windows: of sparse data, only the first.
        for axis in sorted(bases) if is_dense else sorted(bases.keys() & {0}):
            if math.prod(basis.shape[1] for basis in own.values()) > cells:
                del own[axis]
        shape = _core_shape(extents, own)
        cut = range(len(shape) - (len(extents) < len(source.extents))) if is_dense else [0]
        grain = [1 if axis in cut and axis not in own else n for axis, n in enumerate(shape)]
        held = math.prod(shape) if room.holds(8 * math.prod(shape)) else 0
        yield _window_pass(source, extents, own, grain, boxes.grown(grain, shape, cells), held)


def _window_pass(
    source: Source,
    extents: Sequence[int],
    bases: Bases,
    grain: list[int],
    steps: tuple[int, ...],
    held: int,
) -> _WindowPass:
    window, is_dense = math.prod(steps), isinstance(source, DenseSource)
    shared = held + 2 * window + sum(basis.size for basis in bases.values())
    if not is_dense:
        shared += sum(n * n for axis, n in enumerate(extents) if axis and axis not in bases)

    def memory(size: SlabSize) -> Memory:
        if is_dense:
            scratch = 3 * min(size.cells, dense_blocks.block_cells([grain])) + 2 * math.prod(grain)
        else:
            scratch = sparse_trees.scratch_cells(source, grain, False) + window
        return Memory(8 * shared, 8 * math.prod(grain), 8 * scratch)

    fold = _project_dense if is_dense else _project_sparse
    seconds = 2e-9 if is_dense else 5e-8
    return _WindowPass(fold, _add_parts, memory, steps, tuple(bases), seconds_per_cell=seconds)


def _project_dense(slabs: Iterator[Any], extents: Sequence[int], tail: Any, bases: Bases) -> Parts:
    parts: Parts = {}
    widths = {axis: basis.shape[1] for axis, basis in bases.items()}
    most_cells = dense_blocks.block_cells([list(widths.values())])
    for box, cells in dense_blocks.blocks(merged(slabs, tail), most_cells):
        bounds = ((0, widths[n]) if n in bases else (s.start, s.stop) for n, s in enumerate(box))
        part = chain(cells, {axis: basis[box[axis]] for axis, basis in bases.items()})
        _add_parts(parts, {tuple(bounds): part.copy()})
    return parts


def _project_sparse(slabs: Iterator[Any], extents: Sequence[int], tail: Any, bases: Bases) -> Parts:
    parts: Parts = {}
    shape = _core_shape(extents, bases)
    later = [bases[n] if n in bases else np.eye(extents[n]) for n in range(1, len(extents))]
    for tree in sparse_trees.trees(merged(slabs, tail)):
        slices = tree.indices[0]
        first, last = (0, shape[0]) if 0 in bases else (int(slices[0]), int(slices[-1]) + 1)
        part = np.zeros((last - first, *shape[1:]))
        if 0 in bases:
            tree.add_core([bases[0], *later], part)
        else:
            tree.add_slices(later, part)
        _add_parts(parts, {((first, last), *((0, n) for n in shape[1:])): part})
    return parts


def _add_parts(left: Parts, right: Parts) -> Parts:
    for bounds, part in right.items():
        left[bounds] = np.add(left[bounds], part, out=left[bounds]) if bounds in left else part
    return left
