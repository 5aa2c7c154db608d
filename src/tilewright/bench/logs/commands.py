"""The benchdnn command line that runs an entry of a log again."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import tilewright as tw
from tilewright.bench.logs import fields
from tilewright.bench.logs.fields import Tensor
from tilewright.bench.logs.reading import Entry
from tilewright.bench.script import Script
from tilewright.bench.tokens import UsageError
from tilewright.bench.values import sizes

Options = dict[str, str]

# A log's text becomes a shell's and benchdnn's, so it may hold nothing that either would act on.
_VALUE, _PROBLEM = re.compile(r"[\w:.+-]*", re.ASCII), re.compile(r"[a-z0-9][a-z0-9_:.+-]*")
_DIRECTIONS = {"forward_training": "FWD_D", "forward_inference": "FWD_I", "forward_scoring": "FWD_I"}
_DIRECTIONS |= {"backward_data": "BWD_D", "backward_weights": "BWD_W", "backward": "BWD_DW"}


class NoCommand(Exception):
    """Says why."""


@dataclass
class _Line:
    tensors: list[Tensor]
    auxiliary: dict[str, str]
    direction: str
    problem: str

    def find(self, *names: str) -> Tensor | None:
        """By the first of these names that it has, under which a backward pass may have the gradient."""
        wanted = (prefix + name for name in names for prefix in ("", "diff_"))
        return next((tensor for name in wanted for tensor in self.tensors if tensor.name == name), None)

    def need(self, *names: str) -> Tensor:
        if (tensor := self.find(*names)) is None:
            raise NoCommand(f"it has no tensor {names[0]}")
        return tensor

    def said(self, *keys: str) -> Options:
        return {key: self.auxiliary[key] for key in keys if key in self.auxiliary}

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.name.startswith("src")] or [self.need("src")]

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The source and the result, of which older versions log one."""
        return self.need("src", "data"), self.need("dst", "data", "src")


def command(entry: Entry) -> list[str]:
    """Its arguments, which `tilewright bench` is known to accept."""
    if entry.kind not in _DRIVERS:
        raise NoCommand("benchdnn has no driver for it")
    driver, translate = _DRIVERS[entry.kind]
    try:
        direction = _DIRECTIONS.get(entry.propagation, "")
        problem = re.sub("p[dhw]-[0-9]+", "", entry.problem)  # negative padding can only be deduced
        tensors = _without_overlaps(fields.tensors(entry.tensors), problem)
        line = _Line(tensors, fields.auxiliary(f"{entry.attributes} {entry.auxiliary}"), direction, problem)
        options = translate(line) | dict(fields.attributes(entry.attributes))
    except ValueError as error:
        raise NoCommand(f"it cannot be read: {error}") from None
    if not all(map(_VALUE.fullmatch, options.values())) or not _PROBLEM.fullmatch(line.problem):
        raise NoCommand("it has run-time sizes, or characters that no problem has")
    words = [f"--{driver}", *(f"--{name}={value}" for name, value in options.items() if value.strip(":")), line.problem]
    try:
        Script(words)
    except UsageError as error:
        raise NoCommand(f"benchdnn has no words for {str(error).split(': ')[1]}") from None
    return ["--engine=gpu"] * ("gpu" in entry.engine) + words


def _without_overlaps(tensors: list[Tensor], problem: str) -> list[Tensor]:
    """A problem of dims has the shapes of the first tensors. benchdnn gives each element a place of its own."""
    for place, (tensor, shape) in enumerate(zip(tensors, problem.split(":"))):
        if tensor.own_strides and shape[:1].isdecimal():
            desc = tw.Desc(sizes(shape), "u8", strides=sizes(tensor.strides))
            tensors[place] = tensor._replace(strides="") if desc.overlaps_itself else tensor
    return tensors


def _types(*tensors: Tensor) -> str:
    return ":".join(tensor.dtype for tensor in tensors)


def _layouts(takes_strides: bool = True, **tensors: Tensor) -> Options:
    """A tensor takes a tag or strides."""
    strides = [tensor.own_strides * takes_strides for tensor in tensors.values()]
    tags = {name: "" if own else tensor.asked for (name, tensor), own in zip(tensors.items(), strides)}
    return tags | {"strides": ":".join(strides)}


