"""ONNX Runtime's names."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
import tilewright.onnx as ort
from tests.frontends.onnx.models import model, node, session
from tests.support import assert_same, integers, refused, required, run_python, threads
from tilewright.cli import app
from tilewright.cpu.runtime.threads import worker_ids

pytestmark = pytest.mark.further
X, W, B = integers(3, 256), integers(256, 256), integers(256)
Y, LARGE = np.maximum(X @ W + B, 0), np.tile(X, (1000, 1))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    nodes = [node("MatMul", "x,w", "h", name='the "product"\x1b'), node("Add", "h,b", "s"), node("Relu", "s")]
    proto = model(nodes, {"x": ("f4", ["n", 256]), "b": B}, {"w": W, "b": B})
    proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 7
    proto.doc_string, proto.graph.doc_string = "a model", "a graph"
    (onnx := required("onnx")).helper.set_model_props(proto, {"character": "a\n字"})
    onnx.save(onnx.shape_inference.infer_shapes(proto), path := tmp_path_factory.mktemp("session") / "m.onnx")
    return path


def options(**settings):
    made = ort.SessionOptions()
    for name, value in settings.items():
        made.add_session_config_entry(name, value) if "." in name else setattr(made, name, value)
    return made


def described(session):
    meta, lists = session.get_modelmeta(), ("get_inputs", "get_outputs", "get_overridable_initializers")
    arguments = [[(each.name, each.type, each.shape) for each in getattr(session, name)()] for name in lists]
    fields = {name: getattr(meta, name) for name in ort.ModelMetadata._fields}
    return arguments, fields, session.get_providers(), session.get_provider_options(), session._model_path


def test_a_session_describes_its_model_as_the_runtime_does(path):
    for ours in ort.InferenceSession(path), ort.InferenceSession(str(path)):  # the second is a stored one
        ours.get_inputs()[0].shape[1], ours.get_modelmeta().custom_metadata_map["character"] = 1, ""
        assert described(ours) == described(session(str(path)))
        assert_same(ours.run(output_names=["y"], input_feed={"x": X}, run_options=ort.RunOptions())[0], Y)


def test_options_and_their_defaults_are_the_runtimes():
    runtime = required("onnxruntime")
    for kind in "SessionOptions", "RunOptions":
        theirs, ours = getattr(runtime, kind)(), getattr(ort, kind)()
        for name in (name for name in dir(theirs) if name[0] != "_" and not callable(getattr(theirs, name))):
            assert getattr(ours, name) == getattr(value := getattr(theirs, name), "value", value), name
    for kind in "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder":
        assert getattr(ort, kind).__members__ == {k: v.value for k, v in getattr(runtime, kind).__members__.items()}


def test_options_that_only_tune_are_accepted(path):
    tuned = options(inter_op_num_threads=4, execution_mode=ort.ExecutionMode.ORT_PARALLEL, enable_mem_pattern=False)
    tuned.add_session_config_entry("session.intra_op.allow_spinning", "0")
    tuned.add_session_config_entry("session.set_denormal_as_zero", "0")
    tuned.add_free_dimension_override_by_name("n", 3)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ours = ort.InferenceSession(path, tuned, ["CUDAExecutionProvider", ("CPUExecutionProvider", {"a": "b"})])
    assert ours.get_inputs()[0].shape == [3, 256]
    assert ours.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert_same(ours.run([], {"x": X.tolist()})[0], Y)


@pytest.mark.parametrize(
    "name",
    [
        "optimized_model_filepath",
        "session.set_denormal_as_zero",
        "optimization.enable_gelu_approximation",
        "session.model_external_initializers_file_folder_path",
        "ep.context_enable",
    ],
)
def test_an_option_that_would_change_a_result_or_a_file_is_refused(name, path):
    with pytest.raises(tw.Unsupported, match=name):
        ort.InferenceSession(path, options(**{name: "1"}))


def test_other_mistakes_are_named(path):
    with pytest.raises(AttributeError, match="'intra_op_threads'"):
        options(intra_op_threads=1)
    with pytest.raises(tw.Unsupported, match="initializers"):
        options().add_initializer("w", ort.OrtValue.ortvalue_from_numpy(W))
    with pytest.raises(tw.Unsupported, match="'cuda'"):
        ort.OrtValue.ortvalue_from_numpy(W, "cuda")
    with refused("SessionOptions: intra_op_num_threads: expected an integer"):
        ort.InferenceSession(path, options(intra_op_num_threads="2"))
    with refused("InferenceSession: sess_options: "):
        ort.InferenceSession(path, ["CPUExecutionProvider"])
    with refused("InferenceSession: keywords: "):
        ort.InferenceSession(path, read_config_from_model=1)
    with refused("run: run_options: "):
        ort.InferenceSession(path).run(None, {"x": X}, {})


def events_of(session):
    with open(session.end_profiling()) as file:
        return json.load(file)


def test_a_profile_has_every_run_and_names_the_nodes(path, tmp_path):
    ours = ort.InferenceSession(path, options(enable_profiling=True, profile_file_prefix=str(tmp_path / "p")))
    for rows in 3, 3, 1:
        assert_same(ours.run(None, {"x": X[:rows]})[0], Y[:rows])
    steps = [event["args"]["nodes"] for event in events_of(ours) if event.get("cat") == "Node"]
    assert steps == [['the "product"\x1b', "s", "y"]] * 3
    assert_same(ours.run(None, {"x": X})[0], Y)
    assert ours.end_profiling() == "" and len([*tmp_path.glob("p_*.json")]) == 1
    assert ours.model.program.profile(X).splitlines()[1].endswith('the "product"\\x1b, s, y')


def test_nodes_that_the_compiler_merges_keep_their_names():
    nodes = [node("Conv", "x,w", "conv"), node("BatchNormalization", "conv,c,c,c,c", "norm")]
    nodes += [node("MatMul", "norm,x", "scores"), node("Softmax", "scores", "softmax"), node("MatMul", "softmax,x")]
    constants = {"w": integers(8, 8, 1, 1), "c": abs(B[:8])}
    program = tw.onnx.load(model(nodes, {"x": integers(1, 8, 16, 16)}, constants)).program
    rows = {row.split()[1]: row.rsplit("  ")[-1] for row in program.explain().splitlines()[1:]}
    assert (rows["contract"], rows["attention"]) == ("conv, norm", "scores, softmax, y")


def test_nodes_keep_their_names_in_branches_and_where_sizes_broadcast():
    def branch(kind):
        return model([node(kind, "sum", kind.lower())], {}, outputs=kind.lower()).graph

    nodes = [node("MatMul", "x,w", "product"), node("Softmax", "product", "softmax"), node("Add", "softmax,z", "sum")]
    nodes.append(node("If", "flag", then_branch=branch("Tanh"), else_branch=branch("Cos")))
    inputs = {"x": ("f4", ["n", 256]), "z": ("f4", ["m", 256]), "flag": np.array(True)}
    _, *rows = tw.onnx.load(model(nodes, inputs, {"w": W})).program.explain().splitlines()
    for operation, name in {"matmul": "product", "softmax": "softmax", "tanh": "tanh", "cos": "cos"}.items():
        [names] = [row.rsplit("  ")[-1].split(", ") for row in rows if operation in row.rpartition("  ")[0]]
        assert name in names and ("product" in names) == (name == "product")


def test_sessions_that_run_at_once_each_have_their_own_threads(path, tmp_path):
    def workers(count):
        prefix = str(tmp_path / str(count))
        settings = options(intra_op_num_threads=count, enable_profiling=True, profile_file_prefix=prefix)
        ours = ort.InferenceSession(path, settings)
        barrier.wait(60)
        for _ in range(40):  # a worker may be slow to wake
            assert_same(ours.run(None, {"x": LARGE})[0][-3:], Y)
            assert tw.get_num_threads() == 1
        barrier.wait(60)
        return {event["tid"] for event in events_of(ours) if event.get("cat") == "Task"} - {threading.get_native_id()}

    barrier = threading.Barrier(3)
    with threads(1), ThreadPoolExecutor(3) as callers:
        one, two, three = callers.map(workers, (1, 2, 3))
    assert not one and len(two) == 1 and 1 <= len(three) <= 2
    assert not two & three and not (two | three) & {*worker_ids()}


def test_terminate_stops_a_run_that_has_begun():
    x, go, steps = np.zeros(4, np.float32), np.array(True), [node("Identity", "go", "on"), node("Cos", "s", "t")]
    body = model(steps, {"i": np.array(0), "go": go, "s": x}, outputs="on,t").graph
    looping = model([node("Loop", "turns,,x", body=body)], {"turns": np.array(0), "x": x})
    ours, stopping = ort.InferenceSession(looping.SerializeToString()), ort.RunOptions()
    assert (ours.run(None, {"x": x, "turns": np.array(1)}, stopping)[0] == 1).all()
    threading.Timer(0.2, setattr, (stopping, "terminate", True)).start()
    for turns in 1 << 60, 1:
        with pytest.raises(tw.Error, match="terminate"):
            ours.run(None, {"x": x, "turns": np.array(turns)}, stopping)
    assert (ours.run(None, {"x": x, "turns": np.array(1)})[0] == 1).all()


def test_a_run_checks_its_feeds_as_well_after_one_that_fitted(path):
    ours = ort.InferenceSession(path)
    ours.run(None, {"x": X})
    for feeds in {"x": X.astype(float)}, {"x": X[:, :5]}, {"z": X}, {"x": X, "z": X}, {"x": np.ma.array(X, mask=X > 0)}:
        with refused("run: feed"):
            ours.run(None, feeds)
    assert_same(ours.run(("y", "y"), {"x": np.asfortranarray(X)})[1], Y)
    assert_same(ours.run(None, {"x": X, "b": -B})[0], np.maximum(X @ W - B, 0))


@pytest.mark.parametrize("module", ["onnxruntime", "tilewright.onnx"])
def test_values_and_bindings_act_as_the_runtimes(module, path):
    runtime = required(module)
    made, x = runtime.InferenceSession(str(path)), runtime.OrtValue.ortvalue_from_numpy(0 * X)
    x.update_inplace(X)
    [y] = made.run_with_ort_values(["y"], {"x": x})
    assert (y.shape(), y.data_type(), y.device_name(), y.is_tensor()) == ([3, 256], "tensor(float)", "cpu", True)
    assert_same(y.numpy(), Y), assert_same(made.run(None, {"x": x})[0], Y)

    binding, target = made.io_binding(), np.zeros_like(Y)
    binding.bind_cpu_input("x", X), binding.bind_output("y")
    made.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu()[0], Y)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", "cpu", 0, np.float32, Y.shape, target.ctypes.data)
    made.run_with_iobinding(binding)
    assert_same(target, Y)


def test_an_asynchronous_run_calls_back_with_results_or_an_error(path):
    ours, answers = ort.InferenceSession(path), queue.Queue()
    ours.run_async(None, {"x": X}, lambda *answer: answers.put(answer), 5)
    [y], *rest = answers.get(timeout=60)
    assert (y == Y).all() and rest == [5, ""]
    ours.run_async(None, {}, lambda *answer: answers.put(answer), 6)
    assert "expected every input" in answers.get(timeout=60)[2]


@pytest.mark.parametrize("before", ["sys.modules['onnxruntime'] = None", "import onnxruntime"])
def test_it_takes_the_runtimes_place_with_neither_llvm_nor_onnx(before, path):
    required("onnxruntime"), ort.InferenceSession(path)
    script = f"""if True:
        import importlib.util, os, sys
        sys.modules["onnx"] = sys.modules["llvmlite.binding"] = None
        {before}
        import numpy as np, tilewright as tw
        tw.onnx.replace_onnxruntime(), tw.onnx.replace_onnxruntime()
        import onnxruntime.capi._pybind_state
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert importlib.util.find_spec("onnxruntime") and InvalidArgument is tw.InvalidArgument
        assert onnxruntime is tw.onnx and onnxruntime.capi._pybind_state.RunOptions is tw.onnx.RunOptions
        onnxruntime.set_default_logger_severity(3)
        (options := onnxruntime.SessionOptions()).intra_op_num_threads = 3
        session, x = onnxruntime.InferenceSession({str(path)!r}, options), np.zeros((3000, 256), np.float32)
        [y] = session.run(None, dict(x=x))
        if not os.fork():  # its pool starts again
            os._exit(not (session.run(None, dict(x=x))[0] == y).all() or len(os.listdir("/proc/self/task")) < 3)
        print(os.wait()[1], y[-1].sum(), onnxruntime.get_device(), *onnxruntime.get_available_providers())"""
    assert run_python(script) == f"0 {np.maximum(B, 0).sum()} CPU CPUExecutionProvider"


def test_the_command_line_writes_a_trace(path, tmp_path):
    result = CliRunner().invoke(app, ["run", str(path), "--trace", str(trace := tmp_path / "trace.json")])
    assert result.exit_code == 0 and "Nodes" in result.output
    assert [event["args"]["nodes"][-1] for event in json.loads(trace.read_text()) if event.get("cat") == "Node"] == [
        "y"
    ]
