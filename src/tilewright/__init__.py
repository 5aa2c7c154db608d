"""Deep-learning kernels, generated from Python at run time.

Call an operation on NumPy arrays or torch tensors, or fuse several with `tw.compile`. An operand may also be a
`tw.Memory`, a `tw.Quantized` or a Python number. A result is a new array: a tensor, if any operand is one. Axes are in
logical order (batch, channels, then the spatial ones) whatever the strides, and channels-last data stays so.

Every operation with `**keywords` takes these. Its result goes through `dropout`, `post` and `dst_scale`, in that order,
and is then rounded once.

    out: the array to write and return. It may overlap an operand.
    dtype: the result's type, such as "bf16", "u8" or `np.float16`. A floating `src` gives its own by default.
    post: a list of post-ops that run in the same kernel. Each is an eltwise name such as "relu", or from `tw.post`.
    dst_scale, dst_zero_point: with `dtype` or `out`, store `result / dst_scale + dst_zero_point` as a `tw.Quantized`.
    fpmath: "strict" (the default), or the lower precision that products may use: "tf32", "bf16", "f16" or "any".
    accumulation: "strict", "relaxed", "any", "f32", "f16" or "s32". These only permit: sums keep 32 bits or more.
    rounding, seed: "environment" (the default) rounds to nearest even. "stochastic" needs an integer `seed`.
    dropout: a `tw.Dropout`, for `matmul`, `eltwise`, the softmaxes and `attention`.
"""

import importlib
from typing import TYPE_CHECKING

from tilewright.api.caching import cached
from tilewright.compiler.program import Program, set_verbose
from tilewright.core import locks
from tilewright.core.desc import Desc
from tilewright.core.errors import Error, InvalidArgument, OutOfMemory, Unsupported
from tilewright.core.memory import Memory
from tilewright.core.quantized import Quantized
from tilewright.cpu.runtime import forking as _  # noqa: F401  (now, since it prepares the process for `fork`)
from tilewright.cpu.runtime.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from tilewright import graph
    from tilewright import onnx as onnx  # not in __all__, since it needs an extra
    from tilewright.api.public import *  # noqa: F403
    from tilewright.export.loading import load
else:

    def __getattr__(name):
        """Most names load when they are first used, so that a stored program starts without the compiler."""
        if name in ("graph", "onnx"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = locks.imported(f"{__name__}.export.loading" if name == "load" else f"{__name__}.api.public")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Desc",
    "Dropout",
    "Error",
    "InvalidArgument",
    "Memory",
    "OutOfMemory",
    "Program",
    "Quantized",
    "Unsupported",
    "attention",
    "backward",
    "batch_norm",
    "binary",
    "blas",
    "broadcast_to",
    "cached",
    "compile",
    "concat",
    "cond",
    "conv",
    "cumsum",
    "deconv",
    "dequantize",
    "eltwise",
    "gather",
    "gather_elements",
    "gelu",
    "get_num_threads",
    "graph",
    "group_norm",
    "inner_product",
    "iota",
    "layer_norm",
    "load",
    "log_softmax",
    "lrn",
    "matmul",
    "non_max_suppression",
    "pad",
    "pool",
    "post",
    "prelu",
    "quantize",
    "random_normal",
    "random_uniform",
    "reduce",
    "relu",
    "reorder",
    "resample",
    "rms_norm",
    "rnn",
    "scatter_elements",
    "select",
    "set_num_threads",
    "set_verbose",
    "shuffle",
    "sigmoid",
    "silu",
    "softmax",
    "sum",
    "tanh",
    "top_k",
    "ukernel",
    "vjp",
    "while_loop",
]
