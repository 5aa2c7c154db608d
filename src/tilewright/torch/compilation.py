"""From a graph of Dynamo's to a function. Torch differentiates it and moves its writes in place to the end."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node

from tilewright.core import verbose
from tilewright.core.errors import InvalidArgument, Unsupported, invalid
from tilewright.torch import report
from tilewright.torch.assembly import Assembly
from tilewright.torch.decompositions import decompositions
from tilewright.torch.partition import Partition
from tilewright.torch.replacements import replace_calls
from tilewright.torch.sizes import laid_out, order_of
from tilewright.torch.weights import literals


class InvalidData(InvalidArgument, IndexError, RuntimeError):
    """Such as an index out of range. What catches eager mode's error catches this one too."""


def backend(module: GraphModule, examples: Sequence[Any], mode: str | None = None, options: Any = None) -> Any:
    """Compiles a graph for `torch.compile`, which calls it.

    Args:
        module, examples: Dynamo's graph, and examples of its inputs.
        mode: one of Inductor's, such as "max-autotune". All give the same programs.
        options: `{"freezing": True}` prepacks the weights, which must then change only in ways that torch counts.
    Returns: A function with the graph's inputs and outputs.
    """
    if mode is not None and mode not in (modes := [*torch._inductor.list_mode_options()]):
        raise invalid("torch.compile: mode", f"one of {', '.join(modes)}", mode)
    forward = functools.partial(_forward, freezes=_freezes(options or {}))
    replace_calls(module)
    return aot_autograd(
        inference_compiler=functools.partial(forward, is_training=False),
        fw_compiler=functools.partial(forward, is_training=True),
        bw_compiler=lambda graph, _: CompiledGraph(graph, set(), None, is_backward=True),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, examples)


def _freezes(options: Any) -> bool:
    """The two options are one setting. Without them it is Inductor's, which holds only where no gradient is kept."""
    is_known = isinstance(options, dict) and options.keys() <= {"freezing", "pack_weights"}
    if not is_known or not all(isinstance(value, bool) for value in options.values()):
        raise invalid("torch.compile: options", '"freezing" or "pack_weights", as True or False', options)
    if len(given := set(options.values())) > 1:
        raise invalid("torch.compile: options", '"freezing" and "pack_weights" to agree', options)
    return bool(given.pop() if given else inductor_config.freezing and not torch.is_grad_enabled())


def _forward(module: GraphModule, _: Sequence[Any], freezes: bool, is_training: bool) -> "CompiledGraph":
    facts, inputs = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    assert facts is not None
    frozen = [
        inputs[number]
        for number in facts.static_input_indices
        if not facts.input_info[number].mutates_data and not (is_training and facts.input_info[number].requires_grad)
    ]
    weights = {*frozen, *module.graph.find_nodes(op="get_attr")} if freezes else literals(module)
    return CompiledGraph(module, weights, facts.num_forward if is_training else None)


class CompiledGraph:
    """Outputs after the first `visible` are only kept for the backward graph, so they stay in the layout that suits us.

    That graph in turn gives them torch's layout before one of torch's operators sees them.
    """

    def __init__(self, module: GraphModule, weights: set[Node], visible: int | None, is_backward: bool = False) -> None:
        self._boxed_call = True  # it takes one list. Torch's wrappers copy only the instance's attributes.
        partition = Partition(module.graph, visible)
        inputs = module.graph.find_nodes(op="placeholder")
        self._orders = [order_of(node.meta.get("val")) if is_backward else None for node in inputs]
        self._module, self.left = module, partition.left()
        loose = {node: order for node, order in zip(inputs, self._orders) if order}
        self._run: Callable[..., Any] = Assembly(module, partition, weights, loose).run
        self._at_risk = [*map(inputs.index, partition.written_early())]  # until every segment has compiled
        self._say_what_is_left()

    def __call__(self, arguments: list[Any]) -> Any:
        start = time.perf_counter()
        kept = [(arguments[number], arguments[number].clone()) for number in self._at_risk]
        try:
            results = self._run(*arguments)
        except Unsupported as error:  # from the engine, when a segment was compiled
            for tensor, old in kept:
                tensor.copy_(old)
            self._run, self.left = self._in_torch, [("the whole graph", str(error))]
            self._say_what_is_left()
            results = self._run(*arguments)
        except InvalidArgument as error:
            raise InvalidData(*error.args) from None
        arguments.clear()
        self._at_risk = []
        report.add_graph(self, self.left, time.perf_counter() - start)
        return results

    def _in_torch(self, *arguments: torch.Tensor) -> Any:
        return self._module(*(laid_out(order, item) if order else item for item, order in zip(arguments, self._orders)))

    def _say_what_is_left(self) -> None:
        for operator, reason in dict.fromkeys(self.left if verbose.warns("common") else ()):
            verbose.write("common", "warn", f"torch.compile: {operator} stays with torch: {reason}")
