"""Recurrent networks and their gradients, against the reference; and the reference against PyTorch."""

import pickle
import runpy

import numpy as np
import pytest

import tilewright as tw
from tests.support import ROOT, assert_same, no_new_code, numpy_type, reference, refused, threads
from tilewright.core.tree import leaves, map_leaves

GATES = {"vanilla": 1, "lstm": 4, "gru": 3, "lbr_gru": 3, "augru": 3, "lbr_augru": 3}
DIRECTIONS = {"left2right": 1, "right2left": 1, "concat": 2, "sum": 2}
# Of the largest value. Rounding the state at each step can fall either way, which costs one unit of its type.
TOLERANCES = {"f64": 1e-13, "f32": 4e-6, "f16": 2.0**-9, "bf16": 2.0**-6}


def problem(cell, direction="left2right", *, steps=3, batch=5, layers=1, size=19, dtype="f32", **options):
    """The arrays by name, small enough that no gate saturates."""
    rng, stack = np.random.default_rng(0), (layers, DIRECTIONS[direction])
    outputs = options.get("projection", size)
    channels, recurrent = options.get("channels", outputs), options.get("recurrent", outputs)

    def draw(*shape, fan_in=1):
        return (rng.uniform(-1, 1, shape) / max(fan_in, 1) ** 0.5).astype(numpy_type(dtype))

    hidden = draw(*stack, batch, recurrent)
    arrays = {
        "src": draw(steps, batch, channels),
        "weights_layer": draw(*stack, channels, GATES[cell], size, fan_in=channels),
        "weights_iter": draw(*stack, recurrent, GATES[cell], size, fan_in=recurrent),
        "bias": draw(*stack, GATES[cell] + cell.startswith("lbr"), size),
        "state": (hidden, draw(*stack, batch, size)) if cell == "lstm" else hidden,
    }
    if cell.endswith("augru"):
        arrays["attention"] = abs(draw(steps, batch, 1))
    if options.get("peephole"):
        arrays["peephole"] = draw(*stack, 3, size)
    if "projection" in options:
        arrays["projection"] = draw(*stack, size, outputs, fan_in=size)
    return {name: array for name, array in arrays.items() if name not in options.get("without", ())}


def network(cell, direction="left2right", **keywords):
    return lambda arrays: tw.rnn(cell=cell, direction=direction, **arrays, **keywords)


def with_gradients(function):
    """The results, and the gradients of half the sum of their squares."""

    def both(arrays):
        results, backward = tw.vjp(function, arrays)
        return results, backward(results)[0]

    return both


def assert_close(got, expected, tolerance=TOLERANCES["f32"]):
    got, expected = leaves(got), leaves(expected)
    assert got.keys() == expected.keys()
    for path, wanted in expected.items():
        assert (got[path].shape, got[path].dtype) == (wanted.shape, wanted.dtype), path
        wanted = wanted.astype(np.float64)
        bound = tolerance * abs(wanted).max(initial=0)
        np.testing.assert_allclose(got[path].astype(np.float64), wanted, rtol=0, atol=bound, err_msg=path)


def assert_matches(function, arrays, tolerance=TOLERANCES["f32"]):
    assert_close(tw.compile(function, arrays)(arrays), reference(function, arrays), tolerance)


@pytest.mark.parametrize("cell", GATES)
def test_each_cell_and_its_gradients(cell):
    assert_matches(with_gradients(network(cell, "concat")), problem(cell, "concat", layers=2))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_each_direction_without_bias_or_state(direction):
    arrays = problem("lbr_gru", direction, channels=7, without=("bias", "state"))
    assert_matches(with_gradients(network("lbr_gru", direction)), arrays)


@pytest.mark.parametrize("activation, alpha", [("relu", None), ("relu", 0.25), ("logistic", None)])
def test_activations(activation, alpha):
    assert_matches(with_gradients(network("vanilla", activation=activation, alpha=alpha)), problem("vanilla"))


