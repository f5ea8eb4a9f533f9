"""The cases of `ridgeline bench attention`, all of them causal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import ops
from ..accuracy import attention as references
from ..accuracy import check_close
from ..arrays.routine import forget_plans
from ..errors import AccuracyError, ArgumentValueError
from .gemm_cases import GemmCase
from .suites import OURS


class Heads(NamedTuple):
    batch: int
    keys: int
    heads: int
    key_heads: int
    width: int
    window: int | None = None
    value_width: int | None = None


DENSE = (
    *(Heads(2**14 // n, n, 32, 8, 64) for n in (512, 2048, 16384)),
    *(Heads(2**14 // n, n, 32, 8, 128) for n in (512, 2048, 8192, 16384)),
    Heads(4, 4096, 8, 4, 256),
)
LENGTHS = (3000, 97, 1400, 512, 260, 4096, 33, 800, 2048, 170, 1111, 640, 75, 1800, 342)
SUITES = {
    "dense": DENSE,
    "packed": tuple(Heads(1, sum(LENGTHS), 32, 8, width) for width in (64, 128)),
    "windowed": (
        Heads(4, 4096, 64, 8, 64, 128),
        Heads(1, 16384, 32, 8, 128, 4096),
        Heads(8, 2048, 4, 1, 256, 512),
    ),
    "one query": (
        Heads(1, 32768, 32, 8, 128),
        Heads(64, 2048, 32, 8, 128),
        Heads(32, 4096, 32, 8, 64),
    ),
    "latent": (Heads(4, 4096, 16, 16, 192, value_width=128),),
    "portable": DENSE,
}
CPU_HEADS = Heads(2, 256, 8, 2, 64)
_BACK_ENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def _of_pytorch(back_end: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(back_end):
        out = functional.scaled_dot_product_attention(
            q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
        )
    return out.transpose(1, 2)


@dataclass(frozen=True)
class AttentionCase(GemmCase):
    """Only the pairs that a mask leaves count, and the backward counts as 2.5 forwards."""

    suite: str
    of: Heads
    backward: bool

    @property
    def label(self) -> tuple[str, str, Sequence[int]]:
        name = self.suite + " + backward" * self.backward
        return name, f"window {self.of.window}" if self.of.window else "", self.of[:5]

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32, device=self.device)

    @cached_property
    def options(self) -> dict[str, Any]:
        offsets = self._starts[1:] if self.suite == "packed" else None
        return {"causal": True, "window": self.of.window, "offsets": offsets}

    def _fa4(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        try:
            library = import_module("flash_attn.cute")
        except ImportError:
            raise NotImplementedError("flash-attn-4 is not installed") from None
        if self.suite == "packed":
            starts, longest = [self._starts] * 2, [max(LENGTHS)] * 2
            return library.flash_attn_varlen_func(q, k, v, None, *starts, *longest, causal=True)[0]
        window = (self.of.window - 1, 0) if self.of.window else (None, None)
        return library.flash_attn_func(q, k, v, causal=True, window_size=window)[0]

    def run(self, attend: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        """Gives the result, and with `backward` then the gradients."""
        with patch.dict(
            "os.environ", {"RIDGELINE_PORTABLE": "1"} if self.suite == "portable" else {}
        ):
            if not self.backward:
                return [attend(*inputs[:3])]
            out = attend(*(leaves := [x.detach().requires_grad_() for x in inputs[:3]]))
            return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]

    @property
    def contenders(self) -> dict[str, Callable[..., Any]]:
        peers: dict[str, Any] = {name: partial(_of_pytorch, x) for name, x in _BACK_ENDS.items()}
        if self.suite == "portable" or self.device.type == "cpu":
            peers = {"flash": peers["flash"]}
        else:
            peers = {"cudnn": peers["cudnn"]} if self.suite == "latent" else peers
            peers = ({} if self.suite in ("packed", "windowed") else peers) | {"fa4": self._fa4}
        every = {OURS: partial(ops.attention, **self.options), **peers}
        return {name: partial(self.run, attend) for name, attend in every.items()}

    def configs(self, gpu: Any) -> list[Any]:
        raise ArgumentValueError("--sweep: attention has benchmarks/sweep_attention.py for that")

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Of q, k, v and the result."""
        batch, keys, heads, key_heads, width, _, value_width = self.of
        leading = (batch,) * (self.suite != "packed")
        q, k = (
            (*leading, 1 if self.suite == "one query" else keys, heads),
            (*leading, keys, key_heads),
        )
        return [(*q, width), (*k, width), (*k, value_width or width), (*q, value_width or width)]

    @property
    def flops(self) -> int:
        batch, keys, heads, _, width, window, value_width = self.of
        lengths = LENGTHS if self.suite == "packed" else [keys] * batch
        widest = (min(window or n, n) for n in lengths)
        pairs = sum(w * n - w * (w - 1) // 2 for n, w in zip(lengths, widest, strict=True))
        pairs = batch * keys if self.suite == "one query" else pairs
        return (7 if self.backward else 2) * pairs * heads * (width + (value_width or width))

    @property
    def bytes_moved(self) -> int:
        return sum(map(math.prod, self._shapes)) * self.dtype.itemsize * (1 + 2 * self.backward)

    @property
    def bytes_read(self) -> int:
        return sum(map(math.prod, self._shapes[:3])) * self.dtype.itemsize

    def inputs(self, scales: tuple[float, float] = (1, 1)) -> list[Tensor]:
        """q, k, v and the result's gradient."""
        return [torch.randn(x, dtype=self.dtype, device=self.device) for x in self._shapes]

    def verify(self, function: Callable[..., Any], rounds_between: bool = False) -> None:
        """Float64 is too slow for all: it checks the last key head's group, in the last item."""
        forget_plans()  # which were made for another kind of main loop, perhaps
        inputs = self.inputs()
        for result in function(*inputs):
            result.fill_(math.nan)  # the next call is likely to get this memory
        results = function(*inputs)
        if not all(x.isfinite().all() for x in results):
            raise AccuracyError(f"{self}: a result is not finite")

        def last(x: Tensor) -> Tensor:
            x = x if self.suite == "packed" else x[-1:]
            return x[..., -x.shape[-2] // self.of.key_heads :, :]

        *arrays, dy = map(last, inputs)
        out, _, *gradients = references.attention(
            *arrays, dy=dy if self.backward else None, **self.options
        )
        for result, reference in zip(results, (out, *gradients), strict=False):
            check_close(last(result), reference, str(self), rounds_between=rounds_between)


def attention_cases(
    shapes: Sequence[Heads], backward: bool, dtype: torch.dtype, device: torch.device
) -> list[GemmCase]:
    """Dense cases of those shapes, or with none, every suite."""
    return [
        AttentionCase("gemm", (0, 0, 0), "nt", dtype, device, suite, heads, has_backward)
        for suite, members in ({"dense": shapes} if shapes else SUITES).items()
        for has_backward in (False, True)[: 1 + (backward and suite != "one query")]
        for heads in members
    ]
