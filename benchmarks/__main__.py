"""Race tilewright against its peers. A run with no selection also writes the table and the chart in docs/."""

import argparse
import os
import sys

from . import peers, report
from .results import Result, classes, load, merged, save

PAGE = peers.ROOT / "docs" / "performance.md"
CHART, RECORD = PAGE.with_suffix(".svg"), PAGE.with_suffix(".jsonl")

# The functions of suites.py, which cannot be imported until the peers are set up.
SUITES = {
    "conv": "ResNet-50's convolutions, against oneDNN",
    "matmul": "with packed and with plain weights, against oneDNN",
    "compressed": "f32 and bf16 times u4, s8, fp8 and fp4 weights, against oneDNN; names are like '1x4096x4096 f32:u4'",
    "widened": "f16 operands, fp8 and fp4 weights, and int8 to f16, against our f32",
    "f64": "matmul, against NumPy",
    "sparse": "CSR with 95% zeros times a dense matrix, against SciPy",
    "held": "the bytes that a compiled matmul holds for each 4-bit weight",
    "nchw": "the same convolutions in NCHW, against our channels-last",
    "resnet": "the whole of ResNet-50, against ONNX Runtime",
    "scaling": "the most threads against one, on a large convolution and a large matmul",
    "calls": "the cost of a tiny matmul called from Python",
    "start": "import time, compile time and memory, in fresh processes",
}
DTYPES = "f32", "bf16", "int8"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<12}{text}" for name, text in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all")
    add("--match", action="append", default=[], metavar="TEXT", help="only names that contain TEXT; may be repeated")
    add("--dtype", action="append", choices=DTYPES, help="for conv, matmul, compressed and nchw; may be repeated")
    add("--threads", action="append", type=positive, metavar="N", help="may be repeated (default: 1 and all)")
    add("--batch", action="append", type=positive, metavar="N", help="may be repeated (default: 1 and 16)")
    add("--rounds", type=positive, default=5, metavar="N", help="bursts for each side (default: %(default)s)")
    add("--write", action=argparse.BooleanOptionalAction, help="replace in docs/ the figures that this run measures")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    options.whole = not (options.suites or options.match or options.dtype or options.threads or options.batch)
    if options.write is None:
        options.write = options.whole
    return options


def main() -> None:
    options = parse()
    peers.set_up()

    import tilewright.cpu

    from . import suites, timing

    threads = options.threads or sorted({1, len(os.sched_getaffinity(0))})
    dtypes, batches = options.dtype or DTYPES, options.batch or (1, 16)
    selection = suites.Selection(options.match, dtypes, threads, batches, options.rounds)
    facts = tilewright.cpu.describe()
    machine = "; ".join(f"{key}: {facts[key]}" for key in ("Processor", "Instruction set", "Caches"))
    setting = f"Measured by `python -m benchmarks` against {peers.versions()}. {machine}."
    print(setting)

    results: list[Result] = []
    try:
        for name in dict.fromkeys(options.suites or SUITES):
            for result in getattr(suites, name)(selection):
                print(report.progress(result, results[-1] if results else None), flush=True)
                results.append(result)
    except timing.WrongResult as error:
        sys.exit(f"Wrong result: {error}")
    if not results:
        sys.exit("The selection holds no problem.")
    if classes(results):
        print(f"\n{report.table(report.summary(results))}")

    if options.write:
        from . import chart

        PAGE.parent.mkdir(exist_ok=True)
        results = merged([] if options.whole else load(RECORD, setting), results)
        save(RECORD, setting, results)
        if classes(results):
            chart.draw(results, setting, CHART)
        report.write(PAGE, report.markdown(results, setting, CHART.name, RECORD.name))
        print(f"\nWrote {PAGE.relative_to(peers.ROOT)}.")


if __name__ == "__main__":
    main()
