"""The sizes that both sides are timed at, and the names of the peers. It imports no PyTorch."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int


@dataclass(frozen=True)
class Model:
    """What the spec of the same name in examples/ says. With experts, `ffn` is the width of each."""

    family: str
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    tied: bool = False
    experts: Experts | None = None
    lora_rank: int | None = None
    seq: int = 4096
    micro_batch: int = 4
    global_batch: int = 16
    # Keys of its config whose defaults are not the model's.
    keys: dict[str, Any] = field(default_factory=dict)

    def tiny(self) -> "Model":
        narrow = replace(self, vocab=256, hidden=64, layers=2, heads=4, kv_heads=2, head_dim=16, ffn=32)
        few = self.experts and Experts(count=4, top_k=2)
        return replace(narrow, experts=few, seq=16, micro_batch=1, global_batch=2)


MODELS = {
    "qwen3-0.6b": Model(
        "qwen3", vocab=151936, hidden=1024, layers=28, heads=16, kv_heads=8, head_dim=128, ffn=3072, tied=True
    ),
    "llama3.2-1b": Model(
        "llama", vocab=128256, hidden=2048, layers=16, heads=32, kv_heads=8, head_dim=64, ffn=8192, tied=True
    ),
    "llama3-8b-8l": Model(
        "llama", vocab=128256, hidden=4096, layers=8, heads=32, kv_heads=8, head_dim=128, ffn=14336
    ),
    "qwen3-30b-a3b-4l": Model(
        "qwen3_moe", vocab=151936, hidden=2048, layers=4, heads=32, kv_heads=4, head_dim=128, ffn=768,
        experts=Experts(count=128, top_k=8),
    ),
    "qwen3-8b-lora": Model(
        "qwen3", vocab=151936, hidden=4096, layers=36, heads=32, kv_heads=8, head_dim=128, ffn=12288,
        lora_rank=16, micro_batch=1, global_batch=4,
    ),
    "qwen3.5-0.8b": Model(
        "qwen3_5_text", vocab=248320, hidden=1024, layers=24, heads=8, kv_heads=2, head_dim=256, ffn=3584,
        tied=True, keys={"linear_num_value_heads": 16},
    ),
    "qwen3.5-35b-a3b-4l": Model(
        "qwen3_5_moe_text", vocab=248320, hidden=2048, layers=4, heads=16, kv_heads=2, head_dim=256, ffn=512,
        experts=Experts(count=256, top_k=8),
    ),
    "gemma3-1b": Model(
        "gemma3_text", vocab=262144, hidden=1152, layers=26, heads=4, kv_heads=1, head_dim=256, ffn=6912,
        tied=True, keys={"sliding_window": 512},
    ),
    "gpt-oss-20b-4l": Model(
        "gpt_oss", vocab=201088, hidden=2880, layers=4, heads=64, kv_heads=8, head_dim=64, ffn=2880,
        experts=Experts(count=32, top_k=4), micro_batch=2,
    ),
}  # fmt: skip
STEP_PEERS = ["compile", "flash", "liger", "qlora", "torchao"]

# The batches that each model generates for, less any adapters, and the tokens that a sequence has.
BATCHES, CONTEXT = {"qwen3-0.6b": [1, 256], "qwen3-8b-lora": [1, 64]}, 1024

# The specs of examples/layers.
LAYERS = dict.fromkeys(
    ["squared-relu", "trained-activation", "gated-attention", "sandwich", "parallel", "full-q-norm", "cispo"],
    MODELS["qwen3-0.6b"],
)
LAYERS["geglu-experts"] = replace(MODELS["qwen3-0.6b"], ffn=768, experts=Experts(count=16, top_k=4))


class Head(NamedTuple):
    tokens: int
    hidden: int
    vocab: int


HEADS = {
    "qwen3-0.6b": Head(16384, 1024, 151936),
    "qwen3-30b-a3b": Head(8192, 2048, 151936),
    "llama3-8b": Head(8192, 4096, 128256),
}
TINY_HEAD = Head(64, 32, 256)
HEAD_PEERS = [
    "gemms", "compile", "chunks-4096", "chunks-1024", "liger", "liger-fp32-sum", "cce", "cce-unfiltered",
]  # fmt: skip
GRPO_PEERS = ["liger-grpo", "liger-grpo-tf32"]


class Attention(NamedTuple):
    rows: int
    heads: int
    head_dim: int
    kv_heads: int = 8
    seq: int = 4096


ATTENTIONS = {
    "16x128": Attention(rows=4, heads=16, head_dim=128),
    "32x128": Attention(rows=2, heads=32, head_dim=128),
    "32x64": Attention(rows=4, heads=32, head_dim=64),
    "16x256": Attention(rows=4, heads=16, head_dim=256, kv_heads=4),
    "8x256": Attention(rows=4, heads=8, head_dim=256, kv_heads=2),
}
TINY_ATTENTION = Attention(rows=1, heads=4, head_dim=16, kv_heads=2, seq=32)

# The delta rule's counts of heads, and its mean rates of decay, from a state that lasts to one that does not.
DELTA_HEADS: list[Any] = [16, 32]
DECAYS: list[Any] = [1e-5, 0.06, 5.0]
CHANNELS: list[Any] = [6144, 12288]
