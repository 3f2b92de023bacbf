"""Sharded CP of tensors that are too small to need it."""

from contextlib import contextmanager

import pytest

from slabwise.engine import blocks
from slabwise.engine.workspace import over_budget
from slabwise.methods.cp.sharded import planning
from slabwise.store import matrices


@contextmanager
def in_blocks(rows=40, entries=1000):
    """As if only blocks of so many rows, and parts of so many entries, would fit.

    No factor may be read whole.
    """
    plan_sharded = planning._plan_sharded

    def refused(*_):
        raise over_budget("CP", 1 << 40, 1)

    def cramped(*args):
        planned = plan_sharded(*args)
        sweep = planning.replace(planned.sweeps.chosen, room=rows)
        return planned._replace(sweeps=planning.replace(planned.sweeps, chosen=sweep))

    def read_whole(matrix, *args, **options):
        assert not blocks.is_cut(matrix), "a factor in blocks was read whole"
        return matrices.StoredMatrix.__array__(matrix, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "plan_runs", refused)
        patch.setattr(planning, "_plan_sharded", cramped)
        patch.setattr(planning.Costs, "of_block_row", 1)
        patch.setattr(planning.Costs, "most_entries", lambda *_: entries)
        patch.setattr(planning, "LEAST_ROWS", 8)
        patch.setattr(matrices, "SMALL_BYTES", 800)
        patch.setattr(blocks.BlockMatrix, "__array__", read_whole)
        yield
