"""Whole programs in the disk cache."""

import collections
import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_same, f32, in_new_process, integers, network, reference, refused, run_python, using_isa
from tilewright.cpu.codegen import jit
from tilewright.cpu.runtime import native
from tilewright.cpu.target import host
from tilewright.engine import block_file, disk_cache, fingerprints

X = integers(5, 600)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture
def weights(tmp_path):
    """Over a megabyte, so that it is known by its status."""
    np.save(path := tmp_path / "weights.npy", integers(600, 600))
    return path


def layer(path, key=""):
    """Whether it was made now. Its results must be those of the file as it is."""
    made = []

    def make():
        made.append(w := np.load(path))
        return tw.compile(lambda x: tw.relu(x @ w), f32("n", 600))

    assert_same(tw.cached(make, key, [path])(X), np.maximum(X @ np.load(path), 0))
    return bool(made)


def test_a_second_process_maps_the_program_and_imports_no_compiler(cache, weights):
    run_python(f"from tests.runtime.test_stored import layer; assert layer({str(weights)!r})")
    script = f"""if True:
        import sys, numpy as np, tilewright as tw
        program, x = tw.cached(lambda: 1 / 0, "", [{str(weights)!r}]), np.ones((9, 600), np.float32)
        with open("/proc/self/maps") as maps:
            print((program(x) == np.maximum(x @ np.load({str(weights)!r}), 0)).all(), ".program" in maps.read())
        heavy = "llvmlite.binding", "ml_dtypes", "tilewright.compiler.passes", "tilewright.cpu.gemm"
        print(*(name for name in sys.modules if name.startswith(heavy)))"""
    assert run_python(script) == "True True"
    [entry] = cache.glob("*.program")
    assert entry.stat().st_mode & 0o077 == 0


Pair = collections.namedtuple("Pair", "logits cache")


def stepped(images, position, state):
    state["cache"][position : position + images.shape[0]] = logits = network(images)
    return Pair(logits, state["cache"])


def test_a_stored_program_does_all_that_the_original_does(cache):
    def make():
        return tw.compile(stepped, f32("n", 3, "h", 9), 0, {"cache": f32(7, 10)})

    original, stored = tw.cached(make, ""), tw.cached(lambda: 1 / 0, "")
    x = integers(2, 3, 12, 9)
    nested = tw.compile(lambda x, state: stored(x, 3, state), x, {"cache": f32(7, 10)})
    for call in stored, pickle.loads(pickle.dumps(stored)), lambda x, _, state: nested(x, state):
        logits, written = result = call(x, 3, {"cache": np.zeros((7, 10), np.float32)})
        assert type(result) is Pair and not written[:3].any()
        assert_same(logits, reference(network, x)), assert_same(written[3:5], logits)
    with refused("slice: "):
        stored(x, 6, {"cache": written})
    assert (repr(stored), stored.explain()) == (repr(original), original.explain())
    assert len(stored.profile(x, 0, {"cache": written}).splitlines()) == len(stored.kernels) + 2


def test_a_stored_program_has_gradients(cache, weights):
    layer(weights)
    w, stored = np.load(weights), tw.cached(lambda: 1 / 0, "", [weights])
    assert_same(tw.vjp(stored, X)[1](X)[0], (X * (X @ w > 0)) @ w.T)


def overwritten_with_its_old_times(path):
    status = path.stat()
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(100).tobytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replaced(path):
    np.save(other := path.with_name("other.npy"), -np.load(path))
    other.replace(path)


def linked_elsewhere(path):
    np.save(other := path.with_name("other.npy"), -np.load(path))
    path.unlink(), path.symlink_to(other)


@pytest.mark.parametrize("change", [overwritten_with_its_old_times, replaced, linked_elsewhere])
def test_a_changed_file_is_noticed(change, cache, weights):
    assert [layer(weights), layer(weights)] == [True, False]
    change(weights)
    assert [layer(weights), layer(weights)] == [True, False]
    assert len([*cache.glob("*.program")]) == 1


def test_a_write_through_a_mapping_that_was_open_all_along_is_noticed(cache, weights):
    mapping = np.load(weights, mmap_mode="r+")
    mapping[0, 0] += 1
    assert [layer(weights), layer(weights)] == [True, False]
    mapping[0, 0] += 1
    assert layer(weights)


def test_a_file_that_changes_while_the_program_is_made_is_not_kept(cache, weights):
    def make():
        w = np.load(weights)
        overwritten_with_its_old_times(weights)
        return tw.compile(lambda x: x @ w, X)

    tw.cached(make, "", [weights])
    assert layer(weights)


def test_a_copy_of_the_same_bytes_is_no_change_and_is_read_once(cache, weights, monkeypatch):
    layer(weights)
    Path(shutil.copy(weights, weights.with_name("copy"))).replace(weights)
    assert not layer(weights)
    monkeypatch.setattr(fingerprints, "_digest", None)
    assert not layer(weights)


