"""Symbolic sizes broadcast as fixed ones do, in one program, whatever their names."""

import functools
import itertools
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import model, node

pytestmark = pytest.mark.further
OFFSETS = np.arange(3, dtype="f4")


def loaded(nodes, shapes, constants=None, **settings):
    """Each axis that is not fixed is called "?"."""
    inputs = {name: ("f4", ["?" if size is None else size for size in shape]) for name, shape in shapes.items()}
    return tw.onnx.load(model(nodes, inputs, constants, **settings)).program


def every_size(shapes, sizes):
    rng = np.random.default_rng(0)
    for chosen in map(iter, itertools.product(sizes, repeat=sum(shape.count(None) for shape in shapes.values()))):
        full = [[next(chosen) if size is None else size for size in shape] for shape in shapes.values()]
        yield [rng.standard_normal(shape, np.float32) for shape in full]


def assert_like_numpy(program, function, shapes, sizes=(0, 1, 2, 3)):
    """What NumPy refuses must be refused."""
    answered = 0
    for arrays in every_size(shapes, sizes):
        try:
            expected = function(*arrays)
        except ValueError:
            with pytest.raises(tw.InvalidArgument, match="expected"):
                program(*arrays)
        else:
            for got, wanted in zip(program(*arrays), expected, strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)
            answered += 1
    assert answered > len(sizes)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


def negatives(x, result):
    return node("Less", f"{x},zero", f"{x}<0"), node("Compress", f"{x},{x}<0", result)


def steps(count, result):
    return node("Cast", count, "stop", to=1), node("Range", "zero,stop,one", result)


