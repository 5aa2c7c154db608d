"""`tilewright report`, on our logs and on oneDNN's."""

import io
import re
import sys

import pytest

import tilewright as tw
from tests.support import in_new_process, required
from tilewright.bench.logs.commands import command
from tilewright.bench.logs.reading import read
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script

SHAPE = "mb1_ic8oc16_ih7oh7kh3sh1dh0ph1_iw7ow7kw3sw1dw0pw1"
CONV = (
    "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,src:f32::blocked:aBcd8b::f0 "
    "wei:f32:a:blocked:ABcd8b8a::f0 bia:undef::undef::: dst:f32:a:blocked:aBcd8b::f0,attr-post-ops:sum+eltwise_relu,"
    f"alg:convolution_direct,{SHAPE},1.5"
)
NEW = "onednn_verbose,v1,primitive,exec,"
REORDER = f"{NEW}cpu,reorder,jit:uni,undef,src:f32::blocked:ab::f0 dst:s8::blocked:ba::f0,,,2x3,1e+00"
CONV_LINE = (
    "--conv --dir=FWD_D --dt=f32:f32:f32 --stag=aBcd8b --wtag=any --dtag=any --alg=direct "
    f"--attr-post-ops=sum+relu {SHAPE}"
)
LOG = f"onednn_verbose,v1,info,cpu,isa:Intel AVX2\n{CONV}\n{REORDER}\n{CONV}\n"
REPORT = f"""\
3 executions, 2 distinct: 4.000 ms

   Primitive       ms  Share  Calls
1  convolution  3.000  75.0%      2
2  reorder      1.000  25.0%      1

# 3.000 ms, 75.0%, 2 calls: convolution jit:avx2
tilewright bench {CONV_LINE}

# 1.000 ms, 25.0%, 1 call: reorder jit:uni
tilewright bench --reorder --sdt=f32 --ddt=s8 --stag=ab --dtag=ba 2x3
"""
SAVED = {
    "clean": LOG.encode(),
    "windows": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": LOG.rstrip().encode(),
    "timestamps": LOG.replace("v1,primitive", "v1,1700000000000.125000,primitive").encode(),
    "decimal commas": LOG.replace("v1,primitive", "v1,1700000000000,125000,primitive").replace(".", ",").encode(),
    "padded by a spreadsheet": LOG.replace("\n", ",,\r\n").encode(),
    "truncated in place": bytes(4096) + LOG.encode(),
    "other output": b"loading \xff\x00, a,b\n\n" + LOG.replace("onednn", "[0] 40%\r\x1b[32monednn").encode(),
    "glued": LOG.replace("\n", "step 3, loss 0.25 ").encode(),
    "long line": b"x" * 3_000_000 + b"\n" + LOG.encode(),
}


@pytest.fixture
def report(tilewright, tmp_path):
    def call(data, *options):
        (tmp_path / "log").write_bytes(data.encode() if isinstance(data, str) else data)
        return tilewright("report", str(tmp_path / "log"), *options)

    return call


