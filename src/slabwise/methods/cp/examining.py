"""What a finished model records of its data, beside its fit."""

import math
from dataclasses import replace

from slabwise.engine.session import Session
from slabwise.methods.cp.diagnostics.soaring import model_peak, observed_peak
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import has_gaps
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source

_CONSTANT = 1e-12  # of the squared norm: a variance under this is lost in the fit's rounding


def described(model: CPModel, data: Opened) -> CPModel:
    """With what is known of the data without a read."""
    variance = _variance_share(data.source, model.missing)
    explained = 1 - (1 - model.fit) ** 2 / variance if variance > _CONSTANT else None
    explained = explained if model.loss == "gaussian" else None
    return replace(
        model,
        explained_variance=explained,
        transform=data.transform,
        store_id=data.store_id,
        table_options=data.table_options,
    )


def examined(models: list[CPModel], data: Opened, tol: float, session: Session) -> list[CPModel]:
    """``described``. Data with gaps is read for its largest cell, unless sweeps are counted."""
    source, models = data.source, [described(model, data) for model in models]
    if tol == 0 or not has_gaps(source, models[0].missing, source.survey):
        return models
    peak = observed_peak(source, session)
    peaks = (model_peak(model.loss, *model) for model in models)
    return [
        replace(model, peak_ratio=own / peak, n_reads=session.n_reads)
        for model, own in zip(models, peaks, strict=True)
    ]


def n_observed(source: Source, missing: str) -> int:
    n_cells = source.n_cells if missing == "unlisted" else math.prod(source.shape)
    return n_cells - (source.survey.n_missing if source.survey else 0)


def _variance_share(source: Source, missing: str) -> float:
    """``‖X - mean‖² / ‖X‖²``, or NaN for a store that does not know its sum."""
    if (found := source.survey) is None:
        return math.nan
    return 1 - (found.total / found.norm) ** 2 / n_observed(source, missing)
