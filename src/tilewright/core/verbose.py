"""The log that ONEDNN_VERBOSE turns on: what it shows, and where its lines go."""

import contextlib
import contextvars
import functools
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tilewright.core.errors import Error, printable
from tilewright.core.settings import cannot_write, ignore_invalid, leading_number, number, setting

EXEC, CREATE, DISPATCH, CHECK, WARN, DEBUG = "profile_exec", "profile_create", "dispatch", "check", "warn", "debuginfo"
AT_CREATION = frozenset({CREATE, DISPATCH, DEBUG})  # what is logged while a program is compiled
_FLAGS = {
    **{name: {name} for name in (EXEC, CREATE, DISPATCH, CHECK, WARN)},
    **dict.fromkeys(("all", "-1"), frozenset({EXEC, CREATE, DISPATCH, CHECK, WARN})),
    "profile": {EXEC, CREATE},
    "1": {EXEC, WARN},
    "2": {EXEC, CREATE, WARN},
}
_TEMPLATES = {
    "primitive": "primitive,implementation,prop_kind,memory_descriptors,attributes,auxiliary,problem_desc",
    "graph": "partition_id,partition_kind,op_names,data_formats,logical_tensors,fpmath_mode,implementation,backend",
}

chosen: str | None = None  # by `tw.set_verbose`, which wins over the environment
facts: list[Callable[[], list[str]]] = []  # from the engines, for the log's header
interface: contextvars.ContextVar[str | None] = contextvars.ContextVar("interface", default=None)
_first = threading.Lock()  # taken for good by whoever writes the header


class Options(NamedTuple):
    flags: frozenset[str]
    filter: re.Pattern[str]
    problem: str = ""  # what was expected of a filter that is ignored

    def shows(self, flag: str, *components: str) -> bool:
        return flag in self.flags and (not components or any(map(self.filter.search, components)))


def options() -> Options:
    found = parsed(setting("VERBOSE") if chosen is None else chosen)
    if found.problem:
        ignore_invalid("VERBOSE", found.problem)
    return found


@functools.lru_cache(16)
def parsed(text: str) -> Options:
    """A word that it does not know is ignored, since oneDNN reads the same variable and may know it."""
    flags, pattern = set[str](), ""
    for word in map(str.strip, text.split(",")):
        name, _, value = word.partition("=")
        if (name := name.lower()) in ("0", "none"):
            flags.clear()
        elif name == "filter":
            pattern = value
        elif name == DEBUG and leading_number(value, 0):
            flags.add(DEBUG)
        flags |= _FLAGS.get(name, set())
    try:
        return Options(frozenset(flags), re.compile(pattern, re.IGNORECASE))
    except (re.error, OverflowError) as error:
        return Options(frozenset(flags), re.compile(""), f"a regular expression as the filter ({error})")


def write(api: str, *fields: str, seconds: float | None = None, start: float | None = None) -> None:
    """One line. `start` is when its work began, by `time.time`."""
    has_stamps, lines = number("VERBOSE_TIMESTAMP", 0), []
    if _first.acquire(blocking=False):
        lines += ["info,tilewright (in the format of oneDNN v3.13)", *(f"info,{x}" for more in facts for x in more())]
        head = "timestamp," * bool(has_stamps) + "operation,engine"
        lines += [f"{name},info,template:{head},{rest},exec_time" for name, rest in _TEMPLATES.items()]
    stamp = [f"{(start or time.time()) * 1e3:.6f}"] if has_stamps else []
    lines.append(",".join([*stamp, api, *fields, *([] if seconds is None else [f"{seconds * 1e3:.6g}"])]))
    text = "\n".join(f"onednn_verbose,v1,{printable(line)}" for line in lines)
    path = setting("VERBOSE_LOGFILE")
    if file := path and _log_file(path, number("VERBOSE_LOGFILE_SIZE", 50 << 20), number("VERBOSE_NUM_LOGFILES", 5)):
        file(text)
    if sys.stdout and (not file or number("VERBOSE_LOG_WITH_CONSOLE", 0)):
        print(text + "\n", end="", flush=True)  # in one write, since other threads print too


def warns(component: str) -> bool:
    return options().shows(WARN, "primitive", component)


@contextlib.contextmanager
def checking(stage: str) -> Iterator[None]:
    """Logs why a problem is refused, for programs that catch the error and go another way."""
    try:
        yield
    except Error as error:
        name = str(error).partition(":")[0]
        if options().shows(CHECK, "primitive", name):
            write("primitive", f"{stage}:check", name, str(error))
        raise


@contextlib.contextmanager
def called_as(kind: str) -> Iterator[None]:
    """The log gives this kind to the matrix products inside."""
    token = interface.set(kind)
    try:
        yield
    finally:
        interface.reset(token)


@functools.cache
def _log_file(path: str, size: int, count: int) -> Callable[[str], object] | None:
    import logging.handlers  # it takes time, and few need it

    try:
        handler = logging.handlers.RotatingFileHandler(path, maxBytes=size, backupCount=count, encoding="utf-8")
    except OSError as error:
        cannot_write("VERBOSE_LOGFILE", error)
        return None
    return lambda text: handler.handle(logging.makeLogRecord({"msg": text}))
