"""Where new data goes in a store: its modes by name, and its indices by label."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from slabwise.errors import InputError, note
from slabwise.lookup import extend_labels, labels_text, match_labels, match_modes
from slabwise.readers.describing import check_names, names_and_labels
from slabwise.readers.inputs import Input, SparseInput, labels_beside
from slabwise.readers.labels import note_new_lookalikes
from slabwise.readers.tables.times import Bucket, note_holes
from slabwise.store.labels import Labels
from slabwise.store.tensor import Tensor

_SIDES = ("the new data", "the store")
_MOST_EMPTY_BUCKETS = 1_000_000
_RECENT = 20  # labels, which show the step of an axis of times


class Placement(NamedTuple):
    """Each field has an item for each mode of the store."""

    order: tuple[int, ...]  # that mode's number in the new data
    rows: tuple[np.ndarray | None, ...]  # the store's index for each of the new data's, or None
    shape: tuple[int, ...]  # of the grown store
    labels: Labels  # of the grown store


def in_store_terms(data: Input, tensor: Tensor, by_position: bool) -> tuple[Input, tuple[int, ...]]:
    """``data`` with the store's names for its modes, and its number for each of the store's."""
    names = check_names(None if by_position else data.mode_names, len(data.shape))
    order = match_modes(names, tensor.mode_names, _SIDES)
    return replace(data, mode_names=tuple(tensor.mode_names[n] for n in np.argsort(order))), order


def placement(
    tensor: Tensor,
    data: Input,
    order: tuple[int, ...],
    buckets: Sequence[str | None],
) -> Placement:
    """Slices with no labels follow the store's last, unless the data states its indices.

    ``buckets`` has a frequency or None for each of the data's modes, or is empty.
    """
    _, own_labels = names_and_labels(data)
    placed, indexed = [], isinstance(data, SparseInput) and data.is_indexed
    for mode, axis in enumerate(order):
        own, length = own_labels[axis], data.shape[axis]
        if own is not None and (labels := tensor.labels[mode]) is not None:
            own = labels_beside(data, axis, labels)
            placed.append(_by_label(tensor, mode, own, buckets[axis] if buckets else None))
        else:
            _check_positions(tensor, mode, length, own, indexed)
            known = tensor.shape[mode]
            follows = mode == tensor.slab_mode and not indexed
            rows = np.arange(known, known + length) if follows else None
            placed.append((rows, known + length if follows else max(known, length), None))
    rows, shape, grown = zip(*placed, strict=True)
    kept = (old if new is None else new for old, new in zip(tensor.labels, grown, strict=True))
    return Placement(order, rows, shape, tuple(kept))


def _by_label(
    tensor: Tensor, mode: int, own: np.ndarray, bucket: str | None
) -> tuple[np.ndarray | None, int, np.ndarray | None]:
    known, name = tensor.labels[mode], tensor.mode_names[mode]
    assert known is not None
    if not tensor.is_sparse and mode != tensor.slab_mode:
        try:
            picks = match_labels(own, known, name, _SIDES)
        except InputError as error:
            raise InputError(f"{error} {_grows_only(tensor)}") from None
        return None if picks is None else np.argsort(picks), len(known), None
    labels, rows = extend_labels(known, own, name, _SIDES)
    if not tensor.is_sparse and len(there := own[rows < len(known)]):
        raise InputError(
            f'The store already has {labels_text(there)} in mode "{name}", and a dense store '
            "takes only new slices. Leave out those that it has."
        )
    if bucket is not None and known.dtype.kind == "M" and len(labels) > len(known):
        labels, rows = _with_empty_buckets(known, labels[rows], name, bucket)
    new = labels[len(known) :]
    if len(new) and labels.dtype == object:
        note_new_lookalikes(labels[: len(known)], new, name)
    if len(new) and bucket is None and tensor.is_sparse and (new > labels[len(known) - 1]).all():
        note_holes(labels[max(len(known) - _RECENT, 0) :], name, min(len(known), _RECENT))
    is_ordered = labels.dtype.kind == "M" or (labels.dtype.kind != "O" and mode == tensor.slab_mode)
    if is_ordered and len(early := new[new < known[-1]]) and (known[1:] > known[:-1]).all():
        note(
            f'Mode "{name}" is no longer in order: {labels_text(early)} now follows '
            f"{labels_text(known[-1:])}, since the labels that were there keep their indices."
        )
    return rows, len(labels), labels


def _with_empty_buckets(
    known: np.ndarray, own: np.ndarray, name: str, bucket: str
) -> tuple[np.ndarray, np.ndarray]:
    """As ``extend_labels``, with the buckets too that lie between the old and the new."""
    spans, ends = Bucket(bucket), np.array([known.min(), known.max(), own.min(), own.max()])
    gaps = [(ends[3], ends[0]), (ends[1], ends[2])]
    if (count := max(spans.count(*gap) for gap in gaps)) > _MOST_EMPTY_BUCKETS:
        raise InputError(
            f'Mode "{name}" would get {count:,} empty buckets, between the store\'s times and '
            f"{labels_text(ends[2:])}. Correct the stray times."
        )
    wanted = np.unique(np.concatenate([own, *(spans.between(*gap) for gap in gaps)]))
    labels, rows = extend_labels(known, wanted, name, _SIDES)
    return labels, rows[wanted.searchsorted(own)]


def _check_positions(
    tensor: Tensor, mode: int, length: int, own: np.ndarray | None, indexed: bool
) -> None:
    """Refuse a mode that lacks labels on one side or both, where positions will not do."""
    name, known = tensor.mode_names[mode], tensor.shape[mode]
    is_labelled, is_cut = tensor.labels[mode] is not None, mode == tensor.slab_mode
    if own is not None and tensor.is_sparse:
        raise InputError(
            f'Mode "{name}" of the store has no labels, so those of the new data, '
            f"{labels_text(own)}, have no place in it. Pass data that has none, or copy the "
            "store with save_tensor(..., labels=...)."
        )
    if own is not None and is_cut:
        note(f'Mode "{name}" of the store has no labels, so those of the new slices are dropped.')
    fits = length <= known if indexed else length == known and not is_cut
    if is_labelled and not fits and (tensor.is_sparse or is_cut):
        raise InputError(
            f'Mode "{name}" of the store has labels, and the new data has none for it. '
            f'Give them, as in labels={{"{name}": [...]}}.'
        )
    if not tensor.is_sparse and not is_cut and length != known:
        raise InputError(
            f'Mode "{name}" has length {known:,} in the store and {length:,} in the new data. '
            + _grows_only(tensor)
        )


def _grows_only(tensor: Tensor) -> str:
    return (
        f'A dense store grows only along its slab mode, "{tensor.mode_names[tensor.slab_mode]}". '
        "To grow another, copy it with save_tensor(..., slab_mode=...)."
    )
