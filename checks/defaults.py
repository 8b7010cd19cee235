"""`train MODEL --data chats.jsonl` with no other flag, and again with `--lora 16`, judged by transformers.

The export's loss on held-out chats must fall, and its loss on unrelated text must rise by less than 3%.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness
from harness import say

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
MOST_RISE = 0.03
ROW = 512
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def mean_loss(model: Any, examples: list[tuple[list[int], int]]) -> float:  # noqa: ANN401
    """Over each example's tokens from the given index on."""
    total, count = 0.0, 0
    for ids, first in examples:
        tokens = torch.tensor(ids)
        logits = model(tokens[None]).logits[0, first - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, tokens[first:], reduction="sum").item()
        count += len(ids) - first
    return total / count


def measure(source: str | Path, held_out: Path, text: Path) -> tuple[float, float]:
    """The losses on each chat's last answer, and on the text."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)

    def ids(messages: list[dict[str, str]], is_prompt: bool) -> list[int]:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=is_prompt)["input_ids"])

    chats = [line["messages"] for line in harness.read_lines(held_out.read_text())]
    answers = [(ids(chat, False), len(ids(chat[:-1], True))) for chat in chats]
    tokens = tokenizer(text.read_text())["input_ids"]
    rows = [(tokens[at : at + ROW], 1) for at in range(0, len(tokens) - 1, ROW)]
    with torch.no_grad():
        losses = mean_loss(model, answers), mean_loss(model, rows)
        prompt = torch.tensor([ids(QUESTION, True)])
        reply = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1] :]
    say(f"held-out chats {losses[0]:.4f}, text {losses[1]:.4f}; it says {tokenizer.decode(reply)!r}")
    return losses


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=Path, default=EXAMPLES / "chats.jsonl")
    parser.add_argument("--held-out", type=Path, default=EXAMPLES / "held-out.jsonl")
    parser.add_argument("--text", type=Path, default=EXAMPLES.parent / "LICENSE", help="unrelated text")
    args, verdict = parser.parse_args(), harness.Verdict()
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    chats, text = measure(model, args.held_out, args.text)
    for flags in ([], ["--lora", "16"]):
        with tempfile.TemporaryDirectory() as scratch:
            command = [args.binary.path, "train", model, "--data", args.chats.resolve(), *flags]
            done = subprocess.run(command, cwd=scratch, stderr=subprocess.PIPE, text=True, check=False)
            say(done.stderr)
            done.check_returncode()
            saved, tuned = Path(scratch, done.stderr.split()[-1]), Path(scratch, "tuned")
            args.binary.run("export", "hf", saved, "-o", tuned)
            chats_after, text_after = measure(tuned, args.held_out, args.text)
            name = " ".join(flags) or "no flag"
            verdict.require(chats_after < chats, f"{name}: held-out loss {chats:.4f} to {chats_after:.4f}")
            verdict.at_most(f"{name}: the rise of the loss on other text", text_after / text - 1, MOST_RISE)
    verdict.exit()


if __name__ == "__main__":
    main()
