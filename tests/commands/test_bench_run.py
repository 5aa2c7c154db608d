"""Running problems: statuses, exit codes, modes, and that the check notices wrong results."""

import itertools
import re

import numpy as np
import pytest

import tilewright as tw
from tilewright.bench.check import EPSILON, Tolerance, mismatches
from tilewright.bench.computation import Computation
from tilewright.bench.report import report
from tilewright.bench.script import Script
from tilewright.bench.trial import PrimitiveTrial
from tilewright.cli import main
from tilewright.primitives.base.operation import Operation


def bench(command):
    lines = []
    return report(Script(command.split()), lines.append), lines


def plant(monkeypatch, fault):
    """Makes the generated code, but not the reference, compute `fault(result)`."""
    compile_ = tw.compile

    def faulty(function, *inputs, engine):
        return compile_(lambda *arguments: fault(function(*arguments)), *inputs, engine=engine)

    monkeypatch.setattr(tw, "compile", faulty)


@pytest.mark.parametrize(
    "command",
    [
        "--conv --attr-post-ops=sum:0.5+relu+add:f32:per_oc ic3oc5_ih6oh3kh3sh2",
        "--conv --stag=aBx8b --wtag=abx --dtag=aBx8b g2ic4oc6_iw7kw2dw1pw1",
        "--conv --dt=u8:s8:s8 --attr-scales=wei:per_oc+dst:common:2 --attr-zero-points=src:common:1 g2ic4oc6iw7kw3pw1",
        "--ip --attr-post-ops=prelu:per_oc+gelu_erf mb3ic4ih2oc5",
        "--matmul --bia-dt=f32 --bia_mask=6 --stag=abc --wtag=acb --runtime_dims_masks=7:7 2x3x4:1x4x5",
        "--matmul --strides=8x1::1x6 --attr-post-ops=select:f32.per_oc+sum:2:1 3x4:4x5",
        "--matmul --dt=bf16:u4:f32 --attr-scales=wei:per_ocic:f16:16x1 --attr-zero-points=wei:per_oc:u4 3x32:32x6",
        "--matmul --dt=s8:s8:f32 --attr-scales=src:host_scalar:0.3 --attr-zero-points=wei:host_scalar:1 3x4:4x5",
        "--matmul --dt=f4_e2m1,f8_e4m3 --attr-scales=dst:mx:e8m0:1x32,dst:dynamic_fp:f8_e4m3:1x16 3x8:8x64",
        "--matmul --dt=bf16:bf16:f8_e5m2 --attr-rounding-mode=dst:stochastic:3 9x40:40x21",
        "--matmul --attr-fpmath=bf16 --attr-acc-mode=relaxed --attr-dropout=0.25:7:ba:9:true,0.5:7:undef 9x4:4x21",
        "--matmul --dt=f32,f16 --encoding=csr+0.5::,:coo+0.5:,:packed+0.5: 5x40:40x7",
        "--matmul --bia-dt=f32 --attr-post-ops=mul:f32:0+add:f32:3:grouped --grouped=0:3:3+0+5 8x4:3x4x6",
        "--matmul --dt=u8:s4:f32 --attr-scales=src:1+wei:7:f16:16x1 --grouped=0:2:3+5:5 8x32:2x32x6",
        "--matmul --grouped=1:2:3+5 4x8:8x6",
        "--pool --alg=avg_np ic3_iw7kw2pw2",
        "--pool --dt=s32 --attr-post-ops=linear:0.5:-1 ic3_iw7kw1pw1",
        "--pool --alg=max,avg_p,avg_np --tag=axb ic3_ih7kh3sh2ph1",
        "--eltwise --alg=tanh,log,exp_dst --inplace=true 3x50",
        "--binary --alg=div,ge,select --attr-scales=src1:common:0.5 4x1x5:1x3",
        "--softmax --alg=softmax,logsoftmax --attr-scales=src:common:64 --ddt=f32,s8 3x7x2",
        "--reorder --ddt=s8 --dtag=axb --attr-post-ops=sum --attr-scales=dst:per_dim_1 --runtime-dim-mask=5 2x3x4",
        "--conv --dir=BWD_D,BWD_WB --wtag=abx g2ic4oc6_iw8kw3sw2pw1",
        "--conv --dt=u8:s8:s8 --attr-post-ops=relu+dw:k3s2p1+add:f32:per_oc "
        "--attr-scales=dst:common:2+attr_post_op_dw_wei:per_oc+attr_post_op_dw_dst:common:4 ic4oc6ih6kh1",
        "--deconv --dt=u8:s8:f32 --wtag=any,abx --attr-scales=wei:per_oc g2ic4oc6_iw4ow8kw3sw2pw1",
        "--deconv --dir=BWD_DW --wtag=abx ic3oc5_iw4kw3sw2",
        "--ip --dir=BWD_DW --dt=bf16 --bia-dt=f32 mb3ic4ih2oc5",
        "--pool --dir=BWD_D --alg=max,avg_np ic3_iw7kw3sw2pw1",
        "--eltwise --dir=BWD_D --alg=tanh --inplace=true 3x50",
        "--softmax --dir=BWD_D 3x7",
        "--bnorm --dir=FWD_D,BWD_DW --flags=CHA ic5iw7eps0.5",
        "--lnorm --dir=FWD_D,BWD_DW --flags=GCHM 3x20",
        "--gnorm --dir=FWD_D,BWD_DW --flags=CH g2ic6iw5",
        "--lrn --dir=FWD_D,BWD_D ic7iw3ls3beta0.5",
        "--prelu --dir=FWD_D,BWD_DW 3x5x4:1x5",
        "--reduction --alg=mul,norm_lp_sum --p=2 3x9x4:3x1x4",
        "--resampling --dir=FWD_D,BWD_D --alg=linear ic3iw4ow7",
        "--shuffle --dir=FWD_D,BWD_D --group=2 2x6x3",
        "--concat --attr-scales=msrc1:common:1.5 2x3x4:2x5x4",
        "--sum --sdt=f32:s8 --scales=0.25:2 --inplace=true 3x7",
        "--eltwise 0x3",
        "--ip --dir=BWD_WB mb0ic3oc4",
        "--zeropad --dt=f32,s4 --tag=ABx4a4b 5x3x2",
        "--reorder --ddt=s8 --oflag=s8s8_comp:1+zp_comp:3 --attr-scales=dst:common:2 --dtag=ABx4b16a4b 17x5x3",
        "--matmul --grouped=2:2:3+5 --bia-dt=f32 --attr-post-ops=sum 2x8x4:4x8",
        "--matmul --strides=8x1:16x1:32x1 --runtime_dims_masks=3:3,1:0 7x6:6x10",
        "--conv --cfg=u8s8u8 --attr-scales=src:common:0.3*+wei:per_oc --attr-post-ops=round g16ic16oc16ih7kh3ph1",
        "--conv --dir=BWD_D --dt=s8:s8:u8 ic4oc6iw5kw3",
        "--prelu --dir=BWD_DW --sdt=s8 4x16:1x16",
        "--rnn --skip-nonlinear=true --activation=UNDEF t3sic8",
        "--mode=B --softmax --ctx-exe=1 3x7",
        "--matmul --attr-post-ops=add:f16:5:abc:40x40x1+mul:f32:7:abc:50x9x1 2x3x4:2x4x8",
        "--matmul --attr-post-ops=sum:2+select:f32.3:3 3x4:4x5",
        "--matmul --dt=f8_e4m3 --attr-scales=src:mx:e8m0:1x32+dst:mx:e8m0:1x32 --attr-post-ops=sum 3x32:32x64",
        "--matmul --grouped=1:2:3+5 4x8:8x6:2x4x6",
        "--eltwise --dir=BWD_D --dt=f32,bf16 --alg=hardsigmoid,hardswish --alpha=0.2 --beta=3 16x64x7",
        "--pool --dir=BWD_D --dt=s8:u8 --alg=max,avg_p ic3iw7kw3",
        "--resampling --dir=BWD_D --sdt=s8,f32 --ddt=u8 ic3iw4ow7",
        "--brgemm --brgemm-attr=use_uker:true+max_bs:4 3x4:4x5",
    ],
)
def test_problems_pass(command):
    code, (*lines, _) = bench(command)
    assert code == 0
    assert {line.split()[0].partition(":")[2] for line in lines} == {"PASSED"}


