"""Models from ONNX files as they are deployed: started in a fresh process, shared among workers, and exported to C."""

import itertools
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import tilewright as tw
from benchmarks.backends import onnx_files
from benchmarks.backends.published import minilm
from benchmarks.harness.peers import ROOT
from benchmarks.harness.results import Figure
from benchmarks.harness.timing import WrongResult
from benchmarks.problems.tokens import Feeds, smollm2_feeds, text
from benchmarks.suites.startup import environment, numbers_from
from tilewright.compiler.call import shortcuts
from tilewright.cpu.runtime.allocation import allocator

CALLS, WORKERS = 40, 4

START = """
import pickle, re, time
start = time.perf_counter()
import {module}
model, feeds = {load}({path!r}), pickle.load(open({feeds!r}, "rb"))
model.run(None, feeds)
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1], flush=True)
"""
OURS = {"module": "tilewright", "load": "tilewright.onnx.load"}
THEIRS = {"module": "onnxruntime", "load": "onnxruntime.InferenceSession"}


def _image(batch: int) -> Feeds:
    return {"pixels": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


# Each model's file, the feeds that it is timed on, and feeds of other sizes, in the order in which they come.
MODELS: dict[str, Callable[[], tuple[Path | str, Feeds, list[Feeds]]]] = {
    "ResNet-50": lambda: (onnx_files.resnet_50(), _image(1), [*map(_image, (4, 3, 2, 1))]),
    "MiniLM": lambda: (minilm(), text(1, 128), [text(1, n) for n in range(10, 70)]),
    "SmolLM2": lambda: (
        onnx_files.smollm2(),
        smollm2_feeds(1, 128),
        [smollm2_feeds(1, past) for past in range(129, 189)],
    ),
}


def figures(wants: Callable[[str], bool], rounds: int) -> Iterator[Figure]:
    for name, make in MODELS.items():
        parts = [part for part in ("start", "export", "size") if wants(f"{name} {part}")]
        if not parts:
            continue
        path, feeds, others = make()
        with tempfile.TemporaryDirectory() as folder:
            found = [*_starts(os.fspath(path), feeds, Path(folder), rounds)] if "start" in parts else []
            if parts != ["start"]:
                model = tw.onnx.load(Path(path).read_bytes())  # compiled here, and not mapped from the cache
                found += _exported(model, feeds, Path(folder), rounds) if "export" in parts else ()
                found += [_new_size(model, others, rounds)] if "size" in parts else ()
        yield from (Figure(f"Deployed {name}: {each.name}", each.value, each.unit) for each in found)
    if wants("chat"):
        yield _chat(rounds)


def _starts(path: str, feeds: Feeds, folder: Path, rounds: int) -> Iterator[Figure]:
    (folder / "feeds").write_bytes(pickle.dumps(feeds))
    ours, theirs = (START.format(path=path, feeds=str(folder / "feeds"), **side) for side in (OURS, THEIRS))
    cold = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(numbers_from(ours, cache)[0])
    yield Figure("cold start", min(cold))
    numbers_from(ours, cache := str(folder / "cache"))
    best = np.min([[numbers_from(script, cache) for script in (ours, theirs)] for _ in range(rounds)], 0)
    (seconds, peak), (their_seconds, their_peak) = best.tolist()
    yield from (Figure("warm start", seconds), Figure("ONNX Runtime's start", their_seconds))
    yield Figure("peak memory when warm", peak * 1024 / 1e6, "MB")
    yield Figure("ONNX Runtime's peak memory", their_peak * 1024 / 1e6, "MB")
    yield Figure(f"weights in {WORKERS} processes", _copies(ours, cache), "copies")


def _copies(script: str, cache: str) -> float:
    """The workers' proportional set sizes in the cache's files, summed, over what one has resident there."""
    command, pipe = [sys.executable, "-c", script + "input()"], subprocess.PIPE
    workers = [subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment(cache)) for _ in range(WORKERS)]
    for worker in workers:
        worker.stdout.readline()
    sizes = []
    for worker in workers:
        mappings = Path(f"/proc/{worker.pid}/smaps").read_text().split(cache)[1:]
        sizes.append([sum(int(each.split(field)[1].split()[0]) for each in mappings) for field in ("Pss:", "Rss:")])
    for worker in workers:
        worker.communicate(b"\n")
    return sum(pss for pss, _ in sizes) / max(rss for _, rss in sizes)


def _exported(model: tw.onnx.Model, feeds: Feeds, folder: Path, rounds: int) -> Iterator[Figure]:
    program, arrays = model.program, [*model.program_for(feeds)[1].values()]
    program.export(folder)
    with open(folder / "inputs", "wb") as file:
        for x in arrays:
            file.write(np.array([2 * (x.dtype.kind == "f"), 8 * x.itemsize, x.ndim, x.nbytes, *x.shape]).tobytes())
            file.write(x.tobytes())
    options = "-O2", f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}", "-o", folder / "main"
    subprocess.run(["cc", Path(__file__).with_suffix(".c"), *options], check=True)
    out, firsts, theirs, ours = program(*arrays), [], [], []
    for _ in range(3 * rounds):
        time.sleep(0.01)  # until this process's workers sleep
        start = time.monotonic()
        printed = subprocess.check_output([folder / "main", folder / "inputs", str(CALLS), folder / "result"])
        first, best = map(float, printed.split())
        firsts.append(first - start)
        ours.append(best)
        theirs += (_seconds(lambda: program(*arrays, out=out)) for _ in range(CALLS))
    if (folder / "result").read_bytes() != out[0].tobytes():
        raise WrongResult("an exported model has other bits than its program")
    yield from (Figure("a call from Python", min(theirs)), Figure("exported: a call from C", min(ours)))
    yield Figure("exported: from `exec` to the first result", min(firsts))
    yield Figure("exported: the library", (folder / "libmodel.so").stat().st_size / 1e6, "MB")


def _new_size(model: tw.onnx.Model, feeds: list[Feeds], rounds: int) -> Figure:
    """The first call at some sizes, less the second. Where sizes come round again, the program has forgotten them."""
    extras = []
    with mock.patch.object(shortcuts, "RECENT_BYTES", 0):
        for each in itertools.islice(itertools.cycle(feeds), 60 * rounds):
            allocator.cache_clear()
            first, second = (_seconds(lambda each=each: model.run(None, each)) for _ in range(2))
            extras.append(first - second)
    return Figure("extra for a new size", statistics.median(extras))


def _chat(rounds: int) -> Figure:
    command, times = [sys.executable, ROOT / "examples" / "chat.py", "Why is the sky blue?", "--max-tokens=2"], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(1 + rounds):
            start, pipe = time.perf_counter(), subprocess.PIPE
            with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=environment(cache)) as chat:
                chat.stdout.read(1)
                times.append(time.perf_counter() - start)
                if (errors := chat.communicate()[1]) and chat.returncode:
                    raise RuntimeError(f"the chat example failed:\n{errors.decode()}")
    return Figure("The chat example, warm: from `exec` to its first token", min(times[1:]))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
