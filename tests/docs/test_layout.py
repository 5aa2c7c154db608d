"""The tree is as CONTRIBUTING.md says. `lint-imports` holds what each folder may import."""

import ast
from collections import Counter

from tests.support import ROOT


def test_no_folder_has_more_than_20_python_files():
    files = (path for top in ("src", "tests", "benchmarks", "examples") for path in (ROOT / top).rglob("*.py"))
    assert not [folder for folder, count in Counter(path.parent for path in files).items() if count > 20]


def test_each_package_says_what_lives_there():
    packages = [path for top in ("src", "benchmarks") for path in (ROOT / top).rglob("__init__.py")]
    assert packages
    assert not [path for path in packages if not ast.get_docstring(ast.parse(path.read_text("utf-8")))]
