"""Building small ONNX models, and checking them against ONNX Runtime."""

import numpy as np
from support import required

import tilewright as tw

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
