"""What the translation of an operator works with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

import tilewright as tw
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.arrays import Array
from tilewright.core.dims import is_static
from tilewright.core.errors import invalid
from tilewright.onnx import values
from tilewright.onnx.arguments import Type
from tilewright.onnx.dependence import undetermined
from tilewright.onnx.reading import Body
from tilewright.onnx.values import Tensor
from tilewright.ops.tracing import size_of

MS = "com.microsoft."


class EnclosingScope(Protocol):
    def traced(self, tensor: Tensor) -> Any:
        """The same traced value for each reader."""

    def known(self, tensor: Tensor) -> Array: ...

    def integers(self, tensor: Tensor) -> list[Any]:
        """Its elements: each a number, a symbolic size or, if it depends on the data, a traced value with no axes."""

    def note_parts(self, whole: Any, parts: Sequence[Tensor]) -> None:
        """A traced vector is these, joined. So those of its elements that are known stay so."""

    def size(self, count: Any) -> Any:
        """One traced integer as a number or a symbolic size. A negative one stops the call."""

    def truth(self, flag: Any) -> Any:
        """One of `integers` as Python's bool, if it is known or has been assumed, and else as it is."""

    def run(self, body: Body, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Translates a graph that an attribute holds."""

    def call(self, node: "Node") -> list[Tensor]:
        """Translates the function of other operators that ONNX defines this one to be."""

    def spend(self, nodes: int) -> int:
        """Counts work that is worth so many nodes against the limit, before it is done. Returns the count so far."""


@dataclass
class Node:
    """`node[i]` is an input, traced. It notes which attributes and inputs are read, since any other is an error."""

    kind: str
    inputs: list[Tensor | None]
    attributes: Mapping[str, Any]
    defaults: Mapping[str, Any]
    outputs: list[str]
    opset: int
    scope: EnclosingScope
    _read: set[str | int] = field(default_factory=set, init=False)

    def ignore(self, *parts: str | int) -> None:
        """Attributes, and places of inputs, that cannot change this node's results."""
        self._read.update(parts)

    def unread(self) -> list[str]:
        """An attribute that has its default is as good as absent."""
        names = [name for name in self.attributes if name not in self._read and not self._has_default(name)]
        places = [place for place, tensor in enumerate(self.inputs) if tensor is not None and place not in self._read]
        return [*(f"attribute {name}" for name in names), *(f"input {place}" for place in places)]

    def _has_default(self, name: str) -> bool:
        return name in self.defaults and np.array_equal(self.attributes[name], self.defaults[name])

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def wants(self, place: int) -> bool:
        return place < len(self.outputs) and self.outputs[place] != ""

    def tensor(self, place: int) -> Tensor:
        if place >= len(self.inputs) or (tensor := self.inputs[place]) is None:
            raise invalid(f"input {place}", "a tensor", None)
        self._read.add(place)
        return tensor

    def tensors(self, start: int = 0) -> list[Tensor]:
        return [self.tensor(place) for place in range(start, len(self.inputs))]

    def __getitem__(self, place: int) -> Any:
        return self.scope.traced(self.tensor(place))

    def optional(self, place: int) -> Any:
        return self[place] if self.has(place) else None

    def all(self) -> list[Any]:
        return [*map(self.scope.traced, self.tensors())]

    def raw(self, place: int = 0) -> Any:
        """For views, under which a constant stays a constant. Nothing may be computed from it by NumPy."""
        return self.tensor(place).data

    def dtype(self, place: int = 0) -> Type:
        return self.tensor(place).dtype

    def constant(self, place: int) -> float | None:
        """The input's value, if it is a single constant number."""
        data = self.raw(place)
        is_number = isinstance(data, np.ndarray) and data.size == 1 and data.dtype != object
        return data.item() if is_number else None

    def known(self, place: int) -> Array:
        return self.scope.known(self.tensor(place))

    def elements(self, place: int) -> list[Any]:
        """Those of an input that must be known now."""
        return list(self.known(place).ravel().tolist())

    def setting(self, name: str, place: int, default: Any = None) -> Any:
        """A list of what older opsets have as an attribute, and newer ones as an input."""
        if self.has(place):
            return self.elements(place)
        given = self.get(name, default)
        return given if isinstance(given, list | None) else [given]

    def integers(self, place: int) -> list[Any]:
        """An input's elements: each a number, a symbolic size or a traced value."""
        return list(self.scope.integers(self.tensor(place)))

    def sizes(self, place: int) -> list[Any]:
        """An input's elements, which may be symbolic. Those that depend on the data must not be negative."""
        if values.is_float(self.dtype(place)):
            return self.elements(place)
        return [size_of(n) if isinstance(n, Traced) else n for n in self.integers(place)]

    def static(self, sizes: Sequence[Any]) -> list[int]:
        if not is_static(*sizes):
            raise undetermined(*sizes)
        return list(sizes)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.attributes.get(name, self.defaults.get(name, default))

    def attribute(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise invalid(f"attribute {name}", "a value", None)
        return value

    def choice(self, name: str, choices: Collection[Any], default: Any = None) -> Any:
        """An attribute that must be among `choices`, or what a dict of them has for it."""
        if (given := self.get(name, default)) not in choices:
            raise tw.Unsupported(f"{name}={given!r} is not supported")
        return choices[given] if isinstance(choices, dict) else given

    def refuse(self, *names: str) -> None:
        """Attributes that must be absent or 0."""
        for name in names:
            self.choice(name, {None, 0})

    def axis(self, rank: int, default: int | None = None) -> int:
        return read_axis(self.get("axis", default), rank)


def read_axis(axis: Any, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise invalid("axis", f"an axis of a tensor that has {rank}", axis)
    return axis % rank


# Each returns its node's outputs: one, or a tuple. A bare value has the type that its data has.
# None leaves the node to the function of other operators that ONNX defines it to be.
Translate = Callable[[Node], Any]
OPERATORS: dict[str, Translate] = {}


def operator(*kinds: str) -> Callable[[Translate], Translate]:
    def register(function: Translate) -> Translate:
        OPERATORS.update(dict.fromkeys(kinds, function))
        return function

    return register
