"""The GPU engine on a GPU, with torch's tensors. `make gpu` runs these."""

import pickle
import signal
import threading

import numpy as np
import pytest

import tilewright as tw
from tests.support import DATA, in_new_process, refused, required, run_python, unavailable
from tilewright.bench.runner import Status, run
from tilewright.bench.script import Script

pytestmark = pytest.mark.gpu
COMMANDS = (DATA / "gpu_problems.txt").read_text().split("\n\n")[1:]
PROBLEMS = [problem for command in COMMANDS for _, problem in Script(["--engine=gpu", *command.split()])]


@pytest.fixture(autouse=True)
def torch():
    torch = required("torch")
    if not torch.cuda.is_available():
        unavailable("there is no GPU")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def whole(torch):
    """Small whole numbers, whose sums and products are exact."""
    return lambda *shape, dtype=torch.float32: torch.randint(-4, 5, shape, device="cuda").to(dtype)


def assert_near(got, expected, tolerance):
    assert (got.double() - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("problem", PROBLEMS, ids=[problem.line for problem in PROBLEMS])
def test_problem(problem):
    result = run(problem)
    assert result.status is Status.PASSED, result


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("bfloat16", 2e-2), ("float16", 3e-3)])
@pytest.mark.parametrize(
    "heads, shared, queries, keys, size, masking",
    [
        (4, 4, 300, 300, 64, "none"),
        (8, 2, 1000, 1000, 128, "causal"),
        (8, 1, 3, 3000, 80, "bottom_right"),
        (2, 2, 130, 77, 256, "boolean"),
        (2, 1, 70, 200, 32, "added"),
        (2, 2, 65, 70, 5, "bottom_right"),
    ],
)
def test_attention_and_its_gradients(dtype, tolerance, heads, shared, queries, keys, size, masking, torch):
    shapes = (2, heads, queries, size), (2, shared, keys, size), (2, shared, keys, size), (2, heads, queries, size)
    *operands, diff = (torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes)
    noise = torch.randn(queries, keys, device="cuda")
    mask = {"boolean": noise > -1, "added": noise}.get(masking)
    causal = {"causal": True, "bottom_right": masking}.get(masking, False)
    result, backward = tw.vjp(lambda *qkv: tw.attention(*qkv, mask=mask, causal=causal), *operands)

    if causal:
        mask = torch.ones_like(noise, dtype=torch.bool).tril(keys - queries)
    wide = [x.double().requires_grad_() for x in operands]
    mask = mask.double() if masking == "added" else mask
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
    for got, right in zip((result, *backward(diff)), (expected, *torch.autograd.grad(expected, wide, diff.double()))):
        assert_near(got, right, tolerance)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("queries, keys, size", [(300, 300, 128), (130, 200, 64), (1, 3000, 64)])
def test_attention_under_padding(dtype, tolerance, queries, keys, size, torch):
    """The last keys hold garbage under -inf, and the first have a finite mask that swallows whole rows."""
    shapes = (2, 4, queries, size), (2, 2, keys, size), (2, 2, keys, size), (2, 4, queries, size)
    *operands, diff = (torch.randn(shape, device="cuda").to(getattr(torch, dtype)) for shape in shapes)
    mask = torch.zeros(2, 1, 1, keys, device="cuda")
    mask[0, ..., : keys - queries + 20], mask[..., -37:] = -1e30, -torch.inf
    query, key, value = wide = [x.double().requires_grad_() for x in operands]
    scores = query @ key.repeat_interleave(2, 1).mT / size**0.5 + mask
    sees = torch.ones(queries, keys, dtype=torch.bool, device="cuda").tril(keys - queries)
    expected = scores.masked_fill(~sees, -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)

    operands[1][:, :, -37:], operands[2][:, :, -37:-9], operands[2][:, :, -9:] = torch.nan, torch.inf, torch.nan
    result, backward = tw.vjp(lambda *qkv: tw.attention(*qkv, mask=mask, causal="bottom_right"), *operands)
    for got, right in zip((result, *backward(diff)), (expected, *torch.autograd.grad(expected, wide, diff.double()))):
        assert_near(got, right, tolerance)


