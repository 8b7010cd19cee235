"""Holds `export megatron` against Megatron-LM's own parser and checks, and imports each script again.

    pip install megatron-core==0.21.0 pyyaml triton    # Python 3.12; no GPU and no Transformer Engine
    python checks/megatron_arguments.py [--binary target/release/shardwright]

Each script is run by the command in docs/megatron.md, with a `torchrun` that only records what it is given.
That goes through `parse_args`, `validate_args`, the run's configs and the tokenizer. Their questions about
the GPU and about Transformer Engine are answered as on an H100 with a current one.
"""

import argparse
import contextlib
import importlib
import io
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
GPT2 = """model gpt2 { vocab = 50257, hidden = 768, positions = learned(1024), norm = layer
  layers = [b * 12]
  block b { attention = mha(heads = 12, qkv_bias = true, output_bias = true)
    mlp = gelu(3072, bias = true) } }"""
WINDOWS = """model windows { vocab = 32000, hidden = 1024, layers = [near * 5, far, near * 5, far]
  positions = rope(theta = 150000, scaling = yarn(32, original_positions = 4096))
  block far { attention = gqa(heads = 16, kv_heads = 4, qkv_bias = true), mlp = swiglu(4096) }
  block near : far { attention = gqa(heads = 16, kv_heads = 4, qkv_bias = true, window = 512) } }"""
LATENT = """model latent { vocab = 32000, hidden = 1024, layers = [b * 4]
  block b { attention = mla(heads = 8, kv_rank = 256), mlp = swiglu(4096) } }"""
FP8 = "\nprecision { default = fp8(%s) %s }"
RECORDER = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
# An example or a spec, what to add to it, and flags.
PLANS = [
    ("smollm2-135m", "", ""),
    ("smollm2-135m", "", "--precision fp32 --dp 4"),
    ("smollm2-135m", "", "--tp 3 --sp --seq 384 --pp 2 --dp 2 --zero 1"),
    ("qwen3-0.6b", "", "--pp 4 --vpp 2"),
    ("qwen3-0.6b", "", "--cp 4 --dp 2 --zero 1 --recompute selective"),
    ("qwen3-0.6b", "", "--tp 16 --sp"),
    ("qwen3-0.6b", "", "--dp 8 --zero 2"),
    ("qwen3-0.6b", "", "--pp 2 --micro-batch 64 --seq 4096 --recompute auto --for megatron"),
    ("llama3.2-1b", "", "--tp 2 --recompute full"),
    ("llama3.2-1b", "", "--dp 16 --zero 3"),
    ("llama3.2-1b", "", "--dp 16 --zero 1 --replicas 2"),
    ("llama3.2-1b", "", "--pp 3 --stage-layers 7,6,3"),
    ("llama3-8b-8l", "", "--tp 4 --sp --cp 2 --pp 2 --vpp 2 --dp 2 --zero 1"),
    ("llama3-8b-8l", "", "--gpus 32 --auto tp,sp,pp,vpp,zero,micro-batch --for megatron"),
    (GPT2, "", "--tp 2 --pp 2"),
    (GPT2.replace("3072,", "3072, tanh = false,"), "", "--dp 2"),
    (WINDOWS, "", "--tp 2 --sp --dp 2"),
    ("mixtral-8x7b", "", "--gpus 32 --pp 4 --ep 8 --zero 1 --recompute full"),
    ("mixtral-8x7b", "", "--gpus 64 --tp 2 --sp --pp 4 --vpp 2 --ep 4 --etp 2 --zero 1 --recompute full"),
    ("qwen1.5-moe-a2.7b", "", "--gpus 8 --ep 4 --zero 1 --recompute selective"),
    ("qwen3-30b-a3b", "", "--gpus 32 --pp 2 --ep 16 --zero 1 --recompute full"),
    ("qwen3-30b-a3b", "", "--gpus 64 --tp 2 --sp --cp 2 --ep 32 --zero 1 --recompute full"),
    ("deepseek-v2-lite", "", "--gpus 16 --pp 2 --ep 8 --zero 1 --recompute full"),
    (LATENT, "", "--tp 2 --sp"),
    ("qwen3-0.6b", "", "--tp 2 --dp 8 --zero 3"),
    ("glm-4.5-air", "", "--gpus 128 --pp 8 --ep 16 --zero 1 --recompute full"),
    ("deepseek-v3", "", "--gpus 1024 --tp 2 --sp --pp 16 --ep 64 --zero 1 --recompute full --precision bf16"),
    ("llama3.2-1b", FP8 % ("tensorwise", ", layers[..2] = bf16, layers[-1] = bf16"), "--pp 2 --vpp 2"),
    ("llama3.2-1b", FP8 % ("delayed", ""), "--tp 2 --sp"),
    ("deepseek-v2-lite", FP8 % ("blockwise", ", layers[0] = bf16"), "--gpus 16 --ep 8 --zero 1"),
    ("deepseek-v3", "", "--gpus 2048 --pp 16 --vpp 2 --ep 64 --zero 1 --recompute full"),
]


