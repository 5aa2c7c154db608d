"""Each pass over the graph by itself: what it does, and what it must leave alone."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import f32, integers
from tests.unit.compiler.plans import names_after, nodes_after, overwriting
from tilewright.compiler.passes.graph.attention import recognise_attention
from tilewright.compiler.passes.graph.batch_norm import fold_batch_norms
from tilewright.compiler.passes.graph.clamps import drop_idle_clamps
from tilewright.compiler.passes.graph.gelu import recognise_gelu
from tilewright.compiler.passes.graph.layouts import arrange_results, choose_layouts
from tilewright.compiler.passes.graph.padding import absorb_padding
from tilewright.compiler.passes.graph.post_ops import MAX_POST_OPS, make_post_ops
from tilewright.compiler.passes.graph.quantized import keep_quantized
from tilewright.compiler.passes.graph.renaming import rename_updates
from tilewright.compiler.tracing.tracer import trace
from tilewright.primitives.movement.views import Arrange

X, IMAGE, WEIGHTS = integers(4, 6), integers(1, 2, 5, 5), integers(2, 2, 3, 3)
BORDER = [(0, 0), (0, 0), (1, 2), (0, 1)]


@pytest.mark.parametrize(("row", "is_known"), [(3, True), (2, False)])
def test_a_clamp_goes_only_where_the_program_requires_that_size(row, is_known):
    graph = drop_idle_clamps(trace(lambda x: x[:4] + x[row], [f32("n", 3)]).graph)
    assert isinstance(graph.outputs[0].shape[0], int) == is_known


@pytest.mark.parametrize(
    ("target", "is_renamed"),
    [
        (lambda x: x * 2, True),
        (lambda x: x, False),
        (lambda x: (x * 2)[1:], False),
        (lambda x: ((y := x * 2), y.T)[0], False),
        (lambda x: tw.reorder(x, f32(4, 6, layout="ba")), False),
    ],
    ids=["own", "input", "view", "viewed", "chosen layout"],
)
def test_an_update_becomes_a_new_value_only_where_nobody_can_tell(target, is_renamed):
    def function(x):
        y = target(x)
        before = y + 1
        y *= 3
        return before, y

    assert any(node.in_place for node in nodes_after(rename_updates, function, X)) != is_renamed


def test_a_convolution_takes_over_padding_with_zeros():
    [node] = nodes_after(absorb_padding, lambda x: tw.conv(tw.pad(x, BORDER), WEIGHTS, padding=1), IMAGE)
    assert node.operation.padding == ((2, 3), (1, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tw.conv(tw.pad(x, BORDER, value=1), WEIGHTS),
        lambda x: tw.conv(tw.pad(x, BORDER, "edge"), WEIGHTS),
        lambda x: tw.conv(tw.pad(x, [(1, 0), *BORDER[1:]]), WEIGHTS),
        lambda x: tw.pool(tw.pad(x, BORDER), "max", 2),
        overwriting(lambda x: tw.pad(x, BORDER), lambda y: tw.conv(y, WEIGHTS)),
    ],
)
def test_other_padding_stays(function):
    assert "pad" in names_after(absorb_padding, function, IMAGE)


def normalised(x):
    return tw.batch_norm(x, integers(2), integers(2, seed=1), mean=integers(2, seed=2), variance=np.float32([4, 9]))


@pytest.mark.parametrize(
    ("function", "is_folded"),
    [
        (lambda x: normalised(tw.conv(x, WEIGHTS, integers(2))), True),
        (lambda x: normalised(tw.conv(x, WEIGHTS[:, :1], groups=2)), True),
        (lambda x: normalised(tw.deconv(x, WEIGHTS)), True),
        (lambda x: normalised(tw.inner_product(x, integers(2, 2, 5, 5))), True),
        (lambda x: normalised(x.reshape(5, 10) @ tw.reorder(integers(2, 10)).T), True),
        (lambda x: normalised(tw.conv(x, x.transpose(1, 0, 2, 3), groups=2)), False),  # weights that come at the call
        (lambda x: normalised(tw.conv(x, WEIGHTS, post=["relu"])), False),
        (lambda x: normalised(tw.conv(x, WEIGHTS.astype(np.float16))), False),
        (lambda x: normalised(y := tw.conv(x, WEIGHTS)) + y, False),
        (lambda x: tw.batch_norm(tw.conv(x, WEIGHTS)), False),  # the batch's own statistics
        (overwriting(lambda x: tw.conv(x, WEIGHTS), normalised), False),
    ],
)
def test_a_batch_norm_folds_only_into_constant_f32_weights(function, is_folded):
    assert ("batch_norm" not in names_after(fold_batch_norms, function, IMAGE)) == is_folded


def winograd(x, algorithm="winograd"):
    return tw.conv(x, WEIGHTS, padding=1, algorithm=algorithm)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: tw.relu(x + winograd(x)) * 2, ["conv"]),
        (lambda x: x - winograd(x), ["conv", "binary"]),
        (lambda x: tw.relu(winograd(x, "direct")), ["conv", "eltwise"]),
        (lambda x: (y := winograd(x)) * y, ["conv", "binary"]),
        (lambda x: winograd(x) + integers(3, 1, 1, 1), ["conv", "binary"]),
        (lambda x: sum([x] * (MAX_POST_OPS + 1), winograd(x)), ["conv", "binary"]),
    ],
)
def test_what_follows_winograd_becomes_post_ops(function, left):
    assert names_after(make_post_ops, function, IMAGE) == left


def dequantized(values, zero_point=None):
    return tw.dequantize(tw.Quantized(values, 0.5, zero_point))


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda x: dequantized(x, 3) @ dequantized(x).T, True),
        (lambda x: dequantized(x).reshape(6, 4) @ X, True),
        (lambda x: tw.pool(dequantized(x).reshape(1, 4, 6), "max", 2), True),
        (lambda x: tw.matmul(dequantized(x).astype("bf16"), X.T, fpmath="bf16"), True),
        (lambda x: tw.matmul(dequantized(x).astype("bf16"), X.T, fpmath="strict"), False),
        (lambda x: tw.dequantize(tw.Quantized(x, X[:, :1])).reshape(6, 4) @ X, False),  # the scales have no such view
        (lambda x: dequantized(x) @ np.full((6, 3), 1 << 28, np.int32), False),  # the sum might leave 32 bits
        (lambda x: dequantized(x) @ tw.Quantized(np.full((6, 3), 1 << 28, np.int32), 1.0), False),
        (lambda x: (y := dequantized(x, 1 << 17)) @ y.T, False),
        (overwriting(dequantized, lambda y: y @ X.T), False),
    ],
)
def test_products_and_pools_read_quantized_values_where_that_is_exact(function, is_kept):
    assert ("dequantize" not in names_after(keep_quantized, function, np.int8(X))) == is_kept


def test_a_network_of_windows_is_channels_last_inside_and_like_its_input_outside():
    nodes = nodes_after(choose_layouts, lambda x: tw.pool(tw.relu(tw.conv(x, WEIGHTS)), "max", 2), IMAGE)
    entry, *_, leaving = (node.operation for node in nodes)
    assert (tuple(entry.order), leaving.order) == ((0, 2, 3, 1), entry.src)


def test_one_window_keeps_the_layout_that_it_is_given():
    assert names_after(choose_layouts, lambda x: tw.relu(tw.conv(x, WEIGHTS)), IMAGE) == ["conv", "eltwise"]


@pytest.mark.parametrize(
    ("function", "is_view"),
    [
        (lambda x: tw.reorder(x * 2, f32(4, 6, layout="ba")), True),
        (lambda x: tw.reorder(x, f32(4, 6, layout="ba")), False),
        (lambda x: tw.reorder(x * 2, tw.Desc((4, 6), "f16", "ba")), False),
        (lambda x: tw.reorder(x * 2, f32(4, 6, layout="aB2b")), False),
    ],
)
def test_a_last_reorder_that_only_fixes_a_layout_becomes_a_view(function, is_view):
    assert isinstance(nodes_after(arrange_results, function, X)[-1].operation, Arrange) == is_view


@pytest.mark.parametrize(
    ("function", "is_attention"),
    [
        (lambda x: tw.softmax(x @ x.T * 0.5) @ x, True),
        (lambda x: x.T @ tw.softmax(x @ x.T, 0), True),
        (lambda x: (tw.softmax(scores := x @ x.T) + scores) @ x, False),
        (lambda x: ((p := tw.softmax(x @ x.T)) @ x, p), False),
        (overwriting(lambda x: x @ x.T, lambda scores: tw.softmax(scores) @ X), False),
    ],
)
def test_attention_is_recognised_where_nothing_else_needs_the_scores(function, is_attention):
    names = names_after(recognise_attention, function, X / 4)
    assert ("attention" in names, "softmax" in names) == (is_attention, not is_attention)


ROOT_TWO = np.float32(2**0.5)


def erf(x):
    return tw.eltwise(x, "erf")


@pytest.mark.parametrize(
    ("function", "is_gelu"),
    [
        (lambda x: x * (erf(x / ROOT_TWO) + 1) * 0.5, True),
        (lambda x: 0.5 * x * (1 + erf(0.5**0.5 * x)), True),
        (lambda x: x * (0.5 * (erf(x / ROOT_TWO) + 1)), True),
        (lambda x: x * (erf(x / 1.41) + 1) * 0.5, False),
        (lambda x: x * (erf(ROOT_TWO / x) + 1) * 0.5, False),
        (lambda x: x * (erf(tw.Quantized(x, np.float32(2))) + 1) * 0.5, False),
        (lambda x: (x + 1) * (erf(x / ROOT_TWO) + 1) * 0.5, False),
    ],
)
def test_gelu_is_recognised_however_its_factors_are_ordered(function, is_gelu):
    nodes = nodes_after(recognise_gelu, function, np.float32([-np.inf, -3, -0.5, 1, np.inf, np.nan]))
    assert ("gelu_erf" in [node.operation.labels[0] for node in nodes]) == is_gelu