@pytest.mark.parametrize("size", [64, 128])
def test_an_infinite_value_reaches_the_queries_that_see_it(size, torch):
    query, key, value = torch.randn(3, 1, 2, 300, size, device="cuda").bfloat16()
    expected = tw.attention(query, key, value, causal=True).double()
    value[..., 100, 3], value[..., 200, 3] = torch.inf, -torch.inf
    expected[..., 100:, 3], expected[..., 200:, 3] = torch.inf, torch.nan
    got = tw.attention(query, key, value, causal=True).double()
    torch.testing.assert_close(got, expected, rtol=0, atol=3e-2, equal_nan=True)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("rows", [3, 100])
def test_four_bit_weights_times_infinities_and_outliers(symmetric, rows, torch):
    x, w = torch.randn(rows, 4096, device="cuda").bfloat16(), torch.randn(4096, 4096, device="cuda")
    x[0, 5], x[1, 900] = torch.inf, 1e12
    packed = tw.quantize(w.T, "u4", group=(128, 1), symmetric=symmetric)
    expected = x.double() @ tw.dequantize(packed).double()
    for function in (
        tw.compile(lambda x: tw.matmul(x, packed, dtype="f32"), x),
        lambda x: tw.matmul(x, packed, dtype="f32"),
    ):
        torch.testing.assert_close(function(x).double(), expected, rtol=1e-4, atol=1e-2, equal_nan=True)


def test_a_product_that_uses_tma(torch, whole):
    a, b = whole(4096, 1024, dtype=torch.bfloat16), whole(1024, 4096, dtype=torch.bfloat16)
    assert torch.equal(tw.matmul(a, b), (a.float() @ b.float()).bfloat16())


@pytest.mark.large
def test_more_than_two_to_the_31_elements(torch, whole):
    x = torch.randint(-4, 5, (66000, 32768), dtype=torch.int8, device="cuda")
    assert x.numel() > 2**31
    assert torch.equal(tw.relu(x), x.clamp(min=0))
    assert torch.equal(tw.reduce(x, "sum", 1, dtype="s32"), x.sum(1, dtype=torch.int32))
    weights = whole(32768, 16, dtype=torch.int8)
    assert torch.equal(tw.matmul(x, weights)[-500:].float(), x[-500:].float() @ weights.float())


def test_results_lie_where_the_data_does_and_like_it(torch, whole):
    x, w = whole(2, 8, 9, 9).contiguous(memory_format=torch.channels_last), whole(4, 8, 3, 3)
    y = tw.conv(x, w)
    assert y.device == x.device and y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(y.double(), torch.nn.functional.conv2d(x.double(), w.double()))


def test_f32_means_f32_unless_fpmath_allows_tf32(torch):
    a, b = torch.randn(2, 256, 256, device="cuda")
    expected = a.double() @ b.double()
    assert_near(tw.matmul(a, b), expected, 1e-6)
    assert 1e-5 < (tw.matmul(a, b, fpmath="tf32") - expected).abs().max() / expected.abs().max() < 2e-3


def test_a_call_keeps_to_the_current_stream_and_waits_for_nothing(torch, whole):
    x, w, stream = whole(64, 64), whole(64, 64), torch.cuda.Stream()
    program = tw.compile(lambda x, gain: tw.softmax(x @ w * gain), x, 1.0)
    expected = program(x + 1, 0.5), tw.binary(x + 1, np.float32(3), "mul")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        x += 1
        got = program(x, 0.5), tw.binary(x, np.float32(3), "mul")
        assert not stream.query()
    stream.synchronize()
    assert all(map(torch.equal, got, expected))


def test_a_program_can_be_captured_in_a_graph(torch, whole):
    table, w, indices = whole(50, 32), whole(32, 48), torch.arange(20, device="cuda")
    program = tw.compile(lambda indices: tw.relu(tw.gather(table, indices) @ w), indices)
    program(indices)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = program(indices)
    for start in 7, 30:
        indices += start - indices[0]
        graph.replay()
        assert torch.equal(y, (table[start : start + 20] @ w).relu())


