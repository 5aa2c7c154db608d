"""Loading ONNX files: symbolic sizes, functions, external data, errors, the backend and the command."""

import importlib
import re

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import assert_like_the_runtime, model, node, session
from tests.support import ROOT, integers, no_new_code, required, run_python

further = pytest.mark.further
WEIGHTS = integers(4, 3)


def dense():
    return model([node("MatMul", "x,w", "h"), node("Relu", "h")], {"x": ("f4", ["n", 4])}, {"w": WEIGHTS}, "y,h")


def fails(message, kind=tw.InvalidArgument):
    return pytest.raises(kind, match=message)


def test_importing_tilewright_does_not_import_onnx():
    assert run_python("import sys, tilewright; print('onnx' in sys.modules)") == "False"


@further
def test_the_docs_list_the_operators():
    required("onnx")
    page = (ROOT / "docs" / "reference" / "onnx-operators.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\|[^|]*\| `([\w ]+)` \|$", page.partition("## Operators")[2], re.MULTILINE)
    kinds = importlib.import_module("tilewright.onnx.operators").OPERATORS
    assert sorted(" ".join(listed).split()) == sorted(kind.rpartition(".")[2] for kind in kinds)


@further
def test_it_reads_like_a_session():
    ours, theirs, x = tw.onnx.load(dense().SerializeToString()), session(dense()), integers(5, 4)
    assert [each[:3] for each in ours.get_inputs()] == [(a.name, a.type, a.shape) for a in theirs.get_inputs()]
    assert [each.name for each in ours.get_outputs()] == ["y", "h"]
    for feed in x, x.tolist(), np.asfortranarray(x), x.astype(">f4"):
        h, y = ours.run(["h", "y"], {"x": feed})
        assert (h == x @ WEIGHTS).all() and (y == h.clip(0)).all()
    assert ours.run(None, {"x": x[:0]})[0].shape == (0, 3)


@further
def test_arithmetic_on_shapes_becomes_no_kernel():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape,first", "rows"),
        node("Mul", "rows,two", "more"),
        node("Concat", "more,open", "wanted", axis=0),
        node("Reshape", "x,wanted", "turned"),
        node("Relu", "turned"),
    ]
    constants = {"first": [0], "two": 2, "open": [-1]}
    ours = assert_like_the_runtime(model(nodes[::-1], {"x": ("f4", [None, 6])}, constants), {"x": integers(3, 6)})
    with no_new_code():
        assert ours.run(None, {"x": integers(50, 6)})[0].shape == (100, 3)
    assert len(ours.program.kernels) == 1


@further
def test_one_program_broadcasts_and_clamps():
    nodes = [node("Add", "a,b", "sum"), node("Slice", "sum,start,stop")]
    built = model(nodes, {"a": ("f4", ["n"]), "b": ("f4", ["n"])}, {"start": [1], "stop": [4]})
    sizes = (6, 6), (6, 1), (2, 2)  # alike, broadcast, and clamped
    ours = assert_like_the_runtime(built, *({"a": integers(m), "b": integers(n, seed=1)} for m, n in sizes))
    with fails(r"do not fit the model \(a \(5,\), b \(6,\)\): node 'sum' \(Add\)"):
        ours.run(None, {"a": integers(5), "b": integers(6)})


@further
def test_shapes_that_depend_on_floats_or_on_data():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=1),
        node("Sqrt", "real", "root"),
        node("Cast", "root", "side", to=7),
        node("Concat", "side,side", "square", axis=0),
        node("Reshape", "x,square", "y"),
        node("NonZero", "x", "z"),
    ]
    for outputs in "y", "z":
        built = model(nodes, {"x": ("f4", ["n"])}, outputs=outputs)
        loaded = assert_like_the_runtime(built, *({"x": integers(n, seed=s)} for n, s in ((9, 0), (16, 0), (16, 1))))
        assert loaded.program


@further
def test_functions_and_branches():
    onnx = required("onnx")
    leaky, opsets = (
        node("LeakyRelu", "a", "b"),
        [onnx.helper.make_opsetid(domain, n) for domain, n in (("", 21), ("local", 1))],
    )
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT))
    inner = onnx.helper.make_function("local", "Inner", ["a"], ["b"], [leaky], opsets, ["slope"])
    body = [node("local.Inner", "x", "t", slope=0.5), node("local.Inner", "t", "u"), node("Add", "t,u")]
    outer = onnx.helper.make_function("local", "Outer", ["x"], ["y"], body, opsets)
    branches = {
        f"{name}_branch": onnx.helper.make_graph([node(kind, "x", name)], name, [], [onnx.ValueInfoProto(name=name)])
        for name, kind in (("then", "local.Outer"), ("else", "Neg"))
    }
    built = model([node("If", "flag", **branches)], {"x": ("f4", ["n"]), "flag": (bool, [])}, functions=[inner, outer])
    assert_like_the_runtime(built, *({"x": integers(9), "flag": np.array(flag)} for flag in (True, False, True)))

    endless = onnx.helper.make_function("local", "Loop", ["a"], ["b"], [node("local.Loop", "a", "b")], opsets)
    with fails("nested more than 64 deep"):
        tw.onnx.load(model([node("local.Loop", "x")], {"x": integers(2)}, functions=[endless]))


