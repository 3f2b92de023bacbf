"""Large imports, without the time that the garbage collector would spend on them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports, which make a great many objects that last, and next to no garbage.

    A program that has turned the collector off, or frozen objects of its own, is left to it.
    The pause is a threshold of 0. After ``gc.disable()``, an import of ``dask.array`` would note
    that the collector is off, and turn it off again whenever an array is sliced.
    """
    thresholds = gc.get_threshold()
    if not (gc.isenabled() and thresholds[0]):
        yield
        return
    gc.set_threshold(0)
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # and back: that makes them old, without a visit in each generation
            gc.unfreeze()
        gc.set_threshold(*thresholds)
