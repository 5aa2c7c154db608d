"""A deconvolution whose windows tile its result: each source pixel makes one patch, by a single product.

The taps join the output channels in N, which fills the panels that few channels would leave partly empty.
"""

from tilewright.core.desc import Desc
from tilewright.core.dims import evaluate, product
from tilewright.core.dtypes import F32
from tilewright.kernels.formula import accumulator, loop, reindex
from tilewright.kernels.plan import Contract, Dot, Reduction
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.conv.direct import Convolution
from tilewright.primitives.windows.window import has_channels_last, read_channels_last


def pays(op: Convolution, plan: Lowering, dst: View) -> bool:
    if not all(isinstance(x, Value) and x.dtype is plan.real is F32 for x in (op.src, op.weights)):
        return False
    taps, outputs = op.weights.shape[2:], evaluate(op.weights.shape[1])
    is_plain = op.groups == 1 and set(op.dilation) == {1} and not any(before != 0 for before, _ in op.padding)
    is_tiled = taps == op.stride and dst.shape[2:] == tuple(n * step for n, step in zip(op.spatial, taps))
    if not (is_plain and is_tiled and has_channels_last(dst)) or product(taps) == 1 or 0 in op.weights.shape:
        return False
    is_native = not plan.target_info.reads_any_stride and plan.float_dot(op.fpmath, op.src).a is F32
    return is_native and outputs % plan.target_info.width(F32, outputs) != 0


def spread(op: Convolution, plan: Lowering, dst: View) -> None:
    (inputs, outputs, *taps), rank = op.weights.shape, len(op.spatial)
    pixels, patch, n, k = (dst.shape[0], *op.spatial), (*taps, outputs), loop(rank + 1), loop(rank + 2)

    by_tap = plan.read_at(op.weights, [loop(0), loop(rank + 1), *map(loop, range(1, rank + 1))])
    weights = plan.stash(by_tap, (inputs, *patch), F32, along=range(rank + 2))
    b = element_at(View(weights.buffer, Desc.dense((inputs, product(patch)), F32)), [k, n])
    [a] = reindex([read_channels_last(plan, op.src)], [loop(0), k, *map(loop, range(1, rank + 1))])
    sums = View.new(Desc.dense((*pixels, product(patch)), F32))
    products, stores = (Reduction.of_products(Dot(F32, F32, F32), a, b),), (sums.write(accumulator(F32)),)
    plan.add(Contract(sizes=(*sums.shape, inputs), batches=0, reduced=1, reductions=products, stores=stores))

    # The loops are now: image, source pixel, tap, output channel.
    sums, channel = View(sums.buffer, Desc.dense((*pixels, *patch), F32)), loop(2 * rank + 1)
    value = sums.read() if op.bias is None else sums.read() + plan.read_at(op.bias, [channel]).to(F32)
    at = [loop(0), channel, *(loop(1 + axis) * taps[axis] + loop(1 + rank + axis) for axis in range(rank))]
    plan.add_map(sums.shape, *op.finish_at(plan, dst, value, at))
