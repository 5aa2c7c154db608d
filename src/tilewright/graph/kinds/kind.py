"""What an op kind is, and what the translations share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Shape
from tilewright.core.dtypes import DType
from tilewright.core.errors import InvalidArgument, invalid
from tilewright.core.tree import leaves
from tilewright.graph.attributes import Attribute, one_of
from tilewright.graph.tensor import LogicalTensor
from tilewright.ops.shapes import channels_first, channels_last
from tilewright.ops.tracing import current_trace, require

Count = int | tuple[int, int]
Refusal = Callable[[Sequence[LogicalTensor], Sequence[LogicalTensor], Mapping[str, Any]], str | None]
F = TypeVar("F", bound=Callable[..., Any])
DATA_FORMAT = one_of("NXC", "NCX")


@dataclass(frozen=True)
class OpContext:
    """An op, as its translation sees it. It notes which attributes are read."""

    _attributes: Mapping[str, Any]
    outputs: Sequence[LogicalTensor]
    fpmath: str
    read: set[str] = field(default_factory=set)
    ignored_inputs: list[Any] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return self._attributes.get(name)

    def ignore(self, *parts: Any) -> None:
        """For attributes, by name, and for inputs, whose values oneDNN's specification gives no effect here."""
        self.read.update(part for part in parts if isinstance(part, str))
        self.ignored_inputs.extend(part for part in parts if not isinstance(part, str))

    @property
    def dtype(self) -> DType | None:
        return self.outputs[0].dtype

    @property
    def is_channels_last(self) -> bool:
        return bool(self["data_format"] == "NXC")

    def to_ncx(self, data: Any) -> Any:
        """With the channels on axis 1, as operations want them. `data` is a traced value or a Desc."""
        return channels_first(data) if self.is_channels_last else data

    def from_ncx(self, data: Any) -> Any:
        return channels_last(data) if self.is_channels_last else data

    def stated_shape(self, attribute: str) -> tuple[int, ...] | None:
        """The result's shape, where no operand's tells it: from this attribute, or else as the output declares it."""
        # oneDNN's default is zeros.
        given: Any = self[attribute] if any(self[attribute] or ()) else self.outputs[0].shape
        return None if given is None or None in given else tuple(given)

    def result_like(self, attribute: str, operand: Any) -> Desc:
        if (shape := self.stated_shape(attribute)) is None:
            raise InvalidArgument(f"{attribute}: expected this attribute, or an output whose shape is known")
        if len(shape) != operand.ndim:
            raise invalid(attribute, f"{operand.ndim} sizes", shape)
        return Desc(shape, self.dtype or operand.dtype)


class Kind(NamedTuple):
    """`translate` takes an OpContext and the inputs. It returns the output, or a tuple with at least the outputs."""

    translate: Callable[..., Any]
    inputs: tuple[int, int]  # the least and the most
    outputs: tuple[int, int]
    attributes: Mapping[str, Attribute]
    refusal: Refusal

    def run(self, ctx: OpContext, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs. An attribute or an input that the translation has left out of account is an error."""
        trace = current_trace()
        start, made = len(trace.graph.nodes), self.translate(ctx, *inputs)
        results = made if isinstance(made, tuple) else (made,)
        for name in sorted(self.attributes.keys() - ctx.read):
            if ctx[name] not in (None, (), self.attributes[name].default):
                raise invalid(name, "no such attribute, since this op would not use it", ctx[name])
        used = {value for node in trace.graph.nodes[start:] for value in leaves(node.operation).values()}
        used |= {trace.value(each, "outputs") for each in (*results, *ctx.ignored_inputs) if each is not None}
        for place, given in enumerate(inputs):
            if trace.value(given, "inputs") not in used:
                raise InvalidArgument(f"inputs: expected no input {place}, since this op would not use it")
        return results


KINDS: dict[str, Kind] = {}


def kind(
    name: str, inputs: Count = 1, outputs: Count = 1, refusal: Refusal = lambda *_: None, /, **attributes: Attribute
) -> Callable[[F], F]:
    def register(translate: F) -> F:
        takes, gives = ((count, count) if isinstance(count, int) else count for count in (inputs, outputs))
        KINDS[name] = Kind(translate, takes, gives, attributes, refusal)
        return translate

    return register


def require_shape(got: Shape, wanted: Shape, error: InvalidArgument) -> None:
    """Sizes that are not known yet are compared at each call."""
    pairs = [(a, b) for a, b in zip(got, wanted) if a != b]
    if len(got) != len(wanted) or any(isinstance(a - b, int) for a, b in pairs):
        raise error
    for a, b in pairs:
        require(a, b, str(error))
        require(b, a, str(error))


def read_axis(ctx: OpContext, name: str, rank: int) -> int:
    if not -rank <= ctx[name] < rank:
        raise invalid(name, f"one of the {rank} axes", ctx[name])
    return int(ctx[name] % rank)
