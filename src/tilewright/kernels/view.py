"""A tensor's place in a buffer."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, evaluate, is_static
from tilewright.core.dtypes import DType
from tilewright.kernels.conversion import decode, encode, stored_as
from tilewright.kernels.formula import Buffer, Expr, Load, Term, load
from tilewright.kernels.plan import Store


@dataclass(frozen=True)
class View:
    buffer: Buffer
    desc: Desc
    offset: Dim = 0

    @staticmethod
    def new(desc: Desc) -> "View":
        return View(Buffer(desc.nbytes), desc)

    @property
    def shape(self) -> Shape:
        return self.desc.shape

    @property
    def dtype(self) -> DType:
        return self.desc.dtype

    @property
    def is_outside(self) -> bool:
        """Whether its sizes are fixed, and take it beyond a buffer that starts at its lowest address."""
        desc = self.desc
        if not is_static(self.offset, self.buffer.nbytes, *desc.shape, *desc.strides) or 0 in desc.shape:
            return False
        reaches = [evaluate((size - 1) * stride) for _, _, size, stride in desc.digits()]
        low, high = (evaluate(self.offset) + sum(end(reach, 0) for reach in reaches) for end in (min, max))
        return low < 0 or high * self.dtype.bits >= evaluate(self.buffer.nbytes) * 8

    def restrided(self, shape: Sequence[Dim], strides: Sequence[Dim], shift: Dim = 0) -> "View":
        return View(self.buffer, Desc.of(tuple(shape), self.dtype, tuple(strides)), self.offset + shift)

    def element(self, *, padding: bool = False) -> Load:
        """The stored element, as a formula of the view's own axes. An axis of size 1 broadcasts."""
        terms = []
        shape = self.desc.padded_shape if padding else self.shape
        for place, (axis, unit, size, stride) in enumerate(self.desc.digits()):
            if shape[axis] != 1:
                terms.append(Term(axis, unit, stride))
                if place >= len(shape):  # an inner block wraps round: i % size = i - i // size * size
                    terms.append(Term(axis, unit * int(size), -size * stride))
        return load(stored_as(self.dtype), self.buffer, self.offset, terms)

    def read(self) -> Expr:
        return decode(self.element(), self.dtype)

    def write(self, value: Expr) -> Store:
        return Store(self.element(), encode(value, self.dtype))

    def write_bits(self, stored: Expr) -> Store:
        return Store(self.element(), stored)
