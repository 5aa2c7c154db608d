"""Tracing ATen's nodes as our operations."""

import re
from collections.abc import Iterable
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tilewright.api.movement import broadcast_to
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate, variable
from tilewright.core.dtypes import as_dtype
from tilewright.core.errors import Error, Unsupported
from tilewright.ops.tracing import current_trace
from tilewright.primitives.movement.views import Aliases
from tilewright.torch.operators import AtenContext, rule_for
from tilewright.torch.sizes import Sizes

FLOATS = torch.float64, torch.float32, torch.bfloat16, torch.float16
TYPES = *FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool
_LOOKUP = r"^[LG]\['\w+'\]|_modules\['|'\]"  # of Dynamo's way to a module, all but the names


def translate(nodes: Iterable[Node], values: dict[Node, Any], sizes: Sizes, results: Iterable[Node] = ()) -> None:
    """Adds the nodes' results to `values`, which holds traced values.

    Inputs are written last of all, and that does not change the values of `results`.
    """
    writes = []

    def operand(node: Node) -> Any:
        return values[node] if node in values else sizes.dim(node.meta["val"])

    for node in nodes:
        first: Any = node.args[0] if node.args else None
        if node.target is getitem:
            values[node] = values[first][node.args[1]]
        elif node.target is torch.ops.aten.copy_.default:
            writes.append([*map(operand, node.all_input_nodes)])
        else:
            with current_trace().naming(_title(node)):
                values[node] = rule_for(node.target)(AtenContext(node, sizes), operand)
    if writes:  # a rule may give its very operand, as for a clone
        base, written = Aliases(current_trace().graph.nodes).base, {target._value for target, _ in writes}
        values |= {node: values[node].copy() for node in results if base(values[node]._value) in written}
        for target, new in [(target, broadcast_to(new, new.shape)) for target, new in writes]:
            target[...] = new


def _title(node: Node) -> str:
    """With the path of the innermost module that it came from."""
    modules: dict[str, Any] = node.meta.get("nn_module_stack") or {}
    path, _ = next(reversed(modules.values()), ("", None))
    return f"{re.sub(_LOOKUP, '', path).strip('.')}/{node.name}".lstrip("/")


def refusal(node: Node, sizes: Sizes, device: torch.device) -> str | None:
    """Why the node must stay with torch, if it must. It is traced on trial, so the operations' own checks decide."""
    trace, operands = Trace(), node.all_input_nodes
    try:
        rule_for(node.target)
        for value in tree_leaves([item.meta.get("val") for item in (node, *operands)]):
            if isinstance(value, torch.Tensor):
                _check_tensor(value, sizes, device)
        for symbol in sizes.sources:
            trace.declare(Desc((variable(symbol),), "u8"), is_weak=False)
        values = {item: _declared(trace, item, sizes) for item in operands if not sizes.is_dim(item.meta.get("val"))}
        with trace.running():
            translate([node], values, sizes)
        if isinstance(wanted := node.meta["val"], torch.Tensor):
            _check_result(values[node], wanted, sizes)
        else:
            for user in node.users:
                _check_result(values[node][user.args[1]], user.meta["val"], sizes)
    except Error as error:
        return str(error)
    return None


def is_operand(tensor: torch.Tensor, sizes: Sizes, device: torch.device) -> bool:
    try:
        _check_tensor(tensor, sizes, device)
    except Unsupported:
        return False
    return True


def _check_tensor(tensor: torch.Tensor, sizes: Sizes, device: torch.device) -> None:
    if tensor.dtype not in TYPES:
        raise Unsupported(f"it has a tensor of {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("it has a sparse or nested tensor")
    if tensor.device != device:
        raise Unsupported(f"it has a tensor on {tensor.device}, and the program runs on {device}")
    sizes.shape(tensor.shape)


def _declared(trace: Trace, node: Node, sizes: Sizes) -> Traced:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return Traced(trace, trace.declare(Desc(sizes.shape(value.shape), value.dtype), is_weak=False))
    kinds = {"bool": (bool, torch.SymBool), "s64": (int, torch.SymInt), "f64": (float, torch.SymFloat)}
    for name, kind in kinds.items():
        if isinstance(value, kind):
            return Traced(trace, trace.declare(Desc((), name), is_weak=True))
    raise Unsupported("an operand is neither a tensor nor a number")


def _check_result(got: Traced | None, wanted: torch.Tensor | None, sizes: Sizes) -> None:
    if wanted is None:
        return
    if got is None:
        raise Unsupported("something reads a result of it that is not translated")
    ours = tuple(map(evaluate, got.shape)), as_dtype(got.dtype, "result")
    theirs = tuple(map(evaluate, sizes.shape(wanted.shape))), as_dtype(wanted.dtype, "result")
    if ours != theirs:
        raise Unsupported(f"torch's result is {theirs}, and ours would be {ours}")
