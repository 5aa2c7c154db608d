"""Random NumPy functions, grown as source text one step at a time. NumPy itself says which steps are valid.

Every value that a step reads is a small multiple of 1/4, NaN or infinite. So sums are exact in any order, and no
comparison or sort depends on a rounding. A step whose result is not of that kind is followed by one that rounds it.
"""

import contextlib
import functools
import re
import types
import warnings
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tests.support import numpy_steps
from tests.support.draw import Draw

TYPES = "float32", "float32", "float32", "float64", "int32", "int64", "uint8", "int8", "bool"
LARGEST, MOST_ELEMENTS, MOST_AXES = 32, 20_000, 5


def _top_k(x, k, axis, largest):
    if k > x.shape[axis]:
        raise ValueError(k)
    if largest:  # NaN comes first, and of equal values the lower index
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _while_loop(condition, body, state):
    body(state)  # it must be valid even if it never runs
    while condition(state):
        state = body(state)
    return state


def _cond(predicate, if_true, if_false, *operands):
    return [if_false(*operands), if_true(*operands)][bool(predicate)]


IN_PLAIN_PYTHON = types.SimpleNamespace(top_k=_top_k, while_loop=_while_loop, cond=_cond)


class Step(NamedTuple):
    names: list  # of its results
    text: str


class Function:
    """`values` has each variable's value in each call, as NumPy computes it."""

    def __init__(self, draw, sizes):
        self.draw, self.sizes = draw, sizes  # of each run-time dimension, in each call
        self.inputs, self.steps, self.values = {}, [], {}
        self.readable, self.approximate = [], set()

    def add_input(self, shape, dtype, has_specials=False):
        name, rng, arrays = f"x{len(self.inputs)}", self.draw.generator(), []
        for sizes in self.sizes:
            x = rng.integers(0 if dtype == "uint8" else -12, 13, [sizes.get(size, size) for size in shape])
            x = np.asarray(x / 4 if dtype.startswith("float") else x > 0 if dtype == "bool" else x, dtype)
            if has_specials and x.dtype.kind == "f":
                x[rng.random(x.shape) < 0.05] = rng.choice([np.nan, np.inf, -np.inf])
            arrays.append(x)
        self.inputs[name], self.values[name] = tw.Desc(shape, np.dtype(dtype)), arrays
        self.readable.append(name)

    def add(self, form):
        """Says whether it found operands that NumPy accepts in every call."""
        for _ in range(50):
            with contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                text = form.format_map(Blanks(self))
                names = self._append(text)
                break
        else:
            return False
        is_approximate = any(word in numpy_steps.APPROXIMATE for word in re.findall(r"\w+|\*\*|/+", text))
        for name in names:
            if is_approximate and self.values[name][0].dtype.kind == "f":
                self.approximate.add(name)
            self._make_readable(name)
        return True

    def _append(self, text):
        """A text of several statements leaves its result in `new`."""
        script, found = text if text.startswith("new = ") else f"new = {text}", []
        for call in range(len(self.sizes)):
            scope = {"np": np, "tw": IN_PLAIN_PYTHON} | {name: each[call] for name, each in self.values.items()}
            with warnings.catch_warnings(action="ignore"):
                exec(script, scope)
            found.append(scope["new"])
        is_several = isinstance(found[0], tuple | list)
        results = [[*map(np.asarray, each)] for each in (zip(*found, strict=True) if is_several else [found])]
        if not results or not all(map(_is_wanted, results)):
            raise ValueError(text)
        if numpy_steps.MEASURING.search(text) and any({*sizes} == {1} for each in results for sizes in _sizes(each)):
            raise ValueError(text)  # later steps would take it for a fixed size, which broadcasts
        names = [f"v{len(self.values) + number}" for number in range(len(results))]
        self.values.update(zip(names, results))
        self.steps.append(Step(names, re.sub(r"\bnew\b", ", ".join(names) + "," * is_several, script)))
        return names

    def _make_readable(self, name):
        dtype, x = self.values[name][0].dtype, np.concatenate([np.float64(x.ravel()) for x in self.values[name]])
        x = x[np.isfinite(x)]
        is_small, is_exact = (abs(x) <= LARGEST).all(), name not in self.approximate
        if dtype == np.float16:  # a fused kernel may skip its roundings
            return
        if dtype.kind != "f":
            self.readable += [name] if is_small or dtype.itemsize == 1 else self._append(f"{name} % {LARGEST}")
        elif is_exact and is_small and (x % 0.25 == 0).all() and not np.signbit(x[x == 0]).any():
            self.readable.append(name)
        elif is_exact or (abs(x[abs(x) < 2 * LARGEST] % 0.25 - 0.125) > 1e-3).all():  # far from any tie
            self.readable += self._append(f"np.rint(np.clip({name}, -{LARGEST}, {LARGEST}) * 4) * 0.25 + 0")

    def unread(self):
        read = {word for names, text in self.steps for word in re.findall(r"\w+", text) if word not in names}
        return [name for step in self.steps for name in step.names if name not in read]

    def source(self, results):
        needed, lines = {*results}, []
        for names, text in reversed(self.steps):
            if not needed.isdisjoint(names):
                needed |= {*re.findall(r"\w+", text)}
                lines.insert(0, text)
        return "\n    ".join([f"def f({', '.join(self.inputs)}):", *lines, f"return [{', '.join(results)}]"])

    def check(self, results, compile=tw.compile):
        """Compiles once, and makes every call. A failure shows the first result that fails alone, if one does."""
        try:
            self._check(results, compile)
        except Exception:
            for name in (name for step in self.steps for name in step.names):
                self._check([name], compile)
            raise

    def _check(self, results, compile):
        exec(source := self.source(results), scope := {"np": np, "tw": tw})
        try:
            program = compile(scope["f"], *self.inputs.values())
            for call, sizes in enumerate(self.sizes):
                for name, got in zip(results, program(*(self.values[x][call] for x in self.inputs)), strict=True):
                    self._compare(np.asarray(got), self.values[name][call], name, f"{name} at {sizes}")
        except Exception as error:
            error.add_note(f"{source}\n{self.inputs}")
            raise

    def _compare(self, got, expected, name, place):
        if name not in self.approximate:
            return np.testing.assert_array_equal(got, expected, place, strict=True)
        tolerance = {2: 4e-3, 4: 2e-5, 8: 1e-12}[expected.dtype.itemsize]
        largest = min(abs(expected[np.isfinite(expected)]).max(initial=1), LARGEST**2)
        return np.testing.assert_allclose(got, expected, tolerance, tolerance * largest, err_msg=place, strict=True)