@pytest.mark.parametrize(
    "options",
    [
        {"peephole": True},
        {"projection": 11, "layers": 2},
        {"projection": 33, "peephole": True, "steps": 1, "recurrent": 6, "channels": 4},
        {"steps": 1, "batch": 1, "size": 1, "peephole": True},
    ],
    ids=str,
)
def test_lstm_with_peepholes_and_projection(options):
    assert_matches(with_gradients(network("lstm", "sum")), problem("lstm", "sum", **options))


@pytest.mark.parametrize("dtype, cell", [("bf16", "gru"), ("bf16", "lstm"), ("f16", "lbr_augru"), ("f64", "gru")])
def test_float_types(dtype, cell):
    options = {"projection": 12} if cell == "lstm" else {}
    assert_matches(with_gradients(network(cell)), problem(cell, dtype=dtype, layers=2, **options), TOLERANCES[dtype])


@pytest.mark.parametrize("cell, dtype", [("lstm", "f32"), ("augru", "bf16")])
def test_each_instruction_set(cell, dtype, isa):
    assert_matches(with_gradients(network(cell)), problem(cell, batch=2, size=35, dtype=dtype), TOLERANCES[dtype])


@pytest.mark.parametrize("empty", ["steps", "batch", "size", "channels"])
def test_an_empty_axis(empty):
    arrays, function = problem("lbr_gru", **{empty: 0}), with_gradients(network("lbr_gru"))
    descs = {name: tw.Desc(array.shape, "f32", "any") for name, array in arrays.items()}
    assert_close(tw.compile(function, descs)(arrays), reference(function, arrays))


def in_int8(arrays, dtype, zero_point):
    quantized = {"src": tw.quantize(arrays["src"], dtype, scale=1 / 64, zero_point=zero_point)}
    for name in {"weights_layer", "weights_iter", "projection"} & arrays.keys():
        quantized[name] = tw.quantize(arrays[name], "s8", group=(-1, -1, -1, 1, 1)[: arrays[name].ndim])
    return arrays | quantized


@pytest.mark.parametrize(
    "cell, dtype, zero_point, options",
    [("lstm", "u8", 100, {"projection": 12}), ("gru", "u8", 128, {}), ("lstm", "s8", None, {"size": 16})],
)
def test_int8_rounds_the_state_with_the_scale_of_src(cell, dtype, zero_point, options, isa):
    arrays = problem(cell, layers=2, **options)
    quantized, function = in_int8(arrays, dtype, zero_point), network(cell)
    dst, _ = got = function(quantized)
    assert_same(dst * 64, np.rint(dst * 64))
    assert_close(got, reference(function, quantized))  # no value of this data lies near a tie
    np.testing.assert_allclose(dst, function(arrays)[0], atol=3 / 64)


def test_a_quantized_result_and_state():
    arrays = in_int8(problem("gru"), "u8", 128)
    real, state = network("gru")(arrays)
    arrays["state"] = tw.quantize(arrays["state"], "u8", scale=1 / 64, zero_point=128)
    dst, same_state = network("gru", dtype="u8", dst_scale=1 / 64, dst_zero_point=128)(arrays)
    assert_same(dst.values, (real * 64 + 128).astype(np.uint8))
    assert_same(same_state, state)


def test_compressed_weights_leave_the_state_and_gradients_in_float():
    arrays = problem("gru")
    weights = {
        name: tw.quantize(arrays.pop(name), "s8", group=(1, 1, -1, 1, 1)) for name in ("weights_layer", "weights_iter")
    }
    assert_matches(with_gradients(network("gru", **weights)), arrays)


def test_int8_has_no_gradient():
    arrays = in_int8(problem("gru"), "u8", 128)
    with pytest.raises(tw.Unsupported, match="rnn cannot be differentiated in int8"):
        tw.compile(with_gradients(network("gru")), arrays)


def test_any_strides_post_ops_and_out():
    arrays = problem("gru", "concat", size=8, channels=16)
    arrays["src"] = arrays["src"].transpose(1, 0, 2).copy().transpose(1, 0, 2)
    arrays["weights_iter"] = arrays["weights_iter"].transpose(0, 1, 3, 4, 2).copy().transpose(0, 1, 4, 2, 3)
    post = [tw.post.binary(np.arange(16, dtype=np.float32) / 16, "add"), "relu"]
    expected = reference(network("gru", "concat", post=post), arrays)
    got = network("gru", "concat", post=post, out=arrays["src"])(arrays)
    assert got[0] is arrays["src"]
    assert_close(got, expected)


