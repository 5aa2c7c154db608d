"""Object code, tuned tiles and whole programs, kept between processes. Whatever goes wrong costs only compile time."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tilewright.core.arrays import Array
from tilewright.core.dims import ceil_div
from tilewright.core.settings import number
from tilewright.engine import block_file

_DIGEST_BYTES = 32
_BLOCK = 4096  # files take up whole ones
_LARGEST = 16 << 20  # bytes in a kernel's entry
_KERNELS = 256 << 20  # the most of the capacity that kernels take, since listing more of them would be slow
_SWEEPS = 64  # on average, while that much is written
_OWN_NAME = re.compile(r"[0-9a-f]{40}\.(kernel|program|[0-9a-f]{16})")  # or a draft's: the folder may hold others


def sources() -> list[str]:
    """The modules that turn a key into code."""
    found = os.walk(os.path.dirname(os.path.dirname(__file__)))
    return sorted(os.path.join(folder, name) for folder, _, names in found for name in names if name.endswith(".py"))


def _release() -> bytes:
    digest = hashlib.sha256()
    for path in sources():
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.digest()


_GENERATOR = _release()  # now, since an upgrade may replace the source under a running process


@functools.cache
def _is_one_release() -> bool:
    """The compiler is imported only when it is needed, and so may be newer than the keys say."""
    return _release() == _GENERATOR


def folder() -> Path | None:
    try:
        return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("tilewright"))
    except RuntimeError:  # a container's user may have no home
        return None


def capacity() -> int:
    return number("KERNEL_CACHE_CAPACITY", 4096) << 20


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError), _opened(path := _path(key)) as file:
        if os.fstat(file.fileno()).st_size <= _LARGEST:
            digest, image = file.read(_DIGEST_BYTES), file.read()
            return image if digest == _digest(path, image) else None
    return None


def write(key: str, image: bytes) -> None:
    if room := min(capacity(), _KERNELS):
        with contextlib.suppress(OSError), _draft(path := _path(key)) as file:
            file.write((digest := _digest(path, image)) + image)
            # Listing the folder is slow and no process knows what the others wrote, so the digest serves as a die.
            if int.from_bytes(digest) % room < _SWEEPS * _on_disk(len(image)):
                _sweep(path.parent, capacity() - room // 4, file.name)


def read_blocks(key: str) -> list[Array] | None:
    """Mapped, and read-only."""
    with contextlib.suppress(OSError), _opened(path := _path(key, "program")) as file:
        identity, blocks = block_file.mapped(file) or (b"", [])
        return blocks if blocks and identity == _digest(path, blocks[0].tobytes()) else None
    return None


def write_blocks(key: str, blocks: Sequence[Array]) -> None:
    """The first is checked at every read."""
    room = capacity() - min(capacity(), _KERNELS) // 4 - block_file.offsets([*map(len, blocks)])[-1]
    if room >= 0:
        with contextlib.suppress(OSError), _draft(path := _path(key, "program")) as file:
            path.unlink(missing_ok=True)
            _sweep(path.parent, room, file.name)
            block_file.write(file, _digest(path, blocks[0].tobytes()), blocks)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    if not path.is_file():  # a pipe would keep its reader waiting
        raise FileNotFoundError
    with path.open("rb") as file:
        # Anyone can work out a checksum, so in a shared folder it would not keep another user's code from running.
        if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
            raise PermissionError
        yield file


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[BinaryIO]:
    """It takes the entry's place once it is whole. Only its owner may read a program, which holds their weights."""
    if not _is_one_release():
        raise PermissionError
    draft = path.with_suffix(f".{os.urandom(8).hex()}")  # containers share process ids
    mode = 0o644 if path.suffix == ".kernel" else 0o600
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sweep(place: Path, room: int, spared: str) -> None:
    """Keeps what was last read or written. Other processes may be doing the same."""
    found, for_kernels = [], _KERNELS * 3 // 4
    for name in filter(_OWN_NAME.fullmatch, {*os.listdir(place)} - {os.path.basename(spared)}):
        with contextlib.suppress(OSError):
            status = (place / name).lstat()
            found.append((max(status.st_atime, status.st_mtime), _on_disk(status.st_size), name))
    for _, nbytes, name in sorted(found, reverse=True):
        own = nbytes * name.endswith(".kernel")
        if nbytes <= room and own <= for_kernels:
            room, for_kernels = room - nbytes, for_kernels - own
        else:
            with contextlib.suppress(OSError):
                (place / name).unlink()


def _on_disk(nbytes: int) -> int:
    return int(ceil_div(max(nbytes, 1), _BLOCK) * _BLOCK)


def _path(key: str, kind: str = "kernel") -> Path:
    if (place := folder()) is None:
        raise FileNotFoundError
    return place / f"{hashlib.sha256(_GENERATOR + key.encode(errors='surrogatepass')).hexdigest()[:40]}.{kind}"


def _digest(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()
