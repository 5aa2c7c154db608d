"""What the elementwise ops and the post-ops compute, before rounding. The other families add theirs to `compute`."""

import functools

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.errors import InvalidArgument, Unsupported
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp, PostPrelu, PostSelect, PostSum
from tilewright.primitives.elementwise.broadcast import Broadcast
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Prelu, Select
from tilewright.primitives.elementwise.guard import Guard
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.elementwise.quantize import Dequantize
from tilewright.primitives.elementwise.reorder import Reorder, Size
from tilewright.primitives.elementwise.sum import Sum
from tilewright.reference import pointwise
from tilewright.reference.operands import Operands


@functools.singledispatch
def compute(op: Operation, read: Operands) -> Array | tuple[Array, ...]:
    """The result, and any further ones after it. Each family of operations registers its own."""
    match op:
        case Eltwise():
            return pointwise.eltwise(read(op.src), op.algorithm, op.alpha, op.beta)
        case Binary():
            return pointwise.binary(read(op.a), read(op.b), op.algorithm)
        case Select():
            return pointwise.select(read(op.condition), read(op.a), read(op.b))
        case Prelu():
            return pointwise.prelu(read(op.src), read(op.weights))
        case Guard() if read(op.fault).any():
            raise InvalidArgument(op.message)
        case Reorder() | Broadcast() | Guard():
            return read(op.src)
        case Dequantize():
            return read(op.q)
        case Sum():
            terms = (pointwise.eltwise(read(src), "linear", scale, 0) for src, scale in zip(op.srcs, op.scales))
            return np.asarray(functools.reduce(np.add, terms))
        case Size():
            return np.array(read.size(op.dim), np.int64)
        case Iota():
            return np.indices(read.shape, sparse=True)[op.axis]
    raise Unsupported(f"{op.name}: the reference engine has no formula for it")


def apply(step: PostOp, value: Array, read: Operands) -> Array:
    match step:
        case PostEltwise():
            return pointwise.eltwise(value, step.algorithm, step.alpha, step.beta)
        case PostBinary():
            return pointwise.binary(value, read(step.other), step.algorithm)
        case PostPrelu():
            return pointwise.prelu(value, read(step.weights))
        case PostSelect():
            return pointwise.select(read(step.condition), value, read(step.other))
        case PostSum():
            held = pointwise.eltwise(read(read.node.result) - step.zero_point, "linear", step.scale, 0)
            return pointwise.binary(value, held, "add")
    raise Unsupported(f"post: the reference engine has no formula for {type(step).__name__}")
