"""Whether a model is far larger in the gaps than anything that was observed.

Under Huber's loss a cell counts only as far as the model fits it, or one outlier would hide all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.errors import warn
from slabwise.methods.cp.diagnostics.against import Kruskal, with_rows
from slabwise.methods.cp.doubts import FAR_LARGER
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.growth import Arrivals
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.cells import LARGEST_FITTED, SCRATCH_BYTES
from slabwise.methods.cp.losses.named import expected
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.cp.state import Iterate
from slabwise.methods.surveying import survey_of
from slabwise.store.sources import DenseSlab, Source


def model_peak(loss: str, weights: np.ndarray, factors: Any) -> float:
    return float(expected(loss, Kruskal(weights, factors).peak()))


def observed_peaks(problem: Problem, states: Sequence[Iterate]) -> list[float]:
    """The largest observed cell, for each of a fit's models."""
    loss = problem.loss
    if not loss.delta:
        return [problem.run.reduce(Pass(largest_cell, max))] * len(states)
    networks = (Kruskal.of_loop(state.matrices, loss.norm) for state in states)
    return [problem.reduce(LARGEST_FITTED, network, loss.delta) for network in networks]


def _new_peak(model: Fitted, network: Kruskal, new: Source, session: Session) -> float:
    """The same for ``new`` slices, whose own model is ``network``."""
    if not model.delta:
        return session.reduce(new, Pass(largest_cell, max), what="Checking the gaps")
    held = 8 * sum(array.size for array in network.arrays)
    memory = Memory((1 + 3 * session.on_cluster) * held, scratch=SCRATCH_BYTES)
    a_pass = replace(LARGEST_FITTED, memory=lambda _: memory)
    return session.reduce(new, a_pass, network.by_axis(new), model.delta, what="Checking the gaps")


def largest_cell(slabs: Iterator[Any]) -> float:
    parts = (slab.cells if isinstance(slab, DenseSlab) else slab.values for slab in slabs)
    ends = (end.reduce(part, None, initial=0) for part in parts for end in (np.fmin, np.fmax))
    return max((abs(float(end)) for end in ends), default=0.0)


def grown_ratio(model: Fitted, grown: Kruskal, new: Arrivals, session: Session) -> float | None:
    """The ``peak_ratio`` of ``model`` once it has ``grown`` by the slices ``new``."""
    source = new.data.source
    if model.peak_ratio is None and not has_gaps(source, model.missing, survey_of(source, session)):
        return None
    rows = [own[new.slices] if n == new.mode else own for n, own in enumerate(grown.factors)]
    fresh = _new_peak(model, Kruskal(grown.weights, rows), source, session)
    observed = max(_old_peak(model), fresh)
    return model_peak(model.loss, *grown) / observed if observed else None


def warn_if_soaring(
    model: Fitted, loadings: np.ndarray, mode: int, new: Source, session: Session
) -> None:
    """For projected slices. They are read again only if their model is far larger than the old."""
    if new.survey is not None and not has_gaps(new, model.missing, new.survey):
        return
    network = with_rows(model, mode, loadings)
    peak, observed = model_peak(model.loss, *network), _old_peak(model)
    if peak <= FAR_LARGER * observed or not has_gaps(new, model.missing, survey_of(new, session)):
        return
    if peak > FAR_LARGER * (observed := max(observed, _new_peak(model, network, new, session))):
        row = np.linalg.norm(network.factors[mode] * model.weights, axis=1).argmax()
        warn(
            f"In missing cells the projected slices reach {peak / observed:,.1f} times the largest "
            f"observed value, so loadings such as those of slice {row} are unfounded. Leave out "
            "slices with few observed cells, or fit the model with l2."
        )


def _old_peak(model: Fitted) -> float:
    """The largest cell of the model's own data, as far as the model tells."""
    return model_peak(model.loss, model.weights, model.factors) / (model.peak_ratio or 1)