CASES = {
    "both axes": ([node("Sub", "a,b")], {"a": [None, None], "b": [None, None]}, lambda a, b: [a - b]),
    "a fixed size": ([node("Add", "a,offsets")], {"a": [None, None]}, lambda a: [a + OFFSETS]),
    "three operands": (
        [node("Less", "a,offsets", "is_less"), node("Where", "is_less,b,c")],
        {"a": [None, 3], "b": [None, 1], "c": [None, None]},
        lambda a, b, c: [np.where(a < OFFSETS, b, c)],
    ),
    "expand": (
        [node("Shape", "b", "shape"), node("Expand", "a,shape")],
        {"a": [None, None], "b": [None, None]},
        lambda a, b: [a * np.ones_like(b)],
    ),
    "batches": ([node("MatMul", "a,b")], {"a": [None, 2, None], "b": [None, None, 2]}, lambda a, b: [a @ b]),
    "einsum": (
        [node("Einsum", "a,b", equation="...ij,...j->...i")],
        {"a": [None, 2, None], "b": [None, None]},
        lambda a, b: [(a * b[:, None]).sum(2)],
    ),
    "a value that is also read as it is": (
        [node("Relu", "a", "z"), node("Mul", "z,b", "w"), node("Add", "w,c")],
        {"a": [None, 2], "b": [None, 2], "c": [None, 2]},
        lambda a, b, c: [a.clip(0) * b + c, a.clip(0)],
    ),
    "the axis of a softmax": (
        [node("Softmax", "a", "p"), node("Transpose", "p", "t"), node("Add", "t,b")],
        {"a": [None, None], "b": [None, None]},
        lambda a, b: [softmax(a).T + b],
    ),
    "a reduction and a join": (
        [node("Concat", "a,b", "c", axis=1), node("ReduceSum", "c,last", "s"), node("Sum", "s,d,c")],
        {"a": [None, None], "b": [None, 1], "d": [None, None]},
        lambda a, b, d: [(c := np.concatenate([a, b], 1)).sum(1, keepdims=True) + d + c],
    ),
    "sizes that a later product makes equal": (
        [node("Add", "a,b", "c"), node("MatMul", "c,d")],
        {"a": [2, None], "b": [None], "d": [None, 2]},
        lambda a, b, d: [(a + b) @ d],
    ),
    "sizes from the data": (
        [*negatives("a", "c"), node("Exp", "c", "e"), *negatives("b", "d"), node("Add", "e,d")],
        {"a": [None], "b": [None]},
        lambda a, b: [np.exp(a[a < 0]) + b[b < 0]],
    ),
    "a size from the data that nothing bounds": (
        [node("Exp", "a", "e"), node("ArgMax", "b", "n", keepdims=0), *steps("n", "r"), node("Add", "e,r")],
        {"a": [None], "b": [None]},
        lambda a, b: [np.exp(a) + np.arange(b.argmax(), dtype="f4")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_sizes_that_meet(name):
    nodes, shapes, function = CASES[name]
    constants = {"offsets": OFFSETS, "last": [-1], "zero": np.float32(0), "one": np.float32(1)}
    outputs = "y,z" if any("z" in each.output for each in nodes) else "y"
    program = loaded(nodes, shapes, constants, outputs=outputs)
    assert_like_numpy(program, function, shapes, range(7) if "data" in name else range(4))


def test_attention_with_a_mask_of_its_own_sizes_is_recognised():
    nodes = [node("Transpose", "k", "t", perm=[0, 2, 1]), node("MatMul", "q,t", "s"), node("Add", "s,mask", "m")]
    nodes += [node("Softmax", "m", "p"), node("MatMul", "p,v")]
    shapes = {"q": [None, 2, 4], "k": [None, None, 4], "v": [2, None, 4], "mask": [None, 1, None]}
    program = loaded(nodes, shapes)
    assert {op for kernel in program.kernels for op in kernel.ops} == {"broadcast", "attention"}
    assert_like_numpy(program, lambda q, k, v, mask: [softmax(q @ k.mT + mask) @ v], shapes, (1, 2, 3))


@pytest.mark.parametrize("opset", [23, 24])
def test_the_attention_operators_mask(opset):
    def expected(q, k, mask):
        if mask.shape[-1] != 1 or opset > 23:
            mask = np.pad(mask, [(0, 0), (0, k.shape[2] - mask.shape[1])], constant_values=-np.inf)
        return [softmax(q @ k.mT / 2 + np.broadcast_to(mask, (q.shape[2], k.shape[2]))) @ k]

    shapes = {"q": [1, 1, None, 4], "k": [1, 1, None, 4], "mask": [None, None]}
    assert_like_numpy(loaded([node("Attention", "q,k,k,mask")], shapes, opset=opset), expected, shapes, (1, 2, 3))


def test_a_layer_before_the_sum_keeps_its_epilogue():
    weights = np.arange(6, dtype="f4").reshape(2, 3) - 3
    nodes = [node("MatMul", "a,w", "c"), node("Relu", "c", "r"), node("Add", "r,b")]
    shapes = {"a": [None, None, 2], "b": [None, None, 3]}
    program = loaded(nodes, shapes, {"w": weights})
    assert [kernel.ops for kernel in program.kernels] == [("matmul", "relu", "add")]
    assert_like_numpy(program, lambda a, b: [(a @ weights).clip(0) + b], shapes)


def test_attention_whose_heads_are_merged_into_the_batch_is_recognised():
    def reshape(x, like, result):
        return node("Shape", like, f"{result} shape"), node("Reshape", f"{x},{result} shape", result)

    nodes = [node("Reshape", f"{x},merged", f"{x}3") for x in "qk"]
    nodes += [node("Transpose", "k3", "t", perm=[0, 2, 1]), node("MatMul", "q3,t", "s")]
    nodes += [node("Shape", "q", "outer", end=3), node("Concat", "outer,keys", "apart", axis=0)]
    nodes += [node("Reshape", "s,apart", "s4"), node("Add", "s4,mask", "m4"), *reshape("m4", "s", "m")]
    nodes += [node("Softmax", "m", "p"), node("MatMul", "p,k3")]
    shapes = {"q": [None, 2, 3, 4], "k": [2, 2, 3, 4], "mask": [None, 1, None, None]}
    program = loaded(nodes, shapes, {"merged": [-1, 3, 4], "keys": [3]})
    assert "contract" not in [kernel.name for kernel in program.kernels]

    def expected(q, k, mask):
        return [(softmax(q.reshape(k.shape) @ k.mT + mask) @ k).reshape(4, 3, 4)]

    assert_like_numpy(program, expected, shapes, (1, 2, 3))


def test_the_error_names_the_sizes():
    built = model([node("Add", "a,b")], {"a": ("f4", ["n"]), "b": ("f4", ["n"])})
    with pytest.raises(tw.InvalidArgument, match=r"equal or 1, got n and b\[0\], where n = 2, b\[0\] = 3"):
        tw.onnx.load(built).program(np.ones(2, "f4"), np.ones(3, "f4"))


def test_a_pickle_a_gradient_and_an_outer_program():
    shapes = {"a": [None, 2], "b": [None, 2]}
    program = pickle.loads(pickle.dumps(loaded([node("Mul", "a,b")], shapes)))

    def gradient(a, b):
        result, backward = tw.vjp(lambda a: program(a, b)[0], a)
        return result, *backward(result)

    def expected(a, b):
        terms = a * b * b
        return a * b, terms.sum(0, keepdims=True) if len(a) == 1 else terms

    descs = tw.Desc(("n", 2), "f32"), tw.Desc(("m", 2), "f32")
    for engine in "cpu", "reference":
        assert_like_numpy(tw.compile(gradient, *descs, engine=engine), expected, shapes)
    a, b = np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]])
    np.testing.assert_array_equal(tw.compile(gradient, a, b)(a, b)[1], expected(a, b)[1])


