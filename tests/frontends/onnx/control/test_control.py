"""Branches, loops and sizes from the data, each in one program."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.models import assert_like_the_runtime, model, node, session
from tests.support import assert_same, integers, no_new_code, required

pytestmark = pytest.mark.further
ROWS = {"x": ("f4", ["n", 3])}
NUMBERS = {"zero": 0, "one": 1, "zeros": [0], "ones": [1], "yes": True, "start": np.zeros(3, "f4")}
NUMBERS |= {"none": np.zeros((0, 3), "f4"), "forever": 2**63 - 1}
TURN = {"turn": ("i8", []), "go": (bool, [])}


def graph(steps, outputs, inputs=None, sequences=()):
    """A step is a kind, its inputs, its outputs and any attributes."""
    onnx = required("onnx")
    made = model([node(*step[:3], **dict(*step[3:])) for step in steps], inputs or {}, outputs=outputs).graph
    made.input.extend(onnx.helper.make_tensor_sequence_value_info(n, onnx.TensorProto.FLOAT, None) for n in sequences)
    return made


def either(flag, outputs, first, second):
    return node("If", flag, outputs, then_branch=graph(*first), else_branch=graph(*second))


def rows(*counts):
    return [{"x": integers(count, 3, seed=count)} for count in counts]


def assert_one_program(nodes, inputs, all_feeds, outputs="y"):
    ours = assert_like_the_runtime(model(nodes, inputs, NUMBERS, outputs), *all_feeds)
    assert ours.program and all(ours.program_for(feeds)[0] is ours.program for feeds in all_feeds)
    return ours


def is_single(x="x"):
    return [node("Shape", x, "shape"), node("Gather", "shape,zero", "n"), node("Equal", "n,one", "single")]


def test_branches_whose_results_differ_in_size():
    longer, first = ([("Concat", "x,x", "a", {"axis": 0})], "a"), ([("Slice", "x,zeros,ones,ones", "b")], "b")
    all_feeds = [feeds | {"flag": np.array(flag)} for feeds in rows(2, 5, 0) for flag in (True, False)]
    assert_one_program([either("flag", "y", longer, first)], ROWS | {"flag": (bool, [])}, all_feeds)


def test_a_branch_on_a_size_that_gives_a_size():
    branch = either(
        "single",
        "m",
        ([("Identity", "ones", "a")], "a"),
        ([("Add", "shape,shape", "s"), ("Gather", "s,zeros", "b")], "b"),
    )
    ours = assert_one_program([*is_single(), branch, node("ConstantOfShape", "m")], ROWS, rows(1, 4))
    assert "#" not in repr(ours.program.outputs)


SQUEEZED = ([("Squeeze", "x,zeros", "a")], "a"), ([("Identity", "x", "b")], "b")


@pytest.mark.parametrize("kind", ["ReduceMin", "ReduceMax", "ReduceSum"])
def test_a_reduced_shape_stays_symbolic(kind):
    nodes = [node("Shape", "x", "shape"), node(kind, "shape", "m"), node("Clip", "m,one,forever", "k")]
    ours = assert_one_program([*nodes, node("ConstantOfShape", "k")], ROWS, rows(0, 2, 5))
    assert "#" not in repr(ours.program.outputs)


def test_a_rank_that_depends_on_a_size_for_a_while():
    nodes = [*is_single(), either("single", "t", *SQUEEZED), node("Softmax", "t", "u", axis=0), node("Add", "u,x")]
    assert_one_program(nodes, ROWS, rows(1, 4))
    assert_one_program([node("Squeeze", "x", "t"), *nodes[-2:]], ROWS, rows(1, 4))


def test_a_branch_that_nothing_could_follow_fails_only_the_calls_that_take_it():
    nodes = [*is_single(), either("single", "t", *SQUEEZED), node("Gather", "t,one", axis=1)]
    ours = tw.onnx.load(model(nodes, ROWS, NUMBERS))
    assert_same(ours.program(x := integers(4, 3))[0], x[:, 1])
    with pytest.raises(tw.InvalidArgument, match=r"\(Gather\): axis"):
        ours.run(None, {"x": x[:1]})


def test_a_result_whose_rank_depends_on_a_size_has_a_variant_for_each_rank():
    ours = assert_like_the_runtime(model([node("Squeeze", "x")], ROWS), *rows(1, 4))
    with no_new_code():
        assert len({ours.program_for(feeds)[0] for feeds in rows(1, 2, 3, 9)}) == 2


def test_an_axis_that_is_fed_has_a_variant_for_all_sizes():
    all_feeds = [feeds | {"axes": np.array([axis])} for feeds in rows(2, 5) for axis in (0, 1)]
    ours = assert_like_the_runtime(model([node("ReduceSum", "x,axes")], ROWS | {"axes": ("i8", [1])}), *all_feeds)
    assert len({ours.program_for(feeds)[0] for feeds in all_feeds}) == 2


def running_sum():
    steps = [("Gather", "x,turn", "row"), ("Add", "total,row", "more"), ("Identity", "go", "on")]
    steps += [("Unsqueeze", "turn,zeros", "i"), ("Add", "i,ones", "j"), ("Slice", "x,i,j,zeros", "slab")]
    body = graph([*steps, ("Neg", "more", "less")], "on,more,less,slab", TURN | {"total": ("f4", [3])})
    return [*is_single(), node("Loop", "n,yes,start", "y,z,w", body=body)]


def test_a_loop_as_long_as_an_axis():
    ours = assert_one_program(running_sum(), ROWS, rows(3, 1, 2000), "y,z,w")
    assert [x.shape for x in ours.run(None, *rows(0))] == [(3,), (0, 3), (0, 1, 3)]


def test_a_turn_has_the_rank_that_the_body_declares():
    body = graph([("Identity", "go", "on"), ("Gather", "x,turn", "row")], "on,row", TURN | {"turn": ("i8", [1])})
    assert_one_program([*is_single(), node("Loop", "n,yes", body=body)], ROWS, rows(1, 4))


def test_an_index_out_of_range_fails_only_its_branch():
    wrong, right = ([("Gather", "none,ones", "a")], "a"), ([("Identity", "x", "b")], "b")
    assert_one_program([*is_single(), either("single", "y", wrong, right)], ROWS, rows(4))


def growing():
    """It appends rows, as a decoder does, until their sum is large."""
    steps = [("Abs", "x", "positive"), ("Concat", "past,positive", "present", {"axis": 0})]
    steps += [("ReduceSum", "present", "total", {"keepdims": 0}), ("Less", "total,limit", "on")]
    body = graph(steps, "on,present,total", TURN | {"past": ("f4", ["m", 3])})
    return [node("Loop", "forever,yes,none", "y,z", body=body)], ROWS | {"limit": ("f4", [])}


GROWING = [feeds | {"limit": np.array(limit, "f4")} for limit in (1, 3000, 50) for feeds in rows(2, 5)]


def test_a_loop_whose_state_grows():
    assert_one_program(*growing(), GROWING, "y,z")


@pytest.mark.parametrize("way", ["exported", "pickled", "nested", "reference"])
def test_sizes_without_a_bound_go_wherever_a_program_goes(way, tmp_path):
    program = other = tw.onnx.load(model(*growing(), NUMBERS, "y,z")).program
    if way == "exported":
        required("ziglang")
        program.export(tmp_path)
        other = tw.load(tmp_path)
    elif way == "pickled":
        other = pickle.loads(pickle.dumps(program))
    else:
        other = tw.compile(program, *program.inputs, engine="cpu" if way == "nested" else way)
    for feeds in GROWING:
        for got, expected in zip(other(*feeds.values()), program(*feeds.values()), strict=True):
            assert_same(got, expected)


def test_a_first_call_may_be_a_profile():
    assert "concat" in tw.onnx.load(model(*growing(), NUMBERS, "y,z")).program.profile(*GROWING[2].values())


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_call_that_wants_too_much_spoils_no_later_one(is_exported, tmp_path):
    program = tw.onnx.load(model([node("ConstantOfShape", "shape")], {"shape": ("i8", [3])})).program
    if is_exported:
        required("ziglang")
        program.export(tmp_path)
        program = tw.load(tmp_path)
    for shape in (
        (10**6, 1, 1),
        (1, 10**6, 1),
        (1, 1, 10**6),
        (2**20, 2**20, 2**10),
        (2, -1, 2),
        (2**62,) * 3,
        (2, 3, 4),
    ):
        if min(shape) < 0 or np.prod(shape, dtype=float) > 10**9:
            with pytest.raises((tw.InvalidArgument, tw.OutOfMemory)):
                program(np.array(shape))
        else:
            assert program(np.array(shape))[0].shape == shape


def test_scan_outputs_must_keep_their_shape():
    steps = [("Identity", "go", "on"), ("Range", "zero,turn,one", "ramp")]
    ours = tw.onnx.load(model([*is_single(), node("Loop", "n,yes", body=graph(steps, "on,ramp", TURN))], ROWS, NUMBERS))
    with pytest.raises(tw.InvalidArgument, match="the same shape in each turn"):
        ours.run(None, *rows(3))


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize("keeps", [0, 1])
def test_a_loop_over_a_sequence(keeps, new_axis):
    steps = [("SequenceAt", "parts,turn", "row"), ("Identity", "go", "on"), ("Neg", "row", "less")]
    steps += [("SequenceInsert", "made,row", "longer"), ("SequenceInsert", "longer,less", "longest")]
    nodes = [
        node("SplitToSequence", "x,one" if new_axis else "x", "parts", keepdims=keeps),
        node("SequenceLength", "parts", "count"),
        node("SequenceAt", "parts,zero", "head"),
        node("SequenceConstruct", "head", "first"),
        node("Loop", "count,yes,first", "all", body=graph(steps, "on,longest", TURN, ["made"])),
        node("ConcatFromSequence", "all", axis=-1, new_axis=new_axis),
    ]
    assert_one_program(nodes, ROWS, rows(4, 1))


def appending(steps, first, last):
    """A loop over the rows of `x`, whose `steps` make the sequence `longer` of `made`."""
    turn = [("Identity", "go", "on"), ("Unsqueeze", "turn,zeros", "i"), ("Slice", "x,zeros,i,zeros", "slab")]
    body = graph([*turn, *steps], "on,longer", TURN, ["made"])
    start = node("SequenceConstruct" if first else "SequenceEmpty", first, "first")
    del start.input[bool(first) * len(start.input) :]
    return [*is_single(), start, node("Loop", "n,yes,first", "all", body=body), last]


APPENDED, JOINED = [("SequenceInsert", "made,slab", "longer")], node("ConcatFromSequence", "all", axis=0)
SOMETIMES = {
    "then_branch": ([("SequenceInsert", "made,x", "a")], "a"),
    "else_branch": ([("Identity", "made", "b")], "b"),
}


@pytest.mark.parametrize("case", ["from nothing", "after other shapes", "in some turns", "from the last item"])
def test_a_sequence_whose_items_differ_in_shape(case):
    if case == "from nothing":
        nodes = appending(APPENDED, "", JOINED)
    elif case == "after other shapes":
        nodes = appending([("SequenceInsert", "made,x", "longer")], "none,x", node("SequenceAt", "all,n"))
    elif case == "in some turns":
        branch = "If", "late", "longer", {name: graph(*way) for name, way in SOMETIMES.items()}
        nodes = appending(
            [("Less", "one,turn", "late"), branch], "", node("ConcatFromSequence", "all", axis=1, new_axis=1)
        )
    else:
        steps = [("SequenceAt", "made,turn", "last"), ("Concat", "last,x", "both", {"axis": 1})]
        nodes = appending(
            [*steps, ("SequenceInsert", "made,both", "longer")], "x", node("ConcatFromSequence", "all", axis=1)
        )
    assert_one_program(nodes, ROWS, rows(3, 6, 4))


def test_items_that_do_not_fit_are_not_joined():
    ours = tw.onnx.load(model(appending(APPENDED, "", node("ConcatFromSequence", "all", axis=1)), ROWS, NUMBERS))
    with pytest.raises(tw.InvalidArgument, match="items whose shapes fit"):
        ours.run(None, *rows(3))


@pytest.mark.parametrize("length", ["two", "n"])
def test_chunks_of_a_symbolic_length(length):
    body = graph([("Identity", "go", "on"), ("SequenceAt", "parts,turn", "part"), ("Size", "part", "k")], "on,k", TURN)
    nodes = [*is_single(), node("Add", "one,one", "two"), node("SplitToSequence", f"x,{length}", "parts")]
    nodes += [node("SequenceLength", "parts", "count"), node("Loop", "count,yes", body=body)]
    nodes += [node("SequenceAt", "parts,zero", "z"), node("ConcatFromSequence", "parts", "w", axis=0)]
    assert_one_program(nodes, ROWS, rows(5, 1, 4), "y,z,w")


def test_a_sum_that_starts_as_a_scalar():
    steps = [
        ("Identity", "go", "on"),
        ("Gather", "x,turn", "row"),
        ("Add", "total,row", "more"),
        ("Neg", "row", "less"),
    ]
    body = graph(steps, "on,more,less", TURN | {"total": ("f4", None)})
    nodes = [*is_single(), node("ReduceSum", "start", "none_yet", keepdims=0)]
    nodes += [node("Loop", "n,yes,none_yet", "sum,z", body=body), node("Add", "sum,start")]
    ours = assert_one_program(nodes, ROWS, rows(3, 1, 2000), "y,z")
    assert [x.shape for x in ours.run(None, *rows(0))] == [(3,), (0, 3)]


def test_a_branch_that_gives_the_end_of_any_axis():
    ends = ([("Identity", "ones", "a")], "a"), ([("Unsqueeze", "forever,zeros", "b")], "b")
    assert_one_program([*is_single(), either("single", "end", *ends), node("Slice", "x,zeros,end")], ROWS, rows(1, 4))


def test_sizes_stay_simple_through_many_branches():
    nodes = [node("Identity", "x", "x0")]
    for n in range(14):
        ways = (
            ([("Slice", f"x{n},zeros,ones", f"a{n}")], f"a{n}"),
            ([("Concat", f"x{n},x{n},x", f"b{n}", {"axis": 0})], f"b{n}"),
        )
        nodes += [
            node("Size", f"x{n}", f"k{n}"),
            node("Less", f"limit,k{n}", f"f{n}"),
            either(f"f{n}", f"x{n + 1}", *ways),
        ]
    assert_one_program(nodes, ROWS | {"limit": ("i8", [])}, [x | {"limit": np.array(30)} for x in rows(1, 4)], "x14")


def test_a_body_ends_a_loop_that_has_no_condition():
    body = graph([("Less", "turn,one", "on"), ("Gather", "x,turn", "row")], "on,row", TURN)
    assert_one_program([*is_single(), node("Loop", "n,", body=body)], ROWS, rows(5, 1))


def test_arrays_that_grow_alike_share_a_capacity():
    steps = [("Concat", f"{a},x", f"{a}2", {"axis": 0}) for a in "abc"]
    steps += [("Identity", "go", "on"), ("Concat", "c2,a", "c3", {"axis": 0})]
    body = graph(steps, "on,a2,b2,c3", TURN | dict.fromkeys("abc", ("f4", [None, 3])))
    nodes = [*is_single(), node("Loop", "n,yes,none,none,none", "y,z,w", body=body)]
    a, b, c = (desc.shape for desc in assert_one_program(nodes, ROWS, rows(3, 0, 5), "y,z,w").program.outputs)
    assert a == b != c


def test_threads_share_a_stored_model_while_its_capacities_grow(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model(*growing(), NUMBERS, "y,z").SerializeToString())
    theirs, _ = session(str(path)), tw.onnx.load(path)

    def check(feeds):
        with pytest.raises(tw.InvalidArgument):
            ours.run(None, feeds | {"x": integers(2, 4)})
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert_same(got, expected)

    with no_new_code(), ThreadPoolExecutor(4) as pool:
        ours = tw.onnx.load(path)
        [*pool.map(check, GROWING * 4)]


def test_a_scan_in_both_directions():
    steps = [("Mul", "a,b", "c"), ("Add", "total,c", "more"), ("Neg", "more", "less")]
    body = graph(steps, "more,less", dict.fromkeys(("total", "a", "b"), ("f4", [3])))
    ways = {"scan_input_axes": [0, 1], "scan_input_directions": [0, 1], "scan_output_axes": [1]}
    scan = node("Scan", "start,x,t", "y,z", body=body, num_scan_inputs=2, scan_output_directions=[1], **ways)
    assert_one_program([node("Transpose", "x", "t"), scan], ROWS, rows(1, 5), "y,z")
