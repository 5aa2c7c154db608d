"""The guide's examples run, and it leaves out no public name."""

import re
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.primitives.pointwise import BINARY, ELTWISE

DOCS = Path(__file__).parent.parent / "docs"
GUIDE = (DOCS / "guide.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["guide.md", "onednn.md"])
def test_the_examples_run(page):
    examples, names = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL), {}
    assert examples
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"example {number} of {page}", "exec"), names)


def test_every_public_name_and_algorithm_is_mentioned():
    assert {*tw.__all__, *tw.post.__all__, *ELTWISE, *BINARY} <= set(re.findall(r"\w+", GUIDE))
