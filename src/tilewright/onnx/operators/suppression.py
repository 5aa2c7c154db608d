"""Non-maximum suppression."""

import numpy as np

import tilewright as tw
from tilewright.api.submit import submit
from tilewright.onnx.node import Node, operator
from tilewright.onnx.values import INT64, Tensor
from tilewright.ops.numpy.operands import traced
from tilewright.ops.numpy.taking import unraveled
from tilewright.ops.shapes import flattened
from tilewright.primitives.serial.compaction import Compaction
from tilewright.primitives.serial.suppression import Suppression


@operator("NonMaxSuppression")
def _suppress(node: Node) -> Tensor:
    a, b = node[0][:, None, :, :2], node[0][:, None, :, 2:]
    is_centred = node.choice("center_point_box", {0: False, 1: True})
    corners = (a - b / 2, a + b / 2) if is_centred else (np.minimum(a, b), np.maximum(a, b))
    most, overlap = (traced(node[place] if node.has(place) else 0) for place in (2, 3))
    operation = Suppression(tw.concat(corners, -1), node[1], overlap, node.optional(4), np.maximum(most, 0), 2)
    padded, counts = submit(operation, {})
    if node.has(2) and (known := node.constant(2)) is not None:
        padded = padded[..., : max(int(known), 0)]
    filled, total = submit(Compaction(flattened(tw.iota(padded.shape, 2) < counts[..., None])), {})
    batch, kind, rank = unraveled(filled[: node.scope.size(total)], padded.shape)
    return Tensor(np.stack([batch, kind, padded[batch, kind, rank]], 1), INT64)
