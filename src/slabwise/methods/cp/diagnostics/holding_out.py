"""A seeded share of the cells, left out of a fit, and the error of models on them."""

import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.checks import check_random_state
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.diagnostics.deviances import slice_deviances
from slabwise.methods.cp.diagnostics.residuals import slice_errors
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.options import has_gaps, has_zeros
from slabwise.methods.surveying import survey_of
from slabwise.readers.derived import DensifiedSource, DerivedSource
from slabwise.readers.inputs import Batch, SparseInput
from slabwise.readers.objects import entries_per_batch
from slabwise.readers.opening import Opened, sparse_source
from slabwise.readers.routing import stored_batches
from slabwise.store.boxes import Box
from slabwise.store.sources import DenseSlab, DenseSource, Source

_FEW_CELLS, _CELLS_PER_ENTRY = 1 << 22, 8  # within either, a sparse tensor's zeros are visited
_HEDGE = 1e-3


def check_holdout(share: Any) -> float:
    if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
        raise InputError(
            f"holdout must be a share of the cells between 0 and 1, such as 0.1, not {share!r:.60}."
        )
    return float(share)


class Lottery(NamedTuple):
    """Draws cells by a hash of their indices, so that no cut of the data shows in the choice.

    ``keys`` has a random number for each row of each mode. Equal keys draw whole fibres.
    """

    keys: list[np.ndarray]
    share: float

    def draws(self, keys: Iterable[np.ndarray]) -> np.ndarray:
        mixed = functools.reduce(np.add, keys)
        mixed ^= mixed >> 16
        mixed *= np.uint32(0x85EBCA6B)
        mixed ^= mixed >> 13
        mixed *= np.uint32(0xC2B2AE35)
        return mixed < np.uint32(self.share * 2**32)


class DrawnSource(DerivedSource):
    """The cells that were ``drawn``, or the others. The rest are NaN."""

    def __init__(self, inner: DenseSource, lottery: Lottery, drawn: bool) -> None:
        super().__init__(inner, inner.shape, np.dtype(np.float64), inner.modes)
        self._lottery, self._drawn = lottery, drawn
        self.in_memory, self.private = False, inner.private or inner.in_memory
        self.read_copies, self.contiguous = inner.read_copies + 3, True

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        keys = [self._lottery.keys[mode] for mode in self.modes]
        for box, cells in self.inner.read(spans):
            own = np.ix_(*(each[side] for each, side in zip(keys, box, strict=True)))
            cells = cells.astype(np.float64, "C")
            np.copyto(cells, np.nan, where=self._lottery.draws(own) != self._drawn)
            yield DenseSlab(box, cells)


class HeldCells:
    """``kept`` is the data to fit. If the gaps are whole fibres ``along`` a mode, so is the rest.

    A large sparse tensor has too many zeros to leave out one by one. Its drawn entries are set to
    zero instead, and the others are scaled up, so that the expected tensor stays the same.
    Cells that must stay 0 or 1 are not scaled.
    """

    def __init__(
        self,
        data: Opened,
        share: float,
        missing: str,
        random_state: Any,
        session: Session,
        loss: Any = None,
    ) -> None:
        scales = loss != "bernoulli"
        source, self._missing, self._session = data.source.prepared(), missing, session
        zeros = has_zeros(source, missing)
        if zeros and math.prod(source.shape) <= max(_FEW_CELLS, _CELLS_PER_ENTRY * source.n_cells):
            source, zeros = DensifiedSource(source, 0.0), False
            self.along = None
        else:
            self.along = _gaps_run_along(source, session)
        rng = check_random_state(random_state).spawn(1)[0]
        keys = [rng.integers(2**32, size=length, dtype=np.uint32) for length in source.shape]
        if self.along is not None:
            keys[self.along][:] = 0
        lottery, self._thinned = Lottery(keys, share), share if zeros else 1.0
        if isinstance(source, DenseSource):
            kept, held = (DrawnSource(source, lottery, drawn) for drawn in (False, True))
            kept.survey, self._held = survey_of(kept, session), held
            held.survey = survey_of(held, session)
            held_norm = held.survey.norm
        else:
            kept = _entries(source, lottery, False, 1 / (1 - share * zeros * scales), session)
            self._thinned /= 1 - share * zeros * (not scales)
            self._held = _entries(source, lottery, True, 1.0, session)
            held_norm = survey_of(self._held, session).norm
        if held_norm == 0:
            raise InputError(f"holdout={share:g} leaves out no cell but zeros and gaps. Raise it.")
        self._first: tuple[Fitted, float] | None = None
        self.kept = replace(data, source=kept, store_id=None)

    def error(self, weights: np.ndarray, factors: Sequence[np.ndarray]) -> float:
        """``‖X - M‖ / ‖X‖`` over the share, from one read."""
        model, mode = Kruskal(weights * self._thinned, factors), int(np.argmin(self._held.shape))
        found = slice_errors(model, self._held, mode, self._missing, self._session)
        error = math.hypot(*found["residual"]) / math.hypot(*found["norm"])
        if self._thinned == 1:
            return error
        return math.sqrt(max(1 + (error**2 - 1) / self._thinned, 0))  # M is spread over the share

    def error_of(self, fitted: Fitted) -> float:
        """``error``, or under another loss the root of the deviance over that of the mean.

        A little of the mean is added to a model of counts, as one count in a row that was left
        empty would otherwise cost it everything.
        """
        if fitted.loss == "gaussian":
            return self.error(fitted.weights, fitted.factors)
        held, session, mode = self._held, self._session, int(np.argmin(self._held.shape))
        model = Kruskal(fitted.weights * self._thinned, fitted.factors)
        mean = survey_of(held, session).total / held.n_observed(self._missing)
        flat = Kruskal(np.array([mean]), [np.ones((length, 1)) for length in held.shape])
        if self._first is None:  # one delta judges all of Huber's models
            self._first = fitted, slice_deviances(fitted, flat, held, mode, session).sum()
        if fitted.loss != "huber":
            factors = list(map(np.hstack, zip(model.factors, flat.factors, strict=True)))
            model = Kruskal(np.append(model.weights, _HEDGE * mean), factors)
        judge, null = self._first
        return math.sqrt(slice_deviances(judge, model, held, mode, session).sum() / (null or 1))


def _gaps_run_along(source: Source, session: Session) -> int | None:
    """The one mode, if there is one, whose slices all have the same count of gaps."""
    if not isinstance(source, DenseSource) or len(source.shape) == 2:
        return None
    if not has_gaps(source, "nan", found := survey_of(source, session)):
        return None
    nothing = Kruskal(np.array([found.norm]), [np.zeros((n, 1)) for n in source.shape])
    modes = [
        mode
        for mode, length in enumerate(source.shape)
        if length > 1
        and found.n_missing % length == 0
        and not np.ptp(slice_errors(nothing, source, mode, "nan", session)["n_observed"])
    ]
    return modes[0] if len(modes) == 1 else None


def _entries(source: Any, lottery: Lottery, drawn: bool, scale: float, session: Session) -> Any:
    def batches() -> Iterator[Batch]:
        for coords, values in stored_batches(source, entries_per_batch(len(source.shape), session)):
            own = lottery.draws(map(np.take, lottery.keys, coords.T)) == drawn
            yield coords[own], values[own] * scale

    data = SparseInput(source.shape, batches(), np.dtype(np.float64))
    return sparse_source(data, source.slab_mode, session, not (source.in_memory or source.private))
