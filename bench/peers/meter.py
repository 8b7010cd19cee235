"""The clock and the memory gauge of every peer. A smoke run has the CPU's clock, and no gauge."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

Figures = dict[str, float]


@dataclass(frozen=True)
class Meter:
    smoke: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.smoke else "cuda")

    def ms(self, work: Callable[[], object], timed: int = 5) -> float:
        """The median of `timed` calls after two more, which is how `shardwright bench` counts.

        The host queues them all without waiting, so the time that it takes to launch one is hidden.
        """
        marks = [self._mark()]
        for _ in range(2 + timed):
            work()
            marks.append(self._mark())
        if self.smoke:
            return 1e3 * float(statistics.median(after - before for before, after in pairwise(marks[2:])))
        torch.cuda.synchronize()
        return float(statistics.median(before.elapsed_time(after) for before, after in pairwise(marks[2:])))

    def _mark(self) -> Any:  # noqa: ANN401
        if self.smoke:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def forget_peak(self) -> int:
        """Returns the bytes that are in use, from which the next peak starts."""
        if self.smoke:
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return int(torch.cuda.max_memory_allocated())

    def peak(self, name: str, above: int = 0) -> Figures:
        """The allocator's peak in GiB. It leaves out the CUDA context, as our arena does."""
        return {} if self.smoke else {name: (torch.cuda.max_memory_allocated() - above) / 2**30}
