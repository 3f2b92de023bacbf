import numpy as np
import pytest

from slabwise.engine.workspace import Workspace
from slabwise.readers.storing.sorting import SortedEntries


@pytest.mark.parametrize("bits", [(6, 6, 6), (15, 15, 15), (15, 15, 16), (30, 30, 30)])
def test_entries_are_sorted_and_summed_whether_or_not_keys_have_room_for_places(bits):
    rng = np.random.default_rng(0)
    shape, n = [2**each for each in bits], 2**18 + 1  # places take 19 bits
    coords = rng.integers(shape, size=(n, 3)).astype(np.uint32)
    values = rng.integers(1, 9, n).astype(float)
    entries = SortedEntries([(coords, values)], shape, range(3), Workspace(10**9, 2))
    cells, sums = map(np.concatenate, zip(*entries.parts(lambda *part: part), strict=True))
    order = np.lexsort(coords.T[::-1])
    starts = np.flatnonzero(np.append(True, np.diff(coords[order], axis=0).any(axis=1)))
    np.testing.assert_array_equal(cells, coords[order][starts])
    np.testing.assert_array_equal(sums, np.add.reduceat(values[order], starts))
