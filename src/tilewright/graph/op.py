"""Ops: the nodes of a graph."""

import reprlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tilewright.core.errors import InvalidArgument, invalid, invalid_kind
from tilewright.graph.attributes import REQUIRED, attribute_for
from tilewright.graph.kinds import KINDS
from tilewright.graph.tensor import LogicalTensor, read_id

_brief = reprlib.Repr()
_brief.maxstring = 80


class Op:
    """A node of a graph.

    Args:
        kind: oneDNN's name for it, such as "MatMul". An op of an unknown kind is for the caller to run.
        inputs, outputs: Lists of logical tensors.
        id, name: An integer and a string that identify it in errors, logs and files.
        **attributes: With oneDNN's names and defaults.
    """

    def __init__(
        self,
        kind: str,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        *,
        id: int | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> None:
        self.id = None if id is None else read_id(id, "Op: id")
        where = "Op" if id is None else f"op {id}"
        for argument, text in (("kind", kind), ("name", "" if name is None else name)):
            if not isinstance(text, str):
                raise invalid_kind(f"{where}: {argument}", "a string", text)
        self.kind, self.name = kind, name
        self.inputs, self.outputs = _tensors(inputs, f"{where}: inputs"), _tensors(outputs, f"{where}: outputs")
        self._attributes = self._read(attributes)

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes by name, with the defaults filled in."""
        return MappingProxyType(self._attributes)

    @property
    def refusal(self) -> str | None:
        """Why it cannot run here, if it cannot."""
        if self.kind not in KINDS:
            return "this kind is not known"
        return KINDS[self.kind].refusal(self.inputs, self.outputs, self.attributes)

    def __str__(self) -> str:
        """What errors call it."""
        if self.id is not None:
            return f"op {self.id} ({title(self.kind, self.name)})"
        return f"op {title(self.kind, self.name)}" + "".join(f" (which makes tensor {t.id})" for t in self.outputs[:1])

    def __repr__(self) -> str:
        inputs, outputs = ([tensor.id for tensor in tensors] for tensors in (self.inputs, self.outputs))
        return f"<{self}: {inputs} -> {outputs}>"

    def _read(self, given: dict[str, Any]) -> dict[str, Any]:
        if (kind := KINDS.get(self.kind)) is None:
            return {key: attribute_for(item).read(item, f"{self}: {_brief.repr(key)}") for key, item in given.items()}
        counts = len(self.inputs), len(self.outputs)
        for side, count, (least, most) in zip(("inputs", "outputs"), counts, (kind.inputs, kind.outputs)):
            if not least <= count <= most:
                raise invalid(f"{self}: {side}", f"{least}" if least == most else f"{least} to {most}", count)
        for key in given.keys() - kind.attributes.keys():
            raise invalid(f"{self}: attributes", ", ".join(kind.attributes) or "none", key)
        attributes = {}
        for key, attribute in kind.attributes.items():
            value = attribute.default if given.get(key) is None else given[key]
            if value is REQUIRED:
                raise InvalidArgument(f"{self}: {key}: expected this attribute, which has no default")
            if value is not None:
                attributes[key] = attribute.read(value, f"{self}: {key}")
        return attributes


def title(kind: str, name: str | None) -> str:
    """The user's own text is quoted, and cut short."""
    shown = kind if kind in KINDS else _brief.repr(kind)
    return f"{shown} {_brief.repr(name)}" if name else shown


def _tensors(given: Any, where: str) -> tuple[LogicalTensor, ...]:
    if not isinstance(given, tuple | list) or not all(isinstance(tensor, LogicalTensor) for tensor in given):
        raise invalid(where, "a list of logical tensors", given)
    return tuple(given)
