"""The Graph API: building, partitioning and compiling graphs, and their JSON."""

import itertools
import json
import pickle
import random
import re
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.graph.cases import CASES
from tests.support import ROOT, assert_same, integers, no_new_code
from tilewright.graph import Graph, LogicalTensor, Op, load, partitioning, serialized
from tilewright.graph.kinds import KINDS


def t(id, shape=(2, 3), dtype="f32", **others):
    return LogicalTensor(id, dtype, shape, **others)


def layer(rows=2, layout=None, property="variable"):
    """relu(x @ w.T), with the ops out of order."""
    x, w, product = t(0, (rows, 3)), t(1, (4, 3), property=property), t(2, None)
    return [
        Op("ReLU", [product], [t(3, None, layout=layout)], id=11, name="act"),
        Op("MatMul", [x, w], [product], id=10, name="fc", transpose_b=True),
    ]


def fails(pattern, kind=tw.InvalidArgument):
    return pytest.raises(kind, match=pattern)


def ids(items):
    return [item.id for item in items]


X, W = integers(2, 3), integers(4, 3)
Y = np.maximum(X @ W.T, 0)


@pytest.mark.parametrize("engine", ["cpu", "reference"])
def test_a_graph_compiles_to_a_program(engine):
    graph = Graph(layer(), engine=engine)
    [partition] = graph.partitions()
    assert (ids(partition.ops), ids(partition.inputs), ids(partition.outputs)) == ([10, 11], [0, 1], [3])
    assert partition.supported
    for program in graph.compile(), partition.compile():
        assert isinstance(program, tw.Program)
        assert_same(program(X, W), Y)


def test_ports_choose_the_order_and_further_outputs():
    relu, product = Graph(layer()).compile([1, t(0)], [3, 2])(W, X)
    assert_same(relu, Y)
    assert_same(product, X @ W.T)
    with fails(r"compile: inputs: expected each of the tensors \[0, 1\] once"):
        Graph(layer()).compile([0, 0])
    with fails("compile: outputs: .* got 9"):
        Graph(layer()).compile(None, [9])


def test_ports_are_ids():
    assert_same(Graph(layer()).compile([*np.array([1, 0])])(W, X), Y)
    assert ids(Graph(layer(), input_ports=np.array([1, 0])).inputs) == [1, 0]
    for ports in 1, None, [[1]], [t(1)]:
        with fails("Graph: input_ports: expected"):
            Graph(layer(), input_ports=ports)


def test_end_keeps_a_tensor_as_an_output():
    graph = Graph([*layer(), Op("End", [t(2, None)], [])])
    assert [ids(partition.outputs) for partition in graph.partitions()] == [[2, 3]]
    assert_same(graph.compile()(X, W)[0], X @ W.T)


def test_layouts():
    assert Graph(layer(layout="ba")).compile()(X, W).strides == (4, 8)
    transpose = Op("StaticTranspose", [t(0)], [t(1, (3, 2), strides=(8, 1))], order=[1, 0])
    assert Graph([transpose]).compile()(X).strides == (32, 4)
    program = Graph(layer(layout="any")).compile([t(0, layout="any"), t(1, (4, 3), layout="any")])
    assert not any(desc.is_any for desc in (*program.inputs, *program.outputs))
    assert_same(program(*map(tw.reorder, (X, W), program.inputs)), Y)


@pytest.mark.parametrize("unknown", [None, -1, -(1 << 63)])
def test_an_unknown_size_is_given_at_compile_or_at_the_call(unknown):
    graph, x = Graph(layer(rows=unknown)), integers(7, 3)
    assert graph.compile([t(0, (7, 3)), 1]).outputs == (tw.Desc((7, 4), "f32"),)
    program = graph.compile()
    for rows in 7, 1:
        assert_same(program(x[:rows], W), np.maximum(x[:rows] @ W.T, 0))


