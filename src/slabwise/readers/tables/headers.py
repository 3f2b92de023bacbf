"""Whether a first row names the columns, where no name is known to look for."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from slabwise.errors import InputError
from slabwise.readers.files.text import quoted
from slabwise.readers.tables.parts import MISSING_WORDS, plain_name

_NUMBER = re.compile(r"[-+]?+[.,]?+\d++(?:[.,]\d++)*+\.?+(?:e[-+]?\d+)?", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_CODE = re.compile(r"[\d@]|://")
_USUAL_NAME = re.compile(
    r"(user|customer|client|member|person|visitor|session|who|item|product|article|movie|film|book"
    r"|song|track|artist|page|title|sku|what|rating|score|count|value|weight|node|label|class"
    r"|source|target|src|dst|from|to|type|date|time|name|id)s?([ _.-]?(id|name))?|.+[ _.]id"
)
USER_WORDS = (
    "uid customer client visitor member account reviewer listener viewer buyer person shopper "
    "player reader subscriber student patron household cust email kunde nutzer benutzer cliente "
    "usuario utilisateur utente"
)
ITEM_WORDS = (
    "iid movie film product song track artist album book isbn asin sku article video game "
    "artikel produkt producto produit produto prodotto"
)
_OTHER_WORDS = (
    "u i author venue paper course story channel tag url drink dish shop store brand category "
    "genre playlist basket order invoice stockcode query document word gene disease topic group "
    "renter borrower lender owner seller sender receiver recipient follower followee friend rater "
    "voter donor actor director host driver rider learner teacher employee patient doctor "
    "subject object sample entity parent child head tail origin destination row col column key "
    "city country region place location site station restaurant hotel company team project skill "
    "job drug recipe ingredient food ware goods show series app event post term keyword text "
    "login username handle"
)
_NOUNS = {*USER_WORDS.split(), *ITEM_WORDS.split(), *_OTHER_WORDS.split()}
_LEAST_CHANCE = 1e-3
_MANY_IDS = 20


def count_usual(cells: Sequence[str]) -> int:
    return sum(bool(_USUAL_NAME.fullmatch(plain_name(cell))) for cell in cells)


def ask_for_header(place: str, row: str, what: str = "a header") -> InputError:
    return InputError(
        f"{place}: {quoted(row)} may be {what} or a row of data. Say which with header=True or "
        "header=False, or --header or --no-header."
    )


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_header(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool | None:
    """True or False where the signs agree, and None where they clash or there are none.

    A header has usual names, or a word above numbers. A row of data has a number or a gap above
    numbers, or a cell that comes again below.
    """
    cells = [cell.strip() for cell in first]
    columns = [
        [row[at].strip() for row in below if at < len(row) and not _is_missing(row[at])]
        for at in range(len(cells))
    ]
    pairs = list(zip(cells, columns, strict=True))
    numeric = [(cell, rest) for cell, rest in pairs if rest and all(map(is_number, rest))]
    has_number = any(map(is_number, cells))
    n_usual = count_usual(cells)
    n_words = sum(_is_word(cell, has_number) for cell, _ in numeric)
    repeats = any(cell in rest and not is_number(cell) for cell, rest in pairs)
    if n_words or n_usual > 1:
        is_like = any(is_number(cell) and not _is_year(cell, rest) for cell, rest in numeric)
        return None if (is_like or repeats) and max(n_words, n_usual) < 3 else True
    if repeats or any(cell and _is_missing(cell) for cell, _ in numeric):
        return False
    if has_number:
        is_count = cells == [str(at) for at in range(len(cells))] and 0 < len(numeric) < len(cells)
        years = [_is_year(cell, rest) for cell, rest in numeric]
        odd = is_count or (any(years) and all(years))
        return None if odd and (is_count or not all(map(is_number, cells))) else False
    coded = [cell for cell, rest in pairs if cell and rest and all(map(_CODE.search, rest))]
    if coded:  # dates, addresses, or ids such as u17
        return not all(map(_CODE.search, coded))
    has_noun = any(plain_name(cell).removesuffix("s") in _NOUNS for cell in cells)
    is_rare = math.prod(map(_chance_of_new, columns)) < _LEAST_CHANCE
    return True if n_usual or has_noun or is_rare or not below or _stands_out(pairs) else None


def _stands_out(pairs: list[tuple[str, list[str]]]) -> bool:
    """Whether the first row is written as no other: in every column, or in one of many ids."""
    counts = [
        len(set(rest)) * (len(styles := set(map(_style, rest))) == 1 and _style(cell) not in styles)
        for cell, rest in pairs
    ]
    return all(counts) or max(counts) >= _MANY_IDS


def _style(cell: str) -> tuple[bool, ...]:
    return cell[:1].isupper(), cell.isupper(), " " in cell, "_" in cell


def _chance_of_new(ids: list[str]) -> float:
    """That a further row has an id that is not among these, after Good and Turing.

    A run of one id counts once, as the rows may be sorted.
    """
    counts = Counter(cell for cell, _ in groupby(ids))
    return (sum(count == 1 for count in counts.values()) + 1) / (counts.total() + 1)


def _is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_WORDS


def _is_word(cell: str, beside_number: bool) -> bool:
    """Beside a number, a cell such as A12 is more likely an id than a name."""
    return not (_is_missing(cell) or is_number(cell) or (beside_number and _DIGIT.search(cell)))


def _is_year(cell: str, rest: list[str]) -> bool:
    """Whether a number looks like the name of a column of smaller ones."""
    lengths = (len(re.split("[.,]", each)[0]) for each in rest)
    return bool(re.fullmatch(r"(19|20)\d\d", cell)) and 4 not in lengths
