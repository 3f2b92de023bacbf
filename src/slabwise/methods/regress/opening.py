"""Whatever a user passes as data, as the parts of a table, and the columns chosen from it."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.readers.files import table_source
from slabwise.readers.opening import cut_along, open_input
from slabwise.readers.options import Options
from slabwise.readers.tables.matrix import Matrix, column_names
from slabwise.readers.tables.parts import MISSING_WORDS, Part, find_column
from slabwise.readers.tables.table import open_table
from slabwise.readers.text import quoted
from slabwise.store.borrowed import unmasked
from slabwise.store.sources import SparseSource

MISSING_CATEGORIES = frozenset(MISSING_WORDS) - {"none"}  # "none" is a common answer


def is_name(target: Any) -> bool:
    return isinstance(target, str | numbers.Integral)


def listed(option: str, names: Any) -> list[Any]:
    """The columns that an option names. One may stand by itself."""
    if names is None or is_name(names):
        return [] if names is None else [names]
    if not isinstance(names, Iterable):
        raise InputError(f"{option} must be a list of columns, but it is {names!r:.60}.")
    return list(names)


def open_parts(
    data: Any, vector: Any, expected: Sequence[Any], options: Options, session: Session
) -> list[Part]:
    """A ``vector`` that is not None becomes the last column."""
    data = _tabulated(data)
    if (table := table_source(data)) is not None:
        if vector is not None:
            table = _with_vector(table, vector)
        return open_table(table, options, session, expected)
    options.only((), "a matrix")
    source = open_input(data, session, least_order=1).source
    if len(source.shape) != 2:
        raise InputError(
            f"The data has shape {source.shape}. Pass a table, or a matrix with a row for each "
            "case."
        )
    if isinstance(source, SparseSource) and source.slab_mode:
        source = cut_along(source, 0, session)
    if vector is not None:
        vector = _as_series(vector, source.shape[0], column_names(source.shape[1]))
    return [Matrix(source.prepared(), vector, session)]


def _tabulated(data: Any) -> Any:
    """A vector as one column, and a dict or an array that holds text as a DataFrame."""
    if isinstance(data, pd.Series):
        return data.to_frame("x0" if data.name is None else data.name)
    try:
        if isinstance(data, dict):
            return pd.DataFrame(data)
        if not isinstance(data, list | tuple | range | np.ndarray):
            return data
        array = np.asanyarray(data)
    except ValueError as error:
        raise InputError(f"This {type(data).__name__} does not make a table: {error}") from error
    if array.dtype.names:
        return pd.DataFrame(array)
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind in "OUT" and array.ndim == 2:
        return pd.DataFrame(array, columns=column_names(array.shape[1]))
    return array


def _with_vector(table: Any, vector: Any) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            f"target must be the name of one of the table's columns, but it is {vector!r:.60}."
        )
    series = _as_series(vector, len(table), list(map(str, table.columns)))
    if isinstance(vector, pd.Series | pd.DataFrame) and not vector.index.equals(table.index):
        raise InputError(
            "The target's index is not the DataFrame's, so their rows may not match. Align them, "
            "or pass target.to_numpy() to match them by position."
        )
    if isinstance(vector, pd.Series) and vector.name is not None and vector.name in table:
        raise InputError(
            f"The target {quoted(vector.name)} is a column of the DataFrame too. Pass its name as "
            "the target, or drop it from the DataFrame."
        )
    return table.assign(**{series.name: series.array})


def _as_series(vector: Any, n_rows: int, taken: list[str]) -> pd.Series:
    if not isinstance(vector, pd.Series):
        try:
            array = unmasked(vector)
        except ValueError as error:
            raise InputError(f"The target does not make a vector: {error}") from error
        if array.shape[1:] not in ((), (1,)) or not array.ndim or array.dtype.kind == "c":
            raise InputError(
                "target must be a column's name, or a vector of real numbers or classes, but it "
                f"has shape {array.shape} and dtype {array.dtype}."
            )
        native = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
        vector = pd.Series(native.reshape(-1), copy=False)
    if len(vector) != n_rows:
        raise InputError(
            f"The target has {len(vector):,} values, but the data has {n_rows:,} rows. "
            "Give one for each row."
        )
    name = "y" if vector.name is None else str(vector.name)
    while name in taken:
        name += "_"
    return vector.rename(name)


def spelled(part: Part, name: Any) -> str:
    """A column's name as the table spells it. A matrix's columns may go by number."""
    if isinstance(name, numbers.Integral) and str(name) not in part.columns:
        name = f"x{name}" if part.columns[0] == "x0" else name
    return part.columns[find_column(part, name)]


def choose_features(
    part: Part, target: str, features: list[Any] | None, categorical: list[str]
) -> tuple[str, ...]:
    if features is None:
        if "" in part.columns:
            note(f"{part.name}: left out {part.columns.count('')} column(s) with no name.")
        features = [name for name in part.columns if name not in ("", target)]
    if len(features) > len(known := set(part.columns)) or not known.issuperset(map(str, features)):
        features = [spelled(part, name) for name in features]
    chosen = tuple(map(str, features))
    if target in (*chosen, *categorical):
        option = "features" if target in chosen else "categorical"
        raise InputError(f"{quoted(target)} is the target. Leave it out of {option}.")
    if not chosen:
        raise InputError(f"{part.name} gives no feature to explain {quoted(target)} by. Add one.")
    for name in categorical:
        if name not in chosen:
            raise InputError(f"{quoted(name)} is in categorical but not in features. Add it there.")
    return chosen


def typed_categories(data: Any) -> list[str]:
    """The columns that a DataFrame itself declares to be categorical."""
    dtypes = getattr(data, "dtypes", None)
    pairs = dtypes.items() if isinstance(dtypes, pd.Series) else ()
    return [str(name) for name, dtype in pairs if isinstance(dtype, pd.CategoricalDtype)]
