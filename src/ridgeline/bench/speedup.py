"""`ridgeline speedup`: one model with and without our kernels. The report is plain JSON data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..accuracy import check_no_worse, relative_error
from ..errors import ArgumentValueError
from ..spec.dtypes import dtype_name
from ..swap import kernel_report, kernelize, patch
from ..swap.recipes import recipe_for
from ..swap.report import Report
from ..swap.trials import gated_trials, norm_trials, stand_in
from . import FORMAT, machine
from .loading import load
from .timing import Call, estimate, take_turns, wall_clock

_CHECKED_TOKENS = 256


@dataclass(frozen=True)
class Options:
    source: str
    device: torch.device
    dtype: torch.dtype
    train: bool
    random_weights: bool
    batch: int | None
    tokens: int | None
    rounds: int


def _batch(model: Any, text: Tensor, options: Options) -> Tensor:
    on_gpu = options.device.type == "cuda"
    batch, length = (
        options.batch or (4 if on_gpu else 1),
        options.tokens or (2048 if on_gpu else 128),
    )
    longest = getattr(model.config, "max_position_embeddings", length)
    if options.tokens and length > longest:
        raise ArgumentValueError(
            f"--tokens: expected at most {longest} for this model, got {length}"
        )
    length = min(length, longest)
    return text.repeat(batch * length // len(text) + 1)[: batch * length].view(batch, length)


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """In place, to spare a second copy. Widening and narrowing again loses nothing."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    dtypes = [tensor.dtype for tensor in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.float()
    try:
        yield
    finally:
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            tensor.data = tensor.data.to(dtype)


def _precise_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    """On a CPU, PyTorch's float32 loss has some thirty times our error, so it is no reference."""
    return nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).double(), tokens[:, 1:].flatten()
    )


def _outputs(
    model: Any, tokens: Tensor, train: bool, is_reference: bool = False
) -> dict[str, Tensor]:
    """The embeddings' gradient has passed through every layer's backward."""
    with torch.set_grad_enabled(train):
        embeddings = model.get_input_embeddings()(tokens).detach().requires_grad_(train)
        result = model(inputs_embeds=embeddings, labels=tokens if train else None, use_cache=False)
        outputs = {"logits": result.logits.detach()}
        if train:
            loss = _precise_loss(result.logits, tokens) if is_reference else result.loss
            outputs["gradient"] = torch.autograd.grad(loss, embeddings)[0]
    return outputs


def _errors(model: Any, tokens: Tensor, train: bool) -> dict[str, Any]:
    """Raises if the kernelized model is more than twice as far from float32 as the stock one."""
    model.eval().training = train  # the fused loss, but no dropout
    ours = _outputs(model, tokens, train)
    with patch.suspended(model):
        stock = _outputs(model, tokens, train)
        with _in_float32(model):
            reference = _outputs(model, tokens, train, is_reference=True)
    errors = {}
    for name, exact in reference.items():
        flat = [outputs[name].flatten() for outputs in (ours, stock, reference)]
        check_no_worse(flat[0], flat[1], flat[2], f"the kernelized model's {name}")
        errors[name] = {
            "stock": relative_error(flat[1], exact.flatten()),
            "kernelized": relative_error(flat[0], exact.flatten()),
        }
    return errors


def _step(model: Any, batch: Tensor, train: bool) -> None:
    with torch.set_grad_enabled(train):
        result = model(input_ids=batch, labels=batch if train else None, use_cache=False)
        if train:
            result.loss.backward()
            model.zero_grad()


def _peak_bytes(model: nn.Module, step: Call, device: torch.device) -> int:
    """Of all tensors, the weights included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(
        sum(weight.nbytes for weight in model.parameters()) + max(accumulate(changes, initial=0))
    )


def _norms_and_gates(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        found = patch.patch_of(module) and recipe_for(module)
        if found and found[0].trials in (norm_trials, gated_trials):
            yield module


class _SwappedParts(nn.Module):
    """The swapped norms, and the gated MLPs without their GEMMs, at the shapes of one step."""

    def __init__(self, model: nn.Module, step: Call, train: bool) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        self._train = train
        self._inputs: list[Any] = []
        self._operands: dict[Any, Tensor] = {}
        hooks = [module.register_forward_hook(self._add) for module in _norms_and_gates(model)]
        step()
        for hook in hooks:
            hook.remove()

    def _operand(self, role: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if (role, shape) not in self._operands:
            values = torch.randn(shape, dtype=like.dtype, device=like.device)
            self._operands[role, shape] = values.requires_grad_(self._train)
        return self._operands[role, shape]

    def _add(self, module: Any, _: Any, output: Tensor) -> None:
        found = recipe_for(module)
        assert found
        recipe, base = found
        if recipe.trials is norm_trials:
            self.parts.append(module)
            self._inputs.append(self._operand("x", tuple(output.shape), output))
            return
        passing = {"gate_proj": itemgetter(0), "up_proj": itemgetter(1), "down_proj": lambda y: y}
        self.parts.append(stand_in(module, base, act_fn=module.act_fn, **passing))
        patch.install(self.parts[-1], recipe.forward)
        shape = (*output.shape[:-1], module.intermediate_size)
        self._inputs.append(tuple(self._operand(role, shape, output) for role in ("gate", "up")))

    def forward(self) -> None:
        with torch.set_grad_enabled(self._train):
            for part, x in zip(self.parts, self._inputs, strict=True):
                y = part(x)
                if self._train:
                    leaves = [*(x if isinstance(x, tuple) else [x]), *part.parameters()]
                    torch.autograd.grad(y, leaves, self._operand("dy", tuple(y.shape), y))


def _compare_times(model: nn.Module, step: Call, options: Options) -> dict[str, Any]:
    ours = wall_clock([step], options.device)

    def stock() -> float:
        with patch.suspended(model):
            return ours()

    clocks = {"stock": stock, "kernelized": ours}
    take_turns(clocks, 2)
    samples = take_turns(clocks, options.rounds)
    ratios = [before / after for before, after in zip(*samples.values(), strict=True)]
    times = {f"{name}_ms": estimate(values).scaled(1e3) for name, values in samples.items()}
    return {**times, "speedup": estimate(ratios).scaled(1)}


def run(options: Options, progress: Callable[[str], None]) -> tuple[Report, dict[str, Any]]:
    progress(f"loading {options.source}")
    model, text = load(options.source, options.dtype, options.device, options.random_weights)
    batch = _batch(model, text, options)
    progress("swapping and checking layers")
    swaps = kernel_report(kernelize(model))
    progress("comparing outputs with float32")
    errors = _errors(model, batch[:1, :_CHECKED_TOKENS], options.train)

    step = partial(_step, model.train(options.train), batch, options.train)
    progress("timing the whole model")
    times = {"model": _compare_times(model, step, options)}
    peak = {"kernelized": _peak_bytes(model, step, options.device)}
    with patch.suspended(model):
        peak["stock"] = _peak_bytes(model, step, options.device)
    if list(_norms_and_gates(model)):
        progress("timing the norms and gates")
        parts = _SwappedParts(model, step, options.train)
        times["swapped_layers"] = _compare_times(parts, parts, options)
    return swaps, {
        "format": FORMAT,
        "kind": "speedup",
        "machine": machine.describe(options.device),
        "model": options.source,
        "random_weights": options.random_weights,
        "dtype": dtype_name(options.dtype),
        "train": options.train,
        "batch": list(batch.shape),
        "layers": [entry._asdict() for entry in swaps],
        "error": errors,
        "peak_bytes": peak,
        "time": times,
    }
