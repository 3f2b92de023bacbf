"""A model's slices, and new ones: their loadings, residuals and leverage."""

from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.lookup import label_index
from slabwise.methods.compress.residuals import slice_residuals
from slabwise.methods.cp.diagnostics import matching
from slabwise.methods.cp.diagnostics.against import Kruskal, with_rows
from slabwise.methods.cp.diagnostics.deviances import null_deviance, slice_deviances
from slabwise.methods.cp.diagnostics.projection import projected
from slabwise.methods.cp.fitted import Fitted
from slabwise.readers.opening import Opened
from slabwise.store.sources import Source, SparseSource

_CACHED_CELLS = 1 << 16  # a block and its model stay in the cache
_FLAT = 1e-14  # of a unit column's square: the loadings differ by rounding alone


def project(model: Fitted, tensor: Any, mode: int, as_frame: bool, engine: Engine | None) -> Any:
    with open_session(engine) as session:
        data = _new_slices(model, tensor, mode, session)
        loadings = projected(model, data.source, mode, session)
        if not as_frame:
            return loadings
        scores = {f"component_{r}": column for r, column in enumerate(loadings.T)}
        return _table(model, data, mode, loadings, session, scores)


def projected_fit(model: Fitted, tensor: Any, mode: int, engine: Engine | None) -> float:
    """``CPModel.fit`` for new slices, at their best loadings."""
    with open_session(engine) as session:
        source = _new_slices(model, tensor, mode, session).source
        network = with_rows(model, mode, projected(model, source, mode, session))
        if model.loss != "gaussian":
            deviance = slice_deviances(model, network, source, mode, session).sum()
            return float(1 - deviance / null_deviance(model, source, session))
        errors = slice_errors(network, source, mode, model.missing, session)
    residual, norm = (np.hypot.reduce(errors[name]) for name in ("residual", "norm"))
    return float(1 - residual / norm) if norm else 1.0


def _new_slices(model: Fitted, tensor: Any, mode: int, session: Session) -> Opened:
    data = matching.opened_for(model, tensor, session, mode)
    data = matching.shared_rows(model, data, mode, session)
    return matching.in_model_units(model, data, session, mode)


def residuals(model: Fitted, tensor: Any, mode: int, engine: Engine | None) -> Any:
    with open_session(engine) as session:
        data = matching.opened_for(model, tensor, session)
        matching.mode_order(model, data)  # slices with no labels can only be the model's own
        data = matching.shared_rows(model, data, mode, session)
        rows = matching.model_rows(model, mode, data.labels[mode])
        data = matching.in_model_units(model, data, session, None if rows is None else mode)
        loadings = model.factors[mode].copy()
        loadings[model.unobserved.get(mode, [])] = np.nan
        if rows is not None:
            loadings = loadings[rows]
            if (new := rows < 0).any():
                loadings[new] = projected(model, data.source, mode, session)[new]
        return _table(model, data, mode, loadings, session, {})


def _table(
    model: Fitted, data: Opened, mode: int, loadings: np.ndarray, session: Session, first: Any
) -> Any:
    import pandas as pd

    session.held += 4 * loadings.nbytes  # and the copies that their leverage takes
    network = with_rows(model, mode, loadings)
    columns = slice_errors(network, data.source, mode, model.missing, session)
    del columns["error"]
    if model.loss != "gaussian":
        columns["deviance"] = slice_deviances(model, network, data.source, mode, session)
    if model.loss == "bernoulli":
        columns |= _by_deviance(columns["deviance"], columns["norm"] ** 2, columns["n_observed"])
    labels = data.labels[mode]
    if labels is None and not first:
        labels = model.labels[mode]
    index = label_index(labels, len(loadings), model.mode_names[mode])
    return pd.DataFrame(first | columns | {"leverage": leverage(model, mode, loadings)}, index)


def _by_deviance(deviance: np.ndarray, ones: np.ndarray, n_cells: np.ndarray) -> dict[str, Any]:
    """For 0/1 cells, whose squared error would take a visit to every zero."""
    from scipy.special import entr

    share = (ones.round() / np.maximum(n_cells, 1)).clip(0, 1)
    null = 2 * n_cells * (entr(share) + entr(1 - share))
    return {"residual": np.sqrt(deviance), "fit": 1 - deviance / np.where(null > 0, null, np.nan)}


def slice_errors(
    network: Kruskal, source: Source, mode: int, missing: str, session: Session
) -> dict[str, np.ndarray]:
    """One read. A model of listed cells may be set against dense data too."""
    missing = missing if isinstance(source, SparseSource) else "nan"
    return slice_residuals(network, source, mode, missing, session, _CACHED_CELLS)


def leverage(model: Fitted, mode: int, loadings: np.ndarray) -> np.ndarray:
    """``1 / n + T² / (n - 1)``, by the mean and covariance of the model's own n rows.

    That is the hat matrix's diagonal with an intercept, without which an idle slice looks usual.
    """
    alive = model.weights > 0
    own = np.delete(model.factors[mode], model.unobserved.get(mode, []), axis=0)[:, alive]
    mean = own.mean(axis=0)
    own -= mean
    spreads, directions = np.linalg.eigh(own.T @ own)
    scores = (loadings[:, alive] - mean) @ directions
    return 1 / len(own) + scores**2 @ (1 / np.where(spreads > _FLAT, spreads, np.inf))
