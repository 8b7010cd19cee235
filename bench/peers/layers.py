"""A step of each model of examples/layers, with the choices of trainer.py's `compile`."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional

from .blocks import BLOCKS, constant, matrix, rms, rope_table
from .cases import LAYERS, Model
from .meter import Figures, Meter
from .output_layer import whole_logits
from .step import fastest_attention, time_step

CISPO_HIGH = 4

# With `fullgraph`, what does not compile is an error, and never a slower peer.
compiled = partial(torch.compile, dynamic=False, fullgraph=True)
# A kernel that was tuned while other processes warmed theirs on the same GPU must not keep that choice.
torch._inductor.config.autotune_local_cache = False


def cross_entropy(weight: Tensor, norm: Tensor, states: Tensor, targets: Tensor, _: Tensor) -> Tensor:
    return whole_logits(weight, rms(states, norm), targets)


def cispo(weight: Tensor, norm: Tensor, states: Tensor, targets: Tensor, columns: Tensor) -> Tensor:
    logits = functional.linear(rms(states, norm), weight).float()
    logprobs = -functional.cross_entropy(logits, targets, reduction="none")
    ratio = (logprobs.detach() - columns[0]).exp()
    return (-ratio.clamp(max=CISPO_HIGH) * columns[1] * logprobs).mean()


def loss_of(example: str) -> Callable[..., Tensor]:
    return cispo if example == "cispo" else cross_entropy


class Network(nn.Module):
    def __init__(self, example: str, model: Model) -> None:
        super().__init__()
        self.embedding, self.norm = matrix(model.vocab, model.hidden), constant(1, model.hidden)
        self.blocks = nn.ModuleList(BLOCKS[example](model) for _ in range(model.layers))
        self.table, self.loss = rope_table(model), compiled(loss_of(example))
        old, advantages = torch.randn(2, model.micro_batch * model.seq)
        self.columns = torch.stack([old - math.log(model.vocab), advantages])
        # They share one compiled graph.
        for block in self.blocks:
            block.forward = compiled(block.forward)

    def trunk(self, rows: Tensor) -> Tensor:
        x = functional.embedding(rows[:, :-1], self.embedding)
        for block in self.blocks:
            x = block(x, self.table)
        return x.flatten(0, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.loss(
            self.embedding, self.norm, self.trunk(rows), rows[:, 1:].flatten().clone(), self.columns
        )


def sizes(meter: Meter, example: str) -> Model:
    return LAYERS[example].tiny() if meter.smoke else LAYERS[example]


def measure(meter: Meter, example: str) -> Figures:
    torch.compiler.reset()
    torch.manual_seed(0)
    meter.forget_peak()
    model = sizes(meter, example)
    with meter.device:
        network = Network(example, model)
    return time_step(meter, model, network, network)


def warm_one(meter: Meter, example: str, layers: int) -> None:
    """Compiles the block, or with no layer the loss."""
    model = replace(sizes(meter, example), layers=layers)
    with meter.device:
        network = Network(example, model)
        rows = torch.randint(model.vocab, (model.micro_batch, model.seq + 1))
    with fastest_attention():
        result = network.trunk(rows) if layers else network(rows)
        result.backward(torch.ones_like(result))


def warm(meter: Meter, examples: list[str]) -> Figures:
    """Fills the compiler's cache on disk, with a process for each block and each loss."""
    began, losses = time.perf_counter(), {loss_of(example): example for example in examples}
    parts = [(example, 1) for example in examples] + [(example, 0) for example in losses.values()]
    cores = len(os.sched_getaffinity(0))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(math.ceil(cores / len(parts)))
    with ProcessPoolExecutor(min(cores, len(parts)), multiprocessing.get_context("spawn")) as pool:
        for done in [pool.submit(warm_one, meter, *part) for part in parts]:
            done.result()
    return {"seconds": time.perf_counter() - began}
