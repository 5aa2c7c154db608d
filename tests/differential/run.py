"""Draws problems until enough have run, and prints each that fails with its seed.

Some of oneDNN's fast kernels are wrong in corners. So where one disagrees, its reference implementation decides.
"""

import collections
import traceback

from benchmarks.backends import dnnl

from . import elementwise, movement, norms, products, recurrent
from .trial import Trial

PRIMITIVES = {
    name: getattr(module, name)
    for module in (elementwise, movement, norms, products, recurrent)
    for name in module.__all__
}
DRAWS_PER_PROBLEM = 32  # without AVX-512, oneDNN refuses most problems that have a 16-bit or 8-bit float


def main(names, count, first_seed=0):
    dnnl.set_num_threads(1)
    chosen = PRIMITIVES if names == "all" else names.split(",")
    return not all([passes(name, int(count), int(first_seed)) for name in chosen])  # noqa: C419


def passes(name, count, first_seed):
    tally = collections.Counter()
    for seed in range(first_seed, first_seed + count * DRAWS_PER_PROBLEM):
        tally[outcome(name, seed)] += 1
        if has_enough := tally.total() - tally["refused"] == count:
            break
    print(f"{name}:", ", ".join(f"{number} {kind}" for kind, number in sorted(tally.items())), flush=True)
    return has_enough and not tally["failed"]


def outcome(name, seed):
    for plainest in (False, True):
        trial = Trial(seed, plainest)
        try:
            PRIMITIVES[name](trial)
            assert trial.compared, "nothing was compared"
            return "agreed with the reference alone" if plainest else "agreed"
        except dnnl.Unimplemented:
            if not plainest:
                return "refused"
        except Exception:
            report = f"{name}, seed {seed}:", *trial.story, f"\n{traceback.format_exc(-1)}"
    print(*report, flush=True)
    return "failed"
