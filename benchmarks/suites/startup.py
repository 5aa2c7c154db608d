"""What only a fresh process can show: the time to import and to compile, and peak memory."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness.peers import ROOT
from benchmarks.harness.results import Figure

IMPORT = """
import time
start = time.perf_counter()
from tilewright import compile
print(time.perf_counter() - start)
"""

# The first call counts too, so that work put off until then cannot hide.
COMPILE = """
import time
from examples import classify
network, pixels = classify.load_resnet(), classify.preprocess(classify.load_photograph())
start = time.perf_counter()
program = network.compile()
compiled = time.perf_counter()
program(pixels)
print(compiled - start, time.perf_counter() - compiled)
"""

# Not getrusage, whose figure starts from the parent's peak.
MEMORY = """
import re
from examples import classify
classify.main()
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""

# The results are written once beforehand, so that their pages count among the operands'.
ATTENTION = """
import re
import numpy as np
import tilewright as tw
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
query, key, value, dst, *gradients = np.random.default_rng(0).random((7, 1, 2, 16384, 128), np.float32)
operands, before = (query, key, value), peak()
stats = tw.attention(*operands, causal=True, return_stats=True, out=dst)[1]
forward = peak()
def backward(dst, stats, *operands):
    return tw.backward.attention(dst, *operands, causal=True, dst=dst, stats=stats)
tw.compile(backward, dst, stats, *operands)(dst, stats, *operands, out=tuple(gradients))
print(forward - before, peak() - before)
"""


# Each graph has 8 operations a block. Ten small ones are timed together, so that both sides meet as much noise.
GROWTH = """
import gc, time
import numpy as np
import tilewright as tw
def residual(x, blocks):
    for _ in range(blocks):
        y = tw.layer_norm(x) @ np.eye(16, dtype=np.float32)
        x = x + tw.softmax(y @ y.T) @ tw.relu(y)
    return x
def in_place(x, blocks):
    y, rows = x * 2, tw.broadcast_to(x[0], (blocks, 16)) * 2
    for block in range(blocks):
        tw.matmul(x, np.eye(16, dtype=np.float32), out=y)
        y *= 0.5
        y += x
        tw.tanh(y, out=y)
        rows[block] = y[0]
        x -= y
    return rows
def seconds(graph, blocks, times):
    x = np.ones((16, 16), np.float32)
    gc.collect()
    start = time.perf_counter()
    for _ in range(times):
        tw.compile(lambda x: graph(x, blocks), x)(x)
    return (time.perf_counter() - start) / times
def growth(graph):
    small, large = zip(*((seconds(graph, 60, 10), seconds(graph, 600, 1)) for _ in range(7)))
    return min(large) / min(small)
print(growth(residual), growth(in_place))
"""

# Many short kernels, so that a thread that waits for one without a core would show.
CROWDING = """
import os, time
import numpy as np
import tilewright as tw
x, weights = np.ones((2, 128, 128), np.float32)
program = tw.compile(lambda x: tw.softmax(tw.softmax(x @ weights) @ weights), x)
def seconds(processes):
    start = time.perf_counter()
    for _ in range(processes):
        if not os.fork():
            for _ in range(5000):
                program(x)
            os._exit(0)
    for _ in range(processes):
        os.wait()
    return time.perf_counter() - start
program(x)
print(min(seconds(8) for _ in range(2)) / min(seconds(1) for _ in range(2)))
"""


def growth() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        for kind, ratio in zip(("operations", "operations in place"), numbers_from(GROWTH, cache), strict=True):
            yield Figure(f"Compiling a graph of 4,800 {kind}, against one of 480", ratio, "times")


def crowding() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        yield Figure("8 processes with a thread on every core, against one", *numbers_from(CROWDING, cache), "times")


def import_time() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        yield Figure(
            "`import tilewright`, NumPy and the compiler included",
            min(numbers_from(IMPORT, cache)[0] for _ in range(5)),
        )


def compile_times() -> Iterator[Figure]:
    runs = {"an empty": [], "a full": []}
    for _ in range(2):
        with tempfile.TemporaryDirectory() as cache:
            for times in runs.values():
                times.append(numbers_from(COMPILE, cache))
    for state, times in runs.items():
        compiling, first_call = min(times)
        yield Figure(f"Compiling ResNet-50 with {state} cache", compiling)
        yield Figure(f"First call after compiling with {state} cache", first_call)


def peak_memory() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        yield Figure(
            "Peak memory of the example, with an empty cache", numbers_from(MEMORY, cache)[0] * 1024 / 1e6, "MB"
        )


def attention_memory() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        for passes, grown in zip(("forward", "both passes"), numbers_from(ATTENTION, cache)):
            name = f"Attention over 16,384 tokens, {passes}: memory beyond its operands, compiling included"
            yield Figure(name, grown * 1024 / 1e6, "MB")


def environment(cache: str) -> dict[str, str]:
    """Bytecode is kept, as it is for any package that pip installs."""
    return os.environ | {"TILEWRIGHT_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}


def numbers_from(script: str, cache: str) -> list[float]:
    """The numbers on the last line that the script prints."""
    command = sys.executable, "-c", script
    process = subprocess.run(command, cwd=ROOT, env=environment(cache), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"a measuring process failed:\n{process.stderr}")
    return [float(word) for word in process.stdout.splitlines()[-1].split()]
