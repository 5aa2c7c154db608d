"""Object code and tuned tiles, kept between processes. Whatever goes wrong with them costs only compile time."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import platformdirs

from tilewright.core.dims import ceil_div
from tilewright.core.settings import number

_DIGEST_BYTES = 32
_BLOCK = 4096  # files take up whole ones
_LARGEST = 16 << 20  # bytes in an entry
_SWEEPS = 64  # on average, while the whole capacity is written
_OWN_NAME = re.compile(r"[0-9a-f]{40}\.(kernel|[0-9a-f]{16})")  # of an entry or a draft: the folder may hold others

# The source that turns a key into code. It is read now, since an upgrade may replace it under a running process.
_SOURCES = sorted(
    path
    for layer in ("core", "kernels", "engine", "cpu", "gpu")
    for path in (Path(__file__).parents[1] / layer).rglob("*.py")
)
_GENERATOR = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).digest()


def folder() -> Path | None:
    try:
        return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("tilewright"))
    except RuntimeError:  # a container's user may have no home
        return None


def read(key: str) -> bytes | None:
    if (path := _path(key)) is None:
        return None
    try:
        if not path.is_file():  # a pipe would keep its reader waiting
            return None
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # Anyone can work out a checksum, so in a shared folder it would not keep another user's code from running.
            if (status.st_uid and status.st_uid != os.geteuid()) or not 0 < status.st_size <= _LARGEST:
                return None
            content = file.read()
    except OSError:
        return None
    digest, image = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return image if digest == _digest(path, image) else None


def write(key: str, image: bytes) -> None:
    capacity = number("KERNEL_CACHE_CAPACITY", 256) << 20
    if not capacity or (path := _path(key)) is None:
        return
    digest, draft = _digest(path, image), path.with_suffix(f".{os.urandom(8).hex()}")  # containers share process ids
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Listing the folder is slow and no process knows what the others wrote, so the digest serves as a die.
        if int.from_bytes(digest) % capacity < _SWEEPS * _on_disk(len(image)):
            _sweep(path.parent, capacity * 3 // 4)
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
                file.write(digest + image)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _sweep(place: Path, room: int) -> None:
    """Keeps what was last read or written. Other processes may be doing the same."""
    found = []
    for name in filter(_OWN_NAME.fullmatch, os.listdir(place)):
        with contextlib.suppress(OSError):
            status = (place / name).lstat()
            found.append((max(status.st_atime, status.st_mtime), _on_disk(status.st_size), name))
    for _, nbytes, name in sorted(found, reverse=True):
        if (room := room - nbytes) < 0:
            with contextlib.suppress(OSError):
                (place / name).unlink()


def _on_disk(nbytes: int) -> int:
    return int(ceil_div(max(nbytes, 1), _BLOCK) * _BLOCK)


def _path(key: str) -> Path | None:
    place = folder()
    return place and place / f"{hashlib.sha256(_GENERATOR + key.encode()).hexdigest()[:40]}.kernel"


def _digest(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()
