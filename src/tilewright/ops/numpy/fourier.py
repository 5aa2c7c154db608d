"""`np.fft`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.api.movement import iota
from tilewright.api.submit import submit
from tilewright.core.dims import Dim, is_integer, minimum
from tilewright.core.dtypes import F32, F64, DType
from tilewright.core.errors import Unsupported, invalid
from tilewright.ops.numpy.complex import Complex
from tilewright.ops.numpy.operands import array, axes_of, axis_of, cast, type_of
from tilewright.ops.numpy.registry import implements
from tilewright.ops.numpy.sizes import checker
from tilewright.ops.shapes import along, indexed
from tilewright.ops.tracing import current_trace
from tilewright.primitives.fourier.transform import Fourier

_FORWARD_NORMS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}  # the powers of the length that divide a transform


@implements(np.fft.fft)
def fft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Complex:
    return _Call("numpy.fft.fft", a, n, axis, norm).transformed(is_inverse=False)


@implements(np.fft.ifft)
def ifft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Complex:
    return _Call("numpy.fft.ifft", a, n, axis, norm).transformed(is_inverse=True)


@implements(np.fft.rfft)
def rfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Complex:
    if isinstance(a, Complex):
        raise Unsupported("compile: numpy.fft.rfft does not take a traced complex value; use numpy.fft.fft")
    return first_half(a, n, axis, norm)


def first_half(a: Any, n: Any, axis: Any, norm: Any = None) -> Complex:
    """The terms of the frequencies that are not negative."""
    call = _Call("numpy.fft.rfft", a, n, axis, norm)
    return call.transformed(is_inverse=False, count=call.length // 2 + 1)


@implements(np.fft.irfft)
def irfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
    """Each term stands for its mirror image too, except those that are their own, which are real."""
    call = _Call("numpy.fft.irfft", a, n, axis, norm, lambda terms: 2 * (terms - 1))
    given = type_of(call.parts[0])
    real, *imag = (cast(part, call.dtype) for part in call.cut(call.length // 2 + 1))
    position = along(iota(real.shape[call.axis], dtype="s64"), call.axis, real.ndim)
    is_single = (position == 0) | (position * 2 == call.length)
    call.parts = [np.where(is_single, real, real * 2), *(np.where(is_single, 0, part * 2) for part in imag)]
    return cast(call.transformed(is_inverse=True).real, given if given.is_float else F64)


class _Call:
    """The arguments of a transform along one axis. `usual` gives the length that `n=None` stands for."""

    def __init__(self, name: str, a: Any, n: Any, axis: Any, norm: Any, usual: Callable[[Dim], Dim] = lambda n: n):
        trace, ask = current_trace(), checker(name)
        self.parts = [a.real, a.imag] if isinstance(a, Complex) else [array(a, name)]
        self.axis = axis_of(axis, a.ndim, name)
        [self.length] = ask.sizes("n", [usual(a.shape[self.axis]) if n is None else trace.bound(n)], 1)
        self.norm = _FORWARD_NORMS[ask.choice("norm", "backward" if norm is None else norm, _FORWARD_NORMS)]
        given = type_of(self.parts[0])
        self.dtype: DType = F32 if given.is_float and given is not F64 else F64

    def cut(self, most: Dim) -> list[Any]:
        held = self.parts[0].shape[self.axis]
        kept = minimum(held, most)
        return self.parts if kept == held else [indexed(part, self.axis, slice(0, kept)) for part in self.parts]

    def transformed(self, is_inverse: bool, count: Dim | None = None) -> Complex:
        real, *imag = self.cut(self.length)
        count, norm = self.length if count is None else count, 1 - self.norm if is_inverse else self.norm
        operation = Fourier(real, imag[0] if imag else None, self.axis, self.length, count, is_inverse, norm)
        return Complex(*submit(operation, {"dtype": self.dtype}))


def _over_axes(name: str, transform: Callable[..., Any], of_last: Callable[..., Any], usual: Any) -> Callable[..., Any]:
    """The real transforms take the last axis first on the way there, and last on the way back."""

    def composite(a: Any, s: Any = None, axes: Any = usual, norm: Any = None) -> Any:
        for argument, given in ("s", s), ("axes", axes):
            if given is not None and not isinstance(given, list | tuple | range) and np.ndim(given) != 1:
                raise invalid(f"{name}: {argument}", "a sequence of integers", given)
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        axes, sizes = [axis_of(axis, a.ndim, name) for axis in axes], [None] * len(axes) if s is None else [*s]
        if not axes or len(sizes) != len(axes):
            raise invalid(f"{name}: axes", "at least one, and as many as `s` has lengths", (axes, s))
        lengths = [a.shape[axis] if is_integer(n) and n == -1 else n for n, axis in zip(sizes, axes)]
        steps = [*zip([*[transform] * (len(axes) - 1), of_last], lengths, axes)]
        for step, n, axis in steps if of_last is irfft else steps[::-1]:
            a = step(a, n, axis, norm)
        return a

    return composite


for _name, _steps in {"fft": (fft, fft), "ifft": (ifft, ifft), "rfft": (fft, rfft), "irfft": (ifft, irfft)}.items():
    for _full, _usual in {f"{_name}2": (-2, -1), f"{_name}n": None}.items():
        implements(getattr(np.fft, _full))(_over_axes(f"numpy.fft.{_full}", *_steps, _usual))


@implements(np.fft.fftshift)
def fftshift(x: Any, axes: Any = None) -> Any:
    axes = axes_of(axes, x.ndim, "numpy.fft.fftshift")
    return np.roll(x, [x.shape[axis] // 2 for axis in axes], axes)


@implements(np.fft.ifftshift)
def ifftshift(x: Any, axes: Any = None) -> Any:
    axes = axes_of(axes, x.ndim, "numpy.fft.ifftshift")
    return np.roll(x, [-(x.shape[axis] // 2) for axis in axes], axes)
