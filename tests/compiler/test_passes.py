"""The passes together keep the reference engine's results. tests/unit/compiler/ takes them one at a time."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.graph import graphs
from tests.support import assert_same, channels_last, f32, integers, reference, refused


def fused(function, *arrays, inputs=None, tolerance=0):
    """What each kernel does, once the results and the arrays have been checked."""
    program, theirs = tw.compile(function, *(inputs or arrays)), [array.copy() for array in arrays]
    results = program(*arrays), reference(function, *theirs)
    got, expected = (result if isinstance(result, tuple) else (result,) for result in results)
    for a, b in zip([*got, *arrays], [*expected, *theirs], strict=True):
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=tolerance, atol=tolerance, strict=True)
    return [" ".join(kernel.ops) for kernel in program.kernels]


def statistics(channels):
    """Of a batch norm that is exact on whole numbers."""
    scale, shift, mean = (integers(channels, seed=seed) for seed in range(3))
    return {"scale": scale, "shift": shift, "mean": mean, "variance": np.full(channels, 4, np.float32), "eps": 0}


@pytest.mark.parametrize("number", [*range(20), *(pytest.param(n, marks=pytest.mark.further) for n in range(20, 120))])
def test_random_graphs_give_the_reference_results(number):
    graphs.check(number)


def test_a_spelled_out_activation_joins_its_product(isa):
    def layer(x):
        h = x @ (integers(24, 70) / 8) + integers(70)
        return 0.5 * h * (1 + tw.tanh(0.8 * (h + 0.04 * h * h * h))) + x[:, :1]

    assert len(fused(layer, integers(9, 24), inputs=[f32("n", 24)], tolerance=1e-5)) == 1


@pytest.mark.parametrize(
    "producer",
    [
        lambda x: tw.pool(x, "max", 3, padding=1),
        lambda x: tw.conv(x, integers(16, 1, 3, 3), padding=1, groups=16),
        lambda x: tw.reduce(x, "sum", (2, 3), keepdims=True),
        lambda x: tw.softmax(x, 1),
        lambda x: tw.attention(x, x, x),
    ],
)
def test_every_kind_of_kernel_takes_an_epilogue(producer):
    x = channels_last(integers(2, 16, 9, 20))
    before, after = len(tw.compile(producer, x).kernels), fused(lambda x: tw.relu(producer(x) - 1), x, tolerance=1e-4)
    assert len(after) == before
    assert any(ops.endswith("sub relu") for ops in after)


def test_a_value_that_is_needed_too_is_stored_by_the_same_kernel():
    assert fused(lambda x: ((h := x @ integers(8, 20)), tw.relu(h)), integers(7, 8)) == ["matmul relu"]


def test_a_map_joins_the_reduction_that_reads_it():
    assert fused(lambda x, y: tw.reduce((x - y) ** 2, "sum", 1), integers(4, 50), integers(50)) == ["sub square reduce"]
    assert len(fused(lambda x, y: tw.softmax(x * 0.5 + y), integers(4, 50), integers(50), tolerance=1e-6)) == 1


@pytest.mark.parametrize("axis", [0, 2])
def test_a_spelled_out_softmax_or_norm_is_one_kernel(axis, isa):
    def over(algorithm, x):
        return tw.reduce(x, algorithm, axis, keepdims=True)

    def softmax(x):
        powers = tw.eltwise(x - over("max", x), "exp")
        return powers / over("sum", powers)

    def layer_norm(x):
        centred = x - over("mean", x)
        return centred / (over("mean", centred**2) + 0.1) ** 0.5 * integers(37) + 1

    def rms_norm(x):
        return x * (over("mean", x**2) + 0.1) ** -0.5

    for function in softmax, layer_norm, rms_norm:
        assert len(fused(function, integers(20, 3, 37), inputs=[f32(20, "n", 37)], tolerance=1e-5)) == 1


def test_each_part_of_a_concat_or_a_deconvolution_takes_the_epilogue():
    x = channels_last(integers(2, 16, 5, 5))
    phases = fused(lambda x: tw.relu(tw.deconv(x, integers(16, 20, 3, 3), stride=2) + integers(20, 1, 1)), x)
    assert phases == ["deconv add relu"] * 4
    assert fused(lambda x: tw.relu(tw.concat([x, x - 1], 1)), x) == ["concat relu", "sub concat relu"]
    fused(
        lambda x: tw.concat([(y := x @ integers(8, 20))[None], (x @ integers(8, 20, seed=1))[None]], 0) * y,
        integers(5, 8),
    )


def test_a_mask_of_indices_is_never_stored():
    def masked(x):
        return tw.select(tw.binary(tw.iota(x.shape, 0), tw.iota(x.shape, 1), "ge", dtype="bool"), x, 0)

    [ops] = fused(masked, integers(20, 20))
    assert "iota" in ops


def test_long_chains_are_cut():
    def chain(x):
        for _ in range(140):  # each is four parts of a formula, one inside the other
            x = tw.eltwise(x, "clip", -3, 3)
        return x

    assert len(fused(chain, integers(3))) == 2


@pytest.mark.parametrize("tokens", [12, "n"])
def test_heads_are_split_and_merged_without_a_copy(tokens, isa):
    def heads(x):
        split = (x @ integers(10, 96)).reshape(2, x.shape[1], 3, 32).transpose(0, 2, 1, 3)
        split = tw.reorder(split * 2, tw.Desc(split.shape, "f32"))
        return (split @ integers(3, 32, 16)).transpose(0, 2, 1, 3).reshape(2, x.shape[1], 48) + 1

    assert len(fused(heads, integers(2, 12, 10), inputs=[f32(2, tokens, 10)])) == 2


def test_an_axis_is_merged_with_a_run_time_one_inside_it():
    def function(x, y):
        return (x + 1).transpose(0, 2, 1).reshape(y.shape) * y

    inputs = f32("m", "n", 16), f32("m", 16 * f32("n").shape[0])
    assert len(fused(function, integers(2, 5, 16), integers(2, 80), inputs=inputs)) == 1


def test_producers_write_into_a_concat_or_a_cache():
    def joined(x):
        return tw.concat([tw.relu(x @ integers(8, 20)), x @ integers(8, 7), x * 2], 1)

    def cached(x, cache):
        cache[3:8] = x @ integers(8, 20) + 1
        return cache * 2

    assert fused(joined, integers(5, 8)) == ["matmul relu concat", "matmul concat", "mul concat"]
    assert fused(cached, integers(5, 8), integers(9, 20)) == ["matmul add reorder", "mul"]


def test_an_update_that_nobody_sees_fuses():
    def layer(x):
        h = x @ integers(8, 8)
        h += x
        return tw.relu(h, out=h)

    assert fused(layer, integers(5, 8)) == ["matmul add relu"]


def test_writes_in_place_keep_their_order():
    def shifted(x):
        x[1:] = x[:-1] * 2
        return x + 0

    def overtaken(x, y):
        early, product = x * 2, y @ integers(6, 6)
        x[...] = y
        y[...] = 7
        return early + product + x

    def own_operand(x):
        x[...] = tw.relu(x @ integers(200, 200))
        return x

    fused(shifted, integers(100))
    fused(overtaken, integers(4, 6), integers(4, 6, seed=1))
    fused(own_operand, integers(9, 200))


def test_nothing_is_read_or_written_before_the_check_that_it_relies_on():
    def function(x, indices, target):
        h = x @ integers(4, 16)
        picked = tw.gather(integers(5, 16), indices + 1)
        target[...] = h
        return h + picked

    target = np.zeros((3, 16), np.float32)
    arrays = integers(3, 4), np.int32([0, 1, 1 << 30]), target
    with refused("gather: indices"):
        tw.compile(function, *arrays)(*arrays)
    assert not target.any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_rounding_may_go_and_a_cast_stays(dtype):
    x, step = np.full(20, 4096, tw.Desc((), dtype).dtype.numpy), np.ones(20, tw.Desc((), dtype).dtype.numpy)
    assert (tw.compile(lambda x, y: x + y - x, x, step)(x, step) == 1).all()
    for function in (
        lambda x, y: (x + y).astype(dtype) - x,
        lambda x, y: (x.astype("f32") + y).astype(dtype) - x,
        lambda x, y: (x + y).reshape(4, 5).T.reshape(20).astype(dtype) - x,
    ):
        assert not tw.compile(function, x, step)(x, step).any()


def test_a_result_takes_the_place_of_a_spent_operand():
    def residual(x):
        h = x @ integers(8, 20)
        return (h + tw.relu(h @ integers(20, 4)) @ integers(4, 20)) @ integers(20, 3)

    fused(residual, integers(5, 8))
    kernels = tw.compile(residual, f32(5, 8))._build.plan.kernels
    assert sum(bool(kernel.reads() & kernel.writes()) for kernel in kernels) == 1


def test_what_fusion_makes_constant_may_share_memory_with_what_is_not():
    first, weights = integers(4, 16), integers(16, 16, seed=1)

    def function(x, y, iota=lambda shape: tw.iota(shape, 1, dtype="f32")):
        table = (iota((x.shape[0], 4))[:1] + 1) @ first  # the run-time size drops out only when the slice is fused
        derived = table @ weights @ weights
        return (y @ weights + table) @ weights + derived

    x, y = integers(3), integers(1, 16)
    expected = function(x, y, lambda shape: np.indices(shape, np.float32)[1])
    assert_same(tw.compile(function, f32("n"), y)(x, y), expected)


def test_a_batch_norm_is_folded_into_constant_weights():
    def layer(x):
        return tw.relu(tw.batch_norm(tw.conv(x, integers(20, 3, 3, 3), integers(20), groups=2), **statistics(20)))

    assert fused(layer, channels_last(integers(2, 6, 5, 5))) == ["conv relu"]


def test_a_batch_norm_after_other_weights_is_an_epilogue():
    x, weights = channels_last(integers(2, 6, 5, 5)), integers(20, 6, 1, 1)
    assert fused(lambda x, w: tw.batch_norm(tw.conv(x, w), **statistics(20)), x, weights) == ["conv batch_norm"]


def test_dequantize_operation_quantize_is_one_integer_kernel(isa):
    def layer(x, fpmath="strict", between="f32"):
        src = tw.dequantize(tw.Quantized(x, 0.5, 3)).astype(between).reshape(12, 24)
        weights = tw.dequantize(tw.quantize(integers(40, 24), "s8", scale=np.full((40, 1), 0.25, np.float32)))
        y = tw.matmul(src, weights.astype(between).T, fpmath=fpmath, dtype="f32")
        return tw.quantize(tw.relu(y + integers(40)).astype(between), "u8", scale=2.0).values

    def is_in_integers(function):
        return not tw.compile(function, x)._build.plan.kernels[-1].dot.acc.is_float

    x = (integers(3, 4, 24) + 4).astype(np.uint8)
    assert fused(layer, x)[-1] == "matmul add relu reorder quantize"
    assert is_in_integers(layer)
    assert is_in_integers(lambda x: layer(x, "bf16", "bf16"))
    assert not is_in_integers(lambda x: layer(x, "strict", "bf16"))


def test_a_sum_that_integers_might_not_hold_stays_in_floats():
    x = np.full((1, 1 << 17), 128, np.uint8)
    fused(lambda x: (y := tw.dequantize(tw.Quantized(x, 1.0))) @ y.T, x)


def test_a_network_runs_channels_last_between_its_edges():
    def network(x):
        y = tw.relu(tw.conv(x, integers(16, 16, 3, 3), padding=1))
        y = x + tw.conv(y, integers(16, 1, 3, 3), padding=1, groups=16)
        return tw.relu(tw.conv(tw.pool(y, "max", 2), np.sign(integers(16, 16, 3, 3))))

    x = integers(2, 16, 16, 16)
    assert fused(network, x) == ["reorder", "conv relu", "conv add", "pool", "conv relu reorder"]
    assert fused(network, channels_last(x)) == ["conv relu", "conv add", "pool", "conv relu"]
    assert [tw.compile(network, each).outputs[0].layout for each in (x, channels_last(x))] == ["abcd", "acdb"]


def test_a_pickle_holds_the_graph_as_it_was_traced():
    def function(x):
        return tw.batch_norm(tw.conv(tw.conv(x, integers(6, 6, 1, 1)), integers(6, 6, 1, 1)), **statistics(6))

    x = integers(1, 6, 4, 4)
    restored = pickle.loads(pickle.dumps(tw.compile(function, x)))
    assert [node.operation.name for node in restored._signature.graph.nodes] == ["conv", "conv", "batch_norm"]
    assert_same(restored(x), reference(function, x))


def test_a_program_can_be_called_on_traced_values():
    def layer(x):
        return tw.pool(tw.conv(x, integers(20, 3, 3, 3), stride=2, padding="same"), "max", 2).reshape(x.shape[0], -1)

    inner, x = tw.compile(layer, f32("n", 3, "h", 8)), channels_last(integers(2, 3, 9, 8))
    inner(x)
    for desc in (x, f32("h", 3, "n", 8, layout="nhwc")):
        assert_same(tw.compile(lambda x: inner(x + 1) - inner(x), desc)(x), reference(layer, x + 1) - inner(x))
    gradients = [tw.vjp(function, x)[1](integers(2, 80))[0] for function in (inner, layer)]
    assert_same(*gradients)


def test_a_called_program_writes_and_copies_as_it_does_alone():
    def step(cache, token, position):
        cache[position] = token
        cache[0] += token
        return token

    def twice(cache, position):
        kept = inner(cache, cache[0], position)
        inner(cache, kept, position + 1)[...] = 0
        inner(cache, kept, 1, out=kept)
        return kept

    inner, (ours, theirs) = tw.compile(step, f32(5, 4), f32(4), 0), (integers(5, 4) for _ in range(2))
    assert_same(tw.compile(twice, ours, 0)(ours, 2), twice(theirs, 2))
    assert_same(ours, theirs)
    with refused("slice: index"):
        tw.compile(twice, ours, 0)(ours, 4)
    with refused("slice: index"):
        tw.compile(lambda cache: inner(cache, cache[0], 5), ours)
    with refused("program: token: expected shape (4,)"):
        tw.compile(lambda cache: inner(cache, cache[0, 1:], 0), ours)
    with refused("program: token: expected type f32"):
        tw.compile(lambda cache: inner(cache, cache[0].astype("f64"), 0), ours)
    with refused("reorder: out"):
        tw.compile(lambda token: inner(ours, token, 0), f32(4))
