"""Race tilewright against its peers. A run with no selection also writes the tables and the chart in docs/."""

import argparse
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import model_report, peers, report
from benchmarks.harness.results import NOTHING_SELECTED, Race, Result, classes, comparable, load, merged, save

PAGE, README = peers.ROOT / "docs" / "performance.md", peers.ROOT / "README.md"
CHART, DATA = PAGE.with_suffix(".svg"), PAGE.with_suffix(".jsonl")
# This suite runs alone, and its figures are stored apart, so that they may come from another machine.
PUBLISHED, PUBLISHED_DATA = "published", DATA.with_suffix(".models.jsonl")

# The functions of suites/registry.py, which cannot be imported until the peers are set up.
SUITES = {
    "conv": "the convolutions of ResNet-50, and as many of other networks, against oneDNN",
    "sequence": "all 53 of ResNet-50's in f32, each reading an earlier one's result, against oneDNN",
    "small": "matmuls from 16x16x16 to 128x128x128, against oneDNN; our time includes the call from Python",
    "matmul": "with packed and with plain weights, against oneDNN",
    "avx2": "conv and matmul in int8, with both sides held to AVX2",
    "other": "depthwise, grouped, 1D and 3D convolutions, and deconvolutions, against oneDNN",
    "backward": "the gradients of the convolutions in conv, against oneDNN; names are like 'res3.3x3 weights'",
    "memory": "softmax, norms, pooling and the like, against oneDNN; names are like 'batch_norm backward'",
    "rnn": "LSTM and GRU in inference, against oneDNN; names are like 'lstm 50x32x512'",
    "attention": "against the faster of torch and oneDNN's Graph API; names are like '8x12/12x384x64 backward'",
    "fusion": "five binary operations on six large operands as one program, against one call for each",
    "programs": "top-k, argsort, suppression, FFT, writes, loops and NumPy functions; names end in race or growth",
    "cliffs": "group norm backward and a reduction over the leading axis, against oneDNN's reference loops",
    "hunt": "500 seeded random problems against oneDNN, worst first; names are like '#20017 matmul ...'",
    "compressed": "f32 and bf16 times u4, s8, fp8 and fp4 weights, against oneDNN; names are like '1x4096x4096 f32:u4'",
    "widened": "f16 operands, fp8 and fp4 weights, and int8 to f16, against our f32",
    "f64": "matmul, against NumPy",
    "sparse": "CSR with 95% zeros times a dense matrix, against SciPy",
    "held": "the bytes that a compiled matmul holds for each 4-bit weight",
    "nchw": "the same convolutions in NCHW, against our channels-last",
    "resnet": "the whole of ResNet-50, against ONNX Runtime",
    "onnx": "`tw.onnx.load` against ONNX Runtime; names are like 'MiniLM quantized'",
    "deploy": "ONNX models in fresh processes and from C; names end in start, export or size, or are 'chat'",
    PUBLISHED: "ONNX files as people ship them, against ONNX Runtime and OpenVINO; names are like 'Piper' and 'OCR'",
    "torch": "torch.compile against eager and Inductor; names end in inference, unfrozen, training, share or shapes",
    "models": "ResNet-50, MobileNetV2, ViT and MiniLM, against the fastest of ONNX Runtime, OpenVINO and torch",
    "chat": "SmolLM2, against transformers and llama.cpp; names are like 'int4 reply' and 'bf16 prompt'",
    "perplexity": "SmolLM2's, with each type of weights; names are like 'int4 with int8 activations'",
    "scaling": "the most threads against one, on a large convolution and a large matmul",
    "balance": "how evenly 16 and 64 threads share each class's work, counted; and that results keep their bits",
    "calls": "the cost of a tiny matmul called from Python",
    "start": "in fresh processes: 'import', 'compile', 'memory', compiling's 'growth' with the graph, and 'crowding'",
}
# To stay short, a run with no selection races the other suites on the most threads only.
ALSO_ON_ONE_THREAD = "conv", "matmul", "memory", "programs"
DTYPES = "f32", "bf16", "int8"
LIMITS = "TILEWRIGHT_MAX_CPU_ISA", "ONEDNN_MAX_CPU_ISA"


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
    add("suites", nargs="*", metavar="SUITE", help=f"default: all but {PUBLISHED}")
    add("--match", action="append", default=[], metavar="TEXT", help="only names that contain TEXT; may be repeated")
    add(
        "--dtype",
        action="append",
        choices=DTYPES,
        help="may be repeated (default: those that the processor multiplies)",
    )
    add("--threads", action="append", type=positive, metavar="N", help="may be repeated (default: 1 and all)")
    add("--batch", action="append", type=positive, metavar="N", help="may be repeated (default: 1 and 16)")
    add("--rounds", type=positive, metavar="N", help="bursts for each side (default: 5, or 3 with no selection)")
    add("--seed", type=int, default=20000, metavar="N", help="of the hunt's first problem (default: %(default)s)")
    add("--save", type=Path, metavar="FILE", help="write the results there too, as docs/performance.jsonl has them")
    add("--isa", choices=("avx2", "sse41"), help="hold tilewright and oneDNN to this instruction set")
    add("--write", action=argparse.BooleanOptionalAction, help="replace in docs/ the figures that this run measures")
    add("--stored", action="store_true", help="run nothing: print the results in docs/, or those that --match picks")
    options = parser.parse_intermixed_args()
    if options.stored and (options.suites or options.dtype or options.threads or options.batch or options.isa):
        parser.error("'--stored' selects by --match alone")
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    if options.isa and not (options.suites and {*options.suites} <= {"conv", "matmul"}):
        parser.error(f"--isa {options.isa!r} is for the suites conv and matmul: name either or both")
    options.is_published = PUBLISHED in options.suites
    if options.is_published and {*options.suites} != {PUBLISHED}:
        parser.error(f"the suite {PUBLISHED!r} runs alone")
    is_part = options.match or options.dtype or options.threads or options.batch
    options.whole = not is_part and (options.is_published or not options.suites)
    options.rounds = options.rounds or (3 if options.whole else 5)
    if options.write is None:
        options.write = options.whole and not options.stored
    return options


