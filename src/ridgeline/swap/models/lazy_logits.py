"""Logits that the fused loss never made: a tensor that is computed when it is first read."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from ...arrays.library import autocast_dtype
from ...errors import StaleLogitsError, UnsupportedError
from .backwards import by_hand

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 256, 16
_REMEDY = 'pass exclude="LinearLoss" to rl.kernelize'


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else (logits / cap).tanh() * cap


def _samples(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Some of each column, and some of each row."""
    weight, step = weight.detach(), max(1, weight.shape[0] // _SAMPLED_ROWS)
    return [
        weight[::step],
        weight[:, :_SAMPLED_COLUMNS],
        *([] if bias is None else [bias.detach()]),
    ]


class PendingLogits:
    """What it takes to compute them. Unlike a tensor subclass, torch.compile can make one."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> None:
        self.x, self.weight, self.bias, self.cap = x, weight, bias, cap
        cast = autocast_dtype(x)
        self.factor_dtype = self.dtype = getattr(torch, cast) if cast else x.dtype
        self.is_tracked = torch.is_grad_enabled()
        # Fused optimizers, FSDP and `.data` change a weight without counting a new version.
        self.samples = [sample.clone() for sample in _samples(weight, bias)]

    def float(self) -> "PendingLogits":
        """Accelerate calls this on whatever has a 16-bit `dtype`, and keeps only the result."""
        self.dtype = torch.float32
        return self

    def computed(self, *parts: Tensor | None) -> Tensor:
        """From `x`, the weight and the bias."""
        factors: list[Any] = [
            part if part is None else part.to(self.factor_dtype) for part in parts
        ]
        with torch.autocast(self.x.device.type, enabled=False):
            return capped(functional.linear(*factors), self.cap)

    def now(self) -> Tensor:
        return self.computed(self.x, self.weight, self.bias).to(self.dtype)

    def lazily(self) -> Tensor:
        with torch.inference_mode(False), torch.set_grad_enabled(self.is_tracked):
            logits: Tensor = _Deferred.apply(_Source(self), self.x, self.weight, self.bias)  # type: ignore[no-untyped-call]
            return logits.to(self.dtype)


class _Source:
    """Computes the logits for as long as what they come from is unchanged."""

    def __init__(self, pending: PendingLogits) -> None:
        self.pending = pending
        given = pending.x, pending.weight, pending.bias
        self._parts: list[Any] = [part if part is None else part.detach() for part in given]
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        return [x._version for x in self._parts if x is not None and not x.is_inference()]

    def _is_fresh(self) -> bool:
        weight, bias = self._parts[1:]
        if weight.is_meta:
            return True
        if self._versions != self._versions_now() or not weight.untyped_storage().nbytes():
            return False
        pairs = zip(_samples(weight, bias), self.pending.samples, strict=True)
        return all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in pairs)

    def parts(self) -> list[Any]:
        if not self._is_fresh():
            raise StaleLogitsError(
                "outputs.logits: in training with labels they are computed when first read, and "
                "the output layer's weights or its input have changed or been freed since the "
                "forward. Read them (logits.detach()) before the optimizer's step and before FSDP "
                f"reshards, or {_REMEDY}"
            )
        return self._parts

    def logits(self) -> Tensor:
        return self.pending.computed(*self.parts())


class _Deferred(torch.autograd.Function):
    """Ties the lazy tensor into the graph, so that a loss of the user's own gets its gradients."""

    @staticmethod
    def forward(ctx: Any, source: _Source, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.source = source
        ctx.set_materialize_grads(False)
        shape = (*x.shape[:-1], weight.shape[0])
        return LazyLogits(_Cell(source), shape, source.pending.factor_dtype, x.device)

    @staticmethod
    @by_hand
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Any, ...]:
        if dlogits is None:
            return (None,) * 4
        (x, weight, _), cap = ctx.source.parts(), ctx.source.pending.cap
        if cap is not None:
            dlogits = dlogits * (1 - (ctx.source.logits().float() / cap).square()).to(dlogits.dtype)
        rows, wanted = dlogits.flatten(0, -2), ctx.needs_input_grad
        return (
            None,
            dlogits @ weight.to(rows.dtype) if wanted[1] else None,
            rows.T @ x.flatten(0, -2).to(rows.dtype) if wanted[2] else None,
            rows.sum(0) if wanted[3] else None,
        )


class _Cell:
    """The memory that aliases share, once it is there."""

    def __init__(self, source: _Source | None, value: Any = None) -> None:
        self.source, self.value = source, value


class LazyLogits(Tensor):
    """Shape, dtype, device and a cast to float32 cost nothing. All else computes it."""

    _cell: _Cell

    @staticmethod
    def __new__(cls, cell: _Cell, shape: Any, dtype: torch.dtype, device: Any) -> "LazyLogits":
        lazy: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        torch._C._set_throw_on_mutable_data_ptr(lazy)  # C code would follow a null pointer
        lazy._cell = cell
        return lazy

    def _value(self) -> Any:
        cell = self._cell
        if cell.source:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                cell.value, cell.source = cell.source.logits().to(self.dtype), None
        return cell.value

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, first, kwargs = torch.ops.aten, args[0] if args else None, kwargs or {}
        if isinstance(first, LazyLogits):
            is_same_view = op is aten.view.default and list(args[1]) == list(first.shape)
            if is_same_view or op in (aten.detach.default, aten.alias.default):
                return cls(first._cell, first.shape, first.dtype, first.device)
            widens = op is aten._to_copy.default and kwargs == {"dtype": torch.float32}
            if widens and (source := first._cell.source):
                return cls(_Cell(source), first.shape, torch.float32, first.device)
            if torch.Tag.inplace_view in op.tags:  # its aliases keep their shape
                first._cell = _Cell(None, first._value().detach())
        plain, named = tree_map_only(LazyLogits, LazyLogits._value, (args, kwargs))
        result = op(*plain, **named)
        if torch.Tag.inplace_view in op.tags:  # the wrapper's own shape has to follow
            return return_and_correct_aliasing(op, args, kwargs, result)
        return result

    def clone(self, **options: Any) -> Any:
        """DDP's `find_unused_parameters` clones every output, in an autograd function."""
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_in_function and self._cell.source and not options:
            return LazyLogits(_Cell(self._cell.source), self.shape, self.dtype, self.device)
        return super().clone(**options)

    def _refuse_to_watch(self) -> None:
        raise UnsupportedError(
            f"outputs.logits: the fused loss's gradient does not pass through them; {_REMEDY}"
        )

    def retain_grad(self) -> None:
        self._refuse_to_watch()

    def register_hook(self, hook: Any) -> Any:
        """PyTorch's own hooks, such as FSDP's, only ask when a backward starts."""
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch."):
            self._refuse_to_watch()
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def detach(self) -> Any:
        """What is detached is meant to be kept, or handed to code that needs its memory."""
        return self._value().detach()

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise UnsupportedError(f"outputs.logits: .data cannot change their layout; {_REMEDY}")
        self._cell = _Cell(None, value.detach().contiguous())

    # PyTorch does these without its dispatcher.

    def _plain(self) -> Any:
        return self.detach().requires_grad_(self.requires_grad)

    def tolist(self) -> Any:
        return self._value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def data_ptr(self) -> int:
        return int(self._value().data_ptr())

    def untyped_storage(self) -> Any:
        return self._value().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._plain().__deepcopy__(memo)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        if self._cell.source:
            return f"LazyLogits(shape={list(self.shape)}, dtype={self.dtype}, not computed yet)"
        return repr(self._plain())
