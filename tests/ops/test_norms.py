"""Normalisations, forward and backward."""

import itertools
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, f32, no_new_code, numpy_type, reference, refused, threads
from tests.support.draw import Draw
from tests.support.layouts import Placed, against_fence, anywhere
from tilewright.cpu.target import host

KINDS = ["layer", "rms", "group", "batch"]
# Short runs, whole vectors and tails; then one for each way of splitting a long reduction, with a tail.
SMALL = [(3, 12, 5, 7), (2, 68, 37), (7, 24), (2, 128, 2, 2)]
LARGE = [(2, 8, 131, 137), (41, 4, 29, 31), (1, 4, 40009)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def norm(kind, **keywords):
    """A function of the source, scale and shift."""
    if kind == "rms":
        return lambda x, scale, _: tw.rms_norm(x, scale, **keywords)
    if kind == "group":
        return lambda x, *rest: tw.group_norm(x, 4, *rest, **keywords)
    return lambda *arrays: getattr(tw, f"{kind}_norm")(*arrays, **keywords)


def operands(kind, shape, layout=np.asarray, centre=0):
    """The result's gradient, then the source, scale and shift."""
    channels = shape[1 if kind in ("group", "batch") else -1]
    return layout(normal(*shape, seed=1)), layout(normal(*shape) + centre), normal(channels), normal(channels, seed=2)


def both_ways(function):
    def run(diff, *arrays):
        result, backward = tw.vjp(function, *arrays)
        results = result if isinstance(result, tuple) else (result,)
        return *results, *backward((diff, *[None] * (len(results) - 1)) if isinstance(result, tuple) else diff)

    return run


def assert_close(results, expected, epsilons=16):
    """Each value is a sum of terms as large as the largest value, so errors are measured against that."""
    for got, wanted in zip(results, expected, strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape
        step = {2: 2.0**-7 / epsilons, 4: 2.0**-23, 8: 2.0**-52}[got.itemsize]
        bound = epsilons * step * max(float(abs(wanted.astype(float)).max(initial=0)), 1)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=0, atol=bound)


def check(function, *arrays):
    assert_close(tw.compile(function, *arrays)(*arrays), reference(function, *arrays))


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("kind", KINDS)
def test_each_instruction_set(kind, layout, isa):
    check(both_ways(norm(kind, return_stats=True)), *operands(kind, SMALL[1], layout))


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("kind", "shape"),  # an RMS norm takes no mean, and splits its rows as a layer norm does
    [*itertools.product(["layer", "group", "batch"], SMALL + LARGE), ("rms", SMALL[0]), ("rms", LARGE[2])],
    ids=str,
)
def test_data_whose_mean_is_ten_thousand_times_its_spread(kind, shape, layout):
    """Against f64 throughout, where the mean is not rounded between the two passes."""
    arrays, function = operands(kind, shape, layout, 10_000), both_ways(norm(kind, return_stats=True))
    exact = reference(function, *(array.astype(float) for array in arrays))
    assert_close(tw.compile(function, *arrays)(*arrays), exact)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_threads_gives_the_same_bits(kind, layout):
    arrays = operands(kind, LARGE[0], layout)
    program, results = tw.compile(both_ways(norm(kind, return_stats=True)), *arrays), []
    for count in (1, 2, 5):
        with threads(count):
            results.append([result.tobytes() for result in program(*arrays)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_parameter_gradients_that_are_summed_along_with_the_rows(kind, isa):
    function, rows = both_ways(norm(kind)), f32(2, "tokens", 37)
    program = tw.compile(function, rows, rows, f32(37), f32(37))
    for tokens in (0, 1, 33, 64, 1000):
        arrays = operands(kind, (2, tokens, 37))
        assert_close(program(*arrays), reference(function, *arrays))
    check(function, *operands(kind, (33, 40)))


@pytest.mark.parametrize("kind", KINDS)
def test_given_statistics_are_constants_with_gradients_of_their_own(kind):
    diff, *arrays = operands(kind, SMALL[0])
    _, *statistics = norm(kind, return_stats=True)(*arrays)
    names = ["mean_square"] if kind == "rms" else ["mean", "variance"]

    def function(x, scale, shift, *given):
        return norm(kind, **dict(zip(names, given)))(x, scale, shift)

    assert_close([function(*arrays, *statistics)], [norm(kind)(*arrays)])
    check(both_ways(function), diff, *arrays, *(abs(part) + 1 for part in statistics))


@pytest.mark.parametrize("wanted", range(3))
@pytest.mark.parametrize("kind", ["layer", "group", "batch"])
def test_one_gradient_alone(kind, wanted):
    check(lambda *arrays: [both_ways(norm(kind))(*arrays)[1 + wanted]], *operands(kind, SMALL[0]))


def test_statistics_alone():
    check(lambda x: tw.batch_norm(x, return_stats=True)[1:], channels_last(normal(*LARGE[0])))


def test_backward_takes_the_saved_statistics():
    diff, x, scale, shift = operands("batch", SMALL[0])
    _, mean, variance = tw.batch_norm(x, scale, shift, return_stats=True)
    recomputed = tw.backward.batch_norm(diff, x, scale, shift)
    assert_close(tw.backward.batch_norm(diff, x, scale, shift, stats=(mean, variance)), recomputed)
    halved = tw.backward.batch_norm(diff, x, scale, shift, stats=(mean, (variance + 1e-5) * 4 - 1e-5))
    assert_close([halved[1] * 2], [recomputed[1]])


def test_batch_norm_with_a_fused_add_and_relu():
    def function(x, scale, shift, other):
        return tw.batch_norm(x, scale, shift, post=[tw.post.binary(other, "add"), "relu"])

    check(both_ways(function), *operands("batch", SMALL[0], channels_last), normal(*SMALL[0], seed=3))


@pytest.mark.parametrize(("kind", "dtype"), [("layer", "bf16"), ("rms", "f16"), ("group", "f64"), ("batch", "bf16")])
def test_other_float_types(kind, dtype):
    diff, x, *parameters = operands(kind, SMALL[0])
    arrays = [array.astype(float if dtype == "f64" else np.float32) for array in parameters]
    check(both_ways(norm(kind, return_stats=True)), *(a.astype(numpy_type(dtype)) for a in (diff, x)), *arrays)


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_in_and_out(kind):
    _, x, *parameters = operands(kind, SMALL[0])
    arrays, function = [tw.quantize(x, "s8"), *parameters], norm(kind, dtype="u8", dst_scale=0.05, dst_zero_point=128)
    got, expected = function(*arrays).values, reference(function, *arrays).values
    assert got.dtype == np.uint8
    assert abs(got.astype(int) - expected).max() <= 1
    assert (got != expected).mean() < 0.01


@pytest.mark.parametrize("number", range(8))
def test_random_layouts(number, isa):
    kind, draw = KINDS[number % 4], Draw(f"norm {number}")
    arrays = [Placed(draw, a, lambda n: anywhere(draw, n)).operand for a in operands(kind, (3, 20, 2, 9))]
    check(both_ways(norm(kind)), *arrays)


@pytest.mark.parametrize("kind", KINDS)
def test_run_time_dimensions_and_pickling(kind):
    function, image = both_ways(norm(kind)), f32("n", 8, "h", 6)
    program = pickle.loads(pickle.dumps(tw.compile(function, image, image, *operands(kind, (1, 8, 1, 6))[2:])))
    for shape in [(3, 8, 5, 6), (2, 8, 3001, 6), (0, 8, 2, 6), (2, 8, 0, 6)]:
        arrays = [against_fence(array, "end") for array in operands(kind, shape)]
        assert_close(program(*arrays), reference(function, *arrays))


def test_a_new_shape_compiles_nothing():
    program = tw.compile(tw.layer_norm, f32("tokens", 40))
    with no_new_code():
        assert program(normal(9, 40)).shape == (9, 40)


@pytest.mark.parametrize("kind", KINDS)
def test_out_may_be_the_source(kind):
    _, x, *parameters = operands(kind, SMALL[0])
    expected = norm(kind)(x, *parameters)
    assert_same(norm(kind, out=x)(x, *parameters), expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_result_that_outgrows_the_cache_at_any_alignment(offset, isa, monkeypatch):
    small = host.caches()._replace(l3=0)
    monkeypatch.setattr(host, "caches", lambda: small)
    x, out = normal(5, 80), against_fence(np.zeros(401, np.float32), "start")[offset:][:400].reshape(5, 80)
    tw.compile(tw.layer_norm, x)(x, out=out)
    assert_close([out], [reference(tw.layer_norm, x)])


def test_constant_data_gives_the_shift_and_nan_stays_in_its_row():
    x = np.full((3, 37), 12345.678, np.float32)
    x[1, 5] = np.nan
    dst, mean, variance = tw.layer_norm(x, None, normal(37), return_stats=True)
    assert np.isnan(dst[1]).all()
    assert_close([dst[::2], variance[::2]], [np.tile(normal(37), (2, 1)), [0, 0]])
    assert_same(mean[::2], x[::2, 0])


def lrn(size=5, beta=0.75, **keywords):
    return lambda x: tw.lrn(x, size, alpha=0.7, beta=beta, k=1.5, **keywords)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("size", "beta", "across"), [(5, 0.75, True), (4, 0.6, True), (3, 1, False), (99, 0.75, False)]
)
def test_lrn(size, beta, across, layout, isa):
    arrays = [layout(normal(2, 19, 3, 17, seed=seed)) for seed in range(2)]
    check(both_ways(lrn(size, beta, across_channels=across)), *arrays)


@pytest.mark.parametrize("side", ["start", "end"])
def test_lrn_reads_nothing_outside_and_pads_with_real_zeros(side, isa):
    q = tw.quantize(normal(3, 21) + 1, "u8", symmetric=False)
    check(lambda q: [lrn()(q)], tw.Quantized(against_fence(q.values, side), q.scale, q.zero_point))


def test_lrn_of_a_source_that_repeats_along_the_window():
    check(lambda x: [lrn()(x)], np.broadcast_to(against_fence(normal(3, 1), "end"), (3, 21)))


@pytest.mark.parametrize("length", [2048, 4101])
def test_softmax_of_rows_that_are_summed_in_several_runs(length):
    x = normal(3, length)
    np.testing.assert_allclose(tw.softmax(x), reference(tw.softmax, x), rtol=16 * 2.0**-23)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("function", [tw.softmax, tw.log_softmax])
def test_softmax_gradients(function, axis, isa):
    check(both_ways(lambda x: function(x, axis)), normal(5, 37, 19, seed=1), normal(5, 37, 19))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.layer_norm(x, normal(5)), "layer_norm: scale: expected shape (3,)"),
        (lambda x: tw.rms_norm(x, mean_square=normal(2)), "rms_norm: mean_square: expected shape (2, 6)"),
        (lambda x: tw.rms_norm(x, eps=-1), "rms_norm: eps"),
        (lambda x: tw.group_norm(x, 4), "group_norm: groups: expected a divisor of the 6 channels"),
        (lambda x: tw.group_norm(x, 0), "group_norm: groups"),
        (lambda x: tw.batch_norm(x, mean=normal(6)), "batch_norm: variance"),
        (lambda x: tw.batch_norm(x[0, 0]), "batch_norm: src"),
        (lambda x: tw.batch_norm(x, return_stats="yes"), "batch_norm: return_stats"),
        (lambda x: lrn(0)(x), "lrn: size"),
        (lambda x: tw.backward.layer_norm(x[0], x), "backward.layer_norm: diff_dst"),
    ],
)
def test_errors_name_the_operation_and_the_argument(call, message):
    with refused(message):
        call(normal(2, 6, 3))


