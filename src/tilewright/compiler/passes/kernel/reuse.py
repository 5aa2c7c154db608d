"""Writing a result over an operand that nothing needs afterwards, whose lines are in the cache already.

Scratch buffers whose lives do not meet share memory anyway (`engine/memory_plan.py`).
"""

from tilewright.compiler.passes.kernel.flow import Flow, in_buffer
from tilewright.compiler.passes.kernel.inverse import is_plain
from tilewright.kernels.plan import Contract, Map, Reduce, Window


def reuse_buffers(flow: Flow) -> None:
    for number in sorted(flow.kernels):
        kernel = flow.kernels[number]
        if type(kernel) not in (Map, Reduce, Window, Contract) or len(kernel.stores) != 1 or flow.is_early(number):
            continue
        target = kernel.stores[0].place
        result = target.buffer
        if result in flow.outside or flow.maker(result) is None or not is_plain(target):
            continue
        for buffer in dict.fromkeys(place.buffer for place in flow.loads[number]):
            is_spent = flow.readers[buffer][-1] == number and max(flow.writers[buffer][-1:], default=0) < number
            if not is_spent or buffer in flow.outside or buffer.is_constant or buffer.nbytes != result.nbytes:
                continue
            places = [place for place in flow.loads[number] if place.buffer is buffer]
            if places == [in_buffer(target, buffer)]:
                flow.rename(result, buffer, [number, *flow.readers[result]])
                break
