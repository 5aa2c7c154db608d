"""Writing a result over an operand that nothing needs afterwards, whose lines are in the cache already.

Scratch buffers whose lives do not meet share memory anyway (`engine/memory_plan.py`).
"""

from tilewright.compiler.passes.kernel.flow import Flow, in_buffer
from tilewright.compiler.passes.kernel.inverse import is_affine
from tilewright.kernels.plan import Contract, Map, Reduce, Window


def reuse_buffers(flow: Flow) -> None:
    for number in sorted(flow.kernels):
        kernel = flow.kernels[number]
        if type(kernel) not in (Map, Reduce, Window, Contract) or len(kernel.stores) != 1 or flow.is_constant(number):
            continue
        target = kernel.stores[0].place
        result = target.buffer
        if result in flow.external or flow.producer(result) is None or not is_affine(target):
            continue
        for buffer in dict.fromkeys(place.buffer for place in flow.loads[number]):
            is_dead = flow.readers[buffer][-1] == number and max(flow.writers[buffer][-1:], default=0) < number
            if not is_dead or buffer in flow.external or buffer.is_constant or buffer.nbytes != result.nbytes:
                continue
            if [place for place in flow.loads[number] if place.buffer is buffer] == [in_buffer(target, buffer)]:
                flow.rename(result, buffer, [number, *flow.readers[result]])
                break
