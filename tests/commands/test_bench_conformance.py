"""`make conformance`, on a few made-up files."""

from tests import conformance


def test_a_run_resumes_retries_failures_and_writes_its_counts(tmp_path, capsys):
    (tmp_path / "eltwise").mkdir()
    (tmp_path / "eltwise/test_eltwise_ci").write_text("4 5 6 --alg=clip --alpha=1 7")
    (page := tmp_path / "page").write_text("before\n<!-- figures -->old<!-- /figures -->\nafter")
    earlier = "0:MISTRUSTED (99% zeros) (1 ms) __REPRO: --eltwise 4\n1:FAILED (errors:1) (1 ms) __REPRO: --eltwise 5\n"
    (tmp_path / "test_eltwise_ci.log").write_text(earlier)
    assert conformance.main([f"--inputs={tmp_path}", f"--logs={tmp_path}", f"--page={page}"]) == 0
    assert capsys.readouterr().out == "test_eltwise_ci run:4 passed:2 skipped:1 mistrusted:1 failed:0\n"
    text = " ".join(page.read_text().split())
    assert (text.split()[0], text.split()[-1], "old" in text) == ("before", "after", False)
    assert "| All | 4 | 2 | 1 | 1 | 0 |" in text
    assert "| 1 | clip with beta below alpha |" in text


def test_a_process_that_dies_fails_its_problem(tmp_path, monkeypatch):
    (tmp_path / "eltwise").mkdir()
    (tmp_path / "eltwise/test_eltwise_smoke").write_text("4")
    monkeypatch.setattr("sys.executable", "false")
    assert conformance.main(["smoke", f"--inputs={tmp_path}", f"--logs={tmp_path}"]) == 1
    assert "0:FAILED (the process ended with 1)" in (tmp_path / "test_eltwise_smoke.log").read_text()