@pytest.mark.parametrize(
    "command, status, counted, code",
    [
        ("--eltwise 4x4", "PASSED", {"passed"}, 0),
        ("--mode=R --eltwise 4x4", "EXECUTED", {"passed"}, 0),
        ("--mode=I --eltwise 4x4", "INITIALIZED", {"passed"}, 0),
        ("--mode=L --eltwise 4x4", "LISTED", {"listed"}, 0),
        ("--eltwise --alg=clip --alpha=1 4x4", "SKIPPED (clip with beta below alpha)", {"skipped"}, 0),
        ("--softmax --ddt=bf16 --inplace=true 4x4", "SKIPPED (in place", {"skipped"}, 0),
        ("--eltwise --impl=no_such_kernel 4x4", "SKIPPED (--impl", {"skipped"}, 0),
        ("--matmul --attr-post-ops=linear:0:0 4x4:4x4", "MISTRUSTED (100% zeros)", {"mistrusted"}, 0),
        ("--engine=gpu:99 --eltwise 4x4", "UNIMPLEMENTED (", {"unimplemented", "failed"}, 1),
        ("--matmul --attr-scales=dst:mx:e8m0:1x2 4x4:4x4", "SKIPPED (mx scales are for", {"skipped"}, 0),
        ("--matmul --dt=f16:f4_e3m0:f16 4x4:4x4", "SKIPPED (there is no type", {"skipped"}, 0),
        ("--matmul --dt=undef 4x4:4x4", "INVALID_ARGUMENTS (", {"invalid_arguments", "failed"}, 1),
        ("--matmul --runtime_dims_masks=2:1 --attr-scales=wei:3:f32:2x1 4x4:4x4", "SKIPPED (groups", {"skipped"}, 0),
        ("--conv --attr-post-ops=sum+dw:k3s1p1 ic2oc2iw4kw1", "SKIPPED (what a depthwise", {"skipped"}, 0),
        ("--ip --dir=BWD_D --attr-rounding-mode=diff_src:stochastic ic2oc2", "SKIPPED (only dst", {"skipped"}, 0),
        ("--softmax --dir=BWD_D --ddt=u8 4x4", "SKIPPED (integers have no", {"skipped"}, 0),
        ("--softmax --dir=BWD_D --attr-dropout=0.5 4x4", "SKIPPED (only softmax's forward", {"skipped"}, 0),
        ("--matmul --grouped=0:2:1+1 3x4:2x4x5", "INVALID_ARGUMENTS (matmul", {"invalid_arguments", "failed"}, 1),
        ("--reorder 1000000x1000000x1000", "SKIPPED (not enough memory", {"skipped"}, 0),
        ("--matmul 2x3:4x5", "INVALID_ARGUMENTS (matmul", {"invalid_arguments", "failed"}, 1),
    ],
)
def test_statuses(command, status, counted, code):
    exit_code, (line, summary) = bench(command)
    assert re.fullmatch(rf"0:{re.escape(status)}.* \(\d+ ms\) __REPRO: --\w+ .*", line)
    names = "passed", "skipped", "mistrusted", "unimplemented", "invalid_arguments", "failed", "listed"
    assert summary == "tests:1 " + " ".join(f"{name}:{int(name in counted)}" for name in names)
    assert exit_code == code


