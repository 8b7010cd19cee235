"""Times a peer's step: every micro-batch forward and backward, clipping and fused AdamW."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import Model
from .meter import Figures, Meter


def fastest_attention() -> AbstractContextManager[None]:
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)


def time_step(
    meter: Meter, model: Model, network: nn.Module, loss_of: Callable[[Tensor], Tensor], flash: bool = False
) -> Figures:
    """`loss_of` takes a micro-batch's rows of `seq + 1` tokens. `flash` takes FlashAttention-2."""
    micro_batches = model.global_batch // model.micro_batch
    ids = torch.randint(model.vocab, (micro_batches, model.micro_batch, model.seq + 1), device=meter.device)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=1e-4 if model.lora_rank else 1e-5, fused=True)
    losses: list[Tensor] = []

    def accumulate(rows: Tensor) -> Tensor:
        share = loss_of(rows) / micro_batches
        share.backward()
        return share.detach()

    def step() -> None:
        losses[:] = map(accumulate, ids)
        nn.utils.clip_grad_norm_(trained, max_norm=1.0)
        adamw.step()
        adamw.zero_grad(set_to_none=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if flash else fastest_attention():
        ms = meter.ms(step, timed=3)
    loss = float(sum(losses))
    if not math.isfinite(loss):
        raise ArithmeticError(f"the loss is {loss}")
    return {
        "ms": ms,
        "tokens_per_s": 1e3 * model.global_batch * model.seq / ms,
        **meter.peak("peak_gib"),
        "trained": sum(weight.numel() for weight in trained),
        "loss": loss,
    }
