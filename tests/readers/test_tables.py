import contextlib
import csv
import datetime
import decimal
import gzip
from collections import Counter

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import mutate, read, refusal, write

from slabwise import InputError
from slabwise.readers.tables import delimited

CLEAN = "shop,item,sold\nb,x,1.5\na,y,2\nb,x,0.25\n"
CELLS = {("b", "x"): 1.75, ("a", "y"): 2}
COLUMNS = {"modes": ["shop", "item"], "value": "sold"}
FRAME = pd.DataFrame({"shop": list("bab"), "item": list("xyx"), "sold": [1.5, 2, 0.25]})


@pytest.fixture
def table(tmp_path):
    return lambda text, name="x.csv": write(tmp_path / name, text)


@pytest.fixture
def labels_of(table):
    def labels(*ids):
        path = table("id;k\n" + "".join(f"{each};1\n" for each in ids))
        return read(path, modes=["id", "k"]).labels[0]

    return labels


@pytest.fixture
def values_of(table):
    def values(separator, *cells, **options):
        rows = [("k", "j", "v"), *((str(at), "1", cell) for at, cell in enumerate(cells))]
        path = table("".join(separator.join(row) + "\n" for row in rows))
        return read(path, modes=["k", "j"], value="v", **options).dense[:, 0].tolist()

    return values


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", " ").replace(".", ","),
        CLEAN.replace(",", "  \t").replace("\n", " \r\n  "),
        CLEAN.replace(",", " ").replace("x", '"x"'),
        "Sales by shop\n" + CLEAN.replace(",", "::"),
        CLEAN.replace(",x", ',   "x"'),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n", 2).rstrip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        'Sales, by shop\n"May, 2024",,\n\n' + CLEAN,
        CLEAN.replace("\n", '\n\n,,\n  \n"","",""\n'),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", ",,\n", 1),
        CLEAN.replace("\n", ", , \n"),
        CLEAN.replace("1.5", '"1,5"').replace("0.25", '"0,25"'),
        ',shop,item,sold,"a\r\nb"\r\n0,b,x,1.75,"c,""d""\r\n"\r\n1,a,y,2,5" nail\r\n',
    ],
)
def test_every_dialect_gives_the_clean_tensor(table, text):
    result = read(table(text), **COLUMNS)
    assert (result.by_label, result.names) == (CELLS, ("shop", "item"))


def test_names_match_whatever_their_case_or_padding(table):
    result = read(table(CLEAN.replace("shop", " SHOP ")), modes=["shop", " Item"], value="SOLD")
    assert (result.by_label, result.names) == (CELLS, ("SHOP", "item"))


def test_rows_are_counted_when_there_is_no_value(table):
    result = read(table(gzip.compress(CLEAN.encode()), "x.csv.gz"), modes=["item", "shop"])
    assert (result.by_label, result.dtype) == ({("x", "b"): 2, ("y", "a"): 1}, np.int64)


