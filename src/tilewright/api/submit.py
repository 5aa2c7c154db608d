"""The one path of every operation: into the active trace, or through a cached Program of its own."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilewright.api.keywords import Keywords, apply_keywords
from tilewright.compiler.program import Program
from tilewright.compiler.tracing import tracer
from tilewright.compiler.tracing.active import Handle, active
from tilewright.compiler.tracing.trace import Trace, leaked, refuse_nests
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import is_array_like
from tilewright.core.desc import Desc
from tilewright.core.dtypes import DType
from tilewright.core.errors import Error
from tilewright.core.memory import is_number, layout_of, take_in
from tilewright.core.quantized import Quantized
from tilewright.core.settings import number
from tilewright.core.sparse import Sparse
from tilewright.core.tensors import is_torch
from tilewright.core.tree import Composite, leaves, map_leaves
from tilewright.engine.machine import overrides
from tilewright.primitives.base.operation import Operation

_programs: dict[Hashable, Program] = {}


def submit(operation: Operation, keywords: Keywords) -> Any:
    """The result, or a tuple of it and the further results if the operation has any."""
    dtype, out = apply_keywords(operation, keywords) if keywords else (None, None)
    results = _recorded(trace, operation, dtype, out) if (trace := active.get()) else _run(operation, dtype, out)
    if out is None and operation.dst_scale is None:
        return results
    result, *extras = results if type(results) is tuple else (results,)
    if out is not None:
        result = keywords["out"]
    if operation.dst_scale is not None and not isinstance(result, Quantized):
        result = Quantized(result, operation.dst_scale, operation.dst_zero_point, group=operation.dst_group)
    return (result, *extras) if extras else result


def _recorded(trace: Trace, operation: Operation, dtype: DType | None, out: Any) -> Any:
    result = Traced(trace, trace.record(operation, dtype, out))
    result._is_array = True  # as a direct call's is
    extras = [Traced(trace, value) for value in trace.graph.nodes[-1].extras]
    return (result, *extras) if extras else result


def _run(operation: Operation, dtype: DType | None, out: Any) -> Any:
    arrays: list[Any] = []  # each once, however often it is an operand
    name = operation.name
    key = _key(operation, arrays, name), _operand_key(out, arrays, f"{name}: out"), dtype, *overrides
    return (_programs.get(key) or _keep(key, _compile(operation, dtype, out, arrays)))(*arrays)


def run_traced(record: Callable[..., Any], name: str, **arguments: Any) -> Any:
    """For what takes several operations: `record(trace, **arguments)`, in the active trace or in a cached Program."""
    if trace := active.get():
        return record(trace, **arguments)
    arrays: dict[str, Any] = {}

    def set_aside(leaf: Any, path: str) -> Any:
        is_array = is_array_like(leaf) and not isinstance(leaf, Desc | type | np.dtype | np.generic)
        # A number is a setting, unless it is a seed or part of an operand, as Dropout's are.
        is_operand = isinstance(leaf, int | float | np.generic) and (path.endswith("['seed']") or path[-1] != "]")
        if not is_array and not is_operand:
            return leaf
        arrays[path] = leaf
        return _operand_key(leaf, [], name)

    def function(*inputs: Traced) -> Any:
        traced = dict(zip(arrays, inputs))
        return record(active.get(), **map_leaves(lambda leaf, path: traced.get(path, leaf), arguments))

    key = record, repr(map_leaves(set_aside, arguments)), *overrides
    names = [path.replace("['", "", 1).replace("']", "", 1) for path in arrays]
    program = _programs.get(key) or _keep(key, Program(tracer.trace(function, [*arrays.values()], name, names)))
    return program(*arrays.values())


def _keep(key: Hashable, program: Program) -> Program:
    """The oldest go first. Keeping count of their use would cost every call."""
    _programs[key] = program
    if (excess := len(_programs) - number("PRIMITIVE_CACHE_CAPACITY", 1024)) > 0:
        for old in list(_programs)[:excess]:
            _programs.pop(old, None)
    return program


def _compile(operation: Operation, dtype: DType | None, out: Any, arrays: list[Any]) -> Program:
    name = operation.name
    refuse_nests(operation, name)
    operands = {path[1:]: leaf for path, leaf in leaves(operation).items()} | ({} if out is None else {"out": out})
    # A number has a place of its own each time; an array has the first that it takes.
    places = {path: path if is_number(leaf) else id(leaf) for path, leaf in operands.items()}
    order = list(dict.fromkeys(places.values()))
    names = {place: path for path, place in places.items()}

    def function(*inputs: Traced) -> Any:
        traced = {path: inputs[order.index(place)] for path, place in places.items()}
        filled = map_leaves(lambda _, path: traced[path[1:]], operation)
        trace = active.get()
        assert trace is not None
        return _recorded(trace, filled, dtype, traced.get("out"))

    for path, leaf in operands.items():
        take_in(leaf, f"{name}: {path}")
    declared: dict[int, Desc] = {}  # so that a sparse operand with another number of entries finds the same program
    for part in operation.operands:
        if isinstance(sparse := getattr(operation, part), Sparse):
            declared |= dict(zip(map(id, leaves(sparse).values()), leaves(sparse.declared(f"{name}: {part}")).values()))
    examples = [declared.get(id(array), array) for array in arrays]
    return Program(tracer.trace(function, examples, name, [names[place] for place in order]))


def _key(op: Composite, arrays: list[Any], name: str) -> tuple[Any, ...]:
    """All that the program depends on. Its operands join `arrays` in the order of `leaves`."""
    fields = vars(op).copy()
    parts = [_operand_key(fields.pop(part), arrays, name) if part in fields else None for part in op.parts]
    return type(op), *parts, *fields, *[value if type(value) is Desc else repr(value) for value in fields.values()]


def _operand_key(operand: Any, arrays: list[Any], name: str) -> Any:
    if operand is None:
        return None
    if isinstance(operand, Composite):
        if type(operand) is Sparse and type(operand.values) is np.ndarray:
            arrays += (parts := leaves(operand).values())
            return operand.format, operand.shape, *[part.dtype for part in parts]
        return _key(operand, arrays, name)
    if type(operand) is tuple:
        return tuple([_operand_key(item, arrays, name) for item in operand])
    if isinstance(operand, int | float):
        arrays.append(operand)
        return type(operand)
    for place, array in enumerate(arrays):
        if array is operand:
            return place
    arrays.append(operand)
    if type(operand) is np.ndarray:
        return operand.shape, operand.strides, operand.dtype
    if isinstance(operand, Handle):
        raise leaked(name)
    if is_torch(operand):
        with contextlib.suppress(RuntimeError):  # a sparse one has no strides
            return operand.shape, operand.stride(), operand.dtype, operand.device
    try:
        return layout_of(take_in(operand, name))
    except Error:
        return object()  # compiling will name the argument
