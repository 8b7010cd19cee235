"""Generation's options and results."""

import operator
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arrays import Floats, floats
from ._records import Example
from .errors import InputError

Prompt: TypeAlias = Example | str
"""A record, whose answer is left off if it has one; a chat's list of messages; or the start of a text."""
Top: TypeAlias = list[list[tuple[int, float]]]
Tokens: TypeAlias = list[tuple[int, int, int, float, str | None]]


@dataclass
class Sampling:
    """The keywords of `generate` and `stream`."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float = 1.0
    samples: int = 1
    seed: int | None = None
    stop_tokens: Sequence[int] | None = None
    stop: str | Sequence[str] = ()
    prompt_logprobs: bool = False
    top_logprobs: int = 0

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        for name, value in keywords.items():
            if name not in known:
                raise InputError(f"generation has no `{name}`; it takes {', '.join(known)}")
            is_count = (
                name in ("max_tokens", "top_k", "samples", "seed", "top_logprobs") and value is not None
            )
            if is_count and not (hasattr(value, "__index__") and 0 <= operator.index(value) < 1 << 64):
                raise InputError(f"`{name}` is {value!r}; it must be a whole number that is not negative")
        own = cls(**keywords)
        own.stop = [own.stop] if isinstance(own.stop, str) else own.stop or ()
        return own


@dataclass(frozen=True)
class Sample:
    prompt: NDArray[np.int32]
    tokens: NDArray[np.int32]
    """With the one that stopped it."""
    logprobs: Floats
    """Those that `score` gives the tokens."""
    stop_reason: str
    """`stop` or `length`."""
    text: str | None
    """None without a tokenizer. It ends before a stop token or a stop string."""
    prompt_logprobs: Floats | None
    top: Top
    """Under `top_logprobs`: for each of `logprobs`, the likeliest tokens with their own, falling."""
    prompt_top: Top

    def example(self, **columns: ArrayLike) -> dict[str, NDArray[Any]]:
        """To train on its tokens. Each column is one number, or one for each of `tokens`."""
        masked = len(self.prompt)
        return {
            "input_ids": np.concatenate([self.prompt, self.tokens]),
            "labels": np.concatenate([np.full(masked, -100, np.int32), self.tokens]),
        } | {
            name: np.pad(np.broadcast_to(np.asarray(values, np.float32), len(self.tokens)), (masked - 1, 0))
            for name, values in columns.items()
        }


class Token(NamedTuple):
    prompt: int
    """The prompt's index, and then the sample's."""
    sample: int
    token: int
    logprob: float
    stop_reason: str | None
    """In a sample's last token."""


def sample_of(
    prompt: bytearray,
    tokens: bytearray,
    logprobs: bytearray,
    reason: str,
    text: str | None,
    of_prompt: bytearray | None,
    tops: list[Top],
) -> Sample:
    ids = np.frombuffer(prompt, np.int32), np.frombuffer(tokens, np.int32)
    prompt_logprobs = None if of_prompt is None else floats(of_prompt)
    return Sample(*ids, floats(logprobs), reason, text, prompt_logprobs, *tops)


def records(prompts: Iterable[Prompt]) -> Iterable[Example]:
    if isinstance(prompts, str | dict):
        raise InputError("give a list of prompts: [prompt] for one")
    return ({"text": prompt} if isinstance(prompt, str) else prompt for prompt in prompts)


def streamed(generate: Callable[[Callable[[Tokens], None]], object]) -> Generator[Token, None, None]:
    """Generation runs ahead on a thread, so the reader can call the trainer and only waits its turn."""
    passes: queue.SimpleQueue[Tokens | None] = queue.SimpleQueue()
    closed = threading.Event()

    def each(tokens: Tokens) -> None:
        if closed.is_set():
            raise InterruptedError
        passes.put(tokens)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(generate, each)
        running.add_done_callback(lambda _: passes.put(None))
        try:
            for tokens in iter(passes.get, None):
                yield from map(Token._make, tokens or ())
            running.result()
        finally:
            closed.set()
