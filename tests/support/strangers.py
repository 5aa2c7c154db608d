"""What the tests of untrusted files share."""

import pytest

# What would act in a terminal, in rich, in Python, in LLVM IR and in a path.
NAME = '../canary"""\x1b[2J\x9b\u202e[/red]:smile:{0}%s\r\n'


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def assert_plain(*texts):
    """The name is there, and none of it acts."""
    lines = "\n".join(texts).split("\n")
    assert all(map(str.isprintable, lines))
    assert any("canary" in line and r"\x1b[2J" in line and "[/red]:smile:" in line for line in lines)
