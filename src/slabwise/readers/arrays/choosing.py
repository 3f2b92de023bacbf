"""What the array formats share: choosing one variable, and reporting a library's failure."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from slabwise.errors import InputError, SlabwiseError
from slabwise.readers.files.text import quoted
from slabwise.sizes import shape_text


def choose(
    where: object,
    shapes: Mapping[str, tuple[int, ...]],
    variable: str | None,
    lesser: Collection[str] = (),
) -> str:
    """The name ``variable``, or else that of the only array that is more than a vector.

    The ``lesser`` arrays only describe others, and are taken if they are named or stand alone.
    """
    if variable is not None and str(variable).strip("/") in shapes:
        return str(variable).strip("/")
    tensors = [name for name, shape in shapes.items() if sum(n > 1 for n in shape) >= 2]
    tensors = tensors or [name for name, shape in shapes.items() if len(shape) >= 2]
    main = [name for name in tensors if name not in lesser] or tensors
    if variable is None and len(main) == 1:
        return main[0]
    if not tensors:
        raise InputError(
            f"{where} holds no array of numbers with 2 or more modes. Save the tensor as one."
        )
    tensors.sort(key=lambda name: -len(shapes[name]))
    listed = ", ".join(f"{quoted(name)} ({shape_text(shapes[name])})" for name in tensors[:50])
    cause = "several arrays" if variable is None else f"no array of numbers {quoted(variable)}"
    raise InputError(
        f"{where} holds {cause}. Choose with ingest(..., variable=) or slabwise ingest "
        f"--variable, from: {listed}{' and more' if len(tensors) > 50 else ''}."
    )


def import_extra(module: str, extra: str, where: object, doing: str = "Reading") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{doing} {where} needs {module}. Install it, or Slabwise's {extra} extra."
        ) from error


@contextmanager
def reading(where: object, form: str) -> Iterator[None]:
    """Blame the file for a library's failure. On a damaged file they raise all kinds of errors."""
    try:
        yield
    except (SlabwiseError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {where} as {form}: {str(error).rstrip('.') or type(error).__name__}. "
            "Check that it is whole and is what its name says."
        ) from error
