"""Tunes a real chat model, whole and with LoRA, and checks its exports in transformers and PEFT.

They must have the source's type, settings and templates, give the ids that were trained, and compute our
log-probabilities within 1e-3. Tiny models stand for the sources that transformers misreads, or saves with
fused experts.

    python checks/export.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import logging.handlers
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors import safe_open
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness
import reference
from pretrained import SEQ, TOLERANCE, find, logprob_gap, make_documents

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "The lamp burned 1200 litres  of oil,\nand the café's keeper wrote it down."
LORA = "lora { rank = 8, alpha = 16, targets = [attention, mlp] }"
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def load_tokenizer(source: Path | str) -> tuple[Any, list[str]]:
    """With the warnings that loading gave."""
    warnings, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("transformers")
    logger.addHandler(warnings)
    tokenizer = AutoTokenizer.from_pretrained(source)
    logger.removeHandler(warnings)
    return tokenizer, [record.getMessage() for record in warnings.buffer]


def trained_ids(folder: Path) -> list[int]:
    return list(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids)


class Check(harness.Verdict):
    def __init__(self, binary: harness.Binary, work: Path) -> None:
        super().__init__()
        self.binary, self.work = binary, work

    def tune(self, name: str, source: Path | str, more: str = "", lr: float = 2e-5) -> Path:
        """Two steps in FP32. Keeps the documents, and the run's scores of them."""
        spec, plan, run = (self.work / f"{name}{end}" for end in [".sw", ".plan", "-run"])
        folder = find(str(source))
        vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
        self.documents = make_documents(folder, vocab)[:2]
        data = harness.write_lines(self.work / "data.jsonl", map(vars, self.documents))
        self.binary.run("import", source, "-o", spec)
        spec.write_text(f"{spec.read_text()}\n{more}\n")
        self.binary.run("compile", spec, "-o", plan, precision="fp32", seq=SEQ, global_batch=1)
        self.binary.run("train", plan, weights=source, data=data, steps=2, lr=lr, out=run, device="cpu")
        self.scored = self.binary.run("score", plan, weights=run, data=data, device="cpu")
        return run

    def export(self, kind: str, run: Path, name: str, **flags: object) -> Path:
        self.binary.run("export", kind, run, "-o", self.work / name, **flags)
        return self.work / name

    def gap(self, model: torch.nn.Module) -> float:
        return float(logprob_gap(model.eval(), self.documents, self.scored))

    def same(self, what: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        other = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
        self.require(not other, f"{what} the source's{''.join(f'; not {key}' for key in other)}")

    @torch.no_grad()
    def keeps_gain(self, what: str, *models: torch.nn.Module) -> None:
        """Takes the source, the export in its type, and the export in FP32."""
        before, rounded, exact = (float(reference.summed_loss(one, self.documents)) for one in models)
        lost = abs((rounded - exact) / (before - exact))
        self.at_most(f"the share of the fall in loss that rounding {what} changes", lost, 0.1)

    def whole_model(self, name: str) -> None:
        run, source = self.tune("whole", name), AutoModelForCausalLM.from_pretrained(name)
        folder = self.export("hf", run, "whole", max_shard_size="100MB")
        model, shards = AutoModelForCausalLM.from_pretrained(folder), len(list(folder.glob("*.safetensors")))
        dtype = source.dtype
        self.require(model.dtype == dtype and shards > 1, f"{shards} shards load as {model.dtype}")
        configs = [one.config.to_dict() | {"_name_or_path": ""} for one in (model, source)]
        # That key describes files which only the source has.
        self.same("the config is", *(config | {"transformers.js_config": None} for config in configs))
        self.same("generation settings are", *(one.generation_config.to_dict() for one in (model, source)))

        (tokenizer, warnings), (theirs, _) = load_tokenizer(folder), load_tokenizer(name)
        self.require(not warnings, f"the tokenizer loads with {len(warnings)} warnings")
        self.require(tokenizer.encode(TEXT) == trained_ids(find(name)), "it gives the ids that were trained")
        self.same("its special tokens are", tokenizer.special_tokens_map, theirs.special_tokens_map)
        prompt, expected = (
            one.apply_chat_template(CHAT, add_generation_prompt=True) for one in (tokenizer, theirs)
        )
        self.same("a chat's inputs are", dict(prompt), dict(expected))
        ids = torch.tensor([prompt["input_ids"]])
        answer = model.float().generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :]
        self.require(len(answer) < 64, f"an answer stops: {tokenizer.decode(answer)!r}")

        exact = reference.load(self.export("hf", run, "exact", dtype="fp32"))
        moved = self.gap(source.float())
        self.require(moved > 100 * TOLERANCE, f"training moved a log-probability by {moved:.3g}")
        self.at_most("log-probabilities of an FP32 export", self.gap(exact), TOLERANCE)
        self.keeps_gain("the default export", source, model, exact)

    def adapter(self, name: str) -> None:
        run = self.tune("lora", name, LORA, lr=2e-4)
        size = sum(file.stat().st_size for file in run.glob("*/*.safetensors"))
        whole = sum(file.stat().st_size for file in find(name).glob("*.safetensors"))
        self.at_most("a LoRA checkpoint's tensors, as a share of its base model's", size / whole, 0.5)
        source = reference.load(find(name))
        moved = self.gap(source)
        self.require(moved > 100 * TOLERANCE, f"LoRA moved a log-probability by {moved:.3g}")
        model = AutoPeftModelForCausalLM.from_pretrained(
            self.export("peft", run, "adapter"), dtype=torch.float32
        )
        self.at_most("log-probabilities in PEFT, which finds the base itself", self.gap(model), TOLERANCE)
        merged = reference.load(self.export("hf", run, "merged", dtype="fp32"))
        self.at_most("log-probabilities of the merged model", self.gap(merged), TOLERANCE)
        self.keeps_gain("the merged model", source, reference.load(self.export("hf", run, "rounded")), merged)

    def misread_tokenizer(self, name: str) -> None:
        """A large byte-level tokenizer under Llama's class, two templates, and no `transformers_version`."""
        source, vocab = self.work / "misread", 110_000
        config = transformers.LlamaConfig(vocab_size=vocab, tie_word_embeddings=True, **TINY)
        AutoModelForCausalLM.from_config(config).save_pretrained(source)
        tokenizer = load_tokenizer(name)[0]
        tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ tools[0].name }}"}
        tokenizer.save_pretrained(source)
        files = {
            file: json.loads((source / f"{file}.json").read_text())
            for file in ["config", "tokenizer", "tokenizer_config"]
        }
        words = files["tokenizer"]["model"]["vocab"]
        words |= {f"<unused{at}>": at for at in range(len(words), vocab)}
        files["tokenizer_config"]["tokenizer_class"] = "LlamaTokenizerFast"
        del files["config"]["transformers_version"]
        for file, contents in files.items():
            (source / f"{file}.json").write_text(json.dumps(contents))

        theirs, warnings = load_tokenizer(source)
        self.require(
            bool(warnings) and theirs.encode(TEXT) != trained_ids(source),
            "transformers misreads the tiny source",
        )
        ours, warnings = load_tokenizer(self.export("hf", self.tune("misread", source), "reread"))
        self.require(
            not warnings and ours.encode(TEXT) == trained_ids(source), "it reads the export as it was trained"
        )
        text = ours.apply_chat_template(CHAT, tools=[{"name": "lamp"}], tokenize=False)
        self.require(text == "lamp", "the export has the template for tools")

    def fused_experts(self) -> None:
        experts = {
            "vocab_size": 200,
            "num_key_value_heads": 2,
            "num_experts_per_tok": 2,
            "initializer_range": 0.3,
        } | TINY
        for config in [
            transformers.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=16, **experts),
            transformers.MixtralConfig(num_local_experts=4, **experts),
        ]:
            family, model = config.model_type, AutoModelForCausalLM.from_config(config)
            source = self.work / family
            model.save_pretrained(source, save_original_format=False)
            names = safe_open(source / "model.safetensors", "pt").keys()
            self.require(
                any("gate_up_proj" in name for name in names), f"{family} is saved with fused experts"
            )
            self.tune(family, source)
            plan, data = self.work / f"{family}.plan", self.work / "data.jsonl"
            self.scored = self.binary.run("score", plan, weights=source, data=data, device="cpu")
            self.at_most("our log-probabilities of it", self.gap(model), TOLERANCE)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "model", metavar="MODEL", help="a chat model with a byte-level tokenizer: a hub id or a folder"
    )
    args = parser.parse_args()
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(args.binary, Path(scratch))
        check.misread_tokenizer(args.model)
        check.fused_experts()
        check.adapter(args.model)
        check.whole_model(args.model)
    check.exit()


if __name__ == "__main__":
    main()
