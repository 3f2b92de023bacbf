"""Text tables that are read with no column named."""

import pytest
from reading import read, refusal, write

from slabwise import InputError
from slabwise.readers.options import Options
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
        ("ann,tea,NA\nbo,rum,4\ncy,gin,5\n", NUMBERED, 0),
        ("ann,tea,\nbo,rum,4\ncy,gin,5\n", NUMBERED, 0),
        ("u1,i7\nu2,i9\n", NUMBERED[:2], 0),
        ("buyer,ware\nu2,i9\n", ["buyer", "ware"], 1),
        ("user,item,2024\nbo,rum,4\n", ["user", "item", "2024"], 1),
        ("Made,today,\nbuyer,ware,n\nbo,rum,4\n", ["buyer", "ware", "n"], 2),
        ("Details,,Values\nuser,item,n\nbo,rum,4\n", ["user", "item", "n"], 2),
        ("user,,n\nann,tea,3\nbo,rum,4\n", ["user", "", "n"], 1),
        ("who what n\n1 2 3\n", ["who", "what", "n"], 1),
        ("user id,item id,2024\n1,2,3\n", ["user id", "item id", "2024"], 1),
        ("who,what\nann,tea\n", ["who", "what"], 1),
    ],
)
def test_a_header_is_told_from_a_row(tmp_path, text, columns, n_lines):
    dialect = find_dialect(write(tmp_path / "x.txt", text), Options(), ())
    assert (dialect.columns, dialect.n_lines) == (columns, n_lines)


@pytest.mark.parametrize(
    "text",
    [
        "ann,tea\nbo,rum\n",
        "Ann,green tea\nBo,rum\nCy,gin\n",
        "guest,tea,3\n2,rum,4\n3,gin,5\n",
        "shop,dish,2024\nbo,rum,4\ncy,gin,5\n",
        "0,1,2\nbo,rum,4\ncy,gin,5\n",
        "book,film,3\nbo,rum,4\n",
        "ann,tea,many\nann,rum,4\n",
    ],
)
def test_a_doubtful_header_is_asked_for(tmp_path, text):
    path = write(tmp_path / "x.txt", text)
    with pytest.raises(InputError, match=r"line 1: .* header=True or header=False"):
        find_dialect(path, Options(), ())
    names = text.splitlines()[0].split(",")
    assert find_dialect(path, Options(header=True), ()).columns == names
    assert find_dialect(path, Options(header=False), ()).n_lines == 0


@pytest.mark.parametrize(
    ("sep", "mark"), [("^", "^"), (r"\t", "\t"), ("~|~", "~|~"), ("§", "§"), (r"\s+", " \t ")]
)
def test_any_separator_can_be_named(tmp_path, sep, mark):
    text = f'a;b{mark}c{mark}n\nx;y{mark}"p{mark}q"{mark}2\n'
    found = read(write(tmp_path / "x.csv", text), modes=["a;b", "c"], value="n", sep=sep)
    assert found.by_label == {("x;y", f"p{mark}q"): 2}


def test_a_header_above_numbered_columns_is_noted_or_skipped(tmp_path, caplog):
    path = write(tmp_path / "x.csv", "user,item\nann,tea\n")
    assert read(path, modes=NUMBERED[:2]).shape == (2, 2)
    assert "header=True" in caplog.text
    assert read(path, modes=NUMBERED[:2], header=True).by_label == {("ann", "tea"): 1}


def test_quotes_keep_spaces_and_a_short_line_is_named(tmp_path):
    options = {"modes": NUMBERED[:2], "value": "column3"}
    text = '1 "New  York" 3\n2 "a ""b"" c" 4\n'
    cells = read(write(tmp_path / "x.txt", text), **options).by_label
    assert cells == {(1, "New  York"): 3, (2, 'a "b" c'): 4}
    assert "line 3: expected 3" in refusal(write(tmp_path / "y.txt", text + "3 x\n"), **options)


def test_a_header_of_unusual_names_is_told_by_the_ids_below(tmp_path, caplog):
    rows = "".join(f"{'abcde'[n % 5]},{'xyz'[n % 3]}\n" for n in range(40))
    mails = "bo@x.org,rum\ncy@x.org,gin\n"
    for text, has_header in {
        f"wer,was\n{rows}": True,
        "Kunde,Artikel\nann,tea\nbo,rum\n": True,
        f"wer,was\n{mails}": True,
        "renter,flat\nann,loft\nbo,attic\n": True,
        "wer,was\nAnn,Tea\nBo,Rum\n": True,
        "wer,was\n" + "".join(f"A{x},b{x}\n" for x in "abcdefghijklmnopqrstu"): True,
        f"ann@x.org,tea\n{mails}": False,
        "1999,tea,3\n2,rum,4\n": False,
    }.items():
        caplog.clear()
        assert find_dialect(write(tmp_path / "x.csv", text), Options(), ()).has_header == has_header
        assert ("as the header" in caplog.text) == has_header


@pytest.mark.parametrize(
    "text", ["# a,b\n1,2\n", "# a b\n1 2\n", "# a b\n9 1 2\n", "#a,b\na,b\n1,2\n"]
)
def test_a_header_may_follow_a_hash(tmp_path, text):
    assert read(write(tmp_path / "x.txt", text), modes=["a", "b"]).by_label == {(1, 2): 1}
