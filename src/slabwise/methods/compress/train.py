"""``tensor_train``: TT-SVD (Oseledets, 2011) on the reduced core. Energies are shares of 1."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.checks import check_count, check_random_state
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError, note
from slabwise.methods.compress import reducing
from slabwise.methods.compress.networks import Train, shrinking, train_size
from slabwise.methods.compress.reducing import (
    Goal,
    Reduced,
    allowance,
    check_target,
    held_as,
    reduced,
    vouched_fit,
)
from slabwise.methods.compress.residuals import slice_residuals
from slabwise.methods.compress.train_model import TrainModel
from slabwise.methods.compress.unfoldings import (
    Cells,
    Room,
    projected,
    rearranged,
    truncated,
    unfolded_at,
)
from slabwise.readers.opening import open_input
from slabwise.store import boxes
from slabwise.store.sources import Source

_PROJECTION_SHARE = 0.05  # small, as a narrow basis for a mode does not make a train smaller
_MERGED_CELLS = 512
_MOST_SWEEPS = 3


def tensor_train(
    tensor: Any,
    ranks: int | Sequence[int] | None = None,
    *,
    error: float | None = None,
    random_state: Any = 0,
    engine: Engine | None = None,
) -> TrainModel:
    """Fit a tensor train, at given ranks or to a stated error, in at most 4 reads.

    Its size grows in proportion to the order, where a Tucker core's grows as a power.

    Parameters
    ----------
    tensor : tensor
        Dense or sparse, of order 2 or more, with no missing cells.
    ranks : int or list of int, optional
        The rank between each mode and the next, with or without a 1 at each end, or one rank for
        all. A rank is lowered to the most that the shape allows.
    error : float, optional
        In place of ``ranks``: a bound on ``‖X - M‖ / ‖X‖``, from 5e-7 up. It always holds.
    random_state : int, numpy.random.Generator or None
    engine : Engine, optional

    Returns
    -------
    TrainModel

    Examples
    --------
    >>> wave = np.sin(np.arange(4**6) / 100).reshape([4] * 6)
    >>> sw.tensor_train(wave, error=1e-6).ranks
    (1, 2, 2, 2, 2, 2, 1)
    """
    error, rng = check_target(ranks, error), check_random_state(random_state)
    with open_session(engine) as session:
        data = open_input(tensor, session)
        source, order = data.source, _Order.of(data.source)
        if error is None:
            bonds, allowed, dtype = _check_ranks(ranks, source.shape), 0.0, np.dtype(np.float64)
            room = Room(session, f"A train of ranks up to {max(bonds)}", ", or lower the ranks")
            goal = Goal(ranks=[bonds[min(own)] * bonds[max(own) + 1] for own in order.by_axis])
        else:
            allowed, dtype = allowance(error, source)
            room = Room(session, f"A train to an error of {error:g}", ", or allow a larger error")
            goal = Goal(allowed, _PROJECTION_SHARE)
        n_merged = len(order.by_axis[-1])
        sweeps = _TrainSvd(reduced(source, goal, session, room, rng, n_merged), order, room, rng)
        n_reads = sweeps.n_reads
        for train in [sweeps.at_ranks(bonds)] if error is None else sweeps.attempts(allowed):
            cores, kept = sweeps.finished(train, held_as(dtype, sweeps.norm))
            if sweeps.leaves_bases:
                errors = slice_residuals(Train(cores), source, source.slab_mode, "nan", session)
                kept, n_reads = 1 - np.square(errors["residual"] / sweeps.norm).sum(), n_reads + 1
            if error is None or 1 - kept <= error**2:
                break
        return TrainModel(
            cores=cores,
            fit=vouched_fit(kept, error),
            n_reads=n_reads,
            mode_names=data.mode_names,
            labels=data.read_labels(),
            preprocessing=data.preprocessing,
            transform=data.transform,
        )


def _check_ranks(given: Any, shape: Sequence[int]) -> list[int]:
    """The ranks with a 1 at each end, none above what its neighbours allow."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if is_list := isinstance(given, list | tuple | range):
        asked = [check_count(f"ranks[{n}]", rank) for n, rank in enumerate(given)]
        asked = [1, *asked, 1] if len(asked) == len(shape) - 1 else asked
    else:
        asked = [1, *[check_count("ranks", given)] * (len(shape) - 1), 1]
    if len(asked) != len(shape) + 1 or asked[0] != 1 or asked[-1] != 1:
        raise InputError(
            f"ranks is {given!r:.60}, but a train of {len(shape)} modes has {len(shape) - 1} "
            "ranks, one between each mode and the next. Give those, or one number for all."
        )
    ranks = list(asked)
    for n, length in enumerate(shape):
        ranks[n + 1] = min(ranks[n + 1], ranks[n] * length)
    for n, length in reversed(list(enumerate(shape))):
        ranks[n] = min(ranks[n], ranks[n + 1] * length)
    if is_list and ranks != asked:
        note(f"The ranks were lowered to {tuple(ranks)}, the most that this shape allows.")
    return ranks