@pytest.mark.parametrize("way", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(report, way):
    assert report(SAVED[way]) == (0, REPORT, "")


def test_stdin_top_and_commands(tilewright, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    assert tilewright("report", "-", "--top=1", "--commands") == (0, f"tilewright bench {CONV_LINE}\n", "")


def test_a_line_cut_anywhere_before_its_time_is_left_out():
    for end in range(len("onednn_verbose,"), CONV.rindex(",") + 2):
        log = read(io.BytesIO(f"{REORDER}\n{CONV[:end]}\n{CONV[:end]}{REORDER}".encode()))
        assert [(entry.kind, total.calls) for entry, total in log.executions.items()] == [("reorder", 2)]
        assert (log.damaged, log.first_damaged) == (2, 2), CONV[:end]


GEMM = "onednn_verbose,exec,cpu,gemm_api,,undef,src_f32::blocked:ab:f0 wei_f32::blocked:ba:f0 dst_f32::blocked:ab:f0,"
UNTIMED = {
    "new": REORDER.removesuffix("1e+00"),
    "one size": REORDER.replace("2x3,1e+00", "128,"),
    "gemm_api": f"{GEMM},2x3:3x4,",
    "1.0": "dnnl_verbose,exec,cpu,inner_product,x,forward_inference,src_f32::blocked:ab:f0,,mb2ic3oc4,",
    "0.x": "mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nChw8c,num:1,2x16x7x7,",
    "graph": "onednn_verbose,v1,graph,exec,cpu,7,sdp,qk,,in0_f32:0:strided:variable:2:1,fpm:strict,sdp_t,dnnl_backend,",
    "older graph": "onednn_verbose,graph,exec,cpu,7,sdp,qk,,in0_f32:0:strided:variable:2:1,fpm:strict,dnnl_backend,",
}


def times(text):
    log = read(io.BytesIO(text.encode()))
    return [total.milliseconds for total in (log.executions | log.partitions).values()], log.damaged


@pytest.mark.parametrize("form", UNTIMED)
def test_a_time_is_read_whole_or_not_at_all(form):
    for text, time in {"1.75": 1.75, "1,75": 1.75, "2,5e-05": 2.5e-5, "12": 12, "0": 0, "0,0125": 0.0125}.items():
        assert times(f"{UNTIMED[form]}{text}\n") == times(f"{UNTIMED[form]}{text}") == ([time], 0), text
    for cut in "1.", "1,", "2.5e", "2.5e-", "2.5e-0":
        assert times(f"{UNTIMED[form]}{cut}\n") == times(f"{UNTIMED[form]}{cut}") == ([], 1), cut


@pytest.mark.parametrize("last, is_whole", [("1", False), ("1.7", False), ("1.7500", False), ("1.751", True)])
def test_a_last_line_without_its_end_counts_unless_its_time_looks_cut(last, is_whole):
    whole, line = f"{UNTIMED['new']}0.123456\n", UNTIMED["gemm_api"] + last
    assert times(whole + line) == (([0.123456, float(last)], 0) if is_whole else ([0.123456], 1))
    assert times(f"{whole}{line}\n") == ([0.123456, float(last)], 0)


@pytest.mark.parametrize("problem", ["2x3", "128", "8:8"])
def test_a_comma_inside_a_field_makes_no_size_a_time(problem):
    line = f"{NEW}cpu,eltwise,x,undef,data:f32::blocked:a::f0,,alg:eltwise_relu alpha:0,1 beta:0,{problem},"
    assert times(f"{line}1,75\n{line}1.75\n") == ([], 2)


def test_creations_partitions_and_messages_are_not_executions(report):
    others = [
        CONV.replace("exec", "create:cache_miss"),
        "onednn_verbose,v1,graph,exec,cpu,7,sdp,qk;softmax,,in0_f32:0:strided:variable:2:1,fpm:strict,sdp_t,dnnl_backend,2.5",
        "onednn_verbose,v1,primitive,create:dispatch,convolution,cpu,convolution,jit:avx2,a,b,c,d,e,5,unsupported isa",
        "onednn_verbose,v1,primitive,exec:check,primitive,bad number of inputs",
        CONV[:99],
    ]
    _, out, _ = report(LOG + "\n".join(others))
    assert out.splitlines()[:4] == [
        "3 executions, 2 distinct: 4.000 ms",
        "1 creation, 1 distinct: 1.500 ms",
        "1 partition execution, 1 distinct: 2.500 ms",
        "Left out: 1 line cut short or damaged, from line 9",
    ]
    assert "# 2.500 ms, 100.0%, 1 call: partition 7 sdp qk;softmax" in out


OLD_TENSORS = (
    "src_f32::blocked:aBcd8b:f0 wei_f32:a:blocked:ABcd8b8a:f0 bia_undef::undef::f0 dst_f32:a:blocked:aBcd8b:f0"
)
OLD_CONV = f"exec,cpu,convolution,jit:avx2,forward_training,{OLD_TENSORS},{{}},alg:convolution_direct,{SHAPE},1.5"


@pytest.mark.parametrize(
    "line, expected",
    [
        ("dnnl_verbose," + OLD_CONV.format("post_ops:'sum;eltwise_relu;';"), CONV_LINE),
        ("onednn_verbose,1607393146348.667969," + OLD_CONV.format("attr-post-ops:sum+eltwise_relu "), CONV_LINE),
        (
            "onednn_verbose,primitive," + OLD_CONV.replace(":f0", "::f0").format("attr-post-ops:sum+eltwise_relu"),
            CONV_LINE,
        ),
        (
            "mkldnn_verbose,exec,cpu,reorder,jit:uni,undef,src_f32::blocked:ab:f0 dst_f32::blocked:ba:f0,num:1,2x3,0.4",
            "--reorder --sdt=f32 --ddt=f32 --stag=ab --dtag=ba 2x3",
        ),
        (
            "dnnl_verbose,exec,cpu,batch_normalization,x,forward_inference,data_f32::blocked:abc:f0,,"
            "flags:GS,mb2ic3iw4,1",
            "--bnorm --dir=FWD_I --dt=f32 --tag=abc --flags=GCH mb2ic3iw4",
        ),
        (
            "dnnl_verbose,exec,cpu,inner_product,x,forward_inference,src_u8::blocked:ab:f0 wei_s8::blocked:ba:f0 "
            "dst_f8_e4m3::blocked:ab:f0,scratchpad_mode:user;oscale:2;,,mb2ic3oc4,1",
            "--ip --dir=FWD_I --dt=u8:s8:f8_e4m3 --stag=ab --wtag=ba --dtag=ab --attr-scratchpad=user "
            "--attr-scales=wei:per_oc mb2ic3oc4",
        ),
        (
            f"{NEW}gpu:1,matmul,x,undef,src:f16::blocked:ab:80x1:f0 wei:u4:a:blocked:ba::f0 "
            "bia:f32::blocked:ab::f0_mask1 dst:f16::blocked:ab::f0,"
            "attr-fpmath:f16:true attr-scales:wei:3:f16:32x1+dst:0:f32:host_scalar "
            "attr-zero-points:wei:0:u8 attr-post-ops:eltwise_linear:1e+06:2+binary_select:f32:3:ab,,4x64:64x8,1",
            "--engine=gpu --matmul --dt=f16:u4:f16 --bia-dt=f32 --wtag=any --dtag=ab --strides=80x1:: --bia_mask=1 "
            "--attr-fpmath=f16:true --attr-scales=wei:3:f16:32x1+dst:host_scalar:0.5:f32 "
            "--attr-zero-points=wei:common:1:u8 --attr-post-ops=linear:1e+06:2+select:f32.3.ab 4x64:64x8",
        ),
        (
            f"{NEW}cpu,reorder,x,undef,src:s8::blocked:ab::f0 dst:s8:p:blocked:BA16a16b4a::f9:s8m2:zpm2,,,4x8,1",
            "--reorder --sdt=s8 --ddt=s8 --stag=ab --dtag=BA16a16b4a --oflag=s8s8_comp:2+zp_comp:2 4x8",
        ),
        (
            f"{NEW}cpu,reorder,x,undef,src:f32::blocked:ab:2x1:f0 dst:f32::blocked:ab:9x1:f0,,,4x8,1",
            "--reorder --sdt=f32 --ddt=f32 --stag=ab --strides=:9x1 4x8",
        ),
        (CONV.replace("ph1", "ph-1"), CONV_LINE.replace("ph1", "")),
        (f"{GEMM},2x3:3x4,1.75", "--matmul --dt=f32:f32:f32 --stag=ab --wtag=ba --dtag=ab 2x3:3x4"),
        (
            f"{GEMM}lda:8 ldb:5 attr-scales:src:common:2 attr-post-ops:sum:0.5 ,,2x3:3x4,19.957",
            "--matmul --dt=f32:f32:f32 --dtag=ab --strides=8x1:1x5: --attr-scales=src:common:0.5 "
            "--attr-post-ops=sum:0.5 2x3:3x4",
        ),
    ],
    ids=range(12),
)
def test_the_formats_that_onednn_has_had(line, expected):
    [entry] = read(io.BytesIO(line.encode())).executions
    assert " ".join(command(entry)) == expected


@pytest.mark.parametrize(
    "line, reason",
    [
        (REORDER.replace("reorder", "sdpa"), "benchdnn has no driver for it"),
        (REORDER.replace("s8", "s64"), "benchdnn has no words for '--ddt=s64'"),
        (REORDER.replace("2x3", "--batch=log"), "characters that no problem has"),
        (REORDER.replace("2x3", "2x3;echo\a"), r"2x3;echo\x07"),
        (CONV.replace("sum", "$(date)"), "characters that no problem has"),
        (CONV.replace("wei:", "other:"), "it has no tensor wei"),
        ("mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nChw8c,num:1,2x16x7x7,0.5", "cannot be read"),
        (CONV.replace("post-ops", "novelty"), "benchdnn has no words for '--attr-novelty="),
    ],
    ids=range(8),
)
def test_an_entry_without_a_bench_line_says_why(report, line, reason):
    code, out, _ = report(line, "--commands")
    assert code == 0 and out.startswith("# No bench line for ") and reason in out and out.count("\n") == 1


def test_clearing_padding_has_a_bench_line(report):
    line = f"{NEW}gpu,zero_pad,ocl:ref,undef,data:f16::blocked:aBc16b::f0,,,2x3x4,0.1"
    expected = "tilewright bench --engine=gpu --zeropad --dt=f16 --tag=aBc16b 2x3x4\n"
    assert report(line, "--commands") == (0, expected, "")


def test_a_file_without_a_log_is_an_error(report, tilewright):
    code, out, err = report("hello\n")
    assert (code, out) == (2, "") and "has no line that ONEDNN_VERBOSE=1 makes a program print" in err
    assert tilewright("report", "missing") == (2, "", "error: report: cannot read missing: No such file or directory\n")


def sizes(problem):
    case = problem.driver.case(problem)
    return {name: tensor.shape for name, tensor in case.inputs.items()}, case.dst.shape, case.operations


def results(lines):
    return {" ".join(words): run(problem) for words in lines for _, problem in Script(words)}


@pytest.mark.parametrize(
    "line",
    [
        "--conv --dir=FWD_I --dt=u8:s8:u8 --attr-scales=wei:per_oc --attr-post-ops=relu g2ic4oc6_ih5kh3ph1",
        "--conv --dir=BWD_D ic4oc6_iw7kw3sw2",
        "--conv --dir=BWD_W ic4oc6_iw7kw3dw1",
        "--deconv --dir=FWD_I --wtag=abx g2ic4oc6_iw5kw3sw2",
        "--ip --dir=FWD_I ic3iw2oc5",
        "--matmul --bia-dt=f32 --attr-post-ops=sum:2+prelu:4 2x3x4:1x4x5",
        "--pool --dir=FWD_I --alg=avg_np --tag=axb ic5_ih5kh3sh2ph1",
        "--pool --dir=BWD_D --alg=avg_p ic5_iw5kw3",
        "--resampling --dir=FWD_I --alg=linear ic3_iw3ow5",
        "--eltwise --dir=BWD_D --alg=elu --alpha=0.5 3x5",
        "--binary --alg=sub --attr-scales=src1:common:0.5 3x5:1x5",
        "--prelu --dir=FWD_I 3x5:1x5",
        "--softmax --dir=FWD_I --alg=logsoftmax 3x5",
        "--reduction --alg=norm_lp_sum --p=2 3x5:3x1",
        "--reorder --ddt=s8 --dtag=aB4b 3x5",
        "--bnorm --dir=FWD_I --flags=GCH ic3iw5",
        "--gnorm --dir=FWD_D --flags=C g2ic4iw5",
        "--lnorm --dir=BWD_DW --flags=CH 3x5",
        "--lrn --dir=FWD_I ic7iw3",
        "--shuffle --dir=FWD_I --group=2 3x6",
        "--concat 3x5:3x2",
        "--sum --sdt=f32:bf16 3x5",
        "--rnn --alg=LBR_GRU --activation=UNDEF --direction=sum t2mb2sic3",
    ],
    ids=lambda line: re.sub(r"\W+", "_", line[2:24]),
)
def test_our_log_leads_back_to_the_problem(line, capsys):
    [(_, problem)] = Script(line.split())
    tw.set_verbose(1)
    try:
        run(problem)
    finally:
        tw.set_verbose(None)
    lines = map(command, read(io.BytesIO(capsys.readouterr().out.encode())).executions)
    *_, words = (words for words in lines if words[0] == line.split()[0])
    [(_, again)] = Script(words)
    assert sizes(again) == sizes(problem)
    for option in {"dir", "dt", "sdt", "ddt", "alg", "alpha", "flags", "group", "p", "direction"} & {
        *problem.driver.options
    }:
        assert again[option] == problem[option], option
    assert [op.kind for op in again["attr-post-ops"]] == [op.kind for op in problem["attr-post-ops"]]
    assert (result := run(again)).status is Status.PASSED, (words, result)


def run_resnet():
    import torch
    import transformers

    with torch.no_grad():  # the default configuration is ResNet-50's
        transformers.ResNetModel(transformers.ResNetConfig()).eval()(torch.ones(1, 3, 224, 224))


@pytest.mark.further
def test_the_lines_from_pytorchs_resnet50_pass(report):
    required("transformers")
    code, out, _ = report(in_new_process(run_resnet, ONEDNN_VERBOSE="1"))
    assert code == 0 and "No bench line" not in out and "Left out" not in out
    found = results(line.split()[2:] for line in out.splitlines() if line.startswith("tilewright bench"))
    assert sum(line.startswith("--conv") for line in found) >= 15
    assert {line: result for line, result in found.items() if result.status is not Status.PASSED} == {}