def show_stored(match: list[str]) -> None:
    setting, results = load(DATA)
    print(setting)
    previous = None
    for result in results:
        name = f"{result.group} {result.problem}" if isinstance(result, Race) else result.name
        if not match or any(text in name for text in match):
            print(report.progress(result, previous))
            previous = result


def write_page() -> None:
    """From the data file, which rounds what it stores, so that the two always agree."""
    from benchmarks.harness import chart

    setting, results = load(DATA)
    if classes(results):
        chart.draw(results, setting, CHART)
    report.write(PAGE, report.markdown(results, setting, CHART.name))
    report.write(README, report.headlines(results))
    setting, results = load(PUBLISHED_DATA)
    if results:
        report.write(PAGE, model_report.markdown(results, setting), PUBLISHED)
    print(f"\nWrote {PAGE.relative_to(peers.ROOT)} and {README.name}.")


def measure(options: argparse.Namespace) -> str | None:
    """Returns what was wrong, if a result was."""
    start = time.monotonic()
    if options.isa:  # each library reads it once, so it is set before either loads
        os.environ.update(dict.fromkeys(LIMITS, options.isa.upper()))
    peers.set_up()

    from benchmarks.harness import roofline, timing
    from benchmarks.suites import races, registry
    from tilewright.cpu.facts import describe

    threads = options.threads or sorted({1, len(os.sched_getaffinity(0))})
    dtypes, batches = options.dtype or (DTYPES if roofline.has_bf16() else ("f32", "int8")), options.batch or (1, 16)
    selection = races.Selection(options.match, dtypes, threads, batches, options.rounds, options.seed)
    facts = describe()
    machine = f"Processor: {facts['Processor']}; Instruction sets: {facts['Available']}; Caches: {facts['Caches']}"
    held_to = f", in {facts['Instruction set']}" if any(map(os.environ.get, LIMITS)) else ""
    command = f"python -m benchmarks{f' {PUBLISHED}' * options.is_published}"
    used = f" on {max(threads)} threads," * options.is_published
    setting = f"Measured by `{command}`{used} against {peers.versions(options.is_published)}. {machine}."
    print(setting)

    results: list[Result] = []
    data, fault = PUBLISHED_DATA if options.is_published else DATA, None
    earlier = [] if options.whole else comparable(data, setting)
    for name in dict.fromkeys(options.suites or (name for name in SUITES if name != PUBLISHED)):
        try:
            is_short = options.whole and name not in ALSO_ON_ONE_THREAD
            for result in getattr(registry, name)(replace(selection, threads=threads[-1:]) if is_short else selection):
                if isinstance(result, Race):
                    result = replace(result, group=replace(result.group, title=result.group.title + held_to))
                print(report.progress(result, results[-1] if results else None), flush=True)
                results.append(result)
        except timing.WrongResult as error:
            fault = f"Wrong result: {error}"
        if options.write and results:  # so that a run that is stopped keeps what it has measured
            save(data, setting, merged(earlier, results))
        if fault:
            break
    if not results:
        sys.exit(fault or NOTHING_SELECTED)
    if options.save:
        save(options.save, setting, results)
    if slowest := report.slowest(results):
        print(f"\nWorst first:\n\n{report.table(slowest)}")
    if classes(results):
        print(f"\n{report.table(report.summary(results))}")
    if options.is_published:
        print(model_report.markdown(results, ""))
    print(f"\nIt took {time.monotonic() - start:.0f} s.")
    return fault


def main() -> None:
    options = parse()
    fault = show_stored(options.match) if options.stored else measure(options)
    if options.write:
        write_page()
    sys.exit(fault)


if __name__ == "__main__":
    main()
