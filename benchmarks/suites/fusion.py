"""Chains of operations that are written apart, and that the compiler should make one kernel."""

from dataclasses import dataclass

import numpy as np

import tilewright as tw
from benchmarks.harness.timing import Side, WrongResult
from benchmarks.problems.tensors import aligned


@dataclass(frozen=True)
class Chain:
    """Five binary operations on six distinct operands, which together outgrow any cache."""

    shape: tuple[int, int] = (4096, 2048)
    name = "five binary operations on 4096x2048"
    arithmetic, tolerance, rotates = "f32", 1e-6, False

    @property
    def flops(self) -> int:
        return 5 * self.shape[0] * self.shape[1]

    @property
    def nbytes(self) -> int:
        return 7 * 4 * self.shape[0] * self.shape[1]

    def sides(self) -> list[Side]:
        """One program, and then the same operations called one by one."""
        rng = np.random.default_rng(0)
        *operands, fused, apart = (aligned(self.shape, np.float32) for _ in range(8))
        for operand in operands:
            rng.random(dtype=np.float32, out=operand)
        program = tw.compile(lambda a, b, c, d, e, f: ((a + b) * c - d) * e + f, *operands)
        if len(program.kernels) != 1:
            raise WrongResult(f"expected one kernel, got {len(program.kernels)}")

        def one_by_one() -> None:
            result = operands[0]
            for operand, algorithm in zip(operands[1:], ("add", "mul", "sub", "mul", "add")):
                result = tw.binary(result, operand, algorithm, out=apart)

        return [
            Side("tilewright", lambda: program(*operands, out=fused), lambda: fused),
            Side("one by one", one_by_one, lambda: apart),
        ]
