"""Traces of what each thread ran."""

import collections
import io
import itertools
import json
import os
import sys
import threading

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32, refused, threads
from tilewright.compiler import timeline
from tilewright.cpu.runtime.threads import worker_ids
from tilewright.engine import progress


def traced(program, path, *arrays):
    """The events of each category."""
    table, found = program.profile(*arrays, trace=path), collections.defaultdict(list)
    assert len(table.splitlines()) == len(program.kernels) + 2
    for event in json.loads(path.read_text()):
        found[event.get("cat", event["name"])].append(event)
    return found


def span(event):
    return round(event["ts"] * 1000), round(event["ts"] * 1000) + round(event["dur"] * 1000)


def test_each_thread_has_a_track_of_the_tasks_that_it_ran(tmp_path):
    x = np.ones((2048, 2048), np.float32)
    program = tw.compile(np.sin, x)
    with threads(3):
        tries = (traced(program, tmp_path / "trace.json", x) for _ in range(50))  # a worker may be slow to wake
        events = next(each for each in tries if len(each["thread_name"]) > 1)
    tasks, tracks = events["Task"], {event["tid"] for event in events["thread_name"]}
    assert {task["tid"] for task in tasks} <= tracks <= {threading.get_native_id(), *worker_ids()}
    assert sorted(task["args"]["task"] for task in tasks) == [*range(len(tasks))]
    for track in tracks:
        own = sorted(span(task) for task in tasks if task["tid"] == track)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(own))
    steps = [*map(span, events["Node"])]
    assert all(any(low <= start < end <= high for low, high in steps) for start, end in map(span, tasks))


def looping(x, turns):
    def body(state):
        x, count = state
        return tw.cond(count % 3 == 0, np.tanh, np.cos, x), count + 1

    x, _ = tw.while_loop(lambda state: state[1] < turns, body, (x, 0 * turns))
    return np.exp(x[x > 0]).sum()


@pytest.fixture(scope="module")
def loop():
    return tw.compile(looping, f32("n"), np.array(0))


def test_a_trace_shows_the_branches_and_turns_that_ran(loop, tmp_path):
    steps = traced(loop, tmp_path / "trace.json", np.ones(9, np.float32), np.array(7))["Node"]
    found = [name for step in steps for name in step["args"]["op_name"].split(", ") if name in ("tanh", "cos", "exp")]
    assert found == ["tanh", "cos", "cos"] * 2 + ["tanh", "exp"]


def test_a_trace_that_is_cut_short_says_so(loop, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SPANS", 10)
    events = traced(loop, tmp_path / "trace.json", np.ones(9, np.float32), np.array(7))
    assert (
        len(events["Node"] + events["Task"] + events["Control"]) == 10
        and "left out" in events["process_name"][0]["args"]["name"]
    )


def test_a_traced_program_writes_to_its_input_once(tmp_path):
    x = np.zeros(5, np.float32)
    traced(tw.compile(lambda x: tw.binary(x, 1, "add", out=x), x), tmp_path / "trace.json", x)
    assert (x == 1).all()


@pytest.mark.parametrize(("trace", "message"), [(1, "trace: expected a path"), ("", "cannot write")])
def test_a_bad_place_for_a_trace_is_refused(loop, trace, message):
    with refused(f"profile: {message}"):
        loop.profile(np.ones(9, np.float32), np.array(1), trace=trace)


@pytest.mark.parametrize(("is_terminal", "delay", "is_shown"), [(True, 0, True), (False, 0, False), (True, 99, False)])
def test_only_a_long_compile_on_a_terminal_shows_its_progress(is_terminal, delay, is_shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "DELAY", delay), monkeypatch.setattr(progress, "INTERVAL", 0)
    monkeypatch.setattr(os, "environ", os.environ | {"TERM": "xterm", "COLUMNS": "100"})
    tw.compile(lambda x: np.exp(x) + 1, f32(3))
    assert sys.stderr is screen and bool(text := screen.getvalue()) == is_shown
    if is_shown:
        assert "fusing kernels" in text and text.endswith("\x1b[2K")  # which clears the line
        assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")  # the cursor is back
