"""Bringing the engine to rest for a fork, whatever other threads are doing with it."""

import contextlib
import itertools
from collections.abc import Callable

from tilewright.core import locks
from tilewright.core.arrays import address_of
from tilewright.cpu.codegen import jit
from tilewright.cpu.runtime import threads
from tilewright.cpu.runtime.pool import Control
from tilewright.cpu.target import host

# A thread that holds one may need those after it.
_LOCKS = jit.lock, locks.importing, locks.interning, threads.team_lock
_held: list[contextlib.ExitStack] = []
stop_workers: list[Callable[[int], None]] = []  # empty until the runner is loaded, and changed under `jit.lock`


def _before() -> None:
    for pool in threads.pools:  # both sides start their workers again, and may do so without binding anything
        threads.note_binding(pool=pool)
    with contextlib.ExitStack() as held:
        for lock in _LOCKS:
            held.enter_context(lock)
        for stop, pool in itertools.product(stop_workers, threads.pools):
            held.callback(pool.put, Control.BUSY, 0)
            workers = threads.worker_ids(pool)
            stop(address_of(pool))
            for thread_id in workers:
                host.system.await_exit(thread_id)
        _held.append(held.pop_all())


def _after() -> None:
    _held.pop().close()


def _in_child() -> None:
    _after()
    threads.leave_teams()


host.system.around_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
