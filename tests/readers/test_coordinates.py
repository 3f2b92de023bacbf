import bz2
import contextlib
import gzip
import lzma

import numpy as np
import pytest
import pyttb
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from reading import mutate, read, refusal, write

from slabwise import InputError

CLEAN = "1 1 2 3.5\n2 3 1 -4.0\n1 2 1 0.001\n"
ENTRIES = {(0, 0, 1): 3.5, (1, 2, 0): -4.0, (0, 1, 0): 0.001}
FINITE = st.floats(allow_nan=False, allow_infinity=False)


@pytest.fixture
def tns(tmp_path):
    return lambda text, name="x.tns": write(tmp_path / name, text)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "   ").replace("\n", " \n  "),
        "# a comment\n\n" + CLEAN.replace("\n", " # é\n\n% more\n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        "1.0e+00 1.0e+00 2.0e+00 3.5e+000\n2 3 1 -4.0D+00\n+1 02 1. .001",
        "sptensor\n3 \n2 3 2 \n3 \n" + CLEAN,
        "3\n2 3 2\n" + CLEAN,
        "3 3\n2 3 2\n" + CLEAN,
    ],
)
def test_every_spelling_gives_the_clean_tensor(tns, text, caplog):
    result = read(tns(text))
    assert (result.shape, result.entries) == ((2, 3, 2), ENTRIES)
    assert "x.tns" not in caplog.text


@pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_and_cut_ones_refused(tns, ending, module):
    packed = module.compress(CLEAN.encode())
    assert read(tns(packed, f"x.tns.{ending}")).entries == ENTRIES
    assert "is whole" in refusal(tns(packed[:-6], f"x.tns.{ending}"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_work_once_named(tns, encoding):
    path = tns((("" if encoding == "utf-16-le" else "# é\n") + CLEAN).encode(encoding))
    assert "--encoding" in refusal(path)
    assert read(path, encoding=encoding).entries == ENTRIES


def test_a_zero_in_one_mode_makes_the_file_zero_based(tns, caplog):
    path = tns("1 1 1 1.0\n2 1 0 2.0\n")
    assert read(path).entries == {(1, 1, 1): 1, (2, 1, 0): 2}
    assert "index_base=[1,1,0]" in caplog.text
    assert read(path, index_base=[1, 1, 0]).entries == {(0, 0, 1): 1, (1, 0, 0): 2}
    assert 'line 2: the index "0" in mode 2' in refusal(path, index_base=1)


def test_declared_and_given_shapes_are_kept(tns):
    assert read(tns("3\n9 8 7\n" + CLEAN)).shape == (9, 8, 7)
    assert read(tns(CLEAN), shape=(9, 8, 7)).shape == (9, 8, 7)
    assert read(tns(CLEAN), index_base=0).shape == (3, 4, 3)
    genten = read(tns("sptensor indices-start-at-zero\n2\n4 4\n1\n1 2 5.0\n"))
    assert (genten.shape, genten.entries) == ((4, 4), {(1, 2): 5})


def test_integer_triples_say_what_order_they_took(tns, caplog):
    path = tns("1 2 3\n2 1 1\n")
    assert read(path).entries == {(0, 1): 3, (1, 0): 1}
    assert "order 2" in caplog.text
    assert read(path, value=False).entries == {(0, 1, 2): 1, (1, 0, 0): 1}
    assert read(tns("1 2\n2 1\n"), value=False).entries == {(0, 1): 1, (1, 0): 1}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (CLEAN + "2 2", {}, "line 4: expected 3 indices and one value"),
        (CLEAN + "\n1 1 1 1 1\n", {}, "line 5: expected 3 indices"),
        (CLEAN + "1 two 1 1\n", {}, 'line 4: "two" is not a number'),
        ("i j k value\n" + CLEAN, {}, 'line 1: "i" is not a number'),
        (CLEAN + "1 1 1 1,5\n", {}, "use a decimal point"),
        (CLEAN + "1 1.5 1 1\n", {}, 'line 4: the index "1.5" in mode 1 is not a whole number'),
        (CLEAN + "-1 1 1 1\n", {}, 'line 4: the index "-1" in mode 0 is below'),
        (CLEAN + "1 1 1 NaN\n", {}, "line 4: the value is NaN"),
        (CLEAN + "1 1 1 1e999\n", {}, "line 4: the value"),
        ("1 1 1.0\n1000000000000000 1 2.0\n2 2 3.0\n", {}, "line 2: the index"),
        ("1 1 1.0\n18446744073709551617 1 2.0\n", {}, "4,294,967,295"),
        ("3\n2 2 2\n" + CLEAN, {}, """line 4: the index "3" in mode 1 is beyond that mode's"""),
        ("2\n2 2\n1 2 1.0\n0 1 1.0\n", {}, """line 3: the index "2" in mode 1 is beyond"""),
        (CLEAN, {"shape": (2, 3, 1)}, "length, 1"),
        (CLEAN, {"shape": (2, 3)}, "has 3 modes"),
        ("3\n2 3 2\n" + CLEAN, {"shape": (2, 3, 3)}, "declares the shape (2, 3, 2)"),
        ("sptensor\n3\n2 3 2\n4\n" + CLEAN, {}, "3 entries, but its header calls for 4"),
        ("tensor\n2\n2 2\n1\n2\n3\n", {}, "3 entries, but its header calls for 4"),
        ("sptensor\n3\n2 3\n", {}, "line 3: expected 3 sizes"),
        ("ktensor\n2\n2 2\n", {}, "a model"),
        ("# nothing\n", {}, "no entries"),
        ("1 " * 40 + "\n", {}, "the limit is 32"),
        ("1,1,1,2.5\n", {}, ".csv"),
        (CLEAN, {"index_base": 2}, "0 or 1"),
        (CLEAN, {"value": "count"}, "last column"),
        (CLEAN, {"modes": ["a", "b"]}, "does not apply"),
        ("tensor\n2\n1 1\n1\n", {"index_base": 0}, "does not apply"),
        (CLEAN, {"encoding": "klingon"}, "not an encoding"),
        ("%%MatrixMarket matrix coordinate complex general\n", {}, "complex"),
        (
            "%%MatrixMarket matrix coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n",
            {},
            "both sides",
        ),
    ],
)
def test_bad_input_is_named(tns, text, options, expected):
    assert expected in refusal(tns(text), **options)


