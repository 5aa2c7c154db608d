"""What a rule is given, and how a node's arguments reach it: each is read, or the node stays with torch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilewright.core.dims import Shape
from tilewright.core.dtypes import DType, as_dtype
from tilewright.core.errors import Unsupported
from tilewright.torch.sizes import Sizes

NEW_TENSOR = "dtype layout device memory_format"  # arguments that show in the result's description
_WINDOW = "kernel_size", "stride", "padding", "dilation", "output_padding", "ceil_mode"


@dataclass
class AtenContext:
    """Torch has worked out each result's shape and type, with its own promotion, and a rule only reads them."""

    node: Node
    sizes: Sizes

    @property
    def name(self) -> str:
        """The operator's, without its namespace and overload."""
        return str(self.node.target).split(".")[1]

    @property
    def results(self) -> list[torch.Tensor]:
        return [value for value in tree_leaves(self.node.meta["val"]) if value is not None]

    @property
    def dtype(self) -> DType:
        return type_of(self.results[0])

    @property
    def shape(self) -> Shape:
        return self.shape_of(0)

    @property
    def is_on_cpu(self) -> bool:
        return self.results[0].is_cpu

    def shape_of(self, number: int) -> Shape:
        return self.sizes.shape(self.results[number].shape)

    def example(self, place: int) -> Any:
        """What torch traced with, for this positional argument."""
        return map_arg(self.node.args[place], lambda node: node.meta["val"])


class Rule:
    """After the context, `function` takes the schema's arguments: by position before a `/`, and by name after it.

    `**window` takes all those that describe a sliding window. Keyword-only parameters are for `settings`. Arguments
    that it `ignores` make no difference to the values, once the results' shapes and types are known.
    """

    def __init__(self, function: Callable[..., Any], ignores: str, settings: dict[str, Any]) -> None:
        self.function, self.ignores, self.settings = function, set(ignores.split()), settings
        _, *parameters = inspect.signature(function).parameters.values()
        self.leading = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
        self.named = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.window = _WINDOW if any(each.kind is each.VAR_KEYWORD for each in parameters) else ()

    def bind(self, schema: torch.FunctionSchema, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """An argument that the function does not take must be as good as left out."""
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        leading, named = list[Any](), dict[str, Any]()
        for argument in schema.arguments:
            name, value = argument.name, given.get(argument.name, argument.default_value)
            if name in self.named or name in self.window:
                named[name] = value
            elif name in self.ignores:
                continue
            elif len(leading) < len(self.leading):
                leading.append(value)
            elif not _is_default(argument, value):
                raise Unsupported(f"its argument {name}={value} is not translated")
        return leading, named

    def __call__(self, ctx: AtenContext, operand: Callable[[Node], Any]) -> Any:
        target: Any = ctx.node.target
        arguments: Any = map_arg(self.bind(target._schema, ctx.node.args, ctx.node.kwargs), operand)
        return self.function(ctx, *arguments[0], **arguments[1], **self.settings)


def _is_default(argument: torch.Argument, value: Any) -> bool:
    """One that has no default may still be None. Python's bindings spell that False, for `pin_memory`."""
    return bool(value == argument.default_value) or (argument.name == "pin_memory" and value is False)


Function = TypeVar("Function", bound=Callable[..., Any])
RULES: dict[str, Rule] = {}


def rule(names: str, ignores: str = "", **settings: Any) -> Callable[[Function], Function]:
    """For the operators of these names, or for one overload, as in "max.dim"."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), Rule(function, ignores, settings)))
        return function

    return register


def rule_for(target: Any) -> Rule:
    if isinstance(target, torch._ops.OpOverload):
        if torch.Tag.nondeterministic_seeded in target.tags and "attention" not in str(target):
            raise Unsupported("random numbers come from torch's generator, so that they are eager mode's")
        name = str(target).removeprefix("aten.")
        if found := RULES.get(name) or RULES.get(name.rpartition(".")[0]):
            return found
    raise Unsupported("tilewright has no such operation")


def has_rule(target: Any) -> bool:
    try:
        return bool(rule_for(target))
    except Unsupported:
        return False


def need(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(f"only {what} is translated")


def need_cpu(ctx: AtenContext) -> None:
    """For what a GPU would do one element after another, where torch has kernels that are far quicker."""
    need(ctx.is_on_cpu, "its form for the CPU")


def need_floats(ctx: AtenContext, *operands: Any) -> None:
    """For the operators that promote nothing."""
    is_alike = all(x is None or type_of(x) is ctx.dtype for x in operands)
    need(ctx.dtype.is_float and is_alike, "its form for floats of one type")


def type_of(x: Any) -> DType:
    return as_dtype(x.dtype, "torch.compile: tensor")
