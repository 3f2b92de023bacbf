"""Arrays whose stored numbers are not their values, by the conventions of NetCDF."""

from collections.abc import Mapping
from typing import Any

from slabwise.errors import InputError

# The last is how xarray writes NaN in a Zarr v3 attribute.
_NAN_TEXTS = ("nan", "[nan]", "aaaaaaaa+h8=")


def packing(attributes: Mapping[str, Any]) -> list[str]:
    """The attributes that change what the stored numbers mean."""
    names = ("scale_factor", "add_offset", "_FillValue", "missing_value")
    return [name for name in names if str(attributes.get(name, "nan")).lower() not in _NAN_TEXTS]


def refuse_packed(attributes: Mapping[str, Any], what: str) -> None:
    if names := packing(attributes):
        raise InputError(
            f"{what} has the attribute {names[0]}, so its stored numbers are not its values. "
            "Open it with xarray, which decodes them, and pass the DataArray."
        )
