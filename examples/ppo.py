"""PPO on the CPU: teaches SmolLM2-135M-Instruct to answer in lists.

    python examples/ppo.py [ITERATIONS]      # needs shardwright, torch and transformers

transformers generates the replies, from weights that the actor streams to it. Each comma earns 1.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import shardwright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "a cat", "bread", "the moon", "a train", "rain", "a garden", "music"]
REPLY_TOKENS, DISCOUNT, LAMBDA = 16, 0.5, 0.9


def roll_out(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[tuple[list[int], list[int]]]:
    """A prompt and a reply for each topic, sampled from the plain softmax, as the actor scores them."""
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"Describe {topic}."}] for topic in TOPICS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    whole = model.generate(
        **inputs, max_new_tokens=REPLY_TOKENS, do_sample=True, top_k=0, top_p=1.0, temperature=1.0
    )
    rollouts = []
    for ids, real in zip(whole, inputs["attention_mask"].bool(), strict=True):
        reply = ids[len(real) :].tolist()
        end = reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else None
        rollouts.append((ids[: len(real)][real].tolist(), reply[:end]))
    return rollouts


def advantages(rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Generalised advantage estimation."""
    result = rewards + DISCOUNT * np.append(values[1:], 0) - values
    for at in reversed(range(len(result) - 1)):
        result[at] += DISCOUNT * LAMBDA * result[at + 1]
    return result


def main(iterations: int = 10) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    generator = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    spec = Path(__file__).with_suffix(".sw")
    actor, critic = (shardwright.Trainer(spec, role=role, weights=MODEL) for role in ["actor", "critic"])

    for iteration in range(iterations):
        rollouts = roll_out(generator, tokenizer)
        batch: list[dict[str, Any]] = [
            {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
            for prompt, reply in rollouts
        ]
        earned = []
        for example, (_, reply), old, value in zip(
            batch, rollouts, actor.score(batch), critic.score(batch), strict=True
        ):
            earned.append(["," in tokenizer.decode(token) for token in reply])
            # Columns have an entry for every token after the first. Those of the prompt are masked.
            gain = advantages(np.pad(earned[-1], (len(old.scores) - len(reply), 0)), value.scores)
            example.update(old_logprobs=old.scores, advantages=gain, returns=gain + value.scores)
        gains = np.concatenate(
            [one["advantages"][-len(own) :] for one, own in zip(batch, earned, strict=True)]
        )
        for example in batch:
            example["advantages"] = (example["advantages"] - gains.mean()) / (gains.std() + 1e-6)

        entropy, error = actor.forward_backward(batch).metrics["entropy"], critic.forward_backward(batch).loss
        actor.optimizer_step()
        critic.optimizer_step()
        for bucket in actor.weights():
            generator.load_state_dict(
                {name: torch.from_numpy(values) for name, values in bucket.items()}, strict=False
            )
        figures = f"reward {np.concatenate(earned).mean():.3f}  entropy {entropy:.2f}  value loss {error:.3f}"
        print(f"{iteration:2}  {figures}  {tokenizer.decode(rollouts[0][1])!r}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
