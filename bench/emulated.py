"""Times one rank of a pipeline stage of three large models, with a stand-in for each collective.

    python bench/emulated.py [--binary target/release/shardwright] [--predict]

It needs one GPU, or with --predict none. Each rank has 32 micro-batches. The vocabulary is small, since a
stage in the middle has no head.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# A model of published.toml, its stage's layers, its layout, and the flags of each run.
PAIRED = ["", "--overlap"]
CHUNKED = ["--tp-chunks 1", "--tp-chunks 2", "--tp-chunks 4", "--overlap"]
IN_FP8 = [f"{flags} --precision fp8" for flags in CHUNKED]
STAGES = [
    ("Llama-3.1-70B", "b * 4", "--gpus 8 --tp 8 --sp --seq 8192 --global-batch 32", CHUNKED + IN_FP8),
    ("Qwen3-235B-A22B", "b * 3", "--gpus 32 --ep 32 --zero 1 --seq 4096 --global-batch 1024", PAIRED),
    ("DeepSeek-V3", "sparse * 2", "--gpus 64 --ep 64 --zero 1 --seq 4096 --global-batch 2048", PAIRED),
]


def answer(*command: str | Path) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*command, "--json"])))


def cells(seconds: float, exposed: float) -> list[str]:
    return [f"{1e3 * seconds:.0f}", f"{exposed:.1%}"]


def predicted(binary: Path, plan: Path) -> list[str]:
    row = answer(binary, "explain", plan)
    return cells(row["step_seconds"], row["exposed_communication_seconds"] / row["step_seconds"])


def emulated(binary: Path, plan: Path) -> list[str]:
    row = answer(binary, "bench", "step", plan, "--emulate", "--even-routing", "--repeats", "1")
    return cells(row["emulated_ms"] / 1e3, row["emulated_exposed"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    parser.add_argument("--predict", action="store_true", help="give the estimates alone")
    args = parser.parse_args()
    models, failed = tomllib.loads((ROOT / "bench/published.toml").read_text())["models"], False
    print("| Stage | Flags | Predicted ms | Exposed | Emulated ms | Exposed |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        spec, plan = Path(folder, "m.sw"), Path(folder, "m.plan")
        for model, layers, layout, runs in STAGES:
            text = re.sub(r"layers = \[.*\]", f"layers = [{layers}]", models[model])
            text = re.sub(r"vocab = \d+", "vocab = 2048", text)
            spec.write_text(f"model m {{\n{text}\n}}\nprecision {{ state = bf16 }}\n")
            for flags in runs:
                command = [args.binary, "compile", spec, *f"{layout} {flags}".split(), "-o", plan, "--force"]
                subprocess.run(command, check=True, capture_output=True)
                try:
                    measured = ["", ""] if args.predict else emulated(args.binary, plan)
                except subprocess.CalledProcessError:
                    measured, failed = ["failed", ""], True
                row = [model, flags, *predicted(args.binary, plan), *measured]
                print(f"| {' | '.join(row)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