@pytest.mark.parametrize("command", ["--matmul 4x8:8x4", "--softmax 4x8", "--eltwise --alg=tanh 4x8"])
@pytest.mark.parametrize("mode", "CP")
def test_a_slightly_wrong_result_fails(monkeypatch, command, mode):
    plant(monkeypatch, lambda result: result * 1.0001)
    code, lines = bench(f"--mode={mode} {command}")
    assert code == 1
    assert re.match(r"dst\[\d, \d\]: expected .*, got ", lines[0])
    assert re.match(r"0:FAILED \(errors:\d+ total:\d+\)", lines[-2])


@pytest.mark.parametrize(
    "option, name", [("--attr-dropout=0.5", "mask"), ("--dt=f8_e4m3 --attr-scales=dst:mx:e8m0:1x32", "dst.scale")]
)
def test_a_wrong_mask_or_scale_fails(monkeypatch, option, name):
    call = Computation.__call__

    def spoiling(computation, *arguments, **keywords):
        result = call(computation, *arguments, **keywords)
        if not keywords:  # the reference passes a dtype
            dict(zip(computation.tensors, arguments))[name][0, 0] = 64
        return result

    monkeypatch.setattr(Computation, "__call__", spoiling)
    code, lines = bench(f"--matmul {option} 4x2:2x32")
    assert (code, lines[0].partition(":")[0]) == (1, f"{name}[0, 0]")