@pytest.mark.parametrize("rows", [1, None])
def test_unknown_sizes_that_may_not_broadcast_are_compared_at_the_call(rows):
    program = Graph([Op("Add", [t(0, (None, 3)), t(1, (rows, 3))], [t(2, None)], auto_broadcast="none")]).compile()
    assert_same(program(X[:1], W[1:2]), X[:1] + W[1:2])
    with fails("inputs: expected equal shapes"):
        program(X, W[:1])


@pytest.mark.parametrize("qtype, count", [("per_channel", 3), ("per_tensor", 1)])
def test_the_number_of_dynamic_scales_may_be_unknown(qtype, count):
    op = Op("DynamicDequantize", [t(0, (2, None), "s8"), t(1, (None,))], [t(2, None)], qtype=qtype)
    program, scales = Graph([op]).compile(), np.float32([2, 3, 4, 5])
    assert_same(program(X.astype(np.int8), scales[:count]), X * scales[:count])
    with fails("scales: expected"):
        program(X.astype(np.int8), scales)


def test_other_shapes_at_compile_replace_the_graphs():
    graph = Graph([Op("Abs", [t(0)], [t(1)]), Op("Square", [t(1)], [t(2, strides=(3, 1))])])
    assert_same(graph.compile([t(0, (4, 3))])(W), W * W)
    with fails(r"op Abs .*tensor 0: expected an input's type and rank"):
        Graph([Op("Abs", [t(0, None)], [t(1)])]).compile()


def test_a_host_scalar_is_a_python_number():
    scale, shift = t(1, (), property="host_scalar"), t(3, (), "s32", property="host_scalar")
    program = Graph([Op("Multiply", [t(0), scale], [t(2)]), Op("Add", [t(2), shift], [t(4)])]).compile()
    assert_same(program(X, 0.5, 3), X * 0.5 + 3)
    with no_new_code():
        assert_same(program(X, np.float32(2), -1), X * 2 - 1)


def test_what_derives_from_a_constant_is_kept_while_its_array_comes():
    weights = [t(1, (3, 100), property="constant"), t(2, (3, 100))]
    program = Graph([Op("Abs", weights[:1], weights[1:]), Op("MatMul", [t(0), weights[1]], [t(3, None)])]).compile()
    w, first, other = integers(100, 3), integers(100, 3), integers(100, 3, seed=1)
    assert_same(program(w.T, X), X @ abs(first.T))
    assert [kernel.name for kernel in program.kernels] == ["contract"]
    assert "matmul" in program.profile(w.T, X)
    w[...] = 1  # not seen, even through a new view
    assert_same(program(w.T, 2 * X), 2 * X @ abs(first.T))
    assert_same(program(other.T, X, out=np.empty((2, 100), np.float32)), X @ abs(other.T))
    assert_same(program(w.T, X), X @ w.T)
    assert_same(pickle.loads(pickle.dumps(program))(other.T, X), X @ abs(other.T))
    with fails(r"tensor 1: expected shape \(3, 100\)"):
        program(w, X)
    with fails("arguments: expected 2"):
        program(w.T)


@pytest.mark.parametrize("layout", [None, "any"])
def test_constants_beside_run_time_sizes_and_any_layouts(layout):
    x, w = t(0, (None, 40), layout=layout), t(1, (40, 70), layout=layout, property="constant")
    program = Graph([Op("MatMul", [x, w], [t(2, None, layout=layout)])]).compile()
    weights = tw.reorder(integers(40, 70), program.inputs[1])
    for rows in 5, 33:
        assert_same(program(integers(rows, 40), weights), integers(rows, 40) @ integers(40, 70))


def test_an_equal_small_constant_is_not_prepared_again(monkeypatch):
    program = Graph([Op("Multiply", [t(0), t(1, (1,), property="constant")], [t(2)])]).compile()
    assert_same(program(X, np.float32([3])), X * 3)
    assert_same(program(X, np.float32([2])), X * 2)
    monkeypatch.setattr(tw.Program, "__init__", None)
    assert_same(program(X, np.float32([2])), X * 2)


