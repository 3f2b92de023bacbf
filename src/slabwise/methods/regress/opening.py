"""Whatever a user passes as data, as the parts of a table, and the columns chosen from it."""

import itertools
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.kernels.survey import Survey
from slabwise.readers.files.text import quoted
from slabwise.readers.formats import table_source
from slabwise.readers.objects import is_data_frame
from slabwise.readers.opening import cut_along, open_input, sparse_source
from slabwise.readers.options import Options
from slabwise.readers.tables.libsvm import is_libsvm, own_indices, read_libsvm
from slabwise.readers.tables.matrix import Matrix, column_names, free_name
from slabwise.readers.tables.parts import MISSING_WORDS, Part, find_column
from slabwise.readers.tables.table import open_table
from slabwise.store.borrowed import EntriesSource, unmasked
from slabwise.store.sources import Source, SparseSource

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
    data: Any,
    target: Any,
    expected: Sequence[Any],
    options: Options,
    session: Session,
    indices: Callable[[int, int], range] = own_indices,
) -> list[Part]:
    """The parts of ``tabulated`` data. A ``target`` that is a vector becomes the last column.

    So do the labels of libsvm text, whose features are chosen by ``indices``.
    """
    vector, table = None if is_name(target) else target, table_source(data)
    if isinstance(table, list):
        if vector is not None:
            raise InputError(
                f"target must be the name of one of the table's columns, but it is {vector!r:.60}."
            )
        if is_libsvm(table[0], options.encoding):
            options.only(("encoding",), f"the libsvm text {data}")
            entries, labels, first = read_libsvm(table, options.encoding, session, indices)
            name = target if isinstance(target, str) else None
            source: Source = sparse_source(entries, 0, session)
            return [
                Matrix(source, pd.Series(labels, name=name, copy=False), session, str(data), first)
            ]
    if table is not None:
        table = table if vector is None else with_vector(table, vector, "target", session)[0]
        return open_table(table, options, session, expected)
    options.only((), "a matrix")
    source = _scipy_rows(data, session) or open_input(data, session, least_order=1).source
    if len(source.shape) != 2:
        raise InputError(
            f"The data has shape {source.shape}. Pass a table, or a matrix with a row for each "
            "case."
        )
    if isinstance(source, SparseSource) and source.slab_mode:
        source = cut_along(source, 0, session)
    if vector is not None:
        vector = as_series(vector, "target", session)
        check_length(vector, source.shape[0], "target")
    return [Matrix(source.prepared(), vector, session)]


