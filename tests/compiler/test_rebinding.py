"""A call with new sizes is bound in native code, and must come out as if it had been the first."""

import copy
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, integers, refused, threads
from tilewright.compiler.call.binding import Binder

LAYERS, ROOM, WIDTH = 6, 400, 48


def layers(x, position, caches):
    """Exact on `integers`. Its scratch memory grows with the position."""
    end = position + x.shape[0]
    for number in range(LAYERS):
        caches[number, position:end] = tw.eltwise(x @ integers(WIDTH, WIDTH, seed=number), "clip", -2, 2)
        past = caches[number, :end]
        x = tw.eltwise(tw.eltwise(x @ past.T, "clip", -1, 1) @ past, "clip", -3, 3)
    return x


def layers_in_numpy(x, position, caches):
    end = position + len(x)
    for number in range(LAYERS):
        caches[number, position:end] = (x @ integers(WIDTH, WIDTH, seed=number)).clip(-2, 2)
        x = ((x @ caches[number, :end].T).clip(-1, 1) @ caches[number, :end]).clip(-3, 3)
    return x


@pytest.fixture(scope="module")
def program():
    return tw.compile(layers, f32("tokens", WIDTH), 0, f32(LAYERS, ROOM, WIDTH))


def test_any_order_of_sizes_gives_the_right_results(program):
    rng, caches = np.random.default_rng(0), integers(LAYERS, ROOM, WIDTH)
    expected_caches, position = caches.copy(), 0
    for step in range(120):
        count = rng.choice([0, 1, 1, 1, 1, 2, 7, 90])
        position = position + 1 if rng.random() < 0.8 and position + count < ROOM else rng.integers(ROOM - count)
        x = integers(count, WIDTH, seed=step)
        with threads(1 + step // 20 % 2):
            assert_same(program(x, int(position), caches), layers_in_numpy(x, position, expected_caches))
    assert_same(caches, expected_caches)


def test_a_new_position_is_still_checked(program):
    caches, x = np.zeros((LAYERS, ROOM, WIDTH), np.float32), integers(1, WIDTH)
    for position in range(ROOM - 10, ROOM):
        program(x * 0, position, caches)
    for position in ROOM, -1:
        with refused("slice: "):
            program(x, position, caches)
    assert not caches.any()


def test_new_sizes_need_no_binding_in_python(program, monkeypatch):
    caches = integers(LAYERS, ROOM, WIDTH)
    program(integers(2, WIDTH), 0, caches)
    monkeypatch.setattr(Binder, "bind", None)
    for count, position in (1, 200), (1, 201), (33, 7), (0, 3):
        x, expected_caches = integers(count, WIDTH), caches.copy()
        assert_same(program(x, position, caches), layers_in_numpy(x, position, expected_caches))


def test_a_written_input_whose_rows_overlap_is_refused_at_new_sizes_too():
    def doubled(x):
        x *= 2
        return x

    program = tw.compile(doubled, f32("m", "n"))
    program(integers(3, 4))
    with refused("program: x: expected strides that give each element a place"):
        program(np.lib.stride_tricks.as_strided(integers(20), (4, 5), (8, 4)))


def test_a_copy_of_a_memory_that_has_been_an_operand_is_its_own():
    program, first = tw.compile(lambda x: x + 1, f32(4)), tw.Memory(f32(4))
    program(first), program(first)
    (second := copy.deepcopy(first)).assign(integers(4))
    assert_same(program(second), integers(4) + 1)


def test_a_repeat_without_work_is_bound_at_once():
    weights = [integers(1, 1, 2, 1, 2)] * 2
    program = tw.compile(lambda x: tw.rnn(x, "vanilla", *weights)[0], f32("steps", "batch", 2))
    assert program(np.zeros((1 << 36, 0, 2), np.float32)).shape == (1 << 36, 0, 2)


def test_an_unpickled_array_is_as_quick_as_any_and_a_swapped_one_as_right(monkeypatch):
    program, x = tw.compile(lambda x: x + 1, f32("n")), integers(5)
    program(x)
    assert_same(program(x.astype(">f4")), x + 1)
    program(x)
    monkeypatch.setattr(Binder, "bind", None)
    assert_same(program(pickle.loads(pickle.dumps(x[:3]))), x[:3] + 1)
