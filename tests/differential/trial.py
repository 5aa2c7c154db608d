"""One problem: its random choices, its operands for both libraries, and the comparison."""

import string
from ctypes import c_float

import ml_dtypes
import numpy as np

import tilewright as tw
from benchmarks.backends import dnnl
from benchmarks.backends.dnnl import ARGUMENTS, CONSTANTS
from benchmarks.problems.tensors import DTYPES

FLOATS, BYTES = ("f32", "f32", "bf16", "f16"), ("s8", "u8")
TYPES = (*FLOATS, *BYTES)
# Each with its choices of alpha and beta. These are finite and continuous everywhere, so any value may go into them.
SMOOTH = dict.fromkeys(("abs", "square", "tanh", "logistic", "gelu_erf", "gelu_tanh", "mish"), ((0, 0),)) | {
    "relu": ((0, 0), (0.25, 0), (-2, 0)),
    "elu": ((1, 0), (0.5, 0)),
    "swish": ((1, 0), (-0.5, 0)),
    "soft_relu": ((1, 0), (-1, 0), (2, 0)),
    "linear": ((2, -1), (-0.5, 0.25)),
    "clip": ((0, 1), (-1, 2)),
    "clip_v2": ((0, 1), (-1, 2)),
    "hardsigmoid": ((0.25, 0.5), (-0.5, 0.25)),
    "hardswish": ((0.25, 0.5), (0.5, 0.25)),
}
ARITHMETIC = ("add", "sub", "mul", "div", "max", "min")
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
_TENSORS = {number for number in ARGUMENTS.values() if 0 < number <= ARGUMENTS["diff_shift"]}


def is_integer(dtype):
    return dtype[0] in "su"


def plain(rank):
    return string.ascii_lowercase[:rank]


class Tensor:
    """oneDNN lays the values out, and tilewright gets a copy of those bytes. With "any", it gets the values."""

    def __init__(self, values, tag=None):
        self.values, self.shape, self.dtype = values, values.shape, dnnl.type_name(values)
        self.tag = tag or plain(values.ndim)
        self._as_parameter_ = dnnl.tagged_desc(self.shape, self.dtype, self.tag)
        self.memory, self.ours = dnnl.Memory.of(values), values
        if self.tag not in ("any", plain(values.ndim)):
            self.memory = self.memory.copy_to(dnnl.Memory(self._as_parameter_))
            self.ours = tw.Memory(tw.Desc(self.shape, self.dtype, self.tag), self.memory.buffer.copy())


class Results:
    """The arguments of a primitive that has run."""

    def __init__(self, primitive, memories):
        self.primitive, self.memories, self.hint = primitive, memories, primitive.desc

    def read(self, name, like):
        dtype = like.dtype if like.dtype == "s32" else "f32"
        return self.memories[ARGUMENTS[name]].copy_to(dnnl.Memory.of(np.zeros(like.shape, DTYPES[dtype]))).buffer


