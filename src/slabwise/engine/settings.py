"""``Engine``: where work runs, and with how much memory."""

import numbers
import os
import re
from dataclasses import dataclass
from typing import Any

from slabwise.checks import check_count
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.store.location import expanded


@dataclass(frozen=True, init=False)
class Engine:
    """Where work runs, and with how much memory. An engine holds settings only, and is reusable.

    Parameters
    ----------
    client : distributed.Client, cluster or str, optional
        A cluster, or its scheduler's address. By default work goes to the active ``Client``,
        and to local threads if there is none, if ``threads`` is given, or inside a Dask task.
    threads : int, optional
        Threads in this process. By default, one for each core that it may use.
    memory : str or int, optional
        The most memory that a call may add to each process, such as ``"2GB"``. By default, about
        half of what the machine, the container or the worker allows.
    scratch : str or path, optional
        A folder for spills and temporary stores. Workers must be able to see it. With a URL, such
        as ``s3://bucket/scratch``, stores go there, and spills to the system's temporary folder.
    slices_per_task : int, optional
        Overrides the planner's choice, which is about one task for each thread.
    progress : bool, optional
        Whether to show a progress bar. By default it shows on long work, in a terminal or Jupyter.

    Examples
    --------
    >>> engine = sw.Engine(threads=2, memory="500MB")
    >>> round(sw.cp(np.ones((4, 5, 6)), 1, engine=engine).fit, 4)
    1.0
    """

    client: Any
    threads: int | None
    memory: int | None
    scratch: str | os.PathLike[str] | None
    slices_per_task: int | None
    progress: bool | None

    def __init__(
        self,
        client: Any = None,
        *,
        threads: int | None = None,
        memory: str | float | None = None,
        scratch: str | os.PathLike[str] | None = None,
        slices_per_task: int | None = None,
        progress: bool | None = None,
    ) -> None:
        if str(address := getattr(client, "scheduler_address", "")).startswith("tcp://"):
            client = address  # a cluster object that needs no certificates
        is_address = isinstance(client, str) and client.strip()
        if not (client is None or is_address or hasattr(client, "scheduler_info")):
            raise InputError(
                f"client must be a dask Client or a scheduler's address, but it is {client!r:.60}. "
                "For local threads, pass Engine(threads=...)."
            )
        if not isinstance(scratch, str | os.PathLike | None):
            raise InputError(f"scratch must be a folder or a URL, but it is {scratch!r:.60}.")
        counts = {"threads": threads, "slices_per_task": slices_per_task}
        vars(self).update(
            {name: None if n is None else check_count(name, n) for name, n in counts.items()},
            client=client,
            memory=None if memory is None else _parse_memory(memory),
            scratch=scratch and expanded(scratch),
            progress=progress,
        )


def open_session(engine: Engine | None) -> Session:
    """The resources for one call on ``engine``, to be used in a ``with`` block."""
    if engine is None:
        return Session()
    if not isinstance(engine, Engine):
        raise InputError(
            f"engine must be a slabwise.Engine, but it is {engine!r:.60}. "
            "For a cluster, pass engine=Engine(client)."
        )
    return Session(**vars(engine))


def _parse_memory(memory: Any) -> int:
    # dask.utils.parse_bytes would take a third of a second to import, and reads "GB" as 1GB.
    n_bytes = 0.0
    if isinstance(memory, numbers.Real) and not isinstance(memory, bool):
        n_bytes = float(memory)
    elif match := re.fullmatch(
        r"(\d*\.?\d+(?:e\d\d?)?) *(?:([kmgtp])(i?))?b?", str(memory).lower().strip()
    ):
        number, prefix, binary = match.groups()
        n_bytes = float(number) * (1024 if binary else 1000) ** " kmgtp".index(prefix or " ")
    if not 1 <= n_bytes < 2**63:
        raise InputError(
            f'memory must be a size such as "2GB" or a count of bytes, but it is {memory!r:.60}.'
        )
    return round(n_bytes)
