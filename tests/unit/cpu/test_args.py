"""What goes into a kernel's args and what into its code, and how formulas then load."""

import re

import pytest

from tilewright.core.dtypes import F32, U4
from tilewright.cpu.codegen.args import KERNEL_TYPES, Field, Fields, Frame
from tilewright.cpu.codegen.bytecode import Assembler
from tilewright.cpu.codegen.emitter import Emitter
from tilewright.cpu.codegen.launch import Placing
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.target.isa import PORTABLE
from tilewright.kernels.formula import Buffer, Term, load, size


def matrix(buffer, pitch, offset=0, dtype=F32):
    return load(dtype, buffer, offset, [Term(0, 1, pitch), Term(1, 1, 1)])


def test_code_depends_on_no_buffer_size_or_stride_but_0_and_1():
    def abstract(pitch, offset, count):
        return Fields().formula(matrix(Buffer(0), pitch, offset) * size(count).to(F32))

    assert abstract(7, 0, 5) is abstract(64, 3, 900) is not abstract(1, 0, 5)


def test_each_field_finds_its_own_word():
    fields, a, b = Fields(), Buffer(0), Buffer(0)
    first, second, count = fields.place(matrix(a, 7, 3)), fields.place(matrix(b, 9)), fields.number(11)
    words = Placing(Assembler({}), {a: (2, 100), b: (1, 64)}, 1).filled(fields)
    assert len(words) == fields.count and words[count.number] == 11
    for place, address, pitch in (first, [2, 100 + 3 * 4], 7), (second, [1, 64], 9):
        assert words[place.address.number :][:2] == address
        assert words[place.stride(0).number] == pitch and place.stride(1) == 1


def test_a_known_number_stays_in_the_code_and_one_start_has_one_address():
    fields, buffer = Fields(), Buffer(0)
    assert fields.number(64, known=(64,)) == 64 and isinstance(fields.number(64), Field)
    assert fields.place(matrix(buffer, 7)).address == fields.place(matrix(buffer, 8)).address


@pytest.mark.parametrize("axis, dtype", [(None, F32), (1, F32), (0, F32), (1, U4)])
@pytest.mark.parametrize("is_written", [False, True])
def test_only_a_buffer_that_is_not_written_is_loaded_ahead_of_a_loop(is_written, axis, dtype):
    """As a scalar, a vector, a gather and nibbles."""
    e, buffer = Emitter(PORTABLE), Buffer(0)
    place = Fields({buffer} if is_written else ()).place(matrix(buffer, 7, dtype=dtype))
    with e.function("kernel", *KERNEL_TYPES) as (args, bases, _, count), e.loop(0, count):
        Point(Frame(e, args, bases), [count, count], axis, 0 if axis is None else 4).value(place)
    before, inside = (bool(re.search("load .*align 1", part)) for part in e.module().split("\nbr ", 1))
    assert (before, inside) == (not is_written, is_written)
