"""The end of a fit: the best start as a model, what it records of its data, and where it lies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.blocks import BlockMatrix, handed_out, over_blocks
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.cp.constraints.base import Constraint, presented
from slabwise.methods.cp.constraints.named import non_negative_modes
from slabwise.methods.cp.diagnostics.soaring import model_peak
from slabwise.methods.cp.factors import Factor, column_lengths, extremes, match_of
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.state import Iterate
from slabwise.readers.opening import Opened
from slabwise.store.header import read_header
from slabwise.store.location import PathLike, locate
from slabwise.store.matrices import StoredMatrix, column_products, row_runs, squared_lengths
from slabwise.store.models import stored_factor
from slabwise.store.sources import Source
from slabwise.store.unread_labels import UnreadLabels
from slabwise.store.writing import check_writable, overlaps, save_or_rescue

_ONE_SIDED = 0.02  # of a column's square, on its lesser side
_FEWEST_ROWS = 7  # a shorter column is one-sided by chance
_CONSTANT = 1e-12  # of the squared norm: a variance under this is lost in the fit's rounding


def model_of(
    data: Opened,
    states: Sequence[Iterate],
    converged: Sequence[bool],
    options: FitOptions,
    norm: float,
    **known: Any,
) -> CPModel:
    """`best_model`, with what is known of the data without a read."""
    model = best_model(
        states,
        converged,
        options,
        data.source.modes,
        norm,
        mode_names=data.mode_names,
        labels=data.read_labels(),
        preprocessing=data.preprocessing,
        transform=data.transform,
        _store_id=data.store_id,
        _table_options=data.table_options,
        **known,
    )
    variance = _variance_share(data.source, model.missing)
    if model.loss != "gaussian" or not variance > _CONSTANT:
        return model
    return replace(model, explained_variance=1 - (1 - model.fit) ** 2 / variance)


def best_model(
    states: Sequence[Iterate],
    converged: Sequence[bool],
    options: FitOptions,
    modes: tuple[int, ...],
    norm: float,
    **known: Any,
) -> CPModel:
    """The best of several starts, and how the others compare. ``known`` has the other fields."""
    order = sorted(range(len(states)), key=lambda n: states[n].cost)
    best, *others = (states[n] for n in order)
    axes = np.argsort(modes)
    factors = [best.factors[axis] for axis in axes]
    columns = np.argsort(-column_lengths(factors, best.rank).prod(axis=0), kind="stable")
    constraints = options.constraints(range(len(modes)))
    weights, matrices = _normalised(factors, columns, constraints)
    free = [n for n, constraint in enumerate(constraints) if constraint.signed]
    if options.upright and len(free) > 1 and len(matrices[free[-1]]) >= _FEWEST_ROWS:
        for mode, turns in zip(free, _upright([matrices[n] for n in free]), strict=True):
            matrices[mode] *= turns
    final = np.argsort(columns if options.fixed_modes else -weights, kind="stable")
    if (np.diff(final) < 0).any():
        columns, weights, matrices = columns[final], weights[final], [m[:, final] for m in matrices]
    matches = [match_of(best.factors, other.factors, best.rank, best.rank) for other in others]
    return CPModel(
        weights=weights * norm,
        factors=list(map(handed_out, matrices)),
        fit=best.history[-1],
        loss=options.loss_name,
        delta=options.delta,
        deviance=deviance if math.isfinite(deviance := best.deviance * norm * norm) else None,
        history=list(best.history),
        n_iter=len(best.history),
        converged=converged[order[0]],
        mode_order=(modes[0], *sorted(modes[1:])),
        non_negative=non_negative_modes(options.named),
        constraints=dict(options.named),
        l2=options.l2,
        missing=options.missing,
        unobserved={
            m: rows for m, rows in sorted(zip(modes, best.unobserved, strict=False)) if len(rows)
        },
        runaways=tuple(np.flatnonzero(np.isin(columns, best.runaways)).tolist()),
        other_fits=tuple(other.history[-1] for other in others),
        other_matches=tuple(matches),
        **known,
    )


def _normalised(
    factors: list[Factor], order: np.ndarray, constraints: Sequence[Constraint]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Weights and unit columns, in ``order``. The last signed mode has the signs."""
    lengths, flipped = column_lengths(factors, len(order))[:, order], np.ones(len(order))
    matrices, signed = [], [constraint.signed for constraint in constraints]
    last = max(np.flatnonzero(signed), default=None)
    for mode, factor in enumerate(factors):
        if isinstance(matrix := factor.matrix, BlockMatrix):
            matrix = matrix[:, order]
        else:
            matrix = matrix.take(order, axis=1).astype(np.float64, copy=False)
        signs = np.where(np.greater_equal(*extremes(matrix)), 1.0, -1.0)
        signs = flipped if mode == last else signs if signed[mode] else np.ones(len(order))
        flipped = flipped * signs
        vanished = lengths[mode] == 0
        matrix *= np.where(vanished, 0, signs) / np.where(vanished, 1, lengths[mode])
        matrix, lengths[mode] = presented(matrix, lengths[mode], constraints[mode])
        matrices.append(matrix)
    return lengths.prod(axis=0), matrices


