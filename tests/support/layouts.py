"""The same values in random layouts, with poison in every byte that is not theirs."""

import ctypes
import mmap
import os

import numpy as np

import tilewright as tw

POISON = 0xFF  # NaN in the float types


def anywhere(draw, count):
    """Bytes at any alignment."""
    start = draw.choice([0, 0, 4, draw.randrange(64)])
    return np.empty(start + count, np.uint8)[start:]


def fenced(count, side):
    """Bytes that touch an unreadable page at their "start" or their "end"."""
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (count // page + 3) * page), np.uint8)
    for fence in () if os.environ.get("TESTS_WITHOUT_FENCES") else (pages[:page], pages[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
    inside = pages[page:-page]
    return inside[:count] if side == "start" else inside[inside.size - count :]


def against_fence(values, side):
    if isinstance(values, tw.Memory):
        return tw.Memory(values.desc, against_fence(values.buffer, side))
    array = fenced(values.nbytes, side).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


class Placed:
    """`operand` holds `values` in `buffer`, which starts at its first byte and ends at its last."""

    def __init__(self, draw, values, allocate, *, writable=False):
        if values.ndim and 0 not in values.strides and draw.chance(0.15):
            desc = tw.Desc(values.shape, values.dtype, draw.tag(values.ndim, blocked=True))
            self.buffer = allocate(desc.nbytes)
            self.operand = tw.Memory(desc, self.buffer)
            self.operand.assign(values)
            return
        distinct = values if writable else values[*(slice(None if step else 1) for step in values.strides), ...]
        desc = tw.Desc(distinct.shape, values.dtype, strides=_strides(draw, distinct.shape))
        self.buffer = allocate(desc.nbytes)
        self.buffer[:] = POISON
        array = np.ndarray(desc.shape, values.dtype, self.buffer, 0, [s * values.itemsize for s in desc.strides])
        array = array[*(slice(None, None, -1 if draw.chance(0.07) else 1) for _ in desc.shape), ...]
        array[...] = distinct
        self.operand = array if writable else np.broadcast_to(array, values.shape)  # which is read-only

    def assert_only_elements_were_written(self):
        """Gaps keep their poison, and the padding of a blocked layout is zero. Destroys the values."""
        if isinstance(self.operand, tw.Memory):
            clean = tw.Memory(self.operand.desc)
            clean.assign(np.asarray(self.operand))
            np.testing.assert_array_equal(self.buffer, clean.buffer)
        else:
            self.operand[...] = np.full(self.operand.itemsize, POISON, np.uint8).view(self.operand.dtype)[0]
            np.testing.assert_array_equal(self.buffer, POISON)


def _strides(draw, shape):
    axes = list(range(len(shape)))
    order = draw.choice([axes, axes[:1] + axes[2:] + axes[1:2], draw.permutation(len(shape))])
    gaps = draw.chance(0.3)
    strides, stride = {}, draw.choice([1, 1, 2]) if gaps else 1
    for axis in reversed(order):
        strides[axis] = draw.choice([stride, 1, 12345]) if shape[axis] == 1 else stride
        stride = stride * shape[axis] + (draw.randint(0, 3) if gaps else 0)
    return [strides[axis] for axis in axes]
