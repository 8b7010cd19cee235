"""What every check shares: running the `shardwright` binary, JSON Lines, and the verdict."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

STARTED = time.monotonic()


def say(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", flush=True)


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    built = Path(__file__).resolve().parent.parent / "target/release/shardwright"
    arguments.add_argument("--binary", type=Binary, default=str(built), help="the shardwright program")
    return arguments


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


class Binary:
    def __init__(self, path: str) -> None:
        self.path = Path(path).resolve()
        if not self.path.is_file():
            raise argparse.ArgumentTypeError(f"{path} is not a file; run `cargo build --release`")

    def attempt(self, *arguments: object, **flags: object) -> subprocess.CompletedProcess[str]:
        """`micro_batch=2` is `--micro-batch 2`, and `json=True` is `--json`. Only a run with `out` stays."""
        command = [str(self.path), *map(str, arguments)]
        for name, value in flags.items():
            command += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        with tempfile.TemporaryDirectory() as scratch:
            if arguments[0] == "train" and "--out" not in command:
                command += ["--out", scratch]
            return subprocess.run(command, capture_output=True, text=True, check=False)

    def run(self, *arguments: object, **flags: object) -> str:
        """Returns the output. A failure ends the check."""
        done = self.attempt(*arguments, **flags)
        if done.returncode != 0:
            sys.exit(f"{done.stdout}{done.stderr}`{' '.join(done.args)}` exited with {done.returncode}")
        return done.stdout

    def plan(self, model: Path, work: Path, train: str = "", **flags: object) -> Path:
        """Imports a model folder, gives it the settings `train`, and compiles it with `flags`.

        It has no dropout, since PyTorch cannot draw the same masks.
        """
        spec, plan = work / "model.sw", work / "model.plan"
        self.run("import", model, "-o", spec, "--force")
        imported = re.sub(r"dropout \{[^}]*\}", "", spec.read_text())
        spec.write_text(f"{imported}\ntrain {{ {train} }}\n")
        self.run("compile", spec, "-o", plan, "--force", **flags)
        return plan


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(text: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.splitlines()]


def worst(values: Iterable[float]) -> float:
    """The greatest value, or NaN if there is one: `max` may pass over it."""
    return max(values, key=lambda value: (value != value, value))


class Verdict:
    """Prints each condition as it is judged, so that one failure does not hide the rest."""

    def __init__(self) -> None:
        self.failures = 0

    def require(self, holds: bool, what: str) -> None:
        print(f"{'ok  ' if holds else 'FAIL'} {what}", flush=True)
        self.failures += not holds

    def at_most(self, what: str, value: float, limit: float) -> None:
        self.require(value <= limit, f"{what}: {value:.3g} (limit {limit:g})")

    def exit(self) -> None:
        sys.exit(1 if self.failures else 0)
