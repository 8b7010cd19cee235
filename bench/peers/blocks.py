"""The blocks of examples/layers in plain PyTorch. What they leave unchanged is transformers' Qwen3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cases import Model

EPS, THETA, INIT_STD = 1e-6, 1e6, 0.02


def matrix(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.bfloat16).normal_(std=INIT_STD))


def constant(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, value, dtype=torch.bfloat16))


def rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).type_as(x)


def rope_table(model: Model) -> Tensor:
    """The cosines and the sines, as [2, seq, 1, head_dim]."""
    angles = torch.outer(
        torch.arange(model.seq), THETA ** (-torch.arange(0, model.head_dim, 2) / model.head_dim)
    )
    return torch.stack([angles.cos(), angles.sin()]).repeat(1, 1, 2).unsqueeze(2).bfloat16()


def rotate(x: Tensor, table: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * table[0] + torch.cat([-second, first], -1) * table[1]


class Attention(nn.Module):
    def __init__(self, model: Model, gated: bool = False, full_q_norm: bool = False) -> None:
        super().__init__()
        width, kv_width = model.heads * model.head_dim, model.kv_heads * model.head_dim
        self.head_dim = model.head_dim
        self.q, self.k, self.v = (matrix(rows, model.hidden) for rows in (width, kv_width, kv_width))
        self.q_norm = constant(1, width if full_q_norm else model.head_dim)
        self.k_norm = constant(1, model.head_dim)
        self.gate = matrix(width, model.hidden) if gated else None
        self.o = matrix(model.hidden, width)

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        def projected(weight: Tensor, norm: Tensor | None = None) -> Tensor:
            y = functional.linear(x, weight)
            if norm is not None:
                y = rms(y.unflatten(-1, (-1, len(norm))), norm).flatten(2)
            return y.unflatten(-1, (-1, self.head_dim))

        q, k = rotate(projected(self.q, self.q_norm), table), rotate(projected(self.k, self.k_norm), table)
        q, k, v = (y.transpose(1, 2) for y in (q, k, projected(self.v)))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        mixed = mixed.transpose(1, 2).flatten(2)
        if self.gate is not None:
            mixed = mixed * functional.linear(x, self.gate).sigmoid()
        return functional.linear(mixed, self.o)


class SquaredRelu(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.up, self.down = matrix(model.ffn, model.hidden), matrix(model.hidden, model.ffn)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(functional.linear(x, self.up).relu().square(), self.down)


class SwiGlu(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.gate, self.up = matrix(model.ffn, model.hidden), matrix(model.ffn, model.hidden)
        self.down = matrix(model.hidden, model.ffn)

    def activate(self, gate: Tensor) -> Tensor:
        return functional.silu(gate)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = functional.linear(x, self.gate), functional.linear(x, self.up)
        return functional.linear(self.activate(gate) * up, self.down)


class TrainedGlu(SwiGlu):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.slope, self.shift = constant(1, model.ffn), constant(0, model.ffn)

    def activate(self, gate: Tensor) -> Tensor:
        return gate * torch.sigmoid(self.slope * gate + self.shift)


class Permute(torch.autograd.Function):
    """`rows[order]`, whose gradient is a gather too, where autograd's would be atomic additions."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:  # noqa: ANN401
        context.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # noqa: ANN401
        return gradient[context.saved_tensors[0]], None, None


class Lookup(torch.autograd.Function):
    """`table[ids]` for a table of few rows, whose gradient is a GEMM, for the same reason."""

    @staticmethod
    def forward(context: Any, table: Tensor, ids: Tensor) -> Tensor:  # noqa: ANN401
        context.save_for_backward(ids)
        context.rows = len(table)
        return table[ids]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # noqa: ANN401
        rows = torch.arange(context.rows, device=gradient.device)
        return (rows[:, None] == context.saved_tensors[0]).type_as(gradient) @ gradient, None


class GegluExperts(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        assert model.experts
        count, self.top_k = model.experts.count, model.experts.top_k
        self.router = matrix(count, model.hidden)
        self.gate_up = matrix(count, 2 * model.ffn, model.hidden)
        self.gate_up_bias = constant(0, count, 2 * model.ffn)
        self.down, self.down_bias = matrix(count, model.hidden, model.ffn), constant(0, count, model.hidden)

    def forward(self, x: Tensor) -> Tensor:
        tokens, every = x.flatten(0, 1), torch.arange(len(self.router), device=x.device)
        scores = functional.linear(tokens, self.router).softmax(-1, dtype=torch.float32)
        shares, chosen = scores.topk(self.top_k)
        shares = (shares / shares.sum(-1, keepdim=True)).type_as(x)
        experts, order = chosen.flatten().to(torch.uint8).sort()
        inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        ends = (experts <= every[:, None]).sum(-1, dtype=torch.int32)

        rows = Permute.apply(tokens.repeat_interleave(self.top_k, 0), order, inverse)
        both = torch._grouped_mm(rows, self.gate_up.mT, ends) + Lookup.apply(self.gate_up_bias, experts.int())
        gate, up = both.chunk(2, -1)
        rows = torch._grouped_mm(functional.gelu(gate, approximate="tanh") * up, self.down.mT, ends)
        rows = Permute.apply(rows, inverse, order) + Lookup.apply(self.down_bias, chosen.flatten())
        return (rows.unflatten(0, shares.shape) * shares[..., None]).sum(1).view_as(x)


Part = Callable[[Model], nn.Module]


class PreNorm(nn.Module):
    NORMS = 2

    def __init__(self, model: Model, attention: Part = Attention, mlp: Part = SwiGlu) -> None:
        super().__init__()
        self.attention, self.mlp = attention(model), mlp(model)
        self.norms = nn.ParameterList(constant(1, model.hidden) for _ in range(self.NORMS))

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        x = x + self.attention(rms(x, self.norms[0]), table)
        return x + self.mlp(rms(x, self.norms[1]))


class Sandwich(PreNorm):
    NORMS = 4

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        x = x + rms(self.attention(rms(x, self.norms[0]), table), self.norms[1])
        return x + rms(self.mlp(rms(x, self.norms[2])), self.norms[3])


class Parallel(PreNorm):
    NORMS = 1

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        normed = rms(x, self.norms[0])
        return x + self.attention(normed, table) + self.mlp(normed)


BLOCKS: dict[str, Part] = {
    "squared-relu": partial(PreNorm, mlp=SquaredRelu),
    "trained-activation": partial(PreNorm, mlp=TrainedGlu),
    "gated-attention": partial(PreNorm, attention=partial(Attention, gated=True)),
    "sandwich": Sandwich,
    "parallel": Parallel,
    "full-q-norm": partial(PreNorm, attention=partial(Attention, full_q_norm=True)),
    "geglu-experts": partial(PreNorm, mlp=GegluExperts),
    "cispo": PreNorm,
}