def torch_twins(torch, size):
    """Each function here, and the same in torch."""
    functional = torch.nn.functional

    def with_statistics(x, scale, shift):
        dst, mean, variance = tw.batch_norm(x, scale, shift, return_stats=True)
        return dst + (mean * variance).reshape(-1, 1, 1)

    def batch_norm(x, scale, shift):
        return functional.batch_norm(x, None, None, scale, shift, training=True)

    def given(x, scale, shift):
        return (x - shift[:, None, None]) / (scale * scale + 1 + 1e-5).sqrt()[:, None, None]

    def within(x, *_):
        return x * (1.5 + 0.7 * functional.avg_pool2d(x * x, size, 1, size // 2)) ** -0.75

    return {
        "layer": (norm("layer"), lambda x, *rest: functional.layer_norm(x, x.shape[-1:], *rest)),
        "rms": (norm("rms"), lambda x, scale, _: functional.rms_norm(x, x.shape[-1:], scale, 1e-5)),
        "group": (norm("group"), lambda x, *rest: functional.group_norm(x, 4, *rest)),
        "batch": (norm("batch", post=["relu"]), lambda *arrays: batch_norm(*arrays).relu()),
        "batch statistics": (
            with_statistics,
            lambda x, *rest: batch_norm(x, *rest) + (x.mean((0, 2, 3)) * x.var((0, 2, 3), correction=0))[:, None, None],
        ),
        "batch given": (lambda x, scale, shift: tw.batch_norm(x, mean=shift, variance=scale * scale + 1), given),
        "lrn": (lambda x, *_: lrn(size)(x), lambda x, *_: functional.local_response_norm(x, size, 0.7, 0.75, 1.5)),
        "lrn within": (lambda x, *_: lrn(size, across_channels=False)(x), within),
        "softmax": (lambda x, *_: tw.softmax(x, size - 2), lambda x, *_: x.softmax(size - 2)),
        "log_softmax": (lambda x, *_: tw.log_softmax(x, size - 2), lambda x, *_: x.log_softmax(size - 2)),
    }


@pytest.mark.further
@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize(
    "name", [*KINDS, "batch statistics", "batch given", "lrn", "lrn within", "softmax", "log_softmax"]
)
def test_against_torch(name, number, torch):
    draw = Draw(f"{name} {number}")
    shape = draw.randint(2, 4), 4 * draw.randint(2, 9), draw.randint(5, 9), draw.randint(5, 40)
    ours, theirs = torch_twins(torch, 3 + 2 * number)[name]
    diff, *arrays = operands(name.split()[0], shape, [np.asarray, channels_last][number])
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    result = theirs(*tensors)
    gradients = torch.autograd.grad(result, tensors, torch.tensor(diff).double(), materialize_grads=True)
    expected = [tensor.detach().numpy() for tensor in (result, *gradients)]
    assert_close(tw.compile(both_ways(ours), diff, *arrays)(diff, *arrays), expected)
    assert_close(reference(both_ways(ours), *(a.astype(float) for a in (diff, *arrays))), expected, 256)


@pytest.mark.parametrize("length", [1024, 30_000])
@pytest.mark.parametrize("step", [1, 2])
def test_a_variance_is_as_accurate_in_narrow_vectors_and_with_gaps(length, step, isa):
    x = (np.random.default_rng(0).integers(-20, 33, (64, length * step)) / np.float32(4)).astype("f4")[:, ::step]
    np.testing.assert_allclose(tw.layer_norm(x, return_stats=True)[2], x.var(1, dtype="f8"), rtol=4 * 2**-23)
