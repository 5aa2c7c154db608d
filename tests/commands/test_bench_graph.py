"""`tilewright bench --graph` and `tilewright run`."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.graph.cases import CASES
from tests.support import assert_same, integers
from tilewright.bench.graph.rewriting import rewritten
from tilewright.bench.graph.trial import GraphTrial
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script
from tilewright.bench.tokens import UsageError
from tilewright.graph import Graph, LogicalTensor, Op


def t(id, shape=None, dtype="f32", **others):
    return LogicalTensor(id, dtype, shape, **others)


WINDOW = {"strides": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0], "dilations": [1, 1]}
HEADS = (1, 2, 24, 16)
GRAPHS = {
    "conv": [
        Op("Convolution", [t(0, (1, 6, 6, 4)), t(1, (1, 1, 4, 8), property="constant")], [t(2)], id=0, **WINDOW),
        Op("Add", [t(2, (1, 6, 6, 8)), t(3, (8,))], [t(4)], id=1),
        Op("Tanh", [t(4)], [t(5, (1, 6, 6, 8), layout="adbc")], id=2),
    ],
    "attention": [
        Op("MatMul", [t(0, HEADS), t(1, HEADS)], [t(2)], id=0, transpose_b=True),
        Op("Divide", [t(2), t(3, (1,))], [t(4)], id=1),
        Op("Select", [t(5, (24, 24), "bool"), t(4), t(6, (1,))], [t(7)], id=2),
        Op("SoftMax", [t(7)], [t(8)], id=3, axis=-1),
        Op("MatMul", [t(8), t(9, HEADS)], [t(10)], id=4),
    ],
    "int8": [
        Op("Dequantize", [t(0, (8, 64), "u8")], [t(1)], id=0, scales=[0.05], zps=[120]),
        Op("DynamicDequantize", [t(2, (64, 16), "s4"), t(3, (16,))], [t(4)], id=1, qtype="per_channel"),
        Op("MatMul", [t(1), t(4)], [t(5)], id=2),
        Op("Quantize", [t(5)], [t(6, None, "s8")], id=3, scales=[0.04], zps=[3]),
    ],
    "cast": [Op("TypeCast", [t(0, (9, 9))], [t(1, None, "bf16")], id=0)],
    "open": [Op("Abs", [t(0, (None, 3))], [t(1)], id=0)],
    "apart": [Op("Abs", [t(0, (3,))], [t(1)], id=0), Op("Exp", [t(2, (3,))], [t(3)], id=1)],
    "foreign": [Op("Mine", [t(0, (3,))], [t(1)], id=0)],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, ops in GRAPHS.items():
        Graph(ops).save(f"{name}.json")


def problems(line):
    return [problem for _, problem in Script(["--graph", *line.split()])]


def graph_of(options, name="conv"):
    [problem] = problems(f"{options} --case={name}.json")
    return rewritten(problem)


def test_lists_make_a_product():
    found = problems("--dt=f32,0:f16+1:f16 --op-kind=2:Abs,2:Exp,2:Log --case=conv.json --reset --case=conv.json")
    assert len(found) == 7
    assert found[-2].line == "--graph --dt=0:f16+1:f16 --op-kind=2:Log --case=conv.json"
    assert found[-1].line == "--graph --case=conv.json"


def test_an_empty_value_keeps_shapes_and_fpmath_accumulates():
    [problem] = problems("--in-shapes=0:2x3 --op-attrs=0:groups:2 --in-shapes= --op-attrs= --case=conv.json")
    assert problem.line == "--graph --in-shapes=0:2x3 --op-attrs=0:groups:2 --case=conv.json"
    line = "--attr-fpmath=bf16 --attr-fpmath=f16:true --case=conv.json --reset --case=conv.json"
    assert [rewritten(problem).fpmath for problem in problems(line)] == ["bf16", "f16", "strict"]


def test_a_case_is_found_beside_the_batch_files(tmp_path):
    (folder := tmp_path / "graph" / "op").mkdir(parents=True)
    Graph(GRAPHS["cast"]).save(folder / "mine.json")
    (folder / "harness").write_text("--case=mine.json\n--case=op/mine.json")
    assert [run(problem).status for problem in problems("--batch=graph/op/harness")] == [Status.PASSED] * 2


def test_shapes_are_rewritten_and_inferred_again():
    tensors = graph_of(
        "--in-shapes=0:2x5x3x4*adbc+1:2x2x4x8*200x80x16x2 --op-attrs=0:strides:2x1*auto_pad:VALID"
    ).tensors
    assert tensors[0].desc(tensors[0].shape, "f32").strides == (60, 3, 1, 15)
    assert (tensors[1].strides, tensors[5].shape) == ((200, 80, 16, 2), (2, 2, 2, 8))
    tensors = graph_of("--in-shapes=0:*adbc+3:-").tensors
    assert (tensors[0].shape, tensors[0].layout, tensors[3].shape) == ((1, 6, 6, 4), "adbc", ())
    assert tensors[5].strides == (288, 6, 1, 36)


def test_mb_wins_and_leaves_weights_alone():
    shapes = [tensor.shape for tensor in graph_of("--mb=3 --in-shapes=0:2x5x5x4").inputs]
    assert shapes == [(3, 5, 5, 4), (1, 1, 4, 8), (8,)]
    assert graph_of("--mb=3", "attention").outputs[0].shape == (3, 2, 24, 16)
    assert [tensor.shape for tensor in graph_of("--mb=3", "int8").inputs] == [(3, 64), (64, 16), (16,)]


def test_scales_follow_the_number_of_channels():
    options = "--in-shapes=0:5x64 --op-attrs=0:qtype:per_channel*axis:0*scales:0.5x0.25"
    attributes = graph_of(options, "int8").ops[0].attributes
    assert (attributes["scales"], attributes["zps"]) == ((0.5, 0.25, 0.5, 0.25, 0.5), (120,) * 5)


def test_types_kinds_attributes_and_properties_are_rewritten():
    assert {tensor.dtype for tensor in graph_of("--dt=bf16", "attention").tensors.values()} == {"bf16", "bool"}
    assert [tensor.dtype for tensor in graph_of("--dt=1:f16").inputs] == ["f32", "f16", "f32"]
    graph = graph_of("--op-kind=1:Maximum+2:Clamp --op-attrs=2:min:-1e+1*max:2+0:groups:- --tensor-property=1:variable")
    assert [op.kind for op in graph.ops] == ["Convolution", "Maximum", "Clamp"]
    assert (graph.ops[2].attributes, graph.tensors[1].property) == ({"min": -10, "max": 2}, "variable")


@pytest.mark.parametrize(
    "line, status, reason",
    [
        ("--case=conv.json", "PASSED", ""),
        ("--dt=bf16 --mb=2 --case=conv.json", "PASSED", ""),
        ("--in-shapes=0:2x6x6x4*0x24x4x1 --case=conv.json", "PASSED", ""),
        ("--in-shapes=3:- --tensor-property=3:host_scalar --case=attention.json", "PASSED", ""),
        ("--mode=B --case=int8.json", "PASSED", ""),
        ("--mode=I --case=conv.json", "INITIALIZED", ""),
        ("--in-shapes=0:2x3 --case=open.json", "PASSED", ""),
        ("--in-shapes=0:0x3 --case=open.json", "PASSED", ""),
        ("--case=open.json", "INVALID_ARGUMENTS", "give it with --in-shapes"),
        ("--in-shapes=2:1x2 --case=conv.json", "INVALID_ARGUMENTS", "no input with id 2"),
        ("--in-shapes=3:7 --case=conv.json", "INVALID_ARGUMENTS", "op 1 (Add)"),
        ("--op-attrs=0:groups:x --case=conv.json", "INVALID_ARGUMENTS", "op 0 (Convolution): groups"),
        ("--case=foreign.json", "UNIMPLEMENTED", "op 0 ('Mine')"),
        ("--engine=gpu --case=conv.json", "UNIMPLEMENTED", "GPU"),
        ("--case=apart.json", "FAILED", "expected 1 partitions, got 2"),
        ("--expected-n-partitions=0 --case=apart.json", "PASSED", ""),
        ("--expected-n-partitions=2 --case=conv.json", "PASSED", ""),
        ("--expected-n-partitions=2 --case=cast.json", "FAILED", "expected 2 partitions, got 1"),
    ],
)
def test_statuses(line, status, reason):
    [result] = map(run, problems(line))
    assert result.status.name == status and reason in result.reason


@pytest.mark.parametrize(
    "token",
    ["--case=absent.json", "2x3", "--dt=bf16+0:f16", "--op-kind=0:Plus", "--in-shapes=0:1+0:2", "--attr-post-ops=relu"],
)
def test_a_wrong_token_is_named(token):
    with pytest.raises(UsageError, match=token.replace("+", r"\+")):
        problems(token)


@pytest.mark.parametrize("line", ["--case=conv.json", "--dt=f32,bf16 --case=attention.json", "--case=int8.json"])
def test_a_fault_in_reading_any_input_shows(line):
    for problem in problems(line):
        trial = GraphTrial(problem)
        execute, results = trial.bind(trial.compile())
        for place, right in enumerate([None, *map(np.asarray, trial.operands)], -1):
            operands = list(trial.operands)
            if right is not None:
                operands[place] = np.roll(right, 1) if right.size > 1 else np.full_like(right, 1)
            execute.func(*operands, **execute.keywords)
            assert any(finding.wrong.any() for finding in trial.check(results)) == (right is not None)


def test_truncation_is_not_rounding():
    trial = GraphTrial(*problems("--case=cast.json"))
    [result] = trial.bind(trial.compile())[1].values()
    result.buffer.view(np.uint16)[:] = trial.operands[0].view(np.uint32).ravel() >> 16
    assert next(trial.check({"dst": result})).wrong.mean() > 0.2


@pytest.mark.further
def test_every_op_kind_passes():
    for name, case in {case.op.kind: case for case in CASES.values()}.items():
        Graph([case.op]).save("op.json")
        [result] = map(run, problems("--case=op.json"))
        assert result.status is Status.PASSED, (name, result)


def test_run_profiles_on_random_inputs(tilewright):
    code, out, _ = tilewright("run", "conv.json")
    assert code == 0
    assert "input 1: f32 (1, 1, 4, 8), random" in out and "output 5: f32 (1, 6, 6, 8), from" in out
    assert "contract" in out and "GFLOP/s" in out


def test_run_takes_inputs_and_saves_outputs(tilewright):
    np.save("x.npy", integers(5, 3).astype(np.float64))
    code, out, _ = tilewright("run", "open.json", "--input", "0=x.npy", "--save", "y.npz")
    assert code == 0 and "input 0: f32 (5, 3), given" in out
    assert_same(np.load("y.npz")["1"], abs(integers(5, 3)))
    assert tilewright("run", "cast.json", "--save", "y.npz")[0] == 0
    assert_same(np.load("y.npz")["1"], tw.reorder(tw.reorder(np.load("y.npz")["1"], dtype="bf16"), dtype="f32"))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("absent.json", "absent.json: cannot read it"),
        ("x.npy", "expected a file that ends in .onnx or .json"),
        ("foreign.json", "op 0 ('Mine')"),
        ("conv.json --input 9=x.npy", "one of the inputs 0, 1, 3"),
        ("conv.json --input 3=x.npy", "--input 3: expected shape (8,)"),
        ("conv.json --input 3=conv.json", "cannot read conv.json"),
        ("conv.json --input x.npy", "NAME=FILE.npy"),
        ("open.json --save absent/y.npz", "cannot write"),
    ],
)
def test_runs_errors(tilewright, arguments, message):
    np.save("x.npy", integers(5, 3))
    code, out, err = tilewright("run", *arguments.split())
    assert (code, out) == (2, "") and message in err
