"""Holds `generate` against transformers: greedy tokens, and how each side agrees with its own scoring.

    python checks/generation.py                                                   # every tiny family
    python checks/generation.py HuggingFaceTB/SmolLM2-135M-Instruct --tokens 200

In FP32 the tokens must be the same, and the log-probabilities within 1e-5 of `score`'s on average.
In BF16 the tokens are drawn, and that difference must be at most half the one between transformers'
cached and uncached passes over the same tokens.
"""

import tempfile
from pathlib import Path

import torch
import transformers

import harness
from families import FIXTURES, load

# In BF16. One sample's mean is too noisy to compare.
SAMPLES = 32


def greedy(model: transformers.PreTrainedModel, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=count, eos_token_id=None, pad_token_id=0
    )
    return list(model.generate(input_ids=ids, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist())


@torch.no_grad()
def own_gap(model: transformers.PreTrainedModel, rows: list[list[int]], count: int) -> float:
    """The mean difference in the last tokens' log-probabilities, between a pass for each and one for all."""
    ids = torch.tensor(rows, device=model.device)
    passes = [model(input_ids=ids[:, :-count], use_cache=True)]
    for column in ids[:, -count:-1].split(1, dim=1):
        passes.append(model(input_ids=column, past_key_values=passes[-1].past_key_values, use_cache=True))
    stepwise = torch.stack([one.logits[:, -1] for one in passes], 1)
    whole = model(input_ids=ids[:, :-1], use_cache=False).logits[:, -count:]
    cached, uncached = (x.float().log_softmax(-1).gather(2, ids[:, -count:, None]) for x in (stepwise, whole))
    return float((cached - uncached).abs().mean())


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--tokens", type=harness.positive, default=24)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    args, verdict = parser.parse_args(), harness.Verdict()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in args.models or sorted(config.parent for config in FIXTURES.glob("*/config.json")):
        if args.models:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=getattr(torch, {"fp32": "float32", "bf16": "bfloat16"}[args.precision])
            )
            prompt = transformers.AutoTokenizer.from_pretrained(name)(
                "The history of the lighthouse begins"
            ).input_ids
        else:
            model = load(name)[0].bfloat16() if args.precision == "bf16" else load(name)[0]
            prompt = harness.read_lines((FIXTURES / "documents.jsonl").read_text())[0]["input_ids"][:10]
        model, is_exact = model.to(args.device), args.precision == "fp32"
        with tempfile.TemporaryDirectory() as scratch:
            data, flags = Path(scratch, "d.jsonl"), {"device": args.device, "precision": args.precision}
            # As in a policy's plan, which both draws and scores.
            flags["residual"] = "fp32"
            harness.write_lines(data, [{"input_ids": prompt}])
            draws = {"temperature": 0} if is_exact else {"temperature": 1, "samples": SAMPLES}
            ours = harness.read_lines(
                args.binary.run(
                    "generate", name, "--stop-tokens", data=data, max_tokens=args.tokens, **draws, **flags
                )
            )
            rows = [prompt + one["tokens"] for one in ours]
            harness.write_lines(data, [{"input_ids": row} for row in rows])
            scored = harness.read_lines(args.binary.run("score", name, data=data, **flags))
        drawn, again = (
            torch.tensor([one["logprobs"][-args.tokens :] for one in own]) for own in (ours, scored)
        )
        gaps, title = (drawn - again).abs(), Path(name).name
        if is_exact:
            is_same = ours[0]["tokens"] == greedy(model, prompt, args.tokens)
            verdict.require(is_same, f"{title}: {args.tokens} greedy tokens are transformers'")
        limit = 1e-5 if is_exact else own_gap(model, rows, args.tokens) / 2
        verdict.at_most(
            f"{title}: the mean difference from `score` (worst {gaps.max():.1e})", float(gaps.mean()), limit
        )
    verdict.exit()


if __name__ == "__main__":
    main()
