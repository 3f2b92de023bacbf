"""Columns of Arrow's as ids. Only the distinct ones become Python's objects."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from slabwise.readers.tables.parts import Distinct

_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def trimmed_ids(text: pa.Array) -> Distinct:
    """`distinct_ids`, without the spaces around them."""
    encoded = text.dictionary_encode()
    if not (bare := pc.utf8_trim(encoded.dictionary, _SPACES)).equals(encoded.dictionary):
        encoded = bare.dictionary_encode().take(encoded.indices)
    return _distinct(encoded.indices, encoded.dictionary)


def is_text(kind: pa.DataType) -> bool:
    return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)


def distinct_ids(cells: pa.Array) -> Distinct:
    """A null or an empty string is missing."""
    if types.is_dictionary(cells.type):  # whose dictionary may hold ids of other rows too
        encoded = cells.indices.dictionary_encode()
        values = cells.dictionary.take(encoded.dictionary)
    else:
        encoded = cells.dictionary_encode()
        values = encoded.dictionary
    return _distinct(encoded.indices, values)


def _distinct(indices: pa.Array, values: pa.Array) -> Distinct:
    codes = indices.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
    values = values.cast(pa.string()) if is_text(values.type) else values
    if is_text(values.type) and (empty := pc.index(values, "").as_py()) >= 0:
        values = pa.concat_arrays([values[:empty], values[empty + 1 :]])
        codes = np.where(codes == empty, -1, codes - (codes > empty))
    return Distinct(codes, _index(values))


def _index(values: pa.Array) -> pd.Index:
    kind = values.type
    if types.is_string(kind):
        with suppress(pa.ArrowInvalid):  # integers that read back as typed need no strings
            values[:1].cast(pa.int64())
            if (wholes := values.cast(pa.int64())).cast(kind).equals(values):
                return pd.Index(wholes.to_numpy())
    elif types.is_date(kind) or types.is_timestamp(kind):  # those with a zone are held in UTC
        unit = "ns" if getattr(kind, "unit", None) == "ns" else "us"
        return pd.Index(values.to_numpy(zero_copy_only=False).astype(f"M8[{unit}]"))
    elif types.is_integer(kind) or types.is_floating(kind):
        return pd.Index(values.to_numpy())
    elif types.is_duration(kind):
        return pd.Index(values.to_numpy()).astype(object)
    elif not types.is_boolean(kind):
        return pd.Index(values.to_pylist(), object, tupleize_cols=False)
    return pd.Index(values.to_numpy(zero_copy_only=False), object, copy=False)
