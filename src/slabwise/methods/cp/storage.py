"""A CP model's fields, as the arrays and attributes of a store."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.methods.cp.constraints.named import named_as_json, named_from_json
from slabwise.methods.cp.fitted import Fitted
from slabwise.readers.preprocessed import read_preprocessing
from slabwise.store.header import Attributes
from slabwise.store.labels import read_labels
from slabwise.store.location import Location
from slabwise.store.matrices import StoredMatrix, column_products
from slabwise.store.models import (
    read_factor,
    read_history,
    read_member,
    stored_factor,
    write_factors,
    write_group,
    write_history,
    write_members,
)
from slabwise.store.unread_labels import UnreadLabels, labels_on_demand, write_any_labels

MODEL_KIND = "cp"
STATE_KIND = "cp-state"

_SCALARS = (
    *("fit", "n_iter", "converged", "n_reads", "start", "l2", "missing"),
    *("explained_variance", "peak_ratio", "transform", "n_updated"),
    *("loss", "delta", "deviance"),
)
_TUPLES = ("mode_order", "mode_names", "non_negative", "runaways", "other_fits", "other_matches")
_PRIVATE = ("store_id", "table_options")


def write_fields(location: Location, model: Fitted) -> dict[str, Any]:
    """Write the arrays, and return the attributes. With ``grams``, factors are read on demand."""
    write_members(location, weights=model.weights)
    write_history(location, model.history)
    write_factors(location, model.factors)
    if any(isinstance(own, StoredMatrix | UnreadLabels) for own in (*model.factors, model.labels)):
        write_members(location, grams=np.array(list(map(column_products, model.factors))))
    attributes = write_any_labels(location, model.mode_names, model.labels)
    attributes |= write_unobserved(location, model.unobserved)
    attributes |= model.preprocessing.write(location) if model.preprocessing else {}
    attributes["constraints"] = named_as_json(model.constraints)
    if model.loss == "bernoulli":  # a reader of version 1 would take its values for probabilities
        attributes["format_version"] = 2
    attributes |= {name: getattr(model, f"_{name}") for name in _PRIVATE}
    names = ("shape", "rank", *_SCALARS, *_TUPLES)
    return attributes | {name: getattr(model, name) for name in names}


def read_fields(header: Attributes) -> dict[str, Any]:
    fields: dict[str, Any] = {name: header[name] for name in _SCALARS if name in header}
    fields |= {name: tuple(header[name]) for name in _TUPLES if name in header}
    fields |= {f"_{name}": header.get(name) for name in _PRIVATE}
    return fields | {
        "weights": read_member(header, "weights", header["rank"]),
        "factors": read_factors(header),
        "history": read_history(header),
        "labels": (labels_on_demand if _is_on_demand(header) else read_labels)(header),
        "constraints": named_from_json(header.get("non_negative", ()), header.get("constraints")),
        "unobserved": read_unobserved(header),
        "preprocessing": read_preprocessing(header),
    }


def _is_on_demand(header: Attributes) -> bool:
    return "grams" in header.get("members", ())


def read_factors(header: Attributes) -> list[Any]:
    modes, rank = range(len(header["shape"])), header["rank"]
    if not _is_on_demand(header):
        return [read_factor(header, mode) for mode in modes]
    grams = read_member(header, "grams", len(modes), rank, rank)
    return [stored_factor(header, mode, gram=grams[mode]) for mode in modes]


def write_unobserved(location: Location, rows: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """Write the arrays ``unobserved/<mode>``, and return the attribute that goes with them."""
    if rows:
        write_group(location, "unobserved", rows)
    return {"unobserved_modes": list(rows)}


def read_unobserved(header: Attributes) -> dict[int, np.ndarray]:
    return {
        mode: read_member(header, f"unobserved/{mode}")
        for mode in header.get("unobserved_modes", [])
    }
