"""What NVIDIA's libraries and PyTorch reach on the card: GEMMs, a copy, and causal attention."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import Attention
from .meter import Figures, Meter

ATTENTION_PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
GEMM_TYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def sustained_ms(meter: Meter, call: Callable[[], object], calls: int) -> float:
    """Of one among `calls` back to back. A card is faster in a burst than at its power limit."""

    def load() -> None:
        for _ in range(calls):
            call()

    return meter.ms(load) / calls


def gemm(meter: Meter, kind: str) -> Figures:
    """Square and on random numbers, since zeros draw less power. The result is BF16."""
    side = 32 if meter.smoke else 8192
    with meter.device:
        left, right = torch.randn(2, side, side).to(GEMM_TYPES[kind])
        unscaled = torch.tensor(1.0)
    product = torch.mm
    if kind == "fp8":
        product = partial(torch._scaled_mm, scale_a=unscaled, scale_b=unscaled, out_dtype=torch.bfloat16)
    ms = sustained_ms(meter, partial(product, left, right.t()), calls=300)
    return {"tflops": 2e-9 * side**3 / ms}


def copy(meter: Meter) -> Figures:
    """It counts the bytes read and those written."""
    source, target = torch.randn(2, 1 << (10 if meter.smoke else 29), device=meter.device)
    return {"gb_per_s": 2e-6 * source.nbytes / sustained_ms(meter, partial(target.copy_, source), calls=10)}


def attention(meter: Meter, shape: Attention, peer: str) -> Figures:
    """Forward and backward: seven products, each over the causal half of the scores."""

    def operand(heads: int) -> torch.Tensor:
        sizes = shape.rows, heads, shape.seq, shape.head_dim
        return torch.randn(sizes, dtype=torch.bfloat16, device=meter.device).requires_grad_()

    qkv = operand(shape.heads), operand(shape.kv_heads), operand(shape.kv_heads)

    def both_ways() -> None:
        result = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        torch.autograd.grad(result, qkv, grad_outputs=result.detach())

    # The CPU has no cuDNN.
    with sdpa_kernel(ATTENTION_PEERS["flash" if meter.smoke else peer]):
        ms = meter.ms(both_ways)
    scores = shape.rows * shape.heads * shape.seq**2 / 2
    return {"ms": ms, "tflops": 7 * 2e-9 * scores * shape.head_dim / ms}
