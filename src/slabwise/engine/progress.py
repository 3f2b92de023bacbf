"""A progress bar for long work, shown to people and kept out of logs and pipes."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_DELAY_SECONDS = 1.0  # quick work shows nothing


class Progress:
    """A bar that any thread may advance. With no bar it does nothing."""

    def __init__(self, bar: Any = None) -> None:
        self._bar = bar
        self._lock = threading.Lock()

    def advance(self, amount: float) -> None:
        if self._bar is not None:
            with self._lock:
                self._bar.update(min(amount, (self._bar.total or float("inf")) - self._bar.n))

    def counted(self, items: Iterable[T]) -> Iterator[T]:
        """``items``, advancing by 1 for each."""
        for item in items:
            yield item
            self.advance(1)

    def show(self, text: str) -> None:
        """Put ``text`` behind the bar."""
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)


@contextmanager
def progress_bar(wanted: bool | None, title: str, total: float | None) -> Iterator[Progress]:
    """A bar on standard error. ``wanted=None`` shows it in a terminal or in Jupyter only."""
    watched = "ipykernel" in sys.modules and type(sys.stderr).__module__.startswith("ipykernel")
    if not (wanted or (wanted is None and (watched or sys.stderr.isatty()))):
        yield Progress()
        return
    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(
        desc=title,
        total=total,
        bar_format=layout if total else "{desc}: {elapsed}{postfix}",
        delay=0 if wanted else _DELAY_SECONDS,
        leave=False,
        miniters=0,
    ) as bar:
        yield Progress(bar)
