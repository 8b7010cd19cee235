"""Runs four recipes of Tinker's cookbook against `serve`, and resumes one after the server is killed.

    python checks/cookbook.py      # needs tinker, tinker_cookbook, sympy, pylatexenc and math-verify

The model comes from the hub. The recipes are then given only the server's address, and are kept from
downloading their price list.
"""

import contextlib
import importlib.resources
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = importlib.resources.files("tinker_cookbook") / "example_data/conversations.jsonl"
RECIPES = {
    "math_rl": "env=arithmetic groups_per_batch=4 loss_fn=importance_sampling save_every=1",
    "multiplayer_rl.guess_number": "batch_size=2 group_size=2 eval_every=0 max_tokens=12",
    "preference.shorter": "batch_size=2 group_size=4 max_tokens=24",
    "chat_sl": f"dataset={CHATS} batch_size=4 rolling_save_every=1",
}
START = """
import runpy, sys
from tinker_cookbook.utils import cost_estimation
cost_estimation._pricing_fetched = True
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@contextlib.contextmanager
def served(binary: harness.Binary, work: Path, seq: int) -> Iterator[dict[str, str]]:
    """The variables that point a client at the server, which is killed at the end."""
    line = [str(binary.path), "serve", MODEL, "--port", "0", "--seq", str(seq), "--out", str(work / "served")]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"serving .* at (http://[\d.:]+)", said) for said in server.stderr or [])
            address = next(filter(None, found), None) or sys.exit(f"`{' '.join(line)}` did not start")
            yield {"TINKER_BASE_URL": address[1], "TINKER_API_KEY": (work / "served/key").read_text().strip()}
        finally:
            server.kill()


def run(recipe: str, work: Path, variables: dict[str, str], steps: int) -> tuple[list[int], bool]:
    """Returns the updates that its log then has, and whether it went on from a checkpoint."""
    settings = f"model_name={MODEL} renderer_name=qwen3_instruct max_steps={steps} {RECIPES[recipe]}"
    done = subprocess.run(
        [
            *(sys.executable, "-c", START, f"tinker_cookbook.recipes.{recipe}.train", *settings.split()),
            *(f"log_path={work / recipe}", "behavior_if_log_dir_exists=resume"),
        ],
        env=os.environ | variables | {"TINKER_TELEMETRY": "0", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        print((done.stdout + done.stderr)[-3000:])
        return [], False
    lines = harness.read_lines((work / recipe / "metrics.jsonl").read_text())
    updates = [line["step"] for line in lines if "optim/lr" in line or "learning_rate" in line]
    return updates, "Resumed training from tinker://" in (work / recipe / "logs.log").read_text()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--seq", type=harness.positive, default=768)
    args, verdict = parser.parse_args(), harness.Verdict()
    recipes = args.recipes or list(RECIPES)
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        with served(args.binary, work, args.seq) as variables:
            for recipe in recipes:
                steps, _ = run(recipe, work, variables, 2)
                verdict.require(steps == [0, 1], f"{recipe} logs the steps {steps}")
        with served(args.binary, work, args.seq) as variables:
            steps, has_resumed = run(recipes[0], work, variables, 3)
            verdict.require(has_resumed and steps == [0, 1, 2], f"{recipes[0]} resumes after a kill: {steps}")
    verdict.exit()


if __name__ == "__main__":
    main()