@further
def test_an_initializer_that_is_an_input_may_be_fed():
    built, x = model([node("Add", "x,w")], {"x": WEIGHTS, "w": WEIGHTS}, {"w": WEIGHTS}), integers(4, 3, seed=1)
    assert [each.name for each in assert_like_the_runtime(built, {"x": x}, {"x": x, "w": x}).get_inputs()] == ["x"]


@further
def test_all_that_is_unsupported_is_named_at_once():
    nodes = [node("Odd", "x", "a"), node("Odd", "a", "b"), node("other.Thing", "b"), node("Even", "x", "unread")]
    with fails(r": Odd \(2\), other.Thing \(1\), the type tensor\(complex64\) \(1\)$", tw.Unsupported):
        tw.onnx.load(model(nodes, {"x": ("c8", [2])}))


@further
def test_every_truncation_of_a_file_is_an_error(tmp_path):
    data, path = model([node("Add", "x,w")], {"x": WEIGHTS}, {"w": WEIGHTS}), tmp_path / "cut.onnx"
    del data.opset_import[1:]
    for length in range(data.ByteSize()):
        path.write_bytes(data.SerializeToString()[:length])
        with fails(r"cut\.onnx is truncated"):
            tw.onnx.load(path)
    with fails(r"cannot read .*absent\.onnx: No such file"):
        tw.onnx.load(tmp_path / "absent.onnx")


@further
@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Relu", "nobody")], "'nobody' is read, but"),
        ([("Relu", "y")], "depends on its own output"),
        ([("Add", "x")], r"node 'y' \(Add\): input 1: expected a tensor"),
        ([("MaxPool", "x")], "attribute kernel_shape"),
        ([("MatMul", "x,x")], r"node 'y' \(MatMul\): matmul: weights"),
    ],
)
def test_malformed_graphs(nodes, message):
    with fails(message):
        tw.onnx.load(model([node(*each) for each in nodes], {"x": integers(1, 2, 3)}))


@further
def test_external_data(tmp_path):
    onnx, (folder, links) = required("onnx"), (tmp_path / name for name in ("model", "links"))
    folder.mkdir(), links.mkdir()
    path, data, x = folder / "model.onnx", folder / "weights.bin", integers(2, 4)
    onnx.save(dense(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    for file in path, data:  # as in a hub's cache
        (links / file.name).symlink_to(file)
    for home in folder, links:
        assert (tw.onnx.load(home / path.name).run(["h"], {"x": x})[0] == x @ WEIGHTS).all()
    with fails("must be loaded by its path"):
        tw.onnx.load(path.read_bytes())

    (outside := tmp_path / "outside.bin").write_bytes(data.read_bytes())
    (folder / "link.bin").symlink_to(outside)
    for location in "../outside.bin", str(outside), "link.bin":
        proto = onnx.load(path, load_external_data=False)
        proto.graph.initializer[0].external_data[0].value = location
        (folder / "other.onnx").write_bytes(proto.SerializeToString())
        with fails("lies outside the model's folder"):
            tw.onnx.load(folder / "other.onnx")

    data.write_bytes(data.read_bytes()[:-1])
    with fails(r"tensor 'w' .* 'weights\.bin' is truncated: 47 bytes, of 48"):
        tw.onnx.load(path)
    data.unlink()
    with fails(r"tensor 'w' .* 'weights\.bin' is missing"):
        tw.onnx.load(path)


@further
@pytest.mark.parametrize(
    ("outputs", "feeds", "message"),
    [
        (None, {"X": integers(1, 4)}, "feeds: expected names among x, got 'X'"),
        (None, {}, "got none for x"),
        (None, [integers(1, 4)], "feeds: expected a dict"),
        (None, {"x": integers(1, 5)}, r"feed 'x': expected the shape \('n', 4\), got \(1, 5\)"),
        (None, {"x": integers(4)}, r"feed 'x': expected the shape \('n', 4\), got \(4,\)"),
        (None, {"x": np.ones((1, 4))}, "feed 'x': expected the type float32, got 'float64'"),
        (None, {"x": [[1], [2, 3]]}, "feed 'x': expected an array of float32, got list"),
        (["z"], {"x": integers(1, 4)}, "output_names: expected names among y, h, got 'z'"),
        ("y", {"x": integers(1, 4)}, "output_names: expected a list"),
    ],
)
def test_wrong_feeds(outputs, feeds, message):
    with fails(message):
        tw.onnx.load(dense()).run(outputs, feeds)


@further
def test_the_backend():
    required("onnx")
    backend, x = importlib.import_module("tilewright.onnx.backend"), integers(2, 4)
    assert (backend.run_model(dense(), [x])["h"] == x @ WEIGHTS).all()
    assert (backend.run_node(node("Sub", "a,b"), [x, x[0]])[0] == x - x[0]).all()
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")


@further
def test_the_command(tmp_path):
    run, app = required("typer.testing").CliRunner().invoke, importlib.import_module("tilewright.cli").app
    (path := tmp_path / "dense.onnx").write_bytes(dense().SerializeToString())
    printed = run(app, ["run", str(path)]).output
    assert "input x: f32 (1, 4), random" in printed and "output y: f32 (1, 3)" in printed and "matmul" in printed
    np.save(tmp_path / "x.npy", x := integers(5, 4))
    assert run(app, ["run", str(path), f"--input=x={tmp_path}/x.npy", f"--save={tmp_path}/out.npz"]).exit_code == 0
    assert (np.load(tmp_path / "out.npz")["h"] == x @ WEIGHTS).all()
