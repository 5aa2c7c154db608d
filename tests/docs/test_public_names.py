"""What programs are written against. A line of data/public-names.txt may gain an optional argument, and never go.

`python -m tests.docs.test_public_names` rewrites the file.
"""

import enum
import inspect
import re
import types

import pytest
import typer

import tilewright as tw
from tests.support import DATA, ROOT, required

PINNED = DATA / "public-names.txt"
WITH_EXTRAS = "onnx", "torch"
# Of a class's members, only those that the manual names are public.
MANUAL = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))
DOCUMENTED = {*re.findall(r"(?:\.|`(?=\w+[(`]))(\w+)", MANUAL)}


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's
        return ""
    if any(each.name.startswith("_") for each in parameters):  # only the library makes these
        return ""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def defined_in(module):
    own = (name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def described(name, item):
    if isinstance(item, types.ModuleType):
        for member in sorted(getattr(item, "__all__", None) or defined_in(item)):
            if f"{name}.{member}" not in (f"tw.{extra}" for extra in WITH_EXTRAS):
                yield from described(f"{name}.{member}", getattr(item, member))
    elif isinstance(item, enum.EnumType):
        yield f"{name}: {' '.join(item.__members__)}"
    elif isinstance(item, type):
        bases = [base.__name__ for base in item.__bases__ if issubclass(base, Exception)]
        yield f"{name}{signature(item)}" + f" < {', '.join(bases)}" * bool(bases)
        own = {key for base in item.__mro__ if base.__module__.startswith("tilewright") for key in vars(base)}
        for member in sorted(key for key in own if key in DOCUMENTED and not key.startswith("_")):
            found = getattr(item, member)
            yield f"{name}.{member}{signature(found) if callable(found) else ''}"
    else:
        yield f"{name}{signature(item) if callable(item) else ''}"


def commands():
    from tilewright.cli import app

    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield from (f"tilewright {name} {' '.join(parameter.opts)}" for parameter in command.params)
        yield f"tilewright {name}"


def pinned(wanted):
    return [line for line in PINNED.read_text().splitlines() if wanted(line)]


def test_the_package_and_the_command_line():
    prefixes = tuple(f"tw.{extra}." for extra in WITH_EXTRAS)
    assert [*described("tw", tw), *commands()] == pinned(lambda line: not line.startswith(prefixes))


@pytest.mark.further
@pytest.mark.parametrize("extra", WITH_EXTRAS)
def test_a_front_end(extra):
    required(extra)
    found = described(f"tw.{extra}", required(f"tilewright.{extra}"))
    assert [*found] == pinned(lambda line: line.startswith(f"tw.{extra}."))


if __name__ == "__main__":
    extras = (line for extra in WITH_EXTRAS for line in described(f"tw.{extra}", required(f"tilewright.{extra}")))
    PINNED.write_text("\n".join([*described("tw", tw), *commands(), *extras, ""]))
