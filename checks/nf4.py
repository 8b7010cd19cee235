"""Holds the weights of a run with `--base nf4` against those that bitsandbytes makes of the same model.

Needs torch, bitsandbytes and safetensors, and runs on the CPU.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file


def tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a dense Hugging Face model")
    parser.add_argument("--binary", default="shardwright")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, run, export = (Path(scratch, name) for name in ("ids.jsonl", "run", "export"))
        data.write_text('{"input_ids": [1, 2, 3]}\n')
        # At a rate of zero the adapters add nothing.
        flags = ["--lora", "8", "--base", "nf4", "--lr", "0", "--steps", "1", "--precision", "fp32"]
        subprocess.run([args.binary, "train", args.model, "--data", data, "--out", run, *flags], check=True)
        subprocess.run([args.binary, "export", "hf", run, "-o", export, "--dtype", "fp32"], check=True)
        ours = tensors(export)
    count = different = 0
    for name, weight in tensors(args.model).items():
        if name.endswith("_proj.weight") and weight.shape[1] % 64 == 0:
            theirs = dequantize_4bit(*quantize_4bit(weight.float(), blocksize=64, quant_type="nf4"))
            count += weight.numel()
            different += int((theirs != ours[name]).sum())
    print(f"{different} of {count} values differ")
    raise SystemExit(count == 0 or different > 0)


if __name__ == "__main__":
    main()