def _upright(matrices: list[np.ndarray]) -> np.ndarray:
    """Signs, as (matrix, column). If a column of the last is one-sided and upside down, a clearly
    more two-sided one takes its sign."""
    signs = np.ones((len(matrices), matrices[0].shape[1]))
    lesser = over_blocks(_squares_above, matrices[-1])
    if (lesser < _ONE_SIDED).any():
        shares = np.array([over_blocks(_squares_above, matrix) for matrix in matrices[:-1]])
        shares = np.minimum(shares, 1 - shares)
        is_clear = shares.max(axis=0) > np.maximum(4 * lesser, _ONE_SIDED)
        turned = np.flatnonzero((lesser < _ONE_SIDED) & is_clear)
        signs[-1, turned] = signs[shares.argmax(axis=0)[turned], turned] = -1
    return signs


def _squares_above(matrix: np.ndarray) -> np.ndarray:
    return sum(squared_lengths(np.maximum(rows, 0)) for _, rows in row_runs(matrix))  # type: ignore[return-value]


def examined(model: CPModel, observed_peak: float) -> CPModel:
    return replace(model, peak_ratio=model_peak(model.loss, *model) / observed_peak)


def _variance_share(source: Source, missing: str) -> float:
    """``‖X - mean‖² / ‖X‖²``, or NaN for a store that does not know its sum."""
    if (found := source.survey) is None:
        return math.nan
    return 1 - (found.total / found.norm) ** 2 / source.n_observed(missing)


def check_out(out: PathLike | None, overwrite: bool, tensor: Any, checkpoint: Any) -> None:
    """Refuse now what would otherwise be refused after the fit."""
    if out is None:
        return
    if overlaps(out, getattr(tensor, "path", tensor), checkpoint):
        raise InputError(
            f"out={locate(out)} overlaps the input or the checkpoint. Choose another path."
        )
    check_writable(out, overwrite)


def at_hand(model: CPModel, session: Session) -> CPModel:
    """With its factors and labels in memory, if this process and each worker has ample room."""
    room = session.least_budget // 2
    stored = sum(f.nbytes for f in model.factors if isinstance(f, StoredMatrix))
    if 0 < stored <= room:
        model, room = replace(model, factors=list(map(np.asarray, model.factors))), room - stored
    if isinstance(labels := model.labels, UnreadLabels) and labels.n_bytes <= room:
        model = replace(model, labels=tuple(labels))
    return model


def written_to(model: CPModel, out: PathLike, overwrite: bool) -> CPModel:
    """The model, saved, with its large factors read from there on demand."""
    save_or_rescue(model.save, out, overwrite)
    header = read_header(locate(out))
    pairs = enumerate(map(column_products, model.factors))
    factors = [stored_factor(header, mode, gram=gram) for mode, gram in pairs]
    labels: Any = UnreadLabels(header) if isinstance(model.labels, UnreadLabels) else model.labels
    return replace(model, factors=factors, labels=labels)