class _Order(NamedTuple):
    """The modes that each axis of the reduced core stands for, and the direction of the sweep.

    At a high order, the modes are too short to shrink one by one. So the last few in storage are
    taken as one axis, and the sweep comes to them last, or just before the slab mode.
    """

    by_axis: list[tuple[int, ...]]
    is_reversed: bool
    shape: tuple[int, ...]

    @classmethod
    def of(cls, source: Source) -> "_Order":
        modes, count = source.modes, 1
        is_reversed = len(modes) > 2 and modes[-1] < modes[-2]
        backwards = [m for m in sorted(modes, reverse=not is_reversed) if m != modes[0]]
        while (
            len(modes) >= 5
            and math.prod(source.shape) > reducing.SMALL_CELLS
            and count < len(modes) - 2
            and list(modes[: -count - 2 : -1]) == backwards[: count + 1]
            and abs(modes[-count - 1] - modes[-count]) == 1
            and math.prod(source.extents[-count - 1 :]) <= _MERGED_CELLS
        ):
            count += 1
        return cls([*zip(modes[:-count]), modes[-count:]], is_reversed, source.shape)

    @property
    def axes(self) -> list[int]:
        """In the order of the sweep."""
        return sorted(
            range(len(self.by_axis)), key=self.by_axis.__getitem__, reverse=self.is_reversed
        )

    @property
    def lengths(self) -> tuple[int, ...]:
        """Of the modes, in the order of the sweep."""
        return self.shape[::-1] if self.is_reversed else self.shape


class _Swept(NamedTuple):
    """Cores that are orthonormal but for the last, and what other ranks would lose at each step."""

    cores: list[np.ndarray]
    tails: list[np.ndarray]

    @property
    def ranks(self) -> list[int]:
        return [1, *(core.shape[2] for core in self.cores)]


