"""`tw.vjp` and `tw.backward` on convolutions and products, and the rules of differentiating a function."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, integers, reference, threads


def channels_last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def window_problem(seed, transposed):
    """(src, weights, bias) and the keywords."""
    rng = np.random.default_rng([seed, transposed])
    axes, groups = rng.choice([1, 2, 2, 3]), int(rng.choice([1, 1, 1, 2, 20]))
    inputs, outputs = (1, rng.choice([1, 2])) if groups == 20 else rng.choice([1, 3, 8, 19, 70], 2)
    taps, sizes = rng.integers(1, 5 - axes // 3, axes), rng.integers(7, 14 - 2 * axes, axes)
    keywords = {
        "stride": rng.choice([1, 1, 2, 3], axes).tolist(),
        "dilation": rng.choice([1, 1, 2], axes).tolist(),
        "padding": rng.choice([0, 0, 1, 2], (axes, 2)).tolist(),
        "groups": groups,
    }
    if transposed:
        keywords["output_padding"] = [int(rng.integers(stride)) for stride in keywords["stride"]]
    shape = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    src = integers(2, groups * inputs, *sizes, seed=seed)
    return (channels_last(src) if seed % 3 else src, integers(*shape, *taps), integers(groups * outputs)), keywords


def torch_window(torch, transposed, stride, dilation, padding, groups, output_padding=()):
    """torch pads both ends alike, so the padding is added, or cut off, separately."""
    functional, ends = torch.nn.functional, [end for pair in padding[::-1] for end in pair]
    settings = {"stride": stride, "dilation": dilation, "groups": groups}

    def function(src, weights, bias):
        if not transposed:
            return getattr(functional, f"conv{len(stride)}d")(functional.pad(src, ends), weights, bias, **settings)
        whole = getattr(functional, f"conv_transpose{len(stride)}d")(src, weights, **settings)
        extras = [end for extra in output_padding[::-1] for end in (0, extra)]
        return functional.pad(whole, [extra - end for extra, end in zip(extras, ends)]) + bias.reshape(
            -1, *[1] * len(stride)
        )

    return function


def with_gradients(function):
    def both(diff, *arrays):
        result, backward = tw.vjp(function, *arrays)
        return result, *backward(diff)

    return both


def assert_like_autograd(torch, function, peer, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = peer(*tensors)
    diff = integers(*expected.shape, seed=5)
    result, backward = tw.vjp(function, *arrays)
    assert_same(result, expected.detach())
    for got, gradient in zip(backward(diff), torch.autograd.grad(expected, tensors, torch.tensor(diff)), strict=True):
        assert_same(got, gradient)


@pytest.mark.parametrize("operation", [tw.conv, tw.deconv])
def test_windows_against_the_reference(operation, seed, isa):
    arrays, keywords = window_problem(seed, operation is tw.deconv)
    both = with_gradients(lambda *arrays: operation(*arrays, **keywords))
    diff = integers(*operation(*arrays, **keywords).shape)
    diff = channels_last(diff) if seed % 2 else diff
    for got, expected in zip(tw.compile(both, diff, *arrays)(diff, *arrays), reference(both, diff, *arrays)):
        assert_same(got, expected)


@pytest.mark.further
@pytest.mark.parametrize("operation", [tw.conv, tw.deconv])
def test_windows_against_autograd(torch, operation, seed):
    arrays, keywords = window_problem(100 + seed, operation is tw.deconv)
    peer = torch_window(torch, operation is tw.deconv, **keywords)
    assert_like_autograd(torch, lambda *arrays: operation(*arrays, **keywords), peer, *arrays)


@pytest.mark.further
@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((5, 7), (7, 9), (9,)),
        ((3, 2, 5, 7), (7, 9), (5, 1)),
        ((3, 1, 5, 7), (4, 7, 9), ()),
        ((7,), (4, 7, 9), (9,)),
        ((4, 5, 7), (7,), (5,)),
        ((7,), (7,), ()),
    ],
)
def test_matmul_against_autograd(torch, a, b, bias):
    assert_like_autograd(torch, tw.matmul, lambda a, b, c: a @ b + c, integers(*a), integers(*b), integers(*bias))


@pytest.mark.further
@pytest.mark.parametrize("inner", [(7,), (3, 4, 5)])
def test_inner_product_with_post_ops_against_autograd(torch, inner):
    def layer(x, w, bias, other):
        return tw.inner_product(x, w, bias, post=[tw.post.binary(other, "mul"), "relu", "square"])

    def peer(x, w, bias, other):
        return ((x.flatten(1) @ w.flatten(1).T + bias) * other).relu() ** 2

    assert_like_autograd(torch, layer, peer, integers(6, *inner), integers(9, *inner), integers(9), integers(6, 1))


def test_backward_primitives_give_each_part():
    (x, w, bias), keywords = window_problem(1, False)
    diff = integers(*tw.conv(x, w, **keywords).shape)
    data, weights, summed = tw.backward.conv(diff, x, w, bias, **keywords)
    assert_same(data, tw.backward.conv_data(diff, tw.Desc(x.shape, "f32"), w, **keywords))
    assert_same(weights, tw.backward.conv_weights(diff, x, tw.Desc(w.shape, "f32"), **keywords))
    assert_same(summed, tw.backward.conv_bias(diff))
    assert_same(summed, np.moveaxis(diff, 1, -1).reshape(-1, len(bias)).sum(0))


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    x, w, diff = (
        rng.standard_normal(shape, np.float32) for shape in [(8, 40, 30, 30), (70, 40, 3, 3), (8, 70, 15, 15)]
    )
    found = []
    for count in 1, 3:
        with threads(count):
            found.append(tw.backward.conv(diff, x, w, np.zeros(70, np.float32), stride=2, padding=1))
    for a, b in zip(*found):
        assert_same(a, b)


def test_a_training_step_is_one_program_that_serves_any_batch_and_pickles():
    def step(weights, x, target):
        result, backward, aux = tw.vjp(lambda weights: (x @ weights["w"], "aux"), weights, has_aux=True)
        [gradient] = backward(result - target)
        weights["w"] -= gradient["w"] * 0.5
        assert aux == "aux"

    program = tw.compile(step, {"w": tw.Desc((3, 4), "f32")}, tw.Desc(("n", 3), "f32"), tw.Desc(("n", 4), "f32"))
    assert sum(kernel.name == "contract" for kernel in program.kernels) == 2  # nobody uses the gradient of x
    for run, count in (program, 5), (pickle.loads(pickle.dumps(program)), 20):
        w, x, target = integers(3, 4), integers(count, 3), integers(count, 4)
        expected = w - 0.5 * x.T @ (x @ w - target)
        run({"w": w}, x, target)
        assert_same(w, expected)


def test_a_use_through_the_closure_is_not_counted():
    def function(x):
        return tw.vjp(lambda own: own * x, x)[1](x * 0 + 1)[0]

    x = integers(9)
    assert_same(tw.compile(function, x)(x), x)


def test_what_is_not_a_float_array_has_no_gradient():
    x, q = integers(5, 16), tw.quantize(integers(16, 3), "s8", scale=0.5)
    _, backward = tw.vjp(lambda x, unused, q, n, scale: x @ q * scale + n, x, integers(2), q, np.int8([1]), 2.0)
    gradient, unused, *others = backward(np.ones((5, 3), np.float32))
    assert_same(gradient, np.broadcast_to(2 * integers(16, 3).sum(1), x.shape))
    assert_same(unused, np.zeros(2, np.float32))
    assert others == [None, None, None]


def test_dropout_is_its_own_gradient():
    x = np.ones((9, 40), np.float32)
    result, backward = tw.vjp(lambda x: tw.matmul(x, np.eye(40, dtype="f"), dropout=tw.Dropout(0.5, 7, 1)), x)
    assert_same(backward(x)[0], result)


def test_backward_reads_the_arrays_as_they_were():
    x, w = integers(4, 3), integers(3, 2)
    expected = x.T @ np.ones((4, 2), np.float32)
    _, backward = tw.vjp(tw.matmul, x, w)
    x[...] = 0
    assert_same(backward(np.ones((4, 2), np.float32))[1], expected)


def test_a_gradient_may_be_a_number_or_have_any_type():
    x = integers(5)
    _, backward = tw.vjp(lambda x: tw.reduce(x * x, "sum"), x)
    for diff in 3, 3.0, np.float32(3), np.array(3.0), tw.Quantized(np.array(6, np.int8), 0.5):
        assert_same(backward(diff)[0], 6 * x)
    assert_same(tw.backward.eltwise(5.0, tw.Desc((), "f32"), "linear", 2)[0], np.array(10, np.float32))
    assert_same(tw.backward.relu(tw.quantize(x, "s8", scale=0.5), x)[0], np.maximum(x, 0))


def test_numbers_stay_numbers_and_aux_may_hold_anything():
    x = integers(4, 3)
    _, backward, aux = tw.vjp(lambda x, n: (x[n, :n], {"n": n, "name": "row", "twice": x * 2}), x, 2, has_aux=True)
    expected = np.zeros_like(x)
    expected[2, :2] = 1
    assert_same(backward(np.ones(2, np.float32))[0], expected)
    assert_same(aux.pop("twice"), 2 * x)
    assert aux == {"n": 2, "name": "row"}


def test_a_backward_function_can_be_compiled_and_used_again():
    x, diff = integers(7), integers(7, seed=1)
    _, backward = tw.vjp(lambda x: x * x * 3, x)
    twice = tw.compile(lambda diff: backward(backward(diff)[0])[0], diff)
    assert_same(twice(diff), 36 * x * x * diff)


def test_a_new_seed_of_dropout_traces_nothing(monkeypatch):
    x = np.ones(64, np.float32)
    expected = [tw.eltwise(x, "abs", dropout=tw.Dropout(0.5, seed)) for seed in range(3)]
    for seed, kept in enumerate(expected):
        assert_same(tw.backward.eltwise(x, x, "abs", dropout=tw.Dropout(0.5, seed))[0], kept)
        monkeypatch.setattr("tilewright.compiler.tracing.tracer.trace", None)


def test_deconv_of_run_time_sizes():
    x, w, bias = integers(2, 3, 5), integers(3, 4, 3), integers(4)
    diff, settings = integers(2, 4, 10), {"stride": 2, "padding": 1, "output_padding": 1}
    descs = tw.Desc(("n", 4, "wide"), "f32"), tw.Desc(("n", 3, "narrow"), "f32")
    program = tw.compile(lambda diff, x: tw.backward.deconv(diff, x, w, bias, **settings), *descs)
    expected = tw.backward.deconv(diff, x, w, bias, **settings)
    for got, wanted in zip(program(diff, x), expected, strict=True):
        assert_same(got, wanted)
    assert_same(tw.backward.deconv_bias(diff, x, w, bias, **settings), expected[2])


@pytest.mark.parametrize(
    "function",
    [lambda x: tw.gather(x, np.array([3, 0, 3]), 2), lambda x: tw.resample(x, 8, "linear"), lambda x: x[..., ::-2]],
)
def test_the_gradient_of_a_linear_gradient_is_the_function(function):
    x = integers(2, 3, 4)
    _, backward = tw.vjp(lambda diff: tw.vjp(function, x)[1](diff)[0], function(x))
    assert_same(backward(x)[0], function(x))


def random_writes(seed):
    """A function that NumPy can run too. It is linear, so its values at the unit vectors give its gradient."""

    def function(x):
        rng = np.random.default_rng(seed)
        views = [x * 2, x.T * 3]
        for _ in range(4):
            view = views[rng.integers(len(views))]
            views.append(view.T if rng.random() < 0.3 else view[[np.s_[::-1], np.s_[..., ::2]][rng.integers(2)]])
        for _ in range(4):
            target, source = (views[n] for n in rng.integers(len(views), size=2))
            match rng.integers(4):
                case 0:
                    target += source[0, 0]
                case 1:
                    target[-1] = 0
                case 2:
                    target[:, 0] -= x[1, 1]
                case 3:
                    target[...] = target[::-1] * 2
        return views

    return function


@pytest.mark.parametrize("number", range(6))
def test_writes_to_the_functions_own_results(number):
    function, x = random_writes(number), integers(3, 4)
    results, backward = tw.vjp(function, x)
    for got, expected in zip(results, function(x), strict=True):
        assert_same(got, expected)
    diffs = [integers(*result.shape, seed=place) for place, result in enumerate(results)]
    units = np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape)
    derivatives = [sum((diff * y).sum() for diff, y in zip(diffs, function(unit))) for unit in units]
    assert_same(backward(diffs)[0], np.float32(derivatives).reshape(x.shape))


def test_a_gradient_reads_what_a_value_held_before_it_was_overwritten():
    def block(x):
        y = x * x
        y *= y
        y += x
        return tw.relu(y, out=y)

    x = integers(9)
    program = tw.compile(with_gradients(block), tw.Desc(("n",), "f32"), tw.Desc(("n",), "f32"))
    result, gradient = program(np.ones_like(x), x)
    assert_same(result, x**4 + x)
    assert_same(gradient, np.where(result > 0, 4 * x**3 + 1, 0))


def test_each_gradient_may_be_scaled_in_place():
    def clipped(diff, *arrays):
        gradients = tw.vjp(lambda a, b, bias: a + b + bias, *arrays)[1](diff)
        for gradient in gradients:
            gradient *= 0.5
        return gradients

    diff, arrays = integers(4, 3), (integers(4, 3), integers(4, 3), integers(3))
    halves = tw.compile(clipped, diff, *arrays)(diff, *arrays)
    assert_same(diff, integers(4, 3))
    for got, expected in zip(halves, (diff, diff, diff.sum(0)), strict=True):
        assert_same(got, expected / 2)


@pytest.mark.parametrize("use", ["alone", "called", "differentiated"])
def test_a_gradient_that_is_a_reshape_may_be_written(use):
    def clipped(diff):
        [gradient] = tw.vjp(lambda x: x.reshape(2, 3).T * 2, integers(6))[1](diff)
        gradient *= 3
        gradient[:2] = 0
        return gradient

    diff, factors = integers(3, 2), np.float32([0, 0, 6, 6, 6, 6])
    inner, expected = tw.compile(clipped, diff), diff.T.ravel() * factors
    if use == "differentiated":
        assert_same(tw.vjp(clipped, diff)[1](expected)[0], (expected * factors).reshape(2, 3).T)
    else:
        assert_same((inner if use == "alone" else tw.compile(lambda diff: inner(diff), diff))(diff), expected)


def test_a_result_that_no_gradient_reads_may_become_its_own_gradient():
    def step(function, x):
        result, backward = tw.vjp(function, x)
        result -= 1
        return backward(result)[0]

    x = integers(4, 3)
    assert_same(tw.compile(lambda x: step(lambda x: (x * x).T, x), x)(x), (x * x - 1) * 2 * x)
    with pytest.raises(tw.InvalidArgument, match="still needs"):
        tw.compile(lambda x: step(tw.tanh, x), x)


def test_a_setting_may_be_a_numpy_scalar():
    x = integers(5)
    [gradient] = tw.backward.eltwise(x, x, "linear", np.float32(2))
    assert_same(gradient, 2 * x)
    assert_same(tw.backward.shuffle(x, x, np.int64(1), np.int64(0))[0], x)


def overwrite(x):
    x[0] = 1
    return x * 2


def through_a_buffer(x, buffer, other):
    def function(x):
        buffer[...] = x * 2
        other[...] = buffer
        return other

    return tw.vjp(function, x)[1](x)


def update_first(x, w):
    result, backward = tw.vjp(tw.matmul, x, w)
    w += 1
    return backward(result)


X, W = integers(4, 3), integers(3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.vjp(tw.matmul, X, W)[1](X), tw.InvalidArgument, r"vjp: diff_result: .*\(4, 2\)"),
        (lambda: tw.backward.matmul(X, X, W), tw.InvalidArgument, r"backward.matmul: diff_dst: .*\(4, 2\)"),
        (lambda: tw.backward.matmul(X @ W, X, tw.Desc((3, 2), "f32")), tw.InvalidArgument, "backward.matmul: weights"),
        (lambda: tw.vjp(overwrite, X), tw.Unsupported, "vjp: reorder: a write in place"),
        (lambda: tw.compile(through_a_buffer, X, X, X), tw.Unsupported, "vjp: reorder: a write in place"),
        (lambda: tw.backward.matmul(X, X, W, dtype="s8", dst_scale=2.0), tw.Unsupported, "vjp: result: .*dst_scale"),
        (lambda: tw.backward.relu(X, tw.Desc(("n", 3), "f32"), dst=X), tw.InvalidArgument, "backward.relu: src"),
        (lambda: tw.backward.conv_bias(X[0]), tw.InvalidArgument, "backward.conv_bias: diff_dst"),
        (lambda: tw.backward.inner_product_bias(X @ W, X, W.T), tw.InvalidArgument, "inner_product_bias: bias"),
        (lambda: tw.backward.log_softmax(X, X, 2), tw.InvalidArgument, "log_softmax: axis"),
        (lambda: tw.vjp(lambda x: tw.backward.pool(x, x, "max", 1), X[None]), tw.Unsupported, "vjp: pool_backward"),
        (lambda: tw.compile(update_first, X, W), tw.InvalidArgument, "vjp: binary: out"),
        (lambda: tw.vjp(lambda x: tw.dequantize(tw.quantize(x, "s8")), X), tw.Unsupported, "vjp: .*quantize"),
        (lambda: tw.vjp(lambda x: tw.matmul(x, W, group_ends=np.array([3])), X), tw.Unsupported, "vjp: grouped matmul"),
    ],
)
def test_errors_name_the_operation(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("images", [0, 3])
def test_few_weights_are_summed_image_by_image(groups, images, isa):
    def gradient(diff, x):
        return tw.backward.conv_weights(diff, x, tw.Desc((4, 4 // groups, 3, 1), "f32"), padding=1, groups=groups)

    program = tw.compile(gradient, tw.Desc(("n", 4, 9, 12), "f32", "nhwc"), tw.Desc(("n", 4, 9, 10), "f32", "nhwc"))
    diff, x = integers(images, 4, 9, 12), integers(images, 4, 9, 10)
    assert_same(program(diff, x), reference(gradient, diff, x))
    assert [kernel.name for kernel in program.kernels][-1] == "reduce"