def test_columns_of_a_file_with_no_header_are_numbered(table):
    path = table("7,1,2.5\n8,1,3\n")
    result = read(path, modes=["column1", "column2"], value="column3")
    assert result.by_label == {(7, 1): 2.5, (8, 1): 3}
    assert '"column3"' in refusal(path, **COLUMNS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_work_once_named(table, encoding):
    path = table((CLEAN + "a,y,0\n" * 5000 + "é,x,1\n").encode(encoding))
    assert "--encoding" in refusal(path, **COLUMNS)
    assert read(path, encoding=encoding, **COLUMNS).labels[0] == ["a", "b", "é"]


@pytest.mark.parametrize(
    "ordered",
    [
        [-3, 1, 2, 10],
        [2**53, 2**53 + 1, 2**63 - 1],
        ["9", str(2**64), str(2**64 + 1)],
        ["-1", str(2**63), str(2**63 + 1)],
        ["2", "007", "7", "10"],
        ["1.5", "1.50", "2", "1e1"],
        ["NA", "None", "nan", "null"],
        ["$x$", "<b>", "=1+1", 'a"b', "x' OR 1 --"],
        ["Zoë", "Москва", "٣", "東京"],
        ["2023-12-31", "2024-2-1", "2024-10-01 09:00"],
        ["31/12/2023", "2/1/2024", "1/2/2024"],
        ["12/31/23", "1/2/24", "2/1/24"],
        ["02.01.2024", "01.02.2024"],
        ["Dec 2023", "1 Feb 2024", "April 2, 2024"],
        ["9:30", "10:00"],
    ],
)
def test_ids_stay_as_typed_and_sort_by_meaning(labels_of, ordered):
    assert labels_of(*reversed(ordered)) == ordered


def test_a_doubtful_order_of_dates_is_said(labels_of, caplog):
    assert labels_of("02/01/2024", "01/02/2024") == ["01/02/2024", "02/01/2024"]
    assert "sorted as month, day, year" in caplog.text


def test_decimal_marks_are_read_where_they_are_certain(values_of):
    assert values_of(";", "1,234", "7") == [1.234, 7]
    assert values_of(";", "1.234", "0.5") == [1.234, 0.5]
    assert values_of("\t", "1,234", "−0,5") == [1.234, -0.5]
    assert values_of("\t", "1,234", "1,234,567.5", "1.5", decimal=".") == [1234, 1234567.5, 1.5]
    assert values_of(";", "1.234", "-1 234,5", "1,5", decimal=",") == [1234, -1234.5, 1.5]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (("\t", "7", "1,234"), {}),
        ((";", "7", "1.234"), {}),
        ((";", "1.234", "2,5"), {}),
        ((";", "7", "1.234,5"), {}),
        ((";", "7", "1.5"), {"decimal": ","}),
        ((";", "7", "1,5"), {"decimal": "."}),
    ],
)
def test_doubtful_decimal_marks_are_refused(values_of, cells, options):
    with pytest.raises(InputError, match=r"line 3.*--decimal"):
        values_of(*cells, **options)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (CLEAN + "\na,y,many\n", {}, 'line 6: "many" in column "sold" is not a finite number'),
        (CLEAN + "a,y,many\n", {"drop_missing": True}, "line 5"),
        (CLEAN + "a,y,inf\n", {}, "line 5"),
        (CLEAN + '"a\nb",y,1\na,y,n/a\n', {}, 'line 7: the cell in column "sold" is missing'),
        (CLEAN + "Total,,3.75\n", {}, 'line 5: the cell in column "item" is empty'),
        (CLEAN + "a,y", {}, "line 5: expected 3 cells, but found 2"),
        (CLEAN + "a,y,1,5\n", {}, "line 5: expected 3 cells, but found 4"),
        (CLEAN + '"a,y,1\nb,y,1\n', {}, "line 5: a quote is never closed"),
        (CLEAN + '"a"b,y,1\n', {}, "line 5: a quote does not end its cell"),
        (CLEAN + CLEAN, {"value": None}, "line 5: this row repeats the header"),
        ("Title\n" + CLEAN, {"value": "sales"}, 'Choose from: "shop", "item", "sold"'),
        ("Title\n" + CLEAN, {"modes": None, "value": None}, 'Choose from: "shop", "item", "sold"'),
        (CLEAN, {"value": "Item"}, "twice"),
        ("shop,item,sold,sold\na,x,1,2\n", {}, '2 columns named "sold"'),
        ("shop,item,sold\n", {}, "no rows"),
        ("\n", {}, "is empty"),
        (CLEAN, {"index_base": 0}, "does not apply"),
        (CLEAN, {"decimal": "'"}, "decimal must be"),
        pytest.param(CLEAN + "a,y,1\n" * 200 + "a\0b,y,1\n", {}, "line 205: there is", id="zero"),
        pytest.param("shop,item,sold" + ",c" * 20_000, {}, "limit is 20,000", id="wide"),
        pytest.param(CLEAN * 99 + "a" * 3_000_000, {}, "limit of 1,000,000", id="long"),
    ],
)
def test_bad_input_is_named(table, text, options, expected):
    assert expected in refusal(table(text), **{**COLUMNS, **options})


