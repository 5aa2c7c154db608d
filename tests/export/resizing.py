"""The catalogue's problems with run-time dimensions, each with operands of several sizes."""

import itertools
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tests.support import integers, numpy_type
from tests.support.catalogue import CASES, Case
from tests.support.draw import Draw
from tilewright.core.arrays import describe
from tilewright.core.tree import leaves, map_leaves, refill

MOST_ELEMENTS = 8000  # in a problem's operands, since valgrind takes a microsecond for a vector of products
MOST_DIMENSIONS = 3
CHANGES = 0, 5, -1  # of each run-time dimension, from call to call


class Resizable(NamedTuple):
    function: Any
    declared: list
    calls: list  # of operands


def _reorder(draw):
    src = draw.values(draw.shape(least_rank=1))
    tag = draw.tag(src.ndim, draw.chance(0.5))
    return Case(lambda x: tw.reorder(x, tw.Desc(x.shape, x.dtype, tag)), [src])


def _broadcast(draw):
    rows, columns = draw.sizes(96, 96, budget=4000)
    return Case(lambda x: tw.broadcast_to(x, (3, x.shape[0], columns)), [draw.values((rows, 1))])


_GENERATORS = CASES | {"reorder": _reorder, "broadcast": _broadcast}  # the catalogue's have their shape as a setting


def resizable(kind, seed):
    """The names of its dimensions start with `kind`, so that several can be one program."""
    forward = kind.removesuffix("_backward")
    for attempt in range(200):
        draw = Draw(f"{kind} {seed} {attempt}")
        draw.dtype = numpy_type(draw.choice(["f32", "f32", "f32", "bf16", "bf16", "f16", "f64"]))
        function, operands, *_ = _GENERATORS[forward](draw)
        operands = map_leaves(lambda leaf, _: leaf.copy(), operands)  # row-major
        if sum(leaf.size for leaf in leaves(operands).values()) > MOST_ELEMENTS:
            continue
        found = _with_dimensions(kind, function, operands, draw)
        if found and (found := found if kind == forward else _backward(found, draw)):
            return found
    raise AssertionError(f"no problem of {kind} has a run-time dimension")


def _with_dimensions(kind, function, operands, draw):
    """Tries each axis, alone and with all that have its size, and keeps those that the function lets grow."""
    arrays = {path: leaf for path, leaf in leaves(operands).items() if isinstance(leaf, np.ndarray)}
    sizes = {(path, axis): size for path, array in arrays.items() for axis, size in enumerate(array.shape) if size > 1}
    names, found = {}, None
    for place in draw.sample([*sizes], len(sizes)):
        alike = tuple(other for other, size in sizes.items() if size == sizes[place])
        for group in dict.fromkeys([alike, (place,)]):
            if names.keys() & group or len({*names.values()}) == MOST_DIMENSIONS:
                continue
            more = names | dict.fromkeys(group, f"{kind}{len(names)}")
            if candidate := _tried(function, operands, more):
                names, found = more, candidate
    return found


def _tried(function, operands, names):
    paths = {path for path, _ in names}

    def declared(leaf, path):
        if path not in paths:
            return leaf
        shape = [names.get((path, axis), size) for axis, size in enumerate(leaf.shape)]
        return tw.Desc(shape, "f32").retyped(describe(leaf, path).dtype)  # a 4-bit value keeps its byte

    def resized(change):
        def resize(leaf, path):
            for axis in (axis for own, axis in names if own == path):
                leaf = np.ascontiguousarray(leaf.take(range(leaf.shape[axis] + change), axis, mode="wrap"))
            return leaf

        return map_leaves(resize, operands)

    calls, descs = [], map_leaves(declared, operands)
    try:
        program = tw.compile(function, *descs, engine="reference")
        for arguments in map(resized, CHANGES):
            program(*arguments)
            calls.append(arguments)
    except tw.Error:
        pass  # it may not shrink, as when an index would be out of range
    return Resizable(function, descs, calls) if len(calls) > 1 else None


def _backward(forward, draw):
    """The results' gradients are declared with the results' own symbolic shapes."""
    program = tw.compile(forward.function, *forward.declared, engine="reference")
    if not all(desc.dtype.is_float for desc in leaves(program.outputs).values()):
        return None

    def gradients(diffs, *operands):
        return tw.vjp(forward.function, *operands)[1](diffs if len(diffs) > 1 else diffs[0])

    def diffs_for(operands):
        results = leaves(program(*operands)).values()
        return refill(program.outputs, (draw.values(result.shape).copy() for result in results))

    diffs = map_leaves(lambda desc, _: tw.Desc(desc.shape, draw.dtype), program.outputs)
    return Resizable(gradients, [diffs, *forward.declared], [[diffs_for(call), *call] for call in forward.calls])


def together(kinds, seed):
    """One function of a dict, with a problem of each kind, and one that is surely large enough for several threads."""
    parts = {kind: resizable(kind, seed) for kind in kinds}
    large = [[integers(300 + change, 256)] for change in CHANGES]
    parts["large"] = Resizable(tw.softmax, [tw.Desc(("rows", 256), "f32")], large)

    def function(operands):
        return {kind: part.function(*operands[kind]) for kind, part in parts.items()}

    turns = zip(range(len(CHANGES)), zip(*(itertools.cycle(part.calls) for part in parts.values())))
    calls = [[dict(zip(parts, operands))] for _, operands in turns]
    return Resizable(function, [{kind: part.declared for kind, part in parts.items()}], calls)
