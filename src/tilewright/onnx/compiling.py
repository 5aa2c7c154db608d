"""The programs of a model's file: one for every size, or one for each set of feeds."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright.compiler.tracing import tracer
from tilewright.core.arrays import Array
from tilewright.core.errors import printable
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.onnx import reading, translation, values
from tilewright.onnx.arguments import Compiled, Source, Type, carrier
from tilewright.onnx.values import Tensor, Undetermined

MAX_SPECIALISED = 16  # programs for particular feeds that a model keeps


class Compiler:
    def __init__(self, path: Source) -> None:
        self.file = file = reading.read(path)
        translation.check_supported(file)
        self.inputs = {each.name: each for each in file.inputs}
        self.required = [name for name in self.inputs if name not in file.body.constants]
        self._fixed: frozenset[str] = frozenset()  # the inputs whose values decide shapes
        self._specialised: dict[Hashable, Compiled] = {}

    def for_any_size(self) -> Compiled | None:
        shapes, taken = {}, set[str]()
        for each in map(self.inputs.__getitem__, self.required):
            if each.shape is None:
                return None
            shapes[each.name] = [_size(n, f"{each.name}[{axis}]", taken) for axis, n in enumerate(each.shape)]
        is_symbolic = any(isinstance(size, str) for shape in shapes.values() for size in shape)
        with contextlib.suppress(Undetermined, *[tw.InvalidArgument] * is_symbolic):  # `run` reports what is wrong
            return self._compiled(shapes, {}, measures=True)
        return None

    def for_feeds(self, arrays: dict[str, Array]) -> Compiled:
        while True:
            fixed = {name: array for name, array in arrays.items() if name in self._fixed}
            key = tuple((name, x.shape, name in fixed and x.tobytes()) for name, x in arrays.items())
            if compiled := self._specialised.get(key):
                return compiled
            shapes = {name: array.shape for name, array in arrays.items() if name not in fixed}
            try:
                compiled = self._compiled(shapes, fixed)
            except Undetermined as lacking:
                assert lacking.inputs
                self._fixed |= {list(shapes)[place] for place in lacking.inputs}
            else:
                self._specialised = dict([*self._specialised.items(), (key, compiled)][-MAX_SPECIALISED:])
                return compiled

    @fewer_full_collections()
    def _compiled(
        self, shapes: Mapping[str, Sequence[Any]], fixed: Mapping[str, Array], measures: bool = False
    ) -> Compiled:
        dtypes: dict[str, Any] = {name: each.dtype for name, each in self.inputs.items()}
        types: list[Type] = []

        def function(*inputs: Any) -> tuple[Any, ...]:
            given = {name: Tensor(data, dtypes[name]) for name, data in (*zip(shapes, inputs), *fixed.items())}
            results = translation.translate(self.file, given, measures)
            types.extend(x.dtype if out.dtype is None else out.dtype for x, out in zip(results, self.file.outputs))
            return tuple(tw.reorder(x, tw.Desc(x.shape, x.dtype)) for x in map(values.traced, results))

        descs = [tw.Desc(tuple(shape), carrier(dtypes[name])) for name, shape in shapes.items()]
        traced = replace(tracer.trace(function, descs, "run", list(shapes)), result_names=(*self.file.body.outputs,))
        return Compiled(tw.Program(traced), list(shapes), types)


def _size(declared: int | str | None, place: str, taken: set[str]) -> int | str:
    """A name is no promise, so each axis gets its own. Tables show it. The compiler's have spaces, "#" or "<"."""
    if isinstance(declared, int):
        return declared
    first, own = (printable(name[-120:]).replace(" ", "").lstrip("#<") for name in (declared or "", place))
    name = first if first and first not in taken else own
    while name in taken:
        name += "'"
    taken.add(name)
    return name
