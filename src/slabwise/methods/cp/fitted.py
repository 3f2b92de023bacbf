"""What a CP model holds. The modules behind ``CPModel``'s methods see only this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slabwise.readers.preprocessed import Preprocessing
from slabwise.store.labels import Labels


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Fitted:
    """The fields of ``CPModel``, which describes them."""

    weights: np.ndarray
    factors: list[np.ndarray]
    fit: float
    history: list[float]
    n_iter: int
    converged: bool
    n_reads: int
    mode_order: tuple[int, ...]
    mode_names: tuple[str, ...]
    labels: Labels
    non_negative: tuple[int, ...] = ()
    constraints: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    l2: float = 0.0
    missing: str = "nan"
    unobserved: dict[int, np.ndarray] = field(default_factory=dict)
    runaways: tuple[int, ...] = ()
    start: str = ""
    other_fits: tuple[float, ...] = ()
    other_matches: tuple[float, ...] = ()
    preprocessing: Preprocessing | None = None
    explained_variance: float | None = None
    peak_ratio: float | None = None
    transform: str | None = None
    n_updated: int = 0
    loss: str = "gaussian"
    deviance: float | None = None
    delta: float | None = None
    _store_id: str | None = None  # of the store that was fitted
    _table_options: Mapping[str, Any] | None = None  # how that was ingested, and new tables are

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    @property
    def fixed_modes(self) -> tuple[int, ...]:
        return tuple(mode for mode, own in self.constraints.items() if "fixed" in own)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.factors))

    def __getitem__(self, index: Any) -> Any:
        return (self.weights, self.factors)[index]

    def __len__(self) -> int:
        return 2
