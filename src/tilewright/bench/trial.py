"""A primitive's problem, its data, and the reference engine's answer."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import reference
from tilewright.bench import check, operands
from tilewright.bench.check import Finding
from tilewright.bench.computation import Computation
from tilewright.bench.data import Array
from tilewright.bench.problem import FailProblem
from tilewright.compiler.tracing import tracer


class PrimitiveTrial:
    """A computation and its data, which depends on nothing but the problem."""

    def __init__(self, computation: Computation, engine: str) -> None:
        self.computation, self.engine, self.rng = computation, engine, np.random.default_rng(0)
        self.values = cache(lambda name: computation.tensors[name].values(self.rng))  # mode I makes little or none
        self.operations, tensors = computation.case.operations, computation.tensors.items()
        if (problem := computation.problem)["mode"] != "I":
            everything = {"dst": computation.case.dst} | computation.tensors
            operands.require_room(everything.values(), checked=problem.is_checked)
        self._has_empty_input = any(0 in tensor.shape for tensor in computation.case.inputs.values())  # zeros are right
        # Numbers and sparse arrays have no Desc, and stand for themselves.
        self.inputs = [self._argument(name) if t.host or t.encoding else t.desc(symbolic=True) for name, t in tensors]

    def compile(self) -> tw.Program:
        return tw.compile(self.computation, *self.inputs, engine=self.engine)

    def bind(self, program: tw.Program) -> tuple[Callable[[], Any], dict[str, Any]]:
        computation, given = self.computation, {}
        for (name, tensor), desc in zip(computation.tensors.items(), program.inputs):
            if tensor.host or tensor.encoding:
                given[name] = self._argument(name) if tensor.host else self._moved(self.values(name))
            else:
                is_read = name != "dst" or computation.reads_dst
                given[name] = self._placed(self.values(name), desc if tensor.any_layout else tensor.desc(), is_read)
        written, arguments = {name: given[name] for name in computation.written}, map(operands.argument, given.values())
        if computation.out:
            return partial(program, *arguments), written | {"dst": given[computation.out]}
        dst = self._placed(computation.case.dst.values(np.random.default_rng(1)), program.outputs[0], is_read=False)
        return partial(program, *arguments, out=operands.argument(dst)), written | {"dst": dst}

    def traffic(self, program: tw.Program) -> tuple[int, int]:
        computation = self.computation
        sizes = {name: tensor.nbytes for name, tensor in ({"dst": computation.case.dst} | computation.tensors).items()}
        results = {"dst", *computation.written}
        read = sizes.keys() - results | ({"dst"} if computation.reads_dst else set())
        return sum(sizes[name] for name in read), sum(sizes[name] for name in results)

    def check(self, results: Mapping[str, Any]) -> Iterator[Finding]:
        computation, reference = self.computation, self.reference()
        for name, result in results.items():
            declared = computation.case.dst if name == "dst" else computation.tensors[name]
            got, expected = operands.on_host(result).astype(np.float64), reference[name]
            tolerance = computation.tolerance(name)
            if not got.shape == expected.shape == declared.shape:
                raise FailProblem(
                    f"{name}: expected shape {declared.shape}, got {got.shape}, reference {expected.shape}"
                )
            differs = partial(check.mismatches, got, dtype=declared.dtype, tolerance=tolerance)
            wrong = differs(expected, unrounded=partial(self.unrounded, name))
            if wrong.any() and computation.has_steps and (error := tolerance.relative):
                for nudge in -error, error:
                    wrong &= differs(self.reference(nudge=nudge)[name], unrounded=partial(self.unrounded, name, nudge))
            is_mistrusted = name == "dst" and not self._has_empty_input and check.mistrusted(expected, tolerance)
            yield Finding(name, got, expected, wrong, f"{np.mean(expected == 0):.0%} zeros" if is_mistrusted else "")
            if count := operands.wrong_bytes(result):
                raise FailProblem(f"{name}: {count} wrong bytes in the padding, or between the strides")

    def reference(self, *, rounded: bool = True, nudge: float = 0) -> dict[str, Array]:
        """Straight from the trace, so that no pass or lowering has a part in it."""
        values, out = {name: self._argument(name) for name in self.computation.tensors}, self.computation.out
        written = {name: values[name].copy() for name in self.computation.written}
        if out:
            values[out] = values[out].copy() if rounded else values[out].astype(np.float64)
        arguments = [*(values | written).values()]
        traced = tracer.trace(partial(self.computation, dtype=None if rounded else "f64", nudge=nudge), arguments)
        (dst,) = reference.run(traced.graph, [*map(np.asarray, traced.flat_inputs(arguments))], {})
        return {name: result.astype(np.float64) for name, result in (written | {"dst": dst}).items()}

    def unrounded(self, name: str, nudge: float = 0) -> Array:
        return self.reference(rounded=False, nudge=nudge)[name]

    def _argument(self, name: str) -> Any:
        return self.values(name).item() if self.computation.tensors[name].host else self.values(name)

    def _placed(self, values: Array, desc: tw.Desc, is_read: bool) -> Any:
        """A result starts out filled, and with junk in its padding, so that whatever is left unwritten shows."""
        if not is_read and desc.padded_shape != desc.shape:
            return self._moved(operands.junk(desc), desc)
        return self._moved(operands.laid_out(values, desc), desc)

    def _moved(self, data: Any, desc: tw.Desc | None = None) -> Any:
        return data if self.engine == "cpu" else tw.reorder(data, desc, engine=self.engine)
