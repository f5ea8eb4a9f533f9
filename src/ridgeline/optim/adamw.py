"""AdamW with clipping folded in, and with stochastic rounding for 16-bit weights."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, count, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..arrays.library import is_dtensor
from ..arrays.torch_autograd import has_own_dispatch
from ..errors import ArgumentValueError, UnsupportedError
from .launches import DTYPES, Entry, Table

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def _local(x: Any) -> Tensor:
    """This rank's real numbers."""
    local: Tensor = x if type(x) is Tensor or not is_dtensor(x) else x.to_local()
    return torch.view_as_real(local) if local.is_complex() else local


def _moment_dtype(weight: Tensor) -> torch.dtype:
    """The square of a usual gradient is below what float16 holds."""
    return torch.float32 if weight.dtype is torch.float16 else weight.dtype


def _check(weight: Tensor, gradient: Tensor) -> None:
    if gradient.layout != torch.strided or weight.layout != torch.strided:
        raise UnsupportedError("AdamW: expected dense gradients, got a sparse one")
    if has_own_dispatch(weight) and not is_dtensor(weight):
        raise UnsupportedError(
            f"AdamW: expected tensors or DTensors, got a {type(weight).__name__}"
        )
    if weight.dtype.to_real() not in DTYPES or weight.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            "AdamW: expected floats of 16 to 64 bits on a CPU or an NVIDIA GPU, "
            f"got {weight.dtype} on {weight.device}"
        )


def _check_options(group: dict[str, Any]) -> None:
    """PyTorch keeps any key of a group, and these would do nothing."""
    if "max_grad_norm" in group:
        raise ArgumentValueError(
            "AdamW: max_grad_norm: expected it as the optimizer's argument, got it in a group"
        )
    if not group.get("decoupled_weight_decay", True):
        raise UnsupportedError("AdamW: decoupled_weight_decay=False needs torch.optim.Adam")


def _overlap(weights: list[Tensor]) -> bool:
    """Whether one comes twice, or starts within a contiguous one."""
    held = [
        x for x in weights if not (has_own_dispatch(x) or is_lazy(x)) and x.layout is torch.strided
    ]
    runs = sorted(
        (x.data_ptr(), x.nbytes if x.is_contiguous() else 1)
        for x in held
        if x.numel() and not x.is_meta
    )
    starts_within = any(later < start + size for (start, size), (later, _) in pairwise(runs))
    return starts_within or len({*map(id, weights)}) < len(weights)


