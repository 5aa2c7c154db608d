"""Every RNN cell in every direction: floats forward and backward, and int8."""

from ctypes import c_float, c_int64

import numpy as np

import tilewright as tw
from benchmarks.backends.dnnl import CONSTANTS, ENGINE, FORWARD_INFERENCE, FORWARD_TRAINING

from .trial import Tensor

__all__ = ["rnn", "rnn_int8"]

_GATES = {"vanilla": 1, "lstm": 4, "gru": 3, "lbr_gru": 3, "augru": 3, "lbr_augru": 3}
_DIRECTIONS = {"left2right": "uni", "right2left": "uni", "concat": "bi", "sum": "bi"}
# In the order of the arguments of oneDNN's functions, and of tilewright's.
_THEIRS = "src_layer src_iter src_iter_c augru_attention weights_layer weights_iter weights_peephole weights_projection"
_THEIRS += " bias dst_layer dst_iter dst_iter_c"
_OURS = (
    "src_layer weights_layer weights_iter bias src_iter src_iter_c augru_attention weights_peephole weights_projection"
)


class Network:
    def __init__(self, trial, cell):
        self.trial, self.cell, self.direction = trial, cell, trial.choose(*_DIRECTIONS)
        (steps, batch, layers), hidden, is_lstm = trial.sizes(3, 3), trial.channels(), cell == "lstm"
        if cell.endswith("augru"):  # oneDNN has no other
            self.direction, layers = "left2right", 1
        projects = is_lstm and trial.chance(0.4)
        width = trial.channels() if projects else hidden
        inputs, gates = width if layers > 1 else trial.channels(), _GATES[cell]
        stack, has_state = (layers, 1 + (_DIRECTIONS[self.direction] == "bi")), trial.chance(0.7)
        self.shapes = {
            "src_layer": (steps, batch, inputs),
            "src_iter": has_state and (*stack, batch, width),
            "weights_layer": (*stack, inputs, gates, hidden),
            "weights_iter": (*stack, width, gates, hidden),
            "bias": (*stack, gates + cell.startswith("lbr"), hidden),
            "dst_layer": (steps, batch, width * (1 + (self.direction == "concat"))),
            "dst_iter": (*stack, batch, width),
        }
        if is_lstm:
            self.shapes["src_iter_c"] = has_state and (*stack, batch, hidden)
            self.shapes["dst_iter_c"] = (*stack, batch, hidden)
            self.shapes["weights_peephole"] = trial.chance(0.3) and (*stack, 3, hidden)
            self.shapes["weights_projection"] = projects and (*stack, hidden, width)
        if cell.endswith("augru"):
            self.shapes["augru_attention"] = (steps, batch, 1)
        self.names = [name for name in _THEIRS.split() if name in self.shapes]
        self.results = [name for name in self.names if name.startswith("dst")]
        self.head, self.tail = [CONSTANTS[f"{_DIRECTIONS[self.direction]}directional_{self.direction}"]], [0]
        self.kind, self.keywords = cell, {"direction": self.direction}
        if cell == "vanilla":
            activation, alpha = trial.choose(("tanh", None), ("logistic", None), ("relu", 0), ("relu", 0.25))
            self.kind, self.keywords = "vanilla_rnn", self.keywords | {"activation": activation, "alpha": alpha}
            self.head.insert(0, CONSTANTS[f"eltwise_{activation}"])
            self.tail += [c_float(alpha or 0), c_float(0)]

    def tensors(self, dtype):
        """The bias, the peepholes and the cell state are f32."""

        def tensor(name):
            is_matrix = name.startswith("weights") and "peephole" not in name
            is_wide = name.endswith(("bias", "peephole", "_c"))
            reach = 1 / 4 if is_matrix else 1
            limits = {"low": 0 if "attention" in name else -reach, "high": reach, "step": 1 / 128}
            return self.trial.tensor(
                self.shapes[name], "f32" if is_wide else dtype, "any" if is_matrix else None, **limits
            )

        return {name: tensor(name) if self.shapes[name] else None for name in self.names}

    def forward(self, purpose, tensors, given=None, **keywords):
        inputs = {name: x for name, x in (tensors | (given or {})).items() if name not in self.results}
        arguments = ENGINE, purpose, *self.head, *tensors.values(), *self.tail
        return self.trial.run(f"{self.kind}_forward", *arguments, **inputs, **keywords)

    def arguments(self, operands):
        src, layer, recurrent, bias, hidden, cell, *others = map(operands.get, _OURS.split())
        arguments = {"src": src, "cell": self.cell, "weights_layer": layer, "weights_iter": recurrent, "bias": bias}
        arguments["state"] = hidden if cell is None else (hidden, cell)
        return arguments | dict(zip(("attention", "peephole", "projection"), others)) | self.keywords


def _flat(nested):
    return [x for item in nested for x in (item if isinstance(item, tuple) else [item])]


