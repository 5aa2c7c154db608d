"""Object code and tuned tiles, kept between processes. Whatever goes wrong with them costs only compile time."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("tilewright"))


def read(key: str) -> bytes | None:
    path = _path(key)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, image = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return image if digest == _digest(path, image) else None


def write(key: str, image: bytes) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_digest(path, image) + image)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(_generator() + key.encode()).hexdigest()[:40]}.kernel"


def _digest(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


@functools.cache
def _generator() -> bytes:
    """A digest of the source that turns a key into code."""
    package = Path(__file__).parent.parent
    sources = sorted(path for layer in ("core", "kernels", "cpu", "gpu") for path in (package / layer).glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
