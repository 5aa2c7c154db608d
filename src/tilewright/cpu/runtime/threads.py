"""The pools' memory and the number of their threads."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from contextvars import Context, ContextVar

import numpy as np

from tilewright.core.arrays import Array, address_of, aligned_bytes
from tilewright.core.dims import is_integer
from tilewright.core.errors import invalid
from tilewright.core.lifetimes import immortal
from tilewright.core.settings import leading_number
from tilewright.cpu.codegen.args import THREAD_BYTES
from tilewright.cpu.runtime.pool import MAX_THREADS, SLOT_WORDS, SLOTS_AT, Control, Host, Slot
from tilewright.cpu.target import host

HUGE_PAGE = 2 << 20
pools: list[Array] = []  # each one's control block
_spare_pools: list[Array] = []


def _new_pool() -> Array:
    pool: Array = immortal(aligned_bytes(8 * (SLOTS_AT + MAX_THREADS * SLOT_WORDS), 128, zeroed=True).view(np.int64))
    pool[min(Host) : max(Host) + 1] = host.system.host_functions()
    pools.append(pool)
    return pool


control = _new_pool()  # the process's own
current: ContextVar[Array] = immortal(ContextVar("pool", default=control))  # which the runner reads
team_lock = threading.RLock()
_own_counts: list[int] = []  # the number of threads outside a team, once for each caller inside one


def get_num_threads() -> int:
    """Returns how many threads share each kernel on the CPU."""
    return int(current.get()[Control.WANTED])


def set_num_threads(n: int) -> None:
    """Lets `n` threads share each kernel on the CPU, the caller among them. Results do not depend on it."""
    if not is_integer(n) or not 1 <= n <= MAX_THREADS:
        raise invalid("set_num_threads: n", f"an integer from 1 to {MAX_THREADS}", n)
    control[Control.WANTED] = n


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = get_num_threads()
    set_num_threads(count)
    try:
        yield
    finally:
        set_num_threads(before)


@contextlib.contextmanager
def using_team(count: int, fork: int, member: int) -> Iterator[None]:
    """Kernels run on an OpenMP runtime's threads, given the addresses of its GOMP_parallel and omp_get_thread_num.

    Callers in several threads come and go in any order, and the last to leave puts back the pool's own number.
    """
    with team_lock:
        _own_counts.append(_own_counts[0] if _own_counts else get_num_threads())
        control[Control.WANTED], control[Control.MEMBER], control[Control.FORK] = count, member, fork
    try:
        yield
    finally:
        with team_lock:
            if len(_own_counts) > 1:
                _own_counts.pop()
            else:
                leave_teams()


def leave_teams() -> None:
    """For all callers at once, as in a forked child, where they and OpenMP's threads are gone."""
    if _own_counts:
        control[Control.FORK], control[Control.WANTED] = 0, _own_counts[0]
        _own_counts.clear()


def with_own_pool(owner: object, threads: int) -> Context:
    """When the owner has gone, the sleeping workers serve the next."""
    try:
        pool = _spare_pools.pop()
    except IndexError:
        with team_lock:  # a fork must know every pool
            pool = _new_pool()
    weakref.finalize(owner, _spare_pools.append, pool)
    pool[Control.WANTED] = threads = min(threads, MAX_THREADS)
    prepare_workers(threads, pool)
    (context := Context()).run(current.set, pool)
    return context


def prepare_workers(threads: int, pool: Array = control) -> None:
    """Gives each its local scratch memory. They start when a kernel first needs them."""
    if threads <= pool[Control.WORKERS] + 1:
        return
    for slot in _slots(pool)[1:threads]:
        if not slot[Slot.LOCAL]:
            slot[Slot.LOCAL] = address_of(immortal(aligned_bytes(THREAD_BYTES, HUGE_PAGE)))
    note_binding(threads, pool)


def worker_ids(pool: Array = control) -> list[int]:
    """The system's numbers for those that are running."""
    return [*map(host.system.thread_id, _slots(pool)[1 : pool[Control.WORKERS] + 1, Slot.HANDLE].tolist())]


def workers_by_local() -> dict[int, tuple[int, str]]:
    """A number and a name for each worker of the current pool, by the address of its local memory."""
    pool = current.get()
    ids = [] if pool[Control.FORK] else worker_ids(pool)  # OpenMP's threads go by their places in the team
    addresses = _slots(pool)[1 : pool[Control.WANTED], Slot.LOCAL].tolist()
    return {at: (ids[n] if n < len(ids) else n + 1, f"worker {n + 1}") for n, at in enumerate(addresses) if at}


def note_binding(threads: int = MAX_THREADS, pool: Array = control) -> None:
    """Tells the pool if OpenMP has bound this thread, so that the workers still to start do not share its core."""
    if pool[Control.WORKERS] + 1 < threads and (binding := host.system.openmp_binding()):
        pool[Control.MASKS] = _masks(binding)


def _slots(pool: Array) -> Array:
    return pool[SLOTS_AT:].reshape(MAX_THREADS, SLOT_WORDS)


@functools.cache
def _masks(sets: tuple[frozenset[int], ...]) -> int:
    bits = [np.isin(np.arange(8 * host.system.MASK_BYTES), [*cores]) for cores in sets]
    return address_of(immortal(np.packbits(bits, bitorder="little")))


def _default_count() -> int:
    asked = leading_number(os.environ.get("OMP_NUM_THREADS", ""), 0)  # later items are for nested teams
    return min(asked or host.system.cores(), MAX_THREADS)


def _register_with_threadpoolctl() -> None:
    try:
        import threadpoolctl
    except ImportError:
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "tilewright"
        filename_prefixes = ("_multiarray_umath",)  # it finds pools by a loaded library, and NumPy's will do

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(min(num_threads, MAX_THREADS))

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


set_num_threads(_default_count())
_register_with_threadpoolctl()
