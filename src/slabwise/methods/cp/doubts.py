"""What a user should know about a fitted model before trusting it."""

from collections.abc import Iterator

from slabwise.errors import warn
from slabwise.methods.cp.factors import cancelling_pair
from slabwise.methods.cp.model import CPModel

_VANISHED = 1e-9  # of the fit
_SHOWN = 5


def warn_about(model: CPModel, n_iter_max: int, tol: float) -> None:
    for message in _doubts(model, n_iter_max, tol):
        warn(message)
    for message in unobserved_rows(model):
        warn(message, UserWarning)


def _doubts(model: CPModel, n_iter_max: int, tol: float) -> Iterator[str]:
    if tol > 0 and model.n_iter == n_iter_max and not model.converged:
        yield f"The fit had not converged after {n_iter_max} sweeps. Raise n_iter_max, or tol."
    if pair := cancelling_pair(*model):
        yield (
            f"Components {pair[0]} and {pair[1]} are degenerate: they nearly cancel (cosine "
            f"{pair[2]:.3f}), so neither means much. Try a lower rank, non_negative or l2."
        )
    if model.runaways:
        yield (
            f"Components {list(model.runaways)} lie almost wholly in missing cells, so predictions "
            "there are unfounded. Try l2, more starts or a lower rank."
        )
    if model.l2 and model.fit < _VANISHED:
        yield f"l2={model.l2:g} has shrunk every component to nothing. Lower it."


def unobserved_rows(model: CPModel) -> Iterator[str]:
    for mode, rows in model.unobserved.items():
        labels = model.labels[mode]
        shown = ", ".join(map(str, rows[:_SHOWN] if labels is None else labels[rows[:_SHOWN]]))
        count = "1 row" if len(rows) == 1 else f"{len(rows):,} rows"
        yield (
            f'Mode "{model.mode_names[mode]}" has {count} with no observed cell '
            f"({shown}{', ...' if len(rows) > _SHOWN else ''}). Such a row's loadings are 0, and "
            "so are its predictions. The model lists them in .unobserved."
        )
