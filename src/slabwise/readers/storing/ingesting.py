"""``ingest``: a user's file or table, written as a store."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.readers.formats import is_store, read_unheld
from slabwise.readers.storing.record import ingest_record
from slabwise.readers.storing.relabelling import relabelled
from slabwise.readers.storing.saving import write_input
from slabwise.store.location import locate
from slabwise.store.tensor import Tensor
from slabwise.store.writing import check_destination


def ingest(
    file: Any,
    path: str | os.PathLike[str],
    *,
    modes: Sequence[str] | None = None,
    value: str | Literal[False] | None = None,
    transform: str | None = None,
    aggregate: str = "sum",
    bucket: Mapping[Any, str] | None = None,
    labels: Any = None,
    mode_names: Sequence[str] | None = None,
    index_base: int | Sequence[int] | None = None,
    shape: Sequence[int] | None = None,
    variable: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    header: bool | None = None,
    drop_missing: bool = False,
    slab_mode: int | str | None = None,
    dtype: Any = None,
    overwrite: bool = False,
    engine: Engine | None = None,
) -> Tensor:
    """Read a file or a table, of any size, and write it as a store.

    Entries with the same coordinates are summed. An option that does not apply to the kind of
    file is refused.

    Parameters
    ----------
    file : path, glob, URL, list of those, or DataFrame
        Coordinate text (``.tns``, ``.mtx``), a table (CSV, TSV, Parquet, a pandas or Dask
        DataFrame), or an array file (``.npy``, ``.npz``, ``.mat``, HDF5, NetCDF, Zarr).
    path : path or URL
        Where to write the store.
    modes : list of str, optional
        A table's columns of ids, one for each mode. The ids become the labels.
    value : str or False, optional
        A table's column of values. Without it, rows are counted. For coordinate text, False
        says that every column is an index, and that the values are 1.
    transform : {"log1p", "sqrt", "binary"}, optional
        Applied to the values of sparse data, after duplicates are summed or averaged. The store
        records it as `Tensor.transform`.
    aggregate : {"sum", "mean"}
        What entries with the same coordinates become. ``"mean"`` is for replicates.
    bucket : dict, optional
        For a mode of times, a pandas frequency such as ``"1h"``, ``"1D"``, ``"W"`` or ``"MS"``.
        Its labels are then the starts of all buckets from the first to the last, empty or not.
    labels : dict, list, Tensor or model, optional
        The labels of some modes, by mode. A table's mode gets just these, in this order, to line
        it up with another store or a model: an id that is not among them is an error, or is
        dropped by ``drop_missing``. A mode with no labels of its own takes them by position.
    mode_names : list of str, optional
        Names for the modes, in place of the file's own.
    index_base : int or list of int, optional
        The first index in coordinate text: 0 or 1, for all modes or for each. By default it is
        1, unless the file holds an index 0.
    shape : list of int, optional
        The shape of coordinate text. By default, the header's or the smallest that fits.
    variable : str, optional
        The array to read from a file that holds several.
    encoding : str, optional
        The encoding of a text file that is not UTF-8, such as ``"cp1252"``.
    decimal : {".", ","}, optional
        The decimal mark of a text table. With it, numbers may have thousands separators.
    sep : str, optional
        What splits a text table's cells, if it is not a comma, semicolon, tab, ``|``, ``::`` or
        spaces, or is in doubt. ``" "`` stands for any run of spaces and tabs.
    header : bool, optional
        Whether a text table has a row of names. Without one, its columns are ``column1``,
        ``column2`` and so on. It is asked for where that is in doubt.
    drop_missing : bool
        Drop and count a table's rows that lack an id or the value, instead of stopping.
    slab_mode : int or str, optional
        The mode along which the store is cut. By default the one with a ``bucket``, or else the
        last, unless that is a poor cut.
    dtype : data-type, optional
        The type to store values in. By default the file's, and float64 for text.
    overwrite : bool
        Replace a store that is already at ``path``.
    engine : Engine, optional
        The memory budget, the scratch folder, and the threads or the cluster to use.

    Returns
    -------
    Tensor
        The new store.

    Raises
    ------
    InputError
        If the file cannot be read as asked. The message names the line and the cause.

    Examples
    --------
    >>> import pandas as pd
    >>> import slabwise as sw
    >>> sales = pd.DataFrame({"shop": ["b", "a", "b"], "week": [10, 2, 10], "sold": [1, 2, 4]})
    >>> tensor = sw.ingest(sales, "sales.zarr", modes=["shop", "week"], value="sold")
    >>> tensor.labels[1].tolist()
    [2, 10]
    >>> tensor.to_numpy().tolist()
    [[2, 0], [0, 5]]
    """
    given = {
        "modes": modes,
        "value": value,
        "transform": transform,
        "aggregate": None if aggregate == "sum" else aggregate,
        "bucket": bucket,
        "index_base": index_base,
        "shape": shape,
        "variable": variable,
        "encoding": encoding,
        "decimal": decimal,
        "sep": sep,
        "header": header,
    } | ({"drop_missing": True} if drop_missing else {})
    with open_session(engine) as workspace:
        workspace.destination = check_destination(path, overwrite)
        if is_store(file):  # read as anyone's Zarr group, it would give one of its inner arrays
            raise InputError(
                f"{locate(file)} is already a Slabwise store. Use it as it is, or copy it with "
                "save_tensor."
            )
        data = read_unheld(file, workspace, **given)
        record: dict[str, Any] = {"ingest": ingest_record(file, given, data, dtype)}
        record |= {"transform": transform} if transform else {}
        data = relabelled(data, mode_names, labels, bool(drop_missing), workspace)
        return write_input(
            data,
            path,
            workspace,
            slab_mode=slab_mode,
            dtype=dtype,
            overwrite=overwrite,
            record=record,
        )
