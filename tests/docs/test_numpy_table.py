"""The manual's table of NumPy's functions names all that are covered, and each of them works."""

import re

import pytest

from tests.support import ROOT
from tests.support.draw import Draw
from tests.support.numpy_functions import Function
from tests.support.numpy_steps import COVERED, FAMILIES, name_of

SECTION = (ROOT / "docs" / "guide" / "numpy.md").read_text("utf-8").partition("## What is covered")[2].split("##")[0]
ROWS = [names.split() for names in re.findall(r"^\| .+ \| `(.+)` \|$", SECTION, re.MULTILINE)]


def test_it_names_exactly_what_is_covered():
    assert sorted(name for row in ROWS for name in row) == sorted(map(name_of, COVERED))


@pytest.mark.parametrize("names", ROWS, ids=lambda names: f"{names[0]}_and_others")
def test_each_function_compiles_and_agrees_with_numpy(names):
    function, results = Function(Draw(names[0]), [{}]), []
    for shape, dtype in ((4, 4), "float32"), ((4,), "float32"), ((2, 4, 4), "float32"), ((4, 4), "int32"):
        function.add_input(shape, dtype)
    for name in names:
        form, count = next(form for family in FAMILIES for form in family if f"np.{name}(" in form), len(function.steps)
        for operand in function.inputs:  # the first that it takes, so that many share their machine code
            function.readable = [operand]
            if function.add(form):
                break
        results += function.steps[count].names
    function.check(results)
