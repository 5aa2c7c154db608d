"""A line for each operation of a plan, with what was fused into it as post-ops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.compiler.autodiff.steps import changed
from tilewright.compiler.lower import Plan
from tilewright.compiler.verbose.primitives import primitive
from tilewright.compiler.verbose.tensors import Speller, quantization
from tilewright.core.dims import Sizes, evaluate
from tilewright.core.quantized import Quantized
from tilewright.engine.machine import Executable
from tilewright.primitives.base.graph import Node, Value, needed
from tilewright.primitives.base.lowering import Label
from tilewright.primitives.base.operation import Operation, Pointwise
from tilewright.primitives.base.post import PostBinary, PostEltwise, PostOp, PostPrelu
from tilewright.primitives.conv.direct import Convolution
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Prelu
from tilewright.primitives.elementwise.quantize import Dequantize, Quantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.movement.views import Aliases, ViewOperation

_COPIES = Reorder, Quantize, Dequantize, ViewOperation
_COMMUTING = "add", "mul", "max", "min", "eq", "ne"


class Line(NamedTuple):
    kind: str
    fields: tuple[str, ...]  # from the implementation to the problem
    kernels: Sequence[int]  # whose time it has


@dataclass
class _Work:
    node: Node  # with what follows it in the same kernels
    kernels: list[int]
    others: list[str]  # fused too, in ways that no attribute expresses


class Lines:
    def __init__(self, plan: Plan, executable: Executable) -> None:
        graph, self._aliases = plan.graph, Aliases(plan.graph.nodes)
        self._infos, self._by_winograd = executable.kernel_infos(), plan.by_winograd
        self._most = executable.memory.measured
        given = {value for value, desc in graph.inputs.items() if not desc.is_any}
        given |= {node.result for node in graph.nodes if getattr(node.operation, "desc", None)}
        chosen = {value for value in plan.views if self._aliases.base(value) not in given}
        self._speller = Speller(plan.views, chosen, needed(graph.nodes, graph.outputs)[1], None)
        groups: dict[int, tuple[list[int], dict[int, Node]]] = {}
        for number, info in enumerate(self._infos):
            nodes = [label.node for label in info.ops if isinstance(label, Label)]
            if not info.isa:  # a marker
                continue
            numbers, members = groups.setdefault(id(head := min(nodes, key=_rank)), ([], {id(head): head}))
            numbers.append(number)
            members |= {id(node): node for node in nodes}
        self._works = [self._work(numbers, *members.values()) for numbers, members in groups.values()]

    def at(self, sizes: Sizes | None) -> list[Line]:
        """A size that depends on the data is written as the most that it can be."""
        if sizes is not None:
            sizes = {**sizes, **{s: evaluate(most, sizes) for s, most in self._most.items()}}
        spell = replace(self._speller, sizes=sizes)
        return [self._line(work, spell) for work in self._works]

    def _work(self, kernels: list[int], head: Node, *fused: Node) -> _Work:
        if isinstance(head.operation, Convolution):
            algorithm = "winograd" if head.result in self._by_winograd else "direct"
            head = head._replace(operation=changed(head.operation, algorithm=algorithm))
        work = _Work(head, kernels, [])
        for node in fused:
            if longer := self._followed(work.node, node):
                work.node = longer
            else:
                work.others.append(node.operation.labels[0].replace(" ", "_"))
        return work

    def _followed(self, first: Node, then: Node) -> Node | None:
        """One node that does the work of both."""
        op, step = first.operation, then.operation

        def is_link(operand: object) -> bool:
            return isinstance(operand, Value) and self._aliases.base(operand) is self._aliases.base(first.result)

        is_closed = op.dst_scale is not None or isinstance(op, _COPIES)  # to post-ops
        if is_closed or step.dropout or then.result.shape != first.result.shape:
            return None
        steps: list[PostOp] = []
        scaling = step.dst_scale, step.dst_zero_point, step.dst_group
        if isinstance(step, Eltwise) and is_link(step.src):
            steps.append(PostEltwise(step.algorithm, step.alpha, step.beta))
        elif isinstance(step, Binary) and (is_link(step.a) or (is_link(step.b) and step.algorithm in _COMMUTING)):
            steps.append(PostBinary(step.b if is_link(step.a) else step.a, step.algorithm))
        elif isinstance(step, Prelu) and is_link(step.src):
            steps.append(PostPrelu(step.weights))
        elif isinstance(step, Quantize) and is_link(step.src):
            scaling = step.scale, step.zero_point, step.group
        elif not (isinstance(step, Reorder | ViewOperation) and is_link(step.src)):
            return None
        fields = dict(zip(("dst_scale", "dst_zero_point", "dst_group"), scaling))
        return first._replace(operation=changed(op, post=(*op.post, *steps, *step.post), **fields), result=then.result)

    def _line(self, work: _Work, spell: Speller) -> Line:
        node, op, infos = work.node, work.node.operation, [self._infos[number] for number in work.kernels]
        found, rank = primitive(op, node, spell), len(node.result.shape)
        scaled = dict(found.scaled)
        if op.dst_scale is not None and found.kind != "rnn":  # oneDNN's has its types alone say so
            scaled["dst"] = Quantized(node.result, op.dst_scale, op.dst_zero_point, group=op.dst_group)
        ordered = {name: scaled[name] for name in sorted(scaled, key=lambda name: name[0] == "w")}
        attributes = [*_modes(op), *quantization(ordered, len(found.axes) or rank, found.masks)]
        if op.post:
            steps = (spell.post_op(step, rank, found.axes or range(rank)) for step in op.post)
            attributes.append("attr-post-ops:" + "+".join(steps))
        if op.dropout:
            mask = op.dropout.mask and spell.desc(op.dropout.mask).layout
            attributes.append(f"attr-dropout:{mask or 'undef'}:s64:1:0")
        kernels = "+".join(dict.fromkeys(info.name for info in infos))
        implementation = ":".join([f"tw_{kernels}", infos[0].isa, *["+".join(work.others)] * bool(work.others)])
        fields = implementation, found.propagation, " ".join(found.tensors), " ".join(attributes), found.auxiliary
        return Line(found.kind, (*fields, found.problem), work.kernels)


def _rank(node: Node) -> tuple[bool, ...]:
    """A kernel's line is that of its main operation, the least by this key. A gradient beats what it recomputes."""
    op = node.operation
    return isinstance(op, _COPIES) or not op.operands, isinstance(op, Pointwise), not op.name.endswith("backward")


def _modes(op: Operation) -> list[str]:
    fpmath = [f"attr-fpmath:{op.fpmath}"] if op.fpmath not in (None, "strict") else []
    return fpmath + ["attr-rounding-mode:dst:stochastic"] * (op.seed is not None)
