"""ONNX models from people whom the user does not trust."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import model, node
from tests.support import assert_same, integers, required, using_isa
from tests.support.strangers import NAME, assert_plain, scratch_folder  # noqa: F401

pytestmark = pytest.mark.further
X, W = integers(2, 4), integers(4, 3)


@pytest.fixture(autouse=True)
def onnx():
    return required("onnx")


def fails(message, kind=tw.InvalidArgument):
    return pytest.raises(kind, match=message)


def named(name):
    """Its sizes are in a product, in formulas and in checks."""
    x, w, h, shape, y = (f"{name}{number}" for number in range(5))
    nodes = [node("MatMul", f"{x},{w}", h, name=name), node("Softmax", h, "s", axis=0), node("Size", x, shape)]
    nodes += [node("Cast", shape, "n", to=1), node("Mul", "s,n", y)]
    return model(nodes, {x: ("f4", [name, 4])}, {w: W}, y)


@pytest.mark.parametrize("engine", ["portable", "interpreter"])
def test_names_change_no_code(engine):
    def code(name):
        with using_isa(engine):
            kernels = tw.onnx.load(named(name)).program.kernels
        parts = [part for kernel in kernels for part in kernel._codes]
        return [part.text if engine == "interpreter" else part.text() for part in parts]

    assert code(NAME) == code("plain") == code("stride 0 of input 0") != []


def test_names_are_printed_plainly(tilewright, monkeypatch):
    ours = tw.onnx.load(built := named(NAME))
    assert ours.get_inputs()[0].shape == [NAME, 4]
    assert_plain(ours.program.explain(), repr(ours.program))
    for feeds in {}, {"x": X}, {f"{NAME}0": W}:
        with fails("canary") as error:
            ours.run(None, feeds)
        assert_plain(str(error.value))
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "all")
    for source, status in (built, 0), (model([node(NAME, "x")], {"x": X}), 2):
        Path("model.onnx").write_bytes(source.SerializeToString())
        code, *streams = tilewright("run", "model.onnx")
        assert code == status
        assert_plain(*streams)


def test_outputs_name_no_path_in_the_archive(tilewright):
    outputs = "../up,/abs,_abs,file,allow_pickle,C:\\x"
    nodes = [node("Identity", f"c{place}", name) for place, name in enumerate(outputs.split(","))]
    source = model(nodes, {}, {f"c{place}": W + place for place in range(6)}, outputs)
    Path("model.onnx").write_bytes(source.SerializeToString())
    assert tilewright("run", "model.onnx", "--save=out.npz")[0] == 0
    keys = ["_._up", "_abs", "_abs_2", "file", "allow_pickle", "C__x"]
    with zipfile.ZipFile("out.npz") as archive, np.load("out.npz") as saved:
        assert archive.namelist() == [f"{key}.npy" for key in keys]
        assert all((saved[key] == W + place).all() for place, key in enumerate(keys))


def external(location, offsets=(0,)):
    """A model that adds up its weights, which are at these offsets."""
    names = [f"w{place}" for place in range(len(offsets))]
    built = model([node("Sum", ",".join(names))], {}, dict.fromkeys(names, W))
    for tensor, offset in zip(built.graph.initializer, offsets):
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        tensor.external_data.add(key="offset", value=str(offset))
    return built.SerializeToString()


def put(path, content):
    """Bytes make a file, and a path makes a link to it."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.symlink_to(os.path.relpath(content, path.parent))
    return path


@pytest.mark.parametrize("shared", [[], ["model.onnx"], ["data"], ["model.onnx", "data"]], ids=str)
def test_every_form_of_hugging_faces_cache(shared):
    """Large files lie in a store that all repositories share."""
    repository = Path("hub/models--owner--name")
    for name, data in ("model.onnx", external("data")), ("data", W.tobytes()):
        blob = put(repository / "blobs" / name, put(f"hub/blobs/{name[:2]}/hash", data) if name in shared else data)
        put(repository / "snapshots/commit/onnx" / name, blob)
    assert_same(tw.onnx.load(path := repository / "snapshots/commit/onnx/model.onnx").run(None, {})[0], W)
    put(blob, put("hub/token", W.tobytes()))
    with fails("lies outside"):
        tw.onnx.load(path)


def test_external_data_stays_in_the_folder():
    secret = put("home/secret", W.tobytes())
    put("home/model/link", secret), put("home/model/up", "home"), put("home/model/loop", "home/model/loop")
    put("home/model/sub/data", W.tobytes()), os.mkfifo("home/model/pipe")
    for location in "../secret", "../absent", str(secret.absolute()), "link", "up/secret", "up/../home/secret":
        with fails("lies outside"):
            tw.onnx.load(put("home/model/model.onnx", external(location)))
    for location in "loop", "loop/../link", "pipe", "sub", "", "a\0b", "a" * 5000:
        with fails("is missing|too long"):
            tw.onnx.load(put("home/model/model.onnx", external(location)))
    with fails("lies outside"):  # a link to a model does not open the folders above its own
        tw.onnx.load(put("home/model/model.onnx", put("home/real.onnx", external("../secret"))))
    assert_same(tw.onnx.load(put("home/model/model.onnx", external("./sub/data"))).run(None, {})[0], W)


