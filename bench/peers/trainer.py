"""A whole step of a transformers model: every micro-batch forward and backward, clipping and fused AdamW.

Each choice is the fastest that we know for the peer: weights, gradients, moments and adapters in BF16,
cuDNN's attention, static shapes, and no recompute. QLoRA is for small cards, and recomputes every layer.
"""

import importlib
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

from . import recurrent
from .cases import Model
from .meter import Figures, Meter
from .output_layer import whole_logits
from .step import time_step

# Of the output layer's weight, the hidden states and the targets.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
ON_LIGER = ("liger", "qlora")


def configuration(model: Model) -> transformers.PretrainedConfig:
    config = transformers.AutoConfig.for_model(
        model.family,
        vocab_size=model.vocab,
        hidden_size=model.hidden,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_dim,
        intermediate_size=model.ffn,
        **model.keys,
    )
    config.tie_word_embeddings, config.max_position_embeddings = model.tied, model.seq
    config.use_cache = False
    if model.experts:
        config.num_experts, config.num_experts_per_tok = model.experts.count, model.experts.top_k
        config.moe_intermediate_size, config.norm_topk_prob = model.ffn, True
    return config


def quantise(network: nn.Module) -> None:
    """Holds the layers' matrices as transformers does under `load_in_4bit`."""
    bits = importlib.import_module("bitsandbytes.nn")
    for parent in list(network.base_model.layers.modules()):
        for name, plain in list(parent.named_children()):
            if isinstance(plain, nn.Linear):
                sizes, weight = (plain.in_features, plain.out_features), plain.weight.detach()
                coded = bits.Linear4bit(
                    *sizes, bias=False, compute_dtype=weight.dtype, quant_type="nf4", device="meta"
                )
                coded.weight = bits.Params4bit(weight, requires_grad=False, quant_type="nf4", module=coded)
                setattr(parent, name, coded.to(weight.device))
    network.is_loaded_in_4bit = True


def prepare(network: nn.Module, model: Model, peer: str, smoke: bool) -> Loss:
    """Turns `network` into the peer's. Liger patches plain modules, and the compiler must see the last."""
    if peer == "qlora":
        quantise(network)
        network.gradient_checkpointing_enable({"use_reentrant": False})
    if peer in ON_LIGER:
        liger = importlib.import_module("liger_kernel.transformers")
        # Triton's interpreter cannot run these two.
        kernels = {"rms_norm": not smoke, "swiglu": not smoke}
        getattr(liger, f"apply_liger_kernel_to_{model.family}")(model=network, **kernels)
    if peer == "torchao":
        # The layers' matrices, with one scale a tensor. The output layer stays BF16, as ours does.
        importlib.import_module("torchao.float8").convert_to_float8_training(network.base_model)
    if model.lora_rank:
        import peft

        lora = peft.LoraConfig(r=model.lora_rank, lora_alpha=2 * model.lora_rank, target_modules="all-linear")
        peft.get_peft_model(network, lora, autocast_adapter_dtype=False)
    if peer in ON_LIGER:
        return liger.LigerFusedLinearCrossEntropyLoss()
    # Layers share one compiled graph, where the whole model would take minutes to compile.
    for block in network.base_model.layers:
        block.compile(dynamic=False)
    return torch.compile(whole_logits, dynamic=False)


def patch_delta_layers(family: str) -> None:
    """Whatever else is installed, Qwen3.5 then runs fla's kernels, outside the compiled graphs."""
    rule, convolution = recurrent.fla_rule(), recurrent.fla_convolution()

    def mix(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: object) -> tuple[Tensor, None]:
        return rule(q, k, v, g, beta), None

    def convolve(channels_first: Tensor, weight: Tensor, *_: object, **__: object) -> Tensor:
        return convolution(channels_first.mT, weight).mT

    package = family.removesuffix("_text")
    source = vars(importlib.import_module(f"transformers.models.{package}.modeling_{package}"))
    source["torch_chunk_gated_delta_rule"] = torch.compiler.disable(mix)
    source["causal_conv1d_fn"] = torch.compiler.disable(convolve)


def build(meter: Meter, model: Model, peer: str) -> tuple[nn.Module, Loss]:
    torch.manual_seed(0)
    # Triton's interpreter has no BF16 arithmetic.
    dtype = torch.float32 if meter.smoke and peer in ON_LIGER else torch.bfloat16
    # These are for GPUs alone. cuDNN's attention has neither sinks nor a fast window.
    is_flex = not meter.smoke and model.family in ("gemma3_text", "gpt_oss")
    if not meter.smoke and model.family.startswith("qwen3_5"):
        patch_delta_layers(model.family)
    torch._dynamo.config.recompile_limit = 64
    with meter.device:
        network = transformers.AutoModelForCausalLM.from_config(
            configuration(model), dtype=dtype, attn_implementation="flex_attention" if is_flex else None
        )
    return network, prepare(network, model, peer, meter.smoke)


def measure(meter: Meter, model: Model, peer: str) -> Figures:
    network, head = build(meter, model, peer)
    meter.forget_peak()

    def loss_of(rows: Tensor) -> Tensor:
        states = network.base_model(input_ids=rows[:, :-1]).last_hidden_state.reshape(-1, model.hidden)
        return head(network.lm_head.weight, states, rows[:, 1:].reshape(-1))

    return time_step(meter, model, network, loss_of, flash=peer == "flash")
