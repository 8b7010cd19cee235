"""Distils SmolLM2-135M into a small model with GPT-2's tokenizer, on the CPU.

    python examples/distill.py [TEXT ...]      # needs shardwright

It trains on the paragraphs of the texts, or of this project's manual, and holds every tenth out.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import shardwright

TEACHER, TOKENIZER = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
STUDENT = """
model student {
  vocab = 50257
  hidden = 96
  block dense { attention = mha(3), mlp = swiglu(256) }
  layers = [dense * 2]
  head lm { tied = true }
}
role actor { loss = distill(top_k = 32) }
precision { default = fp32 }
train { seq = 256, optimizer = adamw(lr = 3e-3, weight_decay = 0.1) }
"""


def main(work: Path, texts: list[Path]) -> None:
    paragraphs = [one for text in texts for one in text.read_text().split("\n\n") if one[:1].isalpha()]
    (work / "student.sw").write_text(STUDENT)
    (work / "text.jsonl").write_text("".join(json.dumps({"text": one[:600]}) + "\n" for one in paragraphs))
    teacher = f"score {TEACHER} --precision fp32 --seq 256 --data text.jsonl --top-k 32 --student {TOKENIZER}"
    command = [sys.executable, "-m", "shardwright", *teacher.split()]
    lessons = [json.loads(line) for line in subprocess.check_output(command, cwd=work).splitlines()]
    held_out = lessons[::10]
    del lessons[::10]

    def held_out_kl(**weights: Any) -> float:  # noqa: ANN401
        with shardwright.Trainer(work / "student.sw", **weights) as student:
            return student.evaluate(held_out).metrics["kl"]

    before = held_out_kl(random_weights=True)
    run = shardwright.train(work / "student.sw", lessons, epochs=4, out=work / "run")
    print(f"KL on held-out text: {before:.2f} before, {held_out_kl(weights=run):.2f} after")


if __name__ == "__main__":
    manual = sorted(Path(__file__).resolve().parent.parent.glob("docs/*.md"))
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), [Path(name) for name in sys.argv[1:]] or manual)
