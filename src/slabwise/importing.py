"""Large imports, without the time that the garbage collector would spend on them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports, which make a great many objects that last, and next to no garbage.

    A program that has turned the collector off, or frozen objects of its own, is left to it.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # and back: that makes them old, without a visit in each generation
            gc.unfreeze()
        gc.enable()
