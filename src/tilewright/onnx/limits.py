"""How much a model may ask for. A few bytes can describe more than any machine holds."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.core.desc import MAX_RANK
from tilewright.core.dims import Call, Symbolic
from tilewright.core.errors import InvalidArgument, invalid

MAX_BYTES = 2**31 - 1  # protobuf's own limit
MAX_ELEMENTS = 1 << 40  # attention's scores count too, though they are never stored
MAX_NODES = 200_000  # with functions inlined and loops unrolled
MAX_SUBGRAPHS = 30  # inside one another in the file
MAX_DEPTH = 64  # functions and branches inside one another
MAX_FORKS = 3  # inside one another. Each doubles what follows it.
MAX_SIZES = 2 * MAX_RANK  # in a tensor whose arithmetic is done while compiling: a pair for each axis
MAX_SIZE_PARTS = 4096  # of a symbolic size
MAX_BOUND_PARTS = 256  # of the most that a size from the data can be, which later bounds repeat


def check_shape(shape: Sequence[Any], where: str) -> None:
    """Of the sizes that are known. A zero excuses no other."""
    if len(shape) > MAX_RANK:
        raise invalid(where, f"at most {MAX_RANK} axes", len(shape))
    known = [size for size in shape if isinstance(size, int)]
    if min(known, default=0) < 0 or math.prod(filter(None, known)) > MAX_ELEMENTS:
        raise invalid(where, f"sizes of zero or more, and at most 2**{MAX_ELEMENTS.bit_length() - 1} elements", shape)


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise InvalidArgument(f"expected at most {MAX_NODES} nodes, with functions inlined and loops unrolled")


def is_too_complex(sizes: Iterable[Any], most: int = MAX_SIZE_PARTS) -> bool:
    """Whether a symbolic size has too many parts. Each counts by its depth, since evaluating one recurses."""
    for size in sizes:
        parts, pending = 0, [(size, 1)]
        while pending:
            dim, depth = pending.pop()
            for atoms in dim.terms if isinstance(dim, Symbolic) else ():
                parts += depth * len(atoms)
                pending += [(side, depth + 1) for a in atoms if isinstance(a, Call) for side in (a.left, a.right)]
            if parts > most:
                return True
    return False
