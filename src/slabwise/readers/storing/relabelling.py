"""What a reader found, under the names and labels that the user gives."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import LabelFinder, labels_text
from slabwise.readers.describing import check_labels, check_names, held_labels, labels_by_mode
from slabwise.readers.inputs import Batch, Input, SharedBatches, SparseInput, labels_beside


def relabelled(
    data: Input,
    mode_names: Any,
    labels: Any,
    drop_missing: bool,
    workspace: Workspace,
) -> Input:
    """A mode with no labels gets them by position. One with labels is lined up by label."""
    names = check_names(data.mode_names if mode_names is None else mode_names, len(data.shape))
    data, own = replace(data, mode_names=names), data.labels or (None,) * len(names)
    if labels is None:
        return data
    given = _by_mode(labels, names)
    shape = [
        length if ids is None or not hasattr(wanted, "__len__") else len(wanted)
        for length, ids, wanted in zip(data.shape, own, given, strict=True)
    ]
    final, held, rows = list(own), list(own), {}
    for mode, wanted in enumerate(check_labels(given, shape, names)):
        if wanted is not None:
            final[mode] = wanted
            if own[mode] is not None:
                held[mode] = ids = held_labels(own[mode], names[mode], workspace)
                data = replace(data, labels=tuple(held))
                rows[mode] = _rows(ids, wanted, names[mode])
                if (spelt := labels_beside(data, mode, wanted)) is not ids:
                    exact = LabelFinder(wanted).find(spelt)
                    rows[mode] = np.where(exact < 0, rows[mode], exact)
    if isinstance(data, SparseInput):
        move = partial(_moved, names, held, rows, drop_missing)
        return replace(
            data,
            shape=tuple(shape),
            labels=tuple(final),
            batches=SharedBatches.of(data.batches).then(move, _tell_dropped),
            spelling=None if rows else data.spelling,
        )
    for mode, places in rows.items():
        if not np.array_equal(places, np.arange(shape[mode])):
            raise InputError(
                f'Mode "{names[mode]}" of this dense array has labels of its own, which differ '
                "from those given. Leave it out of labels, or replace them with save_tensor."
            )
    return replace(data, labels=tuple(final))


def _by_mode(labels: Any, names: tuple[str, ...]) -> list[Any]:
    if hasattr(labels, "mode_names") and hasattr(labels, "labels"):
        pairs = zip(labels.mode_names, labels.labels, strict=True)
        if not (shared := {name: ids for name, ids in pairs if name in names and ids is not None}):
            raise InputError(
                f"labels has no labelled mode named as one of {', '.join(names)}. Give a dict of "
                "labels by mode."
            )
        labels = shared
    return labels_by_mode(labels, names)


def _rows(own: np.ndarray, wanted: np.ndarray, name: str) -> np.ndarray:
    import pandas as pd

    if len(twice := wanted[pd.Index(wanted, dtype=wanted.dtype).duplicated()]):
        raise InputError(
            f'The labels given for mode "{name}" hold {labels_text(twice[:1])} twice. List it once.'
        )
    return LabelFinder(wanted).find(own)


def _moved(
    names: tuple[str, ...], labels: list[Any], rows: dict[int, np.ndarray], drop: bool, batch: Batch
) -> Batch:
    coords, values = batch
    coords, kept = coords.astype(np.int64), np.ones(len(values), bool)
    for mode, places in rows.items():
        moved = places[coords[:, mode]]
        if not drop and (moved < 0).any():
            ids = labels[mode][np.unique(coords[moved < 0, mode])]
            raise InputError(
                f'Mode "{names[mode]}" has {labels_text(ids)} in the data, but '
                "not in the labels given. Add them, or drop such rows with drop_missing=True or "
                "--drop-missing."
            )
        coords[:, mode], kept = moved, kept & (moved >= 0)
    return coords[kept], values[kept]


def _tell_dropped(n_read: int, n_kept: int) -> None:
    if n_read and not n_kept:
        raise InputError("No row has ids among the labels given. Check that they are spelt alike.")
    if (n_dropped := n_read - n_kept) > 0:
        note(f"Dropped {n_dropped:,} of {n_read:,} rows for an id that is not among the labels.")
