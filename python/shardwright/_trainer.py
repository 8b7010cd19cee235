"""A model on a device: scoring, generation, training, checkpoints, exports and its live weights."""

import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Floats, encode_lists, floats
from ._flags import Flag, Location, keywords
from ._jobs import Format, choices
from ._plan import Plan
from ._records import Example, Records
from ._samples import Prompt, Sample, Sampling, Token, records, sample_of, streamed
from .errors import InputError


@dataclass(frozen=True)
class Job:
    """This process as one rank of several. Rank 0 listens at `address`, which is `host:port`."""

    rank: int
    world_size: int
    address: str
    local_rank: int = 0
    """The index of its GPU among those that it can see."""
    timeout: float = 600
    """The longest that it waits for another rank, in seconds."""


@dataclass(frozen=True)
class Scores:
    """An entry for each token after the first."""

    scores: Floats
    """Log-probabilities, or a critic's values."""
    entropy: Floats | None
    """None for a critic and under `cross_entropy`."""
    top_ids: NDArray[np.uint32] | None
    """Under `loss = none(top_k = K)`, rows of K with the likeliest first."""
    top_logprobs: Floats | None


@dataclass(frozen=True)
class Pass:
    loss: float
    accuracy: float
    tokens: int
    targets: int
    """The unmasked among the tokens."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class Update:
    step: int
    lr: float
    grad_norm: float
    """Before clipping."""
    skipped: bool
    """The norm was not finite, so nothing changed."""


@dataclass(frozen=True)
class Step(Pass, Update):
    """A pass, and the update after it."""


@dataclass(frozen=True)
class Evaluation:
    loss: float
    targets: int
    metrics: dict[str, float]


def scores_of(
    scores: bytearray, entropy: bytearray | None, top: tuple[bytearray, bytearray] | None
) -> Scores:
    values = floats(scores)
    shape = (len(values), -1 if len(values) else 0)
    ids = np.frombuffer(top[0], np.uint32).reshape(shape) if top else None
    logprobs = floats(top[1]).reshape(shape) if top else None
    return Scores(values, None if entropy is None else floats(entropy), ids, logprobs)


class Trainer:
    """Calls release the GIL. In a job, every rank makes the same calls with the same examples."""

    def __init__(
        self,
        model: Location | Plan,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        *,
        job: Job | None = None,
        simulate: bool = False,
        seed: int = 0,
        **flags: Flag,
    ) -> None:
        """`model` is what `shardwright train` takes, or a plan, and brings its weights and its tokenizer.
        `flags` are that command's for the model, the records and the rate, as in `lora=16, steps=100`.

        Several ranks need a `job`, or `simulate`, which runs them all in this process."""
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"there is no device `{device}`; use `auto`, `cpu` or `cuda`")
        if isinstance(model, Plan) and not flags.get("random_weights"):
            flags["adapter"] = flags.get("adapter") or model._adapter
        given = keywords({"device": device, "simulate": bool(simulate), "seed": seed, **flags})
        source = model._native if isinstance(model, Plan) else os.fspath(model)
        self._native = _native.Trainer(source, given, astuple(job) if job else None)
        self.plan = model if isinstance(model, Plan) else Plan(self._native.plan())
        self._records = Records(given, self.plan._native.loss_columns())

    def close(self) -> None:
        """Frees the device's memory, and leaves the job."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def offload(self) -> None:
        """Moves the state to host memory and frees the arena. Work is refused until `reload`."""
        self._native.offload()

    def reload(self) -> None:
        """Undoes `offload`. If memory is short, nothing is lost, and it can be called again."""
        self._native.reload()

    @property
    def steps(self) -> int:
        return self._native.steps()

    def set_lr(self, lr: float) -> None:
        """Replaces the spec's peak rate."""
        self._native.set_lr(lr)

    def set_run_length(self, steps: int) -> None:
        """Where a decay ends, if the spec does not say."""
        self._native.set_run_length(steps)

    def init_weights(self) -> None:
        """Starts a run from random weights, which depend only on the seed."""
        self._native.init_weights()

    def load_weights(self, model: Location) -> None:
        """Starts a run from a hub id, a model's folder or a checkpoint, with a fresh optimizer."""
        self._native.load_weights(model)

    def load_adapter(self, adapter: Location) -> list[str]:
        """Starts a run from the present weights and a PEFT LoRA. Returns the parameters that it replaced."""
        return self._native.load_adapter(adapter)

    def save(self, folder: Location, *, eval_loss: float | None = None, force: bool = False) -> None:
        """Publishes a checkpoint of the weights and the optimizer in `folder`. That with the lowest
        `eval_loss` is kept for good. `force` replaces another run's checkpoints."""
        self._native.save(folder, eval_loss, force)

    def resume(self, folder: Location) -> None:
        """Goes on from the latest checkpoint in `folder`, which any layout may have written."""
        self._native.resume(folder)

    def export(
        self,
        folder: Location,
        format: Format = "hf",
        *,
        dtype: str | None = None,
        max_shard_size: int | str | None = None,
        base_model: Location | None = None,
        force: bool = False,
    ) -> Path:
        """Writes the model for transformers, or its adapters for PEFT. `folder` appears whole or not at all,
        and `force` replaces only an earlier export."""
        self._native.export(folder, choices(format, dtype, max_shard_size, base_model, force))
        return Path(folder)

    def encode(self, examples: Iterable[Example]) -> list[dict[str, NDArray[Any]]]:
        """The `input_ids`, `labels` and any `weights` that are trained, as in `shardwright data --json`."""
        return [
            {"input_ids": np.frombuffer(ids, np.int32), "labels": np.frombuffer(labels, np.int32)}
            | ({} if weights is None else {"weights": floats(weights)})
            for ids, labels, weights in self._native.encode(list(self._records.lines(examples)))
        ]

    def show(self, examples: Iterable[Example]) -> str:
        """The same as text, with the trained tokens between « and »."""
        return self._native.show(list(self._records.lines(examples)))

    def score(self, examples: Iterable[Example]) -> list[Scores]:
        """A result for each example, or two for a pair."""
        return [scores_of(*one) for one in self._native.score(self._records.given(examples))]

    def generate(self, prompts: Iterable[Prompt], **sampling: Flag) -> list[list[Sample]]:
        """The samples of each prompt, from the present weights. `sampling` has the flags of `shardwright
        generate`. Without a `seed`, each call gives new ones."""
        # A call into Python after each pass lets Ctrl-C through.
        given, options = list(self._records.lines(records(prompts))), Sampling.of(sampling)
        groups = self._native.generate(given, options, lambda _: None)
        return [[sample_of(*one) for one in group] for group in groups]

    def stream(self, prompts: Iterable[Prompt], **sampling: Flag) -> Generator[Token, None, None]:
        """As `generate`, a token at a time. Closing it ends the generation."""
        given, options = list(self._records.lines(records(prompts))), Sampling.of(sampling)
        return streamed(lambda each: self._native.generate(given, options, each))

    def score_reference(self, pairs: Iterable[Example]) -> None:
        """For DPO: keeps the reference's scores of the run's pairs, before a step or `resume` changes it."""
        self._native.score_reference(self._records.given(pairs))

    def evaluate(self, examples: Iterable[Example]) -> Evaluation:
        """The command's `eval_loss` and metrics. It changes nothing."""
        return Evaluation(*self._native.evaluate(self._records.given(examples)))

    def step(self, examples: Iterable[Example]) -> Step:
        """`forward_backward` and `optimizer_step`."""
        fields, update = self._native.step(self._records.given(examples))
        return Step(**asdict(Pass(*fields)), **asdict(Update(*update)))

    def forward_backward(self, examples: Iterable[Example]) -> Pass:
        """Adds the gradients of the role's loss. Calls before one `optimizer_step` equal a single call."""
        return Pass(*self._native.forward_backward(self._records.given(examples)))

    def forward_backward_scored(self, examples: Iterable[Example]) -> tuple[Pass, list[Scores]]:
        """As `forward_backward`, and also returns what `score` would, bit for bit."""
        fields, scores = self._native.forward_backward_scored(self._records.given(examples))
        return Pass(*fields), [scores_of(*one) for one in scores]

    def backward(
        self,
        examples: Iterable[Example],
        gradients: Iterable[Any],
        entropy_gradients: Iterable[Any] | None = None,
    ) -> Pass:
        """Adds the gradients of your own loss, given its derivative by each score and any entropy."""
        entropies = (
            None if entropy_gradients is None else encode_lists("entropy_gradients", entropy_gradients)
        )
        given = self._records.given(examples)
        return Pass(*self._native.backward(given, encode_lists("gradients", gradients), entropies))

    def optimizer_step(self) -> Update:
        return Update(*self._native.optimizer_step())

    def discard_gradients(self) -> None:
        """Drops those that have been added up, without an update."""
        self._native.discard_gradients()

    def gradient(self, name: str) -> Floats:
        """That of one of `plan.parameters()`, before clipping."""
        return floats(self._native.gradient(name)).reshape(self.plan.parameters()[name])

    def weights(self, bucket_bytes: int = 256 << 20) -> Iterator[dict[str, Floats]]:
        """The tensors of `export hf`, as FP32. A bucket has at most `bucket_bytes`, or a single tensor."""
        stream = _native.WeightStream(bucket_bytes)
        while bucket := self._native.next_weights(stream):
            yield {name: floats(data).reshape(shape) for name, shape, data in bucket}
