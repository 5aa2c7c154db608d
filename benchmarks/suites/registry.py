"""A function for each suite that the command line names. It takes the selection, and yields results as they come."""

import contextlib
import functools
import itertools
import math
import operator
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.backends import dnnl, onednn, onednn_passes, our_passes, ours
from benchmarks.harness import peers, roofline
from benchmarks.harness.results import NOTHING_SELECTED, Figure, Group, Race, Result, load
from benchmarks.harness.timing import Side, race
from benchmarks.problems import draws, networks, shapes
from benchmarks.problems.passes import Pass
from benchmarks.problems.products import Operands, Problem
from benchmarks.problems.tensors import Data, Tensor
from benchmarks.suites import recurrent, startup
from benchmarks.suites import sequence as chain
from benchmarks.suites.fusion import Chain
from benchmarks.suites.races import (
    Selection,
    limit_from_memory,
    onednn_sides,
    race_passes,
    race_products,
    race_sides,
    saturates,
)
from tilewright.cpu.target import isa

HUNTED = 500


def conv(selection: Selection) -> Iterator[Result]:
    for dtype, batch in itertools.product(selection.dtypes, selection.batches):
        classes: dict[str, list[Problem]] = {}
        for problem in *shapes.resnet_layers(batch), *networks.convolutions(batch):
            is_3x3 = problem.weights.shape[2] == 3 and problem.stride == 1  # where Winograd's method applies
            kind = "" if dtype != "f32" else ", 3x3 of stride 1" if is_3x3 else ", the others"
            classes.setdefault(f"conv {dtype}{kind}, batch {batch}", []).append(shapes.typed(problem, dtype))
        for title, problems in classes.items():
            yield from _against_onednn(selection, title, problems, with_uniform=batch == selection.batches[0])


def _against_onednn(selection: Selection, title: str, problems: list[Problem], with_uniform: bool) -> Iterator[Race]:
    """Only without VNNI does our speed depend on the values of constant weights."""
    yield from race_products(selection, title, problems, "oneDNN", onednn_sides)
    if with_uniform and saturates() and problems[0].src.is_integer:
        uniform = (replace(problem, is_uniform=True) for problem in problems)
        yield from race_products(selection, f"{title}, uniform", uniform, "oneDNN", onednn_sides)


def avx2(selection: Selection) -> Iterator[Result]:
    """In a process of its own, since each library chooses its instruction set once."""
    if not isa.runs_here(isa.ISAS["avx2"]):
        return
    options = {"match": selection.match, "threads": selection.threads, "batch": selection.batches}
    arguments = [f"--{name}={value}" for name, values in options.items() for value in values]
    with tempfile.TemporaryDirectory() as folder:
        arguments += "--dtype=int8", "--isa=avx2", f"--rounds={selection.rounds}", f"--save={folder}/results"
        command = sys.executable, "-m", "benchmarks", "conv", "matmul", *arguments
        process = subprocess.run(command, cwd=peers.ROOT, capture_output=True, text=True)
        if process.returncode and NOTHING_SELECTED not in process.stderr:
            sys.exit(process.stderr)
        yield from load(Path(folder, "results"))[1]


def sequence(selection: Selection) -> Iterator[Result]:
    for threads in selection.each_thread_count():
        group = Group("ResNet-50's 53 convolutions in sequence", threads, "oneDNN")
        for batch in selection.batches:
            if selection.wants(name := f"batch {batch}"):
                links = chain.links(batch)
                sides, flops = (chain.our_side(links), chain.onednn_side(links)), sum(k.layer.flops for k in links)
                times = race(sides, tolerance=1e-4, rounds=2 * selection.rounds)
                yield Race(group, name, *times, sides[1].name, flops, flops / roofline.peak_flops(threads))


def small(selection: Selection) -> Iterator[Result]:
    yield from race_products(selection, "small", shapes.small() + networks.small(), "oneDNN", onednn.sides)


