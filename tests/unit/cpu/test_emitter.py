"""What the emitter folds, shares and hoists, and what it must leave in place. Most tests read the IR's text."""

import contextlib
import ctypes
import itertools
import re
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.support import ROOT
from tilewright.core.dtypes import F32, S64
from tilewright.cpu.codegen import jit
from tilewright.cpu.codegen.emitter import CheckedIsa, Emitter
from tilewright.cpu.codegen.value import POINTER, unravel
from tilewright.cpu.target.isa import PORTABLE

CHECKED = CheckedIsa(**vars(PORTABLE))


@contextlib.contextmanager
def function(isa=PORTABLE):
    """Gives the emitter, a pointer and two integers."""
    e = Emitter(isa)
    with e.function("kernel", POINTER, S64, S64) as arguments:
        yield e, *arguments


def order(e, *instructions):
    """Those of the instructions that the IR has, as it has them."""
    body = e.module().partition("entry:")[2]
    return re.findall(rf"(?:^|= )({'|'.join(instructions)}) ", body, re.MULTILINE)


def test_constants_are_folded_and_identities_dropped():
    with function() as (e, _, x, _):
        assert ((e.constant(7) * 6 + 3) // 4 % 8).known == 3
        assert (x * 0).known == (x % 1).known == 0
        assert all(same is x for same in (x + 0, x * 1, x // 1, x << 0, (e.constant(1) < 2).select(x, 5)))
    assert not order(e, "add", "mul", "udiv", "urem", "shl", "select")


def test_floats_are_left_alone():
    """`x * 0` is NaN for an infinity, and `x + 0` loses the sign of -0."""
    with function() as (e, pointer, _, _):
        e.store(pointer, e.load(pointer, F32) * 0 + 0)
    assert order(e, "fmul", "fadd") == ["fmul", "fadd"]


def test_neighbouring_addresses_share_a_base():
    with function() as (_, pointer, x, y):
        places = [pointer.at((x + n + y) * 4).at(2) for n in range(3)]
    assert len({place.base.text for place in places}) == 1 and [place.addend for place in places] == [2, 6, 10]


def test_equal_expressions_are_computed_once_and_outside_loops():
    with function() as (e, pointer, x, y), e.loop(0, y) as i:
        e.store(pointer, x * y ^ i)
        e.store(pointer, x * y ^ i)
    assert order(e, "mul", "br", "xor", "store") == ["mul", "br", "xor", "store", "store", "br"]


def test_a_read_is_shared_and_hoisted_but_a_load_keeps_its_place():
    for access, expected in ("read", "load br store store br"), ("load", "br load store load store br"):
        with function() as (e, pointer, _, count), e.loop(0, count):
            for _ in range(2):
                e.store(pointer.at(8), getattr(e, access)(pointer))
        assert order(e, "load", "store", "br") == expected.split()


def test_what_may_fault_stays_in_its_branch():
    with function() as (e, pointer, x, y), e.when(y > 0), e.loop(0, y):
        e.store(pointer.at(8), e.read(pointer) + x // y + (x ^ y))
    assert order(e, "xor", "br", "load", "udiv")[:5] == ["xor", "br", "load", "udiv", "br"]


def test_a_value_from_a_branch_is_not_reused_after_it():
    with function() as (e, pointer, x, _):
        with e.when(x > 0):
            inside = e.read(pointer)
        assert e.read(pointer).text != inside.text


def test_an_assumption_reaches_no_other_user():
    with function() as (e, _, x, y):
        shared = x * y
        assumed = e.assume_multiple(shared, 16)
        ours, theirs = ([value, value + 16, value * 3, value + value] for value in (assumed, shared))
        assert all(value.divisible_by(16) for value in ours)
        assert not any(value.divisible_by(16) for value in [*theirs, x * y, x * y + 16])
        assert ((assumed + 19) % 16).known == 3 and (shared % 16).known is None


@pytest.mark.parametrize("addend", [0, 3, 32])
def test_an_assumption_survives_an_addend_and_joins_what_was_known(addend):
    with function() as (e, _, x, _):
        assert e.assume_multiple(x + addend, 16).divisible_by(16) and not x.divisible_by(16)
        assert e.assume_multiple(x * 3, 16).divisible_by(48)


def test_a_multiple_cannot_be_assigned():
    with function() as (_, _, x, _), pytest.raises(AttributeError):
        x.multiple = 16


def test_only_a_checked_isa_has_traps_and_it_is_another_cache_key():
    for isa, traps in (PORTABLE, 0), (CHECKED, 1):
        with function(isa) as (e, _, x, _):
            e.assume_multiple(x, 16), e.assume_multiple(x + 16, 16), e.assume_multiple(x * 16, 16)
        assert e.module().count("call void @llvm.trap") == traps
    assert jit.Code(CHECKED) != jit.Code(PORTABLE) and repr(jit.Code(CHECKED)) != repr(jit.Code(PORTABLE))


def index_formulas(x):
    """Each meets another of the rules for indices. `x` is a multiple of 8."""
    pairs = itertools.product((0, 3, 8, 21), (2, 3, 8, 32))
    return [part for a, n in pairs for part in ((x + a) // n, (x + a) % n, ((x + a) * 3 + (x * 2 + 1)) // n)]


@dataclass(frozen=True)
class Indices(jit.Code):
    def emit(self, e):
        with e.function("kernel", POINTER, S64) as (target, x):
            results = [*index_formulas(e.assume_multiple(x, 8)), *unravel(x, [*map(e.constant, (99, 3, 5))])]
            for number, result in enumerate(results):
                e.store(target.at(8 * number), result)


def computed(x):
    code = Indices(CHECKED)
    results, loaded = (ctypes.c_int64 * (len(index_formulas(0)) + 3))(), jit.mapped(jit.compiled([code])[code].linked)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(loaded.address)(results, x)
    return list(results)


def test_simplified_indices_agree_with_python():
    for x in range(0, 200, 8):
        assert computed(x) == [*index_formulas(x), x // 15, x // 5 % 3, x % 5]


@pytest.mark.skipif(sys.platform != "linux", reason="the signals are Linux's")
def test_a_false_assumption_traps():
    code = f"import resource, {__name__} as m; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); m.computed(12)"
    assert -subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode in (signal.SIGILL, signal.SIGTRAP)