class _TrainSvd:
    """Sweeps of TT-SVD over one reduced core."""

    def __init__(self, found: Reduced, order: _Order, room: Room, rng: np.random.Generator) -> None:
        self._core, self._bases, self.norm, self._lost, self.n_reads = found
        self._order, self._room, self._rng = order, room, rng
        # Cuts inside a merged axis leave its basis, so the losses no longer add up exactly.
        self.leaves_bases = len(order.by_axis[-1]) > 1 and len(order.by_axis) - 1 in self._bases
        if order.axes != sorted(order.axes):
            self._core = rearranged(self._core, self._core.shape, order.axes, room)

    def at_ranks(self, ranks: list[int]) -> _Swept:
        """Where the data has a lower rank, the cores are filled up with zeros."""
        ranks = ranks[::-1] if self._order.is_reversed else ranks
        train = self._sweep(0, [1.0] * (len(ranks) - 2), ranks[1:-1])
        for n, core in enumerate(train.cores):
            missing = [(0, ranks[n] - len(core)), (0, 0), (0, ranks[n + 1] - core.shape[2])]
            train.cores[n] = np.pad(core, missing)
        return train

    def attempts(self, allowed: float) -> Iterator[_Swept]:
        """A train that should be within ``allowed``, and then one that must be."""
        yield self._within((allowed - self._lost) * (0.97 if self.leaves_bases else 1))
        yield self._within((math.sqrt(allowed) - math.sqrt(self._lost)) ** 2)

    def finished(self, train: _Swept, dtype: np.dtype) -> tuple[list[np.ndarray], float]:
        """The cores in the user's order and units, and their energy."""
        cores = [*train.cores[:-1], train.cores[-1] * self.norm]
        cores = [core.T for core in reversed(cores)] if self._order.is_reversed else cores
        energy = float(np.square(train.cores[-1]).sum())
        copied = (core for core in cores if core.dtype != dtype or not core.flags.c_contiguous)
        self._room.require(sum(core.size for core in copied) * dtype.itemsize)
        return [np.ascontiguousarray(core, dtype) for core in cores], energy

    def _within(self, spare: float) -> _Swept:
        """First with even shares of the loss, then with each spent where it saves most."""
        lengths = self._order.lengths
        best = self._sweep(spare, [1.0] * (len(lengths) - 1))
        for _ in range(_MOST_SWEEPS - 1):
            size = train_size(best.ranks, lengths)
            pairs = zip(best.tails, best.ranks[1:], strict=False)
            *_, (ranks, _) = shrinking([own[: 2 * r + 3] for own, r in pairs], lengths, spare)
            if train_size(ranks, lengths) > 0.99 * size or not self._room.has(3 * 8 * size):
                break
            losses = [own[rank] for own, rank in zip(best.tails, ranks[1:], strict=False)]
            other = self._sweep(spare, [max(loss, 1e-6 * spare) for loss in losses])
            if train_size(other.ranks, lengths) >= size:
                break
            best = other
        return best

    def _sweep(self, spare: float, shares: list[float], ranks: Sequence[int] = ()) -> _Swept:
        """Each step takes its share of what is still ``spare``, or has its one of ``ranks``."""
        room, train = self._room, _Swept([], [])
        rest = self._core.reshape((1, *self._core.shape))
        for axis in self._order.axes:
            basis, modes = self._bases.get(axis), self._order.by_axis[axis]
            if len(modes) > 1:
                rest, basis = self._parted(rest, basis, modes), None
            for step in range(len(train.cores), len(train.cores) + len(modes)):
                sides, later = rest.shape[:2], rest.shape[2:]
                if step == len(shares):
                    core = self._loaded(rest)
                else:
                    matrix, loss = unfolded_at(rest, 2), spare * shares[step] / sum(shares[step:])
                    rank = min(ranks[step], *matrix.shape) if ranks else 0
                    cut = truncated(matrix, loss, 0.7 * spare, room, self._rng, rank)
                    core, spare = cut.basis, spare - max(cut.loss, 0)
                    if core.shape[1] == matrix.shape[0]:  # nothing is cut, so nothing need turn
                        core = np.eye(len(core))
                    else:
                        matrix = projected(matrix, core, room)
                    rest = matrix.reshape((core.shape[1], *later))
                    train.tails.append(cut.tails)
                train.cores.append(self._widened(core.reshape(*sides, -1), basis))
        return train

    def _loaded(self, rest: Cells) -> np.ndarray:
        self._room.require(2 * 8 * math.prod(rest.shape))
        return np.array(rest[boxes.whole(rest.shape)])

    def _widened(self, core: np.ndarray, basis: np.ndarray | None) -> np.ndarray:
        """A (rank, width, rank) core in its mode's own coordinates."""
        if basis is None:
            return core
        self._room.require(2 * 8 * core.size // core.shape[1] * len(basis))
        return self._room.hold(basis @ core)

    def _parted(self, rest: Cells, basis: np.ndarray | None, modes: Sequence[int]) -> Cells:
        """``rest`` with its second axis parted into the modes that it stands for."""
        shape = (rest.shape[0], *(self._order.shape[mode] for mode in modes), *rest.shape[2:])
        if basis is not None:
            rest = self._widened(self._loaded(rest).reshape(*rest.shape[:2], -1), basis)
        return rest.reshape(shape)
