"""Each op as the oneDNN primitive that does its work."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.compiler.verbose.tensors import Speller, mask_of, type_name, widened, with_axes
from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.quantized import Quantized
from tilewright.core.sparse import Sparse
from tilewright.core.tree import leaves
from tilewright.primitives.attention.attention import Attention, AttentionGradient
from tilewright.primitives.base.graph import Node, Operand, Value, stored
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.conv.backward_weights import ConvWeights
from tilewright.primitives.conv.conv import Conv, Deconv
from tilewright.primitives.elementwise.eltwise import Binary, BinaryBackward, Eltwise, EltwiseBackward, Prelu, Select
from tilewright.primitives.elementwise.quantize import Dequantize, Quantize
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.elementwise.sum import Sum
from tilewright.primitives.matmul.matmul import GroupedMatmul, InnerProduct, Matmul
from tilewright.primitives.matmul.sparse import SparseMatmul
from tilewright.primitives.movement.concat import Concat
from tilewright.primitives.movement.shuffle import Shuffle
from tilewright.primitives.movement.views import ViewOperation
from tilewright.primitives.reductions.lrn import Lrn, LrnGradient
from tilewright.primitives.reductions.norm import Norm
from tilewright.primitives.reductions.norm_gradient import NormGradient
from tilewright.primitives.reductions.reduce import ReduceOp
from tilewright.primitives.reductions.softmax import Softmax, SoftmaxGradient
from tilewright.primitives.rnn.rnn import Rnn, RnnBackward
from tilewright.primitives.windows.pool import Pool, PoolBackward
from tilewright.primitives.windows.resample import Resample, ResampleBackward
from tilewright.primitives.windows.window import Sliding

INFERENCE, TRAINING, DATA = "forward_inference", "forward_training", "backward_data"


@dataclass(frozen=True)
class Primitive:
    kind: str
    propagation: str
    tensors: Sequence[str]
    auxiliary: str
    problem: str
    scaled: Mapping[str, Any] = field(default_factory=dict)  # the operands that may be Quantized, by oneDNN's names
    masks: Mapping[str, int] = field(default_factory=dict)
    axes: Sequence[int | None] = ()  # of the result, where oneDNN's has more


@functools.singledispatch
def primitive(op: Operation, node: Node, spell: Speller) -> Primitive:
    """What oneDNN has no primitive for keeps its own name."""
    operands = [value for name in op.operands for value in leaves(getattr(op, name)).values()]
    tensors = [*(spell.tensor("src", value) for value in operands), spell.tensor("dst", node.result)]
    problem = spell.dims(*(value.shape for value in operands or [node.result]))
    return Primitive(op.name.replace(" ", "_"), "undef", tensors, "", problem)


def _forward(node: Node, spell: Speller) -> str:
    return TRAINING if any(extra in spell.read for extra in node.extras) else INFERENCE


def _window(op: Sliding, spell: Speller, src: Shape, dst: Shape, taps: Shape) -> list[str]:
    dilation, before = [step - 1 for step in op.dilation], [pair[0] for pair in op.padding]
    return spell.axes(i=src[2:], o=dst[2:], k=taps, s=op.stride, d=dilation, p=before)


@primitive.register
def _convolution(op: Conv | Deconv | ConvWeights, node: Node, spell: Speller) -> Primitive:
    src, dst, bias = op.src, node.result, getattr(op, "bias", None)
    kind, propagation, weights = "convolution", INFERENCE, getattr(op, "weights", dst)
    if isinstance(op, ConvWeights):
        propagation, dst = "backward_weights", stored(op.diff)
    elif isinstance(op, Deconv) and op.size is not None:
        propagation, src, dst = DATA, dst, stored(src)
    elif isinstance(op, Deconv):
        kind = "deconvolution"
    grouped = _grouped(spell.desc(weights), op.groups, kind == "deconvolution")
    tensors = [spell.tensor("src", src), spell.tensor("wei", weights, grouped)]
    tensors += spell.tensor("bia", bias), spell.tensor("dst", dst)
    head = f"g{op.groups}" * (op.groups > 1) + spell.keys(mb=src.shape[0], _ic=src.shape[1], oc=dst.shape[1])
    problem = "_".join([head, *_window(op, spell, src.shape, dst.shape, weights.shape[2:])])
    scaled, masks = {"src0": src, "wei": weights}, {"wei": 3 if op.groups > 1 else 1}
    auxiliary = f"alg:{kind}_{getattr(op, 'algorithm', 'direct')}"
    return Primitive(kind, propagation, tensors, auxiliary, problem, scaled, masks)


def _grouped(desc: Desc, groups: int, is_transposed: bool) -> Desc:
    """oneDNN's weights have an axis for the groups, and the outputs before the inputs."""
    if groups > 1:
        each, blocks = desc.shape[0] // groups, tuple((axis + 1, size) for axis, size in desc.blocks)
        shape = groups, each, *desc.shape[1:]
        if any(axis == 0 for axis, _ in desc.blocks):  # a block across groups, which no tag spells
            desc = Desc.dense(shape, desc.dtype)
        else:
            desc = Desc.of(shape, desc.dtype, (desc.strides[0] * each, *desc.strides), blocks)
    first = int(groups > 1)
    return desc.permuted([*range(first), first + 1, first, *range(first + 2, desc.ndim)]) if is_transposed else desc