def test_a_program_with_constants_can_be_traced_and_differentiated():
    program, w = Graph(layer(property="constant")).compile(), integers(4, 3)
    assert_same(tw.compile(lambda x, w: program(x, w) + 1, X, w)(X, w), np.maximum(X @ w.T, 0) + 1)
    result, backward = tw.vjp(program, X, w)
    assert_same(backward(result)[1], result.T @ X)


@pytest.mark.parametrize("zero_point, is_8_bit", [(134, True), (-3, False), (300, False)])
def test_a_zero_point_that_fits_takes_its_values_type(zero_point, is_8_bit):
    program = Graph([Op("Dequantize", [t(0, dtype="u8")], [t(1)], scales=[0.5], zps=[zero_point])]).compile()
    assert_same(program(abs(X).astype(np.uint8)), (abs(X) - zero_point) / 2)
    assert (program._signature.graph.nodes[0].operation.q.zero_point.dtype.bits == 8) == is_8_bit


def test_saving_needs_a_path():
    with fails("save: path: expected a path, got None"):
        Graph(layer()).save(None)


def test_a_program_of_constants_alone_gives_new_results():
    program = Graph([Op("Square", [t(0, property="constant")], [t(1)])]).compile()
    program(X)[...] = 0
    assert_same(program(X), X * X)


@pytest.mark.further
def test_a_constant_torch_tensor_gives_torch_results(torch):
    program = Graph([Op("Square", [t(0, property="constant")], [t(1)])]).compile()
    assert torch.equal(program(torch.tensor(X)), torch.tensor(X * X))


def test_fpmath_reaches_the_products():
    x, w = np.full((32, 64), 1 + 2**-10, np.float32), np.ones((64, 32), np.float32)
    ops = [Op("MatMul", [t(0, x.shape), t(1, w.shape)], [t(2, None)])]
    for mode in "strict", "bf16":
        assert_same(Graph(ops, fpmath=mode).compile()(x, w), tw.matmul(x, w, fpmath=mode))


def test_an_unknown_kind_is_a_partition_that_the_caller_runs():
    graph = Graph(
        [
            Op("Abs", [t(0)], [t(1)], id=0),
            Op("Negate", [t(1)], [t(2)], id=1, depth=3),
            Op("Square", [t(0)], [t(3)], id=2),
            Op("Add", [t(1), t(2)], [t(4)], id=3),
            Op("Add", [t(4), t(3)], [t(5)], id=4),
        ]
    )
    for policy, expected in ("fusion", [[0], [1], [2, 3, 4]]), ("debug", [[0], [1], [2], [3], [4]]):
        partitions, values = graph.partitions(policy), {0: X}
        assert [ids(partition.ops) for partition in partitions] == expected
        for partition in partitions:
            run = partition.compile() if partition.supported else np.negative
            values[partition.outputs[0].id] = run(*(values[tensor.id] for tensor in partition.inputs))
        assert_same(values[5], X * X)
    for whole in graph, graph.partitions()[1]:
        with fails(r"op 1 \('Negate'\): this kind is not known", tw.Unsupported):
            whole.compile()
    assert not Graph([Op("Wildcard", [t(0)], [t(1)])]).partitions()[0].supported


def is_acyclic(groups, sources):
    owner = {op: number for number, group in enumerate(groups) for op in group}
    edges = {n: {owner[source] for op in group for source in sources[op]} - {n} for n, group in enumerate(groups)}
    try:
        TopologicalSorter(edges).prepare()
    except CycleError:
        return False
    return True


