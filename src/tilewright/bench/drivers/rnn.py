"""Recurrent networks. A backward problem runs its forward pass too, and overwrites its gradients whatever the flags."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench import values
from tilewright.bench.check import EPSILON, Tolerance, epsilon
from tilewright.bench.data import Tensor, is_integer, uniform
from tilewright.bench.drivers import common
from tilewright.bench.problem import Case, Driver, Option, Problem, SkipProblem
from tilewright.bench.shapes import descriptor
from tilewright.bench.values import Shape
from tilewright.core.tree import leaves

_CELLS = {
    "VANILLA_RNN": ("vanilla", 1),
    "VANILLA_LSTM": ("lstm", 4),
    "VANILLA_GRU": ("gru", 3),
    "LBR_GRU": ("lbr_gru", 3),
    "VANILLA_AUGRU": ("augru", 3),
    "LBR_AUGRU": ("lbr_augru", 3),
}
_FLOATS: dict[str, tuple[str, ...]] = {name: (name,) * 6 for name in ("f32", "bf16", "f16")}
_FLOATS |= {f"{name}f32": (*[name] * 5, "f32") for name in ("bf16", "f16")}
# The types of src_iter, src_layer, dst_iter, dst_layer, the weights, and the bias and cell state.
_CONFIGURATIONS = _FLOATS | {
    state + byte + state + dst: (state, byte, state, dst, "s8", "f32")
    for byte in ("u8", "s8")
    for state in (byte, "f32")
    for dst in (byte, "f32")
}
_SCALE, _ZERO_POINTS = 1 / 100, {"u8": 128, "s8": None}  # of all int8 data
_RELU_SLOPE = 0.9


def _parse(text: str) -> dict[str, int]:
    keys, _ = descriptor(text, {"l": 1, "t": 1, "mb": 2, "sic": None, "slc": 0, "dhc": 0, "dic": 0}, "")
    keys |= {key: keys[key] or keys["sic"] for key in ("slc", "dhc")}
    return keys | {"dic": keys["dic"] or keys["dhc"]}


def _activation(problem: Problem) -> tuple[str, float | None]:
    """Of a vanilla cell. Gates stay as they are: benchdnn makes them linear only to compare large problems."""
    name = problem["activation"].lower()
    return ("relu", 1) if problem["skip-nonlinear"] else (name, _RELU_SLOPE if name == "relu" else None)


def _sizes(problem: Problem) -> dict[str, int]:
    sizes: dict[str, int] = problem.shape | {key: problem[key] for key in ("l", "t", "mb") if problem[key]}
    (cell, _), projects = problem["alg"], problem["with-projection"]
    reuses_state = sizes["t"] > 1 or "gru" in cell
    reasons = {
        "only an LSTM has peepholes or a projection": cell != "lstm" and (projects or problem["with-peephole"]),
        "without a projection, dic is dhc": not projects and sizes["dic"] != sizes["dhc"],
        "sic is dic in a GRU, or with several steps": reuses_state and sizes["sic"] != sizes["dic"],
        "with several layers, slc is dic": sizes["l"] > 1 and sizes["slc"] != sizes["dic"],
        "a vanilla RNN needs an activation": cell == "vanilla" and _activation(problem)[0] == "undef",
        "int8 has no backward pass": problem["prop"] == "BWD_DW" and is_integer(problem["cfg"][1]),
    }
    for reason, applies in reasons.items():
        if applies:
            raise SkipProblem(reason)
    return sizes


def _tensors(problem: Problem) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The forward pass's inputs and results. The data is small enough that no gate saturates."""
    sizes, (cell, gates), direction = _sizes(problem), problem["alg"], problem["direction"]
    steps, batch, slc, sic, dhc, dic = (sizes[key] for key in ("t", "mb", "slc", "sic", "dhc", "dic"))
    state_type, src_type, last_type, dst_type, weights_type, other_type = problem["cfg"]
    stack, (src_tag, weights_tag, dst_tag) = (sizes["l"], 1 + (direction in ("concat", "sum"))), problem["tag"]

    def data(shape: Shape, dtype: str, tag: str = "abx") -> Tensor:
        middle = _ZERO_POINTS.get(dtype) or 0
        fill = uniform(middle - 100, middle + 100) if is_integer(dtype) else uniform(-1, 1, 2**-7)
        if is_integer(src_type) and not is_integer(dtype):  # it is quantized: no value may lie at a tie
            fill = uniform(-1, 1, _SCALE / 3)
        if problem["trivial-strides"]:
            return Tensor(shape, dtype, tag, fill)
        wider = Tensor((*shape[:-1], shape[-1] + 1), dtype, tag).desc()
        return Tensor(shape, dtype, fill=fill, strides=tuple(map(int, wider.strides)))

    def weights(k: int, *columns: int, tag: str = "any") -> Tensor:
        whole, unit = uniform(-127, 127), 1 if is_integer(weights_type) else _weights_scale(k)
        return Tensor((*stack, k, *columns), weights_type, tag, lambda rng, shape: whole(rng, shape) * unit)

    inputs = {
        "src": data((steps, batch, slc), src_type, src_tag),
        "weights_layer": weights(slc, gates, dhc, tag=weights_tag),
        "weights_iter": weights(sic, gates, dhc, tag=weights_tag),
        "bias": Tensor((*stack, gates + cell.startswith("lbr"), dhc), other_type, fill=uniform(-1, 1, 2**-7)),
        "src_iter": data((*stack, batch, sic), state_type),
    }
    results = {
        "dst": data((steps, batch, dic * (1 + (direction == "concat"))), dst_type, dst_tag),
        "dst_iter": data((*stack, batch, dic), last_type),
    }
    if cell == "lstm":
        inputs["src_iter_c"] = results["dst_iter_c"] = data((*stack, batch, dhc), other_type)
    if cell.endswith("augru"):
        real = "f32" if is_integer(src_type) else src_type
        inputs["attention"] = Tensor((steps, batch, 1), real, fill=uniform(0, 1, 2**-7))
    if problem["with-peephole"]:
        inputs["peephole"] = Tensor((*stack, 3, dhc), "f32", fill=uniform(-1, 1, 2**-7))
    if problem["with-projection"]:
        inputs["projection"] = weights(dhc, dic)
    return inputs, results


