"""`Program.export`, `tilewright export` and `tw.load`. test_format.py has the damaged folders."""

import collections
import json
import os
import pickle
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import tilewright as tw
from tests.export.support import exported
from tests.frontends.onnx import models
from tests.support import assert_same, f32, in_new_process, integers, numpy_type, refused, required, threads
from tilewright.compiler.stored import StoredProgram
from tilewright.core.tree import leaves, outline

pytestmark = pytest.mark.further

Pair = collections.namedtuple("Pair", "left right")
WEIGHTS = integers(64, 48)


def reloaded(program, folder, **options):
    return tw.load(exported(program, folder, **options))


def assert_alike(loaded, program, *arguments):
    got, expected = loaded(*arguments), program(*arguments)
    assert outline(got) == outline(expected)
    for ours, theirs in zip(leaves(got).values(), leaves(expected).values(), strict=True):
        assert type(ours) is type(theirs)
        assert_same(ours, theirs)
    return got


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(tw.compile(lambda x: x @ WEIGHTS, f32("n", 64)), tmp_path_factory.mktemp("layer"))


@pytest.fixture(scope="module")
def layer(folder):
    return tw.load(folder)


def test_nests_and_numbers(tmp_path):
    def function(pair, named, nothing, scale, count, flag):
        total = (pair.left + pair.right[0]) * scale
        return {"z": Pair(total, None), 3: [named["b"][:count], tw.select(flag, named["b"], -named[1, "a"])]}

    def operands(x):
        return Pair(x, [x]), {"b": x, (1, "a"): x}, None

    program = tw.compile(function, *operands(f32("n", 3)), 1.0, 1, True)
    loaded = reloaded(program, tmp_path)
    assert repr(loaded) == repr(program)
    for rows, *numbers in (4, 0.5, 2, True), (7, 3, 7, False), (4, np.float32(2), 0, True), (0, 1.0, 0, True):
        got = assert_alike(loaded, program, *operands(x := integers(rows, 3)), *numbers)
        assert [*got] == ["z", 3]
        assert_same(got["z"].left, 2 * x * np.float32(numbers[0]))
    for wrong in (
        [*operands(integers(2, 3)), 1.0, 3, True],
        [*operands(integers(2, 4)), 1.0, 1, True],
        [*operands(integers(2, 3)), "one", 1, True],
        [Pair(x, x), *operands(x)[1:], 1.0, 0, True],
        [x],
    ):
        with pytest.raises(tw.InvalidArgument) as original:
            program(*wrong)
        with refused(str(original.value)):
            loaded(*wrong)


def test_quantized_sparse_and_blocked_operands(tmp_path):
    def function(x, packed, unpacked, matrix, blocked):
        products, spaced = (x @ packed, x @ unpacked, matrix @ x.T), tw.Desc(x.shape, "f32", strides=(200, 3))
        return *products, tw.quantize(x, "s4", group=(1, 16)), tw.relu(blocked), tw.reorder(x, spaced)

    packed = tw.quantize(WEIGHTS, "u4", group=(16, 1))
    unpacked = tw.Quantized(WEIGHTS.astype(numpy_type("s4")), np.float32(0.5))
    matrix = sparse.csr_array(np.maximum(integers(5, 64), 0))
    blocked = tw.reorder(image := integers(2, 5, 3, 3), f32(2, 5, 3, 3, layout="nChw8c"))
    program = tw.compile(function, f32("n", 64), packed, unpacked, matrix, blocked)
    manifest = exported(program, tmp_path) / "model.tilewright.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()), sort_keys=True))  # as a formatter leaves it
    loaded = tw.load(tmp_path)
    got = assert_alike(loaded, program, x := integers(3, 64), packed, unpacked, matrix, blocked)
    assert_same(got[1], x @ WEIGHTS / 2)
    assert isinstance(got[3].values, tw.Memory)
    other = tw.Quantized(tw.reorder(unpacked.values, tw.Desc((64, 48), "s4", "ba")), np.float32(2))
    denser = sparse.csr_array(integers(5, 64))
    assert_alike(loaded, program, integers(9, 64), packed, other, denser, image)


def test_a_blocked_input_needs_another_to_tell_its_size(tmp_path):
    required("ziglang")
    blocked = f32("n", 5, "w", layout="aBc8b")
    with pytest.raises(tw.Unsupported, match=r"^export: only inputs that are blocked.* have the size [nw]$"):
        tw.compile(tw.relu, blocked).export(tmp_path)
    program = tw.compile(lambda x, y: x + y, blocked, f32("n", 1, "w"))
    assert_alike(reloaded(program, tmp_path), program, integers(3, 5, 7), integers(3, 1, 7))


