"""A loaded model, and the programs that run it."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing import signature
from tilewright.core.arrays import Array, as_numpy
from tilewright.core.errors import invalid, invalid_kind, printable
from tilewright.core.tensors import is_torch
from tilewright.onnx import reading, translation, values
from tilewright.onnx.reading import Argument, Source
from tilewright.onnx.values import Tensor, Undetermined

MAX_SPECIALISED = 16  # programs for particular feeds that a model keeps


def load(path: Source) -> "Model":
    """Reads and compiles a model. `path` is a file's path, its bytes or a ModelProto. Returns a `Model`."""
    return Model(path)


class _Compiled(NamedTuple):
    program: tw.Program
    names: list[str]  # of the feeds that it takes
    types: list[values.Type]  # of the results, as ONNX has them


class Model:
    """A compiled model, with the methods of ONNX Runtime's InferenceSession. `path` is as in `load`.

    `program` serves every size that the inputs allow. If there can be no such program it is None, and `run` compiles
    one for each set of shapes, and of the values that shapes are made from. Any thread may call `run`.
    """

    def __init__(self, path: Source) -> None:
        self._file = file = reading.read(path)
        translation.check_supported(file)
        self._inputs = {each.name: each for each in file.inputs}
        self._required = [name for name in self._inputs if name not in file.body.constants]
        self._fixed: frozenset[str] = frozenset()  # the inputs whose values decide shapes
        self._specialised: dict[Hashable, _Compiled] = {}
        self._general = self._compiled_for_any_size()
        self.program = None if self._general is None else self._general.program

    def get_inputs(self) -> list[Argument]:
        """Returns the inputs that must be fed, which are those without an initializer."""
        return [self._inputs[name] for name in self._required]

    def get_outputs(self) -> list[Argument]:
        """Returns the outputs, in the graph's order."""
        return list(self._file.outputs)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Array]:
        """Runs the model on `feeds`, a dict of arrays. Returns the outputs in `output_names`, or all for None."""
        outputs = self._file.body.outputs
        if not isinstance(output_names, list | tuple | None):
            raise invalid_kind("run: output_names", "a list of names, or None", output_names)
        for name in output_names or ():
            if name not in outputs:
                raise invalid("run: output_names", f"names among {', '.join(outputs)}", name)
        compiled, results = self._called(self._checked(feeds))
        places = map(outputs.index, output_names) if output_names else range(len(outputs))
        return [np.asarray(results[place], compiled.types[place]) for place in places]

    def program_for(self, feeds: Mapping[str, Any]) -> tuple[tw.Program, dict[str, Array]]:
        """Runs the model once on `feeds`. Returns the program that served them, and its arguments by name."""
        arrays = self._checked(feeds)
        compiled, _ = self._called(arrays)
        arrays |= {name: arrays[name].copy() for name in arrays if is_torch(feeds[name])}  # those were only borrowed
        return compiled.program, {name: arrays[name] for name in compiled.names}

    def _called(self, arrays: dict[str, Array]) -> tuple[_Compiled, Sequence[Any]]:
        """The general program assumes that sizes of one name agree, and none broadcasts, is clamped or negative."""
        refusal = None
        if self._general and len(arrays) == len(self._required):
            try:
                return self._general, self._general.program(*map(arrays.get, self._general.names))
            except tw.InvalidArgument as error:
                refusal = error
        try:
            compiled = self._compiled_for(arrays)
        except tw.InvalidArgument as error:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            raise tw.InvalidArgument(f"run: the feeds do not fit the model ({shapes}): {error}") from refusal
        return compiled, compiled.program(*map(arrays.get, compiled.names))

    def _checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(feeds, Mapping):
            raise invalid_kind("run: feeds", "a dict of arrays by name", feeds)
        for name in feeds:
            if name not in self._inputs:
                raise invalid("run: feeds", f"names among {', '.join(self._required)}", name)
        if missing := [name for name in self._required if name not in feeds]:
            raise tw.InvalidArgument(f"run: feeds: expected every input, got none for {', '.join(missing)}")
        return {name: _array(each, feeds[name]) for name, each in self._inputs.items() if name in feeds}

    def _compiled_for_any_size(self) -> _Compiled | None:
        shapes = {}
        for each in self.get_inputs():
            if each.shape is None:
                return None
            shapes[each.name] = [_size(f"{each.name}[{axis}]" if n is None else n) for axis, n in enumerate(each.shape)]
        is_symbolic = any(isinstance(size, str) for shape in shapes.values() for size in shape)
        with contextlib.suppress(Undetermined, *[tw.InvalidArgument] * is_symbolic):  # `run` reports what is wrong
            return self._compiled(shapes, {})
        return None

    def _compiled_for(self, arrays: dict[str, Array]) -> _Compiled:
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

    def _compiled(self, shapes: Mapping[str, Sequence[Any]], fixed: Mapping[str, Array]) -> _Compiled:
        dtypes: dict[str, Any] = {name: each.dtype for name, each in self._inputs.items()}
        types: list[values.Type] = []

        def function(*inputs: Any) -> tuple[Any, ...]:
            given = {name: Tensor(data, dtypes[name]) for name, data in (*zip(shapes, inputs), *fixed.items())}
            results = translation.translate(self._file, given)
            types.extend(x.dtype if out.dtype is None else out.dtype for x, out in zip(results, self._file.outputs))
            return tuple(tw.reorder(x, tw.Desc(x.shape, x.dtype)) for x in map(values.traced, results))

        descs = [tw.Desc(tuple(shape), values.carrier(dtypes[name])) for name, shape in shapes.items()]
        return _Compiled(tw.Program(signature.trace(function, descs, "run", list(shapes))), list(shapes), types)


def _size(declared: int | str) -> int | str:
    """Tables show a dimension's name, and the compiler's own have spaces. Two that become one only cost a compile."""
    return declared if isinstance(declared, int) else printable(declared[-120:]).replace(" ", "")


def _array(argument: Argument, feed: Any) -> Array:
    where, dtype, shape = f"run: feed {argument.name!r}", argument.dtype, argument.shape
    assert dtype is not None
    feed = as_numpy(feed, where) if is_torch(feed) else feed
    try:
        array = np.asanyarray(feed, dtype if isinstance(feed, list | int | float) else None)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise invalid_kind(where, f"an array of {dtype}", feed) from None
    array = as_numpy(array, where)
    if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
        raise invalid(where, f"the type {dtype}", array.dtype.name)
    if shape is not None and (
        len(shape) != array.ndim or any(isinstance(n, int) and n != got for n, got in zip(shape, array.shape))
    ):
        raise invalid(where, f"the shape {tuple(shape)}", array.shape)
    return array.astype(values.carrier(dtype), copy=False)
