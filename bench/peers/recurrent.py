"""flash-linear-attention's delta rule and convolution, on operands drawn as `shardwright bench` does."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .meter import Figures, Meter

ROWS, SEQ, DIM = 4, 4096, 128
RESULTS = ["out", "dq", "dk", "dv", "ddecay", "dbeta"]


def fla_rule() -> Callable[..., Tensor]:
    from fla.ops.common import chunk_o
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # fla distrusts the Triton of PyTorch 2.11 on Hopper. `errors` shows what that does to its gradients.
    chunk_o.TRITON_ABOVE_3_7_1 = True
    return lambda *operands: chunk_gated_delta_rule(*operands, use_qk_l2norm_in_kernel=True)[0]


def fla_convolution() -> Callable[..., Tensor]:
    from fla.modules.causal_conv1d import causal_conv1d

    return lambda x, weight: causal_conv1d(x, weight, activation="silu")[0]


def stepwise_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    q, k = normalize(q, dim=-1) / DIM**0.5, normalize(k, dim=-1)
    state, answers = q.new_zeros(*q[:, 0].shape, DIM), []
    for query, key, value, kept, strength in zip(
        *(x.unbind(1) for x in (q, k, v, decay.exp(), beta)), strict=True
    ):
        state = state * kept[..., None, None]
        update = strength[..., None] * (value - (key[..., None] * state).sum(-2))
        state = state + key[..., None] * update[..., None, :]
        answers.append((query[..., None] * state).sum(-2))
    return torch.stack(answers, 1)


def operands(meter: Meter, sizes: tuple[int, int, int], rate: float) -> list[Tensor]:
    """Of `sizes` rows, tokens and heads: q, k, v, decay and beta, and then the result's gradient."""
    with meter.device:
        q, k, v, upstream = torch.randn(4, *sizes, DIM, dtype=torch.bfloat16)
        decay, beta = (
            -rate * (0.7 * torch.randn(sizes)).exp(),
            (1.5 * torch.randn(sizes)).sigmoid().bfloat16(),
        )
    return [q, k, v, decay, beta, upstream]


def both_ways(function: Callable[..., Tensor], *given: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in given[:-1]]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, given[-1])]


def delta(meter: Meter, heads: int) -> Figures:
    rule, given = fla_rule(), operands(meter, (ROWS, SEQ, heads), 0.06)
    return {"ms": meter.ms(lambda: both_ways(rule, *given), timed=20)}


def errors(meter: Meter, rate: float) -> Figures:
    """Relative L2 errors against FP32, token by token."""
    given = operands(meter, (1, 1024, 16), rate)
    own, exact = both_ways(fla_rule(), *given), both_ways(stepwise_rule, *(x.float() for x in given))
    return {
        f"{name}_error": float((a - b).norm() / b.norm())
        for name, a, b in zip(RESULTS, own, exact, strict=True)
    }


def convolve(meter: Meter, channels: int) -> Figures:
    with meter.device:
        x, upstream = torch.randn(2, ROWS, SEQ, channels, dtype=torch.bfloat16)
        weight = torch.randn(channels, 4, dtype=torch.bfloat16)
    convolution = fla_convolution()
    return {"ms": meter.ms(lambda: both_ways(convolution, x, weight, upstream), timed=20)}
