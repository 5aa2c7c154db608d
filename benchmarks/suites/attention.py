"""Attention: the problems, our side of their races, and PyTorch's."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

import tilewright as tw
from benchmarks.backends import onednn_attention
from benchmarks.harness.timing import Side
from benchmarks.problems.tensors import Tensor

TORCH = f"torch {torch.__version__.partition('+')[0]}"


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool = False
    arithmetic: str = "f32"
    backward: bool = False

    rotates = False

    @property
    def name(self) -> str:
        tokens = self.queries if self.queries == self.keys else f"{self.queries}:{self.keys}"
        return f"{self.batch}x{self.heads}/{self.kv_heads}x{tokens}x{self.head_dim}" + " causal" * self.causal

    @property
    def tolerance(self) -> float:
        return 1e-4 if self.arithmetic == "f32" else 2e-2

    @property
    def tensors(self) -> list[Tensor]:
        """Query, key, value, and the result or its gradient."""
        query = Tensor((self.batch, self.heads, self.queries, self.head_dim), self.arithmetic)
        key = Tensor((self.batch, self.kv_heads, self.keys, self.head_dim), self.arithmetic)
        return [query, key, key, query]

    @property
    def flops(self) -> int:
        """Masked scores do not count."""
        scores = self.queries * (self.queries + 1) // 2 if self.causal else self.queries * self.keys
        return (10 if self.backward else 4) * self.batch * self.heads * scores * self.head_dim

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) * (1 + self.backward)

    def operands(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [tensor.random(rng, math.sqrt(3)).values for tensor in self.tensors]


TRAINED = [Attention(8, 12, 12, 384, 384, 64), Attention(1, 32, 8, 1024, 1024, 128, causal=True)]
PROBLEMS = [
    *TRAINED,
    Attention(1, 32, 8, 1, 4096, 128),
    Attention(1, 12, 12, 197, 197, 64),  # ViT
    Attention(1, 8, 8, 1500, 1500, 64),  # Whisper
    Attention(1, 28, 4, 512, 512, 128, causal=True),  # Qwen2
]


def sides(problem: Attention, threads: int) -> list[Side]:
    """Ours, and then its rivals."""
    torch.set_num_threads(threads)
    *operands, diff = problem.operands()
    if problem.backward:
        return [_our_backward(problem, operands, diff), _torch_backward(problem, operands, diff)]
    call = functools.partial(_torch_attention, problem, *map(_tensor, operands))
    return [
        our_side(problem, [*operands, diff]),
        *onednn_attention.sides(*operands, problem.causal),
        Side(TORCH, call, lambda: call().float().numpy()),
    ]


def our_side(problem: Attention, arrays: list[np.ndarray]) -> Side:
    *operands, out = arrays
    program = tw.compile(functools.partial(tw.attention, causal=problem.causal), *operands)
    return Side("tilewright", functools.partial(program, *operands, out=out), lambda: out)


def _our_backward(problem: Attention, operands: list[np.ndarray], diff: np.ndarray) -> Side:
    def gradients(diff: object, dst: object, stats: object, *operands: object) -> object:
        return tw.backward.attention(diff, *operands, causal=problem.causal, dst=dst, stats=stats)

    inputs = diff, *tw.attention(*operands, causal=problem.causal, return_stats=True), *operands
    out = tuple(tensor.zeros() for tensor in problem.tensors[:3])
    call = functools.partial(tw.compile(gradients, *inputs), *inputs, out=out)
    return Side("tilewright", call, lambda: np.concatenate(out, axis=None))


def _torch_backward(problem: Attention, operands: list[np.ndarray], diff: np.ndarray) -> Side:
    leaves = [_tensor(operand).requires_grad_() for operand in operands]
    result = _torch_attention(problem, *leaves)
    call = functools.partial(torch.autograd.grad, result, leaves, _tensor(diff), retain_graph=True)
    return Side(TORCH, call, lambda: torch.cat([part.flatten() for part in call()]).float().numpy())


def _torch_attention(problem: Attention, *operands: torch.Tensor) -> torch.Tensor:
    is_grouped = problem.heads != problem.kv_heads
    return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=problem.causal, enable_gqa=is_grouped)


def _tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == np.float32:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
