"""Times `search` and `compile` on large models, each against its budget. It needs no GPU.

    python bench/planning.py [--binary target/release/shardwright]

Each figure is the least of three runs. Budgets are held against CPU time, which other work disturbs least.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
LARGEST = "--gpus 16384 --tp 8 --sp --pp 16 --vpp 4 --zero 1 --seq 8192 --recompute auto"


def llama(hidden: int, heads: int, ffn: int, layers: int) -> str:
    block = f"block b {{ attention = gqa(heads = {heads}, kv_heads = 8), mlp = swiglu({ffn}) }}"
    return f"model llama {{ vocab = 128256, hidden = {hidden}, layers = [b * {layers}], {block} }}"


def measure(binary: Path, name: str, source: str, words: str) -> tuple[float, int, int] | None:
    """Prints a row, and returns CPU seconds, peak bytes and the plan's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        spec, plan, runs = Path(folder, "m.sw"), Path(folder, "m.plan"), []
        spec.write_text(source)
        command, *flags = words.split()
        for _ in range(3):
            start = time.perf_counter()
            with subprocess.Popen(
                [binary, command, spec, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            ) as child:
                message = child.stderr.read() if child.stderr else ""
                _, status, used = os.wait4(child.pid, 0)
            if status != 0:
                print(f"| {name} | FAILED: {message.strip()} | | | |")
                return None
            runs.append((used.ru_utime + used.ru_stime, time.perf_counter() - start, used.ru_maxrss * 1024))
        (cpu, clock, peak), size = min(runs), plan.stat().st_size if plan.exists() else 0
    print(f"| {name} | {cpu:.2f} | {clock:.2f} | {peak / MIB:.0f} | {f'{size / MIB:.1f}' if size else ''} |")
    return cpu, peak, size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    binary = parser.parse_args().binary
    examples = {
        name: (ROOT / "examples" / f"{name}.sw").read_text() for name in ["deepseek-v3", "qwen3-30b-a3b"]
    }
    deepseek, qwen = examples.values()
    qwen = qwen[: qwen.index("\n}") + 2]
    medium, largest, deeper = (
        llama(8192, 64, 28672, 80),
        llama(16384, 128, 53248, 126),
        llama(16384, 128, 53248, 1260),
    )
    experts = "--gpus 2048 --tp 2 --sp --pp 16 --ep 64 --zero 1 --recompute auto"
    # Ten times the layers fit only with their state sharded.
    sharded = LARGEST.replace("--zero 1", "--zero 3")
    # A name, a spec, a command and its CPU seconds. With none, it may cost 12 times the one before it.
    cases = [
        ("Search Llama-3-70B, 256 GPUs", medium, "search --gpus 256 --seq 8192 --global-batch 512", 1.0),
        ("Search Qwen3-30B-A3B, 64 GPUs", qwen, "search --gpus 64 --seq 4096 --global-batch 1024", 1.0),
        ("Search DeepSeek-V3, 2,048 GPUs", deepseek, "search --gpus 2048", 6.0),
        ("Compile DeepSeek-V3 with MTP, 2,048 GPUs", deepseek, f"compile {experts}", 2.0),
        ("Compile Llama-3.1-405B, 16,384 GPUs", largest, f"compile {LARGEST} --global-batch 2048", 1.0),
        ("Ten times the micro-batches", largest, f"compile {LARGEST} --global-batch 20480", None),
        ("Llama-3.1-405B under ZeRO 3", largest, f"compile {sharded} --global-batch 2048", 1.0),
        ("Ten times the layers", deeper, f"compile {sharded} --global-batch 2048", None),
    ]
    print("| Case | CPU s | Clock s | Peak MiB | Plan MiB |\n|---|---|---|---|---|")
    missed, before = [], None
    for name, source, words, seconds in cases:
        found = measure(binary, name, source, words)
        budget = (seconds, 500 * MIB, 20 * MIB) if seconds else before and tuple(12 * one for one in before)
        if not (found and budget and all(used <= most for used, most in zip(found, budget, strict=True))):
            missed.append(name)
        before = found
    print(f"\nOver budget or failed: {'; '.join(missed) or 'none'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
