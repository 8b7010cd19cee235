"""Trains a LoRA on a real model, on the CPU in FP32, and checks both of its exports.

The adapter in PEFT, and the merged model in transformers, must give our log-probabilities within 1e-3.
So must an adapter that PEFT makes, when we load it.

    python checks/adapter.py HuggingFaceTB/SmolLM2-135M
"""

import tempfile
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model

import harness
import reference
from pretrained import SEQ, TOLERANCE, find, logprob_gap, make_documents

LORA = "lora { rank = 8, alpha = 16, targets = [attention, mlp], train = [norm] }"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    args, verdict = parser.parse_args(), harness.Verdict()
    binary, folder = args.binary, find(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        spec, plan, run, adapter, merged = (
            Path(scratch, name) for name in ["m.sw", "m.plan", "run", "a", "m"]
        )
        base = reference.load(folder)
        documents = make_documents(folder, base.config.vocab_size)[:4]
        data = harness.write_lines(Path(scratch, "data.jsonl"), map(vars, documents))
        binary.run("import", folder, "-o", spec)
        spec.write_text(f"{spec.read_text()}\n{LORA}\n")
        binary.run("compile", spec, "-o", plan, precision="fp32", seq=SEQ, global_batch=1)
        binary.run("train", plan, weights=folder, data=data, steps=4, lr=1e-3, out=run)
        scored = binary.run("score", plan, weights=run, data=data)
        moved = logprob_gap(base, documents, scored)
        verdict.require(moved > 100 * TOLERANCE, f"training moved a log-probability by {moved:.3g}")

        binary.run("export", "peft", run, "-o", adapter)
        gap = logprob_gap(PeftModel.from_pretrained(base, adapter), documents, scored)
        verdict.at_most("log-probabilities of the adapter in PEFT", gap, TOLERANCE)
        binary.run("export", "hf", run, "-o", merged, dtype="fp32")
        gap = logprob_gap(reference.load(merged), documents, scored)
        verdict.at_most("log-probabilities of the merged model in transformers", gap, TOLERANCE)

        # Without its usual start, B is random too.
        config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
        theirs = get_peft_model(reference.load(folder), config)
        for name, weight in theirs.named_parameters():
            weight.data *= 0.1 if "lora_B" in name else 1
        theirs.save_pretrained(Path(scratch, "theirs"))
        scored = binary.run("score", plan, weights=folder, adapter=Path(scratch, "theirs"), data=data)
        verdict.at_most(
            "log-probabilities of PEFT's adapter", logprob_gap(theirs, documents, scored), TOLERANCE
        )
    verdict.exit()


if __name__ == "__main__":
    main()
