"""Models from the hub through `torch.compile`, against eager mode and Inductor."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import transformers

import tilewright.torch
from benchmarks.harness.flops import count_flops
from benchmarks.harness.results import Figure, Group, Race, Result
from benchmarks.harness.timing import Side, race
from benchmarks.suites import frozen

TRAINING_BATCH = 8
FROZEN = {"freezing": True}


@dataclass(frozen=True)
class Model:
    name: str
    repository: str
    kind: type
    batch: int
    tokens: int = 0  # none for a model of images

    def load(self) -> torch.nn.Module:
        return self.kind.from_pretrained(self.repository).eval()

    def inputs(self, batch: int = 0, tokens: int = 0) -> dict[str, torch.Tensor]:
        generator, batch = torch.Generator().manual_seed(0), batch or self.batch
        if not self.tokens:
            return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)}
        ids = torch.randint(1000, 20000, (batch, tokens or self.tokens), generator=generator)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def problem(self, batch: int = 0) -> str:
        return f"{self.name}, {batch or self.batch}" + (f" x {self.tokens} tokens" if self.tokens else " x 224 x 224")


class Untrained(Model):
    """With seeded random weights, which take as long as trained ones. Its batch norms have seen random images."""

    def load(self) -> torch.nn.Module:
        torch.manual_seed(0)
        module = self.kind(self.kind.config_class(num_labels=1000, tf_padding=False))
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
                torch.nn.init.constant_(layer.bias, 2)  # with half of the ReLUs off, each layer would magnify roundings
        with torch.no_grad():
            module.train()(**self.inputs(8))
        return module.eval()


MOBILENET = Untrained("MobileNetV2", "", transformers.MobileNetV2ForImageClassification, 1)
RESNET = Model("ResNet-50", "microsoft/resnet-50", transformers.AutoModelForImageClassification, 1)
MINILM = Model("MiniLM", "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, 8, 128)
VIT = Model("ViT", "google/vit-base-patch16-224", transformers.AutoModelForImageClassification, 1)
GPT2 = Model("DistilGPT2", "distilbert/distilgpt2", transformers.AutoModelForCausalLM, 1, 128)


def results(wants: Callable[[str], bool], threads: int, rounds: int, peak_flops: float) -> Iterator[Result]:
    torch.set_num_threads(threads)
    contests = [  # a word for `--match`, the class, and its models
        ("inference", "inference", functools.partial(_inference, is_frozen=True), (RESNET, MINILM)),
        ("unfrozen", "inference without freezing", _inference, (RESNET, MINILM, VIT, GPT2)),
        ("training", "training", _training, (RESNET, MINILM)),
    ]
    for word, title, measure, models in contests:
        for model in [model for model in models if wants(f"{model.name} {word}")]:
            torch.compiler.reset()
            problem, flops, ours, rivals = measure(model)
            own, *times = race([ours, *(side for _, side in rivals)], tolerance=1e-3, rounds=rounds)
            for peer in dict(rivals):
                theirs, name = min((spent, side.name) for spent, (by, side) in zip(times, rivals) if by == peer)
                group = Group(f"torch.compile, {title}", threads, peer)
                yield Race(group, problem, own, theirs, name, flops, flops / peak_flops)
    yield from frozen.results(wants, threads, rounds, peak_flops)
    for model in RESNET, MINILM, VIT, GPT2:
        if wants(f"{model.name} share"):
            yield Figure(f"torch.compile: time still in torch, {model.problem()}", 100 * _share_in_torch(model), "%")
    if wants("MiniLM length"):
        yield Figure("torch.compile: the extra time for a new length, MiniLM", _new_length(MINILM))


def _layouts(model: Model, module: torch.nn.Module, inputs: dict) -> Iterator[tuple[str, torch.nn.Module, dict]]:
    """The peer gets its best, so images also come channels-last."""
    yield "as loaded", copy.deepcopy(module), inputs
    if not model.tokens:
        last = {"memory_format": torch.channels_last}
        yield "channels-last", copy.deepcopy(module).to(**last), {k: v.contiguous(**last) for k, v in inputs.items()}


def inference_sides(
    model: Model, module: torch.nn.Module, inputs: dict, is_frozen: bool, dtype: str = "f32"
) -> list[Side]:
    """Ours and Inductor's, both frozen or neither, and eager mode's in each layout."""

    def side(name: str, module: Callable, inputs: dict) -> Side:
        call = torch.no_grad()(lambda: module(**inputs)[0])
        call = torch.autocast("cpu", torch.bfloat16)(call) if dtype == "bf16" else call
        return Side(name, call, lambda: call().float().numpy())

    inductor = side("Inductor, freezing" if is_frozen else "Inductor", torch.compile(module, dynamic=False), inputs)
    with torch._inductor.config.patch(freezing=is_frozen):
        inductor.call()
    eager = [side(f"eager, {name}", *rest) for name, *rest in _layouts(model, module, inputs)]
    ours = torch.compile(module, backend="tilewright", dynamic=False, options={"freezing": is_frozen})
    return [side("tilewright", ours, inputs), inductor, *eager]


def _inference(model: Model, is_frozen: bool = False) -> tuple[str, int, Side, list[tuple[str, Side]]]:
    ours, inductor, *eager = inference_sides(model, model.load(), model.inputs(), is_frozen)
    return (
        model.problem(),
        count_flops(eager[0].call),
        ours,
        [("Inductor", inductor), *(("eager torch", s) for s in eager)],
    )


def _training(model: Model) -> tuple[str, int, Side, list[tuple[str, Side]]]:
    """Forward, backward and a step of SGD, with dropout. What is checked is the first step's result."""

    def side(name: str, module: torch.nn.Module, inputs: dict) -> Side:
        optimizer, firsts = torch.optim.SGD(module.parameters(), lr=1e-4), []

        def step() -> None:
            torch.manual_seed(0)
            result = module(**inputs)[0]
            result.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if not firsts:
                firsts.append(result.detach())

        return Side(name, step, lambda: firsts[0].numpy())

    module, inputs = model.load().train(), model.inputs(TRAINING_BATCH)
    eager = [("eager torch", side(*layout)) for layout in _layouts(model, module, inputs)]
    ours = side("tilewright", torch.compile(module, backend="tilewright", dynamic=False), inputs)
    return model.problem(TRAINING_BATCH), count_flops(eager[0][1].call), ours, eager


@torch.no_grad()
def _share_in_torch(model: Model) -> float:
    torch.compiler.reset()
    call = functools.partial(torch.compile(model.load(), backend="tilewright", options=FROZEN), **model.inputs())
    shares = []
    for _ in range(6):
        with tilewright.torch.record() as report:
            call()
        shares.append(report.share_in_torch)
    return statistics.median(shares[1:])


@torch.no_grad()
def _new_length(model: Model) -> float:
    """The most by which a length's first call is slower than its best of the next three."""
    torch.compiler.reset()
    module, extra = torch.compile(model.load(), backend="tilewright", options=FROZEN), []
    for tokens in 128, 64, 17, 100, 33, 200, 7, 129:  # with the second, torch makes the length a run-time dimension
        inputs, times = model.inputs(tokens=tokens), []
        for _ in range(4):
            start = time.perf_counter()
            module(**inputs)
            times.append(time.perf_counter() - start)
        extra.append(times[0] - min(times[1:]))
    return max(extra[2:])
