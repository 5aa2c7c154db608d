"""Common subexpressions: of kernels that compute the same from the same data, only the first runs."""

import bisect
from collections.abc import Hashable
from dataclasses import replace

from tilewright.compiler.passes.kernel.flow import Flow, in_buffer
from tilewright.kernels.formula import Buffer
from tilewright.kernels.plan import Store

_ANY = Buffer(0)


def share_common(flow: Flow) -> None:
    seen: dict[Hashable, list[Buffer]] = {}
    for number in sorted(flow.kernels):
        kernel = flow.kernels[number]
        made = [store.place.buffer for store in kernel.stores]
        if len(set(made)) < len(made) or any(flow.producer(buffer) is None for buffer in made):
            continue
        stores = tuple(Store(in_buffer(place, _ANY), value) for place, value in kernel.stores)
        writes_so_far = [bisect.bisect(flow.writers[place.buffer], number) for place in flow.loads[number]]
        key = replace(kernel, stores=stores, ops=()), *writes_so_far, *((b.nbytes, b.is_constant) for b in made)
        first = seen.setdefault(key, made)
        if first is not made and flow.external.isdisjoint(made):
            flow.take(number)
            for old, new in zip(made, first):
                flow.rename(old, new, flow.readers[old])
                if old not in flow.roundings:
                    flow.roundings.pop(new, None)
