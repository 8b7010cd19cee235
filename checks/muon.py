"""Trains a tiny model for 20 steps beside `torch.optim.Muon`, on the CPU in FP32, on one device and sharded.

PyTorch orthogonalises in BF16 whatever the weights' type, so the two differ by that rounding.
"""

import random
import tempfile
from pathlib import Path

import torch

import harness
import models
import reference

STEPS, ROWS, SEQ = 20, 4, 128
LAYOUTS = ["--gpus 1", "--tp 2 --sp --dp 2 --zero 3", "--pp 2 --dp 4 --zero 1"]


def main() -> None:
    binary, verdict = harness.parser(__doc__).parse_args().binary, harness.Verdict()
    recipe, draw = reference.Recipe(lr=1e-3, muon=True), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        folder = models.write_random("tiny", work / "model", 0)
        start, model = reference.load(folder), reference.load(folder)
        rows = [draw.choices(range(200), k=SEQ + 1) for _ in range(STEPS * ROWS)]
        documents = [reference.Document(row, row) for row in rows]
        data = harness.write_lines(work / "data.jsonl", map(vars, documents))
        trainer = reference.Trainer(model, recipe)
        losses = [trainer.step(documents[step * ROWS :][:ROWS])["loss"] for step in range(STEPS)]
        for index, layout in enumerate(LAYOUTS):
            own = work / str(index)
            own.mkdir()
            binary.plan(folder, own, recipe.spec())
            [spec] = own.glob("*.sw")
            settings = {
                "precision": "fp32",
                "seq": SEQ,
                "global_batch": ROWS,
                "steps": STEPS,
                "device": "cpu",
            }
            files = {"data": data, "log": own / "log", "out": own / "run"}
            binary.run("train", spec, *layout.split(), "--simulate", "--no-shuffle", **settings, **files)
            ours = [line["loss"] for line in harness.read_lines((own / "log").read_text())]
            verdict.at_most(
                f"{layout}: losses",
                harness.worst(abs(a - b) for a, b in zip(ours, losses, strict=True)),
                1e-3,
            )
            binary.run("export", "hf", own / "run", "-o", own / "export", dtype="fp32")
            weights = zip(
                start.parameters(),
                model.parameters(),
                reference.load(own / "export").parameters(),
                strict=True,
            )
            with torch.no_grad():
                gap = harness.worst(
                    float((got - due).norm() / (due - first).norm()) for first, due, got in weights
                )
            verdict.at_most(f"{layout}: each weight's change, relative", gap, 0.03)
    verdict.exit()


if __name__ == "__main__":
    main()