def test_a_graph_can_capture_a_sort_but_not_a_branch(torch, whole):
    x = whole(3, 500)
    ordering = tw.compile(np.sort, x)
    branching = tw.compile(lambda x: tw.cond(x[0, 0] > 0, lambda: x + 1, lambda: -x), x)
    ordering(x), branching(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ordering(x)
        with pytest.raises(tw.Unsupported, match="a CUDA graph cannot capture a branch"):
            branching(x)
    x.copy_(whole(3, 500))
    graph.replay()
    assert torch.equal(y, x.sort().values)


def replay_with_an_index_out_of_range():
    import torch

    table, indices = torch.ones(10, 4, device="cuda"), torch.tensor([1, 2, 3], device="cuda")
    tw.gather(table, indices)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tw.gather(table, indices)
    for last in 9, 100:
        indices[2] = last
        graph.replay()
        torch.cuda.synchronize()
        print("replayed", last)


def test_a_check_that_fails_in_a_replay_stops_the_device():
    with pytest.raises(
        AssertionError, match=r"(?s)replayed 9\n.*tilewright: gather: indices.*device-side assert"
    ) as error:
        in_new_process(replay_with_an_index_out_of_range)
    assert "replayed 100" not in str(error.value)


def test_ctrl_c_stops_an_endless_loop():
    program = tw.compile(lambda n: tw.while_loop(lambda i: i != n, lambda i: i + 2, 0), 0, engine="cuda")
    assert program(6) == 6
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        program(7)
    assert program(8) == 8


def test_run_time_dimensions_and_writes_in_place(torch, whole):
    def step(cache, x, position):
        cache[position : position + x.shape[0]] = x
        return tw.reduce(cache[: position + x.shape[0]], "sum", 0)

    program = tw.compile(step, tw.Desc((99, 48), "f32"), tw.Desc(("n", 48), "f32"), 0, engine="cuda")
    cache, x = whole(99, 48), whole(60, 48)
    for start, stop in [(0, 33), (33, 34), (34, 60)]:
        assert torch.equal(program(cache, x[start:stop], start), x[:stop].sum(0))


def test_direct_calls_that_order_and_draw(torch, whole):
    x, seed = whole(300, 4, dtype=torch.bfloat16), torch.tensor(7, device="cuda")
    for function in (
        lambda x, _: tw.top_k(x, 20, 0)[1],
        lambda x, _: tw.non_max_suppression(x, x[:, 0], 0.4, score_threshold=-2),
        lambda x, _: tw.vjp(lambda x: tw.cond(x[0, 0] > 9, lambda: x, lambda: np.sort(x, 0)), x)[1](x)[0],
        lambda _, seed: tw.random_uniform((50, 3), seed),
    ):
        got = function(x, seed)
        assert got.is_cuda and torch.equal(got.cpu(), function(x.cpu(), seed.cpu()))


def test_out_may_overlap_an_input_or_be_unaligned(torch, whole):
    flat = whole(1001)
    expected = flat[:-1].relu()
    assert tw.relu(flat[:-1], out=flat[1:]).data_ptr() == flat[1:].data_ptr()
    assert torch.equal(flat[1:], expected)


def test_writes_are_counted_or_refused_as_torch_would(torch, whole):
    x, out = whole(4, 4), whole(4, 4)
    for count in range(0, 6, 2):
        assert out._version == count
        tw.relu(x, out=out)
        tw.relu(x, out=tw.Memory(tw.Desc((4, 4), "f32", "aB2b"), out))
    with pytest.raises(tw.InvalidArgument, match="out: expected a tensor that can be written"):
        tw.relu(x, out=out.requires_grad_())
    assert tw.relu(x)._version == x._version == 0
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 4, device="cuda")
    with pytest.raises(tw.InvalidArgument, match="cannot read this FakeTensor"):
        tw.relu(fake)


def test_reorder_moves_data_between_engines(torch):
    x = np.arange(120, dtype=np.float32).reshape(2, 20, 3)[:, ::-1]
    there = tw.reorder(x, engine="cuda")
    assert there.is_cuda and np.array_equal(tw.reorder(there, engine="cpu").numpy(), x)
    blocked = tw.reorder(x, tw.Desc(x.shape, "bf16", "aBc16b"), engine="cuda")
    assert blocked.buffer.is_cuda and np.array_equal(np.asarray(blocked), x)
    assert np.array_equal(tw.reorder(blocked, out=np.empty(x.shape, np.float32)), x)


@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_are_quantized_and_packed_on_the_gpu(symmetric, torch):
    x, w = torch.randn(5, 512, device="cuda").bfloat16(), torch.randn(512, 96, device="cuda")
    packed = tw.quantize(w, "u4", group=(16, 1), symmetric=symmetric)
    on_host = tw.quantize(w.cpu(), "u4", group=(16, 1), symmetric=symmetric)
    assert torch.equal(tw.dequantize(packed).cpu(), tw.dequantize(on_host))
    program = tw.compile(lambda x: x @ packed, x)
    assert_near(program(x), x.double() @ tw.dequantize(packed).double(), 1e-2)
    assert torch.equal(pickle.loads(pickle.dumps(program))(x), program(x))


