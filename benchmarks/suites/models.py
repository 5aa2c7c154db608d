"""Both sides of the race over the whole of ResNet-50, on the example's network and photograph."""

import numpy as np
import onnx

from benchmarks.backends.sessions import onnxruntime_session
from benchmarks.harness.timing import Side
from benchmarks.problems.tensors import aligned
from examples.classify import INPUT_SHAPE, Conv, ResNet

OPSET = 17


def tilewright_side(network: ResNet, pixels: np.ndarray) -> Side:
    src, out = _buffers(network, pixels, channels_last=True)
    program = network.compile()
    return Side("tilewright", lambda: program(src, out=out), lambda: out)


def onnxruntime_side(network: ResNet, model: bytes, pixels: np.ndarray, threads: int) -> Side:
    """With bound buffers, so that a call neither allocates nor copies them."""
    session = onnxruntime_session(model, threads)
    src, out = _buffers(network, pixels, channels_last=False)
    binding = session.io_binding()
    binding.bind_cpu_input(session.get_inputs()[0].name, src)
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return Side("CPUExecutionProvider", lambda: session.run_with_iobinding(binding), lambda: out)


def _buffers(network: ResNet, pixels: np.ndarray, channels_last: bool) -> tuple[np.ndarray, np.ndarray]:
    src = aligned(pixels.shape, np.float32, channels_last)
    src[...] = pixels
    return src, aligned((len(pixels), len(network.labels)), np.float32)


def export(network: ResNet) -> tuple[bytes, int]:
    """The network as an ONNX model, and the floating-point operations of its sums of products."""
    nodes, constants = [], {}

    def node(kind: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        output = f"value{len(nodes)}"
        names = [value if isinstance(value, str) else f"{output}.{index}" for index, value in enumerate(inputs)]
        constants.update((name, value) for name, value in zip(names, inputs) if not isinstance(value, str))
        nodes.append(onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def conv(layer: Conv, x: str) -> str:
        x = node("Conv", x, layer.weights, strides=[layer.stride] * 2, pads=[layer.padding] * 4)
        return node("BatchNormalization", x, layer.scale, layer.shift, layer.mean, layer.variance)

    x = node("MaxPool", node("Relu", conv(network.stem, "pixels")), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in network.blocks:
        residual = conv(block.shortcut, x) if block.shortcut else x
        x = node("Relu", conv(block.narrow, x))
        x = node("Relu", conv(block.spatial, x))
        x = node("Relu", node("Add", conv(block.widen, x), residual))
    x = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), network.weights, network.bias, transB=1)

    src, dst = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("pixels", INPUT_SHAPE), (x, None))
    )
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "resnet", [src], [dst], initializers)
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    # Each weight of a convolution is used once for each pixel of its result.
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in inferred}
    products = sum(constants[n.input[1]].size * np.prod(shapes[n.output[0]][2:]) for n in nodes if n.op_type == "Conv")
    return model.SerializeToString(), 2 * int(products + network.weights.size)