def test_a_program_with_no_inputs_and_one_with_no_outputs(tmp_path):
    def fill(x):
        x[...] = 7

    assert_same(reloaded(tw.compile(lambda: tw.relu(WEIGHTS)), tmp_path)(), np.maximum(WEIGHTS, 0))
    assert reloaded(tw.compile(fill, f32("n")), tmp_path)(x := integers(3)) is None
    assert x.tolist() == [7, 7, 7]


def test_other_layouts_and_out(layer):
    x = integers(10, 128)
    for view in x[:, :64], x[::-1, ::2], np.asfortranarray(x[:, 64:]), x[:, :64].astype(">f4"), x[:0, :64]:
        assert_same(layer(view), expected := view @ WEIGHTS)
        for out in np.empty_like(expected), np.empty((len(view), 96), np.float32)[:, ::-2]:
            assert layer(view, out=out) is out
            assert_same(out, expected)


def test_torch_tensors(layer, torch):
    x, out = torch.from_numpy(integers(5, 64)), torch.empty(5, 48)
    assert torch.equal(layer(x), expected := x @ torch.from_numpy(WEIGHTS))
    assert layer(x, out=out) is out
    assert torch.equal(out, expected)


def test_overlap_and_writing_in_place(tmp_path):
    def function(target, source):
        target += source[::-1]
        return target, source * 2

    program = tw.compile(function, f32("n", "k"), f32("n", "k"))
    loaded = reloaded(program, tmp_path)
    for views in (
        lambda x: (x[:4], x[4:], None),
        lambda x: (x[:6], x[2:], None),
        lambda x: (x[:, :3], x[:, 3:], None),
        lambda x: (x[:4], x[4:], (x[:4], x[4:])),
    ):
        outcomes = []
        for each in program, loaded:
            target, source, out = views(whole := integers(8, 6))
            results = each(target, source, out=out)
            assert results[0] is (out[0] if out else target)
            outcomes.append(np.concatenate([whole.ravel(), results[1].ravel()]))
        assert_same(*outcomes)
    with pytest.raises(tw.InvalidArgument, match="expected memory of its own"):
        loaded(whole[:4], whole[4:], out=(whole[:4], whole[1:5]))


def test_an_index_out_of_range(tmp_path):
    loaded = reloaded(tw.compile(lambda ids: tw.gather(WEIGHTS, ids), tw.Desc(("n",), "s64")), tmp_path)
    with refused("gather: indices: expected each from -n to n - 1, for an axis of size n = 64"):
        loaded(np.array([1, 64]))
    assert_same(loaded(np.array([63, 1])), WEIGHTS[[63, 1]])


@pytest.mark.parametrize("count", [1, 3])
def test_several_threads_at_once(layer, count):
    inputs = [integers(1 + 37 * n % 500, 64) for n in range(100)]
    with threads(count), ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(layer, inputs), strict=True):
            assert_same(result, x @ WEIGHTS)


def across_a_fork(folder):
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking a process that has threads
    tw.set_num_threads(3)
    layer, x = tw.load(folder), integers(500, 64)
    expected, child = layer(x), os.fork()
    assert_same(layer(x), expected)
    assert_same(layer(x[::-1]), expected[::-1])
    if not child:
        del layer
        os._exit(0)
    print(os.waitpid(child, 0)[1])


def test_a_forked_child_may_call_it(folder):
    assert in_new_process(across_a_fork, str(folder)) == "0"


