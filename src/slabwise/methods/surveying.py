"""The norm of a method's input, and the refusal of cells that no method can use."""

from collections.abc import Iterator
from typing import Any

from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow
from slabwise.engine.jobs import Job
from slabwise.engine.planner import Needs
from slabwise.engine.session import Session
from slabwise.engine.windows import one_pass
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.readers.describing import refuse_infinite
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab, Source

_PART_CELLS = 1 << 19  # of a slab that is not contiguous, only this much is copied at a time


def finite_norm(source: Source, job: Job) -> float:
    """The data's norm. It takes a read unless a store knows it. NaN and infinity are refused."""
    found = surveyed(source, job)
    refuse_non_finite(found)
    return found.norm


def surveyed(source: Source, job: Job) -> Survey:
    """The data's survey. It takes a read unless a store knows it."""
    return source.prepared().survey or job.run(_survey_pass, source.modes)


class _SurveyWay:
    whole_slices, min_slices, seconds_per_cell = False, 1, 5e-10

    def needs(self, size: SlabSize) -> Needs:
        return Needs(0, 0, min(32 * size.cells, 8 << 20))


def survey_of(source: Source, session: Session) -> Survey:
    """As ``surveyed``, in a job of its own."""
    source = source.prepared()
    if source.survey is not None:
        source.check_identity()
        return source.survey
    layout = session.plan(source, [_SurveyWay()], "The norm")
    with session.job(source, one_pass(source, layout, boxes.whole(source.extents))) as job:
        return surveyed(source, job)


def refuse_non_finite(found: Survey) -> None:
    refuse_infinite(found.infinite)
    if found.n_missing:
        others = f", and so are {found.n_missing - 1:,} more" if found.n_missing > 1 else ""
        raise InputError(
            f"Cell {found.missing} is NaN or masked{others}. Only cp and scan_ranks fit around "
            "missing cells. For this, fill them in, or cut away the parts that hold them."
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


def _survey_pass(flow: Flow, modes: tuple[int, ...]) -> Any:
    return flow.fold(survey_slabs, merge_surveys, modes)


def survey_slabs(slabs: Iterator[DenseSlab], modes: tuple[int, ...]) -> Survey:
    found = Survey()
    for box, cells in slabs:
        steps = boxes.grown([1] * cells.ndim, cells.shape, _PART_CELLS)
        for part in boxes.tiles(boxes.whole(cells.shape), steps):
            found = merge_surveys(found, survey(cells[part], boxes.shifted(part, box), modes))
    return found
