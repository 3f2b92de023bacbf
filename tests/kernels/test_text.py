from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slabwise import InputError
from slabwise.kernels.text import parse_lines
from slabwise.readers.coordinates.entries import LineFormat, parse_line

NO_MODES = np.zeros(0, np.int64)


def parse_numbers(words):
    """The kernel's values, and which of them it vouches for."""
    lines = parse_lines("".join(word + "\n" for word in words).encode(), NO_MODES, NO_MODES, True)
    taken = np.ones(len(words), bool)
    taken[lines.left[:, 0]] = False
    return lines.values, taken


@pytest.mark.parametrize("form", ["%r", "%.16e", "%.18e", "%.30e", "%.6f", "%.3g", "%+.10E"])
def test_decimals_have_the_bits_that_float_gives(form):
    generator = np.random.default_rng(0)
    numbers = generator.normal(size=20_000) * 10.0 ** generator.integers(-240, 240, 20_000)
    words = [form % number for number in [*numbers.tolist(), *generator.random(20_000).tolist()]]
    values, taken = parse_numbers(words)
    expected = np.array([float(word) for word in words])
    assert taken.mean() > 0.99
    assert np.array_equal(values[taken].view(np.int64), expected[taken].view(np.int64))


def test_decimals_at_and_beside_a_tie_are_rounded_rightly():
    words = ["9007199254740993", "9007199254740995", "1e23", "8.41e21", "9007199254740991.5"]
    generator = np.random.default_rng(1)
    for number in (generator.random(3000) * 2.0 ** generator.integers(-5, 64, 3000)).tolist():
        tie = (Fraction(number) + Fraction(np.nextafter(number, np.inf))) / 2
        for places in (0, 3, 17, 19, 80):
            words += [f"{int(tie * 10**places) + nudge}e-{places}" for nudge in (0, 1)]
    values, taken = parse_numbers(words)
    assert 0.3 < taken.mean() < 1
    assert np.array_equal(values[taken], np.array([float(word) for word in words])[taken])


def test_what_is_no_plain_number_is_left_to_the_caller():
    words = ["-", ".", "1e", "1e+", "1.2.3", "1,5", "0x1", "1_0", "nan", "1e999", "5e-324", "--1"]
    assert not parse_numbers(words)[1].any()


WORDS = st.sampled_from(["1", "2", "3", "0", "4", "2.0", "1e0", "-1", "+2", "1.5", "#", "x", ""])


@settings(max_examples=400)
@given(st.lists(WORDS | st.text("0123456789.e-+", max_size=22), max_size=4), st.booleans())
def test_kernel_and_plain_twin_agree(words, has_value):
    line = " \t".join(words)
    bounds = np.array([1, 1]), np.array([3, 3])
    lines = parse_lines(f"{line}\n".encode(), *bounds, has_value)
    if not line.partition("#")[0].strip():
        assert len(lines.values) == 0
        return
    try:
        expected = parse_line(line, LineFormat((1, 1), (3, 3), has_value))
    except InputError:
        assert lines.left.tolist() == [[0, 0]]
    else:
        assert len(lines.left) or (lines.coords[0].tolist(), lines.values[0]) == expected
