"""Each operation against the reference, on each instruction set."""

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_exact, assert_same, channels_last, integers
from tests.support.problems import BINARY, ELTWISE, GENERATORS
from tests.support.ways import check_against_reference

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("kind", GENERATORS)
def test_random_problem(kind, seed):
    check_against_reference(kind, seed)


@pytest.mark.parametrize("algorithm", BINARY)
def test_each_binary_algorithm_alone_and_as_a_post_op(algorithm):
    a, b, other = integers(7, 3), integers(3, 19), integers(19)
    assert_exact(lambda x, other: tw.binary(x, other, algorithm), a @ b, other)
    assert_exact(lambda a, b, other: tw.matmul(a, b, post=[tw.post.binary(other, algorithm)]), a, b, other)


@pytest.mark.parametrize("algorithm", ELTWISE, ids=str)
def test_an_eltwise_post_op_gives_what_the_operation_gives(algorithm):
    a, b = integers(7, 3) / 8, integers(3, 19)
    assert_same(tw.matmul(a, b, post=[tw.post.eltwise(*algorithm)]), tw.eltwise(a @ b, *algorithm))


@pytest.mark.parametrize(
    ("short", "algorithm"),
    [("relu", "relu"), ("gelu", "gelu_erf"), ("silu", "swish"), ("sigmoid", "logistic"), ("tanh", "tanh")],
)
def test_short_forms(short, algorithm):
    x = integers(37)
    assert_same(getattr(tw, short)(x), tw.eltwise(x, algorithm))


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "columns", "k"), [(1, 1000, 2048), (1301, 67, 130), (13, 4099, 70), (20, 70, 9001), (301, 530, 1100)]
)
def test_matmul_over_several_cache_blocks(rows, columns, k):
    def layer(a, b, bias):
        return tw.matmul(a, b, bias, post=["relu"])

    assert_exact(layer, integers(rows, k), integers(k, columns), integers(columns))


@pytest.mark.large
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("inputs", "outputs", "side", "taps", "stride"),
    [(3, 64, 112, 7, 2), (64, 64, 56, 3, 1), (256, 512, 28, 1, 2), (512, 512, 7, 3, 1), (2048, 512, 7, 1, 1)],
)
def test_conv_at_resnet_sizes(inputs, outputs, side, taps, stride, layout):
    def layer(x, w, bias):
        return tw.conv(x, w, bias, stride=stride, padding=taps // 2, algorithm="direct", post=["relu"])

    assert_exact(
        layer, layout(integers(1, inputs, side, side)), integers(outputs, inputs, taps, taps), integers(outputs)
    )


def test_a_sum_post_op_counts_once_however_k_is_blocked():
    a, b, out = integers(9, 9001), integers(9001, 33), integers(9, 33)
    expected = a @ b + 2 * out
    assert tw.matmul(a, b, post=[tw.post.sum(2)], out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "operation",
    [
        tw.relu,
        lambda x: tw.conv(x, integers(6, 5, 3, 3)),
        lambda x: tw.pool(x, "max", 2),
        lambda x: tw.softmax(x, 1),
        lambda x: tw.binary(x, integers(5, 1, 1), "add"),
    ],
)
def test_a_result_is_laid_out_like_src(operation, layout):
    result = operation(layout(integers(2, 5, 8, 9)))
    assert result.strides == layout(np.empty(result.shape, np.float32)).strides


@pytest.mark.parametrize(
    ("algorithm", "empty"), [("max", np.finfo(np.float32).min), ("avg_include_padding", 0), ("avg_exclude_padding", 0)]
)
def test_a_window_of_padding_alone(algorithm, empty):
    def pool(x):
        return tw.pool(x, algorithm, 1, padding=1)

    x = np.float32([[[1, -2]]])
    assert_same(pool(x), np.float32([[[empty, 1, -2, empty]]]))
    assert_exact(pool, x)


def test_out_may_be_an_input():
    x, w = integers(40, 40), integers(40, 40, seed=1)
    for operation in [
        lambda x, **out: tw.relu(x, **out),
        lambda x, **out: tw.matmul(x, w, **out),
        lambda x, **out: tw.matmul(w, x, **out),
        lambda x, **out: tw.binary(x, x.T, "sub", **out),
        lambda x, **out: tw.binary(x, x[0], "add", **out),
        lambda x, **out: tw.softmax(x, **out),
        lambda x, **out: tw.reorder(x[::-1], **out),
        lambda x, **out: tw.gather(x, np.arange(40)[::-1], **out),
    ]:
        out = x.copy()
        assert operation(out, out=out) is out
        assert_same(out, operation(x))


def test_out_may_overlap_an_input_in_part():
    x = integers(1000)
    expected = np.maximum(x[:-3], 0)
    assert_same(tw.relu(x[:-3], out=x[3:]), expected)


def test_a_python_number_never_widens_an_array():
    x = np.float32([0.1, 0.2, 3])
    assert_same(tw.binary(x, 0.1, "mul"), x * 0.1)
    assert_same(tw.binary(2, x, "sub"), 2 - x)
    assert_same(tw.binary(x, 0.1, "gt"), np.float32([0, 1, 1]))
    assert_exact(lambda x: tw.binary(x, 0.1, "gt"), x)