def matmul(selection: Selection) -> Iterator[Result]:
    for dtype, packed in itertools.product(selection.dtypes, (True, False)):
        problems = [shapes.typed(problem, dtype) for problem in shapes.matmuls(packed) + networks.matmuls(packed)]
        title = f"matmul {dtype}, {'packed' if packed else 'plain'} weights"
        yield from _against_onednn(selection, title, problems, with_uniform=packed)


def other(selection: Selection) -> Iterator[Result]:
    problems = shapes.other_layers() + networks.other_layers()
    yield from race_products(selection, "conv, other", problems, "oneDNN", onednn.sides)


def backward(selection: Selection) -> Iterator[Result]:
    layers = shapes.resnet_layers(16) + networks.convolutions(16)
    yield from race_passes(selection, "conv, backward", shapes.gradients(layers))


def memory(selection: Selection) -> Iterator[Result]:
    yield from race_passes(selection, "memory-bound, forward", shapes.memory_forward() + networks.memory_forward())
    yield from race_passes(selection, "memory-bound, backward", shapes.memory_backward() + networks.memory_backward())


def rnn(selection: Selection) -> Iterator[Result]:
    for threads in selection.each_thread_count():
        group = Group("rnn", threads, "oneDNN")
        for problem in recurrent.PROBLEMS:
            if selection.wants(problem.name):
                operands = problem.operands()
                side, rival = recurrent.our_side(problem, operands), recurrent.onednn_side(problem, operands)
                yield race_sides(selection, group, problem, [side], [rival])