class Trial:
    def __init__(self, seed, plainest):
        self.rng, self.story, self.compared = np.random.default_rng(seed), [], False
        self.attributes, self.keywords, self.plainest = dnnl.Attributes(), {}, plainest

    def choose(self, *choices):
        self.story.append(choice := choices[self.rng.integers(len(choices))])
        return choice

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def sizes(self, count, most, least=1):
        return tuple(self.rng.integers(least, most + 1, count).tolist())

    def size(self, most, least=1):
        return self.sizes(1, most, least)[0]

    def channels(self):
        return int(self.rng.choice([1, 2, 3, 7, 8, 16, 17, 32, 40]))

    def shape(self, least_rank=1, most_rank=5):
        rank = self.size(most_rank, least_rank)
        return (self.size(3), self.channels(), *self.sizes(3, 18 // rank))[:rank] if rank > 1 else (self.size(99),)

    def broadcast(self, shape):
        return tuple(size if self.chance() else 1 for size in shape)

    def tag(self, rank, blocked=True):
        first, second, rest = "a", "b"[: rank - 1], plain(rank)[2:]
        blocks = [f"aB{rest}{size}b" for size in (8, 16)] if blocked and rank > 2 else []
        return self.choose(first + second + rest, first + rest + second if rest else second + first, *blocks)

    def values(self, shape, dtype, low=-2, high=2, step=1 / 8):
        """Multiples of `step`, so that sums of products are exact. Integers are small, so that few results saturate."""
        if is_integer(dtype):
            low, high, step = (0, 15, 1) if dtype[0] == "u" else (-8, 7, 1)
        return (self.rng.integers(round(low / step), round(high / step) + 1, shape) * step).astype(DTYPES[dtype])

    def tensor(self, shape, dtype="f32", tag=None, **limits):
        self.story.append(f"{dtype}{list(shape)}{tag or ''}")
        return Tensor(self.values(shape, dtype, **limits), tag)

    def like(self, tensor, dtype=None):
        return self.tensor(tensor.shape, dtype or tensor.dtype, tensor.tag)

    def scales(self, shape=(), dtype="f32"):
        return np.asarray(2.0 ** self.rng.integers(-3, 2, shape), DTYPES[dtype])

    def quantized(self, name, tensor, scale, zero_point=None):
        """Tells oneDNN of an operand's scale and zero point, and gives tilewright's form of it."""
        if scale is None and zero_point is None:
            return tensor.ours
        self.story.append(f"{name}: scale {getattr(scale, 'shape', None)} zp {getattr(zero_point, 'shape', None)}")
        self.attributes.quantize(ARGUMENTS.get(name, name), tensor.shape, scale, zero_point)
        return tw.Quantized(tensor.ours, 1.0 if scale is None else scale, zero_point)

    def maybe_scaled(self, name, tensor, shape=(), zero_point=None):
        """`shape` and `zero_point` are the shapes of the parameters that it may get."""
        scale = self.scales(shape) if self.chance(0.6) else None
        has_zero_point = zero_point is not None and is_integer(tensor.dtype) and self.chance()
        return self.quantized(name, tensor, scale, self.values(zero_point, "s32") if has_zero_point else None)

    def post(self, dst, kinds="eltwise binary select"):
        """Up to three post-ops, with one sum at most. A comparison can only come first, while the values are exact."""
        steps, kinds = [], kinds.split()
        for _ in range(self.size(3) if self.chance(0.6) else 0):
            kind = self.choose(*kinds)
            steps.append(getattr(self, f"_post_{kind}")(dst))
            kinds = [other for other in kinds if other != "comparison" and (other, kind) != ("sum", "sum")]
        self.keywords["post"] = steps

    def _post_eltwise(self, dst):
        algorithm = self.choose(*SMOOTH)
        parameters = self.choose(*SMOOTH[algorithm])
        self.attributes.append_eltwise(algorithm, *parameters)
        return tw.post.eltwise(algorithm, *parameters)

    def _post_comparison(self, dst):
        return self._post_binary(dst, COMPARISONS)

    def _post_binary(self, dst, algorithms=ARITHMETIC):
        algorithm, dtype = self.choose(*algorithms), self.choose(*TYPES)
        other = self.tensor(self.broadcast(dst.shape), "f32" if algorithm == "div" else dtype)
        other.values[(other.values == 0) & (algorithm == "div")] = 1
        self.attributes.append("binary", CONSTANTS[f"binary_{algorithm}"], other, src_1=other.memory)
        return tw.post.binary(other.ours, algorithm)

    def _post_select(self, dst):
        other, condition = self.tensor(self.broadcast(dst.shape)), self.condition(dst.shape)
        memories = {"src_1": other.memory, "src_2": condition.memory}
        self.attributes.append("binary_v2", CONSTANTS["binary_select"], other, condition, **memories)
        return tw.post.select(condition.ours, other.ours)

    def _post_prelu(self, dst):
        slopes = self.tensor(self.broadcast(dst.shape)).values
        channels_last = dnnl.Memory.of(np.moveaxis(slopes, 1, -1).flatten())
        self.attributes.append("prelu", dnnl.mask(slopes.shape), weights=channels_last)
        return tw.post.prelu(slopes)

    def _post_sum(self, dst):
        scale, zero_point = self.choose(1, 0.5, -2), self.choose(0, 3) if dst.dtype in BYTES else 0
        self.attributes.append("sum", c_float(scale), zero_point, 0)
        return tw.post.sum(scale, zero_point)

    def condition(self, shape):
        return Tensor(self.rng.integers(0, 2, shape).astype(np.int8))

    def drop_out(self, dst):
        """Quirks: oneDNN shares one draw among four neighbours at offset 0, and counts elements in memory's order."""
        if dst.tag == plain(len(dst.shape)) and self.chance(0.3):
            settings = self.choose(0.25, 0.5, 0.9), self.choose(1, 843921, 2**62 + 5), self.choose(1, 2**40 + 3)
            self.kept, ours = np.full((2, *dst.shape), 2, np.uint8)
            self.attributes.drop_out(*settings, self.kept)
            self.keywords["dropout"] = tw.Dropout(*settings, ours)

    def run(self, kind, *arguments, after=None, reordering=None, **tensors):
        """Runs oneDNN's primitive. It also reads what the forward pass `after` read and left."""
        tail = (after.hint, None) if after else (self.attributes,)
        primitive = dnnl.Primitive(kind, *arguments, *tail, plainest=self.plainest)
        self.story.append(f"\n  {kind} {primitive.implementation}")
        given = dict(after.memories) if after else {}
        for name, tensor in tensors.items():
            if name == "srcs":
                given |= {ARGUMENTS["multiple_src"] + n: each.memory for n, each in enumerate(tensor)}
            elif name == "depthwise":
                given |= {ARGUMENTS["attr_post_op_dw"] | n: x.memory for n, x in zip((dnnl.WEIGHTS, dnnl.BIAS), tensor)}
            elif tensor is not None:
                given[ARGUMENTS[name]] = getattr(tensor, "memory", tensor)
        memories = dict(self.attributes.memories)
        for number in (_TENSORS | given.keys()) - memories.keys():
            if (memory := primitive.allocate(number)).buffer.size:
                memories[number] = given[number].copy_to(memory, reordering) if number in given else memory
        primitive.run(memories)
        return Results(primitive, memories)

    def compare(self, results, name, like, ours, **slack):
        """`like` has the shape and type of oneDNN's result."""
        ours = ours.values if isinstance(ours, tw.Quantized) else ours
        self.agree(name, np.asarray(ours), results.read(name, like), like.dtype, **slack)
        if dropout := self.keywords.get("dropout"):
            np.testing.assert_array_equal(dropout.mask, self.kept)

    def agree(self, name, ours, theirs, dtype, inner="f32", size=1):
        """Within one rounding to `dtype`, and a few of `inner` at the size of the largest value, or of `size`.

        Few integers may differ, and by one: those where the sides fall either side of a tie.
        """
        assert ours.shape == theirs.shape, f"{name}: shape {ours.shape}, and oneDNN's {theirs.shape}"
        ours, theirs = ours.astype(float), theirs.astype(float)
        largest = max(size, abs(theirs[np.isfinite(theirs)]).max(initial=0))
        slack = largest * (2e-5 if inner == "f32" else 2 * float(ml_dtypes.finfo(DTYPES[inner]).eps))
        if is_integer(dtype):
            tolerance = {"atol": 1 + int(slack), "rtol": 0}
        else:
            tolerance = {"atol": slack, "rtol": float(ml_dtypes.finfo(DTYPES[dtype]).eps)}
        np.testing.assert_allclose(ours, theirs, err_msg=name, **tolerance)
        if inner == "f32" and (is_integer(dtype) or "_e" in dtype):
            differing = (~np.isclose(ours, theirs, 2e-5, slack, equal_nan=True)).sum()
            assert differing <= 1 + ours.size // 20, f"{name}: {differing} of {ours.size} are rounded otherwise"
        self.compared = True
