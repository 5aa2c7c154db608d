"""Branches. Only the one that is taken is translated."""

from tilewright.onnx.node import Node, operator
from tilewright.onnx.values import Tensor


@operator("If")
def _if(node: Node) -> tuple[Tensor, ...]:
    [condition] = node.sizes(0)
    return tuple(node.scope.run(node.attribute("then_branch" if condition else "else_branch"), []))
