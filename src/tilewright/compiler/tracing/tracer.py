"""Calling a function on traced values."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.compiler.tracing.signature import Signature
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core import verbose
from tilewright.core.callers import call_given
from tilewright.core.desc import Desc
from tilewright.core.dims import Symbol, Symbolic, symbols, variable
from tilewright.core.dtypes import S64
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.core.memory import desc_of, is_number
from tilewright.core.sparse import is_scipy, take_sparse
from tilewright.core.tree import leaves, map_leaves


@verbose.checking("create")
def trace(
    function: Callable[..., Any], examples: Sequence[Any], title: str = "", names: Sequence[str] = ()
) -> Signature:
    if not callable(function):
        raise invalid_kind("compile: function", "a function", function)
    tracing, names = Trace(), tuple(names) or _names(function, len(examples))

    def declare(example: Any, path: str) -> Traced:
        where = f"{title or 'compile'}: {path}"
        desc = example if isinstance(example, Desc) else desc_of(tracing.taken(example, where), where)
        value = tracing.declare(desc, is_number(example))
        if not value.is_weak or value.dtype is not S64:
            return Traced(tracing, value)
        symbol = Symbol.of_input(path, example)
        tracing.integers[symbol] = value
        return Traced(tracing, value, variable(symbol))

    def unfold(example: Any, path: str) -> Any:
        where = f"compile: {path}"
        return take_sparse(example, where).declared(where) if is_scipy(example) else example

    examples = [map_leaves(unfold, example, name) for example, name in zip(examples, names)]
    arguments = tuple(map_leaves(declare, example, name) for example, name in zip(examples, names))
    inputs = map_leaves(lambda traced, _: traced._value, arguments)  # now, since the function may change its lists
    _check_dimensions(list(tracing.graph.inputs.values()))
    with tracing.running():
        results = call_given(function, *arguments)
        outputs = map_leaves(lambda leaf, path: tracing.value(leaf, f"compile: {path}"), results, "result")
    tracing.finish(list(leaves(outputs).values()))
    return Signature(tracing.graph, names, inputs, outputs, title or "program", tracing.device)


def _names(function: Callable[..., Any], count: int) -> tuple[str, ...]:
    names: list[str] = []
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-in functions have none
        pass
    else:
        try:
            signature.bind(*range(count))
        except TypeError as error:
            raise InvalidArgument(f"compile: inputs: expected one for each argument, got {count}: {error}") from None
        names = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return (*names[:count], *(f"inputs[{place}]" for place in range(len(names), count)))


def _check_dimensions(descs: list[Desc]) -> None:
    known = {dim.symbol for desc in descs for dim in desc.shape if isinstance(dim, Symbolic)}
    for desc in descs:
        if symbols([*desc.shape, *desc.strides]) - known:
            raise invalid("compile: inputs", "each run-time dimension to be the size of some input's axis", desc)
