"""A whole step of a transformers model: every micro-batch forward and backward, clipping and fused AdamW.

Each choice is the fastest that we know for the peer: weights, gradients, moments and adapters in BF16,
cuDNN's attention, static shapes, and no recompute.
"""

import importlib
import math
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import Model
from .meter import Figures, Meter
from .output_layer import whole_logits

# Of the output layer's weight, the hidden states and the targets.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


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
    )
    config.tie_word_embeddings, config.max_position_embeddings = model.tied, model.seq
    config.use_cache = False
    if model.experts:
        config.num_experts, config.num_experts_per_tok = model.experts.count, model.experts.top_k
        config.moe_intermediate_size, config.norm_topk_prob = model.ffn, True
    return config


def prepare(network: nn.Module, model: Model, peer: str, smoke: bool) -> Loss:
    """Turns `network` into the peer's. Liger patches plain modules, and the compiler must see the last."""
    if peer == "liger":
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
    if peer == "liger":
        return liger.LigerFusedLinearCrossEntropyLoss()
    # Layers share one compiled graph, where the whole model would take minutes to compile.
    for block in network.base_model.layers:
        block.compile(dynamic=False)
    return torch.compile(whole_logits, dynamic=False)


def measure(meter: Meter, model: Model, peer: str) -> Figures:
    torch.manual_seed(0)
    micro_batches = model.global_batch // model.micro_batch
    # Triton's interpreter has no BF16 arithmetic.
    dtype = torch.float32 if meter.smoke and peer == "liger" else torch.bfloat16
    with meter.device:
        network = transformers.AutoModelForCausalLM.from_config(configuration(model), dtype=dtype)
        ids = torch.randint(model.vocab, (micro_batches, model.micro_batch, model.seq + 1))
    loss_of = prepare(network, model, peer, meter.smoke)
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=1e-4 if model.lora_rank else 1e-5, fused=True)
    losses: list[Tensor] = []

    def accumulate(rows: Tensor) -> Tensor:
        states = network.base_model(input_ids=rows[:, :-1]).last_hidden_state.reshape(-1, model.hidden)
        share = loss_of(network.lm_head.weight, states, rows[:, 1:].reshape(-1)) / micro_batches
        share.backward()
        return share.detach()

    def step() -> None:
        losses[:] = map(accumulate, ids)
        nn.utils.clip_grad_norm_(trained, max_norm=1.0)
        adamw.step()
        adamw.zero_grad(set_to_none=True)

    fastest_first = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(fastest_first, set_priority=True):
        ms = meter.ms(step, timed=3)
    loss = float(sum(losses))
    if not math.isfinite(loss):
        raise ArithmeticError(f"the loss is {loss}")
    return {
        "ms": ms,
        "tokens_per_s": 1e3 * model.global_batch * model.seq / ms,
        **meter.peak("peak_gib"),
        "trained": sum(weight.numel() for weight in trained),
        "loss": loss,
    }
