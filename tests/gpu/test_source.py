"""The GPU engine without a GPU: its source runs in Triton's interpreter, and is compiled for an H100."""

import sys

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, channels_last, integers, numpy_type, reference, required, run_python, using_isa
from tests.unit.gpu.kernels import H100
from tilewright.gpu.code import Facts
from tilewright.gpu.launch import generator_for
from tilewright.kernels.steps import Steps
from tilewright.kernels.view import View

pytestmark = pytest.mark.further


def normal(*shape, dtype="f32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(numpy_type(dtype))


def whole(*shape, dtype):
    return abs(integers(*shape)).astype(numpy_type(dtype))


def with_gradients(function):
    def both(*arrays):
        result, backward = tw.vjp(function, *arrays)
        return result, *(gradient for gradient in backward(result) if gradient is not None)

    return both


def compressed(dtype, activations, group, **keywords):
    weights = tw.quantize(normal(1024, 24), dtype, group=(group, 1), **keywords)
    return lambda x: tw.matmul(x, weights, dtype="f32"), normal(5, 1024, dtype=activations)


def heads(count, tokens, size=32, dtype="bf16"):
    return normal(1, count, tokens, size, dtype=dtype)


def spoiled(array, *places):
    for place, number in places:
        array[place] = number
    return array


# Each gives the tolerance, as a share of the largest result, then a function and its operands.
PROGRAMS = {
    "matmul": lambda: (
        1e-2,
        lambda a, b: tw.gelu(a @ b),
        normal(2, 70, 136, dtype="bf16"),
        normal(72, 136, dtype="bf16").T,
    ),
    "long int8 sum": lambda: (0, tw.matmul, whole(20, 1100, dtype="u8"), whole(1100, 20, dtype="s8")),
    "s32 product": lambda: (0, tw.matmul, whole(20, 20, dtype="s32"), whole(20, 20, dtype="s32")),
    "f64 product of f32": lambda: (
        1e-14,
        lambda a, b: tw.reduce(a @ b, "mul", 1),
        normal(20, 20, dtype="f64"),
        normal(20, 20),
    ),
    "u4 weights": lambda: (1e-5, *compressed("u4", "bf16", 128, symmetric=False)),
    "u4 weights and an infinity": lambda: (
        1e-5,
        compressed("u4", "bf16", 128)[0],
        spoiled(normal(2, 1024, dtype="bf16"), ((0, 5), np.inf)),
    ),
    "s4 weights": lambda: (1e-5, *compressed("s4", "f16", 64)),
    "f4 weights": lambda: (1e-5, *compressed("f4_e2m1", "bf16", 32)),
    "groups of 16": lambda: (1e-5, *compressed("u4", "bf16", 16)),
    "conv and pool": lambda: (
        0,
        with_gradients(lambda x, w: tw.pool(tw.conv(x, w, padding=1), "max", 2)),
        channels_last(integers(2, 32, 8, 8)),
        integers(6, 32, 3, 3),
    ),
    "layer norm": lambda: (1e-5, with_gradients(tw.layer_norm), normal(70, 100), normal(100), normal(100)),
    "gather": lambda: (0, with_gradients(tw.gather), integers(9, 40), np.array([3, -1, 3, 0])),
    "causal attention": lambda: (
        2e-2,
        with_gradients(lambda *qkv: tw.attention(*qkv, causal=True)),
        heads(2, 300),
        heads(1, 300),
        -heads(1, 300),
    ),
    "masked garbage": lambda: (
        1e-5,
        with_gradients(lambda *qkv: tw.attention(*qkv, mask=np.float32([[-1e30] * 18 + [-np.inf] * 2]))),
        heads(1, 3, 16, "f32"),
        spoiled(heads(1, 20, 16, "f32"), (np.s_[..., 18:, :], np.nan)),
        spoiled(-heads(1, 20, 16, "f32"), (np.s_[..., 18:, :], np.inf)),
    ),
    "one query": lambda: (
        1e-5,
        tw.attention,
        heads(4, 1, 24, "f32"),
        heads(2, 600, 24, "f32"),
        heads(2, 600, 20, "f32"),
    ),
}


@pytest.fixture
def gpus():
    required("triton")
    gpus = required("tests.support.gpus")
    gpus.machine("interpreter").gpu.sources.clear()
    return gpus


def interpreted(gpus, name):
    """Checks its results, and returns the source of its kernels."""
    tolerance, function, *arrays = PROGRAMS[name]()
    expected = reference(function, *arrays)
    with using_isa("interpreter"):
        got = tw.compile(function, *arrays)(*arrays)
    for ours, right in zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]:
        ours, right = np.float64(ours), np.float64(right)
        np.testing.assert_allclose(ours, right, 0, tolerance * np.abs(right[np.isfinite(right)]).max())
    return list(gpus.machine("interpreter").gpu.sources)


def machine_code(sources, target):
    from tilewright.gpu import device

    assert all(device.compiled(source, target).metadata.shared <= target.shared_bytes for source in sources)
    return "".join(device.assembly(source, target) for source in sources)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_right_and_compiles_for_sm_90(name, gpus):
    assert ".target sm_90" in machine_code(interpreted(gpus, name), gpus.H100)


