"""Holds the weights of a run with `--base nf4` against those that bitsandbytes makes of the same model.

Needs torch, bitsandbytes and safetensors, and runs on the CPU.
"""

import tempfile
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file

import harness


def tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", type=Path, help="a folder with a dense Hugging Face model")
    args, verdict = parser.parse_args(), harness.Verdict()
    with tempfile.TemporaryDirectory() as scratch:
        data = harness.write_lines(Path(scratch, "ids.jsonl"), [{"input_ids": [1, 2, 3]}])
        run, export = Path(scratch, "run"), Path(scratch, "export")
        # At a rate of zero the adapters add nothing.
        args.binary.run(
            "train", args.model, data=data, out=run, lora=8, base="nf4", lr="0", steps=1, precision="fp32"
        )
        args.binary.run("export", "hf", run, "-o", export, dtype="fp32")
        ours = tensors(export)
    count = different = 0
    for name, weight in tensors(args.model).items():
        if name.endswith("_proj.weight") and weight.shape[1] % 64 == 0:
            theirs = dequantize_4bit(*quantize_4bit(weight.float(), blocksize=64, quant_type="nf4"))
            count += weight.numel()
            different += int((theirs != ours[name]).sum())
    verdict.require(count > 0 and different == 0, f"{different} of {count} values differ")
    verdict.exit()


if __name__ == "__main__":
    main()
