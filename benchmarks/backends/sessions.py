"""An ONNX file opened by each library, as its users would. A library is imported only when it opens one."""

from collections.abc import Callable
from typing import Any

from benchmarks.harness import peers
from benchmarks.harness.peers import ONNX_RUNTIME, OPENVINO

Run = Callable[[dict], list]  # from the feeds to every result


def onnxruntime_session(model: bytes | str, threads: int) -> Any:
    """With every graph optimisation."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_run(path: str, threads: int, dtype: str = "f32", shapes: dict | None = None, cache: str = "") -> Run:
    """It shares the caller's arrays. `shapes` makes those of the inputs static, and `cache` keeps what it compiles."""
    core, model = peers.openvino().Core(), path
    if shapes:
        (model := core.read_model(path)).reshape(shapes)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": dtype}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}  # so that it has the others' threads
    request = core.compile_model(model, "CPU", settings | {"CACHE_DIR": cache}).create_infer_request()
    return lambda feeds: [*request.infer(feeds, share_inputs=True, share_outputs=True).values()]


def opened(library: str, path: str, threads: int, cache: str) -> Run:
    """For inputs of any size."""
    if library == OPENVINO:
        return openvino_run(path, threads, cache=cache)
    if library == ONNX_RUNTIME:
        session = onnxruntime_session(path, threads)
    else:
        import tilewright as tw

        tw.set_num_threads(threads)
        session = tw.onnx.load(path)
    return lambda feeds: session.run(None, feeds)