def _product(line: _Line, takes_strides: bool = True) -> Options:
    src, weights, dst, bias = line.need("src"), line.need("wei"), line.need("src_fused", "dst"), line.find("bia")
    options = {"dt": _types(src, weights, dst), "bia-dt": bias.dtype if bias else ""}
    return options | _layouts(takes_strides, stag=src, wtag=weights, dtag=dst)


def _convolution(line: _Line) -> Options:
    algorithm = line.auxiliary.get("alg", "").rpartition("_")[2].replace("winograd", "wino")
    return {"dir": line.direction, **_product(line), "alg": algorithm}


def _layer(line: _Line) -> Options:
    return {"dir": line.direction, **_product(line, takes_strides=False)}


def _matmul(line: _Line) -> Options:
    options, src = _product(line), line.need("src")
    line.problem = ":".join(line.problem.split(":")[:2])
    if (bias := line.find("bia")) and (mask := re.search("_mask([0-9]+)", bias.flags)):
        options["bia_mask"] = mask[1]
    if src.tag == "grouped":
        return options | {"grouped": _even_groups(line), "strides": ""}
    operands = src, line.need("wei")
    encodings = [f"{tensor.tag}+0.99" if tensor.format == "sparse" else "" for tensor in operands]
    if any(encodings) and line.problem.count("x") != 2:
        raise NoCommand("benchdnn's sparse products have no batches")
    return options | {"encoding": ":".join([*encodings, ""])} | line.said("runtime_dims_masks")


def _gemm(line: _Line) -> Options:
    """The leading dimensions are among the attributes, where they are not the dense ones."""
    for place, (tensor, key) in enumerate(zip(line.tensors, ("lda", "ldb"))):
        if step := line.auxiliary.get(key):
            line.tensors[place] = tensor._replace(strides=f"{step}x1" if tensor.tag == "ab" else f"1x{step}")
    return _matmul(line)


