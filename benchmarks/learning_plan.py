"""What the benchmarks that compare loss curves share. A plan is a dataclass of their settings."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig


def add_flags(parser: ArgumentParser, kind: Any) -> None:
    for field in fields(kind):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default)
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)


def plan_of(options: Namespace, kind: Any) -> Any:
    return kind(**{field.name: getattr(options, field.name) for field in fields(kind)})


def llama_config(plan: Any, head_width: int, **more: int) -> LlamaConfig:
    return LlamaConfig(
        hidden_size=plan.hidden,
        intermediate_size=plan.intermediate,
        num_hidden_layers=plan.layers,
        num_attention_heads=max(1, plan.hidden // head_width),
        **more,
    )


def descent(model: Any, plan: Any, **settings: Any) -> Callable[[Tensor], None]:
    """Gives a step of AdamW on a loss. The rate rises for a tenth of the plan, and then falls."""
    optimizer = torch.optim.AdamW(model.parameters(), plan.learning_rate, fused=True, **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / plan.steps, 1 - step / plan.steps)
    )

    def descend(loss: Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return descend
