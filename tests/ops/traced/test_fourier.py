import pickle

import numpy as np
import pytest
from numpy.fft import fft, ifft, irfft, rfft

import tilewright as tw
from tests.support import f32, reference, threads
from tilewright.primitives.fourier.methods import working_length


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def in_parts(function):
    """With the real and imaginary part of each result of `function`."""
    return lambda *inputs: [part for z in function(*inputs) for part in (z.real, z.imag)]


def assert_like_numpy(function, *inputs, program=None):
    """A transform's error is spread over its terms, so it is measured against the whole result."""
    program = program or tw.compile(in_parts(function), *inputs)
    got, wide = program(*inputs), (x.astype(np.float64) if isinstance(x, np.ndarray) else x for x in inputs)
    for real, imag, typed, exact in zip(got[::2], got[1::2], function(*inputs), function(*wide), strict=True):
        assert (real.shape, real.dtype) == (imag.shape, imag.dtype) == (typed.shape, typed.real.dtype)
        error = np.linalg.norm(real + 1j * imag.astype(float) - exact)
        assert error <= 6 * np.finfo(inputs[0].dtype).eps * np.linalg.norm(exact)


def spectrum(x):
    return [rfft(x)]


def test_one_program_transforms_any_length():
    program = tw.compile(in_parts(spectrum), tw.Desc(("rows", "n"), "f64"))
    for n in [*range(1, 130), 400, 1009, 4096, 44_100, 100_003]:
        assert_like_numpy(spectrum, normal(n % 35 if n < 5000 else 2, n, dtype=float), program=program)
    with pytest.raises(tw.InvalidArgument, match="length: expected from 1"):
        program(normal(2, 0, dtype=float))


@pytest.mark.parametrize("lengths", [(400, 3600), (101, 1009)])
def test_a_longer_signal_runs_the_same_code(lengths):
    programs = [tw.compile(in_parts(spectrum), f32(33, n)) for n in lengths]
    for program, n in zip(programs, lengths):
        assert_like_numpy(spectrum, normal(33, n), program=program)
    assert programs[0].kernels[-1]._codes == programs[1].kernels[-1]._codes


def test_the_working_length_has_small_factors_and_little_padding():
    for n in [*range(1, 3000), 3**19, 1 << 31, (1 << 31) - 1]:
        assert 210**40 % (working := working_length(n)) == 0
        assert working == n if 210**40 % n == 0 else 2 * n - 1 <= working <= 2.5 * n


def settings(x, n):
    return [irfft(x[..., ::-1], n, axis=0, norm="ortho")]


def test_lengths_axes_and_norms():
    declared = f32("a", "b", 5), 4
    for engine in (None, "reference"):
        program = pickle.loads(pickle.dumps(tw.compile(in_parts(settings), *declared, engine=engine)))
        for shape, n in [((6, 3), 6), ((6, 20), 13), ((9, 1), 2), ((3, 0), 1)]:
            assert_like_numpy(settings, normal(*shape, 5), n, program=program)


def test_arithmetic_on_spectra():
    def function(x, w):
        z, turn = rfft(x), np.exp(1j * np.arange(4))
        y = (w * z - z.conj()[::-1] / (z + 2j) + w) * 0.5
        y[:, 1:] *= z[0, 1:]
        y.imag += 1
        return y, np.multiply(w, 1 - z).T, turn * -z / 3, abs(z), np.abs(1 / z), np.angle(z, deg=True), np.angle(w)

    inputs = normal(3, 6), normal(4)
    assert_like_numpy(function, *inputs, program=tw.compile(in_parts(function), *inputs, engine="reference"))


def test_a_window_and_the_magnitude_join_the_transform():
    def spectrogram(x, window):
        return abs(rfft(window * np.lib.stride_tricks.sliding_window_view(x, 40)[::16]))

    x, window = normal(300), normal(40)
    program = tw.compile(spectrogram, x, window)
    np.testing.assert_allclose(program(x, window), spectrogram(x, window), atol=1e-5)
    assert len(program.kernels) == 1


def test_a_window_is_read_where_the_function_reads_it():
    def function(x):
        window = x[:1] + 1
        frames = x * window
        window += 1
        return [rfft(frames) * window[:, :201]]

    assert_like_numpy(function, normal(33, 400))


def test_types_and_several_axes():
    def function(x, whole):
        z = np.fft.fftshift(np.fft.fft2(x))
        back = np.fft.irfftn(np.fft.ifftshift(z, 0), (2, -1), (0, 2))
        return z, back, np.fft.rfft2(whole, (4, 4)), irfft(x), fft(whole > 0), ifft(z, norm="forward")

    inputs = normal(2, 3, 5), np.arange(6, dtype=np.int8).reshape(2, 3)
    assert_like_numpy(function, *inputs, program=tw.compile(in_parts(function), *inputs, engine="reference"))


def test_a_row_depends_on_no_other_row_nor_on_the_threads():
    x, program = normal(33, 400), tw.compile(in_parts(spectrum), f32(33, 400))
    with threads(1):
        clean = np.array(program(x))
    x[5, 7], x[20] = np.nan, np.inf
    with threads(3):
        dirty = np.array(program(x))
    assert np.isnan(dirty[0, 5]).all()
    assert np.delete(dirty == clean, [5, 20], 1).all()


def test_division_by_huge_tiny_and_infinite_numbers():
    def function(x):
        z = fft(x).ravel()
        return z / np.inf, z / np.array([np.inf, complex(1, -np.inf), 1e300 - 2e300j, 3e-300 + 1e-300j]), 2 / z

    x = normal(4, dtype=float)
    np.testing.assert_allclose(tw.compile(in_parts(function), x, engine="reference")(x), in_parts(function)(x), 1e-12)


def test_the_gradient_is_the_adjoint():
    def linear(x):
        return irfft(rfft(x, 6, norm="ortho") * np.array([1 + 2j, 3, -1j, 2 - 1j]), 7)

    x, diff = normal(8, dtype=float), normal(7, dtype=float)
    [got] = reference(lambda x, diff: tw.vjp(linear, x)[1](diff), x, diff)
    np.testing.assert_allclose(got, linear(np.eye(8)) @ diff, atol=1e-14)


@pytest.mark.parametrize(
    "function",
    [lambda z: z, np.exp, np.sort, rfft, tw.relu, lambda z: z**2, lambda z: z > 0, lambda z: z.max(), np.asarray],
)
def test_what_a_complex_value_cannot_do_is_refused(function):
    with pytest.raises(tw.Unsupported, match="traced complex value"):
        tw.compile(lambda x: function(rfft(x)), f32(8))


@pytest.mark.parametrize("bad", [{"n": 0}, {"n": 2.5}, {"axis": 1}, {"norm": "none"}])
def test_bad_arguments_are_named(bad):
    with pytest.raises(tw.InvalidArgument, match=f"numpy.fft.rfft: {min(bad)}: expected"):
        tw.compile(lambda x: abs(rfft(x, **bad)), f32(8))


@pytest.mark.parametrize("name", ["s", "axes"])
def test_one_number_is_no_sequence(name):
    with pytest.raises(tw.InvalidArgument, match=f"numpy.fft.fftn: {name}: expected a sequence"):
        tw.compile(lambda x: abs(np.fft.fftn(x, **{name: 1})), f32(8))
