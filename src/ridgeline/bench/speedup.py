"""`ridgeline speedup`: one job with and without our kernels. The report is plain JSON data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..accuracy import check_no_worse, relative_error
from ..blocks import float8
from ..errors import AccuracyError
from ..spec.dtypes import dtype_name
from ..swap import kernel_report, kernelize
from ..swap.patch import suspended
from ..swap.precision import check_precision
from . import machine
from .job import CAUSAL, Inputs, Job, task_of
from .timing import Call, estimate, take_turns, wall_clock

_CHECKED_TOKENS, _CHECKED_STEPS = 256, 16
_FLOAT8_ERROR = 0.5  # of a whole model, where unrelated results are 1.4 apart
# The op that takes the place of `activation(gate) * up`.
_GATED_OPS: dict[Callable[[Tensor], Tensor], Callable[..., Any]] = {
    functional.silu: ops.swiglu,
    functional.gelu: ops.geglu,
    partial(functional.gelu, approximate="tanh"): partial(ops.geglu, approximate="tanh"),
}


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


def _precise_loss(model: Any, logits: Tensor, labels: Tensor) -> Tensor:
    """On a CPU, PyTorch's float32 loss has some thirty times our error, so it is no reference."""
    if task_of(model.config) == CAUSAL:
        logits, labels = logits[:, :-1], labels[:, 1:]
    return functional.cross_entropy(logits.flatten(0, -2).double(), labels.flatten())


def _outputs(
    model: Any, inputs: Inputs, precision: str | None, is_reference: bool = False
) -> dict[str, Tensor]:
    """For the start of the batch. The gradient has passed through every layer's backward."""
    train, given = "labels" in inputs, dict(inputs)
    for name in given.keys() & {"input_ids", "labels"}:
        most = float8.FEWEST_TOKENS if precision else _CHECKED_TOKENS
        items = -(-most // given[name].shape[-1]) if precision and "input_ids" in given else 1
        given[name] = given[name][:items][..., :most]
    with torch.set_grad_enabled(train):
        if "input_ids" in given:
            name, x = "inputs_embeds", model.get_input_embeddings()(given.pop("input_ids"))
        else:
            name, x = "pixel_values", given["pixel_values"][:1].to(model.dtype)
        given[name] = x = x.detach().requires_grad_(train)
        result = model(**given)
        logits, loss = result.logits, result.loss
        outputs = {"logits": logits.detach().flatten()}
        if train:
            loss = _precise_loss(model, logits, given["labels"]) if is_reference else loss
            outputs["gradient"] = torch.autograd.grad(loss, x)[0].flatten()
    return outputs


def _decoder(job: Job, model: Any, inputs: Inputs) -> Callable[..., dict[str, Tensor]]:
    """Gives the logits of each step on the way to the tokens that the kernelized model chooses."""
    prompt, options = inputs["input_ids"], {"max_new_tokens": _CHECKED_STEPS}
    chosen = job.generate(model, prompt, **options)

    def follow(text: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, text.shape[1], None], 0)

    def outputs(is_reference: bool = False) -> dict[str, Tensor]:
        more = {"return_dict_in_generate": True, "output_logits": True, **options}
        steps = job.generate(model, prompt, logits_processor=[follow], **more).logits
        return {"logits": torch.stack(steps).flatten()}

    return outputs


def _errors(job: Job, model: Any, inputs: Inputs, precision: str | None) -> dict[str, Any]:
    """Raises if the kernelized model is more than twice as far from float32 as the stock one.

    In float8 it is meant to be, so it only has to stay near.
    """
    model.eval().training = train = "labels" in inputs  # the fused loss, but no dropout
    outputs = (
        _decoder(job, model, inputs)
        if job.new_tokens
        else partial(_outputs, model, inputs, precision)
    )
    ours = outputs()
    with suspended(model):
        stock = outputs()
        with _in_float32(model):
            reference = outputs(is_reference=True)
    model.train(train)
    errors = {}
    for name, exact in reference.items():
        what, error = f"the kernelized model's {name}", relative_error(ours[name], exact)
        if not precision:
            check_no_worse(ours[name], stock[name], exact, what)
        elif not error <= _FLOAT8_ERROR:
            raise AccuracyError(f"{what}: an error of {error:.2g}, above {_FLOAT8_ERROR}")
        errors[name] = {
            "stock": relative_error(stock[name], exact),
            "kernelized": error,
        }
    return errors