def test_dropped_rows_are_counted_and_leave_no_labels(table, caplog):
    result = read(table(CLEAN + "c,z,NA\nd,,1\n"), drop_missing=True, **COLUMNS)
    assert (result.by_label, result.shape) == (CELLS, (2, 2))
    assert "dropped 2 of 5 rows" in caplog.text


@pytest.mark.parametrize("memory", [4 * 10**6, 10**9])
def test_a_late_decimal_is_not_rounded_and_late_lines_are_named(table, memory):
    text = "shop,item,sold\n" + '"a\n,\n""",5" x,1\n' * 30_000
    result = read(table(text + "c,y,0.5\n"), memory=memory, **COLUMNS)
    assert result.by_label == {('a\n,\n"', '5" x'): 30_000, ("c", "y"): 0.5}
    assert "line 90002:" in refusal(table(text + "c,y,?\n"), memory=memory, **COLUMNS)


def test_ids_keep_their_rows_when_text_follows_many_integers(table):
    ids = [*map(str, np.random.default_rng(0).integers(20_000, size=100_000)), "007", "7"]
    path = table("a,b\n" + "".join(f"{each},1\n" for each in ids))
    result = read(path, modes=["a", "b"], memory=16 * 10**6)
    assert result.by_label == Counter((each, 1) for each in ids)


def test_labels_that_must_be_held_are_refused_beyond_the_budget():
    frame = pd.DataFrame({"a": [f"u{at}" for at in range(12_000)], "b": 1})
    assert "memory budget" in refusal(frame, modes=["a", "b"], memory=2 * 10**6)


def test_a_glob_finds_columns_by_name_in_each_file(table, tmp_path):
    table(CLEAN, "1.csv")
    table("Sold;Item;Shop\n3;y;a\n", "2.csv")
    assert read(tmp_path / "*.csv", **COLUMNS).by_label == {**CELLS, ("a", "y"): 5}
    table("shop,item\nq,r\n", "3.csv")
    assert '3.csv has no column "sold"' in refusal(tmp_path / "*.csv", **COLUMNS)


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_names_of_files_and_columns_are_only_text(tmp_path, ending):
    names = ['a"); DROP TABLE t; --', "b' OR '1'='1", "$path #1 ?"]
    path = tmp_path / f"it's [1]*.{ending}"
    getattr(FRAME.set_axis(names, axis=1), f"to_{ending}")(path)
    write(tmp_path / f"it's 1.{ending}", "the file that the name matches as a pattern")
    assert read(path, modes=names[:2], value=names[2]).by_label == CELLS


def test_a_partitioned_parquet_folder_is_one_table(tmp_path):
    FRAME.assign(shop=["7", "007", "7"]).to_parquet(tmp_path / "t", partition_cols=["shop"])
    assert read(tmp_path / "t", **COLUMNS).by_label == {("7", "x"): 1.75, ("007", "y"): 2}


def test_a_folder_name_never_replaces_a_column(tmp_path):
    (tmp_path / "sold=9").mkdir()
    FRAME.to_parquet(tmp_path / "sold=9" / "x.parquet")
    assert read(tmp_path / "sold=9" / "x.parquet", **COLUMNS).by_label == CELLS


def test_a_partition_of_missing_ids_is_missing(tmp_path):
    FRAME.assign(shop=["b", None, "b"]).to_parquet(tmp_path / "t", partition_cols=["shop"])
    assert 'column "shop" is missing' in refusal(tmp_path / "t", **COLUMNS)


def test_a_damaged_parquet_file_is_named(tmp_path):
    path = write(tmp_path / "x.parquet", FRAME.to_parquet()[:-20])
    assert "x.parquet as Parquet" in refusal(path, **COLUMNS)