@primitive.register
def _inner_product(op: InnerProduct, node: Node, spell: Speller) -> Primitive:
    operands = {"src": op.src, "wei": op.weights, "bia": op.bias, "dst": node.result}
    tensors = [spell.tensor(*pair) for pair in operands.items()]
    problem = spell.image(op.src.shape) + spell.keys(oc=op.weights.shape[0])
    return Primitive("inner_product", INFERENCE, tensors, "", problem, {"src0": op.src, "wei": op.weights}, {"wei": 1})


@primitive.register
def _matmul(op: Matmul | SparseMatmul, node: Node, spell: Speller) -> Primitive:
    a, b, dst = op.src, op.weights, spell.desc(node.result)
    rank, has_rows, has_columns = max(len(a.shape), len(b.shape), 2), len(a.shape) > 1, len(b.shape) > 1
    shapes = [(*[1] * (rank - len(shape)), *shape) for shape in (a.shape, (*b.shape, *[1] * (not has_columns)))]

    def operand(name: str, x: Any, is_column: bool = False) -> str:
        if isinstance(x, Sparse):
            return f"{name}:{type_name(stored(x.values).dtype)}::sparse:{x.format}::f0"
        return spell.tensor(name, x, with_axes(spell.desc(x), [0, None]) if is_column else None, rank)

    axes: list[int | None] = [*range(dst.ndim), *[None] * (not has_columns)]
    if not has_rows:
        axes.insert(-1, None)
    tensors = [operand("src", a), operand("wei", b, not has_columns)]
    if op.bias is not None:
        tensors.append(f"{operand('bia', op.bias)}_mask{mask_of(op.bias.shape, rank - (not has_columns))}")
    tensors.append(spell.tensor("dst", node.result, with_axes(dst, axes)))
    return Primitive("matmul", "undef", tensors, "", spell.dims(*shapes), {"src0": a, "wei": b}, axes=axes)


@primitive.register
def _grouped_matmul(op: GroupedMatmul, node: Node, spell: Speller) -> Primitive:
    tensors = spell.tensors(wei=op.weights, bia=op.bias, dst=node.result)
    tensors.insert(0, f"src:{type_name(stored(op.src).dtype)}::sparse:grouped::f0")
    auxiliary = f"groups:{spell.size(op.group_ends.shape[0])}"
    return Primitive("matmul", "undef", tensors, auxiliary, spell.dims(op.src.shape, op.weights.shape))


@primitive.register
def _pooling(op: Pool, node: Node, spell: Speller) -> Primitive:
    src, dst = (node.result, op.diff_dst) if isinstance(op, PoolBackward) else (op.src, node.result)
    propagation = DATA if isinstance(op, PoolBackward) else _forward(node, spell)
    problem = "_".join([spell.image(src.shape[:2]), *_window(op, spell, src.shape, dst.shape, op.kernel)])
    return Primitive("pooling", propagation, spell.tensors(src=src, dst=dst), f"alg:pooling_{op.algorithm}", problem)


@primitive.register
def _resampling(op: Resample, node: Node, spell: Speller) -> Primitive:
    src, dst = (node.result, op.diff_dst) if isinstance(op, ResampleBackward) else (op.src, node.result)
    problem = "_".join([spell.image(src.shape[:2]), *spell.axes(i=src.shape[2:], o=dst.shape[2:])])
    propagation, tensors = DATA if isinstance(op, ResampleBackward) else INFERENCE, spell.tensors(src=src, dst=dst)
    return Primitive("resampling", propagation, tensors, f"alg:resampling_{op.algorithm}", problem)


