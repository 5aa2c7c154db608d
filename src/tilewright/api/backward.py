"""The gradients of single operations: `tw.backward.OP(diff_dst, ...)` takes `tw.OP`'s arguments after `diff_dst`.

`conv_data`, `conv_weights` and the like give one gradient alone. `tw.vjp` differentiates a whole function.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.api import attention as attending
from tilewright.api import movement, norms, operations, recurrent
from tilewright.api.gradients import Forward
from tilewright.api.submit import run_traced
from tilewright.compiler.tracing.trace import Trace
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import is_array_like
from tilewright.core.desc import Desc
from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.core.memory import shape_of
from tilewright.core.tree import leaves, map_leaves
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value, needed

_DOCSTRING = """Computes the {gradient} of `tw.{forward}`, from the gradient of its result.

Args:
    diff_dst: the gradient of the forward result, with that result's shape.
    {arguments}:
        as in `tw.{forward}`, without `out`. A `tw.Desc` may stand for an operand that is not read.
    dst, stats: the forward result and its statistics, which are otherwise computed again where they are needed.
Returns: {result}.
"""


def _of(forward: Callable[..., Any], only: str | None = None, suffix: str = "") -> Callable[..., Any]:
    """The backward function of `forward`: for each of its arrays, or for the one named `only`."""
    name, parameters = f"backward.{forward.__name__}{suffix}", inspect.signature(forward)
    # The others are settings, even where one is a NumPy scalar and so has a shape.
    operands = {key for key, each in parameters.parameters.items() if each.annotation in (Any, Sequence[Any])}
    operands.discard("desc")

    def record(trace: Trace, diff_dst: Any, arguments: Any, keywords: Any, dst: Any, stats: Any) -> Any:
        if keywords.get("out") is not None:
            raise InvalidArgument(f"{name}: out: expected none, since the forward result is not made")
        try:
            given = parameters.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise InvalidArgument(f"{name}: {error}") from None
        shared, absent = given.pop("keywords", {}), dict[Value, str]()

        def stand_in(leaf: Any, path: str) -> Any:
            if isinstance(leaf, Desc):
                if not trace.knows(leaf.shape):
                    raise invalid(f"{name}: {path}", "only run-time dimensions that the inputs have", leaf.shape)
                absent[leaf := Value(leaf.shape, leaf.dtype)] = path
            return leaf

        arrays = {
            key: map_leaves(stand_in, item, key)
            for key, item in given.items()
            if key in operands and any(map(is_array_like, leaves(item).values()))
        }
        if only is not None and given.get(only) is None:
            raise invalid_kind(f"{name}: {only}", "an array or a Desc", None)
        varying = [key for key in arrays if only in (None, key)]
        start = len(trace.graph.nodes)

        def function(*inputs: Any) -> Any:
            others = map_leaves(
                lambda leaf, _: Traced(trace, leaf) if isinstance(leaf, Value) else leaf,
                {k: v for k, v in arrays.items() if k not in varying},
            )
            return forward(**given | others | dict(zip(varying, inputs)), **shared)

        traced = Forward(trace, function, [arrays[key] for key in varying], has_aux=False)
        is_first_only = isinstance(traced.result, tuple) and not isinstance(diff_dst, tuple | list)
        saved = _saved(trace, name, traced, dst, stats)
        gradients = traced.backward((diff_dst,) if is_first_only else diff_dst, saved, f"{name}: diff_dst")
        outputs = [leaf._value for leaf in leaves(gradients).values()]
        for value in absent.keys() & needed(trace.without_identities(trace.graph.nodes[start:]), outputs)[1]:
            raise invalid_kind(f"{name}: {absent[value]}", "an array, since the gradient reads it", Desc((), "f32"))
        return gradients[0] if only else gradients

    def backward(diff_dst: Any, *arguments: Any, dst: Any = None, stats: Any = None, **keywords: Any) -> Any:
        return run_traced(record, name, diff_dst=diff_dst, arguments=arguments, keywords=keywords, dst=dst, stats=stats)

    backward.__name__ = backward.__qualname__ = name.removeprefix("backward.")
    # `help` shows the forward function's parameters in place of `*arguments`.
    first, _, *saved, _ = inspect.signature(backward).parameters.values()
    *named, keywords = parameters.parameters.values()
    vars(backward)["__signature__"] = inspect.Signature([first, *named, *saved, keywords], return_annotation=Any)
    backward.__doc__ = _DOCSTRING.format(
        forward=forward.__name__,
        arguments=", ".join(parameters.parameters),
        gradient=f"`{only}` gradient" if only else "gradients",
        result=f"the gradient of `{only}`" if only else "a tuple with one gradient for each array argument, in order",
    )
    return backward


def _saved(trace: Trace, name: str, forward: Forward, dst: Any, stats: Any) -> dict[Value, Value]:
    """The forward pass's values that the caller has supplied, so that they need not be computed again."""
    result = next(iter(forward.results.values()))
    sets = next(
        (node.operation.possible_stats(node.extras) for node in forward.pullback.nodes if node.result is result), [()]
    )
    if isinstance(forward.result, tuple) and isinstance(dst, tuple) and dst:  # all that the forward pass returned
        dst, stats = dst[0], [*leaves(dst[1:]).values()] if stats is None else stats
    stats = () if stats is None else stats if isinstance(stats, tuple | list) else (stats,)
    extras = next((each for each in sets if len(each) == len(stats)), sets[-1])
    if stats and len(stats) != len(extras):
        raise invalid(f"{name}: stats", f"{len(extras)} arrays", len(stats))
    saved, ask = {}, Checker(name, trace.graph.requirements)
    for argument, value, given in (("dst", result, dst), *(("stats", *pair) for pair in zip(extras, stats))):
        if given is not None:
            saved[value] = trace.value(given, f"{name}: {argument}")
            ask.shape(argument, saved[value].shape, value.shape, f"the forward pass's shape, {value.shape}")
    return saved