def test_partitions_are_connected_acyclic_and_as_large_as_can_be(seed):
    rng = random.Random(seed)
    for _ in range(20):
        sources = [set(rng.sample(range(op), min(op, rng.randint(0, 2)))) for op in range(rng.randint(1, 24))]
        supported = [rng.random() < 0.75 for _ in sources]
        groups = partitioning.fused(sources, supported)
        order = list(itertools.chain(*groups))
        assert sorted(order) == list(range(len(sources)))
        assert all(order.index(source) < order.index(op) for op in order for source in sources[op])
        for group in groups:
            reached = {group[0]}
            for _ in group:
                reached |= {b for a in reached for b in group if a in sources[b] or b in sources[a]}
            assert reached == set(group) and (len(group) == 1 or all(supported[op] for op in group))
        for a, b in itertools.combinations([group for group in groups if supported[group[0]]], 2):
            if any(sources[op] & set(a) for op in b):
                assert not is_acyclic([a + b, *(group for group in groups if group not in (a, b))], sources)


def test_a_long_chain_needs_no_recursion():
    ops = [Op("Other" if n % 1000 == 500 else "Abs", [t(n)], [t(n + 1)]) for n in range(3000)]
    assert len(Graph(reversed(ops)).partitions()) == 7


@pytest.mark.parametrize(
    "ops, pattern",
    [
        (
            [("Abs", [t(0)], [t(1)], 1), ("Exp", [t(1)], [t(0)], 2)],
            r"op 1 \(Abs\): the graph has a cycle: op 1 \(Abs\) -> op 2 \(Exp\) -> op 1",
        ),
        ([("Abs", [t(0)], [t(0)], 1)], r"op 1 \(Abs\): the graph has a cycle"),
        ([("Abs", [t(0)], [t(1)], 1), ("Exp", [t(1)], [t(2)], 1)], r"op 1 \(Exp\): id: .* op 1 \(Abs\)"),
        ([("Abs", [t(0)], [t(1)], 1), ("Exp", [t(0)], [t(1)], 2)], r"op 2 \(Exp\): tensor 1 is an output of op 1"),
        (
            [("Abs", [t(0)], [t(1)], 1), ("Exp", [t(1, (3, 2))], [t(2)], 2)],
            r"op 2 \(Exp\): tensor 1 is f32 \(3, 2\) here, and f32 \(2, 3\) in op 1",
        ),
        ([("Abs", [t(0)], [t(1)], 1), ("Exp", [t(1, dtype="f16")], [t(2)], 2)], r"op 2 \(Exp\): tensor 1 is f16"),
        ([("Abs", [t(0)], [t(1, (2, 4))], 1)], r"op 1 \(Abs\): tensor 1 has the shape \(2, 4\), but .* \(2, 3\)"),
        ([("MatMul", [t(0), t(1)], [t(2)], 7)], r"op 7 \(MatMul\): matmul: weights: expected 3 rows"),
        ([("Add", [t(0), t(1, (2,))], [t(2)], None)], r"op Add \(which makes tensor 2\): binary: b"),
        ([("Add", [t(0)], [t(2)], 1)], r"op 1 \(Add\): inputs: expected 2, got 1"),
        ([("Elu", [t(0)], [t(2)], 1)], r"op 1 \(Elu\): alpha: expected this attribute"),
    ],
)
def test_errors_name_the_op(ops, pattern):
    with fails(f"^{pattern}"):
        Graph([Op(kind, inputs, outputs, id=id) for kind, inputs, outputs, id in ops]).compile()


@pytest.mark.parametrize(
    "kind, inputs, attributes, pattern",
    [
        ("SoftMax", [t(0)], {"axsi": 1}, "attributes: expected axis, mode, got 'axsi'"),
        ("SoftMax", [t(0)], {"axis": 1.5}, "axis: expected a 64-bit integer"),
        ("SoftMax", [t(0)], {"mode": "None"}, "mode: expected one of none, inf_as_zero"),
        ("StaticTranspose", [t(0)], {"order": 1}, "order: expected a list"),
        ("Add", [t(0), t(1, (3,))], {"auto_broadcast": "none"}, "inputs: expected equal shapes"),
        ("Quantize", [t(0, (2, 4))], {"scales": [1, 2], "qtype": "per_channel"}, "scales: expected a value for each"),
        ("Quantize", [t(0)], {"scales": [1, 2, 3]}, "scales: expected one value"),
        ("BiasAdd", [t(0, (2, 1)), t(1, (3,))], {}, "bias: expected"),
        ("Select", [t(0, dtype="bool"), t(1, (3,)), t(2, (1,))], {}, "cond: expected"),
    ],
)
def test_attributes_and_operands_are_checked(kind, inputs, attributes, pattern):
    with fails(rf"^op 5 \({kind} 'n'\): {pattern}"):
        Graph([Op(kind, inputs, [t(9, None)], id=5, name="n", **attributes)]).compile()


