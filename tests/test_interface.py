"""Programs rely on every line of interface.txt. A line may gain options, and may not lose any.

After adding to the interface, run `python tests/test_interface.py > tests/interface.txt`.
"""

import dataclasses
import inspect
import warnings
from pathlib import Path

import numpy as np
import pytest

import slabwise as sw
from slabwise import estimators
from slabwise.cli.main import commands


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def class_lines(name, cls):
    if issubclass(cls, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    if cls in (sw.Engine, sw.Graph):  # the others are only ever results
        yield signature(name, cls)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    names = sorted(n for n in {*dir(cls), *(f.name for f in fields)} if not n.startswith("_"))
    methods = [n for n in names if inspect.isfunction(getattr(cls, n, None))]
    yield f"{name}: {' '.join(n for n in names if n not in methods)}"
    yield from (signature(f"{name}.{n}", getattr(cls, n)) for n in methods)


def interface():
    for name in sorted(sw.__all__):
        value = getattr(sw, name)
        yield from class_lines(name, value) if inspect.isclass(value) else [signature(name, value)]
    for name in estimators.__all__:  # their methods are scikit-learn's protocol
        yield signature(f"estimators.{name}", getattr(estimators, name))
    for name, command in sorted(commands.commands.items()):
        words = [word for p in command.params for word in (*p.opts, *p.secondary_opts)]
        yield f"slabwise {name} {' '.join(words)}"


def test_the_public_interface_is_as_pinned():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: sw.cp(x, 2, n_iter_max=1),
        lambda x: sw.hopm(x, n_iter_max=1),
        lambda x: sw.linear_regression(x[0][:, [0, 0]], x[1, :, 0]),
    ],
)
def test_a_warning_names_the_user_s_line(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(np.random.default_rng(0).random((5, 6, 7)))
    assert {(w.filename, w.lineno) for w in caught} == {(__file__, call.__code__.co_firstlineno)}


if __name__ == "__main__":
    print(*interface(), sep="\n")
