"""How a node's arguments reach its rule, and the points at which torch's arithmetic is its own."""

import ast
import inspect
import math
import textwrap

import pytest
import torch

import tilewright as tw
from tests.frontends.torch.support import assert_alike, compiled, normal
from tilewright.torch import record
from tilewright.torch.operators.rule import RULES, rule_for

pytestmark = pytest.mark.further
F, aten = torch.nn.functional, torch.ops.aten
INF, NAN = math.inf, math.nan


def schemas_of(rule):
    """Of the overloads that it serves, and that a graph without writes in place can hold."""
    for name in (name for name, own in RULES.items() if own is rule):
        namespace = torch.ops.prims if name.startswith("prims.") else aten
        packet = getattr(namespace, name.removeprefix("prims.").split(".")[0])
        for target in (getattr(packet, overload) for overload in packet.overloads()):
            is_named = name in (str(target).removeprefix("aten."), str(packet).removeprefix("aten."))
            if is_named and torch._C._dispatch_has_kernel(target.name()) and not target._schema.is_mutable:
                assert rule_for(target) is rule
                yield target._schema


def test_each_argument_reaches_its_rule_or_is_declared_idle_or_is_refused():
    for rule in set(RULES.values()):
        schemas = [*schemas_of(rule)]
        assert schemas, rule.function
        for schema in schemas:
            usual = {argument.name: argument.default_value for argument in schema.arguments}
            leading, named = rule.bind(schema, (), usual)
            inspect.signature(rule.function).bind("ctx", *leading, **named, **rule.settings)
            for name in usual.keys() - rule.ignores:
                try:
                    leading, named = rule.bind(schema, (), usual | {name: "unusual"})
                except tw.Unsupported as error:
                    assert name in str(error)
                else:
                    assert "unusual" in (*leading, *named.values()), (schema, name)


def test_a_rule_reads_all_that_it_takes_and_names_only_arguments_that_exist():
    for rule in set(RULES.values()):
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(rule.function))).body
        read = {node.id for statement in definition.body for node in ast.walk(statement) if isinstance(node, ast.Name)}
        assert not definition.args.vararg, rule.function
        assert read >= {*rule.leading, *rule.named, *["window"] * bool(definition.args.kwarg)}, rule.function
        assert rule.ignores <= {argument.name for schema in schemas_of(rule) for argument in schema.arguments}


def test_an_argument_that_is_not_read_leaves_the_node_to_torch():
    def function(x):
        return (
            F.avg_pool2d(x, 2, divisor_override=3) + 1,
            aten.elu(x, 1, 2, 3),
            aten.elu(x, 1, 2, 1),
        )

    with record() as report:
        assert_alike(compiled(function)(normal(1, 4, 4)), function(normal(1, 4, 4)))
    reasons = {f"its argument {item} is not translated" for item in ("divisor_override=3", "input_scale=3")}
    assert {reason for _, reason in report.left} == reasons and report.left.total() == 2


def test_exact_points_and_torchs_own_rules():
    tensor = torch.tensor
    cases = [
        (lambda x: x.log2().floor(), [tensor([8192.0])], [13]),
        (lambda x: x.log10().floor(), [tensor([1e3, 1e6], dtype=torch.float64)], [3, 6]),
        (lambda x: x.log2().floor(), [tensor([8160.0]).bfloat16()], [13]),  # the logarithm is rounded first
        (lambda x: (x * 10).long(), [tensor([0.7]).bfloat16()], [7]),
        (torch.cos, [tensor([0.0])], [1]),
        (lambda x: x % 3, [tensor([1e17, 1e18, 1e20])], [1, 1, 2]),
        (lambda x: x.fmod(3), [tensor([1e17, 1e18, -1e20])], [1, 1, -2]),
        (lambda a, b: a.div(b, rounding_mode="trunc"), [tensor([2.0, -3]), tensor([0.2, 0.1])], [10, -30]),
        (torch.sign, [tensor([NAN])], [0]),
        (lambda a, b: a // b, [tensor([2, INF]), tensor([0.2, 2])], [9, NAN]),
        (lambda x: x % 0.3, [tensor([1000.0]).bfloat16()], [0.203125]),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[1].flatten(), [tensor([[[NAN, 1], [NAN, 2]]])], [2]),
        (lambda x: torch.stack([F.gelu(x), F.silu(x), F.hardswish(x)]), [tensor(-INF)], [NAN] * 3),
        (lambda a, b: a**b, [tensor([3]).byte(), tensor([100]).byte()], [3**100 % 256]),
        (lambda x: x.std(0, keepdim=True) > 1e38, [tensor([1e38, -1e38])], [True]),
        (lambda x: F.interpolate(x, 3, mode="linear").flatten(), [tensor([[[-INF, 1]]])], [-INF, -INF, 1]),
    ]
    functions, inputs, expected = zip(*cases)
    x, image = tensor([NAN, 0, -2]).requires_grad_(), tensor([[[NAN, 1], [NAN, 2]]]).requires_grad_()

    def function(inputs, x, image):
        return [f(*each) for f, each in zip(functions, inputs)], x.abs().sum() + F.max_pool2d(image, 2).sum()

    with record() as report:
        results, total = compiled(function, fullgraph=True)(inputs, x, image)
        total.backward()
    for result, values in zip(results, expected, strict=True):
        torch.testing.assert_close(result, tensor(values, dtype=result.dtype), rtol=0, atol=0, equal_nan=True)
    assert (x.grad.tolist(), image.grad.tolist()) == ([0, 0, -1], [[[0, 0], [1, 0]]])
    assert not report.left


