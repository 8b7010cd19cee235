"""Times the fused head under each loss on one GPU, with Liger's fused GRPO loss beside it.

    python bench/losses.py [--shapes qwen3-0.6b] [--losses grpo liger-grpo] [--out results.jsonl]

It prints a line of JSON for each, with its time over cross-entropy's. Cross-entropy runs again at the end,
which shows how far the card has drifted. Liger needs the packages of bench/requirements.txt.
"""

import argparse
import json
import sys
from pathlib import Path

from compare import ROOT, Row, flags, rows_of
from peers.cases import GRPO_PEERS, HEADS

LOSSES = {
    "grpo": "--loss grpo",
    "grpo-bonus": "--loss grpo --entropy 0.01",
    "custom": "--loss custom",
    "distill": "--loss distill --top-k 512",
    "distill-mixed": "--loss distill --top-k 512 --cross-entropy 0.1",
    "distill-warm": "--loss distill --top-k 512 --temperature 2",
    "distill-warm-mixed": "--loss distill --top-k 512 --temperature 2 --cross-entropy 0.1",
    "score": "--loss none",
    "score-top": "--loss none --top-k 512",
}
BASE = "cross-entropy"


def measure(binary: Path, shape: str, name: str, repeats: int) -> Row:
    if name in GRPO_PEERS:
        command = [sys.executable, ROOT / "bench/peer.py", "grpo", "--shapes", shape, "--peers", name]
    else:
        words = (
            f"bench head {flags(HEADS[shape]._asdict())} {LOSSES.get(name, '')} --repeats {repeats} --json"
        )
        command = [binary, *words.split()]
    row = rows_of(command)[-1]
    if "failed" in row:
        sys.exit(f"{name} failed on {shape}: {row['failed']}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    parser.add_argument("--shapes", nargs="+", choices=HEADS, default=list(HEADS))
    losses = [*LOSSES, *GRPO_PEERS]
    parser.add_argument("--losses", nargs="+", choices=losses, default=losses)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--out", type=Path, help="add the results here, with each table of kernels")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        base = None
        for name in [BASE, *arguments.losses, BASE]:
            row = measure(arguments.binary, shape, name, arguments.repeats)
            base = base or row["ms"]
            row |= {"loss": name, "shape": shape, "ratio": row["ms"] / base}
            if arguments.out:
                with arguments.out.open("a") as out:
                    print(json.dumps(row), file=out)
            figures = {key: round(row[key], 3) for key in ("ms", "ratio", "scratch_gib")}
            print(json.dumps({"shape": shape, "loss": row["loss"]} | figures), flush=True)


if __name__ == "__main__":
    main()
