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
from tilewright.api.keywords import Keywords

PINNED = DATA / "public-names.txt"
WITH_EXTRAS = "onnx", "torch"
# Of a class's members, only those that the manual names to users are public.
FOR_CONTRIBUTORS = {ROOT / "docs" / "extending.md", *ROOT.glob("docs/internals/*.md")}
OF_NUMPY = ROOT / "docs" / "guide" / "numpy.md"
MANUAL = "".join(page.read_text("utf-8") for page in {*ROOT.glob("docs/**/*.md")} - FOR_CONTRIBUTORS - {OF_NUMPY})
DOCUMENTED = {*re.findall(r"(?:\.|`(?=\w+[(`]))(\w+)", re.sub(r"\bnp\.[\w.]+", "", MANUAL))}


def parameters(function):
    """None where users do not call it."""
    if isinstance(function, enum.EnumType):
        return None
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's
        return None
    if any(each.name.startswith("_") for each in found):  # only the library makes these
        return None
    return [each.replace(annotation=each.empty) for each in found if each.name != "self"]


def defined_in(module):
    own = (name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__)
    return [name for name in own if not name.startswith("_")]


def public(name, item):
    """Each public name under this one, with what it names."""
    if isinstance(item, types.ModuleType):
        for member in sorted(getattr(item, "__all__", None) or defined_in(item)):
            if f"{name}.{member}" not in (f"tw.{extra}" for extra in WITH_EXTRAS):
                yield from public(f"{name}.{member}", getattr(item, member))
        return
    yield name, item
    if isinstance(item, type):
        own = {key for base in item.__mro__ if base.__module__.startswith("tilewright") for key in vars(base)}
        for member in sorted(key for key in own if key in DOCUMENTED and not key.startswith("_")):
            yield f"{name}.{member}", getattr(item, member)


def described(name, module):
    for path, item in public(name, module):
        taken = parameters(item) if callable(item) else None
        bases = [base.__name__ for base in getattr(item, "__bases__", ()) if issubclass(base, Exception)]
        yield f"{path}{'' if taken is None else inspect.Signature(taken)}" + f" < {', '.join(bases)}" * bool(bases)


def gaps_in_docstrings(name, module):
    """For each public callable whose `help()` lacks something, what that is."""
    gaps = {}
    for path, item in public(name, module):
        if not callable(item):
            continue
        text = item.__doc__ or ""
        if not text or text.startswith(f"{item.__name__}("):  # a dataclass or a named tuple makes one up
            gaps[path] = ["a docstring"]
            continue
        words = [each.name for each in parameters(item) or ()]
        if not isinstance(item, type) and inspect.signature(item).return_annotation not in (None, "None"):
            words.append("Returns")
        if missing := [word for word in words if not re.search(rf"\b{word}\b", text)]:
            gaps[path] = missing
    return gaps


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


@pytest.mark.further
@pytest.mark.parametrize("extra", WITH_EXTRAS)
def test_help_of_a_front_end(extra):
    required(extra)
    assert gaps_in_docstrings(f"tw.{extra}", required(f"tilewright.{extra}")) == {}


def test_help_names_each_argument_and_the_result():
    assert gaps_in_docstrings("tw", tw) == {}


def test_help_describes_each_shared_keyword():
    described_keywords = {word for line in re.findall(r"^ +([\w, ]+):", tw.__doc__, re.M) for word in line.split(", ")}
    assert described_keywords == Keywords.__optional_keys__


def test_help_gives_a_gradient_the_arguments_of_its_operation():
    *named, keywords = inspect.signature(tw.conv).parameters
    assert [*inspect.signature(tw.backward.conv_data).parameters] == ["diff_dst", *named, "dst", "stats", keywords]


def test_a_bias_gradient_compiles_without_the_arguments_that_help_shows():
    program = tw.compile(tw.backward.conv_bias, tw.Desc((1, 2, 3), "f32"), engine="reference")
    assert program.outputs[0].shape == (2,)


if __name__ == "__main__":
    extras = (line for extra in WITH_EXTRAS for line in described(f"tw.{extra}", required(f"tilewright.{extra}")))
    PINNED.write_text("\n".join([*described("tw", tw), *commands(), *extras, ""]))