@primitive.register
def _eltwise(op: Eltwise | EltwiseBackward, node: Node, spell: Speller) -> Primitive:
    if isinstance(op, Eltwise):
        propagation, suffix, tensors = INFERENCE, "", spell.tensors(data=op.src)
    else:
        propagation, suffix = DATA, "_use_dst_for_bwd" * op.from_result
        tensors = spell.tensors(data=op.at, diff=node.result)
    auxiliary = f"alg:eltwise_{op.algorithm}{suffix} alpha:{op.alpha:g} beta:{op.beta:g}"
    return Primitive("eltwise", propagation, tensors, auxiliary, spell.dims(node.result.shape))


@primitive.register
def _binary(op: Binary | Select, node: Node, spell: Speller) -> Primitive:
    rank, operands = max(len(node.result.shape), 1), [getattr(op, name) for name in op.operands]
    tensors = [*(spell.tensor("src", x, rank=rank) for x in operands), spell.tensor("dst", node.result)]
    problem = spell.dims(*(widened(spell.desc(x), rank).shape for x in operands))
    auxiliary = f"alg:binary_{getattr(op, 'algorithm', 'select')}"
    return Primitive("binary", "undef", tensors, auxiliary, problem, {"src0": op.a, "src1": op.b})


@primitive.register
def _prelu(op: Prelu, node: Node, spell: Speller) -> Primitive:
    rank = len(shape := node.result.shape)
    problem = spell.dims(shape, widened(spell.desc(op.weights), rank).shape)
    return Primitive("prelu", INFERENCE, spell.tensors(max(rank, 1), data=op.src, wei=op.weights), "", problem)


@primitive.register
def _gradient_of_two(op: BinaryBackward, node: Node, spell: Speller) -> Primitive:
    if op.rule != "prelu src":
        return primitive.dispatch(Operation)(op, node, spell)
    forward = _prelu(Prelu(op.own, op.other), node, spell)
    return replace(forward, propagation="backward", tensors=[*forward.tensors, spell.tensor("diff", node.result)])


@primitive.register
def _reorder(op: Reorder | Quantize | Dequantize | ViewOperation, node: Node, spell: Speller) -> Primitive:
    src: Operand = getattr(op, op.operands[0])
    scaled: dict[str, Any] = {"src0": src}
    if isinstance(op, Quantize):
        scaled["dst"] = Quantized(node.result, op.scale, op.zero_point, group=op.group)
    dst = spell.desc(node.result)
    seen = spell.desc(src) if src.shape == node.result.shape else Desc.dense(dst.shape, stored(src).dtype)
    tensors = [spell.tensor("src", src, seen), spell.tensor("dst", node.result)]
    return Primitive("reorder", "undef", tensors, "", spell.dims(node.result.shape), scaled)


@primitive.register
def _softmax(op: Softmax | SoftmaxGradient, node: Node, spell: Speller) -> Primitive:
    if isinstance(op, Softmax):
        propagation, tensors = INFERENCE, spell.tensors(src=op.src, dst=node.result)
    else:
        propagation, tensors = DATA, spell.tensors(src=node.result, dst=op.dst, diff_dst=op.diff)
    algorithm = "log" if op.log else "accurate" + "_inf_as_zero" * getattr(op, "inf_as_zero", False)
    auxiliary = f"alg:softmax_{algorithm} axis:{op.axis}"
    return Primitive("softmax", propagation, tensors, auxiliary, spell.dims(node.result.shape))


@primitive.register
def _reduction(op: ReduceOp, node: Node, spell: Speller) -> Primitive:
    shape = tuple(1 if axis in op.axis else size for axis, size in enumerate(op.src.shape))
    dst = Desc.dense(shape, node.result.dtype, spell.desc(op.src).order)
    tensors = [spell.tensor("src", op.src), spell.tensor("dst", node.result, None if op.keepdims else dst)]
    auxiliary = f"alg:reduction_{op.algorithm} p:{op.p:g} eps:{op.eps:g}"
    return Primitive("reduction", "undef", tensors, auxiliary, spell.dims(op.src.shape, shape))


@primitive.register
def _normalization(op: Norm | NormGradient, node: Node, spell: Speller) -> Primitive:
    shift: Any
    is_given: object
    if isinstance(op, Norm):
        propagation, dst, diff, shift, is_given = _forward(node, spell), node.result, None, op.shift, op.variance
    else:
        wanted = [extra in spell.read for extra in node.extras[:2]]
        propagation, dst, diff = "backward" if any(wanted) else DATA, op.diff, node.result
        shift, is_given = node.extras[1] if wanted[1] else None, op.is_given or None
    present = zip("GCHM", (is_given, op.scale, shift, op.kind == "rms" or None))
    flags, shape = "flags:" + "".join(letter for letter, part in present if part is not None), op.src.shape
    if op.kind == "batch":
        tensors, problem = spell.tensors(data=op.src, diff=diff), spell.image(shape)
    elif op.kind == "group":
        tensors, problem = spell.tensors(src=op.src, dst=dst, diff_src=diff), f"g{op.groups}{spell.image(shape)}"
    else:
        stats: Operand = op.variance or node.extras[-1]
        tensors = spell.tensors(2, src=op.src, dst=dst)
        tensors += spell.tensors(stats=stats, scale=op.scale, shift=shift) + spell.tensors(2, diff_src=diff)
        problem = spell.dims((1,) * (2 - len(shape)) + shape)
    return Primitive(f"{op.kind.replace('rms', 'layer')}_normalization", propagation, tensors, flags, problem)


