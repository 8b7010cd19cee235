"""Tunes SmolLM2-135M-Instruct on chats with LoRA, in a loop of its own, and exports the result.

    python examples/chat.py CHATS.jsonl FOLDER      # needs shardwright

It holds every tenth chat out.
"""

import json
import random
import sys
from pathlib import Path

import shardwright

MODEL, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16


def main(data: Path, folder: Path) -> None:
    chats = [json.loads(line) for line in data.read_text().splitlines()]
    held_out = chats[::10]
    del chats[::10]
    random.Random(0).shuffle(chats)
    batches = [chats[at : at + BATCH] for at in range(0, len(chats), BATCH)]

    with shardwright.Trainer(MODEL, lora=16, seq=1024, steps=len(batches)) as trainer:
        print(trainer.show(chats[:1]))
        before = trainer.evaluate(held_out).loss
        for batch in batches:
            step = trainer.step(batch)
            print(f"step {step.step}: loss {step.loss:.3f}, lr {step.lr:.1e}", flush=True)
        print(f"held-out loss: {before:.3f} before, {trainer.evaluate(held_out).loss:.3f} after")
        print("wrote", trainer.export(folder))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
