"""Allocating results: aligned, and in huge pages if they are large."""

import functools
import itertools
import math
from collections.abc import Callable
from operator import mul
from typing import Any

import numpy as np

from tilewright.core import tensors
from tilewright.core.arrays import SELDOM_REFUSED, aligned_bytes, require_room, strided
from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate
from tilewright.core.memory import Memory
from tilewright.cpu.target.host import system
from tilewright.engine.machine import check_size

_ALIGNED_FROM = 16 << 10  # bytes. Aligning a smaller result takes longer than it saves.
_HUGE_PAGES_FROM = 4 << 20  # bytes, as NumPy has it for its own arrays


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
    return lambda: np.ndarray(shape, dtype, aligned_bytes(nbytes), 0, strides)


def _row_major_allocator(shape: tuple[int, ...], dtype: Any, nbytes: int) -> Callable[[], Any]:
    if nbytes < _ALIGNED_FROM:
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, aligned_bytes(nbytes))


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
