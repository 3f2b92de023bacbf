"""What xarray needs in order to open a store: named dimensions, and coordinates at the root."""

import re
from typing import Any

from slabwise.store.header import METADATA, SEGMENTS, encode_document, read_document
from slabwise.store.location import DEVICE_NAME, Location, pieces_of

_FILE_NAME = re.compile(r"(?!__)\w([\w .-]{0,48}\w)?")
_COMPONENT = "component"


def name_dimensions(location: Location, kind: str, attributes: dict[str, Any]) -> None:
    """Name a model's axes after its modes, and copy each mode's labels to an array of that name."""
    if kind == "sparse" or not {"shape", "mode_names"} <= set(attributes):
        return
    names, members = attributes["mode_names"], location.names() or []
    shared = _COMPONENT if _COMPONENT not in names else f"{_COMPONENT}_"
    columns = [f"{name}_{_COMPONENT}" if "ranks" in attributes else shared for name in names]
    wanted = {"weights": [shared], "core": columns}
    for mode, name in enumerate(names):
        wanted[f"factors/{mode}"] = [name, columns[mode]]
        wanted[f"cores/{mode}"] = [f"bond_{mode}", name, f"bond_{mode + 1}"]
    for array, dimensions in wanted.items():
        if array.partition("/")[0] in members:
            document = read_document(location, f"{array}/{METADATA}") or {}
            if len(document.get("shape", ())) == len(dimensions):
                document["dimension_names"] = dimensions
                location.write(f"{array}/{METADATA}", encode_document(document))
    _copy_labels(location, "", attributes)
    if "factors" in members:
        _copy_labels(location, "factors/", attributes)


def _copy_labels(location: Location, group: str, attributes: dict[str, Any]) -> None:
    """A mode whose name is taken, or would make no file name, gets no coordinate."""
    members = (location.child(group[:-1]) if group else location).names() or []
    taken = {name.casefold() for name in (*members, METADATA, SEGMENTS)}
    for mode in attributes.get("labelled_modes", ()):
        name = attributes["mode_names"][mode]
        is_file_name = _FILE_NAME.fullmatch(name) and not DEVICE_NAME.fullmatch(name)
        if is_file_name and name.casefold() not in taken:
            taken.add(name.casefold())
            for key in (METADATA, "c/0"):
                location.stream(f"{group}{name}/{key}", pieces_of(location, f"labels/{mode}/{key}"))
