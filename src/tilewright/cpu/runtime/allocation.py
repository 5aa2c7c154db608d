"""Allocating constants and results: aligned, and if large, in huge pages or in memory that an earlier result had."""

import contextlib
import functools
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, ClassVar

import numpy as np

from tilewright.core import tensors
from tilewright.core.arrays import SELDOM_REFUSED, Array, address_of, aligned_bytes, require_room, strided
from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.memory import Memory
from tilewright.cpu.target.host import system
from tilewright.engine.machine import check_size
from tilewright.engine.memory_plan import whole_lines

_ALIGNED_FROM = 16 << 10  # bytes. Aligning a smaller result takes longer than it saves.
_HUGE_PAGES_FROM = 4 << 20  # bytes, as NumPy has it for its own arrays
_RECYCLED = range(32 << 20, 128 << 20)  # bytes. glibc recycles fewer by itself, and more are too many to hold.


def constants(sizes: Sequence[int]) -> list[Array]:
    """In one block, so that they can lie in huge pages. Each gives its own pages back when its last view has gone."""
    offsets = [0, *itertools.accumulate(map(whole_lines, sizes))]
    block = aligned_bytes(offsets[-1], zeroed=True)
    spans = [block[offset : offset + max(nbytes, 0)] for offset, nbytes in zip(offsets, sizes)]
    parts = [np.frombuffer(span.data, np.uint8) for span in spans]  # so that a view's base is the part, not the block
    for part, span in zip(parts, spans):
        if len(span) >= _ALIGNED_FROM:
            weakref.finalize(part, _release, span).atexit = False
    return parts


def _release(span: Array) -> None:
    system.release_pages(address_of(span), len(span))


@functools.lru_cache(256)
def allocator(desc: Desc, for_torch: bool = False) -> Callable[[], Any]:
    shape: Any = desc.shape
    is_row_major = desc.is_array and desc.strides == tuple(itertools.accumulate(shape[:0:-1], mul, initial=1))[::-1]
    if is_row_major and not for_torch and 0 < (nbytes := math.prod(shape) * desc.dtype.bits // 8) < SELDOM_REFUSED:
        return _row_major_allocator(shape, desc.dtype.numpy, nbytes)  # quickly, since each new size comes here
    check_size(desc)
    require_room(nbytes := desc.nbytes)
    if for_torch and tensors.tensor_type(desc) is not None:
        return _tensor_allocator(desc)
    if not desc.is_array:
        return functools.partial(Memory, desc)
    dtype = desc.dtype.numpy
    if nbytes < _ALIGNED_FROM and desc.same_layout(Desc.dense(shape, desc.dtype)):
        return _row_major_allocator(shape, dtype, nbytes)
    if not desc.is_dense:
        return lambda: strided(aligned_bytes(nbytes, zeroed=True), desc)
    strides = [evaluate(stride) * dtype.itemsize for stride in desc.strides]
    return lambda: np.ndarray(shape, dtype, _bytes(nbytes), 0, strides)


def _row_major_allocator(shape: tuple[int, ...], dtype: Any, nbytes: int) -> Callable[[], Any]:
    if nbytes < _ALIGNED_FROM:
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, _bytes(nbytes))


def _bytes(count: int) -> Array:
    return np.asarray(_Lease(count)) if count in _RECYCLED else aligned_bytes(count)


class _Lease:
    """The base of a result and of all its views. Clearing new pages takes as long as a kernel takes to fill them."""

    spare: ClassVar[deque[Array]] = deque(maxlen=2)

    def __init__(self, count: int) -> None:
        self.block = self._take(count)
        self.__array_interface__ = self.block[:count].__array_interface__
        weakref.finalize(self, self.spare.append, self.block).atexit = False

    def _take(self, count: int) -> Array:
        """The least spare block that is large enough. If there is none, the smaller ones make way."""
        blocks = []
        with contextlib.suppress(IndexError):  # it is empty
            while True:
                blocks.append(self.spare.pop())
        blocks.sort(key=lambda block: (len(block) < count, len(block)))
        if not blocks or len(blocks[0]) < count:
            return aligned_bytes(count)
        self.spare.extend(blocks[1:])
        return blocks[0]


def _tensor_allocator(desc: Desc) -> Callable[[], Any]:
    make, nbytes, has_gaps = tensors.maker(desc), desc.nbytes, not desc.is_dense
    if nbytes < _HUGE_PAGES_FROM and not has_gaps:
        return make

    def allocate() -> Any:
        tensor = make()
        if nbytes >= _HUGE_PAGES_FROM:
            system.prefer_huge_pages(tensor.data_ptr(), nbytes)
        if has_gaps:
            tensor.untyped_storage().fill_(0)
        return tensor

    return allocate