def _even_groups(line: _Line) -> str:
    """The log has no sizes for them."""
    src, weights = ([*map(int, shape.split("x"))] for shape in line.problem.split(":"))
    axis, count = (0, weights[0]) if len(weights) == 3 else (1, int(line.auxiliary.get("groups", 1)))
    if len(src) != 2 or not 0 < count <= 1 << 16:
        raise ValueError("expected a matrix in 1 to 65536 groups")
    return f"{axis}:{count}:" + "+".join(str((src[axis] + number) // count) for number in range(count))


def _simple(*keys: str) -> Callable[[_Line], Options]:
    """For a primitive of one type and layout."""

    def translate(line: _Line) -> Options:
        data = line.need("data", "src", "dst")
        return {"dir": line.direction, "dt": data.dtype, "tag": data.layout} | line.said(*keys)

    return translate


def _pooling(line: _Line) -> Options:
    return _simple("alg")(line) | {"dt": _types(*line.ends)}


def _resampling(line: _Line) -> Options:
    src, dst = line.ends
    return {"dir": line.direction, "sdt": src.dtype, "ddt": dst.dtype, "tag": src.layout} | line.said("alg")


def _unary(line: _Line) -> Options:
    src, dst = line.ends
    return {"sdt": src.dtype, "ddt": dst.dtype, "stag": src.layout, "dtag": dst.asked}


def _softmax(line: _Line) -> Options:
    return {"dir": line.direction} | _unary(line) | line.said("alg", "axis")


def _reduction(line: _Line) -> Options:
    is_norm = "norm" in line.auxiliary.get("alg", "")
    return _unary(line) | line.said("alg", *["p", "eps"] * is_norm)


def _reorder(line: _Line) -> Options:
    src, dst = (tensor._replace(properties="") for tensor in line.ends)
    options = {"sdt": src.dtype, "ddt": dst.dtype} | _layouts(stag=src, dtag=dst)
    masks = re.findall("(s8|zp)m([0-9]+)", dst.flags)
    flags = "+".join(f"{kind.replace('s8', 's8s8')}_comp:{mask}" for kind, mask in masks)
    return {name: value.replace("any", "abx") for name, value in options.items()} | {"oflag": flags}


def _binary(line: _Line) -> Options:
    (a, b), dst = line.sources[:2], line.need("dst")
    line.problem = ":".join(line.problem.split()[0].split(":")[:2]) if line.problem else ""
    layouts = _layouts(a=a._replace(properties=""), b=b, dtag=dst)
    tags = f"{layouts.pop('a') or 'abx'}:{layouts.pop('b') or 'any'}"
    return {"sdt": _types(a, b), "ddt": dst.dtype, "stag": tags} | layouts | line.said("alg")


def _prelu(line: _Line) -> Options:
    src, weights = line.need("data", "src"), line.need("wei")
    return {"dir": line.direction, "sdt": _types(src, weights), "stag": f"{src.layout}:{weights.asked}"}


def _sum(line: _Line) -> Options:
    dst, tags = line.need("dst"), ":".join(tensor.layout for tensor in line.sources)
    return {"sdt": _types(*line.sources), "ddt": dst.dtype, "stag": tags, "dtag": dst.asked.replace("any", "undef")}


def _concat(line: _Line) -> Options:
    line.problem = line.problem.partition(" ")[0]  # the result's shape once followed
    return _sum(line) | {"sdt": line.sources[0].dtype} | line.said("axis")


def _flags(line: _Line) -> Options:
    """Once they were bits, and then S stood for scale and shift."""
    flags = line.auxiliary.get("flags", "")
    if flags.isdecimal():
        flags = "".join(letter for bit, letter in enumerate("GSR") if int(flags) >> bit & 1)
    return {"flags": flags.replace("S", "CH")}


def _batch_normalization(line: _Line) -> Options:
    return _simple()(line) | _flags(line)


def _group_normalization(line: _Line) -> Options:
    src, dst = line.ends
    return {"dir": line.direction, "dt": _types(src, dst), "tag": f"{src.layout}:{dst.asked}"} | _flags(line)


def _layer_normalization(line: _Line) -> Options:
    stats, parameter = line.find("stats"), line.find("scale", "shift")
    extras = {"stat_tag": stats.asked if stats else "", "ss_dt": parameter.dtype if parameter else ""}
    return _group_normalization(line) | extras


def _rnn(line: _Line) -> Options:
    src, weights, dst = (line.need(f"{name}_layer") for name in ("src", "wei", "dst"))
    state, bias = line.find("src_iter", "dst_iter") or src, line.find("bias")
    if weights.dtype == "s8":
        configuration = _types(state, src, state, dst).replace(":", "")
    else:
        configuration = src.dtype + "f32" * (src.dtype != "f32" and bias is not None and bias.dtype == "f32")
    return {
        "prop": line.direction,
        "cfg": configuration,
        "tag": f"{src.asked}:{weights.asked}:{dst.asked}",
        "alg": line.auxiliary.get("alg", "").upper(),
        "direction": line.auxiliary.get("direction", "").rpartition("_")[2],
        "activation": line.auxiliary.get("activation", "").removeprefix("eltwise_").upper(),
        "scaling": "common" * (weights.dtype == "s8"),
        "with-peephole": "true" if line.find("wei_peephole") else "",
        "with-projection": "true" if line.find("wei_proj", "wei_projection") else "",
    } | line.said("flags")


_DRIVERS: dict[str, tuple[str, Callable[[_Line], Options]]] = {
    "convolution": ("conv", _convolution),
    "deconvolution": ("deconv", _layer),
    "inner_product": ("ip", _layer),
    "matmul": ("matmul", _matmul),
    "gemm_api": ("matmul", _gemm),
    "pooling": ("pool", _pooling),
    "resampling": ("resampling", _resampling),
    "eltwise": ("eltwise", _simple("alg", "alpha", "beta")),
    "lrn": ("lrn", _simple("alg")),
    "shuffle": ("shuffle", _simple("axis", "group")),
    "softmax": ("softmax", _softmax),
    "softmax_v2": ("softmax", _softmax),
    "logsoftmax": ("softmax", lambda line: _softmax(line) | {"alg": "logsoftmax"}),
    "reduction": ("reduction", _reduction),
    "reorder": ("reorder", _reorder),
    "zero_pad": ("zeropad", _simple()),
    "binary": ("binary", _binary),
    "prelu": ("prelu", _prelu),
    "sum": ("sum", _sum),
    "concat": ("concat", _concat),
    "batch_normalization": ("bnorm", _batch_normalization),
    "group_normalization": ("gnorm", _group_normalization),
    "layer_normalization": ("lnorm", _layer_normalization),
    "rnn": ("rnn", _rnn),
}
_DRIVERS["pooling_v2"], _DRIVERS["layer_normalization_v2"] = _DRIVERS["pooling"], _DRIVERS["layer_normalization"]
