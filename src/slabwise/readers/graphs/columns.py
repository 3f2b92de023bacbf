"""Which column of the tables of nodes and edges is which."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from slabwise.errors import InputError, note
from slabwise.readers.files.text import quoted
from slabwise.readers.tables.parts import Part, find_column, list_columns, plain_name

_USUAL = {
    "node": ("node", "node_id", "id"),
    "label": ("label", "class", "target", "y"),
    "held_back": ("held_back",),
    "source": ("source", "src", "from"),
    "target": ("target", "dst", "to"),
    "edge_type": ("edge_type", "type", "relation"),
}


class GraphColumns(NamedTuple):
    """The options of ``read_graph`` for tables, which describes them."""

    node: Any
    label: Any
    held_back: Any
    features: Any
    categorical: Any
    source: Any
    target: Any
    edge_type: Any
    edge_weight: Any
    unknown: Any

    def given(self, *options: str) -> list[Any]:
        """The names of columns that these options hold."""
        return [name for option in options for name in listed(getattr(self, option))]


def listed(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None or value is False else [value]


def node_columns(part: Part, given: GraphColumns) -> GraphColumns:
    """``given``, with the defaults for a table of nodes, and names as the table spells them."""
    features, categorical = (
        [_spelt(part, name) for name in given.given(option)]
        for option in ("features", "categorical")
    )
    node, label, held_back = (_choose(part, given, each) for each in ("node", "label", "held_back"))
    node = part.columns[0] if node is None else node
    if label is None and part.columns[-1] == f"column{len(part.columns)}":
        label = part.columns[-1]
        note(f"{part.name} has no header. Took its first column as ids, and its last as labels.")
    if label is None or label == node:
        role = "label" if label is None else "node"
        raise InputError(
            f"{part.name}: name the column of {'labels' if label is None else 'ids'} with {role}= "
            f"or --{role}. Choose from: {list_columns(part)}."
            + " For a graph to predict for, with none, pass label=False."
            * (label is None)
        )
    if given.features is None:
        features = [name for name in part.columns if name and name not in (node, label, held_back)]
    numbers = [name for name in features if name not in categorical]
    return given._replace(
        node=node, label=label, held_back=held_back, features=numbers, categorical=categorical
    )


def edge_columns(part: Part, given: GraphColumns) -> tuple[list[str], list[str]]:
    """The source, the target and, if there is one, the type. Then the weight, if one was named."""
    *ends, kind = (_choose(part, given, each) for each in ("source", "target", "edge_type"))
    weights = [_spelt(part, name) for name in given.given("edge_weight")]
    others = [name for name in part.columns if name and name not in (*ends, kind, *weights)]
    others.sort(key=lambda name: "weight" in plain_name(name))  # the last to pass for an end
    if len(others) < ends.count(None):
        raise InputError(
            f"{part.name} needs a column for each end of an edge, and has {list_columns(part)}."
        )
    names = [others.pop(0) if name is None else name for name in ends]
    lacking = {"edge_type": kind is None, "edge_weight": not weights}
    options = [f"{name}= or --{name.replace('_', '-')}" for name in lacking if lacking[name]]
    if others and options:
        note(
            f"{part.name}: edges join {quoted(names[0])} and {quoted(names[1])}. To use another "
            f"column, such as {quoted(others[-1])}, name it with {', or '.join(options)}."
        )
    return names if kind is None else [*names, kind], weights


def _choose(part: Part, given: GraphColumns, role: str) -> Any:
    if (name := getattr(given, role)) is not None:
        return name if name is False else _spelt(part, name)
    return usual_column(part, role, given.given(*_USUAL, "edge_weight", "features", "categorical"))


def usual_column(part: Part, role: str, others: Iterable[Any]) -> str | None:
    """The column whose name suits ``role``, if there is one that is not among ``others``."""
    taken = set(map(plain_name, others))
    columns = {
        plain_name(name).replace(" ", "_").replace("-", "_"): name
        for name in part.columns
        if plain_name(name) not in taken
    }
    return next((columns[name] for name in _USUAL[role] if name in columns), None)


def _spelt(part: Part, name: Any) -> str:
    return part.columns[find_column(part, name)]
