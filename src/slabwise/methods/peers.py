"""Other tensor libraries, which a model imports only to hand itself over."""

import importlib
from typing import Any

from slabwise.errors import SlabwiseError


def peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SlabwiseError(f"This needs {name}. Install it with `pip install {name}`.") from error
