"""A wrong argument raises an error that names it, before anything is written."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, integers, refused

PUBLIC = {name: getattr(tw, name) for name in tw.__all__}
A, B, IMAGE, FILTERS = integers(4, 5), integers(5, 6), integers(1, 4, 5, 5), integers(6, 4, 3, 3)
PRODUCT, CONVOLVED = (4, 6), (1, 6, 3, 3)

# The start of the message, the shape of `out`, and the call without `out`.
CALLS = [
    ("matmul: weights", PRODUCT, "matmul(A, B[:4])"),
    ("matmul: weights", PRODUCT, "matmul(integers(2, 4, 5), integers(3, 5, 6))"),
    ("matmul: weights", PRODUCT, "matmul(A, None)"),
    ("matmul: weights", PRODUCT, "matmul(A, B.astype(np.complex64))"),
    ("matmul: weights", PRODUCT, "matmul(A, f32(5, 6))"),
    ("matmul: src", PRODUCT, "matmul(A.tolist(), B)"),
    ("matmul: src", PRODUCT, "matmul((A,), B)"),
    ("matmul: src", PRODUCT, "matmul(A.astype(object), B)"),
    ("matmul: src", PRODUCT, "matmul(2.0, B)"),
    ("matmul: bias", PRODUCT, "matmul(A, B, integers(5))"),
    ("matmul: bias", PRODUCT, "matmul(A, B, 'zeros')"),
    ("matmul: out", (6, 4), "matmul(A, B)"),
    ("matmul: dtype", PRODUCT, "matmul(A, B, dtype='f64')"),
    ("matmul: dtype", PRODUCT, "matmul(A, B, dtype='single precision')"),
    ("matmul: dtype", PRODUCT, "matmul(A, B, dtype=np.floating)"),
    ("matmul: transpose", PRODUCT, "matmul(A, B, transpose=True)"),
    ("matmul: post", PRODUCT, "matmul(A, B, post='relu')"),
    ("matmul: post", PRODUCT, "matmul(A, B, post=[relu])"),
    ("matmul: post[1]: algorithm", PRODUCT, "matmul(A, B, post=['relu', 'rule'])"),
    ("matmul: post[0]: other", PRODUCT, "matmul(A, B, post=[post.binary(A, 'add')])"),
    ("matmul: post[0].other", PRODUCT, "matmul(A, B, post=[post.binary([1], 'add')])"),
    ("matmul: post[0]: scale", PRODUCT, "matmul(A, B, post=[post.sum('1')])"),
    ("matmul: dst_scale", PRODUCT, "matmul(A, B, dst_scale=A)"),
    ("matmul: dst_zero_point", PRODUCT, "matmul(A, B, dst_zero_point=Quantized(np.int8(2), 0.5))"),
    ("matmul: post[0]: scale", PRODUCT, "matmul(A, B, post=[post.sum(10**400)])"),
    ("matmul: fpmath", PRODUCT, "matmul(A, B, fpmath='fast')"),
    ("matmul: accumulation", PRODUCT, "matmul(A, B, accumulation='f8')"),
    ("matmul: rounding", PRODUCT, "matmul(A, B, rounding='up')"),
    ("matmul: rounding", PRODUCT, "matmul(A, B, seed=1)"),
    ("matmul: seed", PRODUCT, "matmul(A, B, rounding='stochastic')"),
    ("matmul: seed", PRODUCT, "matmul(A, B, rounding='stochastic', seed=0.5)"),
    ("matmul: seed", PRODUCT, "matmul(A, B, rounding='stochastic', seed=np.arange(2))"),
    ("matmul: dropout", PRODUCT, "matmul(A, B, dropout=0.5)"),
    ("matmul: dropout.p", PRODUCT, "matmul(A, B, dropout=Dropout(A, 1))"),
    ("matmul: dropout.p", PRODUCT, "matmul(A, B, dropout=Dropout(np.float32(1.5), 1))"),
    ("matmul: dropout.p", PRODUCT, "matmul(A, B, dropout=Dropout(np.float32('nan'), 1))"),
    ("matmul: dropout.seed", PRODUCT, "matmul(A, B, dropout=Dropout(0.5, None))"),
    ("matmul: dropout.offset", PRODUCT, "matmul(A, B, dropout=Dropout(0.5, 1, 2.0))"),
    ("matmul: dropout.mask", PRODUCT, "matmul(A, B, dropout=Dropout(0.5, 1, mask=A > 0))"),
    ("matmul: dropout.mask", PRODUCT, "matmul(A, B, dropout=Dropout(0.5, 1, mask=A @ B))"),
    ("Dropout: p", PRODUCT, "matmul(A, B, dropout=Dropout(-0.1, 1))"),
    ("conv: dropout", CONVOLVED, "conv(IMAGE, FILTERS, dropout=Dropout(0.5, 1))"),
    ("inner_product: weights", PRODUCT, "inner_product(A, B)"),
    ("inner_product: bias", PRODUCT, "inner_product(A, B.T, A[0])"),
    ("conv: src", CONVOLVED, "conv(A, FILTERS)"),
    ("conv: weights", CONVOLVED, "conv(IMAGE, FILTERS[:, :3])"),
    ("conv: weights", CONVOLVED, "conv(IMAGE, FILTERS, dilation=3)"),
    ("conv: bias", CONVOLVED, "conv(IMAGE, FILTERS, integers(4))"),
    ("conv: groups", CONVOLVED, "conv(IMAGE, FILTERS, groups=4)"),
    ("conv: stride", CONVOLVED, "conv(IMAGE, FILTERS, stride=0)"),
    ("conv: stride", CONVOLVED, "conv(IMAGE, FILTERS, stride=1.0)"),
    ("conv: stride", CONVOLVED, "conv(IMAGE, FILTERS, stride=np.array(1.5))"),
    ("conv: stride", CONVOLVED, "conv(IMAGE, FILTERS, stride=(1, 1, 1))"),
    ("conv: dilation", CONVOLVED, "conv(IMAGE, FILTERS, dilation=0)"),
    ("conv: padding", CONVOLVED, "conv(IMAGE, FILTERS, padding='valid')"),
    ("conv: padding", CONVOLVED, "conv(IMAGE, FILTERS, padding=[(0, 0, 0), 0])"),
    ("conv: algorithm", CONVOLVED, "conv(IMAGE, FILTERS, algorithm='fft')"),
    ("pool: algorithm", CONVOLVED, "pool(IMAGE, 'avg', 2)"),
    ("pool: kernel", CONVOLVED, "pool(IMAGE, 'max', 6)"),
    ("pool: ceil_mode", CONVOLVED, "pool(IMAGE, 'max', 2, ceil_mode='yes')"),
    ("eltwise: algorithm", A.shape, "eltwise(A, None)"),
    ("eltwise: alpha", A.shape, "eltwise(A, 'elu', A)"),
    ("eltwise: alpha", A.shape, "eltwise(A, 'elu', 10**400)"),
    ("binary: b", A.shape, "binary(A, 10**400, 'add')"),
    ("eltwise: beta", A.shape, "eltwise(A, 'clip', 1, 0)"),
    ("eltwise: src", A.shape, "relu(np.zeros((1,) * 13, np.float32))"),
    ("binary: b", A.shape, "binary(A, B, 'add')"),
    ("binary: b", A.shape, "binary(A, 1 << 64, 'add')"),
    ("binary: algorithm", A.shape, "binary(A, A, '+')"),
    ("select: condition", A.shape, "select(B, A, A)"),
    ("prelu: weights", A.shape, "prelu(A, B)"),
    ("softmax: axis", A.shape, "softmax(A, 2)"),
    ("reorder: desc", A.shape, "reorder(A, f32(5, 4))"),
    ("reorder: desc", A.shape, "reorder(A, 'ba')"),
    ("reorder: desc", A.shape, "reorder(A, Desc((4, 5), 'f32', strides=(1, 1)))"),
    ("reorder: engine", A.shape, "reorder(A, engine='abacus')"),
    ("gather: indices", (2, 5), "gather(A, np.float32([0, 1]))"),
    ("gather: indices", (2, 5), "gather(A, np.array([0, 4]))"),
    ("gather: indices", (2, 5), "gather(A, np.array([0, -5]))"),
]


@pytest.mark.parametrize(("argument", "shape", "call"), CALLS, ids=[call for *_, call in CALLS])
def test_a_wrong_argument_of_an_operation(argument, shape, call):
    def run(out):
        return eval(f"{call[:-1]}, out=out)", PUBLIC | globals() | {"out": out})

    out = integers(*shape)
    with refused(f"{argument}: expected") as direct:
        run(out)
    assert ", got " in str(direct.value)
    with refused(f"{argument}: expected"):
        tw.compile(run, out)(out)
    assert_same(out, integers(*shape))


def test_the_error_classes():
    assert {tw.Error, ValueError} <= set(tw.InvalidArgument.__mro__)
    assert {tw.Error, NotImplementedError} <= set(tw.Unsupported.__mro__)


def test_a_setting_is_checked_even_if_it_equals_one_that_passed():
    tw.softmax(A, 1)
    for axis in (1.0, True):
        with refused("softmax: axis"):
            tw.softmax(A, axis)


def test_a_number_too_large_for_f64():
    with refused("program: rate: expected a number that fits"):
        tw.compile(lambda x, rate: x * rate, A, 1.0)(A, 10**400)
    with refused("**: exponent: expected a number that fits"):
        tw.compile(lambda x: x**10**400, A)


def test_some_keywords_need_another():
    with refused("matmul: out"):
        tw.matmul(A, B, post=[tw.post.sum()])
    with refused("matmul: dst_scale"):
        tw.matmul(A, B, dst_scale=2.0)


@pytest.mark.parametrize(
    "out",
    [
        np.broadcast_to(integers(*PRODUCT), PRODUCT),
        np.lib.stride_tricks.as_strided(integers(9), PRODUCT, (4, 4)),
        tw.Memory(f32(*PRODUCT, layout="aB4b"), bytes(128)),
        integers(4, 7),
        integers(24),
        integers(*PRODUCT).tolist(),
    ],
    ids=["read_only", "overlapping", "read_only_memory", "shape", "rank", "list"],
)
def test_a_wrong_out(out):
    before = np.array(out)
    for name, run in [("matmul", tw.matmul), ("program", tw.compile(tw.matmul, A, B))]:
        run(A, B, out=integers(*PRODUCT))  # a call that passed must not open a way round the checks
        with refused(f"{name}: out: expected"):
            run(A, B, out=out)
    assert_same(out, before)


@pytest.mark.parametrize("out", [np.float32(0), 0.0])
def test_a_scalar_cannot_be_written(out):
    x = np.ones((), np.asarray(out).dtype)
    for name, run in [("eltwise", tw.relu), ("program", tw.compile(tw.relu, x))]:
        with refused(f"{name}: out: expected"):
            run(x, out=out)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("program: x: expected shape (n, 5)", {"x": integers(4, 6)}),
        ("program: x: expected shape (n, 5)", {"x": integers(5)}),
        ("program: x: expected type f32, got 'f64'", {"x": np.float64(A)}),
        ("program: x: expected an array", {"x": "A"}),
        ("program: state: expected {'total': array}", {"state": {"sum": A}}),
        ("program: state['total']: expected shape (n, 5), which is (4, 5)", {"state": {"total": A[:3]}}),
        ("program: state['total']: expected the layout", {"state": {"total": np.asfortranarray(A)}}),
        ("program: state['total']: expected an array that can be", {"state": {"total": np.broadcast_to(A, A.shape)}}),
        ("program: rate: expected a number", {"rate": A}),
        ("program: row: expected an integer", {"row": 1.0}),
        ("slice: index: expected", {"row": 4}),
        ("slice: index: expected", {"row": -1}),
        ("program: arguments: expected 4", {"another": A}),
    ],
)
def test_a_wrong_argument_of_a_program(message, changes, engine):
    def step(x, state, rate, row):
        state["total"] += x * rate
        return x[row]

    program = tw.compile(step, f32("n", 5), {"total": f32("n", 5)}, 0.5, 0, engine=engine)
    program(A, {"total": A.copy()}, 0.5, 3)
    total, out = A.copy(), integers(5)
    with refused(message):
        program(*({"x": A, "state": {"total": total}, "rate": 0.5, "row": 3} | changes).values(), out=out)
    assert_same(total, A)
    assert_same(out, integers(5))


def test_a_call_that_passed_opens_no_way_round_the_checks():
    program = tw.compile(tw.matmul, A, B)
    for arguments in [(A,), (A, B, integers(*PRODUCT)), (A, A), (A.view(np.int32), B), (A[None], B), (A, None)]:
        program(A, B)
        with refused("program: "):
            program(*arguments)


def test_nothing_converts_to_a_layout_that_repeats_elements():
    with refused("program: src: expected the layout"):
        tw.compile(tw.relu, np.broadcast_to(A[0], A.shape))(A)


@pytest.mark.parametrize("statement", ["x[0] = 1", "row = x[0]; x += 1; y[...] = row"])
def test_a_slice_of_a_blocked_layout_takes_no_part_in_writes(statement):
    with pytest.raises(tw.Unsupported, match="slice of a blocked layout"):
        tw.compile(lambda x, y: exec(statement, {"x": x, "y": y}), f32(4, 5, layout="aB4b"), f32(5))


def test_an_image_too_small_for_the_window():
    program = tw.compile(lambda x: tw.conv(x, FILTERS), f32(1, 4, "h", "w", layout="nhwc"))
    with refused("conv: weights: expected a window that fits") as error:
        program(channels_last(integers(1, 4, 2, 9)))
    assert "h = 2" in str(error.value)


def test_a_wrong_index_stops_a_program_before_its_earlier_writes():
    def function(x, indices):
        x += 1
        return tw.gather(x, indices)

    x = A.copy()
    with refused("gather: indices"):
        tw.compile(function, x, np.array([0]))(x, np.array([4]))
    assert_same(x, A)


def test_two_arrays_that_are_written_must_not_overlap():
    out = integers(5, 5)
    with refused("program: out[1]: expected memory of its own"):
        tw.compile(lambda x: (x + 1, x + 2), A)(A, out=(out[:4], out[1:]))
    assert_same(out, integers(5, 5))


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("compile: Traced", lambda x: x if x[0, 0] > 0 else -x),
        ("compile: Traced", np.asarray),
        ("compile: Traced", lambda x: x if x.shape[0] > 1 else -x),
        ("compile: n is known only at run time", list),
        ("compile: result[1]", lambda x: (x, "done")),
        ("compile: inputs", lambda x, y: x + y),
        ("compile: function", A),
        ("reorder: desc", lambda x: tw.reorder(1.0, f32("other", 5))),
        ("slice: index", lambda x: x[: f32("other").shape[0]]),
        ("astype: dtype", lambda x: x.astype("u8")),
        ("reshape: shape", lambda x: x.reshape(-1, -1)),
        ("transpose: axes", lambda x: x.transpose(0, 0)),
        ("slice: index", lambda x: x[:, 5]),
        ("&, |, ^, ~, << and >>: operands", lambda x: ~x),
        ("eltwise: out", lambda x: tw.relu(x, out=A)),
        ("eltwise: out", lambda x: tw.relu(x[0], out=np.broadcast_to(x[1], (5,)))),
    ],
)
def test_a_function_that_cannot_be_traced(message, function):
    with refused(message):
        tw.compile(function, f32("n", 5))
    assert_same(tw.relu(A), np.maximum(A, 0))  # the trace has ended


def test_a_traced_value_ends_with_its_trace():
    kept = []
    tw.compile(kept.append, A)
    for use in (lambda: kept[0] + 1, lambda: tw.relu(kept[0]), lambda: tw.compile(lambda x: x + kept[0], A)):
        with pytest.raises(tw.InvalidArgument, match="traced value outside"):
            use()


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("Desc: shape", "Desc(5, 'f32')"),
        ("Desc: shape", "Desc((2, -1), 'f32')"),
        ("Desc: shape", "Desc((2.0,), 'f32')"),
        ("Desc: shape", "Desc((1 << 40, 1 << 40), 'f32')"),
        ("Desc: dtype", "Desc((2,), 'f128')"),
        ("Desc: layout", "Desc((2, 3), 'f32', 'nhwc')"),
        ("Desc: layout", "Desc((2, 3), 'f32', 'aB')"),
        ("Desc: layout", "Desc((2, 3), 'f32', (3, 1))"),
        ("Desc: strides", "Desc((2, 3), 'f32', strides=(1,))"),
        ("Desc: strides", "Desc((2, 3), 'f32', 'ab', strides=(3, 1))"),
        ("Memory: desc", "Memory((2, 3))"),
        ("Memory: desc", "Memory(f32('n', 3))"),
        ("Memory: desc", "Memory(f32(2, 3, layout='any'))"),
        ("Memory: buffer", "Memory(f32(2, 3), bytearray(23))"),
        ("Memory: buffer", "Memory(f32(2), A[:, ::2])"),
        ("Memory: values", "Memory(f32(4, 5)).assign(np.int32(A))"),
        ("Memory: buffer", "Memory(f32(4, 5), bytes(80)).assign(A)"),
        ("vjp: has_aux", "vjp(relu, A, has_aux=A)"),
        ("compile: tune", "compile(relu, A, tune='no')"),
        ("pool: return_stats", "pool(IMAGE, A, 2, return_stats=True)"),
        ("Memory: copy", "np.asarray(Memory(f32(4, 5, layout='aB4b')), copy=False)"),
        ("Quantized: scale", "Quantized(A, B)"),
        ("set_num_threads: n", "set_num_threads(0)"),
        ("set_num_threads: n", "set_num_threads(2.0)"),
    ],
)
def test_a_wrong_description(argument, call):
    with refused(f"{argument}: expected"):
        eval(call, PUBLIC | globals())
