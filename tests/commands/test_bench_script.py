"""Reading benchdnn's language: tokens, options, products and problems."""

import re

import pytest

from tilewright.bench import attributes
from tilewright.bench.attributes import Operand, PostOp
from tilewright.bench.data import expand_tag
from tilewright.bench.script import Script
from tilewright.bench.shapes import Axis
from tilewright.bench.tokens import UsageError


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def problems(command):
    return [problem for _, problem in Script(command.split())]


def lines(command):
    return [problem.line.partition(" ")[2] for problem in problems(command)]


def test_lists_multiply_and_a_new_value_replaces_the_list():
    assert lines("--eltwise --dt=f32,s8 --alg=RELU,exp 4 --dt= --alg=abs 5") == [
        *("4", "--alg=exp 4", "--dt=s8 4", "--dt=s8 --alg=exp 4"),
        "--alg=abs 5",
    ]


def test_an_empty_item_counts():
    assert lines("--eltwise --attr-post-ops=,relu 4") == ["4", "--attr-post-ops=relu 4"]


def test_reset_keeps_global_options():
    (problem,) = problems("--mode=L --eltwise --dt=s8 --match=nothing 4 --reset 5")
    assert (problem.line, problem["mode"]) == ("--eltwise 5", "L")


def test_match_searches_the_whole_line():
    assert lines("--eltwise --match=s8.*keep{1,2} --dt=f32,s8 4_nkeep 5_ndrop") == ["--dt=s8 4_nkeep"]


def test_the_bias_mask_is_not_iterated_without_a_bias():
    assert len(problems("--matmul --bia_dt=undef,f32 --bia_mask=1,2,3 2x3:3x4")) == 4


def test_a_line_reproduces_its_problem():
    for problem in problems('--conv --dt=u8:s8:f32 --attr-scales=,wei:per_oc --mb=3 g2ic4oc4ih5kh3n"a:b*2"'):
        assert problems(problem.line) == [problem]
        assert problem.name == "a:b*2"


def test_a_line_names_its_engine():
    assert lines("--engine=gpu:1 --eltwise 4 --engine=cpu 5") == ["--engine=gpu:1 4", "5"]


@pytest.mark.parametrize("number", ["0.125", ".125", "125e-3", "1.25E-1"])
def test_numbers_in_descriptors(number):
    assert problems(f"--bnorm ic3eps{number}iw2")[0].shape[0]["eps"] == 0.125


def test_a_sample_is_seeded_and_keeps_indices():
    arguments = ["--eltwise", *map(str, range(100))]
    first, second = ([(index, p.shape) for index, p in Script([*arguments, "--sample=7"])] for _ in range(2))
    assert first == second
    assert len(first) == 7
    assert all(shape == (index,) for index, shape in first)
    assert [index for index, _ in Script(["--sample=500", "--start=98", *arguments])] == [98, 99]


def test_a_sample_of_a_huge_product_is_found_without_expanding_it():
    values = ",".join(map(str, range(1000)))
    script = Script(["--eltwise", "--sample=3", *(f"--{name}={values}" for name in ("alpha", "beta", "mb")), "4"])
    places = [(index, p["alpha"] * 1e6 + p["beta"] * 1e3 + p["mb"]) for index, p in script]
    assert [index == place for index, place in places] == [True] * 3


def test_a_sample_can_be_resumed():
    arguments = ["--eltwise", "--sample=7", *map(str, range(100))]
    indices = [index for index, _ in Script(arguments)]
    assert [index for index, _ in Script([f"--start={indices[3]}", *arguments])] == indices[3:]


def test_the_old_spelling_of_types():
    assert lines("--ip --cfg=u8s8u8,bf16bf16f32,f32_full,f8_e5m2,u8s8s32s32 ic1oc1") == [
        *("--dt=u8:s8:u8 ic1oc1", "--dt=bf16:bf16:f32 ic1oc1", "ic1oc1"),
        *("--dt=f8_e5m2 ic1oc1", "--dt=u8:s8:s32 ic1oc1"),
    ]
    assert problems("--pool --cfg=s8u8 ic1iw1kw1")[0]["dt"] == ("s8", "u8")