def run(*command: object, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, env=env, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


def example(name: str) -> str:
    """Its model and precision, to be trained whole on cross-entropy."""
    text = (ROOT / "examples" / f"{name}.sw").read_text()
    sections = re.split(r"^(?=\w)", text, flags=re.MULTILINE)
    return "".join(section for section in sections if section.startswith(("model", "precision")))


def launched(script: Path, inherited: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """What the script gives `pretrain_gpt.py` when it is run as the manual says, and in what environment."""
    manual = re.search(r"^sh best\.sh ([^#\n]*)", (ROOT / "docs/megatron.md").read_text(), re.MULTILINE)
    assert manual, "the manual has no command that runs the script"
    recorder = script.with_name("torchrun")
    recorder.write_text(f"#!{sys.executable}\n{RECORDER}")
    recorder.chmod(0o755)
    node = {"PATH": f"{script.parent}:{os.defpath}", "MASTER_ADDR": "localhost", "NODE_RANK": "0"}
    words, environment = json.loads(run("sh", script, *manual[1].split(), env=inherited | node))
    launch = importlib.import_module("torch.distributed.run").parse_args(words)
    ranks = int(launch.nnodes.split(":")[0]) * int(launch.nproc_per_node)
    return launch.training_script_args, environment | {"WORLD_SIZE": str(ranks), "RANK": "0"}


def validate(words: list[str], environment: dict[str, str], layout: dict[str, Any]) -> None:
    arguments = importlib.import_module("megatron.training.arguments")
    builder = importlib.import_module("megatron.training.argument_utils")
    vocabulary = importlib.import_module("megatron.training.vocab_utils")
    config = importlib.import_module("megatron.core.transformer.transformer_config")
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *words]),
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),
        mock.patch.object(arguments, "is_te_min_version", return_value=True),
        mock.patch.object(config, "is_te_min_version", return_value=True),
        mock.patch("megatron.core.models.common.embeddings.rope_utils.fused_apply_rotary_pos_emb"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.validate_args(arguments.parse_args())
        built = builder.core_transformer_config_from_args(args)
        whole = builder.pretrain_cfg_container_from_args(args, builder.gpt_config_from_args(args, built))
        vocabulary.build_tokenizer_and_pad_vocab_size(whole.tokenizer)
    theirs = (args.data_parallel_size, built.virtual_pipeline_model_parallel_size or 1)
    if theirs != (layout["dp"], layout["vpp"]):
        raise RuntimeError(f"Megatron derives dp and vpp as {theirs}")
    if not whole.data.dataset.inter_document_masking:
        raise RuntimeError("Megatron attends across documents")


def check(binary: Path, folder: Path, source: str, flags: list[str]) -> None:
    spec, again, script = folder / "m.sw", folder / "again.sw", folder / "m.sh"
    spec.write_text(source)
    flags = ["--state", "fp32", "--global-batch", "2048", *flags]
    first = json.loads(run(binary, "compile", spec, "--force", "--json", *flags))
    run(binary, "export", "megatron", folder / "m.plan", "--script", "-o", script)
    # Whichever the user's shell has, some layouts need the other.
    for inherited in {}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}:
        validate(*launched(script, inherited), first["layout"])
    run(binary, "import", script, "-o", again, "--force")
    gpus = first["layout"]["gpus"]
    second = json.loads(run(binary, "compile", again, "--force", "--json", f"--gpus={gpus}"))
    for report in first, second:
        del report["layout"]["head_scratch_bytes"]
    for key in "parameters", "layout":
        if first[key] != second[key]:
            raise RuntimeError(f"{key} came back as {second[key]}, from {first[key]}")
    if run(binary, "export", "megatron", folder / "again.plan", "--script") != script.read_text():
        raise RuntimeError("the imported spec gives other arguments")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/shardwright")
    binary, passed = parser.parse_args().binary, 0
    logging.disable()
    warnings.simplefilter("ignore")
    for model, more, flags in PLANS:
        source = model if " " in model else example(model)
        name = " ".join([model.split()[:2][-1], *more.split(), flags])
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(binary, Path(folder), source + more, flags.split())
            except (RuntimeError, AssertionError, ValueError, SystemExit) as why:
                print(f"FAILED {name}: {why!r}")
            else:
                passed += 1
                print(f"ok     {name}")
    print(f"{passed} of {len(PLANS)} passed")
    return 0 if passed == len(PLANS) else 1


if __name__ == "__main__":
    sys.exit(main())