@primitive.register
def _lrn(op: Lrn, node: Node, spell: Speller) -> Primitive:
    diff = node.result if isinstance(op, LrnGradient) else None
    auxiliary = "alg:lrn_across_channels" if op.across_channels else "alg:lrn_within_channel"
    problem = f"{spell.image(op.src.shape)}ls{op.size}beta{op.beta:g}"
    return Primitive("lrn", DATA if diff else INFERENCE, spell.tensors(data=op.src, diff=diff), auxiliary, problem)


@primitive.register
def _shuffle(op: Shuffle, node: Node, spell: Speller) -> Primitive:
    auxiliary = f"axis:{op.axis} group:{spell.size(op.src.shape[op.axis] // op.groups)}"
    propagation = DATA if op.inverse else INFERENCE
    return Primitive("shuffle", propagation, spell.tensors(data=op.src), auxiliary, spell.dims(op.src.shape))


@primitive.register
def _joining(op: Concat | Sum, node: Node, spell: Speller) -> Primitive:
    rank = max(len(node.result.shape), 1)
    tensors = [*(spell.tensor("src", src, rank=rank) for src in op.srcs), spell.tensor("dst", node.result)]
    if isinstance(op, Sum):
        return Primitive("sum", "undef", tensors, "", spell.dims(node.result.shape))
    scaled = {f"msrc{number}": src for number, src in enumerate(op.srcs)}
    return Primitive("concat", "undef", tensors, f"axis:{op.axis}", spell.dims(*(x.shape for x in op.srcs)), scaled)


@primitive.register
def _rnn(op: Rnn, node: Node, spell: Speller) -> Primitive:
    dst: Value = node.result
    propagation, last = INFERENCE, node.extras[0]
    if isinstance(op, RnnBackward):
        propagation, dst, last = "backward", op.diff or dst, op.diff_hidden or dst
    tensors = spell.tensors(src_layer=op.src, src_iter=next(iter(op.state), None))
    tensors += spell.tensors(wei_layer=op.weights_layer, wei_iter=op.weights_iter, wei_peephole=op.peephole)
    tensors += spell.tensors(wei_proj=op.projection, bias=op.bias, dst_layer=dst, dst_iter=last)
    cell = op.cell if op.cell.startswith("lbr") else f"vanilla_{op.cell.replace('vanilla', 'rnn')}"
    direction = ("bi" if op.direction in ("concat", "sum") else "uni") + f"directional_{op.direction}"
    activation = f"eltwise_{op.activation}" if op.cell == "vanilla" else "undef"
    n = op.sizes
    problem = spell.keys(l=n.layers, t=n.steps, mb=n.batch)
    problem += spell.keys(sic=n.recurrent, slc=n.channels, dhc=n.hidden, dic=n.outputs)
    auxiliary = f"alg:{cell} direction:{direction} activation:{activation} flags:{'O' * (propagation == 'backward')}"
    return Primitive("rnn", propagation, tensors, auxiliary, problem)


@primitive.register
def _sdpa(op: Attention | AttentionGradient, node: Node, spell: Speller) -> Primitive:
    rank = len(op.key.shape)
    key = spell.desc(op.key).permuted([*range(rank - 2), rank - 1, rank - 2])
    tensors = [spell.tensor("query", op.query), spell.tensor("key", op.key, key)]
    tensors += spell.tensors(val=op.value, msk=op.mask, dst=node.result)
    auxiliary = "alg:softmax_accurate" + "_inf_as_zero" * getattr(op, "inf_as_zero", True)
    auxiliary += f" msk:causal:{'top_left' if op.causal is True else op.causal}" if op.causal else ""
    shape = *op.key.shape[:-2], *op.key.shape[:-3:-1]
    problem = spell.dims(op.query.shape, shape, op.value.shape)
    propagation = "undef" if isinstance(op, Attention) else "backward"
    return Primitive("sdpa", propagation, tensors, auxiliary, problem, {"key": op.key, "val": op.value})
