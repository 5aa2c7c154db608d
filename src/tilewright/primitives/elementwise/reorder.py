"""The same values in another layout or type."""

from dataclasses import dataclass

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape, Symbolic
from tilewright.core.dtypes import U8, U16, U32, U64, DType
from tilewright.kernels.formula import size
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.indices import element_at, identity
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape


@dataclass(eq=False)
class Reorder(Operation):
    """`src` is broadcast to `desc`'s shape, for `x[...] = src`. Without `desc`, the result is laid out like `src`."""

    name, operands = "reorder", ("src",)
    src: Operand
    desc: Desc | None = None

    def check(self, ask: Checker) -> Shape:
        if self.desc is None:
            return self.src.shape
        ask.stretches("src", self.src.shape, self.desc.shape)
        if self.desc.overlaps_itself or self.desc.has_negative_stride:
            raise ask.error("desc", "positive strides that give each element a place of its own", self.desc)
        return self.desc.shape

    def result_type(self) -> DType:
        return super().result_type() if self.desc is None else self.desc.dtype

    def lower(self, plan: Lowering) -> None:
        desc = self.desc.retyped(plan.node.result.dtype) if self.desc and not self.desc.is_any else None
        dst = plan.result(desc, like=[self.src])
        stores = self.finish(plan, dst, plan.broadcast(self.src))
        if isinstance(self.src, Value) and not self.post and self.dst_scale is None:
            source = plan.view(self.src)
            if source.dtype.logical is dst.dtype.logical:  # the bits as they are, NaN payloads included
                bits = element_at(source, identity(dst.desc.ndim)[dst.desc.ndim - source.desc.ndim :])
                stores = (dst.write_bits(bits.to(dst.element().dtype)),)
        plan.add_map(dst.shape, *stores)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        return {"src": diff}


@dataclass(eq=False)
class Bitcast(Operation):
    """The same bits, between types of whole bytes. A wider one gets zeros above them, and a narrower the low ones."""

    name, operands = "bitcast", ("src",)
    src: Value

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        unsigned = {dtype.bits: dtype for dtype in (U8, U16, U32, U64)}
        dst, element = plan.result(like=[self.src]), plan.view(self.src).element()
        bits = element.bitcast(unsigned[element.dtype.bits]).to(unsigned[dst.dtype.bits])
        plan.add_map(dst.shape, dst.write_bits(bits.bitcast(dst.element().dtype)))


@dataclass(eq=False)
class Size(Operation):
    """A run-time dimension, as an operand."""

    name, operands = "size", ()
    dim: Symbolic

    def check(self, ask: Checker) -> Shape:
        return ()

    def lower(self, plan: Lowering) -> None:
        plan.add_map((), plan.result().write(size(self.dim)))
