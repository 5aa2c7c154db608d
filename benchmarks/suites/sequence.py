"""ResNet-50's 53 convolutions with bias and ReLU, each reading what an earlier one wrote."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from benchmarks.backends import dnnl, onednn
from benchmarks.harness.timing import Side
from benchmarks.problems import shapes
from benchmarks.problems.products import Conv, Operands

STAGES = (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)  # channels inside a block, blocks, and the first's stride


class Link(NamedTuple):
    layer: Conv
    operands: Operands
    source: int | None  # the link whose result it reads; the stem and the pooled image have their own


def links(batch: int) -> list[Link]:
    found: list[Link] = []

    def add(source: int | None, channels: int, kernel: int, stride: int = 1, shape: tuple[int, ...] = ()) -> int:
        layer = shapes.layer("", shape or found[source].layer.dst.shape, channels, kernel, stride, kernel // 2)
        found.append(Link(layer, layer.operands(), source))
        return len(found) - 1

    add(None, 64, 7, 2, (batch, 3, 224, 224))
    last, pooled = None, (batch, 64, 56, 56)
    for channels, blocks, stride in STAGES:
        for block in range(blocks):
            shape = pooled if last is None else ()
            if block == 0:
                add(last, 4 * channels, 1, stride, shape)
            narrow = add(last, channels, 1, 1, shape)
            last = add(add(narrow, channels, 3, 1 if block else stride), 4 * channels, 1)
    return found


def our_side(links: list[Link]) -> Side:
    """One program, which returns all that no later layer reads."""

    def network(*images: Any) -> list[Any]:
        results, own = [], iter(images)
        for layer, operands, source in links:
            src, arrays = next(own) if source is None else results[source], (operands.weights, operands.bias)
            settings = {"stride": layer.stride, "padding": layer.padding, "post": ["relu"]}
            results.append(tw.conv(src, *(data.values for data in arrays), **settings))
        return [results[number] for number in _ends(links)]

    images = [link.operands.src.values for link in links if link.source is None]
    program = tw.compile(network, *images)
    out = program(*images)
    return Side("tilewright", functools.partial(program, *images, out=out), lambda: _joined(out))


def onednn_side(links: list[Link]) -> Side:
    """Each layer takes its source as it lies. Like ours, results use the buffers of those that have been read."""
    results: list[dnnl.Memory] = []
    calls, last_reads = [], {link.source: number for number, link in enumerate(links)}
    spare: list[np.ndarray] = []
    for number, (layer, operands, source) in enumerate(links):
        primitive = onednn.convolution(layer, operands, None if source is None else results[source].desc)
        given = {dnnl.WEIGHTS: operands.weights, dnnl.BIAS: operands.bias}
        given |= {dnnl.SRC: operands.src} if source is None else {}
        memories = {key: dnnl.Memory.of(data.values).copy_to(primitive.allocate(key)) for key, data in given.items()}
        dst = primitive.allocate(dnnl.DST)
        if fitting := [place for place, buffer in enumerate(spare) if buffer.nbytes == dst.buffer.nbytes]:
            dst = dnnl.Memory(dst.desc, spare.pop(fitting[-1]))
        calls.append(
            primitive.bind({dnnl.DST: dst} | ({} if source is None else {dnnl.SRC: results[source]}) | memories)
        )
        calls[-1].primitive = primitive
        results.append(dst)
        if source is not None and last_reads[source] == number:
            spare.append(results[source].buffer)

    def ends() -> Iterator[np.ndarray]:
        return (results[n].copy_to(dnnl.Memory.of(links[n].layer.dst.zeros())).buffer for n in _ends(links))

    overhead = len(calls) * onednn.ctypes_cost()
    return Side("a primitive each", lambda: [call() for call in calls], lambda: _joined(ends()), overhead=overhead)


def _ends(links: list[Link]) -> list[int]:
    return sorted({*range(len(links))} - {link.source for link in links})


def _joined(results: Any) -> np.ndarray:
    return np.concatenate([result.ravel() / abs(result).max() for result in results])