@pytest.mark.parametrize("n_before", [0, 300])
def test_an_endless_line_is_refused(tns, n_before):
    message = refusal(tns("1 1 1.0\n" * n_before + "1 1 1" + " " * 3_000_000))
    assert f"line {n_before + 1}: the line is longer than the limit" in message


@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_of_many_blocks_spills_and_keeps_its_line_numbers(tns, threads):
    entries = {(row, row % 7): row / 8 for row in range(150_000)}
    text = "".join(f"{i + 1} {j + 1} {value}\n" for (i, j), value in entries.items())
    settings = {"memory": 10**7 * threads, "threads": threads}
    assert read(tns(text), **settings).entries == entries
    assert "line 150002:" in refusal(tns(text + "\n1 x 1\n" + text), **settings)


@given(hnp.arrays(float, hnp.array_shapes(min_dims=2, max_dims=4), elements=FINITE), st.booleans())
def test_what_pyttb_writes_reads_back(tmp_path_factory, array, sparse):
    path = tmp_path_factory.mktemp("pyttb") / "x.tns"
    array.flat[0] = 1
    tensor = pyttb.tensor(array)
    pyttb.export_data(tensor.to_sptensor() if sparse else tensor, str(path))
    assert np.array_equal(read(path).dense, array)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@given(hnp.arrays(float, (4, 4), elements=st.floats(-1e9, 1e9)))
def test_what_scipy_writes_as_matrix_market_reads_back(tmp_path_factory, sparse, symmetry, array):
    path = tmp_path_factory.mktemp("market") / "x.mtx"
    array = {"general": array[:3], "symmetric": array + array.T}.get(symmetry, array - array.T)
    scipy.io.mmwrite(path, scipy.sparse.coo_array(array) if sparse else array, symmetry=symmetry)
    assert np.array_equal(read(path).dense, array)


def test_dense_text_may_have_missing_cells(tns):
    np.testing.assert_array_equal(read(tns("tensor\n2\n1 2\nNaN\n2\n")).dense, [[np.nan, 2]])
    assert read(tns("matrix\n2\n2 2\n1\n2\n3\n4\n")).dense.tolist() == [[1, 2], [3, 4]]


def test_a_matrix_market_pattern_holds_ones(tns):
    path = tns("%%MatrixMarket matrix coordinate pattern symmetric\n% c\n3 3 2\n2 1\n3 3\n")
    assert read(path).entries == {(1, 0): 1, (0, 1): 1, (2, 2): 1}


def test_damaged_files_are_read_or_refused_and_nothing_else(tns):
    generator = np.random.default_rng(0)
    alphabet = [*(bytes([byte]) for byte in b"019 \t\n\r#%.e-,\0\xff"), b"9" * 25, "²".encode()]
    market = "%%MatrixMarket matrix {} real symmetric\n2 2{}\n"
    samples = [
        CLEAN,
        "sptensor\n3\n2 3 2\n3\n" + CLEAN,
        "3\n2 3 2\n" + CLEAN,
        "# slabwise shape: 2 3 2\n" + CLEAN,
        "tensor\n2\n2 1\n1.5\n2\n",
        market.format("coordinate", " 1") + "2 1 4\n",
        market.format("array", "") + "1\n2\n3\n",
    ]
    n_read = 0
    for trial in range(2100):
        with contextlib.suppress(InputError):
            read(tns(mutate(samples[trial % 7].encode(), generator, alphabet)), threads=1)
            n_read += 1
    assert 100 < n_read < 2000


def test_a_matrix_may_have_a_row_on_each_line(tmp_path):
    text = "matrix\n2\n2 3\n1 2 3\n\n4 5 6\n"
    assert read(write(tmp_path / "x.txt", text)).dense.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert "line 6: expected 3 values" in refusal(write(tmp_path / "y.txt", text[:-3]))
    assert "calls for 6" in refusal(write(tmp_path / "z.txt", text + "7 8 9\n"))