def test_wrong_ranks_and_lengths_are_errors_that_name_the_op():
    rng = random.Random(0)
    for case in CASES.values():
        for _ in range(3):
            op, slot = case.op, rng.randrange(len(case.op.inputs))
            shape = [rng.randint(0, 3) for _ in range(rng.randint(0, 3))]
            inputs = [t(x.id, shape, x.dtype) if n == slot else x for n, x in enumerate(op.inputs)]
            lists = {k: v[: rng.randint(0, 12)] for k, v in op.attributes.items() if isinstance(v, tuple)}
            try:
                Graph([Op(op.kind, inputs, op.outputs, id=0, **op.attributes | lists)]).whole().translation().shapes()
            except tw.Error as error:
                assert str(error).startswith(f"op 0 ({op.kind}): ")


@pytest.fixture
def file(tmp_path):
    Graph(layer(), fpmath="bf16").save(path := tmp_path / "layer.json")
    return path


def test_the_docs_name_every_kind():
    page = (ROOT / "docs" / "reference" / "graph.md").read_text(encoding="utf-8")
    named = set(re.findall(r"\w+", page))
    assert KINDS.keys() <= named | {f"{kind}Backward" for kind in re.findall(r"(\w+)\\\*", page)}


def test_the_json_is_onednns(tmp_path):
    Graph([Op("Elu", [t(4)], [t(5, None)], name="act", alpha=0.5)]).save(path := tmp_path / "elu.json")
    common, unknown = {"dtype": "f32", "layout_type": "strided", "property_type": "variable"}, [-(1 << 63)]
    op = {"id": 0, "name": "act", "kind": "Elu", "attrs": {"alpha": {"type": "f32", "value": 0.5}}}
    op["inputs"] = [{"id": 4, "shape": [2, 3], "stride": [3, 1], **common}]
    op["outputs"] = [{"id": 5, "shape": unknown, "stride": unknown, **common}]
    modes = {"engine_kind": "cpu", "fpmath_mode": "strict", "fpmath_mode_apply_to_int": "false"}
    ports = {"input_ports": [4], "output_ports": [5]}
    assert json.loads(path.read_text()) == {"version": "3.13.4", **modes, **ports, "graph": [op]}


def test_a_round_trip_keeps_everything(tmp_path):
    odd = [t(0, (None,)), t(1, (None, 3), layout="any"), t(2, (), property="host_scalar"), t(3, strides=(1, 4))]
    foreign = Op("Mine\n", odd, [t(4, None, None)], id=1 << 63, name="näme", flag=True, sizes=[1], eps=[0.5], word="x")
    for op in foreign, *(case.op for case in CASES.values()):
        Graph([op], fpmath="tf32", apply_to_int=True).save(first := tmp_path / "first.json")
        graph = load(first)
        [read] = graph.ops
        assert (read.kind, read.id, read.name, read.attributes) == (op.kind, op.id, op.name, op.attributes)
        assert (graph.fpmath, graph.apply_to_int) == ("tf32", True)
        for ours, theirs in zip(op.inputs + op.outputs, read.inputs + read.outputs, strict=True):
            assert vars(theirs) == vars(ours) | {"strides": ours.strides or theirs.strides}
        graph.save(second := tmp_path / "second.json")
        assert first.read_text() == second.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_people_save_it(file, encoding):
    file.write_text(file.read_text().replace("{", '{"note": "caf\xe9",', 1).replace("\n", "\r\n"), encoding, newline="")
    assert_same(load(str(file)).compile()(X, W), Y)


