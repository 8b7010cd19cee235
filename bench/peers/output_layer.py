"""The output layer with its loss, forward and backward in BF16, on the inputs of `shardwright bench head`."""

import importlib
import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from .cases import Head
from .meter import Figures, Meter

# Of the weight, and of the hidden states.
Gradients = tuple[Tensor, Tensor]
EXACT_CHUNK = 2048
ROLLOUT = 1024


def whole_logits(weight: Tensor, states: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(torch.nn.functional.linear(states, weight).float(), targets)


def softmax_less_target(logits: Tensor, targets: Tensor, tokens: int) -> Tensor:
    """The gradient of the mean loss by the logits. Compiled, it is one kernel."""
    chances = torch.softmax(logits, dim=1, dtype=torch.float32)
    is_target = targets.unsqueeze(1) == torch.arange(logits.size(1), device=logits.device)
    return (torch.where(is_target, chances - 1, chances) * (1 / tokens)).type_as(logits)


class Problem:
    """Random inputs whose logits have a standard deviation of 2."""

    def __init__(self, meter: Meter, head: Head) -> None:
        self.meter, self.head = meter, head
        torch.manual_seed(0)
        with meter.device:
            spread = 2 / math.sqrt(head.hidden)
            self.weight = (spread * torch.randn(head.vocab, head.hidden)).bfloat16().requires_grad_()
            self.states = torch.randn(head.tokens, head.hidden).bfloat16().requires_grad_()
            self.targets = torch.randint(head.vocab, (head.tokens,))

    @cached_property
    def exact(self) -> Gradients:
        """By autograd in FP32, so that it shares no formula with a peer."""
        weight, states = (one.detach().float().requires_grad_() for one in (self.weight, self.states))
        for some, targets in zip(states.split(EXACT_CHUNK), self.targets.split(EXACT_CHUNK), strict=True):
            (whole_logits(weight, some, targets) * len(some) / len(states)).backward()
        return weight.grad, states.grad

    def differentiate(self, loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Gradients:
        inputs = self.weight, self.states
        return torch.autograd.grad(loss(*inputs, self.targets), inputs)

    def gemms(self) -> Gradients:
        """No loss at all: the three products that every exact one needs."""
        weight, states = self.weight.detach(), self.states.detach()
        stand_in = states.mm(weight.t())
        return stand_in.t().mm(states), stand_in.mm(weight)

    def chunks(self, size: int, gradient: Callable[[Tensor, Tensor, int], Tensor]) -> Gradients:
        """Library GEMMs around one compiled kernel. The GEMM itself adds up the weight's gradient."""
        weight, states = self.weight.detach(), self.states.detach()
        by_weight, by_states = torch.empty_like(weight), torch.empty_like(states)

        def add(some: Tensor, targets: Tensor, out: Tensor, first: bool) -> None:
            by_logits = gradient(some.mm(weight.t()), targets, len(states))
            torch.matmul(by_logits, weight, out=out)
            torch.addmm(by_weight, by_logits.t(), some, beta=0 if first else 1, out=by_weight)

        pieces = zip(states.split(size), self.targets.split(size), by_states.split(size), strict=True)
        for index, (some, targets, out) in enumerate(pieces):
            add(some, targets, out, first=index == 0)
        return by_weight, by_states

    def way(self, peer: str) -> Callable[[], Gradients]:
        # With `fullgraph`, what does not compile is an error, and never a slower peer.
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)
        match peer.split("-"):
            case ["gemms"]:
                return self.gemms
            case ["compile"]:
                return partial(self.differentiate, compiled(whole_logits))
            case ["chunks", size]:
                rows = int(size) // 128 if self.meter.smoke else int(size)
                return partial(self.chunks, rows, compiled(softmax_less_target))
            case ["liger", *fp32_sum]:
                from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

                fused = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32 if fp32_sum else None)
                return partial(self.differentiate, fused)
            case ["cce", *unfiltered]:
                # Its own kernels need a GPU.
                options: dict[str, str | None] = {"impl": "torch_compile" if self.meter.smoke else "cce"}
                options |= {"filter_eps": None} if unfiltered else {}
                cut = partial(importlib.import_module("cut_cross_entropy").linear_cross_entropy, **options)
                return partial(self.differentiate, lambda weight, states, ids: cut(states, weight, ids))
        raise ValueError(f"no peer is called {peer}")

    def timed(self, work: Callable[[], Gradients], timed: int = 5) -> Figures:
        """Scratch is the peak above the inputs and the two gradients. A compiler's own memory is left out."""
        work()
        held = self.meter.forget_peak() + self.weight.nbytes + self.states.nbytes
        return {"ms": self.meter.ms(work, timed), **self.meter.peak("scratch_gib", above=held)}

    def cross_entropy(self, peer: str) -> Figures:
        """With each gradient's relative L2 error."""
        work = self.way(peer)
        figures = self.timed(work)
        if peer != "gemms":
            for name, found, exact in zip(["weight_error", "input_error"], work(), self.exact, strict=True):
                figures[name] = float(torch.dist(found.float(), exact) / torch.linalg.norm(exact))
        return figures

    def grpo(self, peer: str) -> Figures:
        """Liger's, with a KL term. Its gradient GEMMs are in FP32, so TF32 matters."""
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        torch.backends.cuda.matmul.allow_tf32 = peer.endswith("tf32")
        targets = self.targets.view(-1, min(ROLLOUT, self.head.tokens))
        with self.meter.device:
            advantages, mask = torch.randn(len(targets)), torch.ones(targets.shape)
            old = torch.full(targets.shape, -2 - math.log(self.head.vocab))
        fused = partial(LigerFusedLinearGRPOLoss(beta=0.04), ref_per_token_logps=old, old_per_token_logps=old)

        def loss(weight: Tensor, states: Tensor, _: Tensor) -> Tensor:
            return fused(states.view(*targets.shape, -1), weight, targets, mask, advantages)[0]

        return self.timed(partial(self.differentiate, loss), timed=3)
