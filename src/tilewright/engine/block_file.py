"""A file of constants that processes map and share: a header, each block's size, and the blocks, each on a cache line.

Reading all of it to check it would cost as much as a call. So the writer leaves the checksum in the nanoseconds of the
file's time of change, which any later write replaces, and only a file that lacks that stamp is summed.
"""

import itertools
import mmap
import os
import struct
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tilewright.core.arrays import CACHE_LINE, Array

MAGIC, VERSION = b"tilewrgt", 1
PAGE = 4096  # bytes that are summed together. The file is a whole number of them.
_HEADER = struct.Struct("<8sIIQQ32s")
_CHUNK = 2 << 20  # written at once, so that the system may keep it as one huge page


class Header(NamedTuple):
    magic: bytes
    version: int
    blocks: int
    nbytes: int
    checksum: int  # of all but the header
    identity: bytes  # 32 bytes that tie it to the code that reads it


def offsets(sizes: Sequence[int]) -> list[int]:
    """Where each block starts, and then the size of the file."""
    *starts, end = itertools.accumulate((n + -n % CACHE_LINE for n in (8 * len(sizes), *sizes)), initial=_HEADER.size)
    return [*starts[1:], end + -end % PAGE]


def write(file: BinaryIO, identity: bytes, blocks: Sequence[Array]) -> None:
    """`blocks` are flat bytes."""
    sizes = [len(block) for block in blocks]
    *starts, nbytes = offsets(sizes)
    checksum, parts = 0, zip((_HEADER.size, *starts), (np.array(sizes, np.int64).view(np.uint8), *blocks))
    for number, chunk in enumerate(_chunks(parts, nbytes)):
        checksum += _sum(chunk, number * _CHUNK)
        file.write(chunk.data)
    file.seek(0)
    file.write(_HEADER.pack(*Header(MAGIC, VERSION, len(blocks), nbytes, checksum := checksum % (1 << 64), identity)))
    file.flush()
    os.utime(file.fileno(), ns=(time.time_ns(), (int(time.time()) - 1) * 10**9 + _stamp(checksum)))


def mapped(file: BinaryIO) -> tuple[bytes, list[Array]] | None:
    """Its identity and its blocks, or None if it is damaged."""
    status = os.fstat(file.fileno())
    if status.st_size < PAGE:
        return None
    header = Header(*_HEADER.unpack(file.read(_HEADER.size)))
    if (header.magic, header.version, header.nbytes) != (MAGIC, VERSION, status.st_size) or status.st_size % PAGE:
        return None
    data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    if status.st_mtime_ns % 10**9 != _stamp(header.checksum):
        own = int(data[: _HEADER.size].view(np.uint64).sum())
        if (_sum(data, 0) - own) % (1 << 64) != header.checksum:
            return None
    sizes = data[_HEADER.size :].view(np.int64)[: header.blocks].tolist()
    return header.identity, [data[start : start + size] for start, size in zip(offsets(sizes), sizes)]


def _chunks(parts: Iterator[tuple[int, Array]], nbytes: int) -> Iterator[Array]:
    """The file's bytes, from each part's offset and contents."""
    chunk, (start, part) = np.empty(min(_CHUNK, nbytes), np.uint8), next(parts)
    for low in range(0, nbytes, _CHUNK):
        filled, high = low, min(low + _CHUNK, nbytes)
        while start < high:
            chunk[filled - low : start - low] = 0
            filled = min(start + len(part), high)
            chunk[start - low : filled - low] = part[: filled - start]
            start, part = (high, part[high - start :]) if start + len(part) > high else next(parts, (nbytes, part))
        chunk[filled - low :] = 0
        yield chunk[: high - low]


def _sum(data: Array, offset: int) -> int:
    """Each page's 64-bit words add up, and count 2 * its number + 1 times."""
    pages = data.view(np.uint64).reshape(-1, PAGE // 8).sum(1)
    return int((pages * (2 * (np.arange(len(pages), dtype=np.uint64) + offset // PAGE) + 1)).sum())


def _stamp(checksum: int) -> int:
    """Never 0, which is what a copy that keeps only the seconds has."""
    return 1 + checksum % (10**9 - 1)
