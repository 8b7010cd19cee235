"""Times one rank of a pipeline stage of three large models, with a stand-in for each collective.

    python bench/emulated.py [--binary target/release/shardwright] [--predict]

It needs one GPU, or with --predict none. The vocabulary is small, since a stage in the middle has no head.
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
# A model of published.toml, its stage's layers, and its layout. Each rank has 32 micro-batches.
STAGES = [
    ("Llama-3.1-70B", "b * 4", "--gpus 8 --tp 8 --sp --seq 8192 --global-batch 32"),
    ("Qwen3-235B-A22B", "b * 3", "--gpus 32 --ep 32 --zero 1 --seq 4096 --global-batch 1024"),
    ("DeepSeek-V3", "sparse * 2", "--gpus 64 --ep 64 --zero 1 --seq 4096 --global-batch 2048"),
]


def answer(*command: str | Path) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*command, "--json"])))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    parser.add_argument("--predict", action="store_true", help="give the estimates alone")
    args = parser.parse_args()
    models, failed = tomllib.loads((ROOT / "bench/published.toml").read_text())["models"], False
    print("| Stage | Overlap | Predicted ms | Exposed | Emulated ms | Exposed |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        spec, plan = Path(folder, "m.sw"), Path(folder, "m.plan")
        for model, layers, layout in STAGES:
            text = re.sub(r"layers = \[.*\]", f"layers = [{layers}]", models[model])
            text = re.sub(r"vocab = \d+", "vocab = 2048", text)
            spec.write_text(f"model m {{\n{text}\n}}\nprecision {{ state = bf16 }}\n")
            for overlap in ([], ["--overlap"]):
                command = [args.binary, "compile", spec, *layout.split(), *overlap, "-o", plan, "--force"]
                subprocess.run(command, check=True, capture_output=True)
                estimate = answer(args.binary, "explain", plan)
                seconds, exposed = estimate["step_seconds"], estimate["exposed_communication_seconds"]
                cells = [
                    model,
                    "yes" if overlap else "no",
                    f"{1e3 * seconds:.0f}",
                    f"{exposed / seconds:.0%}",
                ]
                try:
                    words: list[str | Path] = [
                        "bench",
                        "step",
                        plan,
                        "--emulate",
                        "--even-routing",
                        "--repeats",
                        "1",
                    ]
                    row = None if args.predict else answer(args.binary, *words)
                    cells += (
                        [f"{row['emulated_ms']:.0f}", f"{row['emulated_exposed']:.0%}"] if row else [""] * 2
                    )
                except subprocess.CalledProcessError:
                    cells, failed = [*cells, "failed", ""], True
                print(f"| {' | '.join(cells)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
