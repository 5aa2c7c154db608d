"""Showing a long compile on a terminal. The compiling thread draws it as it goes."""

import contextlib
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from tilewright.core.locks import importing

DELAY, INTERVAL = 1.5, 0.1  # seconds before it is first drawn, and between two drawings
Item = TypeVar("Item")


class _Display(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._start, self._next = time.monotonic(), DELAY
        self._bar: Any = None

    def draw(self, stage: str, done: int, total: int) -> None:
        if (seconds := time.monotonic() - self._start) < self._next:
            return
        self._next, text = seconds + INTERVAL, f"tilewright: compiling for {seconds:.0f} s, {stage}"
        if not self._bar:
            with importing:
                from rich import console, progress
            columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
            quiet: dict[str, Any] = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, **quiet)
            self._task = self._bar.add_task(text)
            self.enter_context(self._bar)
        self._bar.update(self._task, description=text, completed=done, total=total, refresh=True)


_display: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Around a compile. Only the main thread's are shown, since several would write over each other."""
    if _display.get() is not None or threading.current_thread() is not threading.main_thread() or not _has_terminal():
        yield
        return
    with _Display() as display:
        display.callback(_display.reset, _display.set(display))
        yield


def report(stage: str, done: int, total: int) -> None:
    if (display := _display.get()) is not None:
        display.draw(stage, done, total)


def each(stage: str, items: Collection[Item]) -> Iterator[Item]:
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, or closed
        return False