def test_a_size_counts_as_a_number_of_the_tensors_type():
    def function(h, u):
        count = len(u)
        return h + count, h * count, h % count, h == count, u + count, u // count, u < count

    ours = compiled(function, dynamic=True)
    for count in 259, 301:
        inputs = torch.arange(count).bfloat16(), torch.arange(count).byte()
        with record() as report:
            assert all(map(torch.equal, ours(*inputs), function(*inputs)))
        assert not report.left


@pytest.mark.parametrize(
    "function, good, bad",
    [
        (lambda x: 7 // x, [1, 2], [1, 0]),
        (lambda x: x.flip(0) % x.byte(), [1, 2], [1, 256]),
        (lambda x: F.one_hot(x, 3), [0, 2], [0, 3]),
        (lambda x: F.binary_cross_entropy(x, x.flip(0)), [0.0, 1.0], [0.5, 1.5]),
    ],
)
def test_data_that_eager_mode_refuses_is_refused(function, good, bad):
    ours, good, bad = compiled(function), torch.tensor(good), torch.tensor(bad)
    with pytest.raises(RuntimeError):
        function(bad)
    with pytest.raises(RuntimeError) as caught:
        ours(bad)
    assert isinstance(caught.value, tw.InvalidArgument)
    with record() as report:
        assert_alike(ours(good), function(good))
    assert not report.left


@pytest.mark.parametrize("function", [lambda x: x.long() // 0, lambda x: x.half().clamp(max=1e9), lambda x: x - True])
def test_a_number_that_eager_mode_refuses_is_refused(function):
    with pytest.raises(RuntimeError, match=r"ZeroDivision|overflow|bool tensor"):
        compiled(function)(normal(3))


def test_a_product_times_zero_hides_its_nans_and_empty_losses_have_gradients():
    def function(x, spoiled, empty):
        products = torch.addmm(x, spoiled, x, alpha=0), torch.addmv(x[0], spoiled, x[0], alpha=0)
        losses = F.mse_loss(empty, empty * 2), F.huber_loss(empty, empty * 2)
        return products, torch.addmm(spoiled, x, x, beta=0), losses

    inputs = normal(2, 2), torch.full((2, 2), NAN), normal(0).requires_grad_()
    assert_alike(compiled(function)(*inputs), function(*inputs))


def test_weight_norm_has_gradients_in_f16():
    def gradients(run):
        inputs = normal(3, 4, dtype=torch.half).requires_grad_(), normal(3, 1, dtype=torch.half).requires_grad_()
        return torch.autograd.grad(run(*inputs).sum(), inputs)

    assert_alike(gradients(compiled(lambda v, g: torch._weight_norm(v, g))), gradients(torch._weight_norm))


def test_random_numbers_are_eager_modes_in_any_layout():
    def function(x, image):
        views = x.t(), x.t()[::2], x[:, :1].expand(4, 6).t(), x.bfloat16().t(), image
        dropped = [F.dropout(x, 1.0), *(F.dropout(view, 0.3) for view in views)]
        drawn = x.t().clone().bernoulli_(0.5), x.t().bernoulli(0.5), torch.bernoulli(image, 0.5)
        scaled = F.dropout(image.clone(), 0.3, inplace=True), torch.alpha_dropout(image, 0.3, True)
        return *dropped, *drawn, *scaled, F.alpha_dropout(image, 0.3, training=True)

    inputs, results = (normal(4, 6), normal(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)), []
    for run in compiled(function, fullgraph=True), function:
        torch.manual_seed(0)
        results.append(run(*inputs))
    assert_alike(*results)
    assert all(map(torch.equal, results[0][:-3], results[1][:-3]))


@pytest.mark.filterwarnings("ignore:.*upsample.*deprecated")
def test_the_old_names_of_interpolate_keep_an_infinity():
    def function(x):
        return F.upsample(x, (7, 9), mode="bilinear"), F.upsample_bilinear(x, scale_factor=2)

    x = normal(1, 1, 4, 6)
    x[0, 0, 1, 1] = torch.inf
    torch.testing.assert_close(compiled(function, fullgraph=True)(x), function(x), equal_nan=True)
