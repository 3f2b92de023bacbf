"""Text tables that are read with no column named."""

import pytest
from reading import read, refusal, write

from slabwise.readers.tables.dialect import find_dialect

NUMBERED = ["column1", "column2", "column3"]


@pytest.mark.parametrize(
    ("text", "columns", "n_lines"),
    [
        ("1 2 3.5\n1 3 4\n", NUMBERED, 0),
        ("1 2 3,5\n1 3 4,0\n", NUMBERED, 0),
        ("1 2\t3\n1 3\t4\n", NUMBERED, 0),
        ("1::2::3\n1::3::4\n", NUMBERED, 0),
        ("# user item rating\n% by date\n1 2 3\n1 3 4\n", NUMBERED, 2),
        ("ann,Blink 182,3\nbo,Level 42,4\n", NUMBERED, 0),
        ("ann\tNew York\t3\nbo\tLos Angeles\t4\n", NUMBERED, 0),
        ("ann tea 3\n", NUMBERED, 0),
        ("Ratings by day\n1, 2, 3\n1, 3, 4\n", NUMBERED, 1),
        ("ann,tea\nann,rum\n", NUMBERED[:2], 0),
        ("who what n\n1 2 3\n", ["who", "what", "n"], 1),
        ("user id,item id,2024\n1,2,3\n", ["user id", "item id", "2024"], 1),
        ("who,what\nann,tea\n", ["who", "what"], 1),
    ],
)
def test_a_header_is_told_from_a_row(tmp_path, text, columns, n_lines):
    dialect = find_dialect(write(tmp_path / "x.txt", text), None, ())
    assert (dialect.columns, dialect.n_lines) == (columns, n_lines)


def test_a_doubtful_header_is_said(tmp_path, caplog):
    find_dialect(write(tmp_path / "x.txt", "ann,tea\nbo,rum\n"), None, ())
    assert 'took "ann, tea" as the header' in caplog.text


def test_quotes_keep_spaces_and_a_short_line_is_named(tmp_path):
    options = {"modes": NUMBERED[:2], "value": "column3"}
    text = '1 "New  York" 3\n2 "a ""b"" c" 4\n'
    cells = read(write(tmp_path / "x.txt", text), **options).by_label
    assert cells == {(1, "New  York"): 3, (2, 'a "b" c'): 4}
    assert "line 3: expected 3" in refusal(write(tmp_path / "y.txt", text + "3 x\n"), **options)
