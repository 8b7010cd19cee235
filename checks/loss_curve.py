"""Checks that training in BF16 follows PyTorch's loss curve, and that memory is what the plan says.

Both sides start from the same random weights and take the same rows of real text, with the same AdamW.
PyTorch keeps FP32 weights and computes under BF16 autocast. It touches the GPU only after our run has ended.

    python checks/loss_curve.py --text book.txt --tokenizer gpt2/ --out curves.json     # Qwen3-0.6B on a GPU
    python checks/loss_curve.py --text book.txt --tokenizer gpt2/ --device cpu --model tiny --seq 64
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

import harness
import models
import reference
from harness import say
from reference import Document
from text import tokenized_rows

# Training amplifies rounding, so the first steps are held closely and the rest as means over a window.
FIRST_STEPS, FIRST_TOLERANCE = 5, 1e-3
WINDOW, WINDOW_TOLERANCE = 10, 5e-3

Log = list[dict[str, Any]]


def check_memory(log: Log, explained: dict[str, Any], verdict: harness.Verdict) -> None:
    peak, reserve = explained["peak_bytes"], explained["reserve_bytes"]
    arenas = sorted({line["arena_bytes"] for line in log})
    other = [line["other_device_bytes"] for line in log]
    verdict.require(arenas == [peak], f"the arena in every step is the plan's {peak} bytes: {arenas}")
    verdict.require(max(other) <= reserve, f"other device memory, {max(other)} bytes, is within {reserve}")
    changes = {line["step"]: b - a for line, a, b in zip(log[1:], other, other[1:], strict=False) if a != b}
    verdict.require(max(other) <= other[0], f"it does not grow after step 1 (changes by step: {changes})")


def check_curves(ours: Log, theirs: Log, verdict: harness.Verdict) -> None:
    own, peer = [line["loss"] for line in ours], [line["loss"] for line in theirs]
    gaps = [abs(a - b) / b for a, b in zip(own, peer, strict=False)]
    window_gaps = []
    print(f"{'steps':>9} {'ours':>8} {'PyTorch':>8} {'gap':>7}")
    for start in range(0, len(own), WINDOW):
        end = min(start + WINDOW, len(peer) if start < len(peer) else len(own))
        mean = fmean(own[start:end])
        line = f"{start + 1:4}-{end:<4} {mean:8.4f}"
        if start < len(peer):
            expected = fmean(peer[start:end])
            window_gaps.append(abs(mean - expected) / expected)
            line += f" {expected:8.4f} {window_gaps[-1]:7.3%}"
        print(line)
    print(f"the gap in single steps: median {median(gaps):.3%}, worst {harness.worst(gaps):.3%}")
    first = harness.worst(gaps[:FIRST_STEPS])
    verdict.at_most(f"the worst relative gap in the first {FIRST_STEPS} steps", first, FIRST_TOLERANCE)
    verdict.at_most("the worst relative gap in a window", harness.worst(window_gaps), WINDOW_TOLERANCE)
    verdict.require(own[-1] < own[0], f"the loss falls, from {own[0]:.4f} to {own[-1]:.4f}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8; it repeats if the run is longer")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with tokenizer.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--model", choices=models.CONFIGS, default="qwen3-0.6b")
    parser.add_argument("--steps", type=harness.positive, default=200)
    parser.add_argument("--torch-steps", type=harness.positive, help="stop PyTorch sooner")
    held = "of one of PyTorch's passes, which holds all their logits"
    parser.add_argument("--torch-tokens", type=harness.positive, default=4096, help=held)
    parser.add_argument("--rows", type=harness.positive, default=4, help="the global batch")
    parser.add_argument("--micro-batch", type=harness.positive, help="Shardwright's; all rows by default")
    parser.add_argument("--seq", type=harness.positive, default=4096)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--warmup", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="write both logs here, as JSON")
    args = parser.parse_args()
    if (args.torch_steps or 0) > args.steps:
        parser.error("--torch-steps is more than --steps")
    recipe = reference.Recipe(args.lr, args.warmup, betas=(0.9, 0.95))
    verdict = harness.Verdict()

    def save(**logs: Log) -> None:
        if args.out:
            args.out.write_text(json.dumps({"model": args.model, "recipe": vars(recipe), **logs}))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        work = Path(scratch)
        tokenizing = pool.submit(tokenized_rows, args.text, args.tokenizer, args.seq)
        folder = models.write_random(args.model, work / "model", args.seed)
        rows = [Document(row, row) for row in tokenizing.result()[: args.steps * args.rows]]
        if len(rows) < args.rows:
            sys.exit(f"{args.text} fills {len(rows)} rows, and one step takes {args.rows}")
        data = harness.write_lines(work / "rows.jsonl", ({"input_ids": row.input_ids} for row in rows))
        sizes = {"seq": args.seq, "micro_batch": args.micro_batch or args.rows, "global_batch": args.rows}
        plan = args.binary.plan(folder, work, recipe.spec(), precision="bf16", **sizes)
        explained = json.loads(args.binary.run("explain", plan, json=True))
        say(f"{args.model}, {len(rows)} rows of {args.seq} tokens")

        log = work / "log.jsonl"
        inputs = {"weights": folder, "data": data, "steps": args.steps, "device": args.device, "log": log}
        running = pool.submit(args.binary.run, "train", plan, no_shuffle=True, **inputs)
        model = reference.load(folder)
        running.result()
        ours = harness.read_lines(log.read_text())
        save(ours=ours)
        say(f"Shardwright: {len(ours)} steps, median {median(x['tokens_per_s'] for x in ours):,.0f} tokens/s")
        full = [line["tokens"] for line in ours] == [args.rows * args.seq] * args.steps
        verdict.require(full, f"each of {args.steps} steps has {args.rows * args.seq} tokens")
        if args.device == "cuda":
            check_memory(ours, explained, verdict)
        else:
            print("skip device memory, which only a CUDA run logs")

        trainer = reference.Trainer(model.to(args.device), recipe, autocast=True)
        theirs: Log = []
        for step in range(args.torch_steps or args.steps):
            batch = [rows[(step * args.rows + i) % len(rows)] for i in range(args.rows)]
            theirs.append(trainer.step(batch, max(1, args.torch_tokens // args.seq)))
            if step % 25 == 0:
                say(f"step {step + 1}: PyTorch {theirs[-1]['loss']:.4f}, ours {ours[step]['loss']:.4f}")
                save(ours=ours, pytorch=theirs)

    save(ours=ours, pytorch=theirs)
    say(f"PyTorch: {len(theirs)} steps")
    check_curves(ours, theirs, verdict)
    verdict.exit()


if __name__ == "__main__":
    main()
