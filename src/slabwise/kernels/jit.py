"""Numba's options, in one place.

Each kernel is compiled for one signature on first use, and cached on disk under a name of its own.
"""

import functools
import hashlib
import itertools
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import numba
from numba import types
from numba.core import event

from slabwise.errors import note
from slabwise.importing import collector_paused

_SHARED_SOURCES = ("simd.py", "words.py", "decimals.py")
_lock = threading.Lock()
_kernel_numbers = itertools.count()


def array(
    dtype: Any, ndim: int, layout: Literal["C", "A"] = "C", *, writable: bool = False
) -> types.Array:
    """An array type. Read-only by default, so that memory maps need no second compilation."""
    return types.Array(numba.from_dtype(dtype), ndim, layout, readonly=not writable)


def compile_kernel(
    function: Callable[..., Any], arguments: tuple, *variant: object, **options: Any
) -> Any:
    """Compile ``function`` for the Numba types ``arguments``, or load it from the cache.

    ``variant`` must tell apart the closures made from one definition. It goes into the cache
    file's name, because processes that add to one Numba index at once can swap its entries.
    ``options`` are further ones of Numba's.
    """
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant, _source_digest())))
    options |= {"nogil": True, "error_model": "numpy"}
    # For its first kernel, even one that is cached, Numba imports the greater part of itself.
    importing = nullcontext() if next(_kernel_numbers) else collector_paused()
    with _lock, importing, event.install_listener("numba:compile", _Announcer()):
        if (kernel := _cached(function, arguments, options)) is None:
            kernel = numba.njit(**options)(function)
            kernel.compile(arguments)
    kernel.disable_compile()
    return kernel


def _cached(function: Callable[..., Any], arguments: tuple, options: dict[str, Any]) -> Any:
    """The kernel by way of the cache, or None if that cannot be used.

    A damaged file may raise any error. One in the kernel itself is raised again by the caller.
    """
    with suppress(Exception):
        kernel = numba.njit(cache=True, **options)(function)  # fails if no folder is writable
        with suppress(Exception):
            kernel.compile(arguments)
        if not kernel.signatures:  # it has one if only the saving failed, as on a full disk
            kernel.recompile()  # which empties its index
            kernel.compile(arguments)
        return kernel
    return None


@functools.cache
def _source_digest() -> str:
    """Numba does not notice a change in a callee from another file, so the name carries it."""
    shared = (Path(__file__).with_name(name).read_bytes() for name in _SHARED_SOURCES)
    return hashlib.sha256(b"".join(shared)).hexdigest()[:8]


@functools.cache
def _announce() -> None:
    note("Compiling kernels for this CPU. This takes a few seconds, and is kept for later runs.")


class _Announcer(event.Listener):
    def on_start(self, _: event.Event) -> None:
        _announce()

    def on_end(self, _: event.Event) -> None:
        pass
