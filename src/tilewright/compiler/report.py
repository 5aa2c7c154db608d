"""What a program says about its kernels."""

from collections.abc import Callable, Sequence

from tilewright.core.dims import Dim, Sizes, evaluate, product, symbols
from tilewright.core.errors import printable
from tilewright.engine.machine import Executable
from tilewright.kernels.attention import OverScores
from tilewright.kernels.control import Marker
from tilewright.kernels.plan import Contract, Kernel

Names = Sequence[tuple[str, ...]]  # for each kernel, the model's own nodes
_MOST_NAMES = 6  # in a row


def explain(executable: Executable, names: Names = ()) -> str:
    rows = [
        [str(number), info.name, ", ".join(info.ops), _loops(kernel, str), info.isa]
        for number, (info, kernel) in enumerate(zip(executable.kernel_infos(), executable.kernels), 1)
    ]
    return _with_names(table(["", "Kernel", "Operations", "Loops", "ISA"], rows, numeric_from=5), names)


def profile(executable: Executable, sizes: Sizes, seconds: Sequence[float], names: Names) -> str:
    def speed(time: float, operations: int, nbytes: int) -> list[str]:
        if not time:  # repeated no times
            return ["0.000", "", ""]
        return [
            f"{time * 1e3:.3f}",
            f"{operations / time / 1e9:.0f}" if operations else "",
            f"{nbytes / time / 1e9:.1f}" if nbytes else "",
        ]

    def loop(size: Dim) -> str:
        return str(evaluate(size, sizes) if symbols([size]) <= sizes.keys() else size)

    rows, work = [], [(0, 0)] * len(seconds)
    if not any(isinstance(kernel, Marker) for kernel in executable.kernels):  # or else the data decides the work
        work = [_work(kernel, sizes) for kernel in executable.kernels]
    for number, (info, kernel) in enumerate(zip(executable.kernel_infos(), executable.kernels)):
        cells = info.name, ", ".join(info.ops), _loops(kernel, loop), *speed(seconds[number], *work[number])
        rows.append([str(number + 1), *cells])
    if rows:
        rows.append(["", "all", "", "", *speed(sum(seconds), *map(sum, zip(*work)))])
    head = ["", "Kernel", "Operations", "Loops", "ms", "GFLOP/s", "GB/s"]
    return _with_names(table(head, rows, numeric_from=4), names)


def _with_names(text: str, names: Names) -> str:
    """They come last, since they are long."""
    if not any(names):
        return text
    lines = text.splitlines()
    width, cells = max(map(len, lines)), ["Nodes", *map(_listed, names), ""]
    return "\n".join(f"{line:{width}}  {cell}".rstrip() for line, cell in zip(lines, cells))


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 2], f"({len(names) - _MOST_NAMES + 1} more)", names[-1]]
    return printable(", ".join(names))


def _loops(kernel: Kernel, text: Callable[[Dim], str]) -> str:
    return " x ".join(map(text, kernel.sizes)) + (f", {text(kernel.repeat.count)} times" if kernel.repeat else "")


def _work(kernel: Kernel, sizes: Sizes) -> tuple[int, int]:
    """The operations of its sums of products, masked ones included, and the bytes of the buffers that it touches."""
    operations = 2 * evaluate(product(kernel.sizes), sizes) * kernel.dot.k_pack if isinstance(kernel, Contract) else 0
    if isinstance(kernel, OverScores):
        operations = 2 * evaluate(kernel.multiplications, sizes)
    operations *= evaluate(kernel.repeat.count, sizes) if kernel.repeat else 1
    return operations, sum(abs(evaluate(buffer.nbytes, sizes)) for buffer in kernel.buffers())


def table(head: list[str], rows: list[list[str]], numeric_from: int) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows)]
    aligners = [str.rjust if not 0 < place < numeric_from else str.ljust for place in range(len(head))]
    lines = ("  ".join(align(*cell) for align, cell in zip(aligners, zip(row, widths))) for row in (head, *rows))
    return "\n".join(line.rstrip() for line in lines)