def test_tensors_may_share_external_data_but_not_multiply_it():
    put("data", W.tobytes() + bytes(16))
    assert_same(tw.onnx.load(put("model.onnx", external("data", [0] * 9))).run(None, {})[0], W * 9)
    with fails("overlap, to more than 2 times its size"):
        tw.onnx.load(put("model.onnx", external("data", [0, 4, 8])))


def test_limits_on_the_file():
    with open("large.onnx", "wb") as file:
        file.truncate(1 << 31)
    os.mkfifo("pipe.onnx")
    for path in "large.onnx", "pipe.onnx", ".":
        with fails("expected a regular file of less than 2 GB"):
            tw.onnx.load(path)


@pytest.mark.parametrize(
    ("nodes", "shape", "constant", "message"),
    [
        ([("Relu", "x")], [1] * 13, 0, "at most 12 axes, got 13"),
        ([("Relu", "x")], ["n", 1 << 20, 1 << 21], 0, r"at most 2\*\*40 elements"),
        ([("ConstantOfShape", "c")], [1], [1 << 21, 1 << 21], r"node 'y' .* at most 2\*\*40 elements"),
        ([("SplitToSequence", "x,c")], [1 << 30], 2, "at most 200000 nodes"),
        ([("SequenceConstruct", "x")], [1], 0, "output 'y': expected a tensor, got a sequence"),
    ],
)
def test_limits_on_tensors(nodes, shape, constant, message):
    with fails(message):
        tw.onnx.load(model([node(*each) for each in nodes], {"x": ("f4", shape)}, {"c": constant}))


def test_operators_that_would_become_too_many():
    resize = node("Resize", "x,,scales", mode="linear", antialias=1)
    for scale in 1e-9, 1e9:
        with fails("an axis of more than 16777216", tw.Unsupported):
            tw.onnx.load(model([resize], {"x": X}, {"scales": np.float32([1, scale])}))
    inputs = {"x": ("f4", [1] * 12), "grid": ("f4", [*[1] * 11, 10])}
    with fails("at most 200000 nodes"):
        tw.onnx.load(model([node("GridSample", "x,grid", mode="cubic")], inputs))


def test_functions_and_loops_that_multiply(onnx):
    def function(n):
        body = [node(f"local.F{n + 1}", "a", "t"), node(f"local.F{n + 1}", "t", "b")]
        return onnx.helper.make_function(
            "local", f"F{n}", ["a"], ["b"], body if n < 50 else [node("Neg", "a", "b")], []
        )

    with fails("at most 200000 nodes"):
        tw.onnx.load(model([node("local.F0", "x")], {"x": X}, functions=[*map(function, range(51))]))
    inner = node("Identity", "x")
    for _ in range(3):
        body = model([inner], {"turn": ("i8", []), "go": (bool, []), "x": X}, outputs="go,y").graph
        inner = node("Loop", "count,,x", body=body)
    assert len(tw.onnx.load(model([inner], {"x": X}, {"count": 1000})).program.kernels) < 50


@pytest.mark.parametrize("depth", [30, 31, 400])
def test_nested_subgraphs(depth, onnx):
    built = model([], {"x": X}, {"yes": True})
    graph, other = built.graph, model([node("Identity", "x")], {}).graph
    for _ in range(depth):
        graph.node.append(node("If", "yes", else_branch=other))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    graph.node.append(node("Neg", "x"))
    for source in built, built.SerializeToString():
        if depth == 30:
            assert_same(tw.onnx.load(source).run(None, {"x": X})[0], -X)
        else:
            with fails("nested at most 30 deep|nested too deep"):
                tw.onnx.load(source)


@pytest.mark.parametrize("kinds", [["Mul"], ["Div"], ["Div", "Add"]], ids=str)
def test_sizes_that_grow_without_end_are_left_to_kernels(kinds):
    nodes = [node("Shape", "x", "s0")]
    for n, kind in enumerate(kinds * 300):
        nodes.append(node(kind, f"s{n},{ {'Mul': f's{n}', 'Div': 'two', 'Add': f's{n - 1}'}[kind] }", f"s{n + 1}"))
    ours = tw.onnx.load(model(nodes, {"x": ("f4", ["n"])}, {"two": 2}, f"s{len(nodes) - 1}"))
    assert ours.program(X[0, :1])[0] == (kinds != ["Div"])


def test_what_fuzzing_found():
    data = model([node("Neg", "xxxx")], {"xxxx": ("f4", ["nnnn", 4])}).SerializeToString()
    ours = tw.onnx.load(data.replace(b"xxxx", b"caf\xe9").replace(b"nnnn", b"gr\xf6\xdf"))
    assert ours.get_inputs()[0][::2] == (r"caf\xe9", [r"gr\xf6\xdf", 4])
    assert_same(ours.run(None, {r"caf\xe9": X})[0], -X)
    with fails(r"supported, this many times: N\\xe9g", tw.Unsupported):
        tw.onnx.load(data.replace(b"Neg", b"N\xe9g"))
    built = model([], {"x": X}, outputs="x")
    built.graph.output.add().type.tensor_type.elem_type = 1
    with fails("output '': expected a tensor, got none"):
        tw.onnx.load(built)