def test_a_files_ports_order_the_arguments(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"input_ports": [1, 0, 1], "output_ports": [3, 2]}))
    assert_same(load(file).compile()(W, X)[1], X @ W.T)


@pytest.mark.parametrize(
    "old, new, pattern",
    [
        ('"cpu",', '"cpu"', "line 4, column 2: broken JSON"),
        ('"cpu"', "[" * 100_000, "line 3: expected JSON nested at most 16 deep"),
        ('"cpu"', "1" * 5000, "line 3: broken JSON"),
        ('"graph"', '"ops"', 'the file: expected the key "graph"'),
        ('"fpmath_mode"', '"fpmath"', "the file: expected the key .fpmath_mode., got 'fpmath'"),
        ('"attrs"', '"attributes"', r"op 10 \(MatMul 'fc'\): expected the key .attrs., got 'attributes'"),
        ('"attrs"', '"transpose_a": 1, "attrs"', 'op 10 .*: expected "transpose_a" among the "attrs"'),
        ('"stride"', '"strides"', r"op 10 .*inputs: expected the key .stride., got 'strides'"),
        ('"attrs": {', '"attrs": {"transpose_b": {"type": "bool", "value": 0},', "the key 'transpose_b' comes twice"),
        ('"bf16"', '"fast"', "Graph: fpmath: expected"),
        ('"id": 10', '"id": -1', "op number 1 of the file: id: expected an integer"),
        ('"id": 11', '"id": 10', r"op 10 \(ReLU 'act'\): id: expected one of its own"),
        ('"f32"', '"f31"', r"op 10 \(MatMul 'fc'\): inputs: tensor 0: dtype: expected a type"),
        ('"bool"', '"s64[]"', r"op 10 \(MatMul 'fc'\): attribute 'transpose_a': expected a list"),
        ('"shape": [', '"shape": [' + "1," * 11, r"op 10 .*tensor 0: shape: expected a list for at most 12 axes"),
        ('"shape": [', '"shape": [1e3,', r"op 10 .*tensor 0: shape: expected integers"),
        ('"stride": [', '"stride": [1,', r"op 10 .*tensor 0: strides: expected 2 integers"),
    ],
    ids=lambda text: text[:20],
)
def test_a_files_errors_name_the_line_or_the_op(file, old, new, pattern):
    file.write_text(file.read_text().replace(old, new, 1))
    with fails(f"^{re.escape(str(file))}: {pattern}"):
        load(file)


def test_any_value_in_a_file_may_be_of_the_wrong_kind(file):
    top = json.loads(file.read_text())
    holders, refused = [top], 0
    for holder in holders:
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            right = holder[key]
            holders += [right] * isinstance(right, dict | list)
            for holder[key] in None, True, -7, 1 << 70, 0.5, "?", [], [[]], {}:
                file.write_text(json.dumps(top))
                try:
                    load(file).whole().translation().shapes()
                except tw.Error:
                    refused += 1
            holder[key] = right
    assert refused > 500


def test_limits_and_unreadable_files(file, monkeypatch):
    for path, pattern in (file.with_name("absent.json"), "cannot read it"), (file.parent, "cannot read it"):
        with fails(pattern):
            load(path)
    monkeypatch.setattr(serialized, "MAX_OPS", 1)
    with fails("at most 1 ops, got 2"):
        load(file)
    for data, pattern in (b"", "line 1"), (b'{\n"\xff"', "line 2: expected JSON text"), (b"[]", "expected an object"):
        file.write_bytes(data)
        with fails(pattern):
            load(file)
    with file.open("wb") as handle:
        handle.truncate(serialized.MAX_BYTES + 1)
    with fails("at most 64 MB"):
        load(file)