@pytest.mark.parametrize("weights, tolerance", [("f32", 1e-4), ("int4", 5e-2)])
def test_the_language_model_decodes_as_on_the_cpu(weights, tolerance):
    import llama

    from tests.docs.test_llama import CONFIG, CONTEXT, TOKENS, tensors

    model = llama.Llama(CONFIG, tensors(), llama.PRECISIONS[weights], CONTEXT)
    there, here = llama.Decoder(model.compile("cuda"), "cuda"), llama.Decoder(model.compile())
    for tokens in TOKENS[:70], TOKENS[70:71], TOKENS[71:72]:
        expected = here.feed(tokens)
        np.testing.assert_allclose(there.feed(tokens), expected, 0, tolerance * abs(expected).max())


def test_a_graph_with_constants(torch, whole):
    tensor, op = tw.graph.LogicalTensor, tw.graph.Op
    operands = [tensor(0, "f32", (9, 32)), tensor(1, "f32", (32, 20), property="constant")]
    ops = [op("MatMul", operands, [tensor(2, "f32")]), op("ReLU", [tensor(2, "f32")], [tensor(3, "f32")])]
    x, w = whole(9, 32), whole(32, 20)
    assert torch.equal(tw.graph.Graph(ops, engine="cuda").compile()(x, w), (x @ w).relu())


def test_winograd(torch):
    x, w = torch.randn(3, 64, 30, 27, device="cuda"), torch.randn(48, 64, 3, 3, device="cuda")
    program = tw.compile(lambda x: tw.conv(x, w, padding=1, algorithm="winograd"), x)
    assert "Winograd F(" in program.explain()
    assert_near(program(x), torch.nn.functional.conv2d(x.double(), w.double(), padding=1), 2e-5)


def test_schedules_are_tuned_once(torch, whole, monkeypatch):
    from tilewright.gpu import tuning

    a, b = whole(500, 256, dtype=torch.bfloat16), whole(256, 700, dtype=torch.bfloat16)
    assert torch.equal(tw.compile(tw.matmul, a, b, tune=True)(a, b), (a.float() @ b.float()).bfloat16())
    monkeypatch.delattr(tuning, "_fastest")
    program = tw.compile(tw.matmul, a, b, tune=True)
    assert "mma" in program.kernels[0].asm() and "contract" in program.profile(a, b)


def test_errors_name_their_cause(torch, whole):
    x = whole(4, 4)
    with refused("matmul: weights: expected data on cuda:0, where the rest is computed, got it on cpu"):
        tw.matmul(x, x.cpu())
    with refused("program: src: expected data on cpu, where the rest is computed, got it on cuda:0"):
        tw.compile(lambda src: -src, x.cpu())(x)
    with refused("compile: engine: expected one of the"):
        tw.compile(tw.relu, x, engine="cuda:99")
    with refused("gather: indices"):
        tw.gather(x, torch.tensor([4], device="cuda"))
    with pytest.raises(tw.OutOfMemory, match="too little device memory for 4,398,046,511,104 more bytes"):
        tw.relu(x[:1, :1].expand(1 << 20, 1 << 20))
    assert torch.equal(tw.relu(x), x.relu())


def test_importing_and_listing_do_not_start_cuda():
    code = "import torch, tilewright.gpu.device as d; print(d.listed()[0][:6], torch.cuda.is_initialized())"
    assert run_python(code) == "cuda:0 False"


def test_the_torch_backend_trains_on_the_gpu(torch):
    from tilewright.torch import backend, record

    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Flatten(), nn.Linear(576, 5)).cuda()
    x, found = torch.randn(4, 3, 8, 8, device="cuda"), []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), record() as report:
        for module in torch.compile(model, backend=backend), model:
            result = module(x)
            found.append([result, *torch.autograd.grad(result.square().sum(), [model[0].weight, model[4].weight])])
    for got, expected in zip(*found):
        assert_near(got, expected, 1e-4)
    assert report.programs


def test_the_verbose_log_names_the_engine():
    code = "import torch, tilewright as tw; tw.relu(torch.ones(3, 5, device='cuda'))"
    assert ",exec,gpu" in run_python(code, ONEDNN_VERBOSE="1")
