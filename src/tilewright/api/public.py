"""The public names that need the compiler, which loads when the first of them is used."""
# ruff: noqa: F401

from tilewright.api import backward, blas, post, ukernel
from tilewright.api.attention import attention
from tilewright.api.gradients import vjp
from tilewright.api.movement import (
    broadcast_to,
    concat,
    cumsum,
    gather_elements,
    iota,
    pad,
    resample,
    scatter_elements,
    shuffle,
    sum,
)
from tilewright.api.norms import batch_norm, group_norm, layer_norm, lrn, reduce, rms_norm
from tilewright.api.operations import (
    binary,
    conv,
    deconv,
    eltwise,
    gather,
    gelu,
    inner_product,
    log_softmax,
    matmul,
    pool,
    prelu,
    relu,
    reorder,
    select,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from tilewright.api.ordering import non_max_suppression, top_k
from tilewright.api.programs import compile, cond, while_loop
from tilewright.api.quantization import dequantize, quantize
from tilewright.api.random import random_normal, random_uniform
from tilewright.api.recurrent import rnn
from tilewright.primitives.base.dropout import Dropout
