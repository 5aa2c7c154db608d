"""The manual's examples run, its links lead somewhere, and it leaves out no public name."""

import inspect
import re
import shutil

import pytest

import tilewright as tw
from tests.support import ROOT, required, run_python, unavailable
from tilewright.primitives.base import pointwise
from tilewright.primitives.reductions import reduce
from tilewright.primitives.rnn import cells
from tilewright.primitives.windows import pool

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
INDEX, RECIPES = ROOT / "docs" / "README.md", ROOT / "docs" / "extending.md"
PAGES = {path: path.read_text(encoding="utf-8") for path in [*sorted(ROOT.glob("*.md")), *MANUAL]}
TEXT = "\n".join(PAGES.values())
EXTRAS = "torch", "onnx", "huggingface_hub"


def code_of(page):
    """Its Python blocks as one script, in which each line keeps its number."""
    parts = re.split(r"(?<=```python\n)(.*?)(?=```)", PAGES[page], flags=re.DOTALL)
    return "".join(part if number % 2 else "\n" * part.count("\n") for number, part in enumerate(parts))


def prose_of(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)


def extras_of(page):
    code = re.sub("#.*", "", code_of(page))
    imported = [name for name in EXTRAS if re.search(rf"\b{name}[. ]\w|import {name}", code)]
    return imported + ["ziglang"] * ("program.export(" in code)


def needs_a_gpu(page):
    return '"cuda' in code_of(page)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def marked(page):
    marks = [pytest.mark.gpu] if needs_a_gpu(page) else [pytest.mark.further] if extras_of(page) else []
    return pytest.param(page, marks=marks, id=name_of(page))


def links_of(page):
    """Each as a file and an anchor."""
    targets = (target.partition("#") for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if code_of(page).strip() and page != RECIPES])
def test_the_examples_run(page, tmp_path, monkeypatch):
    for name in extras_of(page):
        required(name)
    if needs_a_gpu(page) and not required("torch").cuda.is_available():
        unavailable("there is no GPU")
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page, "exec"), {"__name__": "example"})


def test_the_recipes_work_in_a_copy_of_the_source(tmp_path, monkeypatch):
    """A block that starts with a path is added to that file. The others are run, and then the new tests."""
    for folder in ("src", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    script, tests = "", []
    for path, block in re.findall(r"```python\n(?:# (\S+\.py)\n)?(.*?)```", PAGES[RECIPES], re.DOTALL):
        if not path:
            script += block
            continue
        with open(path, "a", encoding="utf-8") as file:
            file.write(block)
        if path.startswith("tests/"):
            tests.append(path)
    assert tests
    for code in (script, f"import pytest\nassert pytest.main({[*tests, '--isa=best']}) == 0"):
        run_python(f"import sys\nsys.path.insert(0, 'src')\n{code}", PYTEST_ADDOPTS="")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_it_names_exist(page):
    files = [
        path.as_posix() for top in ("src", "tests", "examples", "benchmarks") for path in (ROOT / top).rglob("*.py")
    ]
    for name in re.findall(r"`([\w/]+\.py)`", prose_of(page)):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_the_index_lists_every_page():
    assert {*MANUAL} <= {INDEX, *(file for file, _ in links_of(INDEX))}


def test_every_public_name_and_algorithm_is_mentioned():
    algorithms = *pointwise.ELTWISE, *pointwise.BINARY, *pool.ALGORITHMS, *reduce.ALGORITHMS, *cells.KINDS
    for_users = (page for page in PAGES if page != RECIPES and page.parent.name != "internals")
    quoted = " ".join(re.findall(r"`([^`]+)`", "".join(map(prose_of, for_users))))
    assert {*tw.__all__, *tw.post.__all__, *algorithms} <= {*re.findall(r"\w+", quoted)}


def test_the_signatures_are_the_codes():
    """A signature is told from a call by its first argument's name. It may leave out keywords."""
    checked = set()
    for name, text in re.findall(r"`(?:tw\.)?(\w+)\(([^`]*)\)`", TEXT.replace("\n", " ")):
        real = (
            inspect.signature(getattr(tw, name)).parameters
            if name in tw.__all__ and inspect.isfunction(getattr(tw, name))
            else {}
        )
        if real and text.startswith(f"{next(iter(real))}, ") and "..." not in text and re.search("=|^src", text):
            checked.add(name)
            for key, shown in inspect.signature(eval(f"lambda {text}: 0")).parameters.items():
                assert (shown.kind, shown.default) == (real[key].kind, real[key].default), (name, key)
    assert len(checked) > 25
