"""Compiles the layouts of published runs, and prints predicted beside published throughput, as Markdown.

    python bench/published.py [--binary target/release/shardwright] [--search]

The runs and their sources are in published.toml. Every run is treated alike: sp goes with tp, the experts'
capacity is 1.25, and where the source is silent, ZeRO is 1 and recompute is the least that fits. The state is
FP32, unless BF16 fits with less recompute. It fails unless every run compiles and the dense ones are within
15% on average. It needs no GPU.

With --search, it prints what `search` finds for the best run of each model, GPU count and
precision, with that run's rows and batch.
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


def reports(binary: Path, command: str, model: str, layout: dict[str, Any]) -> list[dict[str, Any]] | str:
    """What a command prints with each type of state that fits, or why none does."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in layout.items()]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "m.sw")
        spec.write_text(f"model m {{\n{model.replace('moe(', 'moe(capacity = 1.25, ')}\n}}\n")
        # PyTorch leaves NCCL's launches in no order.
        profile = Path(folder, "h100.json")
        card = json.loads((ROOT / "planner/gpus/h100-80gb.json").read_text())
        profile.write_text(json.dumps(card | {"unordered_launches": True}))
        flags += [f"--gpu={profile}", f"--output={spec.with_suffix('.plan')}", "--json", "--force"]
        for state in ["fp32", "bf16"]:
            line = [str(binary), command, str(spec), f"--state={state}", *flags]
            done = subprocess.run(line, capture_output=True, text=True, check=False)
            found += [json.loads(done.stdout)] if done.returncode == 0 else []
    return found or done.stderr.strip().removeprefix("error: ").split(";")[0]


def predict(binary: Path, model: str, layout: dict[str, Any]) -> dict[str, Any] | str:
    """The plan's report, or why there is none."""
    found = reports(binary, "compile", model, UNSAID | layout | {"sp": str("tp" in layout).lower()})
    return found if isinstance(found, str) else min(found, key=recomputed)


def searched(binary: Path, models: dict[str, str], runs: list[dict[str, Any]]) -> int:
    """Prints the table of searches, and returns how many were refused."""
    best = {
        (run["model"], run["layout"]["gpus"], run["layout"]["precision"]): run
        for run in sorted(runs, key=rate)
    }
    refused = 0
    print("| Model | GPUs | Type | Published | Predicted | Ratio | Layout found | Exposed | Bubble |")
    print("|---" * 9 + "|")
    for (name, gpus, precision), run in sorted(
        best.items(), key=lambda item: (list(models).index(item[0][0]), item[0])
    ):
        fixed = {key: run["layout"][key] for key in ["gpus", "precision", "seq", "global_batch"]}
        found = reports(binary, "search", models[name], fixed | {"top": 1})
        cells = [name, str(gpus), precision.upper(), f"{rate(run):,.0f}"]
        if isinstance(found, str):
            refused += 1
            cells += ["", "", f"Refused: {found}", "", ""]
        else:
            winner = min((one["candidates"][0] for one in found), key=lambda one: one["step_seconds"])
            predicted = winner["tokens_per_s"] / gpus
            words = [f"{key} {winner[key]}" for key in SIZES if winner[key] > 1] + [f"zero {winner['zero']}"]
            words += [key for key in ["zero_bubble", "overlap"] if winner.get(key)]
            words.append(f"{winner['state'].upper()} state")
            cells += [f"{predicted:,.0f}", f"{predicted / rate(run):.2f}", ", ".join(words)]
            parts = ["exposed_communication_seconds", "bubble_seconds"]
            cells += [f"{winner[part] / winner['step_seconds']:.0%}" for part in parts]
        print("| " + " | ".join(cells) + " |", flush=True)
    return refused


def rate(run: dict[str, Any]) -> float:
    return float(run["rate"])


def recomputed(report: dict[str, Any]) -> tuple[int, int]:
    """The layers with full recompute, and those with selective."""
    layers = report["layout"]["recompute"]
    return layers.count("full"), layers.count("selective")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    parser.add_argument("--search", action="store_true")
    args = parser.parse_args()
    binary, table = args.binary, tomllib.loads((ROOT / "bench/published.toml").read_text())
    runs = [run for source in table["sources"] for run in source["runs"]]
    if args.search:
        return int(searched(binary, table["models"], runs) > 0)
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
