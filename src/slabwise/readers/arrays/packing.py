"""From stored numbers to values, by the conventions of NetCDF (CF 2.5.1 and 8.1).

xarray does not apply ``valid_range`` or the default fill value, and netCDF4 reads only NetCDF,
so the rules stand here once, for NetCDF, HDF5, Zarr and DataArrays alike.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.errors import InputError

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
RANGES = ("valid_range", "valid_min", "valid_max")
# What NetCDF leaves in a cell that was never written. Bytes have none: every one may be data.
_UNWRITTEN = {
    **{"i2": -32767, "i4": -2147483647, "i8": -9223372036854775806},
    **{"u2": 65535, "u4": 4294967295, "u8": 18446744073709551614},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}


@dataclass(frozen=True)
class Packing:
    """A value is ``stored * scale + offset``. The marks and the limits are stored numbers."""

    stored: np.dtype
    marks: tuple[Any, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    scale: Any = None
    offset: Any = None

    @property
    def is_scaled(self) -> bool:
        return self.scale not in (None, 1) or self.offset not in (None, 0)

    @property
    def has_gaps(self) -> bool:
        """Whether some stored numbers stand for missing cells."""
        return bool(self.marks) or (self.low, self.high) != (-math.inf, math.inf)

    @property
    def dtype(self) -> np.dtype:
        if not (self.is_scaled or self.has_gaps):
            return self.stored
        factors = [each for each in (self.scale, self.offset) if each is not None]
        return np.result_type(np.float32, self.stored, *factors)

    def without_gaps(self) -> "Packing":
        return replace(self, marks=(), low=-math.inf, high=math.inf)

    def gaps(self, block: np.ndarray) -> np.ndarray:
        """Which of the stored numbers in ``block`` are missing cells."""
        block = block.astype(self.stored, copy=False)
        found = np.zeros(block.shape, bool)
        for mark in self.marks:
            found |= block == mark
        if (self.low, self.high) != (-math.inf, math.inf):
            with np.errstate(over="ignore"):  # a limit beyond float32 is infinite
                found |= (block < self.low) | (block > self.high)
        return found

    def values(self, block: np.ndarray) -> np.ndarray:
        values = block.astype(self.stored, copy=False).astype(self.dtype)
        if self.has_gaps:
            values[self.gaps(block)] = np.nan
        if self.is_scaled:
            values *= 1 if self.scale is None else self.scale
            values += 0 if self.offset is None else self.offset
        return values


@dataclass(frozen=True)
class Remasking:
    """The gaps of ``packing``, in values that xarray has already unpacked to ``unpacked``."""

    packing: Packing
    unpacked: np.dtype
    is_scaled = False

    @property
    def has_gaps(self) -> bool:
        return self.packing.has_gaps

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(np.float32, self.unpacked)

    def gaps(self, block: np.ndarray) -> np.ndarray:
        packing = self.packing
        if packing.is_scaled:
            block = (block.astype(np.float64) - (packing.offset or 0)) / (packing.scale or 1)
            block = block if packing.stored.kind == "f" else np.rint(block)
        return replace(packing, stored=block.dtype).gaps(block)

    def values(self, block: np.ndarray) -> np.ndarray:
        return np.where(self.gaps(block), np.nan, block.astype(self.dtype, copy=False))


def packing_of(
    attributes: Mapping[str, Any], dtype: np.dtype, where: object, *, netcdf: bool = False
) -> Packing:
    """In a ``netcdf`` file, a variable with no ``_FillValue`` has the default one."""
    own = dtype.newbyteorder("=")
    if own.kind not in "iuf":
        return Packing(own)
    sign = {"true": "u", "false": "i"}.get(text_of(attributes.get("_Unsigned", "")).lower())
    stored = np.dtype(f"{sign}{own.itemsize}") if sign and own.kind != "f" else own
    numbers = {name: _numbers(attributes, name, where) for name in (*PACKING[:4], *RANGES)}
    if len(numbers["scale_factor"]) > 1 or len(numbers["add_offset"]) > 1:
        raise InputError(
            f"{where} has several numbers as its scale_factor or add_offset, and the conventions "
            "allow one. Work out the values, and pass them as an array."
        )
    marks = [*numbers["_FillValue"], *numbers["missing_value"]]
    if netcdf and "_FillValue" not in attributes and own.str[1:] in _UNWRITTEN:
        marks.append(own.type(_UNWRITTEN[own.str[1:]]))
    marks = [_as_stored(mark, own, stored) for mark in marks if mark == mark]
    scale, offset = (next(iter(numbers[name]), None) for name in PACKING[:2])
    packing = Packing(stored, tuple(marks), scale=scale, offset=offset)
    limits = numbers["valid_range"]
    if len(limits) != 2:
        limits = [next(iter(numbers[name]), None) for name in RANGES[1:]]
    low, high = (_limit(limit, own, packing) for limit in limits)
    if (scale or 1) < 0 and any(_is_unpacked(limit, packing) for limit in limits):
        low, high = high, low
    return replace(
        packing, low=-math.inf if low is None else low, high=math.inf if high is None else high
    )


def text_of(value: Any) -> str:
    """An attribute as text. HDF5 gives bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _numbers(attributes: Mapping[str, Any], name: str, where: object) -> list[Any]:
    """Text, such as "-9999", is read too. A mark or a limit that is a word can match no cell."""
    value = attributes.get(name)
    numbers = np.ravel([] if value is None else value)
    if numbers.dtype.kind in "biuf":
        return list(numbers)
    try:
        words = " ".join(map(text_of, numbers)).replace(",", " ").split()
        return [np.int64(w) if w.lstrip("-").isdecimal() else np.float64(w) for w in words]
    except (ValueError, OverflowError):
        if name in PACKING[:2]:
            raise InputError(
                f"The {name} of {where} is {value!r:.60}, which is no number. Correct it."
            ) from None
        return []


def _as_stored(number: Any, own: np.dtype, stored: np.dtype) -> Any:
    """A float rounded as the cells were, or an integer with the sign that ``_Unsigned`` gives."""
    wraps = own != stored and np.iinfo(own).min <= number <= np.iinfo(own).max
    with np.errstate(over="ignore"):
        return number.astype(own).astype(stored) if wraps or own.kind == "f" else number


def _is_unpacked(limit: Any, packing: Packing) -> bool:
    """Limits are stored numbers, but many archives give floats, which can only be values."""
    return isinstance(limit, np.floating) and packing.stored.kind != "f" and packing.is_scaled


def _limit(limit: Any, own: np.dtype, packing: Packing) -> Any:
    if limit is None or limit != limit:
        return None
    if _is_unpacked(limit, packing):
        return float(np.rint((float(limit) - (packing.offset or 0)) / (packing.scale or 1)))
    return _as_stored(limit, own, packing.stored).item()
