"""No read or write outside an operand: fences, offsets beyond 32 bits, shared memory and wrong indices."""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from scipy import sparse

import tilewright as tw
from tests.support import assert_same, f32, integers, reference, refused
from tests.support.catalogue import CASES
from tests.support.layouts import against_fence
from tests.support.placements import between_fences, check, far_apart, untouched

FAR = (1 << 32) + 5


@pytest.mark.cpu
@pytest.mark.large
@pytest.mark.further
@pytest.mark.parametrize("kind", CASES)
def test_every_primitive_stays_inside_its_operands(kind):
    check(kind, 0, between_fences)


@pytest.mark.parametrize("kind", ["eltwise", "softmax", "pool", "conv", "attention", "attention_backward"])
def test_each_kind_of_kernel_with_strides_beyond_32_bits(kind):
    check(kind, 0, far_apart)


@pytest.mark.cpu
def test_attentions_gradient_with_values_narrower_than_a_panel_of_the_keys(isa):
    check("attention_backward", "portable 0", between_fences)


def long_row(dtype):
    """Zeros, but for the numbers 1 to 5 at each of these places."""
    row, places = untouched(FAR * np.dtype(dtype).itemsize).view(dtype), [0, 2**30, 2**31, 2**32, FAR - 1]
    row[places] = range(1, 6)
    return row, np.array(places)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_indices_beyond_32_bits(dtype):
    row, places = long_row(dtype)
    for gather in (tw.gather, tw.gather_elements):
        assert_same(gather(row, np.r_[places, places - FAR]), np.r_[row[places], row[places]])
    assert_same(tw.gather(row, np.int32([-1, -5])), row[[-1, -5]])
    program = tw.compile(lambda row, start: row[start : start + 5] + row[-5:], row, 0)
    assert_same(program(row, 2**32 - 1), row[2**32 - 1 :][:5] + row[-5:])


def test_windows_that_step_beyond_32_bits():
    image = long_row("f4")[0][None, None]
    assert_same(tw.pool(image, "max", 2, stride=2**30).ravel(), np.float32([1, 2, 3, 0, 4]))
    weights = np.float32([[[1, 10, 100]]] * 2)
    assert_same(tw.conv(image, weights, dilation=2**31)[0, 1], np.float32([431, 0, 0, 0, 500]))
    assert_same(tw.conv(image, weights, stride=2**31, padding=1)[0, 1], np.float32([10, 30, 40]))
    assert_same(tw.resample(image[..., : 2**32 + 1], 5, align_corners=True).ravel(), np.float32([1, 2, 3, 0, 4]))


def test_nibbles_beyond_32_bits():
    desc = tw.Desc((3, 32), "u4", strides=(2**32 + 64, 1))
    data = untouched(desc.nbytes)
    values = np.arange(96, dtype=np.uint8).reshape(3, 32) % 13
    as_strided(data, (3, 16), (2**31 + 32, 1))[...] = values[:, ::2] | values[:, 1::2] << 4
    weights, x = tw.Quantized(tw.Memory(desc, data), 1.0), integers(2, 32)
    assert_same(tw.dequantize(weights), np.float32(values))
    assert_same(tw.matmul(x, weights.T), x @ values.T)


SIDE = 17
SHARING = {
    "same": lambda block: block[1],
    "one_on": lambda block: block.ravel()[SIDE**2 + 1 :][: SIDE**2].reshape(SIDE, SIDE),
    "a_row_back": lambda block: block.reshape(-1, SIDE)[SIDE - 1 :][:SIDE],
    "last_element": lambda block: block.ravel()[2 * SIDE**2 - 1 :][: SIDE**2].reshape(SIDE, SIDE),
    "one_byte_on": lambda block: np.ndarray((SIDE, SIDE), "f4", block, 4 * SIDE**2 + 1),
    "transposed": lambda block: block[1].T,
    "reversed": lambda block: block[1, ::-1, ::-1],
    "byte_swapped": lambda block: block[1].view(block.dtype.newbyteorder()),
    "memory": lambda block: tw.Memory(f32(SIDE, SIDE), block.ravel()[SIDE**2 + 3 :]),
    "blocked": lambda block: tw.Memory(f32(SIDE, SIDE, layout="aB2b"), block[1:]),
}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, **out: tw.binary(x, x.T, "sub", **out),
        lambda x, **out: tw.matmul(x, x, **out),
        lambda x, **out: tw.cumsum(x, 0, **out),
    ],
    ids=["map", "contract", "reduce"],
)
def test_an_out_that_overlaps_an_input_gets_the_result_of_the_input_as_it_was(function):
    x = integers(SIDE, SIDE)
    expected, program = reference(function, x), tw.compile(function, x)
    for view in SHARING.values():
        for run in (function, program):
            run(x, out=np.empty_like(x))  # so that the quick path is open
            block = np.stack([x] * 3)
            run(block[1], out=(out := view(block)))
            assert_same(np.float32(out), expected)


def two_results(x, _):
    return x + 1, x + 2


def a_result_and_an_update(x, state):
    state += 1
    return x + 1, x + 2


@pytest.mark.parametrize("view", SHARING.values(), ids=SHARING)
def test_arrays_that_are_written_share_no_memory_whatever_their_layouts(view):
    x, block = integers(SIDE, SIDE), integers(3, SIDE, SIDE)
    for function, state, first in [(two_results, x, block[1]), (a_result_and_an_update, block[1], x.copy())]:
        program = tw.compile(function, x, x)
        program(x, x.copy(), out=(x.copy(), view(block.copy())))  # the same layouts pass where they lie apart
        with refused("program: out[1]: expected memory of its own"):
            program(x, state, out=(first, view(block)))
        assert_same(block, integers(3, SIDE, SIDE))


