"""Sorting, suppression, FFT, indexed writes, loops and NumPy functions: against peers, and at ten times the size."""

import functools
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import onnx
import torch

import tilewright as tw
from benchmarks.backends.sessions import onnxruntime_session
from benchmarks.harness.results import Figure, Group, Race, Result
from benchmarks.harness.timing import Side, WrongResult, best_times, check
from benchmarks.problems import programs
from benchmarks.problems.programs import Task
from benchmarks.suites.models import OPSET
from benchmarks.suites.races import Selection, limit_of_moving
from tilewright.core.dims import is_static
from tilewright.core.tree import leaves
from tilewright.cpu.codegen import jit

GROWTH = 10

Rivals = Callable[[Task, Sequence[Any], int], list[Side]]  # from the operands and the number of threads


def _side(name: str, call: Callable[[], Any], arranged: Callable[[Any], Any] = lambda results: results) -> Side:
    """Its `result` is a list of arrays. Putting a peer's in our form is not timed."""
    return Side(name, call, lambda: [*map(np.asarray, leaves(arranged(call())).values())])


def _ours(task: Task, operands: Sequence[Any]) -> Side:
    return _side("tilewright", functools.partial(tw.compile(task.function, *operands), *operands))


def _onnxruntime(kind: str, results: int, inputs: Sequence[np.ndarray], threads: int) -> Callable[[], Any]:
    """A call of a model of one node."""
    feeds, names = {f"x{n}": x for n, x in enumerate(inputs)}, [f"y{n}" for n in range(results)]
    helper = onnx.helper
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    outputs = [*map(helper.make_empty_tensor_value_info, names)]
    graph = helper.make_graph([helper.make_node(kind, feeds, names)], kind, declared, outputs)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return functools.partial(onnxruntime_session(model.SerializeToString(), threads).run, names, feeds)


def _top_k(k: int, task: Task, operands: Sequence[Any], threads: int) -> list[Side]:
    return [
        _side("torch", functools.partial(torch.topk, torch.from_numpy(*operands), k), tuple),
        _side("ONNX Runtime", _onnxruntime("TopK", 2, [*operands, np.array([k])], threads)),
    ]


def _numpy(task: Task, operands: Sequence[Any], threads: int) -> list[Side]:
    return [_side("NumPy", functools.partial(task.function, *operands))]


def _argsort(task: Task, operands: Sequence[Any], threads: int) -> list[Side]:
    call = functools.partial(torch.argsort, torch.from_numpy(*operands), stable=True)
    return [*_numpy(task, operands, threads), _side("torch", call)]


def _suppression(task: Task, operands: Sequence[Any], threads: int) -> list[Side]:
    boxes, scores = operands
    inputs = boxes[None], scores[None, None], np.array([len(boxes)]), np.float32([programs.OVERLAP])
    return [_side("ONNX Runtime", _onnxruntime("NonMaxSuppression", 1, inputs, threads), lambda found: found[0][:, 2])]


def _fft(task: Task, operands: Sequence[Any], threads: int) -> list[Side]:
    frames, window = map(torch.from_numpy, (*operands, programs.WINDOW))
    if task.function is programs.MAGNITUDES.function:
        return [_side("torch", lambda: torch.fft.rfft(frames * window).abs())]
    return [_side("torch", lambda: torch.fft.rfft(frames * window), lambda spectra: (spectra.real, spectra.imag))]


class Entry(NamedTuple):
    task: Task
    title: str  # of its class
    against: str
    rivals: Rivals


RACED = [
    *(Entry(t, "top-k", "torch or ONNX Runtime", functools.partial(_top_k, k)) for k, t in programs.TOP_K.items()),
    *(Entry(task, "stable argsort", "torch or NumPy", _argsort) for task in programs.ARGSORT),
    *(Entry(task, "suppression", "ONNX Runtime", _suppression) for task in programs.SUPPRESSION),
    *(Entry(task, "short-time FFT", "torch", _fft) for task in (programs.SPECTRA, programs.MAGNITUDES)),
    *(Entry(task, "NumPy functions", "NumPy", _numpy) for task in programs.FUNCTIONS),
]


