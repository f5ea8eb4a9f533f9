"""The cases of `ridgeline bench moe`: whole layers of experts, with the routing given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..accuracy import experts as references
from ..errors import ArgumentValueError
from .gemm_cases import GemmCase
from .suites import OURS


class Mixture(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    experts: int
    k: int
    routing: str = "even"  # or "uneven", or "collapsed": all tokens choose the same k
    is_gpt_oss: bool = False


_QWEN = Mixture(8192, 2048, 768, 128, 8)
MIXTURES = (
    *(_QWEN._replace(routing=x) for x in ("even", "uneven", "collapsed")),
    *(_QWEN._replace(tokens=32768, routing=x) for x in ("even", "uneven")),
    Mixture(4096, 2880, 2880, 32, 4, is_gpt_oss=True),
    Mixture(8192, 4096, 14336, 8, 2),
)
CPU_MIXTURE = Mixture(256, 128, 64, 8, 2)
_GPT_OSS = {"interleaved": True, "limit": 7.0, "gate_scale": 1.702, "up_offset": 1.0}
# How far the experts' popularity spreads, beside that of a token's own scores.
_SPREADS = {"even": 0, "uneven": 0.6, "collapsed": 1e4}


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise NotImplementedError(f"{name.partition('.')[0]} is not installed") from None


def _swiglu(halves: Tensor) -> Tensor:
    gate, up = halves.chunk(2, -1)
    return functional.silu(gate) * up


def _grouped_mm(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, **given: Any) -> Any:
    first, second = given["gate_up_weight"], given["down_weight"]
    layer = SimpleNamespace(num_experts=len(first), has_gate=True, _apply_gate=_swiglu)
    layer.has_bias = layer.is_transposed = "limit" in given
    if layer.has_bias:
        kind = _imported("transformers.models.gpt_oss.modeling_gpt_oss").GptOssExperts
        settings = SimpleNamespace(limit=given["limit"], alpha=given["gate_scale"])
        layer._apply_gate, first, second = partial(kind._apply_gate, settings), first.mT, second.mT
        layer.gate_up_proj_bias, layer.down_proj_bias = given["gate_up_bias"], given["down_bias"]
    layer.gate_up_proj, layer.down_proj = first, second
    run = _imported("transformers.integrations.moe").grouped_mm_experts_forward
    return run(layer, x, expert_ids, expert_weights)


def _liger(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, **given: Any) -> Any:
    if "limit" in given:
        raise NotImplementedError("it has no biases and no clamp")
    function = _imported("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    weights = given["gate_up_weight"], given["down_weight"]
    return function.apply(x, *weights, expert_ids.int(), expert_weights)


@dataclass(frozen=True)
class MixtureCase(GemmCase):
    """The backward counts as two forwards."""

    of: Mixture
    backward: bool

    is_captured: ClassVar[bool] = False  # Liger waits for the GPU

    @property
    def label(self) -> tuple[str, str, Sequence[int]]:
        name = "gpt-oss" if self.of.is_gpt_oss else "moe"
        return name + " + backward" * self.backward, self.of.routing, self.of[:5]

    def run(self, function: Callable[..., Tensor], arguments: Any, dy: Tensor) -> list[Tensor]:
        """Gives the result, and with `backward` then the gradients."""
        if self.backward:
            return references.results(function, arguments, dy)
        return [function(**arguments)]

    @property
    def contenders(self) -> dict[str, Callable[..., Any]]:
        every: dict[str, Any] = {OURS: ops.moe, "grouped_mm": _grouped_mm}
        every |= {"liger": _liger} if self.device.type == "cuda" else {}
        return {name: partial(self.run, function) for name, function in every.items()}

    def configs(self, gpu: Any) -> list[Any]:
        raise ArgumentValueError("--sweep: moe has no config of its own; sweep grouped_gemm")

    @property
    def flops(self) -> int:
        tokens, hidden, inner, _, k = self.of[:5]
        return (18 if self.backward else 6) * tokens * k * inner * hidden

    @property
    def bytes_read(self) -> int:
        tokens, hidden, inner, experts, k = self.of[:5]
        used = k if self.of.routing == "collapsed" else min(experts, tokens * k)
        return (tokens + 3 * used * inner) * hidden * self.dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        results = self.of.tokens * self.of.hidden * self.dtype.itemsize
        return (self.bytes_read + results) * (3 if self.backward else 1)

    def inputs(self, scales: tuple[float, float] = (1, 1)) -> list[Any]:
        """The arguments by name, and the result's gradient."""
        tokens, hidden, inner, experts, k, routing, is_gpt_oss = self.of
        normal = partial(torch.randn, dtype=self.dtype, device=self.device)

        def weight(outputs: int, inputs: int) -> Tensor:
            found = normal(experts, outputs, inputs).mul_(inputs**-0.5)
            return found.view(experts, inputs, outputs).mT if is_gpt_oss else found

        popularity = torch.randn(experts, generator=torch.Generator().manual_seed(0))
        scores = normal(tokens, experts).float()
        ids = (scores + _SPREADS[routing] * popularity.to(self.device)).topk(k).indices
        arguments: dict[str, Any] = {
            "x": normal(tokens, hidden),
            "gate_up_weight": weight(2 * inner, hidden),
            "down_weight": weight(hidden, inner),
            "expert_ids": ids,
            "expert_weights": scores.gather(1, ids).softmax(1).to(self.dtype),
        }
        if is_gpt_oss:
            arguments |= _GPT_OSS | {"gate_up_bias": normal(experts, 2 * inner)}
            arguments |= {"down_bias": normal(experts, hidden)}
        return [arguments, normal(tokens, hidden)]

    def verify(self, function: Callable[..., Any], rounds_between: bool = False) -> None:
        arguments, dy = self.inputs()
        found = function(arguments, dy)
        # transformers adds up the biases' gradients in 16 bits, so a peer's are not checked.
        found = found[:5] if rounds_between else found
        references.check(found, arguments, dy if self.backward else None)


def mixture_cases(
    mixtures: Sequence[Mixture], backward: bool, dtype: torch.dtype, device: torch.device
) -> list[GemmCase]:
    for mixture in mixtures:
        if mixture.k > mixture.experts:
            raise ArgumentValueError(f"--shape: expected a K of at most EXPERTS, got {mixture.k}")
    return [
        MixtureCase("gemm", (0, 0, 0), "nt", dtype, device, mixture, has_backward)
        for has_backward in (False, True)[: 1 + backward]
        for mixture in mixtures
    ]
