"""`onnx.backend`'s interface, which ONNX's own tests run through."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import tilewright as tw
from tilewright.core.errors import invalid
from tilewright.onnx import reading, translation
from tilewright.onnx.model import Model

__all__ = ["Backend", "Prepared", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    """Gives `model`, a `tw.onnx.Model`, the interface that `prepare` must return."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Runs the model on `inputs`, by name or in the graph's order. Returns the outputs, indexable either way."""
        names = [argument.name for argument in self.model.get_inputs()]
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise invalid("run: inputs", f"{len(names)} ({', '.join(names)})", len(inputs))
            inputs = dict(zip(names, inputs))
        outputs = base.namedtupledict("Outputs", [argument.name for argument in self.model.get_outputs()])
        return outputs(*self.model.run(None, inputs))


class Backend(base.Backend):
    """An ONNX backend, whose class methods are also this module's functions."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Returns whether `device` is "CPU", with or without a number after a colon."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Returns whether `device`, and the operators and the declared types of `model`, are supported."""
        try:
            translation.check_supported(reading.read(model))
        except tw.Unsupported:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> Prepared:
        """Compiles `model` for `device`, which must be "CPU". Returns a `Prepared`."""
        if not cls.supports_device(device):
            raise tw.Unsupported(f"prepare: device: expected CPU, got {device!r}")
        return Prepared(Model(model))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        """Calls `prepare` with `model`, `device` and `kwargs`, and runs it once on `inputs`. Returns the outputs."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **keywords: Any
    ) -> tuple[Any, ...]:
        """Runs one node as a model of its own.

        Args:
            node, inputs: The node, and its arrays by name or in order.
            device, outputs_info: "CPU", and the outputs' types and shapes, which are not needed.
            **keywords: `opset_version`, by default the newest.
        Returns: The outputs, by position or by name.
        """
        helper = onnx.helper
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        arrays = {name: np.asanyarray(feed) for name, feed in feeds.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", keywords.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device).run(arrays)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
