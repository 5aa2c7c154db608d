"""Names for constants, which are equal only where the bytes are. So a changed weight never finds an old copy."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.compiler.constants.copies import as_copy
from tilewright.kernels.formula import Buffer, Load, const
from tilewright.kernels.plan import Contract, Kernel, Map, Reduce, Window


def named(given: Mapping[Buffer, Any], kernels: Sequence[Kernel], machine_key: object) -> dict[Buffer, bytes]:
    """What is given is named by its bytes, and what the kernels make of it by how they do. So none need run."""
    names = {b: hashlib.sha256(x.data).digest() if isinstance(x, np.ndarray) else _unique() for b, x in given.items()}
    machine = _digest(machine_key)
    for kernel in kernels:
        buffers, written = kernel.buffers(), kernel.writes()
        zeros = {buffer: _digest(machine, buffer.nbytes) for buffer in buffers}  # which each starts as
        names |= {buffer: name for buffer, name in zeros.items() if buffer not in names}
        if _clears(kernel) and all(names[buffer] == zeros[buffer] for buffer in written):
            continue  # so it makes no difference whether padding is cleared
        recipe = _digest(machine, as_copy(kernel) or _form(kernel, buffers), [names[buffer] for buffer in buffers])
        names |= {buffer: _digest(recipe, number) for number, buffer in enumerate(buffers) if buffer in written}
    return names


def _clears(kernel: Kernel) -> bool:
    return type(kernel) is Map and all(value is const(0, value.dtype) for _, value in kernel.stores)


def _form(kernel: Kernel, buffers: Sequence[Buffer]) -> object:
    """A formula's `repr` does not say which of its loads read the same buffer."""
    if type(kernel) not in (Map, Reduce, Window, Contract):
        return _unique()
    numbers = {node: number for number, node in enumerate(kernel.parts)}
    links = [[numbers[each] for each in operands] for operands in (kernel.formulas(), *(n.operands for n in numbers))]
    return replace(kernel, ops=()), links, [buffers.index(node.buffer) for node in numbers if isinstance(node, Load)]


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _unique() -> bytes:
    return uuid.uuid4().bytes