@pytest.fixture(params=["pandas", "dask", "parquet"])
def typed(request, tmp_path):
    def source(frame):
        if request.param == "dask":
            with dask.config.set({"dataframe.convert-string": False}):
                return dask.dataframe.from_pandas(frame, npartitions=2, sort=False)
        if request.param == "parquet":
            frame.to_parquet(tmp_path / "x.parquet")
            return tmp_path / "x.parquet"
        return frame

    return source


DAYS = [datetime.datetime(2024, 1, 2), datetime.datetime(2023, 5, 6)]


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (pd.to_datetime(DAYS).as_unit("us"), DAYS[::-1]),
        (pd.to_datetime(DAYS, utc=True).as_unit("us"), DAYS[::-1]),
        ([day.date() for day in DAYS], DAYS[::-1]),
        (pd.array([2**53 + 1, 2**53], "Int64"), [2**53, 2**53 + 1]),
        (np.array([2**64 - 1, 5], np.uint64), ["5", str(2**64 - 1)]),
        ([decimal.Decimal(2**60 + 1), decimal.Decimal(2**60)], [2**60, 2**60 + 1]),
        ([2.5, -1.0], [-1.0, 2.5]),
        (["10", "9"], [9, 10]),
        ([True, False], ["False", "True"]),
        (pd.Categorical(["b", "a"], ["c", "b", "a"]), ["a", "b"]),
    ],
)
def test_typed_ids_keep_their_meaning(typed, column, labels):
    result = read(typed(pd.DataFrame({"id": column, "k": 1, "v": [1, 2]})), modes="id,k", value="v")
    assert (result.labels[0], result.dense.tolist(), result.dtype) == (labels, [[2], [1]], np.int64)


def test_typed_tables_name_the_row_of_a_missing_cell(typed):
    source = typed(FRAME.assign(sold=np.array([1, 2, np.nan], np.float32)))
    assert 'row 2 (counting from 0): the cell in column "sold"' in refusal(source, **COLUMNS)
    result = read(source, drop_missing=True, **COLUMNS)
    assert (result.by_label, result.dtype) == ({("b", "x"): 1, ("a", "y"): 2}, np.float32)
    assert "row 1" in refusal(typed(FRAME.assign(item=["x", None, "x"])), **COLUMNS)
    assert "row 2" in refusal(typed(FRAME.assign(item=["x", "y", ""])), **COLUMNS)
    assert "not a finite number" in refusal(typed(FRAME.assign(sold=DAYS[0])), **COLUMNS)


def test_an_ordered_category_keeps_its_order():
    sizes = pd.Categorical(["L", "S", "M"], ["XS", "S", "M", "L"], ordered=True)
    result = read(pd.DataFrame({"size": sizes, 0: 1, 1: [3, 1, 2]}), modes=["size", 0], value=1)
    assert (result.labels[0], result.dense.tolist()) == (["S", "M", "L"], [[1], [2], [3]])


def test_lengths_of_time_sort_as_such():
    frame = pd.DataFrame({"lag": pd.to_timedelta([10, 2], unit="D"), "k": 1})
    assert read(frame, modes=["lag", "k"]).labels[0] == ["2 days 00:00:00", "10 days 00:00:00"]


def test_levels_of_the_index_are_columns():
    assert read(FRAME.groupby(["shop", "item"]).sum(), **COLUMNS).by_label == CELLS


def test_clock_times_that_come_twice_stay_distinct(caplog):
    times = pd.date_range("2023-11-05 05:00", periods=2, freq="h", tz="UTC", unit="us")
    frame = pd.DataFrame({"t": times.tz_convert("America/New_York"), "k": 1})
    assert [time.hour for time in read(frame[:1], modes=["t", "k"]).labels[0]] == [1]
    assert [time.hour for time in read(frame, modes=["t", "k"]).labels[0]] == [5, 6]
    assert "labelled in UTC" in caplog.text


