"""A step of each model of examples/layers, with the choices of trainer.py's `compile`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .blocks import BLOCKS, constant, matrix, rms, rope_table
from .cases import LAYERS, Model
from .meter import Figures, Meter
from .output_layer import whole_logits
from .step import time_step

CISPO_HIGH = 4

# With `fullgraph`, what does not compile is an error, and never a slower peer.
compiled = partial(torch.compile, dynamic=False, fullgraph=True)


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