def _summed_over_ranks(squares: Tensor, layout: Any) -> Tensor:
    """Along the mesh's axes that cut these tensors. Replicas count once."""
    if layout is None:
        return squares
    mesh, is_cut = layout
    for axis in (axis for axis, flag in enumerate(is_cut) if flag):
        squares = squares.to(mesh.device_type)
        torch.distributed.all_reduce(squares, group=mesh.get_group(axis))
    return squares


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in one pass over memory, or two with clipping. It never waits for a GPU.

    Args:
        params: Parameters or groups of them. These and the further arguments are PyTorch's.
        max_grad_norm: Scales all gradients down to this norm first, as `clip_grad_norm_` would.
            `.grad` itself is not clipped, and `grad_norm` keeps the norm from before.
    """

    def __init__(
        self, params: Iterable[Any], *args: Any, max_grad_norm: float | None = None, **options: Any
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ArgumentValueError(
                f"AdamW: max_grad_norm: expected None or a number above 0, got {max_grad_norm}"
            )
        if options.get("differentiable"):
            raise UnsupportedError("AdamW: differentiable=True needs torch.optim.AdamW")
        super().__init__(params, *args, **options)
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self._captured: list[Tensor] = []

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has GradScaler always call `step`, and leave `grad_scale` and `found_inf` here.

        Other code around the step expects unscaled gradients, and no call after an overflow.
        A wrapper that passes this question on would get those two attributes itself.
        """
        is_asked_itself = sys._getframe(1).f_locals.get("optimizer") is self
        step: Any = self.step
        has_only_a_schedule = hasattr(step, "_wrapped_by_lr_sched")
        function = getattr(step, "__wrapped__" if has_only_a_schedule else "__func__", None)
        is_hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return is_asked_itself and function is AdamW.step and not is_hooked

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """PyTorch sets it for `fused=True`."""

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {**state, "max_grad_norm": self.max_grad_norm, "grad_norm": None, "_captured": []}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """PyTorch only warns of a repeated parameter. Here its two updates would race.

        Args:
            param_group: Its "params", and any options of its own.
        """
        if isinstance(param_group, dict):
            _check_options(param_group)
        super().add_param_group(param_group)
        if _overlap([weight for group in self.param_groups for weight in group["params"]]):
            self.param_groups.pop()
            raise ArgumentValueError(
                "AdamW: params: expected each parameter once, got one twice, or two that share "
                "their memory. To tie weights, give both layers the same Parameter"
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round each moment to its weight's dtype.

        Args:
            state_dict: That of this class, or of `torch.optim.AdamW`.
        """
        loaded: dict[str, Any] = {}  # as the other hooks leave it
        with self.register_load_state_dict_pre_hook(lambda _, final: loaded.update(final)):
            super().load_state_dict(state_dict)
        both = loaded["param_groups"], self.param_groups
        for key, weight in zip(*(chain(*(x["params"] for x in y)) for y in both), strict=True):
            saved = loaded["state"].get(key, {}) if weight.dtype is torch.float16 else {}
            for name in saved.keys() & _MOMENTS:
                self.state[weight][name] = saved[name].to(weight.device, torch.float32, copy=True)

    def _entry(self, number: int, weight: Any, amsgrad: bool, later: list[Any]) -> Entry:
        """`later` gets each array that had to be copied, with its copy."""
        state, gradient, dtype = self.state[weight], weight.grad, _moment_dtype(weight)
        _check(weight, gradient)
        if is_dtensor(weight) and gradient.placements != weight.placements:
            gradient = gradient.redistribute(placements=weight.placements)
        if (step := state.get("step")) is None:
            step = state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
        elif step.device != weight.device or step.dtype is not torch.float32:
            step = state["step"] = step.to(weight.device, torch.float32)
        names = _MOMENTS[: 2 + amsgrad]
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(weight, dtype=dtype)
            elif state[name].dtype is not dtype or state[name].device != weight.device:
                state[name] = state[name].to(weight.device, dtype)
        gradient = gradient.resolve_conj() if gradient.is_complex() else gradient.resolve_neg()
        arrays = [_local(x) for x in (weight, gradient, *map(state.get, names))]
        if any(x.shape != arrays[0].shape for x in arrays):
            shapes = [list(x.shape) for x in arrays]
            raise ArgumentValueError(
                f"AdamW: expected one shape for a weight, its gradient and its state, got {shapes}"
            )
        if (arrays[1].dtype is torch.float64) != (arrays[0].dtype is torch.float64):
            arrays[1] = arrays[1].to(arrays[2].dtype)
        if not all(map(Tensor.is_contiguous, arrays)):
            # They can still be taken as they lie if they are dense in one order, as channels last.
            order = sorted(range(arrays[0].ndim), key=arrays[0].stride, reverse=True)
            views = [x.permute(order) for x in arrays]
            arrays = [x.contiguous() for x in views]
            later += [
                (x, y)
                for at, (x, y) in enumerate(zip(views, arrays, strict=True))
                if at != 1 and x is not y
            ]
        return Entry._make([number, *arrays, *[None] * (not amsgrad), step])

    def _factor(self, tables: list[tuple[Any, Any, Table]]) -> Tensor:
        """Of the gradients: it undoes GradScaler's scale, and clips."""
        factor = torch.ones((), dtype=torch.float64, device=tables[0][2].device)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            factor = factor / scale.reshape(()).to(factor.device)
        if self.max_grad_norm is None:
            return factor
        by_layout = defaultdict(list)
        for _, layout, table in tables:
            by_layout[layout].append(table.sum_squares().to(factor.device))
        parts = (_summed_over_ranks(sum(x[1:], x[0]), layout) for layout, x in by_layout.items())
        norm = torch.stack([x.to(factor.device) for x in parts]).sum().sqrt() * factor
        self.grad_norm = norm.float()
        if self.max_grad_norm == math.inf:
            return factor
        return factor * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1)

    def _unscale(self, scale: Tensor) -> None:
        """PyTorch's optimizers leave the gradients unscaled too."""
        alike = defaultdict(list)
        for weight in chain(*(group["params"] for group in self.param_groups)):
            if weight.grad is not None:
                alike[weight.device, weight.grad.dtype].append(_local(weight.grad))
        for (device, _), gradients in alike.items():
            inverse = scale.double().reciprocal().to(device, torch.float32)
            unused = torch.zeros_like(inverse)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, unused, inverse)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient.

        Args:
            closure: Computes the loss and its gradients first.

        Returns:
            What `closure` returned.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        numbers, alike, later, changed = count(), defaultdict(list), [], []  # type: ignore[var-annotated]
        for at, group in enumerate(self.param_groups):
            for weight, number in zip(group["params"], numbers, strict=False):
                if weight.grad is None:
                    continue
                entry, layout = self._entry(number, weight, group["amsgrad"], later), None
                if is_dtensor(weight):
                    layout = (
                        weight.device_mesh,
                        tuple(not x.is_replicate() for x in weight.placements),
                    )
                alike[at, layout, weight.device, entry.weight.dtype, entry.gradient.dtype].append(
                    entry
                )
                changed += weight, entry.weight
        if not alike:
            return loss
        tables = [
            (self.param_groups[at], layout, Table(entries, self._captured))
            for (at, layout, *_), entries in alike.items()
        ]
        factor, found_inf = self._factor(tables), getattr(self, "found_inf", None)
        skips = (
            torch.zeros_like(factor)
            if found_inf is None
            else found_inf.reshape(()).bool().to(factor)
        )
        for group, _, table in tables:
            table.update(group, factor, skips)
        for array, copy in later:
            array.copy_(copy)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            self._unscale(scale)
        torch.autograd.graph.increment_version(changed)
        return loss