def _scipy_rows(data: Any, session: Session) -> SparseSource | None:
    """A sound SciPy matrix by rows, with no sort, and if it is CSR already with no copy."""
    if not (sparse.issparse(data) and data.ndim == 2 and data.dtype.kind in "biuf"):
        return None
    is_ready = data.format == "csr" and data.indices.itemsize == 4 and data.has_canonical_format
    n_bytes = 0 if is_ready else 16 * data.nnz
    if not (data.nnz and data.shape[1] < 2**31 and n_bytes < session.memory // 8):
        return None
    rows = data if is_ready else data.astype(np.float64).tocsr()  # small integers would wrap
    rows.sum_duplicates()
    columns = rows.indices.astype(np.int32, copy=False).view(np.uint32)
    if columns.max() >= data.shape[1] or not np.isfinite(rows.data.sum()):
        return None  # the general reader names the fault
    source = EntriesSource(
        data.shape, 0, (rows.indptr.astype(np.int64), columns[:, None], rows.data), Survey()
    )
    source.held_bytes += n_bytes
    return source


def tabulated(data: Any) -> Any:
    """A vector as one column, and a dict or an array that holds text as a DataFrame."""
    if _is_series(data):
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


def _is_series(value: Any) -> bool:
    lazy = getattr(sys.modules.get("dask.dataframe"), "Series", pd.Series)
    return isinstance(value, pd.Series | lazy)


def is_column_of(table: Any, vector: Any) -> bool:
    """Whether ``vector`` is ``table[name]``, for a DataFrame of pandas' or of Dask's."""
    if not (_is_series(vector) and is_data_frame(table) and vector.name in table.columns):
        return False
    if isinstance(table, pd.DataFrame):
        return isinstance(vector, pd.Series) and vector.equals(table[vector.name])
    return getattr(vector, "_name", None) == table[vector.name]._name


def with_vector(table: Any, vector: Any, role: str, session: Session) -> tuple[Any, str]:
    """A DataFrame with ``vector``, the target or the weights, as a last column, and its name."""
    if is_data_frame(vector) and len(vector.columns) == 1:
        vector = vector[vector.columns[0]].rename(None)
    own = vector.name if _is_series(vector) else None
    if role == "target" and own is not None and own in table.columns:
        raise InputError(
            f"The target {quoted(own)} is a column of the DataFrame too. Pass its name as "
            "the target, or drop it from the DataFrame."
        )
    name = free_name(own, "y" if role == "target" else role, list(map(str, table.columns)))
    is_lazy, labelled = not isinstance(table, pd.DataFrame), _is_series(vector)
    if is_lazy and labelled and getattr(vector, "divisions", None) == table.divisions:
        meta = _beside(table._meta, vector._meta, name, role)
        joined = table.map_partitions(
            _beside, vector, name, role, meta=meta, align_dataframes=False
        )
        return joined, name
    series = as_series(vector, role, session)
    cells = series if labelled else series.array
    if not is_lazy:
        return _beside(table, cells, name, role), name
    import dask.dataframe

    # Not by map_partitions: once a partition is picked from its result, it is told that it is 0.
    ends = np.cumsum([0, *(len(each) for each in table.partitions)])
    check_length(series, ends[-1], role)
    shares = [(series.iloc if labelled else cells)[a:b] for a, b in itertools.pairwise(ends)]
    parts = map(dask.delayed(partial(_beside, name=name, role=role)), table.to_delayed(), shares)
    meta = table._meta.assign(**{name: series.array[:0]})
    return dask.dataframe.from_delayed(list(parts), meta, verify_meta=False), name


def _beside(frame: pd.DataFrame, vector: Any, name: str, role: str) -> pd.DataFrame:
    check_length(vector, len(frame), role)
    if isinstance(vector, pd.Series) and not vector.index.equals(frame.index):
        raise InputError(
            f"The {role} vector's index is not the DataFrame's, so their rows may not match. "
            "Align them, or pass a NumPy array to match them by position."
        )
    return frame.assign(**{name: vector.array if isinstance(vector, pd.Series) else vector})


def as_series(vector: Any, role: str, session: Session) -> pd.Series:
    if isinstance(vector, pd.Series):
        return vector
    if _is_series(vector):
        session.require(64 * len(vector), f"Holding the {role}", ", or make it a column")
        return pd.concat([each.compute() for each in vector.partitions])
    try:
        array = unmasked(vector)
    except ValueError as error:
        raise InputError(f"The {role} cannot be made a vector: {error}") from error
    if array.shape[1:] not in ((), (1,)) or not array.ndim or array.dtype.kind == "c":
        raise InputError(
            f"{role} must be a column's name, or a vector with a real number or a class for each "
            f"row, but it has shape {array.shape} and dtype {array.dtype}."
        )
    native = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
    return pd.Series(native.reshape(-1), copy=False)


def check_length(vector: Any, n_rows: int, role: str) -> None:
    if len(vector) != n_rows:
        raise InputError(
            f"The {role} vector has {len(vector):,} values, but the data has {n_rows:,} rows. "
            "Give one for each row."
        )


def spelled(part: Part, name: Any) -> str:
    """A column's name as the table spells it. A matrix's columns may go by number."""
    if isinstance(name, numbers.Integral) and str(name) not in part.columns:
        name = f"x{name}" if part.columns[0] == "x0" or isinstance(part, Matrix) else name
    return part.columns[find_column(part, name)]


def choose_features(
    part: Part, target: str, weights: str | None, features: list[Any] | None, categorical: list[str]
) -> tuple[str, ...]:
    if features is None:
        if "" in part.columns:
            note(f"{part.name}: left out {part.columns.count('')} column(s) with no name.")
        features = list(itertools.filterfalse({"", target, weights}.__contains__, part.columns))
    else:
        known = set(part.columns)
        features = [str(name) if str(name) in known else spelled(part, name) for name in features]
    chosen = tuple(features)
    if target in (*chosen, *categorical):
        option = "features" if target in chosen else "categorical"
        raise InputError(f"{quoted(target)} is the target. Leave it out of {option}.")
    if len(set(chosen)) < len(chosen):
        ((name, _),) = Counter(chosen).most_common(1)
        find_column(part, name)  # the table itself may have two of that name
        raise InputError(f"Column {quoted(name)} is asked for twice. Name each column once.")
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
