"""A line's tensors and attributes, in every spelling that oneDNN has had."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.bench.attributes import SEPARATOR

_TYPE = r"undef|boolean|[su][0-9]+|b?f[0-9]+(?:_e[0-9]m[0-9])?|e8m0"
_TENSOR = re.compile(rf"(\w+?)[:_]({_TYPE}):(\w*):(\w+):([\w*]*):?(?:(-?[0-9][-0-9x]*)?:)?(.*)")
_OLD_NAMES = {"scratchpad_mode": "scratchpad", "post_ops": "post-ops", "zero_points": "zero-points", "acc": "acc-mode"}
_STAND_INS = {"scales": "0.5", "zero-points": "1"}  # the log has no values
_AS_THEY_ARE = "scratchpad", "fpmath", "acc-mode", "rounding-mode", "deterministic", "precomputed-reductions"


class Tensor(NamedTuple):
    name: str
    dtype: str
    properties: str
    format: str
    tag: str
    strides: str
    flags: str

    @property
    def layout(self) -> str:
        """As it ran."""
        return self.tag if self.format == "blocked" and self.tag.isalnum() and self.tag != "any" else "abx"

    @property
    def asked(self) -> str:
        """As the program asked for it."""
        return "any" if "a" in self.properties or self.format != "blocked" else self.layout

    @property
    def own_strides(self) -> str:
        """Those that the program chose, unless they repeat elements or run backwards, as benchdnn's cannot."""
        is_plain = self.asked != "any" and self.tag.islower() and self.tag.isalpha()
        return self.strides if is_plain and re.fullmatch("[1-9][0-9]*(x[1-9][0-9]*)*", self.strides) else ""


def tensors(text: str) -> list[Tensor]:
    """Those that are present."""
    found = []
    for word in text.split():
        if not (match := _TENSOR.fullmatch(word if word.count(":") > 3 else word + ":")):
            raise ValueError("its tensors have no types")
        found.append(Tensor(*match.groups("")))
    return [tensor for tensor in found if tensor.dtype != "undef"]


def auxiliary(text: str) -> dict[str, str]:
    return dict(word.partition(":")[::2] for word in text.split())


def attributes(text: str) -> Iterator[tuple[str, str]]:
    """benchdnn's options, and their values."""
    for prefix, name, old, new in re.findall(r"(attr-)?([\w-]+)(?::'([^']*)'|:([^\s;]*))?", text):
        name = _OLD_NAMES.get(name, name)
        value = new or "+".join(filter(None, re.split(";|_(?=src|wei|dst)", old)))
        if name == "oscale":
            name, value = "scales", f"wei:{'common:0.5' if value.split(':')[0] in ('0', 'common') else 'per_oc'}"
        elif name in _STAND_INS:
            value = "+".join(_quantization(entry, _STAND_INS[name]) for entry in SEPARATOR.split(value))
        elif name == "post-ops":
            value = "+".join(map(_post_op, SEPARATOR.split(value)))
        elif name == "dropout":
            tag, _, has_offset, is_host = [*value.split(":"), "", "", ""][:4]
            value = f"0.5:12345:{tag or 'any'}:{int(has_offset == '1')}:{is_host or 0}"
        elif not (prefix or name in _AS_THEY_ARE):  # an RNN's scales, or a leading dimension
            continue
        yield f"attr-{name}", value


def _quantization(entry: str, stand_in: str) -> str:
    argument, mask, *rest = entry.split(":") + ["0"] * (":" not in entry)
    kinds = [part for part in rest if re.fullmatch(_TYPE, part)]
    groups = [part for part in rest if re.fullmatch("[0-9]+x[0-9]+", part)] if kinds else []
    if modes := {"dynamic_mx", "dynamic_fp"}.intersection(rest):
        mask = modes.pop().replace("dynamic_mx", "mx")
    elif mask in ("0", "common"):
        mask = f"{'host_scalar' if 'host_scalar' in rest else 'common'}:{stand_in}"
    return ":".join([argument, mask, *kinds, *groups])


def _post_op(entry: str) -> str:
    kind, *parts = entry.removeprefix("eltwise_").removeprefix("binary_").split(":")
    if kind == "select":
        return f"select:{'.'.join(parts[:3])}"
    return ":".join([kind, *parts[: 2 if kind == "dw" else None]])
