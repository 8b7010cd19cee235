"""Times `train` from its launch to its first step, on ever more chats. It needs Linux, and no GPU or network.

    python bench/start.py [--binary target/release/shardwright] [--chats 10000 100000 1000000]

The chats are of made-up words, and the model is tiny, so the time is that of reading, rendering and
tokenizing every chat and counting the steps. Without --tokenizer, a byte-level BPE is trained on the same
words, which needs the `tokenizers` package. It fails if time grows faster than the data, or if a million
chats take over 60 s on 16 cores or more.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
MILLION_BUDGET_SECONDS = 60
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPEC = """
model tiny {{
  vocab = {vocab}
  hidden = 16
  block dense {{ attention = gqa(heads = 2, kv_heads = 2), mlp = swiglu(32) }}
  layers = [dense * 1]
}}
train {{ seq = 1024, micro_batch = 1, global_batch = 1 }}
"""


def make_sentences() -> list[str]:
    """Of ten words each, whose frequencies follow Zipf's law."""
    draw = random.Random(0)
    syllables = [first + second for first in "bcdfghklmnprstvw" for second in "aeiou"]
    words = ["".join(draw.choices(syllables, k=draw.randint(1, 4))) for _ in range(50_000)]
    words.sort(key=len)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return [
        " ".join(draw.choices(words, cum_weights=weights, k=10)).capitalize() + "." for _ in range(100_000)
    ]


def write_chats(path: Path, count: int, sentences: list[str]) -> None:
    """One to three exchanges each, and a system turn in every fourth."""
    draw = random.Random(1)

    def turn(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(sentences, k=draw.randint(1, most)))}

    with path.open("w") as file:
        for number in range(count):
            messages = [turn("system", 2)] if number % 4 == 0 else []
            for _ in range(draw.randint(1, 3)):
                messages += [turn("user", 3), turn("assistant", 11)]
            print(json.dumps({"messages": messages}), file=file)


def write_tokenizer(folder: Path, sentences: list[str]) -> None:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer, special = ByteLevelBPETokenizer(), ["<|im_start|>", "<|im_end|>"]
    tokenizer.train_from_iterator(sentences, vocab_size=16_384, special_tokens=special, show_progress=False)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": special[1], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def vocabulary_size(folder: Path) -> int:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    return max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in tokenizer["added_tokens"])])


def first_step(command: list[Any], env: dict[str, str] | None = None) -> tuple[float, int]:
    """The seconds until the log has a step, and the peak resident bytes by then. The run is then killed."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
        log, start = Path(folder, "log.jsonl"), time.perf_counter()
        command = [*command, "--log", log, "--out", Path(folder, "run")]
        with subprocess.Popen(command, stdout=output, stderr=output, env=env) as child:
            try:
                while not (log.exists() and '"loss"' in log.read_text()):
                    if child.poll() is not None:
                        output.seek(0)
                        raise RuntimeError(f"train ended before its first step:\n{output.read()}")
                    time.sleep(0.005)
                seconds, status = time.perf_counter() - start, Path(f"/proc/{child.pid}/status").read_text()
            finally:
                child.kill()
    return seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    parser.add_argument("--chats", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--tokenizer", type=Path, help="a folder with a tokenizer.json and a chat template")
    args = parser.parse_args()
    cores, sentences = len(os.sched_getaffinity(0)), make_sentences()
    times: list[tuple[int, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        spec, data = Path(folder, "m.sw"), Path(folder, "chats.jsonl")
        tokenizer = args.tokenizer or Path(folder, "tokenizer")
        if not args.tokenizer:
            write_tokenizer(tokenizer, sentences)
        spec.write_text(SPEC.format(vocab=vocabulary_size(tokenizer)))
        command = [args.binary, "train", spec, "--data", data, "--tokenizer", tokenizer]
        print(f"{cores} cores\n\n| Chats | File, MiB | First step, s | Peak memory, MiB |\n|---|---|---|---|")
        for count in sorted(args.chats):
            write_chats(data, count, sentences)
            seconds, peak = first_step([*command, "--epochs", "1", "--device", "cpu"])
            size = data.stat().st_size
            print(f"| {count:,} | {size / MIB:,.0f} | {seconds:.2f} | {peak / MIB:.0f} |", flush=True)
            times.append((count, seconds))

    misses = [
        f"{more / fewer:g} times the chats took {later / sooner:.1f} times as long"
        for (fewer, sooner), (more, later) in itertools.pairwise(times)
        if later / sooner > more / fewer
    ]
    if cores >= 16 and dict(times).get(1_000_000, 0) > MILLION_BUDGET_SECONDS:
        misses.append(f"a million chats took over {MILLION_BUDGET_SECONDS} s")
    for miss in misses:
        print(f"MISSED: {miss}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
