"""Other programs' Zarr data. An array that holds its values as they are is used in place."""

import base64
import math
import struct
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from slabwise.engine.windows import SourceArray
from slabwise.errors import InputError, note
from slabwise.readers.arrays.choosing import choose, reading
from slabwise.readers.arrays.labelled import coordinate_labels, describing_variables
from slabwise.readers.arrays.lazy import UnpackedArray
from slabwise.readers.arrays.packing import packing_of
from slabwise.readers.describing import distinct_names
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import DenseInput
from slabwise.store import foreign
from slabwise.store.borrowed import ZarrSource

_FORM = "Zarr"


def read_zarr(location: str, variable: str | None) -> DenseInput:
    with reading(location, _FORM):
        node = foreign.open_node(location)
        if hasattr(node, "shape") and variable is not None:
            raise InputError(f"{location} is a single array. Leave variable (--variable) out.")
        return _described(node if hasattr(node, "shape") else _chosen(node, location, variable))


def read_zarr_array(array: Any) -> DenseInput:
    """A ``zarr.Array``, as it is now: one from consolidated metadata may have grown since."""
    with reading(array.store_path, _FORM):
        current = foreign.reopened(array)
        if current.shape != array.shape:
            note(
                f"The Zarr array has the shape {current.shape}, and all of it is read. The object "
                f"says {array.shape}: it, or its group's consolidated metadata, is out of date."
            )
            array = current
        return _described(array)


def _chosen(group: Any, location: str, variable: str | None) -> Any:
    if variable is None and (levels := _pyramid(group.attrs).get("datasets")):
        variable = levels[0]["path"]
        note(f"{location} is a pyramid of images. Reading its finest level, {quoted(variable)}.")
    if variable is not None and (array := foreign.member(group, str(variable))) is not None:
        return array
    arrays = foreign.arrays_in(group)
    if not arrays and "://" in location:
        raise InputError(
            f"{location} lists no arrays. If its server lists no folders, give the URL of the "
            "array, or name it with ingest(..., variable=) or slabwise ingest --variable."
        )
    shapes = {name: array.shape for name, array in arrays.items() if array.dtype.kind in "biufc"}
    lesser = describing_variables((name, array.attrs) for name, array in arrays.items())
    return arrays[choose(location, shapes, variable, lesser)]


def _pyramid(attributes: Any) -> dict[str, Any]:
    """What an OME-Zarr group says of its image, or nothing."""
    scales = dict(attributes.get("ome") or attributes).get("multiscales")
    return scales[0] if isinstance(scales, list) and scales and isinstance(scales[0], dict) else {}


def _described(array: Any) -> DenseInput:
    names, group = foreign.dimension_names(array), None
    if names or PurePosixPath(str(array.store_path)).name.isdecimal():  # as a pyramid's levels are
        group = foreign.group_of(array)
    pyramid = {} if group is None else _pyramid(group.attrs)
    axes = tuple(
        each["name"] if isinstance(each, dict) else each for each in pyramid.get("axes", ())
    )
    names = names or (axes if len(axes) == array.ndim else None)
    labels = None
    if names and group is not None:
        labels = tuple(_labels(group, *each) for each in zip(names, array.shape, strict=True))
    packing = packing_of(_attributes(array, bool(pyramid)), array.dtype, array.store_path)
    if packing.has_gaps or packing.is_scaled or packing.dtype.kind != array.dtype.kind:
        array = UnpackedArray(SourceArray(ZarrSource(array), math.prod(array.shape)), packing)
    return DenseInput(array, distinct_names(names) if names else None, labels)


def _labels(group: Any, name: str | None, length: int) -> np.ndarray | None:
    coordinate = foreign.member(group, name) if name else None
    if coordinate is None or foreign.dimension_names(coordinate) != (name,):
        return None
    attributes = _attributes(coordinate, is_image=False)
    if attributes.get("_FillValue") == 0:  # Zarr's default, and no coordinate's mark for a gap
        del attributes["_FillValue"]
    return coordinate_labels(str(name), np.asarray(coordinate[...]), attributes, length)


def _attributes(array: Any, is_image: bool) -> dict[str, Any]:
    """With ``_FillValue`` as a number, wherever xarray has put it."""
    attributes = dict(array.attrs)
    mark = attributes.get("_FillValue")
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and not is_image:
        attributes.setdefault("_FillValue", array.metadata.fill_value)
    elif isinstance(mark, str) and len(mark) == 12 and mark.endswith("="):
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(mark))
    return attributes
