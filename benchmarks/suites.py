"""The suites. Each takes the user's selection and yields its results as they come."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import tilewright as tw
from tilewright.cpu import limits

from . import dnnl, onednn, ours, shapes, startup
from .problems import Problem
from .results import Figure, Group, Race, Result
from .timing import Side, WrongResult, race


@dataclass(frozen=True)
class Selection:
    match: Sequence[str]
    threads: Sequence[int]
    batches: Sequence[int]
    rounds: int

    def wants(self, name: str) -> bool:
        return not self.match or any(text in name for text in self.match)

    def each_thread_count(self) -> Iterator[int]:
        """Sets the number of threads of both libraries, and yields it."""
        for threads in self.threads:
            tw.set_num_threads(threads)
            dnnl.set_num_threads(threads)
            yield threads


def conv(selection: Selection) -> Iterator[Result]:
    for batch in selection.batches:
        yield from _against_onednn(selection, f"conv f32, batch {batch}", shapes.resnet_layers(batch))


def matmul(selection: Selection) -> Iterator[Result]:
    for weights in "packed", "plain":
        yield from _against_onednn(selection, f"matmul f32, {weights} weights", shapes.matmuls(weights == "packed"))


def nchw(selection: Selection) -> Iterator[Result]:
    for batch in selection.batches:
        for threads in selection.each_thread_count():
            group = Group(f"conv f32 in NCHW, batch {batch}", threads, "our channels-last")
            for problem, usual in zip(shapes.resnet_layers(batch, channels_last=False), shapes.resnet_layers(batch)):
                if selection.wants(problem.name):
                    operands, src = usual.operands(), problem.src.zeros()
                    src[...] = operands.src.values
                    side = ours.side(problem, operands._replace(src=operands.src._replace(values=src)))
                    yield _race(selection, group, problem, side, [ours.side(usual, operands, "channels-last")])


def resnet(selection: Selection) -> Iterator[Result]:
    if not selection.wants(name := "ResNet-50"):
        return
    from examples import classify  # slow to import, like ONNX Runtime, and no other suite needs them

    from . import models

    network, pixels = classify.load_resnet(), classify.preprocess(classify.load_photograph())
    model, flops = models.export(network)
    for threads in selection.each_thread_count():
        sides = models.tilewright_side(network, pixels), models.onnxruntime_side(network, model, pixels, threads)
        times = race(sides, tolerance=1e-4, rounds=3 * selection.rounds)  # a burst holds few calls this long
        group = Group("ResNet-50 whole, batch 1", threads, "ONNX Runtime")
        yield Race(group, name, *times, sides[1].name, flops, flops / _peak_flops(threads))


def scaling(selection: Selection) -> Iterator[Result]:
    threads = max(selection.threads)
    for problem in shapes.large(max(selection.batches)):
        if threads > 1 and selection.wants(problem.name):
            operands, sides = problem.operands(), []
            for count, name in (threads, "tilewright"), (1, "one thread"):
                prepare = functools.partial(tw.set_num_threads, count)
                prepare()
                sides.append(replace(ours.side(problem, operands, name), prepare=prepare))
            yield _race(selection, Group("scaling", threads, "our one thread"), problem, sides[0], sides[1:])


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
    for name, measure in measures.items():
        if selection.wants(name):
            yield from measure()


def _against_onednn(selection: Selection, title: str, problems: Iterable[Problem]) -> Iterator[Race]:
    problems = [problem for problem in problems if selection.wants(problem.name)]
    for threads in selection.each_thread_count():
        group = Group(title, threads, "oneDNN")
        for problem in problems:
            operands = problem.operands()
            yield _race(selection, group, problem, ours.side(problem, operands), onednn.sides(problem, operands))


def _race(selection: Selection, group: Group, problem: Problem, side: Side, rivals: Sequence[Side]) -> Race:
    """Our side against the fastest of its rivals."""
    try:
        time, *times = race([side, *rivals], problem.tolerance, selection.rounds)
    except WrongResult as error:
        raise WrongResult(f"{problem.name} ({group}): {error}") from None
    theirs, implementation = min(zip(times, (rival.name for rival in rivals)))
    side.prepare()  # the limits are those of our side's number of threads
    limit = max(problem.flops / _peak_flops(group.threads), problem.nbytes / limits.bandwidth(problem.nbytes))
    return Race(group, problem.name, time, theirs, implementation, problem.flops, limit)


@functools.cache
def _peak_flops(threads: int) -> float:
    tw.set_num_threads(threads)
    return limits.peak_flops()
