"""Runs Shardwright and its peers one after the other on one GPU, and prints a line of JSON for each result.

    python bench/compare.py --out results.jsonl              # every figure of docs/performance.md and fp8.md
    python bench/compare.py step/qwen3-0.6b 'head/*/peers'   # the jobs that start so; --list names them
    python bench/compare.py 'step/*/ours' --against OLDER    # two binaries in turn

Each job is a process of its own, but one process has all the peers of `layers`. A job that fails does not
stop the rest, and sets the exit status.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from peers.cases import ATTENTIONS, BATCHES, CHANNELS, CONTEXT, DECAYS, DELTA_HEADS, HEADS, LAYERS
from start import first_step

ROOT = Path(__file__).resolve().parent.parent
SMALLEST, FP8_MODEL, LORA_MODEL = "qwen3-0.6b", "llama3-8b-8l", "qwen3-8b-lora"
# Each with its peers. Liger takes minutes over a step of the last.
MODELS = {name: ["compile", "liger"] for name in [SMALLEST, "llama3.2-1b", FP8_MODEL]}
MODELS["qwen3-30b-a3b-4l"] = ["compile"]
FAMILIES = ["qwen3.5-0.8b", "qwen3.5-35b-a3b-4l", "gemma3-1b", "gpt-oss-20b-4l"]
HEAD_VARIANTS = {
    "whole": "--errors",
    "half-masked": "--masked 50",
    "frozen": "--frozen",
    "256-mib": "--scratch-mib 256",
}
PRECISIONS = {
    "bf16": "default = bf16",
    "tensorwise": "default = fp8(tensorwise)",
    "blockwise": "default = fp8(blockwise)",
    "everywhere": "default = fp8(tensorwise), lm = fp8(tensorwise), attention.core = fp8(tensorwise)",
}
BF16_STATE, FP32_STATE = "state = bf16", "state = fp32"
# A gated activation that the library lacks, and for each model the text that puts it in SwiGLU's place.
OWN_GATE = "fn own(gate, up) = min(gate, 7) * sigmoid(1.702 * min(gate, 7)) * (clamp(up, -7, 7) + 1)"
OWN_MLPS = {
    "dense": (SMALLEST, "swiglu(3072)", "glu(3072, activation = own)"),
    "experts": ("qwen3-30b-a3b-4l", "ffn = 768", "ffn = 768, activation = own"),
}
OTHER_CARDS = ["a100-80gb", "rtx-4090"]
# Qwen3-8B on a card cut to so many GiB: whether it has adapters, and its flags.
CAPPED = {
    "full-79": (79, False, "--global-batch 16"),
    "full-22": (22, False, "--global-batch 16"),
    "nf4-8": (8, True, "--base nf4"),
    "long-79": (79, True, "--seq 131072 --global-batch 1"),
}
# How the names of the jobs end that time no binary.
PEER_JOBS = {"compile", "flash", "liger", "qlora", "torchao", "peers", "card", "warm"}

Row = dict[str, Any]
Job = Callable[[], list[Row]]


def flags(sizes: dict[str, int]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {size}" for name, size in sizes.items())


def rows_of(command: list[Any], timeout: float | None = None) -> list[Row]:
    """The lines of JSON that a command prints, and one more if it fails without saying so in them."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=timeout, check=False)
        output, failure = done.stdout, done.returncode and f"status {done.returncode}"
        sys.stderr.write(done.stderr.decode(errors="replace")[-2000:] if failure else "")
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"not done in {timeout:g} s"
    rows = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    return [*rows, {"failed": failure}] if failure and not any("failed" in row for row in rows) else rows


def example(model: str) -> str:
    return (ROOT / f"examples/{model}.sw").read_text()


def in_turn(rounds: int, **sides: Job) -> list[Row]:
    """Runs two sides as A B, B A, A B and so on, so that the card's drift falls on both.

    The last row has the first side's speed and peak over the second's.
    """
    rows: list[Row] = []
    names = list(sides)
    for turn in range(rounds):
        for side in names[:: -1 if turn % 2 else 1]:
            rows += [row | {"side": side} for row in sides[side]()]
    if any("failed" in row for row in rows):
        return rows

    def ratio(key: str) -> float:
        first, second = (statistics.median(row[key] for row in rows if row["side"] == side) for side in names)
        return float(first / second)

    figures = {"speed_ratio": 1 / ratio("ms")} if all("ms" in row for row in rows) else {}
    figures |= {"peak_ratio": ratio("peak_gib")} if all("peak_gib" in row for row in rows) else {}
    return [*rows, {"side": " / ".join(names)} | figures] if figures else rows


