"""A second load of a file maps its program."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import model, node
from tests.support import assert_same, integers, refused, required, run_python

pytestmark = pytest.mark.further
X, W = integers(3, 40), integers(40, 40)


@pytest.fixture
def save(tmp_path):
    def saved(w, is_external=False):
        nodes = [node("MatMul", "x,w", "h"), node("Add", "h,z")]
        proto = model(nodes, {"x": ("f4", ["n", 40]), "z": ("f4", ["n", 40]), "w": w}, {"w": w})
        (tmp_path / "data").unlink(missing_ok=True)
        required("onnx").save(proto, path := tmp_path / "m.onnx", save_as_external_data=is_external, location="data")
        return path

    return saved


@pytest.mark.parametrize("is_external", [False, True])
def test_a_second_process_needs_neither_llvm_nor_onnx(is_external, save):
    first = tw.onnx.load(path := save(W, is_external))
    script = f"""if True:
        import sys
        sys.modules["onnx"] = sys.modules["llvmlite.binding"] = None
        import numpy as np, tilewright as tw
        model, x = tw.onnx.load({str(path)!r}), np.ones((2, 40), np.float32)
        print(model.get_inputs(), model.get_outputs(), model.run(None, dict(x=x, z=x))[0].tolist())"""
    assert run_python(script) == f"{first.get_inputs()} {first.get_outputs()} {[(W.sum(0) + 1).tolist()] * 2}"


@pytest.mark.parametrize("is_external", [False, True])
def test_new_weights_are_noticed(is_external, save):
    for w in W, W, -W, W:
        assert_same(tw.onnx.load(save(w, is_external)).run(None, {"x": X, "z": X})[0], X @ w + X)


def test_feeds_that_need_another_program_get_the_model_that_was_loaded(save):
    tw.onnx.load(path := save(W))
    kept, deleted, overwritten = (tw.onnx.load(path) for _ in range(3))
    feeds = {"x": X, "z": X[:1], "w": W}  # which replaces an initializer
    assert_same(kept.run(None, feeds)[0], X @ W + X[:1])
    path.rename(moved := path.with_name("moved"))
    save(-W)
    assert_same(deleted.run(None, feeds)[0], X @ W + X[:1])
    moved.write_bytes(path.read_bytes())
    assert_same(overwritten.run(None, {"x": X, "z": X})[0], X @ W + X)
    with refused(f"run: these feeds need another program, and {path} has changed"):
        overwritten.run(None, feeds)


def test_the_results_of_a_stored_model_have_numpys_own_types(save):
    tw.onnx.load(path := save(W))
    assert tw.onnx.load(path).run(None, {"x": X, "z": X})[0].dtype is np.dtype(np.float32)


def test_a_stored_model_pickles_whole(save):
    tw.onnx.load(path := save(W))
    pickled = pickle.dumps(tw.onnx.load(path))
    path.unlink()
    for more in {}, {"w": -W}:
        assert_same(pickle.loads(pickled).run(None, {"x": X, "z": X} | more)[0], X @ more.get("w", W) + X)
