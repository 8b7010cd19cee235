"""GRPO: teaches SmolLM2-135M-Instruct to add. One trainer samples the answers and learns from them.

python examples/grpo.py [STEPS] [QUESTIONS]      # needs only shardwright
"""

import random
import re
import sys
import time
from pathlib import Path

import numpy as np

import shardwright

GROUP, ANSWER_TOKENS = 8, 12


def reward(answer: str, total: int) -> float:
    """1 if the answer's last number is the sum."""
    return float(re.findall(r"\d+", answer)[-1:] == [str(total)])


def main(steps: int = 40, questions: int = 32) -> None:
    trainer, draw, started = (
        shardwright.Trainer(Path(__file__).with_suffix(".sw")),
        random.Random(0),
        time.time(),
    )
    for step in range(1, steps + 1):
        sums = [(draw.randrange(50), draw.randrange(50)) for _ in range(questions)]
        chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
        groups = trainer.generate(chats, samples=GROUP, max_tokens=ANSWER_TOKENS)
        rewards = np.array(
            [
                [reward(one.text or "", a + b) for one in group]
                for (a, b), group in zip(sums, groups, strict=True)
            ]
        )
        gains = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
        # A group whose answers all earn the same has nothing to teach.
        examples = [
            one.example(advantages=gain, old_logprobs=one.logprobs)
            for group, own in zip(groups, gains, strict=True)
            for one, gain in zip(group, own, strict=True)
            if own.any()
        ]
        if examples:
            trainer.step(examples)
        print(
            f"{time.time() - started:4.0f} s, step {step}: reward {rewards.mean():.3f}, {groups[0][0].text!r}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