def test_it_pickles_as_its_path_and_outlives_its_folder(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    stored = pickle.dumps(tw.load("copy"))
    monkeypatch.chdir(folder)
    layer, x = pickle.loads(stored), integers(3, 64)
    shutil.rmtree(tmp_path / "copy")
    with threads(5):  # which takes a new context
        assert_same(layer(x), x @ WEIGHTS)


def test_it_cannot_be_exported(layer, tmp_path):
    with pytest.raises(tw.Unsupported, match="holds no operations"):
        layer.export(tmp_path)


def test_exporting_again_replaces_it(tmp_path):
    x = integers(2, 64)
    first = reloaded(tw.compile(lambda x: x @ WEIGHTS, x), tmp_path)
    second = reloaded(tw.compile(lambda x: x @ -WEIGHTS + 1, x), tmp_path)
    assert_same(second(x), 1 - x @ WEIGHTS)
    assert_same(first(x), x @ WEIGHTS)
    assert sorted(os.listdir(tmp_path)) == ["libmodel.so", "model.h", "model.tilewright.json", "model.weights"]


def test_a_name_is_not_confused_with_the_librarys_own(tmp_path):
    assert_same(reloaded(tw.compile(tw.relu, f32(2)), tmp_path, name="no")(np.float32([-1, 1])), np.float32([0, 1]))


def test_a_program_of_the_reference_engine_is_compiled_for_it(tmp_path):
    program = tw.compile(lambda x: x @ WEIGHTS, f32("n", 64), engine="reference")
    assert_alike(reloaded(program, tmp_path / "a" / "b", isa="SSE41"), program, integers(3, 64))


def test_a_wrong_argument_is_refused_before_anything_is_written(tmp_path):
    required("ziglang")
    program, folder = tw.compile(tw.relu, f32(2)), tmp_path / "new"
    for name in "", "1a", "a-b", "a\n", "../a", "ü", "a" * 65, None:
        with refused("export: name: expected up to 64 letters"):
            program.export(folder, name)
    for name, taken in ("sem", "sem_open"), ("argp", "argp_error"):
        with refused(f"export: name: {taken} is a function of the C library"):
            program.export(folder, name)
    for isa in "avx3", "", 2:
        with refused("export: isa: expected one of "):
            program.export(folder, isa=isa)
    with refused("export: folder: expected a path, got None"):
        program.export(None)
    with pytest.raises(tw.Unsupported, match=r"^export: expected dicts whose keys are text or numbers, got bytes"):
        tw.compile(lambda named: named[b"x"] + 1, {b"x": f32(2)}).export(folder)
    (file := tmp_path / "file").write_text("kept")
    for path in file, file / "below", f"{folder}\0":
        with refused("export: cannot write to "):
            program.export(path)
    assert (os.listdir(tmp_path), file.read_text()) == (["file"], "kept")


def test_without_ziglang(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(tw.Unsupported, match=r'install "tilewright\[export\]"'):
        tw.compile(tw.relu, f32(2)).export(tmp_path)


@pytest.fixture
def model_path(tmp_path):
    required("ziglang")
    nodes = [models.node("MatMul", "x,w", "product"), models.node("Relu", "product", "scores")]
    model = models.model(nodes, {"x": (np.float32, ("batch", 64))}, {"w": WEIGHTS}, "scores")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("isa", [None, "sse41"])
def test_a_program_from_the_cache(model_path, tmp_path, isa):
    tw.onnx.load(model_path)
    program, x = tw.onnx.load(model_path).program, integers(3, 64)
    assert isinstance(program, StoredProgram)
    assert_same(reloaded(program, tmp_path / "out", isa=isa)(x)[0], np.maximum(x @ WEIGHTS, 0))
    assert "output 0 (scores)" in (header := (tmp_path / "out" / "model.h").read_text())
    assert f"with {isa or program.kernels[0].isa}.\n" in header


def test_the_command(tilewright, model_path, tmp_path):
    folder, x = tmp_path / "out", integers(3, 64)
    for name in "first", "second":
        code, out, err = tilewright("export", str(model_path), str(folder), f"--name={name}", "--isa=sse41")
        assert (code or 0, out, err) == (0, f"Wrote {name}.h, the library and its weights to {folder}\n", "")
    assert_same(tw.load(folder, "second")(x)[0], np.maximum(x @ WEIGHTS, 0))
    with refused("load: name: expected one of first, second, got None"):
        tw.load(folder)


def test_the_commands_errors(tilewright, model_path, tmp_path):
    folder = tmp_path / "out"
    inputs = {"x": (np.float32, (6,)), "axes": (np.int64, (1,))}
    (tmp_path / "open.onnx").write_bytes(models.model([models.node("Unsqueeze", "x,axes")], inputs).SerializeToString())
    (tmp_path / "text.onnx").write_text("hello")
    for arguments, message in [
        ([tmp_path / "none.onnx", folder], "No such file"),
        ([tmp_path / "text.onnx", folder], "ONNX"),
        ([tmp_path / "open.onnx", folder], "no one program runs"),
        ([model_path, folder, "--name=a.b"], "export: name: expected"),
        ([model_path, folder, "--isa=mmx"], "export: isa: expected"),
        ([model_path, model_path], "export: cannot write"),
    ]:
        code, out, err = tilewright("export", *map(str, arguments))
        assert (bool(code), out, err.count("\n")) == (True, "", 1)
        assert message in err
    assert not folder.exists()
