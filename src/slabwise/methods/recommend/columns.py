"""Which column of a table of ratings holds the user, the item and the value."""

import re
from typing import Any

from slabwise.errors import InputError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.tables.headers import ITEM_WORDS, USER_WORDS
from slabwise.readers.tables.parts import Part, find_column, list_columns

ROLES = ("user", "item", "value")
_SURE = {"user": "user", "item": "item", "rating": "value", "value": "value"}
_LIKELY = {
    "user": f"{USER_WORDS} follower",
    "item": ITEM_WORDS,
    "value": "star score play playcount count weight click quantity qty overall hour "
    "minute second duration amount view listen purchase visit freq frequency n cnt",
    "time": "timestamp date datetime ts createdat unixtime unixreviewtime",
}
_MEANINGS = _SURE | {word: role for role, words in _LIKELY.items() for word in words.split()}
_MAY_BE_USER = re.compile(r".+(er|or|ent|ant|ee|ian|list)|who|fan|guest|session|order|basket|cart")
_CURE = "If that is wrong, name them with user= and item=, or --user and --item."


def _stem(name: str) -> str:
    """``Movie_IDs`` and ``movieId`` are both ``movie``."""
    word = re.sub(r"[\W_]", "", name).casefold()
    bare = re.sub(r"^id|(id|idx|index|name|no|key|code)?s?$", "", word)
    return word if word in _MEANINGS else bare


def chosen_columns(part: Part, named: list[Any]) -> list[Any]:
    """The user's, the item's and perhaps the value's. ``named`` has None for one to be found.

    They are the first three columns, unless the columns' names say otherwise.
    """
    given = {
        role: find_column(part, name)
        for role, name in zip(ROLES, named, strict=True)
        if name is not None and name is not False
    }
    free = _free_columns(part, given)
    places = {role: at for at, role in enumerate(ROLES) if named[at] is None}
    usual: dict[str, int | None] = {role: at for role, at in places.items() if at in free}
    if "value" in places and len(part.columns) < len(ROLES):
        usual["value"] = None
    if _is_item_by_feature(free, places):
        free |= {0: "", 1: ""}
        first, second = map(quoted, part.columns[:2])
        note(
            f"{part.name}: by their order, took the user from {first} and the item from {second}. "
            + _CURE
        )
    is_mixed = any(_is_misplaced(role, at, free) for role, at in places.items())
    found = _by_name(places, given, free) if is_mixed else usual
    for role in places:
        if role not in found:
            counting = ", or pass value=False or --no-value to count rows" * (role == "value")
            raise InputError(
                f"{part.name}: which column holds the {role}? Name it with {role}= or "
                f"--{role}{counting}. Choose from: {list_columns(part)}."
            )
    chosen = [part.columns[at] for at in map((found | given).get, ROLES) if at is not None]
    if found != usual:
        told = (
            f"the {role} from {quoted(name)}" for role, name in zip(ROLES, chosen, strict=False)
        )
        counted = ", and counted rows" * (len(chosen) < len(ROLES))
        note(f"{part.name}: by the columns' names, took {', '.join(told)}{counted}. {_CURE}")
    return chosen


def _free_columns(part: Part, given: dict[str, int]) -> dict[int, str]:
    """The stems of the columns that have no role yet."""
    stems = list(map(_stem, part.columns))
    sides = [_MEANINGS.get(stem) for stem in stems]
    if {"user", "item"} - set(sides) and sides[:2] in (["user"] * 2, ["item"] * 2):
        stems[:2] = "", ""  # as in "client,account", the names tell nothing of the order
    for at, side in enumerate(sides[:2]):
        if side == "value" and not part.is_numeric(at):  # as in "user,score,plays", of music
            stems[at] = ""
    return {
        at: stem for at, stem in enumerate(stems) if part.columns[at] and at not in given.values()
    }


def _is_misplaced(role: str, at: int, free: dict[int, str]) -> bool:
    if (meaning := _MEANINGS.get(free.get(at, ""))) is not None:
        return meaning != role
    names = _SURE if at in free else _MEANINGS
    return any(names.get(stem) == role for stem in free.values())


def _is_item_by_feature(free: dict[int, str], places: dict[str, int]) -> bool:
    """Whether the names are as in "artist,tag,count", with none that could be a user's."""
    if not {"user", "item"} <= set(places) or 1 not in free or free.get(0) in _SURE:
        return False
    meanings = [_MEANINGS.get(free.get(at, "")) for at in (0, 1)]
    has_user = any(_MEANINGS.get(x) == "user" or _MAY_BE_USER.fullmatch(x) for x in free.values())
    return meanings == ["item", None] and not has_user


def _by_name(
    places: dict[str, int], given: dict[str, int], free: dict[int, str]
) -> dict[str, int | None]:
    """A role that is in doubt is left out. The value is None if rows are to be counted."""
    found: dict[str, int | None] = {}
    for role, place in places.items():
        for names in (_SURE, _MEANINGS):
            if matches := [at for at, stem in free.items() if names.get(stem) == role]:
                if len(matches) == 1 or place in matches:
                    found[role] = place if place in matches else matches[0]
                break
    nameless = [at for at, stem in free.items() if stem not in _MEANINGS]
    if not {"user", "item"} & {*found, *given} and nameless[:2] == [0, 1]:
        found |= {"user": 0, "item": 1}
    for role, other in (("user", "item"), ("item", "user")):
        at: Any = given.get(other, found.get(other))
        is_left = at in (0, 1) and 1 - at in (free if other in given else nameless)
        if is_left and role in places and role not in found:
            found[role] = 1 - at
    if "value" in places and "value" not in found:
        rest = [at for at in free if at not in found.values() and _MEANINGS.get(free[at]) != "time"]
        if not rest or (rest[0] == 2 and 2 in nameless):
            found["value"] = 2 if rest else None
    return found
