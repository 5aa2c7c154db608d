"""What a fresh process does with a published model. It imports no more than the library that it measures.

Each function takes the library, the model's path, the threads, and a folder whose `feeds0`, `feeds1` and so on are
pickles. It returns what it found, by name.
"""

import itertools
import json
import pickle
import sys
import time
from pathlib import Path

from benchmarks.backends import sessions
from benchmarks.harness.memory import peak_bytes

STEADY_CALLS, STEADY_SECONDS = 3, 0.2  # at least


def start(library: str, path: str, threads: int, folder: Path, goes_on: bool = False) -> dict:
    began = time.perf_counter()
    run = sessions.opened(library, path, threads, str(folder / "openvino"))
    loaded = _kernels()
    run(first := _feeds(folder / "feeds0"))
    found: dict = {"start": time.perf_counter() - began}
    if goes_on:
        others = sorted(folder.glob("feeds*"), key=lambda file: int(file.name.removeprefix("feeds")))[1:]
        found["new"] = [_seconds(run, _feeds(file)) for file in others]  # one at a time, or they would count as memory
        found["peak"] = peak_bytes()
        times = []
        while len(times) < STEADY_CALLS or sum(times) < STEADY_SECONDS:
            times.append(_seconds(run, first))
        found["steady"] = min(times)
        if not (file := folder / library).exists():
            file.write_bytes(pickle.dumps([x.copy() for feeds in (first, _feeds(others[0])) for x in run(feeds)]))
    return found | {"kernels": _kernels() - loaded}


def serve(library: str, path: str, threads: int, folder: Path) -> dict:
    return start(library, path, threads, folder, goes_on=True)


def export(_: str, path: str, threads: int, folder: Path) -> dict:
    import tilewright as tw

    model, feeds = tw.onnx.load(path), _feeds(folder / "feeds0")
    model.program.export(folder / "export")
    arrays = model.program_for(feeds)[1].values()
    pairs = itertools.zip_longest(*(program(*arrays) for program in (model.program, tw.load(folder / "export"))))
    return {"is_same": all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)}


def _feeds(file: Path) -> dict:
    return pickle.loads(file.read_bytes())


def _seconds(run: sessions.Run, feeds: dict) -> float:
    began = time.perf_counter()
    run(feeds)
    return time.perf_counter() - began


def _kernels() -> int:
    """How many we have compiled, or read from the cache one by one."""
    jit = sys.modules.get("tilewright.cpu.codegen.jit")
    return jit.statistics.total() if jit else 0


if __name__ == "__main__":
    _, task, library, path, threads, folder = sys.argv
    print(json.dumps(globals()[task](library, path, int(threads), Path(folder))))
