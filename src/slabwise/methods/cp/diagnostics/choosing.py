"""The suggestion of a rank, from the table of a rank scan."""

from collections.abc import Sequence
from typing import Any

SOUND_CORE = 80.0  # per cent
AGREED = 0.9
_EXACT = 1e-5  # an error that only the stopping rule leaves
# The best rank-1 fit to pure noise gains at most `order` noise variances for each parameter.
_OVER_NOISE = 1.5
# On real data further components go on predicting small artefacts, such as scattered light.
# One counts if it explains this share of the squares, or most of what is left.
_WORTHWHILE, _MOST, _NEGLIGIBLE = 5e-4, 3 / 4, 1e-7
_LEVEL = 1.01  # held-out squares within this factor of the least differ by chance
_MUCH = 1 / 4  # of the squared error: a component that explains this outweighs a sound core


def suggest(
    table: Any, shape: Sequence[int], n_observed: int, noise: tuple[float, float] = (0, 1)
) -> tuple[int, str]:
    """A rank of ``table``, and the reason for it. ``noise`` bounds a cell's squared error."""
    if len(exact := table[table["fit"] > 1 - _EXACT]):
        return int(exact["rank"].iloc[0]), "It is the lowest rank tried that fits the data exactly."
    squares, table = (1 - table["fit"]) ** 2, table.assign(stable=_stable(table, len(shape)))
    useful = table[_beats_noise(table, noise, shape, n_observed)]
    if useful.empty:
        return int(table["rank"].iloc[0]), "No rank explains more than it would of pure noise."
    top, highest = useful.iloc[-1], table["rank"].iloc[-1]
    if top["rank"] < highest and top["stable"]:
        return int(top["rank"]), "Higher ranks gain no more than they would on pure noise."
    rank, reason = _by_core(useful[useful["stable"]], int(useful["rank"].iloc[0]), squares)
    if table["agreement"][rank] < AGREED and len(shape) > 2:
        reason += f" But its starts disagree (factor match {table['agreement'][rank]:.2f})."
    if rank == highest:
        reason += " It is also the highest tried, so try higher ones."
    return rank, reason


def _stable(table: Any, order: int) -> Any:
    """Starts that disagree speak against a rank, unless it gains so much that they merely stalled.

    A matrix's components can be rotated at will, so its starts need never agree.
    """
    squares = (1 - table["fit"]) ** 2
    agreed = ~(table["agreement"] < AGREED) | (squares < squares.shift() / 2) | (order == 2)
    return agreed & ~table["degenerate"]


def _earning(squares: Any) -> list[int]:
    """The lowest rank, and each whose further components explain more than artefacts do."""
    ranks = [squares.index[0]]
    for rank in squares.index[1:]:
        left = squares[ranks[-1]]
        gain = (left - squares[rank]) / (rank - ranks[-1])
        if gain > max(min(_WORTHWHILE, _MOST * left), _NEGLIGIBLE):
            ranks.append(rank)
    return ranks


def _by_core(stable: Any, lowest: int, squares: Any) -> tuple[int, str]:
    """The highest sound core, or the ranks after it while they explain much.

    Components that are much alike spoil the core consistency, however real they are. That of
    rank 1 is always 100, so it shows nothing, and a faint component hardly moves it.
    """
    cores = stable["core_consistency"]
    sound = cores.index[(cores >= SOUND_CORE) & (cores.index > 1)]
    faint, sound = sound.difference(_earning(squares)), sound.intersection(_earning(squares))
    best = base = int(max(sound, default=lowest))
    for rank in squares.index[squares.index > base]:
        gain = (squares[best] - squares[rank]) / (rank - best)
        if rank not in cores.index or gain < max(
            _WORTHWHILE, _MUCH * squares[best] * bool(len(sound))
        ):
            break
        best = int(rank)
    if best > base:
        return best, (
            "Up to it, each rank is stable and explains much more. But its core consistency is "
            f"low ({cores[best]:.0f}%), so confirm it with holdout=0.1 or split_half."
        )
    if len(faint) and (rank := faint[-1]) > best:
        return best, (
            f"Rank {rank} has a sound core too, but explains only a further "
            f"{squares[best] - squares[rank]:.2g} of the sum of squares, as artefacts do."
        )
    if len(sound):
        return best, (
            "It is the highest rank that gains more than noise would, is stable and has a sound "
            f"core (consistency {cores[best]:.0f}%)."
        )
    return best, (
        "No higher rank is stable and explains much more, so this is only the lowest. Try "
        "constraints, or holdout=0.1."
    )


def by_holdout(table: Any, order: int) -> tuple[int, str]:
    """The stable rank at which the held-out error stops falling, however faint its last component.

    Where there is none, each further component must earn its place.
    """
    errors = table["holdout_error"]
    best = (errors**2 <= _LEVEL * errors.min() ** 2 + _NEGLIGIBLE).idxmax()
    if best == errors.index[-1] or not _stable(table, order)[best]:
        best = min(best, _earning(errors**2)[-1])
    reason = f"It has the least error on the held-out cells, {errors[best]:.4g}."
    if errors[best] > errors.min():
        reason = (
            f"Its error on the held-out cells is {errors[best]:.4g}, and further components gain "
            f"too little ({errors.min():.4g} at rank {errors.idxmin()})."
        )
    if "l2" in table:
        reason += f" Of those tried, l2={table['l2'][best]:g} predicts best there."
    if best == errors.index[-1] and len(errors) > 1:
        reason += " It is also the highest rank tried, so try higher ones."
    return int(best), reason


def _beats_noise(
    table: Any, noise: tuple[float, float], shape: Sequence[int], n_observed: int
) -> list[bool]:
    """For each rank, an F-test of its gain over the best of the lower ones."""
    per_component = sum(shape) - len(shape) + 1
    found, lower, least = [], 0, 1.0
    for rank, fit in zip(table["rank"], table["fit"], strict=True):
        squares, freedom = (1 - fit) ** 2, max(n_observed - rank * per_component, 1)
        gain = (least - squares) / ((rank - lower) * per_component)
        found.append(
            gain > _OVER_NOISE * len(shape) * min(max(squares / freedom, noise[0]), noise[1])
        )
        lower, least = rank, min(least, squares)
    return found
