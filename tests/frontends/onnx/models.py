"""Building small ONNX models, and checking them against ONNX Runtime."""

from typing import NamedTuple

import numpy as np

import tilewright as tw
from tests.support import required

MS = "com.microsoft"


def node(kind, inputs, outputs="y", **attributes):
    """Names are parted by commas, and a kind may have its domain in front."""
    domain, _, name = kind.rpartition(".")
    return required("onnx").helper.make_node(name, inputs.split(","), outputs.split(","), domain=domain, **attributes)


def model(nodes, inputs, constants=None, outputs="y", opset=21, functions=()):
    """An input is an array, or a pair of a type and a shape."""
    onnx = required("onnx")
    helper, declared = onnx.helper, []
    for name, given in inputs.items():
        dtype, shape = given if isinstance(given, tuple) else (given.dtype, given.shape)
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
    results = [onnx.ValueInfoProto(name=name) for name in outputs.split(",") if name]
    tensors = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), (MS, 1), ("local", 1))]
    graph = helper.make_graph(nodes, "test", declared, results, tensors)
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def session(source, **settings):
    runtime = required("onnxruntime")
    options = runtime.SessionOptions()
    for name, value in {"intra_op_num_threads": 1, "log_severity_level": 3, **settings}.items():
        setattr(options, name, value)
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums saturate where there is no VNNI
    return runtime.InferenceSession(source.SerializeToString() if hasattr(source, "graph") else source, options)


def assert_like_the_runtime(source, *all_feeds, tolerance=1e-5, steps=0):
    """Floats within `tolerance` of the largest, and integers within `steps`. Returns our model."""
    ours, theirs = tw.onnx.load(source), session(source)
    for feeds in all_feeds:
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (got.shape, got.dtype, got.flags.c_contiguous) == (expected.shape, expected.dtype, True)
            bound = tolerance * abs(expected).max(initial=0) if expected.dtype.kind == "f" else steps
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0, atol=bound)
    return ours


class Case(NamedTuple):
    """A node, whose inputs are names of feeds, constants, or None."""

    kind: str
    inputs: tuple
    attributes: dict
    outputs: int = 1

    def __repr__(self):
        shown = (x if x is None or isinstance(x, str) else np.asarray(x).tolist() for x in self.inputs)
        return f"{self.kind}{(*shown,)} {self.attributes}"


def case(kind, *inputs, outputs=1, **attributes):
    return Case(kind, inputs, attributes, outputs)


def side_by_side(cases, inputs, opset=21):
    """One model of all the cases, since compiling is what costs."""
    nodes, constants = [], {}
    for number, each in enumerate(cases):
        names = [x if isinstance(x, str) else "" if x is None else f"c{number}_{n}" for n, x in enumerate(each.inputs)]
        constants |= {name: x for name, x in zip(names, each.inputs) if name and not isinstance(x, str)}
        outputs = ",".join(f"y{number}_{n}" for n in range(each.outputs))
        nodes.append(node(each.kind, ",".join(names), outputs, **each.attributes))
    return model(nodes, inputs, constants, ",".join(name for each in nodes for name in each.output), opset)


def results_by_case(cases, results):
    rest = iter(results)
    return [[next(rest) for _ in range(each.outputs)] for each in cases]


def symbolic(feeds):
    """Declares each feed's first axis by a name that its size shares."""
    return {name: (x.dtype, [*(f"n{size}" for size in x.shape[:1]), *x.shape[1:]]) for name, x in feeds.items()}