def test_an_operand_may_be_cut_into_groups_along_the_time():
    arrays = problem("augru", steps=5)
    arrays["attention"] = tw.quantize(arrays["attention"], "s8", group=(2, -1, -1))
    assert_matches(network("augru"), arrays)


def test_steps_and_batch_may_be_known_only_at_run_time():
    function, declared = with_gradients(network("lstm", "sum")), problem("lstm", "sum")
    state = tw.Desc((1, 2, "batch", 19), "f32")
    program = tw.compile(function, declared | {"src": tw.Desc(("steps", "batch", 19), "f32"), "state": (state, state)})
    for steps, batch in (4, 7), (1, 1), (0, 3), (2, 0):
        arrays = problem("lstm", "sum", steps=steps, batch=batch)
        with no_new_code():
            got = program(arrays)
        assert_close(got, reference(function, arrays))


def test_a_sequence_may_be_given_in_parts():
    arrays = problem("lstm", steps=6)
    whole, last = network("lstm")(arrays)
    _, state = network("lstm")(arrays | {"src": arrays["src"][:3]})
    rest, state = network("lstm")(arrays | {"src": arrays["src"][3:], "state": state})
    assert_same(rest, whole[3:])
    assert_same(state, last)


def test_constant_weights_are_packed_beforehand_and_a_step_is_two_kernels():
    arrays = problem("lstm", steps=40, without=("state",))
    src = arrays.pop("src")
    program = tw.compile(lambda src: tw.rnn(src, "lstm", **arrays)[0], src)
    assert [kernel.name for kernel in program.kernels] == ["contract", "map", "map", "contract", "map", "map"]
    assert program.explain().count("40 times") == program.profile(src).count("40 times") == 2
    assert_close(program(src), reference(network("lstm"), arrays | {"src": src})[0])
    assert_same(pickle.loads(pickle.dumps(program))(src), program(src))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("varying", ["weights_iter", "src", "state"])
def test_any_operand_may_be_the_only_one_that_is_not_constant(varying, steps):
    constants = problem("gru", steps=steps, layers=2, dtype="f16")
    arrays = {varying: constants.pop(varying)}
    assert_matches(with_gradients(network("gru", **constants)), arrays, TOLERANCES["f16"])


def test_weights_of_any_layout_are_read_as_they_lie():
    arrays = problem("gru")
    declared = {name: tw.Desc(array.shape, "f32", "any") for name, array in arrays.items()}
    program, plain = tw.compile(network("gru"), declared), tw.compile(network("gru"), arrays)
    assert len(program.kernels) < len(plain.kernels)
    assert_same(program(arrays)[0], plain(arrays)[0])


def test_a_training_step_runs_the_forward_pass_once_and_skips_unused_gradients():
    arrays = problem("vanilla")

    def products(function):
        return [kernel.name for kernel in tw.compile(function, arrays).kernels].count("contract")

    assert products(with_gradients(network("vanilla"))) == 6
    assert products(lambda arrays: with_gradients(network("vanilla"))(arrays)[1]["bias"]) == 3


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_backward_with_the_stats_runs_no_forward_pass(cell):
    src, *weights, state = problem(cell).values()
    dst, _, stats = tw.rnn(src, cell, *weights, state=state, return_stats=True)

    def backward(diff, stats=None):
        return tw.backward.rnn(diff, src, cell, *weights, state=state, stats=stats)[:4]

    def products(*inputs):
        program = tw.compile(lambda src, *rest: tw.backward.rnn(rest[0], src, cell, *weights, stats=rest[1:]), *inputs)
        return sum(kernel.name == "contract" and "rnn" in kernel.ops for kernel in program.kernels)

    for got, expected in zip(backward(dst, stats), backward(dst), strict=True):
        np.testing.assert_array_equal(got, expected)
    assert products(src, dst, *stats) == 0 < products(src, dst)