def attention(diff_dst: Any, query: Any, key: Any, value: Any, *, score: Any = None, **keywords: Any) -> Any:
    """Computes the gradients of `tw.attention`, from the gradient of its result, without storing the scores.

    Args:
        diff_dst: the gradient of the forward result, with that result's shape.
        query, key, value, score: as in `tw.attention`.
        keywords: its others, and `dst` and `stats` from its `return_stats`, which spare a second forward pass.
    Returns: the gradients of `query`, `key` and `value`, and then of `mask` and `scale` where those are arrays.
        That of a boolean mask is None.
    """
    return _attention(diff_dst, query, key, value, score=attending.traced_score(score, query, key, value), **keywords)


def _of_bias(forward: Callable[..., Any]) -> Callable[..., Any]:
    with_arguments = _of(forward, "bias", "_bias")

    @functools.wraps(with_arguments, updated=())  # without `__signature__`, or `tw.compile` would demand `src`
    def backward(diff_dst: Any, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords.keys() - {"dtype"}:
            return with_arguments(diff_dst, *arguments, **keywords)
        where = f"backward.{with_arguments.__name__}: diff_dst"
        if len(shape := shape_of(diff_dst, where)) < 2:
            raise invalid(where, "an array of shape (batch, channels, *spatial)", shape)
        return norms.reduce(diff_dst, "sum", (0, *range(2, len(shape))), **keywords)

    backward.__doc__ = f"{backward.__doc__}\nOnly `diff_dst` is needed, so all the other arguments may be left out."
    return backward


conv_bias, deconv_bias = _of_bias(operations.conv), _of_bias(operations.deconv)
inner_product_bias = _of_bias(operations.inner_product)
conv_data, conv_weights = _of(operations.conv, "src", "_data"), _of(operations.conv, "weights", "_weights")
deconv_data, deconv_weights = _of(operations.deconv, "src", "_data"), _of(operations.deconv, "weights", "_weights")
matmul_data, matmul_weights = _of(operations.matmul, "src", "_data"), _of(operations.matmul, "weights", "_weights")
inner_product_data = _of(operations.inner_product, "src", "_data")
inner_product_weights = _of(operations.inner_product, "weights", "_weights")

_attention = _of(attending.attention)
batch_norm = _of(norms.batch_norm)
binary = _of(operations.binary)
concat = _of(movement.concat)
conv = _of(operations.conv)
deconv = _of(operations.deconv)
eltwise = _of(operations.eltwise)
gather = _of(operations.gather)
gelu = _of(operations.gelu)
group_norm = _of(norms.group_norm)
inner_product = _of(operations.inner_product)
layer_norm = _of(norms.layer_norm)
log_softmax = _of(operations.log_softmax)
lrn = _of(norms.lrn)
matmul = _of(operations.matmul)
pool = _of(operations.pool)
prelu = _of(operations.prelu)
reduce = _of(norms.reduce)
relu = _of(operations.relu)
reorder = _of(operations.reorder)
resample = _of(movement.resample)
rms_norm = _of(norms.rms_norm)
rnn = _of(recurrent.rnn)
select = _of(operations.select)
shuffle = _of(movement.shuffle)
sigmoid = _of(operations.sigmoid)
silu = _of(operations.silu)
softmax = _of(operations.softmax)
sum = _of(movement.sum)
tanh = _of(operations.tanh)
