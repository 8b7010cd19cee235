"""Runs Shardwright and its peers one after the other on one GPU, and prints a line of JSON for each result.

    python bench/compare.py --out results.jsonl              # every figure of docs/performance.md and fp8.md
    python bench/compare.py step/qwen3-0.6b 'head/*/peers'   # the jobs that start so; --list names them

Each job is a process of its own. One that fails does not stop the rest, and sets the exit status.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from peers.cases import ATTENTIONS, HEADS
from start import first_step

ROOT = Path(__file__).resolve().parent.parent
SMALLEST, FP8_MODEL, LORA_MODEL = "qwen3-0.6b", "llama3-8b-8l", "qwen3-8b-lora"
# Each with its peers. Liger takes minutes over a step of the last.
MODELS = {name: ["compile", "liger"] for name in [SMALLEST, "llama3.2-1b", FP8_MODEL]}
MODELS["qwen3-30b-a3b-4l"] = ["compile"]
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


@dataclass
class Suite:
    binary: Path
    folder: Path
    timeout: float

    def plan(self, model: str, precision: str, *options: str) -> Path:
        """Of an example, with another `precision` section."""
        spec, plan = self.folder / "m.sw", self.folder / "m.plan"
        source = re.sub(r"precision \{.*?\}", "", (ROOT / f"examples/{model}.sw").read_text(), flags=re.S)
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
        return self.ours(words, self.plan(model, precision, *options), model=model, variant=variant)

    def start(self) -> list[Row]:
        """Seconds from the start of `train` to the end of its first step, drawing the weights included."""
        data, draw = self.folder / "tokens.jsonl", random.Random(0)
        rows = ({"input_ids": draw.choices(range(151936), k=4097)} for _ in range(16))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        env = os.environ | {"SHARDWRIGHT_CACHE": str(self.folder / "cache")}
        command = [self.binary, "train", self.plan(SMALLEST, BF16_STATE), "--data", data, "--steps", "100"]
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
        yield "save", lambda: self.ours("save --repeats 2", self.plan(SMALLEST, FP32_STATE))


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
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        jobs = dict(Suite(args.binary, Path(folder), args.timeout).jobs())
        chosen: dict[str, Job] = {}
        for pattern in args.patterns:
            found = {name: job for name, job in jobs.items() if matches(name, pattern)}
            if not found:
                parser.error(f"no job is called {pattern}; --list names them")
            chosen |= found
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
