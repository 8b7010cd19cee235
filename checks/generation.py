"""Holds `generate` against transformers: greedy tokens, and how each side agrees with its own scoring.

    python checks/generation.py                                                   # every tiny family
    python checks/generation.py HuggingFaceTB/SmolLM2-135M-Instruct --tokens 200

In FP32 the tokens must be the same, and the log-probabilities within 1e-5 of `score`'s on average.
In BF16 their mean difference must be at most half that between transformers' cached and uncached passes.
"""

import tempfile
from pathlib import Path

import torch
import transformers

import harness
from families import FIXTURES, load


@torch.no_grad()
def greedy(model: transformers.PreTrainedModel, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The tokens, and the mean difference of their log-probabilities from those of one pass over them all."""
    ids = torch.tensor([prompt], device=model.device)
    settings = transformers.GenerationConfig(max_new_tokens=count, eos_token_id=None, pad_token_id=0)
    settings.update(output_logits=True, return_dict_in_generate=True)
    model.generation_config = settings
    made = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids))
    tokens = made.sequences[0, len(prompt) :]
    whole = model(input_ids=made.sequences[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
    cached, uncached = (
        x.float().log_softmax(-1).gather(1, tokens[:, None]) for x in (torch.cat(made.logits), whole)
    )
    return tokens.tolist(), float((cached - uncached).abs().mean())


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
        tokens, their_gap = greedy(model.to(args.device), prompt, args.tokens)
        with tempfile.TemporaryDirectory() as scratch:
            data, flags = Path(scratch, "d.jsonl"), {"device": args.device, "precision": args.precision}
            harness.write_lines(data, [{"input_ids": prompt}])
            line = args.binary.run(
                "generate", name, "--stop-tokens", data=data, temperature=0, max_tokens=args.tokens, **flags
            )
            (ours,) = harness.read_lines(line)
            harness.write_lines(data, [{"input_ids": prompt + ours["tokens"]}])
            (scored,) = harness.read_lines(args.binary.run("score", name, data=data, **flags))
        gaps = (torch.tensor(ours["logprobs"]) - torch.tensor(scored["logprobs"][-args.tokens :])).abs()
        title = Path(name).name
        if args.precision == "fp32":
            verdict.require(
                ours["tokens"] == tokens, f"{title}: {args.tokens} greedy tokens are transformers'"
            )
        limit = 1e-5 if args.precision == "fp32" else their_gap / 2
        verdict.at_most(
            f"{title}: the mean difference from `score` (worst {gaps.max():.1e})", float(gaps.mean()), limit
        )
    verdict.exit()


if __name__ == "__main__":
    main()
