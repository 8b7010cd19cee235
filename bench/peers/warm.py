"""Fills the compilers' caches on disk from many processes, where one would take minutes over a first step."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch._inductor.runtime.autotune_cache import AutotuneCache

from . import layers, recurrent, trainer
from .cases import CHANNELS, DELTA_HEADS, MODELS
from .meter import Figures, Meter
from .step import fastest_attention

# Triton compiles the candidates for one of fla's kernels in turn, so this many processes deal them out.
HANDS = 6


def keep_no_choice() -> None:
    """Kernels that are tuned while other processes use the GPU would stay slow in the timed run."""

    def save(*_: object, **__: object) -> None:
        """A cached kernel names this method, and so finds PyTorch's own in a later process."""

    AutotuneCache.save = save
    os.environ["FLA_CACHE_RESULTS"] = "0"


def take_hand(hand: int) -> None:
    from triton.runtime.autotuner import Autotuner

    whole = Autotuner.prune_configs

    def dealt(tuner: Autotuner, arguments: object) -> list[object]:
        candidates = list(whole(tuner, arguments))
        return candidates[hand % len(candidates) :: HANDS]

    Autotuner.prune_configs = dealt


def example(meter: Meter, name: str, depth: int) -> None:
    """Compiles the block, or at no depth the loss."""
    model = replace(layers.sizes(meter, name), layers=depth)
    with meter.device:
        network = layers.Network(name, model)
        rows = torch.randint(model.vocab, (model.micro_batch, model.seq + 1))
    with fastest_attention():
        result = network.trunk(rows) if depth else network(rows)
        result.backward(torch.ones_like(result))


def blocks(meter: Meter, name: str) -> None:
    """Compiles each kind of block that a model has."""
    take_hand(0)
    model = MODELS[name].tiny() if meter.smoke else replace(MODELS[name], vocab=1024)
    kinds = getattr(trainer.configuration(model), "layer_types", None) or [""]
    network, _ = trainer.build(meter, replace(model, layers=1 + max(map(kinds.index, kinds))), "compile")
    rows = torch.randint(model.vocab, (model.micro_batch, model.seq + 1), device=meter.device)
    with fastest_attention():
        network.base_model(input_ids=rows[:, :-1]).last_hidden_state.sum().backward()


def fla(meter: Meter, hand: int, heads: int, channels: int) -> None:
    take_hand(hand)
    recurrent.convolve(meter, channels)
    recurrent.delta(meter, heads)


def warm(meter: Meter, examples: list[str], models: list[str]) -> Figures:
    began, losses = time.perf_counter(), {layers.loss_of(name): name for name in examples}
    parts: list[Callable[[], None]] = [partial(blocks, meter, name) for name in models]
    parts += [partial(example, meter, name, 1) for name in examples]
    parts += [partial(example, meter, name, 0) for name in losses.values()]
    if not meter.smoke and any(MODELS[name].family.startswith("qwen3_5") for name in models):
        sizes = list(zip(DELTA_HEADS, CHANNELS, strict=True))
        parts += [partial(fla, meter, hand, *size) for hand in range(HANDS) for size in sizes]
    cores = len(os.sched_getaffinity(0))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(math.ceil(cores / len(parts)))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(cores, len(parts)), spawn, keep_no_choice, max_tasks_per_child=1) as pool:
        done = [pool.submit(part) for part in parts]
    for part in done:
        part.result()
    return {"seconds": time.perf_counter() - began}
