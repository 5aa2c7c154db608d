"""Memory and other libraries' arrays, as operands."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, integers, peak_bytes, refused, run_python


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(params=["numpy", "torch", "dlpack", "memory"])
def wrap(request):
    """From an array to another kind of operand with the same bytes."""
    if request.param == "torch":
        return request.getfixturevalue("torch").from_numpy
    return {"numpy": np.asarray, "dlpack": Producer, "memory": lambda x: tw.Memory(f32(*x.shape), x)}[request.param]


def test_spellings_of_a_type(torch):
    assert {tw.Desc((), t).dtype for t in ("f32", "float32", np.float32, np.dtype("f4"), torch.float32)} == {"f32"}
    assert [tw.Desc((6,), t).nbytes for t in ("u8", "f16", "s4", "s64")] == [6, 12, 3, 48]


def test_a_blocked_layout_lies_as_its_tag_says():
    x = integers(2, 5, 3) + 5
    blocked = tw.reorder(x, f32(2, 5, 3, layout="aBc4b"))
    padded = np.pad(x, [(0, 0), (0, 3), (0, 0)])
    assert_same(blocked.buffer.view(np.float32), padded.reshape(2, 2, 4, 3).transpose(0, 1, 3, 2).ravel())
    assert_same(blocked, x)
    assert_same(tw.reorder(blocked, f32(2, 5, 3)), x)
    assert_same(pickle.loads(pickle.dumps(blocked)), x)


def test_memory_is_zeroed_or_lies_in_the_buffer_that_it_is_given():
    assert_same(tw.Memory(f32(3, 5, layout="aB4b")), np.zeros((3, 5), np.float32))
    buffer = bytearray(24)
    tw.reorder(integers(2, 3), out=tw.Memory(f32(2, 3, layout="ba"), buffer))
    assert buffer == integers(2, 3).T.tobytes()


def test_a_program_takes_and_slices_blocked_memory():
    x = integers(3, 10)
    program = tw.compile(lambda x: x[1:, 3:] + x.reshape(30)[:7], f32(3, 10, layout="aB4b"))
    assert_same(program(tw.reorder(x, program.inputs[0])), x[1:, 3:] + x[0, :7])


def test_operands_are_not_copied(wrap):
    x, out = integers(500, 500), np.empty((500, 500), np.float32)
    src, dst = wrap(x), wrap(out)
    for run in (tw.relu, tw.compile(tw.relu, src)):
        out[...] = np.nan
        assert run(src, out=dst) is dst
        assert_same(out, np.maximum(x, 0))
        assert peak_bytes(lambda run=run: run(src, out=dst)) < x.nbytes // 20


def test_an_input_of_any_kind_is_written_in_place(wrap):
    x = integers(4, 5)
    operand = wrap(x)
    assert tw.compile(lambda x: tw.binary(x, 1, "add", out=x), operand)(operand) is operand
    assert_same(x, integers(4, 5) + 1)


def test_a_constant_of_any_kind(wrap):
    x, w = integers(3, 4), integers(4, 5)
    assert_same(tw.compile(lambda x: tw.matmul(x, wrap(w)), x)(x), x @ w)


def test_a_dlpack_producer_gives_numpy():
    result = tw.relu(Producer(integers(4, 6)[:, ::2]))
    assert type(result) is np.ndarray
    assert_same(result, np.maximum(integers(4, 6)[:, ::2], 0))


def test_operands_of_any_kind_have_gradients_and_a_score_function(wrap):
    for seed in range(3):  # new data, in objects that may lie where the last ones did
        x, diff = integers(4, 6, seed=seed), integers(4, 6, seed=seed + 3)
        [gradient] = tw.backward.relu(wrap(diff), wrap(x))
        assert_same(gradient, diff * (x > 0))
    assert_same(tw.backward.inner_product_bias(wrap(diff)), diff.sum(0))
    assert_same(
        tw.attention(wrap(x), wrap(x), wrap(diff), score=lambda scores: scores * 0), np.tile(diff.mean(0), (4, 1))
    )


def test_torch_in_torch_out_and_laid_out_like_src(torch):
    x = torch.from_numpy(integers(2, 3, 6, 6)).contiguous(memory_format=torch.channels_last)
    w = torch.nn.Parameter(torch.from_numpy(integers(4, 3, 3, 3)))
    program = tw.compile(tw.conv, x, w)
    assert type(program(x.numpy(), w.detach().numpy())) is np.ndarray
    for result in (tw.conv(x, w), program(x, w)):
        assert torch.equal(result, torch.nn.functional.conv2d(x, w))
        assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["float32", "float64", "float16", "bfloat16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 5)])
def test_torch_types_come_back_as_they_went(name, shape, torch):
    x = torch.from_numpy(np.asarray(abs(integers(*shape)))).to(getattr(torch, name))
    torch.testing.assert_close(tw.reorder(x), x, rtol=0, atol=0)


def test_a_lazily_negated_tensor_is_read_and_never_written(torch):
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert tw.relu(x).tolist() == [0, 4]
    with refused("eltwise: out"):
        tw.relu(torch.ones(2), out=x)


def test_tensors_that_cannot_be_read(torch):
    with pytest.raises(tw.Unsupported, match="eltwise: src: expected data on the CPU"):
        tw.relu(torch.empty(3, device="meta"))
    for tensor in (torch.eye(3).to_sparse(), torch.ones(3, dtype=torch.complex64)):
        with refused("eltwise: src"):
            tw.relu(tensor)


def test_a_mapped_file_is_an_operand(tmp_path):
    np.save(tmp_path / "weights.npy", integers(5, 7))
    result = tw.matmul(integers(3, 5), np.load(tmp_path / "weights.npy", mmap_mode="r"))
    assert_same(result, integers(3, 5) @ integers(5, 7))


def test_a_desc_with_run_time_sizes_equals_its_like_in_another_process():
    [n] = f32("n").shape
    hash(desc := f32(n, (n + 1) // 2 // 3))
    code = f"""
import pickle, tilewright as tw
[n] = tw.Desc(["n"], "f32").shape
assert pickle.loads({pickle.dumps(desc)}) in {{tw.Desc((n, (n + 1) // 2 // 3), "f32")}}
print("found")
"""
    assert run_python(code, PYTHONHASHSEED="7").strip() == "found"