@pytest.mark.parametrize("command, name", [("--lnorm 4x8", "variance"), ("--prelu --dir=BWD_DW 4x8:1x8", "diff_wei")])
def test_a_wrong_further_result_fails(monkeypatch, command, name):
    call = Computation.__call__

    def spoiling(computation, *arguments, **keywords):
        result = call(computation, *arguments, **keywords)
        if not keywords:  # the reference passes a dtype
            further = dict(zip(computation.tensors, arguments))[name]
            further *= 1.0001
        return result

    monkeypatch.setattr(Computation, "__call__", spoiling)
    code, lines = bench(command)
    assert (code, lines[0].partition("[")[0]) == (1, name)


def test_a_wrong_kernel_makes_the_command_exit_with_1(monkeypatch, capsys):
    def exit_code():
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    monkeypatch.setattr("sys.argv", ["tilewright", "bench", "--eltwise", "--alg=abs", "4x8"])
    assert exit_code() == 0
    finish = Operation.finish  # every kernel's last step, which the reference never runs
    monkeypatch.setattr(Operation, "finish", lambda op, plan, dst, value: finish(op, plan, dst, value + 1))
    assert exit_code() == 1
    *_, line, summary = capsys.readouterr().out.splitlines()
    assert line.startswith("0:FAILED (errors:32 total:32)")
    assert summary.endswith("failed:1 listed:0")


@pytest.mark.parametrize("command", ["--zeropad --tag=aB4b 2x3", "--reorder --strides=:4x1 2x3"])
def test_a_stray_write_between_the_values_fails(monkeypatch, command):
    bind = PrimitiveTrial.bind

    def scribbling(trial, program):
        execute, results = bind(trial, program)
        return lambda: (execute(), results["dst"].buffer[12:13].fill(1)), results

    monkeypatch.setattr(PrimitiveTrial, "bind", scribbling)
    assert bench(command)[1][0].startswith("0:FAILED (dst: 1 wrong bytes in the padding")


def test_compensations_are_the_negated_sums():
    ((_, problem),) = Script(["--reorder", "--ddt=s8", "--oflag=s8s8_comp:1+zp_comp:2", "3x5"])
    found = PrimitiveTrial(Computation(problem), "cpu").reference()
    np.testing.assert_array_equal(found["s8s8_comp"], -128 * found["dst"].sum(1, keepdims=True))
    np.testing.assert_array_equal(found["zp_comp"], -found["dst"].sum(0, keepdims=True))


def test_a_sum_before_a_select_adds_what_dst_held():
    ((_, problem),) = Script(["--matmul", "--attr-post-ops=sum:2+select:f32.3:3", "3x4:4x5"])
    trial = PrimitiveTrial(Computation(problem), "cpu")
    execute, results = trial.bind(trial.compile())
    execute()
    src, weights, dst, other, condition = map(trial.values, ("src", "wei", "dst", "post1", "post1.if"))
    np.testing.assert_array_equal(results["dst"], np.where(condition, src @ weights + 2 * dst, other))


