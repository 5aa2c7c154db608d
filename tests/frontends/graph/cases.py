"""One small problem or more for each op kind of the Graph API, with each attribute at work in some of them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.graph import Graph, LogicalTensor, Op

RNG = np.random.default_rng(0)


class Case(NamedTuple):
    op: Op
    arrays: list
    torch: object  # where oneDNN does not run the op, a function of torch and the tensors that gives its results

    def run(self, engine="cpu"):
        results = Graph([self.op], engine=engine).compile()(*self.arrays)
        return [*map(np.asarray, results if isinstance(results, tuple) else [results])]


CASES = {}
# For the gradients that oneDNN refuses, or pads unlike its own forward op. They are checked against the forward op.
ADJOINT = "adjoint"


def real(*shape):
    return RNG.standard_normal(shape).astype(np.float32) * np.float32(2)


def positive(*shape):
    return RNG.uniform(0.1, 0.9, shape).astype(np.float32)


def whole(dtype, *shape):
    return RNG.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)


def case(kind, *arrays, gives=("f32",), result=None, torch=None, **attributes):
    """The outputs' shapes are left unknown, except that `result` may be the first's."""
    inputs = [LogicalTensor(id, array.dtype, array.shape) for id, array in enumerate(arrays)]
    outputs = [LogicalTensor(10 + id, dtype, None if id else result) for id, dtype in enumerate(gives)]
    number = sum(each.op.kind == kind for each in CASES.values())
    CASES[f"{kind}-{number}"] = Case(Op(kind, inputs, outputs, id=0, **attributes), list(arrays), torch)


def gradient(torch, function, src, diff):
    return torch.autograd.grad(function(src.requires_grad_()), src, diff)[0]


def interpolated(torch, src, size=(9, 4)):
    return torch.nn.functional.interpolate(src, size, mode="bilinear", align_corners=True)


def dropped(torch, src, seed, offset, p):
    """oneDNN runs Dropout only inside attention. Another test compares tw.Dropout's masks with its primitives'."""
    mask = torch.empty(src.shape, dtype=torch.uint8)
    tw.relu(src, dropout=tw.Dropout(p=float(p), seed=int(seed), offset=int(offset), mask=mask))
    return src * mask / (1 - p), mask


X, DIFF = real(2, 4, 5, 6), real(2, 4, 5, 6)
FORMATS = ("NXC", "NCX")

for kind, attributes in {
    **{name: {} for name in ("Abs", "GELU", "HardSwish", "Mish", "SoftPlus", "ReLU", "Sigmoid", "Tanh")},
    "Clamp": {"min": -1, "max": 0.5},
    "Elu": {"alpha": 0.7},
    "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
}.items():
    case(kind, X, **attributes)
    case(f"{kind}Backward", X, DIFF, **attributes)
    if "use_dst" in CASES[f"{kind}Backward-0"].op.attributes:
        case(f"{kind}Backward", X, DIFF, use_dst=False, **attributes)
for kind, attributes in ("GELU", {"mode": "gelu_tanh"}), ("SoftPlus", {"beta": -2.0}):
    case(kind, X, **attributes)
    case(f"{kind}Backward", X, DIFF, **attributes)
for kind in "Exp", "Round", "Square", "Reorder":
    case(kind, X)
for kind in "Log", "Sqrt":
    case(kind, positive(3, 7))
case("Reciprocal", X, torch=lambda torch, x: 1 / x)
for use_dst in True, False:
    case("SqrtBackward", positive(3, 7), real(3, 7), use_dst=use_dst)
case("LeakyReLU", X, alpha=0.2)
case("Pow", positive(3, 7), beta=1.5, torch=lambda torch, x: x**1.5)
case("TypeCast", X, gives=["bf16"])

for kind in "Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference":
    case(kind, real(3, 1, 6), real(5, 1))
case("Add", X, DIFF, auto_broadcast="none")
case("GreaterEqual", X.round(), real(5, 6).round(), gives=["boolean"])
case("Select", real(5, 1) > 0, X, real(1))
case("GenIndex", X, gives=["s32"], axis=-2)
case("Concat", X, real(2, 4, 3, 6), DIFF, axis=-2)
case("StaticReshape", X, shape=[0, -1, 3], special_zero=True)
case("StaticTranspose", X, order=[2, 0, -1, 1])
case("Dropout", X, np.array(7), np.array(3), np.array(0.25, np.float32), gives=["f32", "u8"], torch=dropped)

SQUARE = real(2, 4, 4, 4)  # any axis would take a slope or a bias
for data_format in FORMATS:
    case("BiasAdd", SQUARE, real(4), data_format=data_format)
    axes = (0, 1, 2) if data_format == "NXC" else (0, 2, 3)
    case("BiasAddBackward", X, data_format=data_format, torch=lambda torch, x, axes=axes: x.sum(axes))
    case("PReLU", SQUARE, real(4), data_format=data_format)
    case("PReLUBackward", SQUARE, real(4), real(2, 4, 4, 4), gives=["f32"] * 2, data_format=data_format)
case("PReLU", SQUARE, real(4), data_format="NCX", per_channel_broadcast=False)
case("PReLU", X, real(4, 1, 6), data_format="NCX")
case("PReLUBackward", X, real(1, 4, 1, 6), DIFF, gives=["f32"] * 2, data_format="NCX")

case("MatMul", real(2, 1, 3, 5), real(4, 5, 6), real(6))
case("MatMul", real(2, 5, 3), real(2, 6, 5), transpose_a=True, transpose_b=True, accumulation_mode="relaxed")
case("MatMul", real(5), real(2, 5, 3))
case("MatMul", real(2, 3, 5), real(5))


def laid(letters, **sizes):
    return [size for letter in letters for size in np.atleast_1d(sizes[letter]).tolist()]


def window(auto_pad, **others):
    return {"strides": [2, 3], "pads_begin": [1, 0], "pads_end": [2, 1], "auto_pad": auto_pad, **others}


def shape_after(kind, *arrays, **attributes):
    """Adds the case, and gives the shape of its result."""
    case(kind, *arrays, **attributes)
    return Graph([list(CASES.values())[-1].op]).whole().translation().shapes()[10].shape


for number, auto_pad in enumerate(("None", "SAME_UPPER", "SAME_LOWER", "VALID")):
    data_format, groups = FORMATS[number % 2], 1 + (number < 2)
    src = real(*laid(data_format, N=2, C=4, X=(8, 7)))
    shared = window(auto_pad, data_format=data_format, dilations=[1, 1 + number % 2], groups=groups)

    settings = {**shared, "weights_format": ("XIO", "OIX")[number // 2 == number % 2]}
    weights = real(*laid(settings["weights_format"], O=6, I=4 // groups, X=(3, 4)))
    diff = real(*shape_after("Convolution", src, weights, real(6), **settings))
    case(
        "ConvolutionBackwardData",
        diff,
        weights,
        dst_shape=src.shape,
        result=src.shape,
        torch=ADJOINT if groups > 1 else None,
        **settings,
    )
    case("ConvolutionBackwardWeights", src, diff, weights_shape=weights.shape, **settings)

    settings = {**shared, "weights_format": ("XOI", "IOX")[number // 2 == number % 2]}
    weights = real(*laid(settings["weights_format"], O=6 // groups, I=4, X=(3, 4)))
    diff = real(*shape_after("ConvTranspose", src, weights, real(6), **settings))
    case(
        "ConvTransposeBackwardData", diff, weights, result=src.shape, torch=ADJOINT if number % 2 else None, **settings
    )
    oracle = ADJOINT if "SAME" in auto_pad else None
    case("ConvTransposeBackwardWeights", src, diff, weights_shape=weights.shape, torch=oracle, **settings)
    if number < 2:
        case("ConvTranspose", src, weights, output_padding=[1, 0], **settings)

    settings = window(auto_pad, data_format=data_format, kernel=[3, 2])
    diff = real(*shape_after("MaxPool", src, **settings))
    case("MaxPoolBackward", src, diff, result=src.shape, dilations=[1, 1], **settings)
    case("AvgPool", src, exclude_pad=number < 2, **settings)
    case("AvgPoolBackward", diff, exclude_pad=number >= 2, src_shape=src.shape, **settings)
case("MaxPool", real(1, 8, 9, 2), **window("None", kernel=[3, 2], dilations=[2, 2], rounding_type="ceil"))
case("AvgPool", real(1, 9, 10, 2), **window("VALID", kernel=[2, 2], exclude_pad=True, rounding_type="ceil"))
case(
    "AvgPool",
    X,
    **window("None", kernel=[2, 2], exclude_pad=False, rounding_type="ceil", data_format="NCX")
    | {"pads_begin": [0, 1], "pads_end": [0, 1]},
    torch=lambda torch, x: torch.nn.functional.avg_pool2d(x, 2, (2, 3), (0, 1), ceil_mode=True),
)
case(
    "ConvolutionBackwardData",
    real(2, 6, 3, 3),
    real(6, 4, 3, 3),
    **window("VALID", data_format="NCX", weights_format="OIX", dilations=[1, 1], output_padding=[1, 2]),
    torch=lambda torch, x, w: torch.nn.functional.conv_transpose2d(x, w, stride=(2, 3), output_padding=(1, 2)),
)
case(
    "ConvTranspose",
    X,
    real(3, 4, 2, 2),
    **window("VALID", data_format="NCX", weights_format="OIX", dilations=[1, 1]),
    torch=lambda torch, x, w: torch.nn.functional.conv_transpose2d(x, w.transpose(0, 1), stride=(2, 3)),
)

for mode, data_format in zip(("nearest", "bilinear"), FORMATS):
    diff = real(*shape_after("Interpolate", X, mode=mode, sizes=[9, 7], data_format=data_format))
    case("InterpolateBackward", X, diff, mode=mode, sizes=[9, 7], data_format=data_format)
case("Interpolate", X, mode="linear", scales=[1.7, 0.7])
CORNERS = {"mode": "bilinear", "data_format": "NCX", "coordinate_transformation_mode": "align_corners"}
case("Interpolate", X, sizes=[9, 4], torch=interpolated, **CORNERS)
case("Interpolate", X, np.int32([9, 4]), result=(2, 4, 9, 4), torch=lambda t, x, _: interpolated(t, x), **CORNERS)
case(
    "InterpolateBackward",
    X,
    real(2, 4, 9, 4),
    sizes=[9, 4],
    torch=lambda torch, x, diff: gradient(torch, lambda x: interpolated(torch, x), x, diff),
    **CORNERS,
)

MASKED = np.where(np.arange(5)[:, None] == 2, -np.inf, X).astype(np.float32)
case("SoftMax", X)
case("SoftMax", X, gives=["f32"] * 2, axis=-1)
case("SoftMax", MASKED, gives=["f32"] * 2, axis=-1, mode="inf_as_zero")
case("LogSoftmax", X)
case("SoftMaxBackward", DIFF, positive(*X.shape))
case("LogSoftmaxBackward", DIFF, -positive(*X.shape))

for data_format, axes in zip(FORMATS, ((0, 1, 2), (0, 2, 3))):
    channels, settings = X.mean(axes).size, {"epsilon": 0.01, "data_format": data_format}
    scale, shift, mean, variance = real(channels), real(channels), real(channels), positive(channels)
    case("BatchNormInference", X, scale, shift, mean, variance, **settings)
    case("BatchNormForwardTraining", X, mean, variance, scale, shift, gives=["f32"] * 5, momentum=0.8, **settings)
    case("BatchNormTrainingBackward", X, DIFF, X.mean(axes), X.var(axes), scale, gives=["f32"] * 3, **settings)
    case("GroupNorm", X, scale, shift, gives=["f32"] * 3, groups=2, **settings)
case("BatchNormForwardTraining", X, real(6), positive(6), gives=["f32"] * 5, epsilon=0.01)
case("GroupNorm", X, groups=3, use_affine=False, keep_stats=False)
case("LayerNorm", X, real(6), real(6), gives=["f32"] * 3, epsilon=0.5)
case("LayerNorm", X, use_affine=False, keep_stats=False)
case("LayerNormBackward", X, DIFF, X.mean(-1), X.var(-1), real(6), real(6), gives=["f32"] * 3, epsilon=0.5)
case("LayerNormBackward", X, DIFF, X.mean(-1), X.var(-1), use_affine=False)
case("RMSNorm", X, real(6), epsilon=0.5)
case(
    "LayerNorm",
    X,
    real(5, 6),
    real(5, 6),
    begin_norm_axis=2,
    keep_stats=False,
    torch=lambda torch, x, *affine: torch.nn.functional.layer_norm(x, (5, 6), *affine),
)
case(
    "LayerNormBackward",
    *(X, DIFF, X.mean((2, 3)), X.var((2, 3)), real(5, 6), real(5, 6)),
    begin_norm_axis=2,
    torch=lambda torch, x, diff, _, __, *affine: gradient(
        torch, lambda x: torch.nn.functional.layer_norm(x, (5, 6), *affine), x, diff
    ),
)
case("RMSNorm", X, begin_norm_axis=-2, torch=lambda torch, x: torch.nn.functional.rms_norm(x, (5, 6), eps=1e-5))

for number, name in enumerate(("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")):
    case(f"Reduce{name}", X, axes=[0, -2], keep_dims=number % 2 == 0)
case("ReduceSum", X, torch=lambda torch, x: x)
case("ReduceMax", X, np.int32([1]), keep_dims=True, result=(2, 1, 5, 6), torch=lambda t, x, _: x.amax(1, True))

PER_CHANNEL = {"qtype": "per_channel", "axis": 2}
case("Quantize", X, gives=["u8"], scales=[0.03], zps=[100])
case("Quantize", X, gives=["s8"], scales=positive(5) / 8, zps=[0] * 5, **PER_CHANNEL)
case("Quantize", np.float32(np.float16(X)), gives=["f8_e4m3"], scales=[0.25])  # oneDNN rounds through f16
case("Dequantize", whole(np.uint8, 3, 4), scales=[0.03], zps=[100])
case("Dequantize", whole(np.int8, 3, 4), scales=positive(4), zps=[0] * 4, qtype="per_channel")
case("DynamicQuantize", X, positive(1) / 8, np.int32([-5]), gives=["s8"])
case("DynamicQuantize", X, positive(5) / 8, gives=["s8"], **PER_CHANNEL)
case("DynamicDequantize", whole(np.uint8, 3, 4), positive(1), np.int32([100]))
case("DynamicDequantize", whole(np.int8, 2, 4, 5), positive(5), **PER_CHANNEL)
case(
    "DynamicDequantize",
    whole(np.int8, 2, 16, 4),
    positive(2, 2, 4),
    whole(np.int8, 2, 2, 4),
    qtype="per_group",
    group_shape=[1, 8, 1],
    torch=lambda torch, q, s, z: (q.float() - z.repeat_interleave(8, 1)) * s.repeat_interleave(8, 1),
)


def assert_close(got, expected, name):
    """Within the rounding of a few dozen terms in f32; other types exactly."""
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in expected], name
    for ours, theirs in zip(got, expected):
        bound = 4e-6 * (theirs.dtype == np.float32)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        np.testing.assert_allclose(ours, theirs, rtol=bound, atol=bound * abs(theirs).max(), err_msg=name)