def test_written_arrays_may_interleave():
    x, block = integers(5, 5), np.zeros((5, 5, 2), np.float32)
    tw.compile(two_results, x, x)(x, x, out=(block[..., 0], block[..., 1]))
    assert_same(block, np.stack(two_results(x, x), -1))


@pytest.mark.parametrize(
    "out",
    [
        lambda data: as_strided(data.view("f4"), (4, 4), (0, 4)),
        lambda data: as_strided(data.view(">f4"), (4, 4), (0, 4)),
        lambda data: as_strided(data.view("f4"), (4, 4), (16, 3)),
        lambda data: tw.Memory(tw.Desc((4, 4), "f32", strides=(3, 1)), data),
    ],
    ids=["zero_stride", "byte_swapped", "within_an_element", "memory"],
)
def test_an_out_that_overlaps_itself(out):
    x, data = integers(4, 4), np.full(64, 7, np.uint8)
    for name, run in [("eltwise", tw.relu), ("program", tw.compile(tw.relu, x))]:
        run(x, out=x.copy())
        with refused(f"{name}: out: expected"):
            run(x, out=out(data))
    assert (data == 7).all()


def test_byte_swapped_indices_and_arrays_that_are_updated():
    def update(x, indices):
        x += tw.gather(x, indices)

    x, indices = integers(4, 5), np.int32([3, 0, -1, 1])
    program, swapped = tw.compile(update, x, indices), x.astype(x.dtype.newbyteorder())
    program(x.copy(), indices)
    program(swapped, indices.astype(indices.dtype.newbyteorder()))
    assert_same(np.float32(swapped), x + x[indices])


def gradient_of_gather(x, indices):
    return tw.backward.gather(np.ones(indices.shape, np.float32), x, indices)[0]


def after_an_update(x, indices):
    """The first check must not stand for the second."""
    own = indices * 0
    first = tw.gather(x, own)
    own += indices
    return first + tw.gather(x, own)


@pytest.mark.parametrize(
    "function",
    [
        tw.gather,
        tw.gather_elements,
        lambda x, indices: tw.scatter_elements(x, indices, 1.0),
        gradient_of_gather,
        after_an_update,
    ],
    ids=["gather", "gather_elements", "scatter_elements", "backward", "after_an_update"],
)
def test_an_index_out_of_range(function):
    x, right = against_fence(integers(19), "end"), np.arange(-19, 19, 2)
    program = tw.compile(function, x, right)
    for run in (program,) if function is after_an_update else (program, function):
        # Some would pass if they were cut to 32 bits, or if a sum or product wrapped round.
        for place, wrong in enumerate([19, -20, 2**32, 2**32 + 1, -(2**32), 2**62, 2**63 - 1, -(2**63)]):
            assert_same(run(x, right), reference(function, x, right))
            (indices := right.copy())[-place * 2 - 1] = wrong
            with pytest.raises(tw.InvalidArgument, match="indices: expected each from -n to n - 1"):
                run(x, indices)


def test_constant_indices_are_checked_too():
    x, indices = integers(4), np.int64([4])
    with refused("gather: indices"):
        tw.compile(lambda y: y + tw.gather(x, indices), f32(1))
    program = tw.compile(lambda x: tw.gather(x, indices), f32("n"))
    program(integers(5))
    for size in (4, 0):
        with refused("gather: indices"):
            program(x[:size])


@pytest.mark.parametrize(
    ("part", "wrong"),
    [("indices", [0, 2**32 + 1]), ("indptr", [0, 1, 2**32 + 2]), ("indptr", [0, 2, 1]), ("indptr", [0, 2])],
)
def test_wide_sparse_indices_after_a_call_that_passed(part, wrong):
    x, matrix = integers(2, 3), sparse.csr_array(np.eye(2, dtype=np.float32))
    matrix.indices, matrix.indptr = np.int64(matrix.indices), np.int64(matrix.indptr)
    runs = tw.matmul, tw.compile(tw.matmul, matrix, x)
    for run in runs:
        assert_same(run(matrix, x), x)
    setattr(matrix, part, np.int64(wrong))
    for run in runs:
        with pytest.raises(tw.InvalidArgument, match=r"src.*: expected"):
            run(matrix, x)


@pytest.mark.parametrize("wrong", [[2**32 + 1, 4], [1, 2**32 + 4], [-(2**63), 4], [2**63 - 1, 4]])
def test_wide_group_ends_after_a_call_that_passed(wrong):
    def grouped(ends):
        return tw.matmul(integers(4, 3), integers(2, 3, 5), group_ends=ends)

    for run in (grouped, tw.compile(grouped, np.int64([1, 4]))):
        run(np.int64([1, 4]))
        with refused("matmul: group_ends: expected"):
            run(np.int64(wrong))


@pytest.mark.parametrize(
    "desc",
    [f32(3, 5), f32(3, 5, layout="aB4b"), tw.Desc((3, 5), "f32", strides=(9, 1)), tw.Desc((3, 5), "s4")],
    ids=str,
)
def test_a_buffer_that_is_one_byte_short(desc):
    for make in (bytes, bytearray, functools.partial(np.zeros, dtype=np.uint8)):
        assert tw.Memory(desc, make(desc.nbytes)).buffer.nbytes == desc.nbytes
        with refused(f"Memory: buffer: expected at least {desc.nbytes} bytes"):
            tw.Memory(desc, make(desc.nbytes - 1))
    with refused("Memory: buffer: expected contiguous bytes"):
        tw.Memory(desc, np.broadcast_to(np.uint8(0), desc.nbytes))