def test_stochastic_rounding_reaches_a_result_with_computed_scales():
    options = "--matmul --dt=f8_e4m3 --attr-scales=dst:mx:e8m0:1x32 --attr-rounding-mode=,dst:stochastic 4x64:64x32"
    nearest, stochastic = (PrimitiveTrial(Computation(p), "cpu").reference() for _, p in Script(options.split()))
    np.testing.assert_array_equal(stochastic["dst.scale"], nearest["dst.scale"])
    np.testing.assert_allclose(stochastic["dst"], nearest["dst"], rtol=2**-3)
    assert (stochastic["dst"] != nearest["dst"]).any()
    assert " passed:2 " in bench(options)[1][-1]


def test_perf_fields():
    fields = "%driver% %idx% %dir% %cfg% %stag% %axis% %attr% %desc% %DESC% %Kops% %ibytes% %obytes% %Kiobytes%"
    options = f"--mode=S --perf-template={fields.replace(' ', '|')} --ip --dt=u8:s8:f32 --attr-post-ops=sum"
    code, (_, perf, _) = bench(f"{options} mb5ic20oc10")
    assert (code, perf) == (0, "ip|0|FWD_B|u8:s8:f32|any||--attr-post-ops=sum|mb5ic20oc10|5,20,10|2|540|200|0.74")


def test_a_result_that_changes_between_runs_fails(monkeypatch):
    call, counter = tw.Program.__call__, itertools.count()

    def unsteady(program, *arrays, out=None):
        result = call(program, *arrays, out=out)
        if out is not None:
            np.asarray(out)[0, 0] = next(counter)
        return result

    monkeypatch.setattr(tw.Program, "__call__", unsteady)
    assert bench("--mode=B --eltwise 4x4")[1][0].startswith("0:FAILED (two runs differ)")


def test_a_crash_fails_one_problem_and_the_run_goes_on(monkeypatch):
    plant(monkeypatch, lambda result: result if result.shape[0] > 4 else 1 / 0)
    code, lines = bench("--eltwise 4x4 5x5")
    assert (code, lines[0].split()[:2], lines[1].split()[0]) == (1, ["0:FAILED", "(ZeroDivisionError:"], "1:PASSED")


@pytest.mark.parametrize("mode", ["P --max-ms-per-prb=1", "P --fix-times-per-prb=2", "F", "S"])
def test_timing_modes_print_a_perf_line(mode):
    code, (_, perf, _) = bench(f"--mode={mode} --matmul 10x20:20x50_nsmall")
    kind, engine, _, name, line, *numbers = perf.split(",")
    operations, _, best, best_rate, mean, _ = map(float, numbers)
    assert (code, kind, engine, name, line) == (0, "perf", "cpu", "small", "--matmul 10x20:20x50_nsmall")
    assert operations == 2e-5
    assert 0 < best <= mean
    assert best_rate == pytest.approx(operations / best * 1e3, rel=1e-4)


@pytest.mark.parametrize(
    "got, expected, exact, dtype, relative, wrong",
    [
        (np.nan, np.nan, np.nan, "f32", 0, False),
        (np.nan, 1, 1, "f32", EPSILON, True),
        (1, np.nan, np.nan, "f32", EPSILON, True),
        (1e38, np.inf, np.inf, "bf16", EPSILON, True),
        (1 + EPSILON, 1, 1, "f32", 0, True),
        (1 + EPSILON, 1, 1, "f32", EPSILON, False),
        (1 + 2 * EPSILON, 1, 1, "f32", EPSILON, True),
        (3, 2, 2.4999999, "s8", EPSILON, False),
        (3, 2, 2.49, "s8", EPSILON, True),
        (3, 2, 2.5, "s8", 0, True),
    ],
)
def test_comparison(got, expected, exact, dtype, relative, wrong):
    got, expected, exact = np.array([[got], [expected], [exact]], np.float64)
    assert mismatches(got, expected, dtype, Tolerance(relative), lambda: exact).item() == wrong
