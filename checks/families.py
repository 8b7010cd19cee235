"""Tunes the tiny model of each family in tests/fixtures, and checks its exports in transformers and PEFT.

A whole model, a merged LoRA, an adapter and a critic must each compute our scores within 1e-4. An export must
load with no tensor missing or left over. An adapter must also score the same when we load it again.

    python checks/families.py [FAMILY ...]
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import harness

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
TOLERANCE = 1e-4
# What `export` says where the other side has no form for a model.
NO_FORM = ("PEFT", "has no token classifier")


def load(folder: Path, is_critic: bool = False) -> tuple[Any, dict[str, Any]]:
    has_towers = "text_config" in json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    model, report = (transformers.AutoModelForTokenClassification if is_critic else kind).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # Gemma 4 asks for one, for the places of images.
    model.config.get_text_config().pad_token_id = 0
    return model.eval(), report


class Check(harness.Verdict):
    def __init__(self, binary: harness.Binary) -> None:
        super().__init__()
        self.binary = binary
        documents = harness.read_lines((FIXTURES / "documents.jsonl").read_text())
        self.documents = [document["input_ids"] for document in documents[:3]]

    def tune(self, run: Path, spec: str, role: str = "actor") -> None:
        """Two steps in FP32. Keeps the run's scores."""
        source, plan = run.with_suffix(".sw"), run.with_suffix(".plan")
        data = harness.write_lines(
            run.with_suffix(".jsonl"),
            (
                {"input_ids": ids} | ({"returns": [1] * (len(ids) - 1)} if role == "critic" else {})
                for ids in self.documents
            ),
        )
        source.write_text(spec)
        self.binary.run("compile", source, "-o", plan, role=role, precision="fp32", seq=160, global_batch=1)
        self.binary.run(
            "train", plan, weights=self.source, data=data, steps=2, lr=0.01, out=run, device="cpu"
        )
        lines = harness.read_lines(self.binary.run("score", plan, weights=run, data=data, device="cpu"))
        self.scores = torch.tensor(
            [score for line in lines for score in line["values" if role == "critic" else "logprobs"]]
        )

    def export(self, kind: str, run: Path, *flags: str) -> Path | None:
        folder = run.with_name(f"{run.name}-{kind}")
        done = self.binary.attempt("export", kind, run, "-o", folder, *flags)
        if done.returncode == 0:
            return folder
        what, cause = f"{self.source.name}, {folder.name}", " ".join(done.stderr.split())
        if (
            run.name != "whole"
            and (run.name == "critic" or kind != "hf")
            and any(words in cause for words in NO_FORM)
        ):
            print(f"none {what}: {cause}")
        else:
            self.require(False, f"{what}: {cause}")
        return None

    @torch.no_grad()
    def gap(self, model: torch.nn.Module) -> float:
        scores = []
        for ids in map(torch.tensor, self.documents):
            logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
            scores.append(logits if logits.shape[1] == 1 else logits.log_softmax(-1).gather(1, ids[1:, None]))
        return float((torch.cat(scores).flatten() - self.scores).abs().max())

    def whole(self, run: Path) -> None:
        if folder := self.export("hf", run, "--dtype", "fp32"):
            model, report = load(folder, is_critic=run.name == "critic")
            odd = {kind: names for kind, names in report.items() if names}
            gap = float("inf") if odd else self.gap(model)
            self.at_most(f"{self.source.name}, {folder.name}{odd or ''}", gap, TOLERANCE)

    def family(self, source: Path, work: Path) -> None:
        self.source, base = source, load(source)[0]
        self.binary.run("import", source, "-o", work / "imported.sw")
        spec = re.sub(r"dropout \{[^}]*\}", "", (work / "imported.sw").read_text())
        self.tune(work / "whole", spec)
        self.require(self.gap(base) > 100 * TOLERANCE, f"{source.name}: training moves the scores")
        self.whole(work / "whole")

        parts = re.findall(r"(\w+) = (?:normed_)?moe\(", spec)[:1]
        targets = ", ".join(["layers", *(f"{part}.experts" for part in parts)])
        for run, own in {work / "lora": targets, work / "lora_output": "lm"}.items():
            self.tune(run, f"{spec}\nlora {{ rank = 8, alpha = 16, targets = [{own}] }}\n")
            self.whole(run)
            if folder := self.export("peft", run):
                adapted = PeftModel.from_pretrained(load(source)[0], folder).eval()
                self.at_most(f"{source.name}, {folder.name}", self.gap(adapted), TOLERANCE)
                again = self.score(folder, run.with_suffix(".jsonl"))
                gap = float((again - self.scores).abs().max())
                self.at_most(f"{source.name}, {folder.name} here", gap, TOLERANCE)

        self.tune(work / "critic", spec, "critic")
        self.whole(work / "critic")

    def mxfp4(self, work: Path) -> None:
        """transformers unpacks random bytes, and we load them."""
        config = transformers.AutoConfig.from_pretrained(
            FIXTURES / "gpt_oss", hidden_size=32, intermediate_size=64
        )
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(work)
        model, tensors = load(work)[0], load_file(work / "model.safetensors")
        for name, weight in model.named_parameters():
            if name.endswith("_proj"):
                experts, inputs, outputs = tensors.pop(name).shape
                blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
                scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                weight.data.copy_(convert_moe_packed_tensors(blocks, scales))
        save_file(tensors, work / "model.safetensors")
        self.scores = self.score(
            work, harness.write_lines(work / "d.jsonl", ({"input_ids": ids} for ids in self.documents))
        )
        self.at_most("gpt_oss in MXFP4", self.gap(model), TOLERANCE)

    def score(self, model: Path, data: Path) -> torch.Tensor:
        scored = self.binary.run("score", model, data=data, precision="fp32", seq=160, device="cpu")
        return torch.tensor([score for line in harness.read_lines(scored) for score in line["logprobs"]])


def main() -> None:
    parser = harness.parser(__doc__)
    known = sorted(config.parent.name for config in FIXTURES.glob("*/config.json"))
    parser.add_argument("families", metavar="FAMILY", nargs="*", help="[default: all]")
    args = parser.parse_args()
    if unknown := set(args.families) - set(known):
        parser.error(f"there is no fixture {min(unknown)}; there are {', '.join(known)}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    check = Check(args.binary)
    for name in args.families or known:
        with tempfile.TemporaryDirectory() as scratch:
            check.family(FIXTURES / name, Path(scratch))
    with tempfile.TemporaryDirectory() as scratch:
        check.mxfp4(Path(scratch))
    check.exit()


if __name__ == "__main__":
    main()
