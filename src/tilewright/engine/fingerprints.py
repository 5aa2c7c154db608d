"""Telling whether a file is still what it was, mostly without reading it."""

import contextlib
import hashlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

from tilewright.engine import disk_cache

_READ_ALWAYS = 1 << 20  # bytes
_TICK = 0.02  # seconds, within which two writes may get the same time


class Fingerprint(NamedTuple):
    path: str
    target: str  # with links resolved, since where one may lead is checked as the file is read
    nbytes: int
    digest: bytes
    status: tuple[int, ...] | None  # what any write would change, where that is certain

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "Fingerprint":
        """Raises OSError unless it is a regular file."""
        path = str(Path(path).absolute())
        found = _regular(path)
        age = time.time() - found.st_ctime
        tick = _TICK if found.st_ctime_ns % 10**9 else 2.0  # some file systems count whole seconds, or pairs
        is_certain = found.st_size > _READ_ALWAYS and age > tick - _TICK - 1e-3
        if not is_certain:
            return Fingerprint(path, os.path.realpath(path), found.st_size, _digest(path), None)
        time.sleep(max(tick - age, 0))
        with open(path, "rb") as file, contextlib.suppress(OSError):
            os.fsync(file.fileno())  # a write through a mapping sets the time only if its page is clean
        return Fingerprint(path, os.path.realpath(path), found.st_size, b"", _status(found))

    def with_digest(self) -> "Fingerprint":
        """By which it knows a copy too, as in a container's image."""
        if self.digest:
            return self
        digest = _digest(self.path)
        return self._replace(digest=digest) if self.holds() else self

    def holds(self) -> bool:
        try:
            found = _regular(self.path)
            if os.path.realpath(self.path) != self.target or found.st_size != self.nbytes:
                return False
            return _status(found) == self.status or (bool(self.digest) and self._has_its_contents(_status(found)))
        except OSError:
            return False

    def _has_its_contents(self, status: tuple[int, ...]) -> bool:
        """The answer is noted, so that a file that was only copied or touched is read just once."""
        if disk_cache.read(repr(status)) == self.digest:
            return True
        if (now := Fingerprint.of(self.path).with_digest()).status and now.digest:
            disk_cache.write(repr(now.status), now.digest)
        return now.digest == self.digest


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _regular(path: str) -> os.stat_result:
    if not stat.S_ISREG((found := os.stat(path)).st_mode):
        raise OSError(0, "it is not a regular file", path)
    return found


def _status(found: os.stat_result) -> tuple[int, ...]:
    """No program can set the last of these."""
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
