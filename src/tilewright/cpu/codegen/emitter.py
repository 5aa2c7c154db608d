"""Prints LLVM IR. `with` is a loop or a branch in the kernel; Python's own `for` unrolls."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilewright.core.dtypes import BOOL, S32, S64, DType
from tilewright.cpu.codegen.value import POINTER, Scalable, Value, literal, mangled, type_name
from tilewright.cpu.target.isa import Isa

_METADATA = ("!0 = !{}", "!1 = !{i32 1}")
Carried = list[Value]  # variables: replace an item inside a loop or branch, and it holds the outcome afterwards
Struct = TypeVar("Struct")


def words_in(named_tuple: Any) -> int:
    return len(named_tuple._fields)


class CheckedIsa(Isa):
    """For tests: code for it traps where an assumption is false. The ISA is in every cache key, so this is too."""


@dataclass
class _Scope:
    block: str  # the one now being filled
    is_branch: bool = False
    lines: list[str] = field(default_factory=list)
    computed: dict[str, Value] = field(default_factory=dict)


class Emitter:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._numbers = itertools.count()
        self._scopes: list[_Scope] = []
        self._declarations: dict[str, str] = {}
        self._functions: list[str] = []

    def module(self) -> str:
        bits = self.isa.vector_bits
        # Without a frame pointer LLVM cannot align the stack, and each spilled vector straddles two cache lines.
        attributes = f'nounwind "frame-pointer"="all" "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes += f" vscale_range({bits // 128}, {bits // 128})" * self.isa.is_scalable
        parts = [*self._declarations.values(), *self._functions, f"attributes #0 = {{ {attributes} }}", *_METADATA]
        return "\n".join([f'target triple = "{self.isa.triple}"', *parts])

    @contextlib.contextmanager
    def function(self, name: str, *types: DType, returns: DType | None = None) -> Iterator[list[Value]]:
        self._scopes = [_Scope("entry")]
        arguments = [self._fresh(dtype, 0, 0) for dtype in types]
        yield arguments
        result = type_name(returns) if returns else "void"
        head = f"define dso_local {result} @{name}({', '.join(map(str, arguments))}) #0 {{\nentry:"
        self._functions.append("\n".join([head, *self._scopes[0].lines, "unreachable" if returns else "ret void", "}"]))
        self._declarations[name] = ""

    def leave(self, result: Value | int) -> None:
        self._scopes[-1].block = self._label()
        self._scopes[-1].lines += [f"ret {self.integer(result)}", f"{self._scopes[-1].block}:"]

    def leave_if(self, condition: Value, result: Value | int) -> None:
        with self.when(condition):
            self.leave(result)

    # Values

    def constant(self, value: Any, dtype: DType = S64, lanes: int = 0) -> Value:
        text = literal(value, dtype)
        return Value(self, dtype, lanes, f"splat ({type_name(dtype)} {text})" if lanes else text, 0, value)

    def integer(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def constants(self, values: Sequence[Any], dtype: DType) -> Value:
        items = ", ".join(f"{type_name(dtype)} {literal(value, dtype)}" for value in values)
        return Value(self, dtype, len(values), f"<{items}>", 0)

    def vector(self, items: Sequence[Value]) -> Value:
        result = Value(self, items[0].dtype, len(items), "poison", 0)
        for lane, item in enumerate(items):
            result = self.pure(item.dtype, len(items), f"insertelement {result}, {item}, i32 {lane}", result, item)
        return result

    def symbol(self, name: str) -> Value:
        return Value(self, POINTER, 0, f"@{name}", 0)

    def pure(self, dtype: DType, lanes: int, text: str, *operands: Value, guarded: bool = False) -> Value:
        """Computed once, in the outermost scope that has its operands; if `guarded`, not outside a branch."""
        depth, key = 0, dtype + text
        for operand in operands:  # several times quicker than `max`
            depth = operand.depth if operand.depth > depth else depth
        for scope in self._scopes[depth:]:
            if key in scope.computed:
                return scope.computed[key]
        if guarded:
            depth = max(depth, *(level * scope.is_branch for level, scope in enumerate(self._scopes)))
        result = self._scopes[depth].computed[key] = self._fresh(dtype, lanes, depth)
        self._scopes[depth].lines.append(f"{result.text} = {text}")
        return result

    def assume_multiple(self, value: Value, divisor: int) -> Value:
        """The same index, known to be a multiple of `divisor` and not negative. `value` itself stays as it is."""
        if value.known is not None or value.divisible_by(divisor):
            assert value.divisible_by(divisor), f"{value.known} is no multiple of {divisor}"
            return value
        base, addend = (value.base, value.addend) if value.addend % divisor == 0 else (value, 0)
        key = f"checked {base} by {divisor}"
        if isinstance(self.isa, CheckedIsa) and not any(key in scope.computed for scope in self._scopes):
            self._scopes[-1].computed[key] = base
            with self.when((base % divisor).ne(0) | (base < 0)):
                self.call("llvm.trap")
        return base._copy(math.lcm(base.multiple, divisor))._plus(addend)

    def opaque(self, value: Value) -> Value:
        """The same value, made here, so that what is computed from it comes no earlier."""
        return self.effect(f"freeze {value}", value.dtype, value.lanes)

    def shared_index(self, value: Value) -> Value:
        """The same offset, for many addresses. LLVM would otherwise give each a pointer of its own in each loop."""
        return self.pure(S64, 0, f"freeze {value.base}", value) + value.addend

    def loop_start(self, pointer: Value) -> Value:
        """The same pointer, as one term. LLVM's strength reduction would try each grouping of its terms at each use."""
        return self.pure(POINTER, 0, f"freeze {pointer.base}", pointer).at(pointer.addend)

    def intrinsic(self, name: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        return self.pure(dtype, lanes, self._call(name, type_name(dtype, lanes), operands), *operands)

    def target_intrinsic(self, name: str, like: Value, *operands: Value) -> Value:
        """One of the instruction set's own, on whole registers. Its result has the type of `like`."""
        if not self.isa.is_scalable:
            return self.intrinsic(name, like.dtype, like.lanes, *operands)

        def scalable(value: Value) -> Scalable:
            return Scalable(self, value.dtype, value.lanes * 128 // self.isa.vector_bits, "poison", 0)

        def call(name: str, result: Value, *arguments: Value) -> Value:
            made = self.pure(result.dtype, result.lanes, self._call(name, result.type, arguments), *arguments)
            return type(result)(self, made.dtype, made.lanes, made.text, made.depth)

        def kind(value: Value) -> str:
            return "nx" * isinstance(value, Scalable) + mangled(value.dtype, value.lanes)

        zero, inner = self.constant(0), scalable(like)
        wrapped = [
            call(f"llvm.vector.insert.{kind(scalable(v))}.{kind(v)}", scalable(v), scalable(v), v, zero)
            for v in operands
        ]
        return call(f"llvm.vector.extract.{kind(like)}.{kind(inner)}", like, call(name, inner, *wrapped), zero)

    def effect(self, text: str, dtype: DType | None = None, lanes: int = 0) -> Value:
        """An instruction that stays where it is written."""
        result = self._fresh(dtype or BOOL, lanes, len(self._scopes) - 1)
        self._scopes[-1].lines.append(f"{result.text} = {text}" if dtype else text)
        return result

    def call(self, target: str | Value, *arguments: Value | int, returns: DType | None = None, lanes: int = 0) -> Value:
        result = type_name(returns, lanes) if returns else "void"
        return self.effect(self._call(target, result, [*map(self.integer, arguments)]), returns, lanes)

    # Memory

    def load(self, pointer: Value, dtype: DType = S64, lanes: int = 0, mask: Value | None = None) -> Value:
        """An ordered load: it stays where it is written. A vector of pointers gathers. Masked-off lanes are 0."""
        if mask is None and not pointer.lanes:
            return self.effect(f"load {type_name(dtype, lanes)}, {pointer}, align 1", dtype, lanes)
        name = _masked("gather" if pointer.lanes else "load", dtype, lanes, pointer)
        mask = self.constant(1, BOOL) if mask is None else mask
        if pointer.lanes and dtype.bits < 32:  # only SVE gathers these, and there LLVM aborts on some uses of them
            self.store(zero := self.stack(8), 0)
            return self.vector([self.load(mask.lane(n).select(pointer.lane(n), zero), dtype) for n in range(lanes)])
        return self.call(name, pointer, mask.splat(lanes), self.constant(0, dtype, lanes), returns=dtype, lanes=lanes)

    def read(self, pointer: Value, dtype: DType = S64, lanes: int = 0) -> Value:
        """A load that is shared, and hoisted out of loops. Only for memory that the kernel does not write."""
        return self.pure(dtype, lanes, f"load {type_name(dtype, lanes)}, {pointer}, align 1", pointer, guarded=True)

    def field(self, args: Value, number: int, dtype: DType = S64) -> Value:
        """A word that is always there and never changes, so LLVM may load it again rather than spill it."""
        pointer = args.at(8 * number)
        return self.pure(dtype, 0, f"load {type_name(dtype)}, {pointer}, !invariant.load !0", pointer)

    def store(self, pointer: Value, value: Value | int, mask: Value | None = None) -> None:
        value = self.integer(value)
        if mask is None and not pointer.lanes:
            self.effect(f"store {value}, {pointer}, align 1")
            return
        name = _masked("scatter" if pointer.lanes else "store", value.dtype, value.lanes, pointer)
        self.call(name, value, pointer, (self.constant(1, BOOL) if mask is None else mask).splat(value.lanes))

    def load_words(self, kind: Callable[..., Struct], pointer: Value, number: Value | int = 0) -> Struct:
        """A NamedTuple of 64-bit integers, from an array of them."""
        count = words_in(kind)
        return kind(*(self.load(pointer.at(number * (8 * count)).at(8 * place)) for place in range(count)))

    def store_words(self, pointer: Value, words: Iterable[Value | int]) -> None:
        for place, word in enumerate(words):
            self.store(pointer.at(8 * place), word)

    def store_first(self, pointer: Value, vector: Value, count: Value) -> None:
        """The first `count` lanes, by one store for each bit of that number. No processor masks a store faster unless
        it has registers for masks, and some take dozens of cycles."""
        count, size = count.clamp(0, vector.lanes), vector.dtype.bits // 8
        with self.when(count.eq(vector.lanes)):
            self.store(pointer, vector)
        while (half := vector.lanes // 2) > 0:
            low, high = (vector.shuffle([*range(start, start + half)]) for start in (0, half))
            is_stored = (count & half).ne(0)
            with self.when(is_stored):
                self.store(pointer, low)
            vector, pointer = is_stored.select(high, low), pointer.at((count & half) * size)

    def stream(self, pointer: Value, vectors: Sequence[Value]) -> None:
        """Stores neighbouring vectors, past the caches if they are aligned. Other threads see them after a `fence`."""
        nbytes = vectors[0].lanes * vectors[0].dtype.bits // 8
        is_aligned = (pointer.to(S64) & nbytes - 1).eq(0)
        for condition, manner in ((is_aligned, f"align {nbytes}, !nontemporal !1"), (~is_aligned, "align 1")):
            with self.when(condition):
                for number, vector in enumerate(vectors):
                    self.effect(f"store {vector}, {pointer.at(number * nbytes)}, {manner}")

    def fence(self) -> None:
        self.effect("fence seq_cst")

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        self.call("llvm.prefetch.p0", pointer, *(self.constant(number, S32) for number in (0, 4 - level, 1)))

    def stack(self, nbytes: Value | int) -> Value:
        result = self._fresh(POINTER, 0, 0)
        self._scopes[0].lines.append(f"{result.text} = alloca i8, {self.integer(nbytes)}, align 64")
        return result

    # Control

    def when(self, condition: Value, carried: Carried | None = None) -> contextlib.AbstractContextManager[object]:
        return self._region(condition, carried or [], is_loop=False)

    def repeat(self, carried: Carried | None = None) -> contextlib.AbstractContextManager[Callable[[Value], None]]:
        """Runs at least once. The body ends by passing the condition for going again to what this yields."""
        return self._region(self.constant(1, BOOL), carried or [], is_loop=True)

    @contextlib.contextmanager
    def loop_while(self, holds: Callable[[], Value], carried: Carried) -> Iterator[None]:
        with self._region(holds(), carried, is_loop=True) as again:
            yield
            again(holds())

    @contextlib.contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, carried: Carried | None = None
    ) -> Iterator[Value]:
        start, stop, step, carried = self.integer(start), self.integer(stop), self.integer(step), carried or []
        if None not in (start.known, stop.known, step.known) and start.known < stop.known <= start.known + step.known:
            yield start  # it runs once
            return
        carried.append(start)
        with self._region(start < stop, carried, is_loop=True) as again:
            index = carried.pop()._copy(math.gcd(start.multiple, step.multiple))
            yield index
            carried.append(index + step)
            again(carried[-1] < stop)
        carried.pop()

    @contextlib.contextmanager
    def _region(self, enter: Value, carried: Carried, is_loop: bool) -> Iterator[Callable[[Value], None]]:
        outer, depth = self._scopes[-1], len(self._scopes)
        head, done = self._label(), self._label()
        before, conditions = list(carried), list[Value]()
        if is_loop:
            carried[:] = [self._fresh(value.dtype, value.lanes, depth) for value in before]
        inside = list(carried)
        self._scopes.append(_Scope(head, is_branch=not is_loop))
        yield conditions.append
        inner = self._scopes.pop()
        after = list(carried)
        carried[:] = [self._fresh(value.dtype, value.lanes, depth - 1) for value in before]

        def merged(results: Carried) -> list[str]:
            return [
                f"{result.text} = phi {result.type} [{first.text}, %{outer.block}], [{last.text}, %{inner.block}]"
                for result, first, last in zip(results, before, after)
            ]

        outer.lines += [f"br {enter}, label %{head}, label %{done}", f"{head}:", *(merged(inside) if is_loop else [])]
        outer.lines += inner.lines
        outer.lines.append(f"br {conditions[0]}, label %{head}, label %{done}" if is_loop else f"br label %{done}")
        outer.lines += [f"{done}:", *merged(carried)]
        outer.block = done

    def _fresh(self, dtype: DType, lanes: int, depth: int) -> Value:
        return Value(self, dtype, lanes, f"%v{next(self._numbers)}", depth)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _call(self, target: str | Value, result: str, arguments: Sequence[Value]) -> str:
        if isinstance(target, str):
            types = ", ".join(argument.type for argument in arguments)
            self._declarations.setdefault(target, f"declare {result} @{target}({types})")
            target = self.symbol(target)
        return f"call {result} {target.text}({', '.join(map(str, arguments))})"


def _masked(access: str, dtype: DType, lanes: int, pointer: Value) -> str:
    return f"llvm.masked.{access}.{mangled(dtype, lanes)}.{f'v{lanes}' if pointer.lanes else ''}p0"