def test_stats_that_were_overwritten_serve_no_later_pass():
    src, *weights, _ = problem("lstm").values()

    def twice(src):
        for tensor in tw.rnn(src, "lstm", *weights, return_stats=True)[2]:
            tensor[...] = 0
        return tw.rnn(src, "lstm", *weights)[0]

    np.testing.assert_allclose(tw.compile(twice, src)(src), tw.rnn(src, "lstm", *weights)[0], atol=1e-6)


def test_a_traced_network_may_write_to_out():
    src, *weights, _ = problem("lbr_gru").values()
    out = np.zeros_like(tw.rnn(-src, "lbr_gru", *weights)[0])  # other data, lest scratch memory hold the right states
    inputs = src, out, *weights
    got = tw.compile(lambda src, out, *weights: tw.rnn(src, "lbr_gru", *weights, out=out)[1], *inputs)(*inputs)
    expected, hidden = tw.rnn(src, "lbr_gru", *weights)
    np.testing.assert_allclose(out, expected, atol=1e-6)
    np.testing.assert_allclose(got, hidden, atol=1e-6)


def test_backward_by_itself():
    arrays = problem("lstm")
    src, weights_layer, weights_iter, bias, state = arrays.values()
    results, expected = reference(with_gradients(network("lstm")), arrays)
    got = tw.backward.rnn(results, src, "lstm", weights_layer, weights_iter, bias, state=state)
    assert_close(got, tuple(expected[name] for name in arrays))
    assert_close(tw.vjp(network("lstm"), arrays)[1](results)[0], expected)


def test_backward_reads_an_operand_that_was_written_after_the_forward_pass():
    arrays = problem("vanilla", without=("state", "bias"))

    def function(src, *weights):
        dst, _ = tw.rnn(src, "vanilla", *weights)
        src[...] = dst
        return tw.backward.rnn(dst, src, "vanilla", *weights)

    first, second = ([array.copy() for array in arrays.values()] for _ in range(2))
    assert_close(tw.compile(function, *first)(*first), reference(function, *second))


def test_any_number_of_threads_gives_the_same_bits():
    arrays, results = problem("lbr_gru", steps=4, batch=24, size=128), []
    program = tw.compile(with_gradients(network("lbr_gru")), arrays)
    for count in 1, 2, 5:
        with threads(count):
            results.append({path: array.tobytes() for path, array in leaves(program(arrays)).items()})
    assert results[0] == results[1] == results[2]


def test_the_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "rnn.py"), run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 100


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    "cell, change, message",
    [
        ("gru", {"cell": "elman"}, "cell: expected one of vanilla, lstm"),
        ("gru", {"direction": "both"}, "direction: expected one of left2right"),
        ("gru", {"direction": "sum"}, "weights_layer: expected shape (1, 2, 19, 3, 19)"),
        ("gru", {"cell": "lstm"}, "weights_layer: expected shape (1, 1, 19, 4, 19)"),
        ("gru", {"cell": "lbr_gru"}, "bias: expected shape (1, 1, 4, 19)"),
        ("gru", {"cell": "augru"}, "attention: expected an array for augru"),
        ("gru", {"activation": "relu"}, "activation: expected tanh"),
        ("gru", {"src": zeros(5, 19)}, "src: expected a shape (steps, batch, channels)"),
        ("gru", {"weights_iter": zeros(1, 1, 8, 3, 19)}, "weights_iter: expected shape (1, 1, 19, 3, 19)"),
        ("gru", {"weights_iter": None}, "weights_iter: expected an array"),
        ("gru", {"weights_layer": zeros(0, 1, 19, 3, 19)}, "weights_layer: expected a fixed number of layers"),
        ("gru", {"weights_layer": zeros(2, 1, 7, 3, 19), "src": zeros(3, 5, 7)}, "src: expected 19 channels"),
        ("gru", {"state": zeros(1, 1, 4, 19)}, "state: expected shape (1, 1, 5, 19)"),
        ("gru", {"peephole": zeros(1, 1, 3, 19)}, "peephole: expected none for gru"),
        ("gru", {"attention": zeros(3, 5, 1)}, "attention: expected none for gru"),
        ("augru", {"attention": zeros(3, 5)}, "attention: expected shape (3, 5, 1)"),
        ("lstm", {"state": zeros(1, 1, 5, 19)}, "state: expected a pair (hidden, cell)"),
        ("lstm", {"projection": zeros(1, 1, 18, 19)}, "projection: expected shape (1, 1, 19, 19)"),
        ("vanilla", {"activation": "gelu"}, "activation: expected one of tanh"),
        ("vanilla", {"alpha": 0.5}, "alpha: expected none"),
    ],
)
def test_errors_name_the_argument(cell, change, message):
    with refused(f"rnn: {message}"):
        tw.rnn(**problem(cell) | {"cell": cell} | change)


