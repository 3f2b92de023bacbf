"""What a new store is told about its tensor: names, labels, the slab mode and the dtype."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from slabwise.checks import check_dtype, check_mode
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import Input
from slabwise.sizes import shape_text
from slabwise.store.labels import Labels, ShelvedLabels, default_names

_LONGEST_SPARSE_CUT = 30_000_000  # the offsets take 8 bytes a slice, however empty it is


def check_names(mode_names: Any, ndim: int) -> tuple[str, ...]:
    if mode_names is None:
        return default_names(ndim)
    names = (
        tuple(mode_names)
        if np.iterable(mode_names) and not isinstance(mode_names, str | Set)
        else ()
    )
    if len(names) != ndim or not all(isinstance(n, str) for n in names) or len(set(names)) < ndim:
        raise InputError(
            f"mode_names must be {ndim} different strings, one for each mode, "
            f"but it is {mode_names!r:.200}."
        )
    for name in names:
        if any("\ud800" <= letter <= "\udfff" for letter in name):
            raise InputError(
                f"The mode name {name!a:.60} holds a lone surrogate, so it cannot be saved as "
                "text. Decode its source with the right encoding."
            )
    return tuple(map(str, names))


def distinct_names(names: Iterable[str | None]) -> tuple[str, ...]:
    """A file's names for its modes. One that comes again ends in ``_2``, as in ``cov(n, n_2)``."""
    chosen: list[str] = []
    for mode, name in enumerate(names):
        name = name or f"mode_{mode}"
        while name in chosen:
            name += "_2"
        chosen.append(name)
    return tuple(chosen)


def is_made_up(name: str) -> bool:
    """Whether we or xarray gave a mode this name, for want of any."""
    return re.fullmatch(r"(mode|dim)_\d+", name) is not None


def names_and_labels(data: Input) -> tuple[tuple[str, ...], Labels]:
    """An item of each for every mode, whatever the reader found."""
    return check_names(data.mode_names, len(data.shape)), data.labels or (None,) * len(data.shape)


def with_new_mode(
    names: Sequence[str], labels: Sequence[Any], mode: int, name: str | None, along: Any
) -> tuple[tuple[str, ...], Labels]:
    """The names and labels of slices, once they are stacked. Default names are counted anew."""
    own = [None if each in default_names(len(names)) else each for each in names]
    return distinct_names([*own[:mode], name, *own[mode:]]), (*labels[:mode], along, *labels[mode:])


def labels_by_mode(labels: Any, names: Sequence[str], own: Labels | None = None) -> list[Any]:
    """From a sequence with an item for each mode, or from a mapping by mode.

    A mode that the mapping leaves out keeps its ``own``.
    """
    if labels is None or isinstance(labels, Mapping):
        given = {check_mode(mode, names, "labels' key"): v for mode, v in (labels or {}).items()}
        return [given.get(mode, own and own[mode]) for mode in range(len(names))]
    if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != len(names):
        raise InputError(
            f"labels must hold a sequence, or None, for each of the {len(names)} modes, "
            f"or be a dict of them by mode, not {labels!r:.60}."
        )
    return list(labels)


def check_labels(
    labels: Any, shape: Sequence[int], names: Sequence[str], own: Labels | None = None
) -> Labels:
    """`labels_by_mode`, each as an array of its mode's length."""
    return tuple(map(_check_mode_labels, labels_by_mode(labels, names, own), shape, names))


def _check_mode_labels(values: Any, length: int, name: str) -> np.ndarray | None:
    if values is None:
        return None
    from slabwise.readers.labels import plain_labels

    count = len(values) if hasattr(values, "__len__") and not isinstance(values, str) else 1
    if isinstance(values, Set):
        raise InputError(f'The labels of mode "{name}" are a set, which has no order. Give a list.')
    if count != length or isinstance(values, str) or getattr(values, "ndim", 1) != 1:
        raise InputError(
            f'Mode "{name}" has length {length:,}, but {count:,} labels. '
            "Give a flat sequence with one for each index."
        )
    try:
        return plain_labels(values)
    except TypeError as error:
        raise InputError(f'Mode "{name}" lacks a label. Give numbers, dates or strings.') from error


def held_labels(labels: Any, name: str, workspace: Workspace) -> Any:
    """A mode's labels, in memory if they were on a shelf."""
    if not isinstance(labels, ShelvedLabels):
        return labels
    workspace.require(2 * labels.n_bytes, f"Holding the distinct ids of column {quoted(name)}")
    return np.concatenate([run[:] for run in labels.runs])


def choose_slab_mode(
    shape: Sequence[int], names: Sequence[str], slab_mode: Any, *, sparse: bool
) -> int:
    """The mode that the user named, or else the last, unless that is a poor cut."""
    if slab_mode is not None:
        return check_mode(slab_mode, names, "slab_mode")
    usable = [length if not sparse or length <= _LONGEST_SPARSE_CUT else 0 for length in shape]
    last, best, slice_cells = shape[-1], int(np.argmax(usable)), math.prod(shape[:-1])
    few = slice_cells >= (10_000 if last <= 4 else 4_000_000) and last < 32
    if not usable[best] or not (usable[-1] == 0 or (few and usable[best] >= 8 * last)):
        return len(shape) - 1
    note(
        f'Cutting the {shape_text(shape)} tensor along mode {best} ("{names[best]}"), because '
        f"the last mode would give too {'few' if few else 'many'} slices. slab_mode overrides this."
    )
    return best


def stored_dtype(own: Any, wanted: Any) -> np.dtype:
    """The dtype on disk: native byte order, and no wider than Zarr's widest."""
    own = check_dtype(own)
    dtype = own if wanted is None else check_dtype(wanted, "The requested dtype")
    return np.dtype(np.float64 if dtype.itemsize > 8 else dtype.newbyteorder("="))


class LossyCastError(InputError):
    """A value does not fit a dtype."""


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """``values`` as a contiguous array of ``dtype``. Only the rounding of floats is let through."""
    with np.errstate(all="ignore"):
        result = np.ascontiguousarray(values, dtype)
    if not np.can_cast(values.dtype, dtype):
        lost = np.isinf(result) & ~np.isinf(values) if dtype.kind == "f" else result != values
        if lost.any():
            raise LossyCastError(
                f"The value {values[lost][0]} cannot be stored as {dtype}. "
                'Pass a dtype that holds it, such as dtype="float64".'
            )
    return result


def cell_text(coords: Any, modes: Sequence[int], labels: Sequence[Any]) -> str:
    """A cell by its labels, for a message. ``coords`` are in the storage order ``modes``."""
    pairs = zip(np.asarray(coords)[np.argsort(modes)].tolist(), labels, strict=True)
    return ", ".join(str(index if own is None else own[index]) for index, own in pairs)


def refuse_infinite(cell: tuple[int, ...] | None) -> None:
    if cell is not None:
        raise InputError(f"Cell {cell} is infinite. Replace it with a finite number.")
