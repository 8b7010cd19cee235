"""Compiles the layouts of published runs, and prints predicted beside published throughput, as Markdown.

    python bench/published.py [--binary target/release/shardwright]

The runs and their sources are in published.toml. Every run is treated alike: sp goes with tp, the experts'
capacity is 1.25, and where the source is silent, ZeRO is 1 and recompute is the least that fits. The state is
FP32, unless BF16 fits with less recompute. It fails unless every run compiles and the dense ones are within
15% on average. It needs no GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from statistics import fmean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SIZES = ["tp", "pp", "vpp", "cp", "ep", "dp"]
UNSAID = dict.fromkeys([*SIZES, "micro_batch", "zero"], 1) | {"recompute": "auto"}
MEAN = 0.15


def predict(binary: Path, model: str, layout: dict[str, Any]) -> dict[str, Any] | str:
    """The plan's report, or why there is none."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (UNSAID | layout).items()]
    flags.append(f"--sp={str('tp' in layout).lower()}")
    reports = []
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "m.sw")
        spec.write_text(f"model m {{\n{model.replace('moe(', 'moe(capacity = 1.25, ')}\n}}\n")
        # PyTorch leaves NCCL's launches in no order.
        profile, card = (
            Path(folder, "h100.json"),
            json.loads((ROOT / "planner/gpus/h100-80gb.json").read_text()),
        )
        profile.write_text(json.dumps(card | {"unordered_launches": True}))
        flags.append(f"--gpu={profile}")
        for state in ["fp32", "bf16"]:
            command = [str(binary), "compile", str(spec), "--json", "--force", f"--state={state}", *flags]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            reports += [json.loads(done.stdout)] if done.returncode == 0 else []
    refusal = done.stderr.strip().removeprefix("error: ").split(";")[0]
    return min(reports, key=recomputed) if reports else refusal


def recomputed(report: dict[str, Any]) -> tuple[int, int]:
    """The layers with full recompute, and those with selective."""
    layers = report["layout"]["recompute"]
    return layers.count("full"), layers.count("selective")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    binary, table = parser.parse_args().binary, tomllib.loads((ROOT / "bench/published.toml").read_text())
    runs = [run for source in table["sources"] for run in source["runs"]]
    errors, refused = [], 0
    print("| Model | GPUs | Type | Layout | Software | Published | Predicted | Error | State | Recompute |")
    print("|---" * 10 + "|")
    for run in sorted(runs, key=lambda run: list(table["models"]).index(run["model"])):
        model, layout = table["models"][run["model"]], run["layout"]
        report = predict(binary, model, layout)
        mesh = ", ".join(f"{key} {layout[key]}" for key in SIZES if key in layout)
        cells = [run["model"], str(layout["gpus"]), layout["precision"].upper(), mesh, run["software"]]
        cells.append(f"{run['rate']:,.0f}")
        if isinstance(report, str):
            refused += 1
            cells += ["", "", "", f"Refused: {report}"]
        else:
            predicted = report["tokens_per_s"] / layout["gpus"]
            error = predicted / run["rate"] - 1
            counts = zip(recomputed(report), ["full", "selective"], strict=True)
            layers = ", ".join(f"{count} {how}" for count, how in counts if count)
            cells += [f"{predicted:,.0f}", f"{error:+.0%}", report["layout"]["state"].upper(), layers]
            errors += [] if "moe(" in model else [abs(error)]
        print("| " + " | ".join(cells) + " |")
    mean = fmean(errors) if errors else float("nan")
    print(f"\nThe mean error of {len(errors)} dense rows is {mean:.1%}. {refused} rows were refused.")
    return 0 if mean <= MEAN and not refused else 1


if __name__ == "__main__":
    sys.exit(main())