@pytest.mark.parametrize("name", ["matmul", "causal attention"])
def test_tma(name, gpus, monkeypatch):
    from tilewright.gpu import attention, attention_backward, contract

    for kind in contract.Gemm, attention.Forward, attention_backward.Backward:

        def schedules(self, usual=kind.schedules):
            return [usual(self)[0]._replace(block_m=64, warps=4, tma=True, persistent=3)]

        monkeypatch.setattr(kind, "schedules", schedules)
    code = machine_code(interpreted(gpus, name), gpus.H100)
    assert "cp.async.bulk.tensor" in code and "wgmma" in code


@pytest.mark.parametrize("name", ["matmul", "u4 weights"])
def test_it_compiles_for_amd(name, gpus, monkeypatch):
    target = gpus.Target("hip", "gfx942", warp_size=64, processors=304, shared_bytes=65536)
    monkeypatch.setattr(gpus.machine("interpreter").gpu, "target", target)
    assert "v_mfma" in machine_code(interpreted(gpus, name), target)


@pytest.mark.parametrize("fpmath", ["strict", "tf32"])
@pytest.mark.parametrize("layout", ["ab", "ba"])
def test_tf32_only_where_it_is_allowed(fpmath, layout, gpus):
    with using_isa("interpreter"):
        descs = [tw.Desc((64, 64), "f32", layout)] * 3
        tw.compile(lambda a, b, out: tw.matmul(a, b, fpmath=fpmath, out=out), *descs)
    [source] = gpus.machine("interpreter").gpu.sources
    assert ("'tf32'" in source.text) == (fpmath == "tf32")


def test_a_failed_check_writes_nothing(gpus):
    out = np.ones((1, 4), np.float32)
    with using_isa("interpreter"), pytest.raises(tw.InvalidArgument, match=r"^gather: indices"):
        tw.gather(integers(3, 4), np.array([3]), out=out)
    assert_same(out, np.ones_like(out))


def test_a_check_in_a_captured_graph_is_an_assertion(gpus, monkeypatch):
    from tilewright.gpu import device

    gpu, messages = gpus.machine("interpreter").gpu, []
    monkeypatch.setattr(gpu, "is_capturing", lambda: True)
    monkeypatch.setattr(gpu, "assert_zero", lambda _, message: messages.append(message))
    with using_isa("interpreter"):
        tw.gather(integers(3, 4), np.array([2]))
    [message] = messages
    assert message.startswith("gather: indices") and "__assertfail" in machine_code(
        [device.assertion(message)], gpus.H100
    )


def test_a_graph_cannot_capture_what_depends_on_the_data(gpus, monkeypatch):
    x = integers(4)
    with using_isa("interpreter"):
        program = tw.compile(lambda x: tw.cond(x[0] > 0, lambda: x + 1, lambda: -x), x)
    monkeypatch.setattr(gpus.machine("interpreter").gpu, "is_capturing", lambda: True)
    with pytest.raises(tw.Unsupported, match=r"^program: a CUDA graph cannot capture a branch"):
        program(x)


def serial_source(algorithm, length):
    s = Steps((), length)
    algorithm(s, s.row(View.new(tw.Desc((length,), "s64")).element(), 0), length)
    generator = generator_for(s.kernel(cycles=1), H100)
    return generator.code(generator.schedules()[0], Facts()).source


def lagging(s, row, length):
    current = s.variable(row[0])
    previous = s.variable(current)
    with s.loop(length) as i:
        row[i] = previous
        s.set(previous, current)
        s.set(current, current * 3)


def never_entered(s, row, length):
    for first in 0, 1:
        count = s.variable(first)
        with s.when(count.eq(0)), s.while_(count > 0):
            s.set(count, count - 1)
            with s.parallel(length) as i:
                row[i] = row[i] + count


def test_serial_kernels_avoid_the_faults_of_tritons_compiler(gpus):
    assert "-> (i64, i64)" in gpus.device.compiled(serial_source(lagging, 9), H100).asm["ttir"], "both are carried"
    assert machine_code([serial_source(never_entered, 9)], H100)


def test_a_serial_kernel_serves_other_sizes():
    assert serial_source(never_entered, 4096) == serial_source(never_entered, 50_001)


def test_the_assembler_gets_no_paired_additions(gpus):
    from tilewright.gpu.code import Source

    added = "tl.inline_asm_elementwise('add.s16x2 $0, $1, $2;', '=r,r,r', [tl.load(x), 6], tl.int32, True, 1)"
    code = machine_code([Source(f"def add(x):\n    tl.store(x, {added})\n", ("*i32",), (1,))], gpus.H100)
    assert "16x2" not in code and code.count("add.s16 ") == 2


def test_what_is_missing_is_named(torch, monkeypatch):
    x = integers(4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(tw.Unsupported, match=r"^compile: engine: expected a GPU for 'cuda', and torch \S+ finds none"):
        tw.compile(tw.relu, x, engine="cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for package in "triton", "torch":
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(tw.Unsupported, match=f'the GPU engine needs {package}: install .* extra "gpu"'):
            tw.compile(tw.relu, x, engine="cuda:1")


def test_importing_loads_neither_torch_nor_triton():
    assert run_python("import sys, tilewright.gpu.device; print({'torch', 'triton'} & {*sys.modules})") == "set()"