@dataclass
class Suite:
    binary: Path
    folder: Path
    timeout: float
    rounds: int
    chosen: list[str] = field(default_factory=list)

    def plan(self, source: str, precision: str, *options: str) -> Path:
        """Of a spec, with another `precision` section."""
        spec, plan = self.folder / "m.sw", self.folder / "m.plan"
        source = re.sub(r"precision \{.*?\}", "", source, flags=re.S)
        spec.write_text(f"{source}\nprecision {{ {precision} }}\n")
        command = [str(self.binary), "compile", str(spec), *options, "-o", str(plan), "--force"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return plan

    def ours(self, words: str, *files: Path, **labels: str) -> list[Row]:
        rows = rows_of([self.binary, "bench", *words.split(), *files, "--json"], self.timeout)
        return [{"peer": "shardwright"} | labels | row for row in rows]

    def peer(self, words: str) -> list[Row]:
        return rows_of([sys.executable, ROOT / "bench/peer.py", *words.split()], self.timeout)

    def step(self, model: str, variant: str, precision: str, *options: str) -> list[Row]:
        words = "step --repeats 3" + " --mixed" * (variant == "mixed")
        return self.ours(words, self.plan(example(model), precision, *options), model=model, variant=variant)

    def generate(self, model: str) -> list[Row]:
        """The model with adapters is timed without them, and so only scores."""
        source = re.sub(r"lora \{.*?\}", "role actor { loss = none }", example(model))
        words = f"generate --repeats 30 --context {CONTEXT} --batch {','.join(map(str, BATCHES[model]))}"
        return self.ours(words, self.plan(source, BF16_STATE, "--sampler-memory", "40GiB"), model=model)

    def profile(self, like: str, gib: int) -> str:
        """Of a kind of GPU with that much memory."""
        path = self.folder / "gpu.json"
        command = [str(self.binary), "calibrate", "--like", like, "--copy", "-o", str(path), "--force"]
        subprocess.run(command, check=True, capture_output=True)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"memory_bytes": gib << 30}))
        return str(path)

    def on_card(self, model: str, card: str) -> list[Row]:
        """With that card's kernels, and the memory of the one at hand."""
        return self.step(model, card, BF16_STATE, "--gpu", self.profile(card, 79))

    def capped(self, gib: int, adapters: bool, options: str) -> list[Row]:
        source = example(LORA_MODEL).replace("max_positions = 40960", "max_positions = 131072")
        source = source if adapters else re.sub(r"lora \{.*?\}", "", source)
        free = [
            "--gpu",
            self.profile("h100-80gb", gib),
            "--auto",
            "micro-batch,recompute,chunk-tokens,offload",
        ]
        plan = self.plan(source, FP32_STATE if adapters else BF16_STATE, *free, *options.split())
        return self.ours("step --repeats 1", plan, model=LORA_MODEL)

    def muon(self) -> list[Row]:
        def step(optimizer: str) -> list[Row]:
            return self.step(
                SMALLEST, optimizer, BF16_STATE, "--global-batch", "128", "--optimizer", optimizer
            )

        return in_turn(1, muon=partial(step, "muon"), adamw=partial(step, "adamw"))

    def layers_peer(self, command: str) -> list[Row]:
        names = [name for name in LAYERS if f"layers/{name}/compile" in self.chosen]
        return self.peer(f"{command} --examples {' '.join(names or LAYERS)}")

    @cached_property
    def layer_peers(self) -> list[Row]:
        return self.layers_peer("layers")

    def layer_peer(self, name: str) -> list[Row]:
        """It fails unless it trains as many parameters as the spec has."""
        rows = [row for row in self.layer_peers if row.get("model") == f"layers/{name}"]
        row = rows[0] if rows else {"failed": self.layer_peers[-1]["failed"]}
        command = [str(self.binary), "check", str(ROOT / f"examples/layers/{name}.sw"), "--json"]
        ours = json.loads(subprocess.check_output(command))["parameters"]
        return [row if "failed" in row or row["trained"] == ours else row | {"failed": f"we train {ours}"}]

    def own_gate(self, model: str, swiglu: str, own: str) -> list[Row]:
        """Routing is even, since under random weights each activation would load the experts differently."""

        def step(source: str) -> list[Row]:
            words = "step --repeats 3" + " --even-routing" * ("moe(" in source)
            return self.ours(words, self.plan(source, BF16_STATE), model=model)

        before, after = example(model).split(swiglu)
        changed = re.sub(r"family = \w+", "", f"{OWN_GATE}\n{before}{own}{after}")
        return in_turn(self.rounds, own=partial(step, changed), swiglu=partial(step, example(model)))

    def own_loss(self) -> list[Row]:
        words = f"head {flags(HEADS[SMALLEST]._asdict())} --repeats 20"
        own = partial(self.ours, f"{words} --spec", ROOT / "examples/layers/cispo.sw")
        return in_turn(self.rounds, own=own, grpo=partial(self.ours, f"{words} --loss grpo"))

    def start(self, model: str = SMALLEST) -> list[Row]:
        """Seconds from the start of `train` to the end of its first step, drawing the weights included."""
        data, draw = self.folder / "tokens.jsonl", random.Random(0)
        rows = ({"input_ids": draw.choices(range(151936), k=4097)} for _ in range(16))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        env = os.environ | {"SHARDWRIGHT_CACHE": tempfile.mkdtemp(dir=self.folder)}
        plan = self.plan(example(model), BF16_STATE)
        command = [self.binary, "train", plan, "--data", data, "--steps", "100"]
        return [
            {"cache": cache, "seconds": first_step([*command, "--device", "cuda"], env)[0]}
            for cache in ("cold", "warm")
        ]

    def jobs(self) -> Iterator[tuple[str, Job]]:
        for model, peers in MODELS.items():
            yield f"step/{model}/ours", partial(self.step, model, "plain", BF16_STATE)
            for peer in peers:
                yield f"step/{model}/{peer}", partial(self.peer, f"step {model} {peer}")
        for variant, arguments in {
            "mixed": [BF16_STATE],
            "fp32-state": [FP32_STATE],
            "deterministic": [BF16_STATE, "--deterministic"],
        }.items():
            yield f"variants/{variant}/ours", partial(self.step, SMALLEST, variant, *arguments)
        for model, variants in {FP8_MODEL: list(PRECISIONS), "deepseek-v3-4l": ["bf16", "blockwise"]}.items():
            for variant in variants:
                precision = f"{PRECISIONS[variant]}, {BF16_STATE}"
                yield f"fp8/{model}/{variant}", partial(self.step, model, variant, precision)
        yield f"fp8/{FP8_MODEL}/torchao", partial(self.peer, f"step {FP8_MODEL} torchao")
        yield "lora/ours", partial(self.step, LORA_MODEL, "plain", FP32_STATE)
        for peer in ("compile", "liger"):
            yield f"lora/{peer}", partial(self.peer, f"step {LORA_MODEL} {peer}")
        for name, setting in CAPPED.items():
            yield f"memory/{name}/ours", partial(self.capped, *setting)
        yield "memory/nf4-8/qlora", partial(self.peer, f"step {LORA_MODEL} qlora")
        yield "muon", self.muon
        for model in (SMALLEST, "qwen3-30b-a3b-4l"):
            for card in OTHER_CARDS:
                yield f"cards/{model}/{card}", partial(self.on_card, model, card)
            yield f"cards/{model}/flash", partial(self.peer, f"step {model} flash")
        for shape, card in product(("32x64", "16x128", "16x256"), OTHER_CARDS):
            words = f"attention {flags(ATTENTIONS[shape]._asdict())} --gpu {card}"
            yield f"cards/{shape}/{card}", partial(self.ours, words, shape=shape, variant=card)
        yield "families/warm", partial(self.peer, f"warm --models {' '.join(FAMILIES)}")
        for model in FAMILIES:
            yield f"families/{model}/ours", partial(self.step, model, "plain", BF16_STATE)
            yield f"families/{model}/start", partial(self.start, model)
            yield f"families/{model}/compile", partial(self.peer, f"step {model} compile")
        for kind, words, each in [
            ("delta", "delta --key-heads", DELTA_HEADS),
            ("errors", "delta --errors --rows 1 --seq 1024 --decay", DECAYS),
            ("convolve", "convolve --channels", CHANNELS),
        ]:
            for size in each:
                shape = f"{kind}-{size}"
                yield (
                    f"recurrent/{shape}/ours",
                    partial(self.ours, f"{words} {size} --repeats 20", shape=shape),
                )
        for model in BATCHES:
            yield f"generate/{model}/ours", partial(self.generate, model)
            yield f"generate/{model}/compile", partial(self.peer, f"generate {model}")
        yield "recurrent/peers", partial(self.peer, "recurrent")
        yield "layers/warm", partial(self.layers_peer, "warm")
        for name in LAYERS:
            yield (
                f"layers/{name}/ours",
                partial(self.step, f"layers/{name}", "plain", BF16_STATE, "--residual", "bf16"),
            )
            yield f"layers/{name}/compile", partial(self.layer_peer, name)
        for name, change in OWN_MLPS.items():
            yield f"own/{name}", partial(self.own_gate, *change)
        yield "own/loss", self.own_loss
        for shape, head in HEADS.items():
            for variant, options in HEAD_VARIANTS.items():
                words = f"head {flags(head._asdict())} {options}"
                yield f"head/{shape}/{variant}", partial(self.ours, words, shape=shape, variant=variant)
            yield f"head/{shape}/peers", partial(self.peer, f"head --shapes {shape}")
        for shape, sizes in ATTENTIONS.items():
            words = f"attention {flags(sizes._asdict())}"
            yield f"attention/{shape}/ours", partial(self.ours, words, shape=shape)
        yield "attention/peers", partial(self.peer, "attention")
        yield "card", partial(self.peer, "card")
        yield "start", self.start
        yield "save", lambda: self.ours("save --repeats 2", self.plan(example(SMALLEST), FP32_STATE))


