"""The norm of a method's input, and the refusal of cells that no method can use."""

from collections.abc import Iterator

from slabwise.engine.passes import Memory, Pass
from slabwise.engine.runs import Run
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.readers.describing import refuse_infinite
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab, Source

_PART_CELLS = 1 << 19  # of a slab that is not contiguous, only this much is copied at a time


def finite_norm(source: Source, run: Run) -> float:
    """The data's norm. It takes a read unless a store knows it. NaN and infinity are refused."""
    found = surveyed(source, run)
    refuse_non_finite(found)
    return found.norm


def surveyed(source: Source, run: Run) -> Survey:
    """The data's survey. It takes a read unless a store knows it."""
    return source.prepared().survey or run.reduce(SURVEY, source.modes)


def survey_of(source: Source, session: Session) -> Survey:
    """As ``surveyed``, in a run of its own."""
    source = source.prepared()
    if source.survey is not None:
        source.check_identity()
        return source.survey
    return session.reduce(source, SURVEY, source.modes, what="The norm")


class GapsError(InputError):
    """Some cells are missing. A method that can fit around them may catch this."""


def refuse_non_finite(found: Survey | None) -> None:
    """With no survey yet, it is left to the first read."""
    if found is None:
        return
    refuse_infinite(found.infinite)
    if found.n_missing:
        others = f", and so are {found.n_missing - 1:,} more" if found.n_missing > 1 else ""
        raise GapsError(
            f"Cell {found.missing} is NaN or masked{others}. Only cp, scan_ranks and tucker at "
            "given ranks fit around missing cells. For this, fill them in, or cut away the parts "
            "that hold them."
        )


def usable_norm(found: Survey) -> float:
    """The norm of data to be fitted by a method that cannot do without any cell."""
    refuse_non_finite(found)
    return checked_norm(found)


def checked_norm(found: Survey) -> float:
    if found.norm == 0:
        cause = "Every cell is missing or zero" if found.n_missing else "The tensor is all zeros"
        raise InputError(f"{cause}, so there is nothing to fit. Check the data.")
    if not 1e-290 < found.norm < 1e300:
        raise InputError(
            f"The data's norm, {found.norm:.1e}, is at the edge of float64. Rescale it."
        )
    return found.norm


def survey_slabs(slabs: Iterator[DenseSlab], modes: tuple[int, ...]) -> Survey:
    found = Survey()
    for box, cells in slabs:
        steps = boxes.grown([1] * cells.ndim, cells.shape, _PART_CELLS)
        for part in boxes.tiles(boxes.whole(cells.shape), steps):
            found = merge_surveys(found, survey(cells[part], boxes.shifted(part, box), modes))
    return found


SURVEY = Pass(
    survey_slabs,
    merge_surveys,
    lambda size: Memory(scratch=min(32 * size.cells, 8 << 20)),
    seconds_per_cell=5e-10,
)
