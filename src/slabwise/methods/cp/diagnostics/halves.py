"""``split_half`` and its result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_mode, check_random_state
from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.cp.diagnostics.comparing import component_matches
from slabwise.methods.cp.fit import cp
from slabwise.methods.cp.model import CPModel
from slabwise.readers.opening import Opened, open_input, rearranged
from slabwise.views import Summarised

_CONFIRMED = 0.9  # the least match of a component: cosines of about 0.95 in each of two modes


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SplitHalf(Summarised):
    """CP models of two halves of the data, compared. Get one from `split_half`.

    Attributes
    ----------
    match : float
        Their `factor_match`, without the mode that was split. Near 1, they confirm each other.
    models : tuple of CPModel
        The labels of the split mode say which slices each was fitted to.
    mode : int
    partners, matches : numpy.ndarray
        For each component of the first model, the second's that it is paired with, and their match.

    Examples
    --------
    >>> sw.split_half(np.ones((4, 3, 2)), 1, 0).models[1].shape
    (2, 3, 2)
    """

    match: float
    models: tuple[CPModel, CPModel]
    mode: int
    partners: np.ndarray
    matches: np.ndarray

    def plot(self) -> Any:
        """A Matplotlib figure of each shared mode, with the second half's loadings dashed."""
        from slabwise.plots.overlays import plot_halves

        first, second = self.models
        modes = [
            (name, labels, ours, theirs[:, self.partners])
            for mode, (name, labels, ours, theirs) in enumerate(
                zip(first.mode_names, first.labels, first.factors, second.factors, strict=True)
            )
            if mode != self.mode
        ]
        return plot_halves(modes, f"{self._summary()[0]}: match {self.match:.3f}")

    def _summary(self) -> tuple[str, dict[str, str]]:
        first, weak = self.models[0], np.flatnonzero(self.matches < _CONFIRMED).tolist()
        facts = {
            "match": f"{self.match:.4f}",
            "by component": ", ".join(f"{match:.3f}" for match in self.matches),
            "fits": ", ".join(f"{m.fit:.6f} on {m.shape[self.mode]:,} slices" for m in self.models),
            "verdict": "The halves find the same components."
            if not weak
            else f"The second half does not confirm components {weak} of the first. Try a lower "
            "rank, or look for outliers.",
        }
        for name, model in zip(("first", "second"), self.models, strict=True):
            facts |= {f"doubts of the {name}": " ".join(model.doubts)} if model.doubts else {}
        return (
            f"Split-half analysis at rank {first.rank}, over {first.mode_names[self.mode]}",
            facts,
        )


def split_half(
    tensor: Any,
    rank: int,
    mode: int | str,
    *,
    random_state: Any = 0,
    engine: Engine | None = None,
    **options: Any,
) -> SplitHalf:
    """Fit CP to two random halves of a mode's slices, and see whether they find the same model.

    Components that are real show in both halves. At too high a rank, some do not.

    Parameters
    ----------
    tensor : tensor
    rank : int
    mode : int or str
        The mode to split, usually that of the samples.
    random_state : int, numpy.random.Generator or None
        The seed of the split, and of the starts.
    engine : Engine, optional
    **options
        As in `cp`, such as ``non_negative`` or ``n_starts``.

    Returns
    -------
    SplitHalf

    Examples
    --------
    >>> x = np.einsum("i,j,k->ijk", [1.0, 2.0, 3.0, 4.0], [1.0, 3.0], [1.0, 5.0])
    >>> round(sw.split_half(x, 1, 0).match, 6)
    1.0
    """
    rank = check_count("rank", rank)
    for name in ("checkpoint", "out"):
        if options.get(name) is not None:
            raise InputError(f"split_half fits two models, so it takes no {name}. Leave it out.")
    with open_session(engine) as session:
        data = open_input(tensor, session)
        mode = check_mode(mode, data.mode_names)
        if data.shape[mode] < 2:
            raise InputError(f'Mode "{data.mode_names[mode]}" has one slice. Split another.')
        rows = check_random_state(random_state).permutation(data.shape[mode])
        # While the second half is fitted, the first one's model is held, with the split and labels.
        held = session.held + 8 * rank * sum(data.shape) + 64 * len(rows)
        data = replace(data, held_bytes=held)
        halves = (_part(data, mode, np.sort(own), session) for own in np.array_split(rows, 2))
        first, second = (
            cp(half, rank, random_state=random_state, engine=engine, **options) for half in halves
        )
    partners, matches = component_matches(first, second, [mode])
    return SplitHalf(
        match=float(matches.mean()),
        models=(first, second),
        mode=mode,
        partners=partners,
        matches=matches,
    )


def _part(data: Opened, mode: int, rows: np.ndarray, session: Session) -> Opened:
    """Those slices, under their labels or else their indices."""
    modes, labels = range(len(data.shape)), list(data.labels)
    labels[mode] = rows if (known := labels[mode]) is None else known[rows]
    source = rearranged(data.source, modes, [rows if n == mode else None for n in modes], session)
    box = [rows if n == mode else slice(None) for n in modes]
    return replace(
        data,
        source=source,
        read_labels=lambda: tuple(labels),
        store_id=None,
        preprocessing=data.preprocessing and data.preprocessing.within(box),
    )
