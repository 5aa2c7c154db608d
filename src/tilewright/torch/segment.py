"""Nodes that run as one Program. It is compiled at the first call, for the layouts that come."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright import Desc, Program, compile, reorder
from tilewright.core.dims import Symbol, is_static, variable
from tilewright.core.dtypes import as_dtype
from tilewright.torch import report
from tilewright.torch.sizes import Sizes, example_of
from tilewright.torch.team import on_torch_threads
from tilewright.torch.translation import translate
from tilewright.torch.weights import PrepackedPrograms, as_constant


@dataclass(eq=False)
class Segment:
    nodes: Sequence[Node]
    inputs: Sequence[Node]
    weights: Sequence[Node]
    symbols: Sequence[Symbol]  # only those that no input's axis shows are kept
    outputs: Mapping[Node, bool]  # whether each must have the strides that torch gives it
    sizes: Sizes
    device: torch.device

    def __post_init__(self) -> None:
        tensors = [value for node in self.inputs if isinstance(value := node.meta["val"], torch.Tensor)]
        axes = {dim for tensor in tensors for dim in self.sizes.shape(tensor.shape)}
        # A Program learns its sizes from axes, and answers in tensors if it gets one. Empty ones serve for both.
        self.symbols = [symbol for symbol in self.symbols if variable(symbol) not in axes]
        self._shapes = [(variable(symbol), 0) for symbol in self.symbols] + [(0, 0)] * (not tensors)
        self._programs = PrepackedPrograms()

    def __call__(self, inputs: list[Any], weights: list[torch.Tensor], sizes: list[int]) -> Any:
        start = time.perf_counter()
        inputs += [torch.empty((n, 0), device=self.device) for n, _ in zip((*sizes, 0), self._shapes)]
        with on_torch_threads():
            program = self._programs.find(weights, functools.partial(self._compile, inputs))
            results = program(*inputs)
        report.add_program(program, inputs, time.perf_counter() - start)
        return results

    def _compile(self, given: Sequence[Any], constants: Sequence[torch.Tensor]) -> Program:
        nodes = [*self.inputs, *[None] * len(self._shapes), *self.weights]
        shapes = iter(self._shapes)
        descs = [self._desc(node, item) if node else Desc(next(shapes), item.dtype) for node, item in zip(nodes, given)]

        def function(*traced: Any) -> list[Any]:
            values = {node: item for node, item in zip(nodes, (*traced, *map(as_constant, constants))) if node}
            translate(self.nodes, values, self.sizes, self.outputs)
            return [_as_in_torch(values[n], n) if is_exact else values[n] for n, is_exact in self.outputs.items()]

        return compile(function, *descs, engine=str(self.device))

    def _desc(self, node: Node, given: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            return given
        shape, example = self.sizes.shape(node.meta["val"].shape), example_of(given)
        if is_static(*shape) and not example.is_dense:
            return given
        return Desc.dense(shape, as_dtype(given.dtype, "torch.compile: input"), example.order)


def _as_in_torch(value: Any, node: Node) -> Any:
    wanted = node.meta["val"]
    return reorder(value, Desc.dense(value.shape, as_dtype(wanted.dtype, "result"), example_of(wanted).order))
