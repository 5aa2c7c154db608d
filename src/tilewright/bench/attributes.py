"""Parsers for the `--attr-*` options, and the algorithm names that post-ops share with drivers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.bench import values
from tilewright.bench.values import Shape, boolean, choice, dtype, fields, integer, natural, real, tag

SEPARATOR = re.compile(r"\+(?![0-9])")  # no item starts with a digit, so `1e+5` stays whole
Mask = int | str  # bits, or a policy whose bits depend on the tensor
_POLICIES = {"common": 0, "host_scalar": 0, "per_oc": 2, "per_ocic": 3, "per_tensor": -1, "mx": -1, "dynamic_fp": -1}
_POLICIES |= {f"per_dim_{axes}": sum(1 << int(axis) for axis in axes) for axes in (*"0123", "01", "03", "23", "023")}

# How many of alpha and beta each algorithm reads.
_PLAIN = "abs", "exp", "gelu_erf", "gelu_tanh", "log", "logistic", "mish", "round", "sqrt", "square", "tanh"
ELTWISE = dict.fromkeys(_PLAIN, 0) | dict.fromkeys(("elu", "relu", "soft_relu", "swish"), 1)
ELTWISE |= dict.fromkeys(("clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "pow"), 2)
# The `_dst` forms differ only in what their backward pass reads.
_FROM_DST = ["clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh"]
_ELTWISE_NAMES = {name: name for name in ELTWISE} | {"srelu": "soft_relu"}
_ELTWISE_NAMES |= {name + suffix: f"{name}_dst" for name in _FROM_DST for suffix in ("_dst", "_use_dst_for_bwd")}
BINARY = "add sub mul div min max eq ne lt le gt ge select"

eltwise_algorithm = values.lookup(_ELTWISE_NAMES, "eltwise_")
binary_algorithm = choice(BINARY, "binary_")
_post_op_kind = values.lookup(_ELTWISE_NAMES | {name: name for name in f"{BINARY} sum prelu dw".split()})
_policy = choice(" ".join(_POLICIES))


@dataclass(frozen=True)
class Operand:
    """A tensor that an attribute brings along: it varies along `mask`'s axes of the tensor that it applies to."""

    dtype: str
    mask: Mask = 0
    tag: str = "any"
    strides: Shape | None = None
    groups: Shape = ()
    value: float | None = None


@dataclass(frozen=True)
class PostOp:
    kind: str
    parameters: tuple[Any, ...] = ()
    operands: tuple[Operand, ...] = ()


class Dropout(NamedTuple):
    p: float
    seed: int
    tag: str  # of the mask; "undef" for none
    offset: int
    host: bool  # whether seed and offset are passed as numbers


def mask(text: str) -> Mask:
    return natural(text) if text[:1].isdigit() else _policy(text)


def bits_of(mask: Mask) -> int:
    return _POLICIES[mask] if isinstance(mask, str) else mask


def _entries(text: str) -> list[tuple[str, str]]:
    """Each one's head and the rest."""
    return [entry.partition(":")[::2] for entry in SEPARATOR.split(text) if text]


def _argument(text: str) -> str:
    if not re.fullmatch(r"src[012]?|wei|dst|diff_(src|wei|dst)|msrc[0-9]+|attr_post_op_dw_(wei|dst)", text):
        raise ValueError(f"expected an argument such as src, src1, wei or dst, got {text!r}")
    return "src" if text == "src0" else text


def per_argument(default_dtype: str, number: Callable[[str], float]) -> Callable[[str], dict[str, Operand]]:
    """Scales and zero points: `ARG:MASK[:VALUE][:DT[:GROUPS]]`, where only mask 0 has a value."""

    def operand(text: str) -> Operand:
        head, _, rest = text.partition(":")
        bits, value = mask(head), None
        if bits in (0, "common", "host_scalar"):
            head, _, rest = rest.partition(":")
            value = number(head.removesuffix("*"))  # which once marked a run-time value
        kind, groups = fields(rest, (dtype, default_dtype), (values.sizes, ()))
        if 0 in groups:
            raise ValueError(f"group sizes must be positive, got {text!r}")
        return Operand(kind, bits, "abx", groups=groups, value=value)

    return lambda text: {_argument(name): operand(rest) for name, rest in _entries(text)}


def post_ops(text: str) -> tuple[PostOp, ...]:
    return tuple(_post_op(kind, rest) for kind, rest in _entries(text))


def _post_op(name: str, text: str) -> PostOp:
    match kind := _post_op_kind(re.sub("^(eltwise|binary)_", "", name, flags=re.IGNORECASE)):
        case "sum":
            return PostOp(kind, tuple(fields(text, (real, 1.0), (integer, 0), (values.optional_dtype, None))))
        case "prelu":
            return PostOp(kind, operands=(Operand("f32", *fields(text, (mask, 0))),))
        case "dw":
            return PostOp(kind, tuple(fields(text, (_depthwise_window, ...), (dtype, "f32"))))
        case "select":
            other, _, condition = text.partition(":")
            where = (mask, 0), (tag, "any")
            first = Operand(*fields(other, (dtype, ...), *where, separator="."))
            return PostOp(kind, operands=(first, Operand("s8", *fields(condition, *where, separator="."))))
        case _ if kind in BINARY.split():
            operand = Operand(*fields(text, (dtype, ...), (mask, 0), (tag, "any"), (values.strides, None)))
            # Groups have their rows one after another. Strides come after a tag, and overrule it.
            if operand.tag == "grouped" or operand.strides:
                operand = replace(operand, tag="abx")
            return PostOp(kind, operands=(operand,))
    return PostOp(kind, tuple(fields(":".join(text.split(":")[:2]), (real, 0.0), (real, 0.0))))


def _depthwise_window(text: str) -> tuple[int, ...]:
    if not (match := re.fullmatch(r"k([1-9][0-9]*)s([1-9][0-9]*)p([0-9]+)", text)):
        raise ValueError(f"expected a kernel, a stride and a padding, as in k3s1p1, got {text!r}")
    return tuple(map(int, match.groups()))


def fpmath(text: str) -> str:
    """The second field is dropped: integer weights are always dequantized for a floating source."""
    return str(fields(text, (choice("strict bf16 f16 tf32 any"), ...), (boolean, False))[0])


def stochastic_rounding(text: str) -> dict[str, int]:
    """The seed of each argument that is rounded stochastically."""
    layout = (choice("environment stochastic"), ...), (natural, 0)
    modes = {_argument(name): fields(rest, *layout) for name, rest in _entries(text)}
    return {name: seed for name, (mode, seed) in modes.items() if mode == "stochastic"}


def dropout(text: str) -> Dropout | None:
    layout = (real, ...), (natural, 0), (tag, "any"), (natural, 0), (boolean, False)
    return Dropout(*fields(text, *layout)) if text else None
