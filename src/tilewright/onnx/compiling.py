"""A model's one program, or its variants if a rank or an axis depends on the feeds."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import tilewright as tw
from tilewright.compiler.tracing import tracer
from tilewright.core.arrays import Array
from tilewright.core.dims import Symbol, Symbolic, evaluate, symbols
from tilewright.core.errors import printable
from tilewright.core.lifetimes import fewer_full_collections
from tilewright.engine import progress
from tilewright.onnx import reading, translation, values
from tilewright.onnx.arguments import Compiled, Source, Type, carrier
from tilewright.onnx.dependence import Undetermined
from tilewright.onnx.values import Tensor

MAX_VARIANTS = 16
_Shapes = Mapping[str, list[int | str]]


class Compiler:
    def __init__(self, path: Source) -> None:
        self.file = file = reading.read(path)
        translation.check_supported(file)
        self.inputs = {each.name: each for each in file.inputs}
        self.required = [name for name in self.inputs if name not in file.body.constants]
        # What the variants differ in: these inputs' values, these sizes, and whether these are 1 or 0.
        self._fixed, self._pinned, self._flags = frozenset[str](), frozenset[str](), tuple[Symbolic, ...]()
        self._variants: dict[Hashable, Compiled] = {}

    def for_any_feeds(self) -> Compiled | None:
        declared = {name: shape for name in self.required if (shape := self.inputs[name].shape) is not None}
        if len(declared) < len(self.required):
            return None
        return self._compiled(self._shapes({name: len(shape) for name, shape in declared.items()}), {}, {})

    def variant(self, arrays: dict[str, Array]) -> Compiled:
        named = self._shapes({name: array.ndim for name, array in arrays.items()})
        sizes = {n: size for name, x in arrays.items() for n, size in zip(named[name], x.shape) if isinstance(n, str)}
        while True:
            fixed = {name: array for name, array in arrays.items() if name in self._fixed}
            pinned = {name: size for name, size in sizes.items() if name in self._pinned}
            shapes = {name: [pinned.get(str(n), n) for n in named[name]] for name in arrays if name not in fixed}
            flags = (flag for flag in self._flags if _names(symbols([flag])) <= sizes.keys())
            assumed = {flag: evaluate(flag, {s: sizes[s.name] for s in symbols([flag])}) > 0 for flag in flags}
            key = repr(shapes), *assumed.items(), *((name, x.shape, x.tobytes()) for name, x in fixed.items())
            if compiled := self._variants.get(key) or self._compiled(shapes, fixed, assumed):
                self._variants = dict([*(self._variants | {key: compiled}).items()][-MAX_VARIANTS:])
                return compiled

    def _shapes(self, ranks: Mapping[str, int]) -> _Shapes:
        taken = set[str]()
        declared = {name: self.inputs[name].shape or [None] * rank for name, rank in ranks.items()}
        return {name: [_size(n, f"{name}[{axis}]", taken) for axis, n in enumerate(x)] for name, x in declared.items()}

    @fewer_full_collections()
    @progress.shown()
    def _compiled(self, shapes: _Shapes, fixed: Mapping[str, Array], assumed: Mapping[Any, bool]) -> Compiled | None:
        """None, if it has found more that the variants must differ in."""
        dtypes: dict[str, Any] = {name: each.dtype for name, each in self.inputs.items()}
        types: list[Type] = []

        def function(*inputs: Any) -> tuple[Any, ...]:
            given = {name: Tensor(data, dtypes[name]) for name, data in (*zip(shapes, inputs), *fixed.items())}
            results = translation.translate(self.file, given, assumed)
            types.extend(x.dtype if out.dtype is None else out.dtype for x, out in zip(results, self.file.outputs))
            return tuple(tw.reorder(x, tw.Desc(x.shape, x.dtype)) for x in map(values.traced, results))

        descs = [tw.Desc(tuple(shape), carrier(dtypes[name])) for name, shape in shapes.items()]
        try:
            traced = tracer.trace(function, descs, "run", list(shapes))
        except translation.Misfit as error:
            if not error.sizes:
                raise tw.InvalidArgument(str(error)) from error
            self._pinned |= _names(error.sizes)
        except Undetermined as lacking:
            if isinstance(lacking.flag, Symbolic) and symbols([lacking.flag]) == lacking.sizes:
                self._flags = (*dict.fromkeys((*self._flags, lacking.flag)),)
            elif lacking.inputs or lacking.sizes:
                self._fixed |= {list(shapes)[place] for place in lacking.inputs}
                self._pinned |= _names(lacking.sizes)
            else:
                raise tw.Unsupported(f"{lacking.title}: a rank or an axis cannot be known while compiling") from None
        else:
            return Compiled(tw.Program(replace(traced, result_names=(*self.file.body.outputs,))), list(shapes), types)
        return None


def _names(sizes: Collection[Symbol]) -> set[str]:
    return {symbol.name for symbol in sizes}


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