def _sizes(arrays):
    """Of each axis, in each call."""
    return [*zip(*(x.shape for x in arrays))]


def _is_wanted(arrays):
    is_small = all(x.size <= MOST_ELEMENTS and x.ndim == arrays[0].ndim <= MOST_AXES for x in arrays)
    return is_small and all(x.dtype.name in (*TYPES, "float16") for x in arrays)


class Blanks:
    """Choices for one step. Each is made when it is first asked for, and most depend on the operand `x`."""

    def __init__(self, function):
        self.function, self.draw = function, function.draw
        self.x = self.draw.choice(function.readable[-self.draw.choice([1, 2, 4, 100]) :])
        self.shape = self._shape(self.x)

    def __getitem__(self, name):
        return getattr(self, name)

    def _shape(self, name):
        return _sizes(self.function.values[name])

    def _some(self, fits):
        return self.draw.choice([name for name in self.function.readable if fits(self._shape(name))])

    def _one_of(*choices):
        return functools.cached_property(lambda self: self.draw.choice(choices))

    flag, side = _one_of(True, False), _one_of('"left"', '"right"')
    small, length = _one_of(0, 1, 2, 2, 3), _one_of(1, 2, 7, 12, 22)
    dtype = _one_of("np.float32", "np.float64", "bool")
    order = _one_of('"C"', '"F"')
    mode = _one_of('"constant"', '"edge"', '"reflect"', '"wrap"')

    @property
    def _is_real(self):
        return self.function.values[self.x][0].dtype.kind == "f"

    @property
    def real(self):
        """`x`, if it holds floats. Operators give f32 for integers with `/` or with a Python float."""
        if not self._is_real:
            raise TypeError(self.x)
        return self.x

    @property
    def finite(self):
        """`x`, if it is. Whether an FFT makes NaN of an infinity depends on its algorithm."""
        if not all(np.isfinite(x).all() for x in self.function.values[self.x]):
            raise ValueError(self.x)
        return self.x

    @functools.cached_property
    def number(self):
        return self.draw.choice([0, 1, 2, "(-1)", *[0.5, "(-1.25)"] * self._is_real])

    @functools.cached_property
    def y(self):
        """It broadcasts with `x`. A run-time dimension never does, even where it is 1."""

        def fits(shape):
            return all(a == b or {1} in ({*a}, {*b}) for a, b in zip(shape[::-1], self.shape[::-1]))

        return self.number if self.draw.chance(0.2) else self._some(fits)

    @functools.cached_property
    def alike(self):
        return self._some(lambda shape: shape == self.shape)

    @functools.cached_property
    def vector(self):
        name = self._some(len)
        return name if len(self._shape(name)) == 1 else f"{name}.reshape(-1)[:7]"

    @functools.cached_property
    def axis(self):
        return self.draw.randrange(-len(self.shape), len(self.shape))

    @functools.cached_property
    def axis_or_none(self):
        return self.draw.choice([self.axis, self.axis, None])

    @functools.cached_property
    def axes(self):
        some = self.draw.sample(range(len(self.shape)), self.draw.randint(0, len(self.shape)))
        return self.draw.choice([self.axis, self.axis, None, tuple(some)])

    @functools.cached_property
    def widths(self):
        return [(self.draw.randint(0, 2), self.draw.randint(0, 2)) for _ in self.shape]

    @functools.cached_property
    def slices(self):
        choices = ":", ":", "1:", ":-1", ":3", "-2:", "::2", "::-1", "1:-1", "0", "-1", "None, :"
        return ", ".join(self.draw.choices(choices, k=self.draw.randint(1, len(self.shape))))

    @functools.cached_property
    def before(self):
        """What leads up to `axis` in an index."""
        return ":, " * (self.axis % len(self.shape))

    @functools.cached_property
    def indices(self):
        """Along `axis`, with duplicates, and from either end."""
        source, extent = self._some(lambda shape: len(shape) <= 2), f"{self.x}.shape[{self.axis}]"
        if any(x.size and not size for x, size in zip(self.function.values[source], self.shape[self.axis])):
            raise IndexError(source)  # which NumPy does not always notice
        whole = f"np.argsort({source}, kind='stable')" if self._shape(source) else f"np.sum({source} > 0)"
        return f"{whole} // 2 % {extent}" + self.draw.choice(["", f" - {extent}"])

    @functools.cached_property
    def constant_indices(self):
        least = min(self.shape[self.axis])
        return [self.draw.randrange(-least, least) for _ in range(self.draw.randint(1, 4))]

    @property
    def position(self):
        return self.constant_indices[0]

    @functools.cached_property
    def mask(self):
        others = tuple(axis for axis in range(len(self.shape)) if axis != self.axis % len(self.shape))
        return f"np.sum({self.alike} > 0, {others}) % 2 == {self.draw.randint(0, 1)}"

    @functools.cached_property
    def turn(self):
        return f"({self.draw.choice(numpy_steps.TURNS).format_map(self)}).astype(t.dtype)"


def drawn(seed, length=6):
    """A function, and the names of its results. `n` is 0 in one call, and `m` may be in another."""
    draw = Draw(f"numpy {seed}")
    rows, columns = [draw.size(48) + 2, 0, 1, 2], [draw.size(24) + 2, 3, 1, draw.choice([0, 1, 4, 17])]
    function = Function(draw, [{"n": n, "m": m} for n, m in zip(rows, columns)])
    k, has_specials = draw.choice([2, 3, 4, 8, 17]), draw.chance(0.25)
    for shape in draw.choices(
        [("n", "m"), ("n", "m"), ("n", k), ("m",), ("n",), ("n", 1), (k, "m"), ("n", k, "m")], k=3
    ):
        function.add_input(shape, draw.choice(TYPES), has_specials)
    for _ in range(length):
        while not function.add(draw.choice(draw.choice(numpy_steps.FAMILIES))):
            pass
    others = [name for step in function.steps for name in step.names if draw.chance(0.2)]
    return function, [*dict.fromkeys(function.unread() + others)]
