"""MATLAB's tensors: arrays at any depth, Tensor Toolbox's tensor and sptensor, and DataSets.

A struct or an object is a tensor if it has the field ``data``, or ``subs``, ``vals`` and ``size``.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import note
from slabwise.readers.arrays.choosing import choose, reading
from slabwise.readers.arrays.lazy import LazyArray
from slabwise.readers.arrays.matlab_files import FORM, Container, variables_in
from slabwise.readers.describing import distinct_names
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import Batch, DenseInput, Input, SparseInput
from slabwise.readers.objects import entries_per_batch, inside

_DENSE = (np.ndarray, LazyArray)


def read_matlab(path: Path, variable: str | None, workspace: Workspace) -> Input:
    """``variable`` is written as in MATLAB: ``X``, ``eem.X``, ``runs{2}`` or ``batch(3).X``."""
    wanted = None if variable is None else re.sub(r"\s", "", str(variable)).replace("/", ".")
    wanted = wanted and wanted.strip(".")
    with reading(path, FORM):
        variables, shapes = variables_in(path, workspace), dict[str, tuple[int, ...]]()
        for name in sorted(variables, key=lambda name: name != _root(wanted or "")):
            shape, load = variables[name]
            shapes |= {name: shape} if shape else {n: _shape(v) for n, v in _tensors(name, load())}
            if wanted and wanted not in shapes and wanted.removesuffix(".data") in shapes:
                wanted = wanted.removesuffix(".data")
            if wanted in shapes:  # so that nothing else is loaded
                break
        # Beside a tensor, a matrix that lies inside a struct or a cell is only a detail.
        order = max((_order(s) for name, s in shapes.items() if name == _root(name)), default=0)
        lesser = [n for n, shape in shapes.items() if n != _root(n) and _order(shape) < order]
        name = choose(path, shapes, wanted, lesser)
        value = dict(_tensors(_root(name), variables[_root(name)].load()))[name]
        return _as_input(value, f"{path}: {quoted(name)}", workspace)


def _root(name: str) -> str:
    return re.split(r"[.{(]", name)[0]


def _order(shape: tuple[int, ...]) -> int:
    return sum(length > 1 for length in shape)


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Whatever in ``value`` can be read as a tensor, by the expression that names it."""
    if _shape(value):
        yield name, value
    if isinstance(value, Container):
        for number, item in enumerate(value.items.ravel("F"), 1):
            yield from _tensors(f"{name}{value.brackets[0]}{number}{value.brackets[1]}", item)
    elif isinstance(value, dict) and not _is_sptensor(value) and not _is_dataset(value):
        for field, item in value.items():
            if field != "data" or not _shape(value):
                yield from _tensors(f"{name}.{field}", item)


def _is_sptensor(fields: dict[str, Any]) -> bool:
    return fields.keys() >= {"subs", "vals", "size"} and isinstance(fields["size"], _DENSE)


def _is_dataset(fields: dict[str, Any]) -> bool:
    return fields.keys() >= {"data", "axisscale", "label"}


def _shape(value: Any) -> tuple[int, ...]:
    """A tensor's shape, or () for any other value. Only ``size`` keeps trailing 1s."""
    if isinstance(value, (*_DENSE, SparseInput)):
        return tuple(value.shape)
    if not isinstance(value, dict):
        return ()
    data = value.get("data")
    if _is_sptensor(value) or (
        isinstance(data, np.ndarray) and isinstance(value.get("size"), _DENSE)
    ):
        return tuple(int(length) for length in _vector(value["size"]))
    return data.shape if isinstance(data, _DENSE) else ()


def _vector(array: Any) -> np.ndarray:
    return array[(slice(None),)].ravel()


def _as_input(value: Any, what: str, workspace: Workspace) -> Input:
    if not isinstance(value, dict):
        return value if isinstance(value, SparseInput) else DenseInput(value)
    if _is_sptensor(value):
        return _sptensor(_shape(value), value["subs"], value["vals"], workspace)
    data = value["data"]
    if _is_dataset(value):
        return _dataset(data, value, what)
    return DenseInput(
        data if data.shape == _shape(value) else data.reshape(_shape(value), order="F")
    )


def _sptensor(shape: tuple[int, ...], subs: Any, vals: Any, workspace: Workspace) -> SparseInput:
    """``subs`` is ``(n, order)`` and counts from 1, and ``vals`` is ``(n, 1)``."""
    vals = np.zeros((0, 1)) if vals is None else vals
    count, step = int(np.prod(vals.shape)), entries_per_batch(len(shape), workspace)
    if count and (subs.shape, vals.shape) != ((count, len(shape)), (count, 1)):
        raise ValueError("the fields subs, vals and size of the sptensor do not fit together")

    def batches() -> Iterator[Batch]:
        for start in range(0, count, step):
            run = (slice(start, start + step),)
            yield inside(subs[run] - 1.0, shape), vals[run][:, 0]

    # MATLAB saves whole doubles in the smallest type that holds them, where sums might not fit.
    dtype = np.dtype(np.float64) if vals.dtype.kind in "biu" else vals.dtype
    return SparseInput(shape, batches(), dtype)


def _dataset(data: Any, fields: dict[str, Any], what: str) -> DenseInput:
    """Eigenvector's DataSet. Each of its fields has a row of cells for each mode."""

    def first(field: str, mode: int) -> Any:
        cells: Any = fields.get(field)
        has_row = isinstance(cells, Container) and cells.items.size and mode < len(cells.items)
        return cells.items[mode].flat[0] if has_row else None

    modes = range(len(data.shape))
    titles = [first("title", mode) for mode in modes]
    names = distinct_names(t[0].strip() if isinstance(t, list) and t else None for t in titles)
    labels = [_labels(first("label", m), first("axisscale", m), data.shape[m]) for m in modes]
    field = "include" if "include" in fields else "includ"
    left_out = [
        f"{length - len(_vector(kept)):,} of the {length:,} rows of {quoted(name)}"
        for mode, (name, length) in enumerate(zip(names, data.shape, strict=True))
        if isinstance(kept := first(field, mode), _DENSE) and 0 < len(_vector(kept)) < length
    ]
    if left_out:
        note(
            f"{what} is a DataSet whose field {field} leaves out {', and '.join(left_out)}. "
            "Every row is read all the same. To leave them out, save X.data(X.include{:})."
        )
    return DenseInput(data, names, tuple(labels))


def _labels(texts: Any, scale: Any, length: int) -> np.ndarray | None:
    """A mode's labels, or else its axis scale if that tells its rows apart."""
    from slabwise.readers.labels import plain_labels

    if isinstance(texts, Container):
        texts = ["".join(item or ()) for item in texts.items.flat if not isinstance(item, _DENSE)]
    if isinstance(texts, list) and len(texts) == length and any(map(str.strip, texts)):
        return plain_labels([text.strip() for text in texts])
    if isinstance(scale, _DENSE) and len(numbers := _vector(scale)) == length:
        is_distinct = len(np.unique(numbers[np.isfinite(numbers)])) == length
        return plain_labels(numbers) if is_distinct else None
    return None