def results(selection: Selection) -> Iterator[Result]:
    for threads in selection.each_thread_count():
        torch.set_num_threads(threads)
        for task, title, against, make_rivals in RACED:
            if selection.wants(f"{task.name} race"):
                operands = task.operands()
                side, rivals = _ours(task, operands), make_rivals(task, operands, threads)
                _check(task, [side, *rivals])
                ours, *theirs = best_times([side, *rivals], selection.rounds)
                fastest = min(zip(theirs, (rival.name for rival in rivals)))
                yield Race(Group(title, threads, against), task.name, ours, *fastest, 0, _limit(side, threads))
    if selection.wants(f"{programs.WRITE.name} race"):
        [seconds] = best_times([_writing(programs.WRITE)], selection.rounds)
        yield Figure(f"Writing 8 rows into a cache of {programs.WRITE.size} MB", seconds)
    if selection.wants(f"{programs.LOOP.name} race"):
        [seconds] = best_times([_looping(programs.LOOP)], selection.rounds)
        yield Figure("A turn of a loop with an empty body", seconds / programs.LOOP.size)
    makers = {entry.task: functools.partial(_raced, entry.rivals, threads) for entry in RACED}
    for task, make in (makers | {programs.WRITE: _writing, programs.LOOP: _looping}).items():
        if selection.wants(f"{task.name} growth"):
            yield from _growth(task, make, threads, selection.rounds)


def _check(task: Task, sides: Sequence[Side]) -> None:
    """Result by result, and in f64, so that an index may not be off by one."""
    for arrays in zip(*(side.result() for side in sides), strict=True):
        try:
            check([Side(side.name, lambda: None, np.float64(x).copy) for side, x in zip(sides, arrays)], task.tolerance)
        except WrongResult as error:
            raise WrongResult(f"{task.name}: {error}") from None


def _raced(make_rivals: Rivals, threads: int, task: Task) -> Side:
    side = _ours(task, operands := task.operands())
    _check(task, [side, make_rivals(task, operands, threads)[-1]])
    return side


def _writing(task: Task) -> Side:
    cache, slots, rows = operands = task.operands()
    side = _ours(task, operands)
    side.call()
    if not np.array_equal(cache[slots], rows) or np.count_nonzero(cache) != rows.size:
        raise WrongResult(f"{task.name}: the cache does not hold those rows alone")
    return side


def _looping(task: Task) -> Side:
    side = _ours(task, task.operands())
    if side.call() != task.size:
        raise WrongResult(f"{task.name}: it took {side.call()}")
    return side


def _growth(task: Task, make: Callable[[Task], Side], threads: int, rounds: int) -> Iterator[Figure]:
    """New memory for a large result costs page faults, and larger operands may leave the caches. Both are shown."""
    tasks, name = (task, task.times(GROWTH)), f"At {GROWTH} times the size, {task.name}"
    sides = [*map(make, tasks)]
    declared = [[tw.Desc(x.shape, x.dtype) for x in side.call.args] for side in sides]
    small, large, small_out, large_out = best_times([*sides, *map(_with_out, sides)], rounds)
    yield Figure(f"{name}: a call", large / small, "times")
    yield Figure(f"{name}: a call with `out`", large_out / small_out, "times")
    if task not in (programs.WRITE, programs.LOOP):  # whose work is not in their operands' bytes
        yield Figure(f"{name}: of roofline", 100 * _limit(sides[1], threads) / large_out, "%")
    small, large = np.min([[_compiling(task, descs) for descs in declared] for _ in range(min(rounds, 3))], 0).tolist()
    yield Figure(f"{name}: compiling", large / small, "times")


def _with_out(side: Side) -> Side:
    """Unless a size depends on the data, since a program then takes none."""
    is_measured = not all(is_static(*desc.shape) for desc in side.call.func.outputs)
    return side if is_measured else replace(side, call=functools.partial(side.call, out=side.call()))


def _limit(side: Side, threads: int) -> float:
    """The time to read the operands and to write the results."""
    return limit_of_moving(threads, sum(x.nbytes for x in (*side.call.args, *side.result())))


def _compiling(task: Task, declared: Sequence[tw.Desc]) -> float:
    """With no machine code in memory or on disk."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=cache):
        jit.recent.clear()
        gc.collect(1)
        start = time.perf_counter()
        tw.compile(task.function, *declared)
        return time.perf_counter() - start
