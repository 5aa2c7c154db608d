"""A graph, its data, and how far its results may lie from the reference engine's."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.check import EPSILON, Finding, epsilon
from tilewright.bench.data import Array, is_integer, limits
from tilewright.bench.graph import inputs
from tilewright.bench.graph.rewriting import rewritten
from tilewright.bench.graph.uses import WITH_WEIGHTS, Uses
from tilewright.bench.operands import engine_of, on_host
from tilewright.bench.problem import FailProblem, Problem
from tilewright.core.devices import HOST
from tilewright.core.dtypes import F32
from tilewright.core.memory import is_number
from tilewright.graph import LogicalTensor

_F32_NOISE = 64 * EPSILON
_RARE = 0.01  # the share of results that a rounding inside the graph may throw further off
_FPMATH_TYPES = {"strict": "f32", "tf32": "f16", "f16": "f16", "bf16": "bf16", "any": "bf16"}  # tf32 has f16's digits
_BLOCK = 1 << 16  # elements compared at once, so that the temporaries stay in the cache


class GraphTrial:
    def __init__(self, problem: Problem) -> None:
        self.graph = graph = rewritten(problem)
        self.uses, graph.engine = Uses(graph), engine_of(problem)
        products = ((inputs.terms_of(op), op.outputs[0].shape or ()) for op in graph.ops if op.kind in WITH_WEIGHTS)
        self.operations = sum(2 * k * math.prod(size or 0 for size in shape) for k, shape in products)
        # oneDNN's patterns are never larger than our partitions, so a file's count is a bound.
        count, expected = len(graph.partitions()), problem["expected-n-partitions"]
        if expected and not count <= expected <= len(graph.ops):
            raise FailProblem(f"expected {expected} partitions, got {count}")

    @cached_property
    def values(self) -> dict[int, Any]:
        return inputs.values_for(self.graph)

    def compile(self) -> tw.Program:
        return self.graph.compile()

    def bind(self, program: tw.Program) -> tuple[Callable[[], Any], dict[str, Any]]:
        self.operands = inputs.operands(self.graph, program, self.values)
        outs = tuple(tw.Memory(desc) for desc in program.outputs)
        for out in outs:
            out.buffer[:] = 0x7B  # a large number in every type, so that a value left unwritten shows
        operands = self.operands
        if (engine := self.graph.engine) != HOST:
            operands = [x if is_number(x) else tw.reorder(x, engine=engine) for x in operands]
            outs = tuple(tw.reorder(out, engine=engine) for out in outs)
        results = {f"tensor {tensor.id}": out for tensor, out in zip(self.graph.outputs, outs)}
        return partial(program, *operands, out=outs[0] if len(outs) == 1 else outs), results

    def traffic(self, program: tw.Program) -> tuple[int, int]:
        return sum(desc.nbytes for desc in program.inputs), sum(desc.nbytes for desc in program.outputs)

    def check(self, results: Mapping[str, Any]) -> Iterator[Finding]:
        """Fusion may drop any of the roundings between ops, so there are two references: with all, and with none."""
        rounded, unrounded = self._reference(rounds_inside=True), cache(self._reference)
        for number, ((name, result), tensor) in enumerate(zip(results.items(), self.graph.outputs)):
            finding = partial(self._finding, name, on_host(result), dtype=str(tensor.dtype))
            if (found := finding(rounded[number])).wrong.any() and self._droppable:
                exact = unrounded(rounds_inside=False)[number]
                with np.errstate(invalid="ignore"):  # with some of them dropped, a result lies about this far from both
                    found = finding(exact, slack=_root_mean_square(_sample(exact) - _sample(rounded[number])) * 2)
            yield found

    def _reference(self, rounds_inside: bool) -> list[Array]:
        """Its results stay unrounded, so that ours may be off by only half a step of their type."""
        translation, outputs = self.graph.whole().translation(), self.graph.outputs
        tensors = dict(translation.tensors) | {t.id: replace(t, layout="any", strides=None) for t in outputs}
        wide = [tensor.id for tensor in outputs if self._is_rounded_last(tensor)]
        tensors |= {id: replace(tensors[id], dtype=F32) for id in (*wide, *([] if rounds_inside else self._droppable))}
        found = tw.Program(replace(translation, tensors=tensors).traced(), "reference")(*self.operands)
        return [*map(np.asarray, found if isinstance(found, tuple) else (found,))]

    @cached_property
    def _droppable(self) -> list[int]:
        """The tensors that are rounded on their way from op to op, and not by a cast."""
        inner = (id for id, op in self.uses.makers.items() if self.uses.readers[id] and op.kind != "TypeCast")
        return [id for id in inner if self.graph.tensors[id].dtype in ("bf16", "f16")]

    def _is_rounded_last(self, tensor: LogicalTensor) -> bool:
        return tensor.dtype not in ("bool", "f32", "f64", "s32", "s64") and not self.uses.readers[tensor.id]

    @cached_property
    def _noise(self) -> tuple[float, float]:
        """The relative error that all results may have, and that a rare one may."""
        inner = {str(self.graph.tensors[id].dtype) for id in self.uses.makers if self.uses.readers[id]}
        inner -= {"bool", "s32", "s64"}
        steps = [epsilon(dtype) for dtype in (*inner, _FPMATH_TYPES[self.graph.fpmath]) if dtype in ("bf16", "f16")]
        noise = 2 * max(steps) if steps else _F32_NOISE
        if any(limits(dtype).bits <= 8 for dtype in inner):
            # An error of n steps moves a share n of the quantized values by a whole step: the root of n on average.
            return math.sqrt(noise) / 2, 0.5
        return noise, 8 * noise if steps else noise

    def _finding(self, name: str, got: Array, exact: Array, *, dtype: str, slack: float = 0) -> Finding:
        if dtype in ("bool", "s32", "s64") or not got.size:
            return Finding(name, got, exact, np.asarray(got != exact))
        noise, rare_noise = self._noise
        flat_got, flat_exact = got.reshape(-1), exact.reshape(-1)
        sample = _sample(exact)
        finite = sample[np.isfinite(sample)]
        centre = finite.mean() if is_integer(dtype) and finite.size else 0  # the zero point, nearly
        rms = _root_mean_square(finite - centre)
        beyond, far = np.empty(got.size, bool), np.empty(got.size, bool)
        for start in range(0, got.size, _BLOCK):
            part = slice(start, start + _BLOCK)
            expected = flat_exact[part].astype(np.float64)
            error, size = _error(flat_got[part].astype(np.float64), expected, dtype), abs(expected - centre) + rms
            size = np.where(np.isfinite(size), size, 0)
            beyond[part], far[part] = error > noise * size + slack, error > rare_noise * size + slack
        wrong = far if np.count_nonzero(beyond) <= _RARE * got.size else beyond
        is_flat = len(self.graph.ops) > 1 and finite.size >= 10 and finite.min() == finite.max()
        doubt = "mostly not finite" if 2 * finite.size < sample.size else "all alike" if is_flat else ""
        return Finding(name, got, exact, wrong.reshape(got.shape), doubt)


def _sample(values: Array) -> Array:
    return np.asarray(values.flat[:: values.size // _BLOCK | 1], np.float64)


def _root_mean_square(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return math.sqrt(np.mean(finite**2)) if finite.size else 0


def _error(got: Array, exact: Array, dtype: str) -> Array:
    """Beyond what rounding to `dtype` explains."""
    info = limits(dtype)
    with np.errstate(invalid="ignore"):
        rounding: Any = 0.5
        if not is_integer(dtype):
            binade = np.exp2(np.floor(np.log2(np.clip(abs(exact), float(info.tiny), float(info.max)))))
            rounding = binade * float(info.eps) / 2
        saturated = np.clip(exact, float(info.min), float(info.max))
        is_same = (got == exact) | (np.isnan(got) & np.isnan(exact)) | ((saturated != exact) & (got == exact * np.inf))
        return np.where(is_same, 0, np.nan_to_num(abs(got - saturated) - rounding, nan=np.inf, posinf=np.inf))
