"""Real architectures with seeded random weights, written as Hugging Face folders without the network."""

import copy
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": QWEN3,
    "qwen3-8b": QWEN3
    | {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "vocab_size": 248320,
        "tie_word_embeddings": True,
    },
    # Small enough for a CPU, with room for GPT-2's tokens.
    "tiny": QWEN3
    | {
        "vocab_size": 50257,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
    },
    "smollm2-135m": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
    },
}


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def write_random(architecture: str, folder: Path, seed: int) -> Path:
    """The weights are stored in BF16, so that every precision starts from the same numbers."""

    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        mean, deviation = (1.0, 0.1) if len(shape) == 1 else (0.0, 0.02)
        if config["model_type"] == "qwen3_5_text":
            # Its other norms add 1. Some heads' states last for hundreds of tokens, and some for a few.
            mean *= "linear_attn" in name
            mean, deviation = (
                (-3.0, 2.0) if "A_log" in name else (mean, 0.3 if "conv1d" in name else deviation)
            )
        return torch.empty(shape).normal_(mean, deviation, generator=generator).bfloat16()

    config = CONFIGS[architecture]
    table = shapes(config)
    with ThreadPoolExecutor() as pool:
        tensors = dict(zip(table, pool.map(draw, table, table.values()), strict=True))
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
