"""A regression as a store."""

from typing import Any

import numpy as np
import pandas as pd

from slabwise.methods.regress.design import Design
from slabwise.store.chunks import write_array
from slabwise.store.header import Attributes
from slabwise.store.labels import read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.models import (
    read_history,
    read_member,
    write_history,
)
from slabwise.store.writing import new_store

KIND = "regression"
_ATTRIBUTES = (
    *("family", "target", "classes", "loss", "converged", "n_rows", "n_dropped", "n_reads"),
    *("solver", "l2", "fit_intercept", "drop_missing"),
    *("_rank", "_data_loss", "_null_loss", "_matrix_width"),
)


def write_fields(fields: dict[str, Any], path: PathLike, overwrite: bool) -> None:
    with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
        write_array(location, "coef", np.append(fields["intercept"], fields["coef"]))
        write_array(location, "stderr", np.append(fields["intercept_stderr"], fields["stderr"]))
        write_history(location, fields["history"])
        labels = tuple(map(fields["categories"].get, fields["features"]))
        attributes |= write_labels(location, fields["features"], labels)
        attributes |= {name.lstrip("_"): fields[name] for name in _ATTRIBUTES}


def read_fields(header: Attributes) -> dict[str, Any]:
    features = tuple(header["mode_names"])
    pairs = zip(features, read_labels(header), strict=True)
    categories = {name: labels for name, labels in pairs if labels is not None}
    names = Design(features, categories, header["fit_intercept"]).names
    coef, stderr = (read_member(header, name, len(names) + 1) for name in ("coef", "stderr"))
    return {name: header[name.lstrip("_")] for name in _ATTRIBUTES} | {
        "features": features,
        "categories": categories,
        "classes": header["classes"] and tuple(header["classes"]),
        "coef": pd.Series(coef[1:], names, name="coef"),
        "intercept": float(coef[0]),
        "stderr": pd.Series(stderr[1:], names, name="stderr"),
        "intercept_stderr": float(stderr[0]),
        "history": read_history(header),
    }
