"""Large text tables go through a kernel, which must read them as DuckDB reads small ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabwise import InputError
from slabwise.engine.workspace import Workspace
from slabwise.kernels.cells import parse_cells
from slabwise.readers.options import Options
from slabwise.readers.tables import delimited
from slabwise.readers.tables.table import open_table, read_rows

NUMBERS = ["1", "-2", "+3", "0.5", "-.5", "7.", "1e3", "1.5E-2", " 4", "4 ", '"6.25"', "", "NA"]
NUMBERS += ["1.234", "-1.234", "0.234", "1.2e3", "nan", "-0", "0.1000000000000000055511151231"]
ODD_NUMBERS = ["1,5", '"1,5"', '"1,234"', "1,234", "x", "1x", "1 2", "inf", "1e", "-", ".", "1e999"]
ODD_NUMBERS += ["n/a", " ", '""', '1"', '"1" ', ' "1"', '"1"2', "1.2.3", "−1", "\xa0", '"1\n"']
IDS = ["7", "-7", "007", "-0", "0", "a", "é", "NA", "", '"a"', '"a;b,c"', "12345678901234567890"]
ODD_IDS = [" a", "a ", '"a""b"', 'a"b', '"a\nb"', '"', "\xa0", "7 ", '""', "-"]


def outcome(path, decimal, smallest):
    with pytest.MonkeyPatch.context() as patch, Workspace(10**8, 1) as workspace:
        patch.setattr(delimited, "_KERNEL_BYTES", smallest)
        try:
            parts = open_table([path], Options(decimal=decimal), workspace, ["id", "x", "y"])
            rows = read_rows(parts, ["id"], ["y", "x"], workspace, drop_missing=True)
        except InputError as error:
            return "marks" if 'decimal mark with decimal="' in str(error) else str(error)
        batches = [(rows.labels[0][at].tolist(), cells.tobytes()) for at, cells in rows.batches]
        return batches, rows.n_dropped


def mostly(usual, odd):
    return st.sampled_from(5 * usual + odd)


NUMBER, ID = mostly(NUMBERS, ODD_NUMBERS), mostly(IDS, ODD_IDS)
ROW = st.tuples(st.tuples(NUMBER, ID, ID, NUMBER), mostly([4] * 5, [0, 3, 5]))


@settings(max_examples=20)
@given(st.lists(ROW, min_size=1, max_size=3), st.sampled_from(",;\t"), mostly([None], [".", ","]))
def test_the_kernel_and_duckdb_agree(tmp_path, rows, separator, decimal):
    ordinary = ("2.5" if decimal != "," else "2", "a", "padding " * 9, "1")
    lines = [(*cells, "")[:width] for cells, width in rows]
    lines = [("x", "id", "other", "y"), ordinary, *lines, ordinary]
    path = tmp_path / "t.csv"
    path.write_text("\n".join(map(separator.join, lines)))
    assert outcome(path, decimal, 0) == outcome(path, decimal, 10**9)


def test_plain_rows_need_no_help_and_have_the_bits_that_float_gives():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 2)) * 10.0 ** rng.integers(-30, 12, (2000, 2))
    names = [f"name {n}" for n in rng.integers(500, size=2000)]
    rows = zip(names, x.tolist(), strict=True)
    text = "".join(f'{n},{a!r},"{name}","a,""b",{b!r}\n' for n, (name, (a, b)) in enumerate(rows))
    cells = parse_cells(text.encode(), 2000, ",", ".", 5, [2, 0], [1, 4])
    assert not cells.left
    assert cells.numbers.tobytes() == x.tobytes()
    assert [each.tolist() for each in cells.ids] == [names, list(range(2000))]


@pytest.mark.parametrize("layout", ["%r", "%.0f", "%.3f", "%.9f", "%.16f", "%.19f", "%.17e"])
def test_numbers_of_every_length_are_correctly_rounded(layout):
    rng = np.random.default_rng(1)
    x = rng.standard_normal(20_000) * 10.0 ** rng.integers(-4, 12, 20_000)
    words = np.reshape([layout % number for number in x.tolist()], (-1, 20))
    text = "".join(";".join(row) + "\n" for row in words)
    for point in ".,":
        cells = parse_cells(text.replace(".", point).encode(), 1000, ";", ".,", 20, [], range(20))
        assert not cells.left
        assert cells.numbers.tobytes() == words.astype(float).tobytes()


def test_a_missing_word_is_missing_when_the_decimal_mark_is_named(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("x,id,y\n1.5,a,2\nNA,b,3\n")
    assert outcome(path, ".", 10**9)[1] == 1


def test_a_fault_far_down_a_large_file_is_named_by_line_and_column(tmp_path):
    path = tmp_path / "t.csv"
    rows = "1.25,a,2\n\n" * 125_000
    path.write_bytes(f'\ufeffx,id,y\r\n{rows}1,"é",2\r\n{rows}1.25,a,two\n'.encode())
    assert 'line 500003: "two" in column "y"' in outcome(path, None, delimited._KERNEL_BYTES)
