"""Copying an op with changes, and taking a fused one apart."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.core.errors import Unsupported
from tilewright.primitives.base.dropout import Dropout
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp, PostPrelu, PostSelect
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Prelu, Select

Op = TypeVar("Op", bound=Operation)


def changed(operation: Op, **fields: Any) -> Op:
    other = copy.copy(operation)
    vars(other).update(fields)
    return other


def steps_of(operation: Operation) -> list[Dropout | PostOp]:
    return [*filter(None, [operation.dropout]), *operation.post]


def alone(step: Dropout | PostOp, src: Value) -> Operation:
    match step:
        case Dropout():
            return changed(Eltwise(src, "linear", 1.0, 0.0), dropout=replace(step, mask=None))
        case PostEltwise():
            return Eltwise(src, step.algorithm, step.alpha, step.beta)
        case PostBinary():
            return Binary(src, step.other, step.algorithm)
        case PostPrelu():
            return Prelu(src, step.weights)
        case PostSelect():
            return Select(step.condition, src, step.other)
    raise Unsupported(f"vjp: post: {step.name} cannot be differentiated")