def _norms_and_gates(model: nn.Module, step: Call, train: bool) -> tuple[Call, Call] | None:
    """The swapped norms, and the gated MLPs without their GEMMs, at the shapes of one step.

    Returns:
        A call for the stock model and one for ours, or None if there is no such layer.
    """
    stock: list[Call] = []
    ours: list[Call] = []

    @cache
    def operand(role: str, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=train)

    def call(function: Any, inputs: list[Tensor], weights: list[Any]) -> None:
        with torch.set_grad_enabled(train):
            y = function(*inputs)
            if train:
                torch.autograd.grad(y, inputs + weights, operand("dy", y.shape, y.dtype, y.device))

    def add_norm(norm: nn.Module, _: Any, y: Tensor) -> None:
        x = operand("x", y.shape, y.dtype, y.device)
        stock.append(partial(call, norm, [x], list(norm.parameters())))
        ours.append(stock[-1])

    def add_gate(mlp: Any, _: Any, y: Tensor) -> None:
        shape, x = (*y.shape[:-1], mlp.down_proj.in_features), torch.linspace(-4, 4, 9)
        halves = [operand(role, shape, y.dtype, y.device) for role in ("gate", "up")]
        activation = min(_GATED_OPS, key=lambda each: float(each(x).dist(mlp.act_fn(x))))
        stock.append(partial(call, lambda gate, up: mlp.act_fn(gate) * up, halves, []))
        ours.append(partial(call, _GATED_OPS[activation], halves, []))

    swapped = {entry.path for entry in kernel_report(model) if entry.swapped}
    layers = [module for path, module in model.named_modules() if path in swapped]
    norms = [x for x in layers if "Norm" in type(x).__name__]
    gates = [x for x in layers if hasattr(x, "gate_proj") and hasattr(x, "act_fn")]
    hooks = [x.register_forward_hook(add_norm if x in norms else add_gate) for x in norms + gates]
    with suspended(model):
        step()
    for hook in hooks:
        hook.remove()
    return (lambda: [x() for x in stock], lambda: [x() for x in ours]) if ours else None


def _times(
    model: nn.Module, stock: Call, ours: Call, device: torch.device, rounds: int
) -> dict[str, Any]:
    def stock_clock() -> float:
        with suspended(model):
            return wall_clock([stock], device)()

    clocks = {"stock": stock_clock, "kernelized": wall_clock([ours], device)}
    take_turns(clocks, 2)
    samples = take_turns(clocks, rounds)
    ratios = [before / after for before, after in zip(*samples.values(), strict=True)]
    times = {f"{name}_ms": estimate(values).scaled(1e3) for name, values in samples.items()}
    return {**times, "speedup": estimate(ratios).scaled(1)}


def run(
    job: Job,
    device: torch.device,
    rounds: int,
    progress: Callable[[str], None],
    precision: str | None = None,
) -> tuple[str, dict[str, Any]]:
    """Checks the kernelized model against the stock one, and times them in `rounds` turns.

    Returns:
        The swap report as text, and the whole report as data.
    """
    check_precision(precision)
    progress(f"loading {job.source}")
    model, inputs = job.load(device)
    progress("swapping and checking layers")
    swaps = kernel_report(kernelize(model, precision=precision))
    progress("comparing outputs with float32")
    errors, step = _errors(job, model, inputs, precision), job.step(model, inputs)
    progress("timing the whole model")
    times = {"model": _times(model, step, step, device, rounds)}
    peak = {"kernelized": machine.peak_bytes(model, step, device)}
    with suspended(model):
        peak["stock"] = machine.peak_bytes(model, step, device)
    if job.new_tokens:  # now with the loop that ran
        swaps = kernel_report(model)
    elif parts := _norms_and_gates(model, step, job.train):
        progress("timing the norms and gates")
        times["swapped_layers"] = _times(model, *parts, device, rounds)
    return str(swaps), {
        **machine.report("speedup", device),
        "model": job.source,
        "random_weights": job.random_weights,
        "dtype": dtype_name(job.dtype),
        "precision": precision,
        "train": job.train,
        "new_tokens": job.new_tokens,
        "batch": list(next(iter(inputs.values())).shape),
        "layers": [entry._asdict() for entry in swaps],
        "error": errors,
        "peak_bytes": peak,
        "time": times,
    }