@pytest.mark.further
@pytest.mark.parametrize("engine", ["reference", "cpu"])
@pytest.mark.parametrize("direction, layers", [("left2right", 2), ("concat", 1)])  # PyTorch joins after every layer
@pytest.mark.parametrize(
    "cell, module, order, options",
    [
        ("vanilla", "RNN", [0], {}),
        ("lstm", "LSTM", [0, 1, 2, 3], {"projection": 11}),
        ("lbr_gru", "GRU", [1, 0, 2], {}),
    ],
)
def test_against_pytorch_and_its_autograd(torch, cell, module, order, options, direction, layers, engine):
    arrays = problem(cell, direction, layers=layers, dtype="f64", **options)
    given = map_leaves(lambda array, _: torch.tensor(array, requires_grad=True), arrays)
    parameters = {}
    for index in np.ndindex(layers, DIRECTIONS[direction]):
        bias, suffix = given["bias"][index], f"_l{index[0]}" + "_reverse" * index[1]
        for name, ours in ("weight_ih", "weights_layer"), ("weight_hh", "weights_iter"):
            parameters[name + suffix] = given[ours][index][:, order].flatten(1).T
        parameters["bias_ih" + suffix] = bias[order].flatten()
        parameters["bias_hh" + suffix] = torch.cat(
            [bias[:2] * 0, bias[3:]] if cell == "lbr_gru" else [bias * 0]
        ).flatten()
        if options:
            parameters["weight_hr" + suffix] = given["projection"][index].T
    settings = {"bidirectional": direction == "concat"} | ({"proj_size": 11} if options else {})
    model = getattr(torch.nn, module)(arrays["src"].shape[2], 19, layers, dtype=torch.float64, **settings)
    state = map_leaves(lambda state, _: state.flatten(0, 1), given["state"])
    dst, state = torch.func.functional_call(model, parameters, (given["src"], state))
    results = dst, map_leaves(lambda state, _: state.unflatten(0, (layers, -1)), state)
    sum((result**2).sum() / 2 for result in leaves(results).values()).backward()
    expected = map_leaves(lambda x, _: x.detach().numpy(), (results, map_leaves(lambda x, _: x.grad, given)))
    got = tw.compile(with_gradients(network(cell, direction)), arrays, engine=engine)(arrays)
    assert_close(got, expected, TOLERANCES["f64"])


@pytest.mark.parametrize("cell, options", [("gru", {}), ("augru", {}), ("lbr_augru", {}), ("lstm", {"peephole": True})])
def test_the_gradients_that_pytorch_lacks_match_differences(cell, options):
    arrays, rng = problem(cell, "sum", layers=2, size=4, dtype="f64", **options), np.random.default_rng(1)
    program = tw.compile(with_gradients(network(cell, "sum")), arrays, engine="reference")
    way = map_leaves(lambda array, _: rng.standard_normal(array.shape), arrays)

    def loss(distance):
        moved = map_leaves(lambda array, path: array + distance * leaves(way)[path], arrays)
        return sum((result**2).sum() / 2 for result in leaves(program(moved)[0]).values())

    derivative = sum((gradient * leaves(way)[path]).sum() for path, gradient in leaves(program(arrays)[1]).items())
    assert (loss(1e-6) - loss(-1e-6)) / 2e-6 == pytest.approx(derivative, rel=1e-6)
