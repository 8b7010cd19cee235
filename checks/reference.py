"""PyTorch's side of each check: a transformers model, the loss over documents, and the optimizer."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

IGNORE = -100


@dataclass(frozen=True)
class Document:
    input_ids: list[int]
    labels: list[int]

    def targets(self) -> int:
        return sum(label != IGNORE for label in self.labels[1:])


def load(folder: Path) -> torch.nn.Module:
    """The model on the CPU in FP32, without dropout. A tensor that is missing or left over ends the check."""
    # The import takes seconds, which callers overlap with Shardwright's run.
    import transformers

    transformers.logging.disable_progress_bar()
    torch.backends.cuda.matmul.allow_tf32 = False
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"transformers did not load {folder} cleanly: {report}")
    return model.eval()


def summed_loss(model: torch.nn.Module, documents: Sequence[Document]) -> torch.Tensor:
    """One pass, a document a row. Padding follows each document, where causal attention cannot see it."""

    def rows(lists: list[list[int]], padding: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in lists], True, padding).to(model.device)

    tokens = rows([document.input_ids[:-1] for document in documents], 0)
    labels = rows([document.labels[1:] for document in documents], IGNORE)
    hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
    live = labels != IGNORE
    return cross_entropy(model.lm_head(hidden[live]).float(), labels[live], reduction="sum")


def backward(
    model: torch.nn.Module, documents: Sequence[Document], autocast: bool = False, rows: int = 1
) -> float:
    """Adds the gradients of the mean loss, `rows` documents at a time, and returns that loss."""
    count = sum(document.targets() for document in documents)
    losses = []
    for first in range(0, len(documents), rows):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = summed_loss(model, documents[first : first + rows]) / count
        loss.backward()
        losses.append(loss.detach())
    return float(torch.stack(losses).sum())


@dataclass(frozen=True)
class Recipe:
    """One optimizer, for both sides."""

    lr: float
    warmup: int = 0
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.1
    clip: float = 1.0
    muon: bool = False

    def spec(self) -> str:
        name = "muon" if self.muon else "adamw"
        optimizer = f"{name}(lr = {self.lr}, betas = {list(self.betas)}, weight_decay = {self.weight_decay})"
        return f"optimizer = {optimizer}, clip = {self.clip}, schedule = constant(warmup = {self.warmup})"


class Trainer:
    def __init__(self, model: torch.nn.Module, recipe: Recipe, autocast: bool = False) -> None:
        self.model, self.recipe, self.autocast, self.steps = model, recipe, autocast, 0
        hidden = {
            p for name, p in model.named_parameters() if recipe.muon and p.ndim == 2 and ".layers." in name
        }
        others = [p for p in model.parameters() if p not in hidden]
        groups = [
            {"params": [p for p in others if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in others if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, lr=recipe.lr, betas=recipe.betas, fused=True)
        ]
        if hidden:
            self.optimizers.append(
                torch.optim.Muon(
                    list(hidden), weight_decay=recipe.weight_decay, adjust_lr_fn="match_rms_adamw"
                )
            )

    def step(self, documents: Sequence[Document], rows: int = 1) -> dict[str, float]:
        self.steps += 1
        lr = self.recipe.lr * min(1.0, self.steps / max(self.recipe.warmup, 1))
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = lr
        self.model.zero_grad()
        loss = backward(self.model, documents, self.autocast, rows)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)
        for optimizer in self.optimizers:
            optimizer.step()
        return {"step": self.steps, "loss": loss, "grad_norm": float(norm), "lr": lr}