def _weights_scale(k: int) -> float:
    return float(max(k, 1) ** -0.5 / 100)


def _arguments(problem: Problem, inputs: dict[str, Tensor], arrays: tuple[Any, ...]) -> dict[str, Any]:
    """For `tw.rnn`, with its arrays in the order of `inputs`."""
    given = dict(zip(inputs, arrays, strict=True))
    for name, tensor in inputs.items():
        if is_integer(tensor.dtype) and name.startswith("src"):
            given[name] = tw.Quantized(given[name], _SCALE, _ZERO_POINTS[tensor.dtype])
        elif is_integer(tensor.dtype):
            is_each = problem["scaling-proj" if name == "projection" else "scaling"] == "per_oc"
            shape = (1, 1, 1, *tensor.shape[3:]) if is_each else ()
            scale = np.linspace(1, 0.5, prod(shape)).reshape(shape) * _weights_scale(tensor.shape[2])
            given[name] = tw.Quantized(given[name], scale.astype(np.float32))
    cell, _ = problem["alg"]
    hidden = given.pop("src_iter")
    given["state"] = (hidden, given.pop("src_iter_c")) if cell == "lstm" else hidden
    if cell == "vanilla":
        given["activation"], given["alpha"] = _activation(problem)
    return given | {"cell": cell, "direction": problem["direction"]}


def _quantizing(dtype: str) -> dict[str, Any]:
    return {"dst_scale": _SCALE, "dst_zero_point": _ZERO_POINTS[dtype]} if is_integer(dtype) else {}


def _tolerance(problem: Problem, result: Tensor) -> Tolerance:
    """The state is rounded at each step. One rounding that falls the other way is carried on, by less each time."""
    carried = problem["cfg"][1]
    if is_integer(carried):
        steps = 2.01 if problem["direction"] == "sum" else 1.01
        return Tolerance(absolute=steps * (1 if is_integer(result.dtype) else _SCALE))
    carried = "bf16" if carried == "f32" and problem["attr-fpmath"] in ("bf16", "any") else carried
    return Tolerance(of_largest=32 * EPSILON + 4 * epsilon(carried))


def _case(problem: Problem) -> Case:
    inputs, results = _tensors(problem)
    matrices = (tensor for name, tensor in inputs.items() if name.startswith(("weights", "projection")))
    operations = 2 * prod(inputs["src"].shape[:2]) * sum(prod(tensor.shape) for tensor in matrices)

    def forward(*arrays: Any, **keywords: Any) -> tuple[Any, ...]:
        dst, state = tw.rnn(**_arguments(problem, inputs, arrays), **_quantizing(results["dst"].dtype), **keywords)
        hidden, *cell = leaves(state).values()
        if is_integer(dtype := results["dst_iter"].dtype):
            hidden = tw.reorder(hidden, dtype=dtype, **_quantizing(dtype)).values
        return dst, hidden, *cell

    def gradients(diff_dst: Any, *arrays: Any, **modes: Any) -> list[Any]:
        diffs, arrays = arrays[: len(results) - 1], arrays[len(results) - 1 :]
        diff = diff_dst, diffs if len(diffs) == 2 else diffs[0]
        return [*leaves(tw.backward.rnn(diff, **_arguments(problem, inputs, arrays), **modes)).values()]

    if problem["prop"] == "BWD_DW":
        call, operations = common.backward(gradients), 3 * operations
        given = {f"diff_{name}": tensor for name, tensor in results.items()} | inputs
        made = {f"diff_{name}": replace(x, tag="abx") if x.any_layout else x for name, x in inputs.items()}
    else:
        call, given, made = forward, inputs, results
    (_, first), *others = made.items()
    extras = {name: (tensor, _tolerance(problem, tensor)) for name, tensor in others}
    return Case(call, given, first, _tolerance(problem, first), operations, extras=extras)


_SCALING = Option(values.choice("none common per_oc"), "none")
_OPTIONS = {
    "prop": Option(values.choice("FWD_I FWD_D BWD_DW"), "FWD_I"),
    "cfg": Option(values.lookup(_CONFIGURATIONS), "f32"),
    "alg": Option(values.lookup(_CELLS), "VANILLA_RNN"),
    "direction": Option(values.choice("left2right right2left concat sum"), "left2right"),
    "activation": Option(values.choice("UNDEF RELU TANH LOGISTIC"), "RELU"),
    "tag": Option(values.several(values.tag, 3), "any"),
    "scaling": _SCALING,
    "scaling-proj": _SCALING,
    "flags": Option(values.lookup({"": "", "O": "O"})),
    "trivial-strides": Option(values.boolean, "true"),
    **dict.fromkeys(("with-peephole", "with-projection", "skip-nonlinear"), common.FALSE),
    **dict.fromkeys(("l", "t", "mb"), common.BATCH),
}
RNN = Driver("rnn", _OPTIONS, _parse, _case)
