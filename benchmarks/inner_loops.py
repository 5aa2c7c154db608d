"""Estimate the share of peak of the GEMM's inner loops on Arm cores, with llvm-mca. Nothing runs on those cores."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np

import tilewright as tw
from benchmarks.harness import peers
from tilewright.cpu.codegen import jit
from tilewright.cpu.gemm.brgemm import Brgemm
from tilewright.cpu.target import isa

CASES = [("neoverse-n1", "neon_dot"), *(("neoverse-v1", name) for name in ("neon_i8mm", "sve256_i8mm"))]
ITERATIONS = 1000
LLVM = peers.ROOT / ".peers" / "llvm-22"
MCA = LLVM / "bin" / "llvm-mca"


def codes(target: isa.Isa, src: str, weights: str, weight: int = 100) -> list[jit.Code]:
    """Those of a matmul with prepacked weights and whole tiles, for any processor."""
    with isa.using(isa.emulated(target)):
        w = np.full((256, 192), weight, tw.Desc((), weights).dtype.numpy)
        program = tw.compile(lambda x: tw.matmul(x, w), tw.Desc((96, 256), src))
    return [replace(code, isa=target) for code in program.kernels[-1]._codes]


def micro_kernel(target: isa.Isa, src: str, weights: str, weight: int = 100) -> Brgemm:
    kernels = (code for code in codes(target, src, weights, weight) if isinstance(code, Brgemm))
    return max(kernels, key=lambda code: code.rows)


def inner_loop(code: jit.Code) -> list[str]:
    """The instructions of the longest block that branches to itself."""
    blocks = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?\t.*\1\n)", jit.assembly(code), re.MULTILINE)
    bodies = (
        [" ".join(line.split()) for line in body.splitlines() if not line.startswith("\t.")] for _, body in blocks
    )
    return max(bodies, key=len)


def simulate(core: str, lines: list[str]) -> tuple[float, str]:
    """Cycles for each iteration, and the name of a unit, which shows whose scheduling model gave them."""
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "-json"]
    found = json.loads(subprocess.check_output(command, input="\n".join(lines), text=True))
    return found["CodeRegions"][0]["SummaryView"]["TotalCycles"] / ITERATIONS, found["TargetInfo"]["Resources"][0]


def main() -> None:
    if not MCA.exists():
        peers.install(LLVM, "llvm-tools=22")
    print("| Core | Model | ISA | Types | Instruction | Cycles | At peak | Share |\n" + "|---" * 8 + "|")
    for core, name in CASES:
        for types in ("f32", "f32"), ("u8", "s8"):
            loop = inner_loop(micro_kernel(isa.ISAS[name], *types))
            products = [line for line in loop if re.match(r"fmla|fmad|\w+dot|\w+mmla", line)]
            (cycles, unit), (least, _) = simulate(core, loop), simulate(core, products)
            row = core, unit.partition("Unit")[0], name, " x ".join(types), f"{len(products)} {products[0].split()[0]}"
            print("|", " | ".join(row), f"| {cycles:.1f} | {least:.1f} | {least / cycles:.0%} |")


if __name__ == "__main__":
    main()