def test_another_key_setting_processor_or_release_is_made_again(cache, weights, monkeypatch):
    assert [layer(weights), layer(weights, "other"), layer(weights)] == [True, True, False]
    with using_isa("portable"):
        assert layer(weights)
    changes = [
        (host, "caches", lambda: host.Caches(l2=1 << 17)),
        (host.system, "cores", lambda: 77),
        ("tilewright.compiler.stored.default_fpmath", lambda: "tf32"),
        (disk_cache, "_GENERATOR", b"next"),
    ]
    disk_cache._is_one_release()
    for change in changes:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert layer(weights), change


def flipped(at):
    def damage(content):
        place = int(at * len(content))
        return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]

    return damage


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda content: content[:-4096], *map(flipped, (0, 0.00003, 0.001, 0.5, 0.9999))]
)
def test_a_damaged_entry_is_made_again(damage, cache, weights):
    layer(weights)
    [entry] = cache.glob("*.program")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [layer(weights), layer(weights)] == [True, False]


def test_a_copy_of_the_cache_serves(cache, weights):
    layer(weights)
    [entry] = cache.glob("*.program")
    entry.write_bytes(entry.read_bytes())
    assert not layer(weights)


def test_programs_stay_within_the_capacity(cache, weights, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_KERNEL_CACHE_CAPACITY", "6")
    for key in "abcde":
        assert [layer(weights, key), layer(weights, key)] == [True, False]
        assert sum(path.stat().st_size for path in cache.iterdir()) <= 6 << 20
    for capacity in "10":
        monkeypatch.setenv("TILEWRIGHT_KERNEL_CACHE_CAPACITY", capacity)
        assert layer(weights, "new") and layer(weights, "new")


def fill_the_disk(path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    print(layer(path), layer(path))


def test_a_full_disk_costs_only_time(cache, weights):
    assert in_new_process(fill_the_disk, str(weights)) == "True True"
    assert {path.suffix for path in cache.iterdir()} == {".kernel"}


def test_what_cannot_be_stored_is_only_returned(cache):
    local = collections.namedtuple("Local", "x")
    for make in lambda: tw.compile(lambda x: local(x + 1), X), lambda: tw.compile(tw.relu, X, engine="reference"):
        assert tw.cached(make, "") is not tw.cached(make, "")
    assert not [*cache.glob("*.program")]


def test_bad_arguments(cache, tmp_path):
    for message, *arguments in [
        ("make: expected a function,", None, ""),
        ("make: expected a function that returns a Program", lambda: 3, ""),
        ("key: expected a string", lambda: 3, X),
        ("files: expected a list of paths", lambda: 3, "", "weights.npy"),
        (f"files: cannot read {tmp_path}: it is not a regular file", lambda: 3, "", [tmp_path]),
        (f"files: cannot read {tmp_path}/x: No such file", lambda: 3, "", [tmp_path / "x"]),
    ]:
        with refused(f"cached: {message}"):
            tw.cached(*arguments)


def test_blocks_of_any_sizes_come_back(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(block_file, "_CHUNK", 2 * block_file.PAGE)
    rng = np.random.default_rng(seed)
    blocks = [rng.integers(0, 256, n, np.uint8) for n in rng.choice([0, 1, 64, 4032, 8064, 8192, 20_000], seed)]
    with open(path := tmp_path / "blocks", "wb") as file:
        block_file.write(file, b"i" * 32, blocks)
    for _ in "stamped", "summed":
        with open(path, "rb") as file:
            identity, found = block_file.mapped(file)
        assert identity == b"i" * 32 and [*map(bytes, found)] == [*map(bytes, blocks)]
        assert all(block.ctypes.data % 64 == 0 for block in found if block.size)
        os.utime(path, (0, 0))


def test_a_memory_needs_no_numpy_type_and_takes_the_quick_way(cache):
    def widened(x):
        x *= 2
        return tw.reorder(x, dtype="f32")

    jit.recent.clear(), jit.compiled([native.ENTRY])  # so that the runner is in this cache too
    tw.cached(lambda: tw.compile(widened, tw.Desc(("n",), "bf16")), "")
    script = """if True:
        import sys, tilewright as tw
        program = tw.cached(lambda: 1 / 0, "")
        ones = [tw.Memory(tw.Desc((n,), "bf16"), bytearray(b"\\x80\\x3f" * n)) for n in (2, 3)]
        print(program(ones[0]))
        program._run = None
        print(program(ones[0]), program(ones[1]), "ml_dtypes" in sys.modules)"""
    assert run_python(script).split("\n") == ["[2. 2.]", "[4. 4.] [2. 2. 2.] False"]


def test_an_absolute_path_needs_no_working_directory(cache, weights, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert [layer(weights), layer(weights)] == [True, False]
