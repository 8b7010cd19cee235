"""Sampling from a trainer, and learning from the samples."""

import json
from pathlib import Path

import numpy as np
import pytest

import shardwright as sw
from support import CHATS, MODEL, command, write_lines


def test_samples_are_the_commands_and_score_as_they_were_drawn(base):
    write_lines("chats.jsonl", CHATS[:3])
    lines = command("generate base --data chats.jsonl --precision fp32 --max-tokens 6 --seed 4").splitlines()
    with sw.Trainer("base", precision="fp32", seq=64) as trainer:
        prompts = [CHATS[0], CHATS[1]["messages"][:1], "u:What is 2 and one?<end>a:"]
        samples = [group[0] for group in trainer.generate(prompts, max_tokens=6, seed=4)]
        assert [one.tokens.tolist() for one in samples] == [json.loads(line)["tokens"] for line in lines]
        for one, scored in zip(samples, trainer.score([one.example() for one in samples]), strict=True):
            np.testing.assert_allclose(scored.scores[len(one.prompt) - 1 :], one.logprobs, atol=1e-5)


def test_a_stream_gives_the_same_tokens_and_can_be_left(base):
    with sw.Trainer("base", seq=64) as trainer:
        options = {"max_tokens": 5, "samples": 2, "seed": 1, "stop_tokens": []}
        tokens = list(trainer.stream(["a", "b"], **options))
        expected = trainer.generate(["a", "b"], **options)[1][0]
        own = [one for one in tokens if (one.prompt, one.sample) == (1, 0)]
        assert [one.token for one in own] == expected.tokens.tolist()
        assert [one.stop_reason for one in own] == [None] * 4 + ["length"]

        for _ in trainer.stream(["a"], max_tokens=60):
            assert trainer.steps == 0
            break
        assert trainer.generate(["a", "b"], **options)[1][0].text == expected.text
        with pytest.raises(sw.InputError, match="example 1: a prompt of 70 tokens"):
            list(trainer.stream(["a", "b" * 70]))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("a", {}, "a list of prompts"),
        (["a"], {"max_new_tokens": 3}, "no `max_new_tokens`"),
        (["a"], {"top_k": -1}, "`top_k` is -1"),
        (["a"], {"temperature": -1}, "the temperature is -1"),
    ],
)
def test_refusals(base, prompts, options, message):
    with sw.Trainer("base", seq=64) as trainer, pytest.raises(sw.InputError, match=message):
        trainer.generate(prompts, **options)


def test_grpo_raises_a_reward_with_no_other_engine():
    Path("m.sw").write_text(MODEL + "role actor { loss = grpo }")
    with sw.Trainer("m.sw", random_weights=True, precision="fp32", seq=64, lr=0.01) as trainer:
        means = []
        for _ in range(15):
            (group,) = trainer.generate([{"input_ids": [1, 2]}], samples=32, max_tokens=4)
            rewards = np.array([np.mean(one.tokens < 16) for one in group])
            pairs = zip(group, rewards - rewards.mean(), strict=True)
            trainer.step([one.example(advantages=gain, old_logprobs=one.logprobs) for one, gain in pairs])
            means.append(rewards.mean())
    assert means[0] < 0.3 and means[-1] > 0.8
