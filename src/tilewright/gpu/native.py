"""Parts of formulas for which a GPU has an instruction that is as accurate, and is much shorter."""

import functools
from collections.abc import Callable

from tilewright.core.dtypes import BF16, F16, F32, U16, U32
from tilewright.gpu.hardware import LOG2_E
from tilewright.kernels import attention, functions
from tilewright.kernels.conversion import encode
from tilewright.kernels.formula import Accumulator, Expr, nodes_of, rewrite

ANY = Expr("any", F32)  # in a pattern


class _Converted(Expr):
    """A conversion that has been rewritten, and so matches no pattern again."""


def matched(pattern: Expr, formula: Expr) -> Expr | None:
    """What stands for ANY, if the formula has the pattern's form."""
    found, pending = dict[Expr, Expr](), [(pattern, formula)]
    while pending:
        part, node = pending.pop()
        if part not in found and part is not ANY:
            if part.on() is not node.on():
                return None
            pending += zip(part.operands, node.operands)
        if found.setdefault(part, node) is not node or part.dtype is not node.dtype:
            return None
    return found[ANY]


def _exp2(x: Expr) -> Expr:
    return Expr("exp2", F32, (x,))


def _gaussian(x: Expr) -> Expr:
    a = functions.normal_tail(x)[0]
    return _exp2(a * a * (-0.5 * LOG2_E))


def _tail_ratio(x: Expr) -> Expr:
    return Expr("quick_div", F32, functions.normal_tail(x)[2].operands)


def _bfloat(x: Expr) -> Expr:
    return _keeping_nan(x, x.to(BF16).bitcast(U16), 0x7FC0)


def _half(x: Expr) -> Expr:
    return _keeping_nan(x, _Converted.intern("convert", F16, (x,)).bitcast(U16), 0x7E00).bitcast(F16)


def _keeping_nan(x: Expr, bits: Expr, nan: int) -> Expr:
    """The instruction gives a NaN of its own. One that comes out of a sum has lost its sign anyway."""
    return bits if nodes_of(Accumulator, x) else x.ne(x).select((x.bitcast(U32) >> 16 & 0x8000 | nan).to(U16), bits)


_RULES: dict[Expr, Callable[[Expr], Expr]] = {
    attention.probability(ANY): lambda x: _exp2(x * LOG2_E),
    functions.short_exp(ANY): lambda x: _exp2(x * LOG2_E),
    functions.normal_tail(ANY)[1]: _gaussian,
    functions.normal_tail(ANY)[2]: _tail_ratio,
    encode(ANY, BF16): _bfloat,
    encode(ANY, F16): _half,
}


@functools.lru_cache(1024)
def native(formula: Expr) -> Expr:
    def change(node: Expr) -> Expr:
        found = ((rule, matched(pattern, node)) for pattern, rule in _RULES.items())
        return next((rule(x) for rule, x in found if x is not None), node)

    return rewrite([formula], change)[0]