def rnn(trial):
    network = Network(trial, trial.choose(*_GATES, "lstm"))
    # oneDNN's projection fails in bf16.
    dtype = "f32" if network.shapes.get("weights_projection") else trial.choose("f32", "f32", "bf16")
    tensors, trains = network.tensors(dtype), trial.chance(0.6)
    forward = network.forward(FORWARD_TRAINING if trains else FORWARD_INFERENCE, tensors)
    arguments = network.arguments({name: x.ours for name, x in tensors.items() if x})
    for name, ours in zip(network.results, _flat(tw.rnn(**arguments)), strict=True):
        trial.compare(forward, name, tensors[name], ours, inner=dtype)
    if trains:
        diffs = {f"diff_{name}": x and trial.like(x, "f32") for name, x in tensors.items()}
        given = {f"diff_{name}": diffs[f"diff_{name}"] for name in network.results}
        diff_dst, *state = (x.ours for x in given.values())
        gradients = tw.backward.rnn((diff_dst, tuple(state) if len(state) == 2 else state[0]), **arguments)
        gradients = dict(zip(filter(tensors.get, _OURS.split()), _flat(gradients), strict=True))
        # Quirk: oneDNN's backward pass of an AUGRU is not the gradient of its forward pass.
        if "augru_attention" in tensors or trial.plainest:
            _compare_slopes(network, tensors, given, gradients, dtype)
            return
        descs = ENGINE, CONSTANTS["backward"], *network.head, *tensors.values(), *diffs.values(), *network.tail
        backward = trial.run(f"{network.kind}_backward", *descs, after=forward, **given)
        for name, ours in gradients.items():
            trial.compare(backward, f"diff_{name}", tensors[name], ours, inner=dtype)


def _compare_slopes(network, tensors, diffs, gradients, dtype):
    """Measures the slope of oneDNN's forward pass, along a random direction in each input."""
    wide = {name: x and Tensor(x.values.astype(np.float32), x.tag) for name, x in tensors.items()}

    def loss(name, change):
        results = network.forward(FORWARD_INFERENCE, wide | {name: Tensor(wide[name].values + change, wide[name].tag)})
        return sum(np.vdot(results.read(key[5:], x).astype(float), x.values) for key, x in diffs.items())

    for name, gradient in gradients.items():
        change = network.trial.rng.choice(np.float32([-1, 1]), gradient.shape) / 1024
        terms, measured = np.asarray(gradient, float) * change, (loss(name, change) - loss(name, -change)) / 2
        tolerance = 2e-6 + np.linalg.norm(terms) * (0.01 if dtype == "f32" else 0.05)
        np.testing.assert_allclose(terms.sum(), measured, atol=tolerance, err_msg=name)


def rnn_int8(trial):
    """oneDNN's scales multiply, and it quantizes the weights itself, in a reorder. Its s8 data needs AMX."""
    network = Network(trial, trial.choose("lstm", "gru"))
    byte, (scale, shift) = "u8", trial.choose((64, 128), (32, 64), (64, 64))
    state_type, dst_type = trial.choose(byte, "f32"), trial.choose(byte, "f32")
    if network.direction == "sum":  # Quirk: oneDNN adds the two bytes, shifts and all, and saturates
        scale, shift, dst_type = 32, 64, "f32"
    trial.attributes.set("rnn_data_qparams", c_float(scale), c_float(shift))
    tensors, real = network.tensors("f32"), {}
    operands = {name: x.ours for name, x in tensors.items() if x}
    for name in filter(tensors.get, ("src_layer", "src_iter", "dst_layer", "dst_iter")):
        dtype = {"src_layer": byte, "dst_layer": dst_type}.get(name, state_type)
        if dtype != "f32":
            tensors[name] = Tensor(np.rint(operands[name] * scale + shift).astype(tw.Desc((), dtype).dtype.numpy))
            operands[name] = tw.Quantized(tensors[name].ours, 1 / scale, shift)
    is_each = trial.chance()
    for kind, names in ("weights", ("weights_layer", "weights_iter")), ("weights_projection", ("weights_projection",)):
        if tensors.get(names[0]):
            shape = (1, 1, 1, *tensors[names[0]].shape[3:]) if is_each else ()
            factors = np.asarray(128 * 2.0 ** trial.rng.integers(0, 2, shape), np.float32)
            mask = (1 << len(shape)) - 8 if is_each else 0
            trial.attributes.set(f"rnn_{kind}_qparams", c_int64(factors.size), mask, factors.ctypes)
            for name in names:
                real[name], tensors[name] = tensors[name], Tensor((operands[name] * factors).astype(np.int8), "any")
                operands[name] = tw.Quantized(tensors[name].ours, np.asarray(1 / factors))
    forward = network.forward(FORWARD_INFERENCE, tensors, real, reordering=trial.attributes)
    quantizing = {} if dst_type == "f32" else {"dst_scale": 1 / scale, "dst_zero_point": shift}
    dst, *state = _flat(tw.rnn(**network.arguments(operands), dtype=dst_type, **quantizing))
    for name, ours in zip(network.results, [tw.dequantize(dst) if quantizing else dst, *state], strict=True):
        theirs = forward.read(name, tensors[name])
        theirs = theirs if tensors[name].dtype == "f32" else (theirs - shift) / scale
        # A state that is rounded the other way moves later ones, by less each time.
        np.testing.assert_allclose(ours, theirs, atol=2.01 / scale, err_msg=name)
        assert abs(ours - theirs).mean() < 0.1 / scale + 1 / scale / ours.size, f"{name}: too many differ"
        trial.compared = True