def attention(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import attention as problems  # it needs torch, which is slow to import

    passes = [(False, problems.PROBLEMS, "torch or oneDNN"), (True, problems.TRAINED, "torch")]
    for (backward, shapes_of_pass, peer), dtype in itertools.product(passes, selection.among("f32", "bf16")):
        for threads in selection.each_thread_count():
            group = Group(f"attention{' backward' * backward} {dtype}", threads, peer)
            for problem in (replace(shape, arithmetic=dtype, backward=backward) for shape in shapes_of_pass):
                if selection.wants(f"{problem.name} {'backward' if backward else 'forward'}"):
                    side, *rivals = problems.sides(problem, threads)
                    yield race_sides(selection, group, problem, [side], rivals)
    if selection.wants("memory"):
        yield from startup.attention_memory()


def fusion(selection: Selection) -> Iterator[Result]:
    if selection.wants((problem := Chain()).name):
        for threads in selection.each_thread_count():
            group, (side, rival) = Group("fusion", threads, "our separate calls"), problem.sides()
            yield race_sides(selection, group, problem, [side], [rival])


def programs(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites.programs import results  # it needs torch, which is slow to import

    yield from results(selection)


def cliffs(selection: Selection) -> Iterator[Result]:
    for problem in *shapes.memory_backward(), *shapes.memory_forward():
        if problem.name in ("group_norm backward", "reduce axis 0"):
            yield from race_passes(selection, f"cliff: {problem.name}", [problem], races_references=True)


def hunt(selection: Selection) -> Iterator[Result]:
    """Seeds are taken in turn until oneDNN has had more than a reference loop for enough of them."""
    for threads in selection.each_thread_count():
        group, raced = Group("random problems", threads, "oneDNN"), 0
        for problem in map(draws.problem, range(selection.seed, selection.seed + 4 * HUNTED)):
            if raced < HUNTED and selection.wants(problem.name):
                operands, is_pass = problem.operands(), isinstance(problem, Pass)
                with contextlib.suppress(dnnl.Unimplemented):
                    rivals = (onednn_passes.sides if is_pass else onednn_sides)(problem, operands)
                    if rivals and not dnnl.is_reference(rivals[0].name):
                        sides = our_passes.sides(problem, operands) if is_pass else [ours.side(problem, operands)]
                        yield race_sides(selection, group, problem, sides, rivals)
                        raced += 1


def compressed(selection: Selection) -> Iterator[Result]:
    for dtype, (title, rows) in itertools.product(shapes.COMPRESSED_TYPES, shapes.LANGUAGE_ROWS.items()):
        cases = itertools.product(selection.among("f32", "bf16"), rows, shapes.LANGUAGE_WEIGHTS)
        problems = (shapes.compressed(m, k, n, activations, dtype) for activations, m, (k, n) in cases)
        yield from race_products(selection, f"{dtype} weights, {title}", problems, "oneDNN", onednn.sides)


def widened(selection: Selection) -> Iterator[Result]:
    def all_f32(problem: Problem, operands: Operands) -> list[Side]:
        plain = shapes.matmul(*problem.src.shape, problem.dst.shape[1], packed=True)
        real = operands._replace(src=Data(operands.src.real()), weights=Data(operands.weights.real()))
        return [ours.side(plain, real, "f32")]

    def to_f32(problem: Problem, operands: Operands) -> list[Side]:
        return [ours.side(replace(problem, dst=Tensor(problem.dst.shape)), operands, "to f32")]

    problems = []
    for k, n in shapes.LANGUAGE_WEIGHTS:
        half = shapes.typed(shapes.matmul(256, k, n, packed=True), "f16")
        problems.append(replace(half, name=f"{half.name} f16:f16"))
        problems += (shapes.compressed(256, k, n, "f32", dtype) for dtype in ("f8_e4m3", "f4_e2m1"))
    yield from race_products(selection, "f16, fp8 and fp4", problems, "our f32", all_f32)
    problem = shapes.typed(shapes.matmul(128, 1024, 1024, packed=True), "int8")
    problem = replace(problem, dst=Tensor(problem.dst.shape, "f16"))
    yield from race_products(selection, "int8 to f16", [problem], "our int8 to f32", to_f32)


def f64(selection: Selection) -> Iterator[Result]:
    def numpy(problem: Problem, operands: Operands) -> list[Side]:
        out = problem.dst.zeros()
        return [Side("OpenBLAS", lambda: np.matmul(operands.src.values, operands.weights.values, out), lambda: out)]

    problems = (shapes.typed(problem, "f64") for problem in shapes.matmuls(packed=False))
    yield from race_products(selection, "matmul f64, plain weights", problems, "NumPy", numpy)


def sparse(selection: Selection) -> Iterator[Result]:
    import scipy.sparse  # slow to import

    for threads in selection.each_thread_count():
        group = Group("CSR with 95% zeros", threads, "SciPy")
        for problem in shapes.sparse():
            if selection.wants(problem.name):
                operands, rng = problem.operands(), np.random.default_rng(0)
                kept = rng.random(problem.src.shape, np.float32) < problem.density
                src = scipy.sparse.csr_array(operands.src.values * kept)
                side = ours.side(problem, operands._replace(src=Data(src)))
                product = functools.partial(operator.matmul, src, operands.weights.values)
                yield race_sides(selection, group, problem, [side], [Side("csr_array", product, product)])


def held(selection: Selection) -> Iterator[Result]:
    for dtype in "u4", "f4_e2m1":
        problem = shapes.compressed(1, *shapes.LANGUAGE_WEIGHTS[0], "f32", dtype)
        if selection.wants(problem.name):
            each = ours.held(replace(problem, rotates=False)) / math.prod(problem.weights.shape)
            yield Figure(f"Held by a compiled matmul for each {dtype} weight, in groups of {shapes.GROUP}", each, "B")


def nchw(selection: Selection) -> Iterator[Result]:
    def channels_last(problem: Problem, operands: Operands) -> list[Side]:
        src, dst = (replace(tensor, channels_last=True) for tensor in (problem.src, problem.dst))
        values = src.zeros()
        values[...] = operands.src.values
        operands = operands._replace(src=operands.src._replace(values=values))
        return [ours.side(replace(problem, src=src, dst=dst), operands, "channels-last")]

    for dtype, batch in itertools.product(selection.among("f32", "int8"), selection.batches):
        problems = (shapes.typed(problem, dtype) for problem in shapes.resnet_layers(batch, channels_last=False))
        title = f"conv {dtype} in NCHW, batch {batch}"
        yield from race_products(selection, title, problems, "our channels-last", channels_last)


def resnet(selection: Selection) -> Iterator[Result]:
    if not selection.wants(name := "ResNet-50"):
        return
    from benchmarks.suites import models as files
    from examples import classify  # slow to import, like ONNX Runtime, and no other suite needs them

    network, pixels = classify.load_resnet(), classify.preprocess(classify.load_photograph())
    model, flops = files.export(network)
    for threads in selection.each_thread_count():
        sides = files.tilewright_side(network, pixels), files.onnxruntime_side(network, model, pixels, threads)
        times = race(sides, tolerance=1e-4, rounds=3 * selection.rounds)  # a burst holds few calls this long
        group = Group("ResNet-50 whole, batch 1", threads, "ONNX Runtime")
        yield Race(group, name, *times, sides[1].name, flops, flops / roofline.peak_flops(threads))


def onnx(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import loaded  # slow to import

    for threads in selection.each_thread_count():
        yield from loaded.races(selection.wants, threads, selection.rounds, roofline.peak_flops(threads))


def deploy(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import deployed  # slow to import

    tw.set_num_threads(max(selection.threads))
    yield from deployed.figures(selection.wants, selection.rounds)


def published(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import shipped  # slow to import

    yield from shipped.figures(selection.wants, max(selection.threads), selection.rounds)


def torch(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import compiled  # slow to import

    for threads in selection.each_thread_count():
        yield from compiled.results(selection.wants, threads, selection.rounds, roofline.peak_flops(threads))


def models(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import contest  # slow to import

    for threads in selection.each_thread_count():
        peak = functools.partial(roofline.peak_flops, threads)
        yield from contest.races(selection.wants, selection.dtypes, threads, selection.rounds, peak)


def chat(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import language  # slow to import

    for threads in selection.each_thread_count():
        limit = functools.partial(limit_from_memory, threads)
        for stage in language.STAGES:
            if names := [name for name in language.PRECISIONS if selection.wants(f"{name} {stage.name}")]:
                yield from stage.races(names, threads, selection.rounds, roofline.has_bf16(), limit)


def perplexity(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites import language

    tw.set_num_threads(threads := max(selection.threads))
    yield from language.perplexities(selection.wants, threads)


def scaling(selection: Selection) -> Iterator[Result]:
    threads = max(selection.threads)
    for problem in shapes.large(max(selection.batches)):
        if threads > 1 and selection.wants(problem.name):
            operands, sides = problem.operands(), []
            for count, name in (threads, "tilewright"), (1, "one thread"):
                prepare = functools.partial(tw.set_num_threads, count)
                prepare()
                sides.append(replace(ours.side(problem, operands, name), prepare=prepare))
            yield race_sides(selection, Group("scaling", threads, "our one thread"), problem, sides[:1], sides[1:])


def balance(selection: Selection) -> Iterator[Result]:
    from benchmarks.suites.balance import figures  # it needs torch, which is slow to import

    yield from figures(selection.wants)


def calls(selection: Selection) -> Iterator[Result]:
    tw.set_num_threads(max(selection.threads))
    problem = shapes.matmul(16, 16, 16, packed=False)
    operands = problem.operands()
    a, b, out = operands.src.values, operands.weights.values, operands.dst.values
    program = tw.compile(tw.matmul, a, b)
    ways = {
        "program(a, b, out=y)": lambda: program(a, b, out=out),
        "program(a, b)": lambda: program(a, b),
        "tw.matmul(a, b, out=y)": lambda: tw.matmul(a, b, out=out),
        "tw.matmul(a, b)": lambda: tw.matmul(a, b),
    }
    sides = [Side(name, call, call) for name, call in ways.items() if selection.wants(f"{problem.name} {name}")]
    times = race([*sides, *onednn.sides(problem, operands)], problem.tolerance, selection.rounds)
    for side, time in zip(sides, times):
        yield Figure(f"A {problem.name} matmul as `{side.name}`", time)


def start(selection: Selection) -> Iterator[Result]:
    measures = {"import": startup.import_time, "compile": startup.compile_times, "memory": startup.peak_memory}
    measures |= {"growth": startup.growth, "crowding": startup.crowding}
    for name, measure in measures.items():
        if selection.wants(name):
            yield from measure()
