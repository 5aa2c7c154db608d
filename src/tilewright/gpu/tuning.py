"""Timing a kernel's schedules once, and keeping the best on disk. No schedule of a Contract changes a result."""

import functools
from concurrent.futures import ThreadPoolExecutor

from tilewright.core import devices
from tilewright.core.dims import evaluate, product
from tilewright.core.errors import OutOfMemory
from tilewright.engine import disk_cache
from tilewright.gpu.code import Facts
from tilewright.gpu.launch import Launch
from tilewright.kernels.formula import Load, nodes_of
from tilewright.kernels.plan import Contract

_WORTH_TUNING = 2e9  # multiply-adds
_CANDIDATES, _ROUNDS, _REPEATS = 8, 4, 5


def tune(launch: Launch, facts: Facts, always: bool) -> None:
    """Puts its best schedule first."""
    kernel, device, candidates = launch.kernel, launch.device, launch.schedules[:_CANDIDATES]
    work = evaluate(product(kernel.sizes))
    if not isinstance(kernel, Contract) or len(candidates) < 2 or not work or not (always or work >= _WORTH_TUNING):
        return
    if any(nodes_of(Load, *span[1:]) for span in kernel.spans):
        return  # how long it takes depends on its data
    key = repr((device.model, launch.code(candidates[0], facts).source, candidates, work.bit_length()))
    if (known := disk_cache.read(key)) is None and not device.is_capturing():
        try:
            known = bytes([_fastest(launch, facts)])
        except OutOfMemory:
            return
        disk_cache.write(key, known)
    if known:
        launch.schedules.insert(0, launch.schedules.pop(known[0]))


def _fastest(launch: Launch, facts: Facts) -> int:
    """On zeros of its own, so that no index leads outside an operand."""
    device, buffers = launch.device, launch.kernel.buffers()
    codes = [launch.code(schedule, facts) for schedule in launch.schedules[:_CANDIDATES]]
    with ThreadPoolExecutor() as pool:
        fitting = list(pool.map(device.fits, (code.source for code in codes)))
    blocks = [devices.empty(2 * abs(evaluate(buffer.nbytes)) + 512, device.name).zero_() for buffer in buffers]
    # A negative stride goes back from the first element.
    bases = [
        0 if b in facts.scalars else block.data_ptr() + len(block) // 512 * 256 for b, block in zip(buffers, blocks)
    ]
    places = {buffer: (slot, 0) for slot, buffer in enumerate(buffers)}
    steps = {number: launch.step(code, None, places) for number, code in enumerate(codes) if fitting[number]}
    runs = {number: functools.partial(step.run, bases, device.stream()) for number, step in steps.items() if step}
    times = [(device.seconds(run, _REPEATS), number) for _ in range(_ROUNDS) for number, run in runs.items()]
    return min(times[len(runs) :], default=(0, 0))[1]
