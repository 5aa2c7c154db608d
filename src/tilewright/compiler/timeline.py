"""What each thread ran and when, in Chrome's trace format, which Perfetto opens."""

import json
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from tilewright.core.errors import InvalidArgument
from tilewright.engine.machine import DEFERRED, MAX_SPANS, WHOLE, Spans

if TYPE_CHECKING:
    from tilewright.compiler.build import Build


class Timeline:
    def __init__(self) -> None:
        self.start, self.room, self._runs = time.monotonic_ns(), MAX_SPANS, list[tuple["Build", Spans]]()
        self._lost = 0

    def add(self, build: "Build", spans: Spans) -> None:
        self.room, self._lost = max(self.room - len(spans.rows), 0), self._lost + spans.lost
        if len(spans.rows):
            self._runs.append((build, spans))

    def save(self, path: "str | os.PathLike[str]") -> None:
        try:
            with open(path, "w", encoding="ascii") as file:
                file.write("[")
                file.writelines(f"{',' * bool(n)}\n{json.dumps(event)}" for n, event in enumerate(self._events()))
                file.write("\n]\n")
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"profile: cannot write {path}: {getattr(error, 'strerror', error)}") from None

    def _events(self) -> Iterator[dict[str, Any]]:
        process, described, threads = os.getpid(), dict[int, list[tuple[str, dict[str, Any]]]](), dict[int, str]()
        for build, spans in [*self._runs]:
            if id(build) not in described:
                described[id(build)] = _described(build)
            threads |= spans.threads
            for kernel, task, thread, start, end in spans.rows.tolist():
                name, details = described[id(build)][kernel]
                kind, details = ("Node", details) if task == WHOLE else ("Task", {"task": task})
                if task == DEFERRED:
                    name, kind, details = "control", "Control", {}
                when = {"ts": (start - self.start) / 1e3, "dur": (end - start) / 1e3}
                yield {"name": name, "cat": kind, "ph": "X", "pid": process, "tid": thread, **when, "args": details}
        for thread, name in threads.items():
            yield {"name": "thread_name", "ph": "M", "pid": process, "tid": thread, "args": {"name": name}}
        title = "tilewright" + f" (the last {self._lost} spans are left out)" * bool(self._lost)
        yield {"name": "process_name", "ph": "M", "pid": process, "args": {"name": title}}


recording: ContextVar[Timeline | None] = ContextVar("recording", default=None)  # it takes every call made meanwhile


def _described(build: "Build") -> list[tuple[str, dict[str, Any]]]:
    assert build.executable
    found = []
    for number, (kernel, names) in enumerate(zip(build.executable.kernels, build.names()), 1):
        operations = ", ".join(kernel.ops)
        details = {"kernel": f"{number} {kernel.name}", "op_name": operations, "nodes": names}
        found.append((" .. ".join(dict.fromkeys(names[:1] + names[-1:])) or operations or kernel.name, details))
    return found
