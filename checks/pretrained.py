"""Checks a whole model against transformers, on the CPU in FP32.

Its log-probabilities, and its losses over ten AdamW steps, must be within 1e-3. The trained model must
export to a folder that transformers loads, and give the same log-probabilities there.

    python checks/pretrained.py openai-community/gpt2       # a hub id or a folder
    python checks/pretrained.py smollm2-135m --random       # the architecture, with seeded weights
"""

import random
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import harness
import models
import reference
from harness import say
from reference import IGNORE, Document

TOLERANCE = 1e-3
STEPS = 10
# A step is one row, which these documents fill.
LENGTHS = (81, 49)
SEQ = sum(LENGTHS) - len(LENGTHS)
TEXT = Path(__file__).resolve().parent.parent / "examples/lighthouse.txt"


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors*"]
    return Path(snapshot_download(model, allow_patterns=files))


def make_documents(folder: Path, vocab: int) -> list[Document]:
    """Real text if the model has a tokenizer, and random ids if not. Half have a masked prompt."""
    if (folder / "tokenizer.json").exists():
        ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text()).ids
    else:
        ids = random.Random(0).choices(range(vocab), k=4 * SEQ)
    documents, start = [], 0
    for index, length in enumerate(LENGTHS * STEPS):
        tokens = [ids[(start + at) % len(ids)] for at in range(length)]
        prompt = length // 3 if index % 2 else 0
        documents.append(Document(tokens, [IGNORE] * prompt + tokens[prompt:]))
        start += length
    return documents


@torch.no_grad()
def logprob_gap(model: torch.nn.Module, documents: list[Document], scored: str) -> float:
    """The greatest difference, over all tokens, between the model and the output of `score`."""
    gaps = []
    for document, line in zip(documents, harness.read_lines(scored), strict=True):
        ids = torch.tensor(document.input_ids)
        expected = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None]).flatten()
        gaps += [abs(a - b) for a, b in zip(line["logprobs"], expected.tolist(), strict=True)]
    return harness.worst(gaps)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--random", action="store_true", help=f"MODEL is one of {', '.join(models.CONFIGS)}")
    args = parser.parse_args()
    if args.random and args.model not in models.CONFIGS:
        parser.error(f"with --random, MODEL is one of {', '.join(models.CONFIGS)}")
    binary, recipe, verdict = args.binary, reference.Recipe(lr=1e-4), harness.Verdict()

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        folder = models.write_random(args.model, work / "model", 0) if args.random else find(args.model)
        model = reference.load(folder)
        documents = make_documents(folder, model.config.vocab_size)
        scored = documents[:4]
        train_data = harness.write_lines(work / "train.jsonl", map(vars, documents))
        score_data = harness.write_lines(work / "score.jsonl", map(vars, scored))
        plan = binary.plan(folder, work, recipe.spec(), precision="fp32", seq=SEQ, global_batch=1)

        def score(weights: Path) -> str:
            return str(binary.run("score", plan, weights=weights, data=score_data, device="cpu"))

        verdict.at_most("log-probabilities", logprob_gap(model, scored, score(folder)), TOLERANCE)

        log, run, exported = work / "log.jsonl", work / "run", work / "exported"
        inputs = {"weights": folder, "data": train_data, "steps": STEPS, "log": log, "out": run}
        binary.run("train", plan, device="cpu", no_shuffle=True, **inputs)
        ours = [line["loss"] for line in harness.read_lines(log.read_text())]
        say("ours    " + " ".join(f"{loss:.5f}" for loss in ours))
        trainer, size = reference.Trainer(model, recipe), len(LENGTHS)
        theirs = [trainer.step(documents[step * size :][:size])["loss"] for step in range(STEPS)]
        say("PyTorch " + " ".join(f"{loss:.5f}" for loss in theirs))
        gap = harness.worst(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        verdict.at_most(f"losses over {STEPS} steps", gap, TOLERANCE)

        binary.run("export", "hf", run, "-o", exported, dtype="fp32")
        gap = logprob_gap(reference.load(exported), scored, score(run))
        verdict.at_most("log-probabilities of the export in transformers", gap, TOLERANCE)
    verdict.exit()


if __name__ == "__main__":
    main()
