"""Moving operands from one device to another."""

from typing import Any

from tilewright.api.programs import read_engine
from tilewright.api.submit import submit
from tilewright.compiler.tracing.active import active
from tilewright.core import devices, memory
from tilewright.core.arrays import is_addressable
from tilewright.core.memory import Memory, desc_of, device_of, hand_back, is_number, take_in
from tilewright.core.sparse import take_sparse
from tilewright.core.tensors import is_torch
from tilewright.core.tree import leaves, map_leaves
from tilewright.primitives.elementwise.reorder import Reorder


def moved(src: Any, engine: object, out: Any) -> Any:
    """`src` on `engine`, or else on `out`'s device. None if it lies there already."""
    if engine is None and out is None:
        return None
    device = read_engine(engine, "reorder").replace("reference", devices.HOST)
    if active.get():  # a program has one engine
        return None
    if engine is None:
        device = device_of(take_in(next(iter(leaves(out).values()), None), "reorder: out"))
    src = take_sparse(src, "reorder: src")
    parts = [part for part in leaves(src).values() if not is_number(part)]
    if all(device_of(take_in(part, "reorder: src")) == device for part in parts):
        return None
    return map_leaves(lambda part, _: part if is_number(part) else _moved(part, device), src)


def _moved(array: Any, device: str) -> Any:
    data = take_in(array, "reorder: src")
    desc = desc_of(data, "reorder: src")
    is_plain = desc.is_dense and not desc.has_negative_stride and (isinstance(data, Memory) or is_addressable(data))
    if not is_plain and not isinstance(array, Memory):
        data = take_in(submit(Reorder(array), {}), "reorder: src")
    copy = memory.moved(data, device)
    if device == devices.HOST:
        return hand_back(take_in(copy, "reorder: src"), is_torch(array))
    tensor = devices.strided(copy.buffer, copy.desc)
    return copy if tensor is None else tensor
