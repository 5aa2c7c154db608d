"""Recurrent networks in inference: the problems, and both sides of their races."""

import functools
from dataclasses import dataclass

import numpy as np

import tilewright as tw
from benchmarks.backends import dnnl
from benchmarks.backends.onednn import ctypes_cost
from benchmarks.harness.timing import Side
from benchmarks.problems.passes import Arrays
from benchmarks.problems.tensors import Tensor

ARGUMENTS = {name: dnnl.ARGUMENTS[name] for name in ("src", "weights_layer", "weights_iter", "bias")}


@dataclass(frozen=True)
class Recurrence:
    """One layer in one direction, from a state of zeros."""

    cell: str
    batch: int
    steps: int = 50
    width: int = 512

    arithmetic, tolerance, rotates = "f32", 1e-4, False

    @property
    def name(self) -> str:
        return f"{self.cell} {self.steps}x{self.batch}x{self.width}"

    @property
    def tensors(self) -> dict[str, Tensor]:
        gates = {"lstm": 4, "gru": 3}[self.cell]
        weights = Tensor((1, 1, self.width, gates, self.width))
        src, bias = Tensor((self.steps, self.batch, self.width)), Tensor((1, 1, gates, self.width))
        return dict(zip(ARGUMENTS, (src, weights, weights, bias)))

    @property
    def flops(self) -> int:
        return 4 * self.steps * self.batch * int(np.prod(self.tensors["weights_iter"].shape))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values()) + self.tensors["src"].nbytes

    def operands(self) -> Arrays:
        rng, scales = np.random.default_rng(0), (1, self.width**-0.5, self.width**-0.5, 0.25)
        return {name: tensor.random(rng, scale).values for (name, tensor), scale in zip(self.tensors.items(), scales)}


PROBLEMS = [Recurrence(cell, batch) for cell in ("lstm", "gru") for batch in (1, 32)]


def our_side(problem: Recurrence, operands: Arrays) -> Side:
    src, *weights = operands.values()
    program, out = tw.compile(lambda src: tw.rnn(src, problem.cell, *weights)[0], src), problem.tensors["src"].zeros()
    return Side("tilewright", functools.partial(program, src, out=out), lambda: out)


def onednn_side(problem: Recurrence, operands: Arrays) -> Side:
    src, bias = (dnnl.array_desc(operands[name]) for name in ("src", "bias"))
    weights = dnnl.any_desc(operands["weights_iter"].shape, "f32")
    states, extras = ([None] * 2, [None] * 2) if problem.cell == "lstm" else ([None], [])
    descs = src, *states, weights, weights, *extras, bias, src, *states
    settings = dnnl.ENGINE, dnnl.FORWARD_INFERENCE, dnnl.CONSTANTS["unidirectional_left2right"]
    primitive = dnnl.Primitive(f"{problem.cell}_forward", *settings, *descs, 0, None)
    memories = {n: dnnl.Memory.of(operands[name]).copy_to(primitive.allocate(n)) for name, n in ARGUMENTS.items()}
    out = problem.tensors["src"].zeros()
    call = primitive.bind(memories | {dnnl.DST: dnnl.Memory.of(out)})
    return Side(primitive.implementation, call, lambda: out, overhead=ctypes_cost())
