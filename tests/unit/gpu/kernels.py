"""Kernels as the GPU engine gets them, for targets that are only described."""

import functools

import tilewright as tw
from tests.unit.primitives.plans import graph_of
from tilewright.compiler.lower import lower
from tilewright.gpu.target import Target

H100 = Target("cuda", 90, warp_size=32, processors=132, shared_bytes=232448)
A100 = Target("cuda", 80, warp_size=32, processors=108, shared_bytes=166912)
MI300 = Target("hip", "gfx942", warp_size=64, processors=304, shared_bytes=65536)


def kernel_of(name, function, *descs, target=H100):
    return next(k for k in lower(graph_of(function, *descs), target.target_info).kernels if k.name == name)


def matmul(m, n, k, dtype="bf16", target=H100):
    return kernel_of("contract", tw.matmul, tw.Desc((m, k), dtype), tw.Desc((k, n), dtype, "ba"), target=target)


def attention(queries, keys, head_dim=128, dtype="bf16", **keywords):
    descs = (tw.Desc((1, heads, count, head_dim), dtype) for heads, count in ((8, queries), (2, keys), (2, keys)))
    return kernel_of("attention", functools.partial(tw.attention, **keywords), *descs)
