"""What a reader found, under the names and labels that the user gives."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.lookup import LabelFinder, labels_text
from slabwise.readers.describing import check_labels, check_names, held_labels
from slabwise.readers.inputs import Batch, DenseInput, SharedBatches, SparseInput, labels_beside


def relabelled(
    data: DenseInput | SparseInput,
    mode_names: Any,
    labels: Any,
    drop_missing: bool,
    workspace: Workspace,
) -> DenseInput | SparseInput:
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
                data, rows[mode] = (
                    replace(data, labels=tuple(held)),
                    _rows(ids, wanted, names[mode]),
                )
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
    if isinstance(labels, Mapping):
        given = {check_mode(mode, names, "labels' key"): ids for mode, ids in labels.items()}
        return [given.get(mode) for mode in range(len(names))]
    if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != len(names):
        raise InputError(
            f"labels must be a dict by mode, an item for each of the {len(names)} modes, or a "
            f"tensor or a model, not {labels!r:.60}."
        )
    return list(labels)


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