def matches(job: str, pattern: str) -> bool:
    return fnmatch(job, pattern) or fnmatch(job, f"{pattern.rstrip('/')}/*")


def record(row: Row, out: Path | None) -> None:
    if out:
        with out.open("a") as file:
            print(json.dumps(row), file=file)
    brief = {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in row.items()}
    print(json.dumps({key: brief[key] for key in brief if key not in ("kernels", "bench")}), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="JOB")
    parser.add_argument("--list", action="store_true", help="name the jobs, and run none")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    parser.add_argument("--timeout", type=float, default=600, help="the most seconds that one job may take")
    parser.add_argument("--out", type=Path, help="add the results here, with each table of kernels")
    parser.add_argument("--against", type=Path, metavar="BINARY", help="run our jobs under this one too")
    turns = "how often each side runs, in `own` and with --against"
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=2, metavar="N", help=turns)
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite(args.binary, Path(folder), args.timeout, args.rounds)
        jobs = dict(suite.jobs())
        chosen: dict[str, Job] = {}
        for pattern in args.patterns:
            found = {name: job for name, job in jobs.items() if matches(name, pattern)}
            if not found:
                parser.error(f"no job is called {pattern}; --list names them")
            chosen |= found
        suite.chosen = list(chosen)
        if args.against:
            others = dict(replace(suite, binary=args.against).jobs())
            for name, job in chosen.items():
                if not matches(name, "own") and name.split("/")[-1] not in PEER_JOBS:
                    chosen[name] = partial(in_turn, args.rounds, binary=job, against=others[name])
        if args.list:
            print("\n".join(chosen))
            return 0
        for name, job in chosen.items():
            began = time.perf_counter()
            try:
                rows = job()
            except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
                rows = [{"failed": str(error)}]
            labels = {"job": name, "bench": name.split("/")[0], "job_s": round(time.perf_counter() - began)}
            for row in rows:
                record(labels | row, args.out)
                failed |= "failed" in row
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
