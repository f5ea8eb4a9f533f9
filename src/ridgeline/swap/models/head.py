"""A language model's own forward: in training with labels, its projection and loss are one op."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...nn.autocast import widened_dtype
from ...ops import cross_entropy, linear_cross_entropy
from ..guards import has_kernel, is_plain_linear, is_untouched, original, warn
from ..small_steps import is_small_step
from .helpers import Helpers, Home
from .lazy_logits import PendingLogits, capped
from .parameters import OLD_CACHE, Parameters, by_name


def has_usual_loss(module: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return module.loss_function is ForCausalLMLoss


@dataclass(frozen=True)
class Head:
    """`projection` is the path from the model to its last Linear."""

    body: str = "model"
    projection: tuple[str, ...] = ("lm_head",)
    transform: str | None = None  # a module beside that Linear, which comes before it
    is_causal: bool = True  # or else the loss is PyTorch's plain one
    softcap: str | None = None  # the setting that holds it
    output: str = "CausalLMOutputWithPast"
    outputs: tuple[str, ...] = (OLD_CACHE, "hidden_states", "attentions")  # of the body
    parameters: Parameters = ()
    helpers: Helpers = Helpers()  # noqa: RUF009
    slicer_home: Home | None = None  # the module whose `slice_logits_to_keep` the original calls

    def _path(self, module: Any) -> list[Any]:
        path = [module]
        for name in self.projection:
            path.append(getattr(path[-1], name, None))
        return path[1:]

    def _can_fuse(self, module: Any, given: dict[str, Any]) -> bool:
        if not module.training or given["labels"] is None:
            return False
        if changed := self.helpers.changed():
            warn(module, f"{changed} has been replaced since kernelize")
            return False
        if self.is_causal:
            return has_usual_loss(module)
        if is_small_step(given["labels"], given["labels"].numel() * module.config.hidden_size):
            return False
        holders = self._path(module)[:-1]
        return all(
            type(x).__module__.startswith("transformers.") and is_untouched(x) for x in holders
        )

    def _kept(self, x: Tensor, keep: Any) -> Any:
        if self.slicer_home:
            return self.slicer_home.module.slice_logits_to_keep(x, keep)
        return x[:, slice(-keep, None) if isinstance(keep, int) else keep]

    def _targets(self, labels: Tensor, given: dict[str, Any]) -> tuple[Tensor, int, Any]:
        """Those, the one to ignore, and what to divide the losses' sum by, or None for a mean."""
        if not self.is_causal:
            return labels, -100, None
        ignored, shifted = given.get("ignore_index", -100), given.get("shift_labels")
        if shifted is None:
            shifted = functional.pad(labels[..., 1:], (0, 1), value=ignored)
        return shifted, ignored, given.get("num_items_in_batch")

    def _loss_and_logits(self, module: Any, x: Tensor, labels: Tensor, given: Any) -> Any:
        *holders, layer = self._path(module)
        x = getattr(holders[-1], self.transform)(x) if self.transform else x
        target, ignored, items = self._targets(labels, given)
        target = target.long() if target.dtype == torch.uint8 else target
        cap = getattr(module.config, self.softcap) if self.softcap else None
        options: Any = {"ignore_index": ignored, "reduction": "mean" if items is None else "sum"}
        logits: Any
        if not has_kernel(module, x):
            logits = capped(layer(x), cap)
            rows = logits.flatten(0, -2)
            rows = rows.float() if self.is_causal else rows
            loss = functional.cross_entropy(rows, target.flatten(), **options)
        elif is_plain_linear(layer) and type(x) is Tensor:
            logits = PendingLogits(x, layer.weight, layer.bias, cap)
            rows, target = x.flatten(0, -2), target.flatten().to(x.device)
            loss = linear_cross_entropy(
                rows, layer.weight, target, bias=layer.bias, softcap=cap, **options
            )
        else:
            logits = capped(layer(x), cap)
            rows = logits.flatten(0, -2)
            loss = cross_entropy(rows, target.flatten().to(rows.device), **options)
        if items is not None:
            loss = loss / (items.to(loss.device) if torch.is_tensor(items) else items)
        if not self.is_causal:
            loss = loss.to(widened_dtype("cross_entropy", x) or logits.dtype)
        return loss, logits

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self.parameters, args, kwargs)
        if given is None or not self._can_fuse(module, given):
            return original(module, *args, **kwargs)
        from .outputs import model_output  # it imports transformers

        as_dict = given.pop("return_dict", None)
        labels, keep = given.pop("labels"), given.pop("logits_to_keep", 0)
        forced = {} if self.is_causal else {"return_dict": True}
        found = getattr(module, self.body)(**given, **forced)
        x = self._kept(found.last_hidden_state, keep)
        loss, logits = self._loss_and_logits(module, x, labels, given)
        fields = {name: getattr(found, name) for name in self.outputs}
        output = model_output(self.output, loss, logits, fields)
        as_dict = module.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()
