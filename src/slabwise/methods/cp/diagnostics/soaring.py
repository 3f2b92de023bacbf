"""Whether a model is far larger in the gaps of new slices than anything that was observed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.engine.passes import Pass
from slabwise.engine.session import Session
from slabwise.errors import warn
from slabwise.methods.cp.diagnostics.against import Kruskal, with_rows
from slabwise.methods.cp.doubts import FAR_LARGER
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.losses.named import expected
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import survey_of
from slabwise.store.sources import DenseSlab, Source


def model_peak(loss: str, weights: np.ndarray, factors: Any) -> float:
    return float(expected(loss, Kruskal(weights, factors).peak()))


def observed_peak(source: Source, session: Session) -> float:
    return session.reduce(source, Pass(largest_cell, max), what="Checking the gaps")


def largest_cell(slabs: Iterator[Any]) -> float:
    parts = (slab.cells if isinstance(slab, DenseSlab) else slab.values for slab in slabs)
    ends = (end.reduce(part, None, initial=0) for part in parts for end in (np.fmin, np.fmax))
    return max((abs(float(end)) for end in ends), default=0.0)


def grown_ratio(model: Fitted, grown: Kruskal, new: Source, session: Session) -> float | None:
    """The ``peak_ratio`` of ``model`` once it has ``grown`` by the slices ``new``."""
    if model.peak_ratio is None and not has_gaps(new, model.missing, survey_of(new, session)):
        return None
    observed = max(_old_peak(model), observed_peak(new, session))
    return model_peak(model.loss, *grown) / observed if observed else None


def warn_if_soaring(
    model: Fitted, loadings: np.ndarray, mode: int, new: Source, session: Session
) -> None:
    """For projected slices. They are read again only if their model is far larger than the old."""
    if new.survey is not None and not has_gaps(new, model.missing, new.survey):
        return
    factors = with_rows(model, mode, loadings).factors
    peak, observed = model_peak(model.loss, model.weights, factors), _old_peak(model)
    if peak <= FAR_LARGER * observed or not has_gaps(new, model.missing, survey_of(new, session)):
        return
    if peak > FAR_LARGER * (observed := max(observed, observed_peak(new, session))):
        row = np.linalg.norm(factors[mode] * model.weights, axis=1).argmax()
        warn(
            f"In missing cells the projected slices reach {peak / observed:,.1f} times the largest "
            f"observed value, so loadings such as those of slice {row} are unfounded. Leave out "
            "slices with few observed cells, or fit the model with l2."
        )


def _old_peak(model: Fitted) -> float:
    """The largest cell of the model's own data, as far as the model tells."""
    return model_peak(model.loss, model.weights, model.factors) / (model.peak_ratio or 1)
