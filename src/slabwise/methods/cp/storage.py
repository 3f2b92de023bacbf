"""CP models and the states of CP checkpoints, as stores."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.store.header import Attributes
from slabwise.store.location import Location
from slabwise.store.models import read_member, write_group

MODEL_KIND = "cp"
STATE_KIND = "cp-state"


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