def test_groups_and_encodings_replace_each_other():
    assert lines("--matmul --encoding=csr:: --grouped=1:1:2 2x2:2x2 --encoding=coo:: 2x2:2x2") == [
        *("--grouped=1:1:2 2x2:2x2", "--encoding=coo:: 2x2:2x2")
    ]


def test_a_drivers_own_folder_is_searched_last(tmp_path):
    (tmp_path / "inputs/eltwise").mkdir(parents=True)
    (tmp_path / "inputs/eltwise/shapes").write_text("7")
    assert lines("--eltwise --batch=shapes") == ["7"]


def test_files_nest_and_state_flows_both_ways(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/outer").write_text("--alg=abs --batch=inner 2")
    (tmp_path / "set/inner").write_text("1 --alg=exp")
    assert lines("--eltwise --batch=set/outer --batch=inner") == ["--alg=abs 1", "--alg=exp 2", "--alg=exp 1"]


BATCH = "--alg=abs, \\\n  exp,\\\n  log # --dt=s8 caf\xe9\u2026 9\n\n#8\n4"
SAVED = {
    "clean": BATCH.encode(),
    "windows": BATCH.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": BATCH.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": f"\ufeff{BATCH}".encode("utf-16-be"),
    "cp1252": BATCH.encode("cp1252"),
    "tabs": BATCH.replace(" ", "\t").encode(),
    "two files joined": "# first\n".encode("utf-8-sig") + BATCH.encode("utf-8-sig"),
    "no backslashes": BATCH.replace("\\", "").encode(),
    "spaces after commas": b"--alg=abs, exp, log 4",
    "spaces around commas": b"--alg=abs , exp ,log 4",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_batch_file_reads_the_same_however_it_was_saved(tmp_path, way):
    (tmp_path / "file").write_bytes(SAVED[way])
    assert lines("--eltwise --batch=file") == ["--alg=abs 4", "--alg=exp 4", "--alg=log 4"]


def test_a_last_comma_before_a_problem_or_an_option_adds_the_default():
    assert lines("--eltwise --dt=s8, 4") == lines("--eltwise --dt=s8, --mb=0 4") == ["--dt=s8 4", "4"]
    assert lines("--eltwise --alpha=1, -2, .5 4x4") == [f"--alpha={alpha} 4x4" for alpha in ("1", "-2", ".5")]


def test_an_option_that_would_change_benchdnns_times_is_remarked_on(tilewright):
    code, out, err = tilewright("bench", "--mode=L", "--eltwise", "--cold-cache=all", "--fast-ref=true", "4")
    assert (code, err) == (0, "note: --cold-cache has no effect in tilewright\n") and "listed:1" in out


@pytest.mark.parametrize(
    "content, message",
    [
        (b"4\n\n--dt=f32,f33 4", "file:3: '--dt=f32,f33': expected one of f64"),
        (b"4\n--batch=file", "file:2: '--batch=file': this batch file includes itself"),
        (b"--batch=absent", "file:1: '--batch=absent': no such file"),
        (b"--conv", "file:1: '--conv': a run has one driver"),
        ("4\n\u2013dt=s8".encode("cp1252"), "file:2: '\ufffddt=s8': expected sizes"),
        (b"--alpha=1, 2 4", "file:1: '2': this may be a value of --alpha=1, or a problem"),
        (b"--dt=f32, bf17 4", "file:1: '--dt=f32,bf17': expected one of f64"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_token(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(message)):
        problems("--eltwise --batch=file")


@pytest.mark.parametrize(
    "command, message",
    [
        ("--mode=C", "missing: expected one of --conv"),
        ("4x4", "expected a driver"),
        ("--mode=X --conv", "expected one of C, L"),
        ("--conv --stga=abx", "did you mean --stag"),
        ("--conv --mb", "expected --mb=VALUE"),
        ("--conv --match=(", "regular expression"),
        ("--conv --cfg=u8s9", "expected types run together"),
        ("--conv --dt=f32:f32", "1 or 3 values"),
        ("--conv --perf-template=%speed%", "unknown field %speed%"),
        ("--conv --attr-scales=src:common", "expected a number"),
        ("--conv --attr-scales=weights:per_oc", "expected an argument"),
        ("--conv --attr-post-ops=add", "expected one of f64"),
        ("--conv ic4ih5kh3", "oc is missing"),
        ("--conv ic4oc4ih5", "kernel sizes"),
        ("--conv ic4oc4ih5kh3sh0", "must be positive"),
        ("--conv ic4oc4ih2kh5", "output size must be positive"),
        ("--conv ic4oc4ih5kh3q1", "unknown key 'q'"),
        ("--conv g3ic4oc4ih5kh3", "g must divide"),
        ("--conv ic4oc4id5kd3ih5kh3", "both h and w"),
        ("--matmul 4x4", "2 or 3 shapes"),
        ("--matmul --encoding=csr+2::", "a sparsity from 0 to 1"),
        ("--matmul --grouped=0:3:1+2", "as many sizes"),
        ("--binary 2x3:2x4", "do not broadcast"),
        ("--eltwise 4x", "expected sizes"),
        ("--eltwise 4 --mode=P --sample=1", "'--mode=P': no problem follows"),
    ],
)
def test_mistakes_are_explained(command, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        problems(command)


@pytest.mark.parametrize(
    "text, axes",
    [
        ("iw9kw3", [Axis(9, 7, 3, 1, 1, (0, 0))]),
        ("iw9kw3dw1pw2", [Axis(9, 9, 3, 1, 2, (2, 2))]),
        ("iw9kw3_sh1ph0dh0", [Axis(9, 7, 3, 1, 1, (0, 0))]),
        ("ih8oh4kh3sh2", [Axis(8, 4, 3, 2, 1, (0, 1))] * 2),
        ("id9od4kd1sd2", [Axis(9, 4, 1, 2, 1, (-1, -1))] * 3),
        ("ih8oh4kh1sh2_iw5kw2", [Axis(8, 4, 1, 2, 1, (0, -1)), Axis(5, 4, 2, 1, 1, (0, 0))]),
    ],
)
def test_descriptors_deduce_sizes_and_padding(text, axes):
    assert problems(f"--pool ic1{text}")[0].shape[1] == axes


@pytest.mark.parametrize(
    "tag, rank, expanded",
    [
        *[("abx", 4, "abcd"), ("axb", 4, "acdb"), ("aBx16b", 4, "aBcd16b"), ("xcab", 5, "decab")],
        *[("axb", 2, "ab"), ("aBx16b", 1, "a"), ("x", 1, "a"), ("nhwc", 4, "nhwc")],
    ],
)
def test_meta_tags(tag, rank, expanded):
    assert expand_tag(tag, rank) == expanded


def test_scales():
    (problem,) = problems("--matmul --attr-scales=src0:common:1e+2+wei:3:bf16:32x1 1x32:32x1")
    assert problem["attr-scales"] == {
        "src": Operand("f32", "common", "abx", value=100),
        "wei": Operand("bf16", 3, "abx", groups=(32, 1)),
    }


def test_post_ops():
    assert attributes.post_ops("sum+ELTWISE_linear:2:1:9+mul:s8:per_oc+select:f32.2:1.ab") == (
        PostOp("sum", (1, 0, None)),
        PostOp("linear", (2, 1)),
        PostOp("mul", operands=(Operand("s8", "per_oc"),)),
        PostOp("select", operands=(Operand("f32", 2), Operand("s8", 1, "ab"))),
    )