IDS = st.text("ab07,;|\t\"' \né=", max_size=5).map(lambda text: f"<{text}>")
ROWS = st.lists(st.tuples(IDS, IDS, st.floats(-1e300, 1e300)), min_size=1, max_size=8)


@given(ROWS, st.sampled_from([",", ";", "\t", "parquet"]), st.sampled_from([0, csv.QUOTE_ALL]))
def test_what_pandas_writes_reads_back(tmp_path_factory, rows, form, quoting):
    frame = pd.DataFrame(rows, columns=["shop", "item", "sold"])
    path, options = tmp_path_factory.mktemp("table") / "x", {}
    if form == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, sep=form, quoting=quoting)
        options = {"decimal": "."}
    expected = Counter()
    for shop, item, sold in rows:
        expected[shop, item] += sold
    assert read(path, **COLUMNS, **options).by_label == dict(expected)


def test_damaged_files_are_read_or_refused_and_nothing_else(table):
    generator = np.random.default_rng(0)
    alphabet = [bytes([byte]) for byte in b'01a,;"" \t\n\r.-\0\xff']
    sample = ("Title\n" + CLEAN + '"c,""d""",2024-01-02,1e3\n').encode()
    n_read = 0
    for _ in range(200):
        with contextlib.suppress(InputError):
            read(table(mutate(sample, generator, alphabet)), threads=1, **COLUMNS)
            n_read += 1
    assert 20 < n_read < 180


def test_numbers_have_the_bits_that_float_gives_and_truths_are_numbers(values_of):
    numbers = np.random.default_rng(1).standard_normal(200) * 10.0 ** np.arange(-100, 100)
    assert values_of(",", *map(repr, numbers.tolist())) == numbers.tolist()
    assert values_of(",", "True", "FALSE", " +.5\t") == [1, 0, 0.5]


def test_a_change_of_habit_far_down_a_file_is_read_or_named(table):
    text = "shop,item,sold\n" + "b,x,0.5\n" * 60_000
    options = {"memory": 4 * 10**6, "threads": 1, **COLUMNS}
    found = read(table(text + "a,y,True\nc,y,NA\nc,y,n/a\n"), drop_missing=True, **options)
    assert found.by_label == {("b", "x"): 30_000, ("a", "y"): 1}
    assert 'line 60002: "0,5" has a comma' in refusal(table(text + 'a,y,"0,5"\n'), **options)
    assert "line 60002: expected 3" in refusal(table(text + "a,y\n"), **options)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_pieces_may_be_cut_anywhere(table, monkeypatch, end):
    text = '\ufeffTitle\nshop,item,sold\né,"x\n""y",1\n\n東,z,2\n,,\né,z,3,'.replace("\n", end)
    for size in (1, 2, 3, 7):
        monkeypatch.setattr(delimited, "_MIN_PIECE", size)
        monkeypatch.setattr(delimited, "_MAX_PIECE", size)
        found = read(table(text), threads=1, **COLUMNS).by_label
        assert found == {("é", 'x\n"y'): 1, ("東", "z"): 2, ("é", "z"): 3}
        assert "line 9:" in refusal(table(text + end + "a,b,c"), threads=1, **COLUMNS)


def test_a_stray_quote_does_not_join_rows(table):
    text = CLEAN + '"a,y,1\nb,y,1\n"c",y,1\n'
    assert "line 5: a quote does not end its cell" in refusal(table(text), **COLUMNS)


@pytest.mark.parametrize("sep", [",", " ", "::"])
@pytest.mark.parametrize("cell", ['"a{}b"', '{}"a"', "a{}", '"a"{}'])
def test_a_long_run_of_spaces_takes_no_long_time(table, sep, cell):
    """A pattern that went back over the run would take hours."""
    text = f"shop{sep}item{sep}sold{sep}note\nb{sep}x{sep}1{sep}{cell.format(' ' * 300_000)}\n"
    assert read(table(text), **COLUMNS).by_label == {("b", "x"): 1}