# For each operator: its further inputs, its attributes and its meaning. All take and give matrices.
STEPS = [
    ("Add", "", {}, np.add),
    ("Mul", "", {}, np.multiply),
    ("Max", "", {}, np.maximum),
    ("MatMul", "", {}, np.matmul),
    ("Concat", "", {"axis": 0}, lambda a, b: np.concatenate([a, b])),
    ("Concat", "", {"axis": 1}, lambda a, b: np.concatenate([a, b], 1)),
    ("Expand", "", {}, lambda a, b: a * np.ones_like(b)),
    ("Reshape", "", {"allowzero": 1}, lambda a, b: a.reshape(b.shape)),
    ("Tanh", "", {}, np.tanh),
    ("Transpose", "", {}, lambda a: a.T),
    ("Softmax", "", {}, softmax),
    ("ReduceSum", ",first", {}, lambda a: a.sum(0, keepdims=True)),
    ("Slice", ",first,two,last", {}, lambda a: a[:, :2]),
    ("Gather", ",first", {}, lambda a: a[0][None]),
]


def random_graph(rng):
    """Its nodes, and the same in NumPy. Each step reads the last value, and may read any other."""
    nodes, steps = [], []
    for number in range(3, 11):
        kind, further, attributes, function = STEPS[rng.integers(len(STEPS) if rng.random() < 0.7 else 3)]
        count = getattr(function, "nin", None) or function.__code__.co_argcount
        steps.append((function, operands := rng.permutation([number - 1, rng.integers(number)][:count])))
        names = [f"x{n}" for n in operands]
        if kind in ("Expand", "Reshape"):
            nodes.append(node("Shape", names[1], f"shape{number}"))
            names[1] = f"shape{number}"
        nodes.append(node(kind, ",".join(names) + further, f"x{number}", **attributes))

    def evaluated(*values):
        for function, operands in steps:
            values += (function(*(values[n] for n in operands)),)
        return values

    return nodes, evaluated


def test_random_graphs(seed):
    """Only a reshape of no elements may be refused where NumPy answers."""
    rng, shapes = np.random.default_rng(seed), {f"x{n}": [None, None] for n in range(3)}
    nodes, evaluated = random_graph(rng)
    constants = {"first": [0], "two": [2], "last": [1]}
    load = functools.cache(lambda: loaded(nodes, shapes, constants, outputs="x10"))  # it fails if no sizes fit
    for sizes in rng.choice(4, (400, 3, 2), p=[0.06, 0.47, 0.4, 0.07]):
        arrays = [rng.standard_normal(shape, np.float32) for shape in sizes]
        try:
            values = evaluated(*arrays)
        except IndexError:  # which is no error where no element is wanted
            continue
        except ValueError:
            with pytest.raises(tw.InvalidArgument):
                load()(*arrays)
            continue
        try:
            np.testing.assert_allclose(load()(*arrays)[0], values[-1], rtol=1e-3, atol=1e-3, strict=True)
        except tw.InvalidArgument as error:
            assert "not to have been stretched" in str(error)
            assert not sizes.all()
