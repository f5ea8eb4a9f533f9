"""What lies between an expert's two projections, and its derivative, as epilogues."""

from functools import lru_cache
from typing import Any, NamedTuple

from ...arrays.plan import Array, Plan
from ...fusion import functions
from ...fusion.graph import Graph
from ...fusion.tracing import graph_of

ACTIVATIONS = {
    "silu": functions.silu,
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
    "relu": functions.relu,
}


class Gate(NamedTuple):
    """The options of `moe` that have these names. Its numbers are compiled in."""

    activation: str = "silu"
    interleaved: bool = False
    limit: float | None = None
    gate_scale: float = 1.0
    up_offset: float = 0.0

    def columns(self, inner: int) -> tuple[slice, slice]:
        """Those of the gate and of the other half."""
        if self.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(inner), slice(inner, None)

    def halves(self, plan: Plan, x: Array, *leading: slice | None) -> list[Array]:
        """Along axis 1, which `leading` may put further axes before."""
        return [plan.view(x, slice(None), *leading, own) for own in self.columns(x.shape[1] // 2)]

    def factors(self, gate: Any, up: Any) -> tuple[Any, Any, Any]:
        """The two whose product is the result, and the activation's argument.

        It takes an epilogue's values, or arrays.
        """
        if self.limit is not None:
            gate = functions.clamp(gate, max=self.limit)
            up = functions.clamp(up, -self.limit, self.limit)
        up = up + self.up_offset if self.up_offset else up
        if self.gate_scale == 1:
            return ACTIVATIONS[self.activation](gate), up, gate
        gate = gate * self.gate_scale
        return ACTIVATIONS[self.activation](gate) * (1 / self.gate_scale), up, gate


@lru_cache(maxsize=64)
def forward_graph(gate: Gate, accumulators: int, has_bias: bool, saves: bool) -> Graph:
    """From the halves, which are sums or else inputs, to the result; and with `saves`, to them."""

    def function(first: Any, second: Any, *biases: Any) -> list[Any]:
        halves = [first + biases[0], second + biases[1]] if biases else [first, second]
        activated, up, _ = gate.factors(*halves)
        return [activated * up, *halves * saves]

    inputs = ["gate", "up"][accumulators:] + ["gate_bias", "up_bias"] * has_bias
    return graph_of(function, accumulators, inputs)


@lru_cache(maxsize=64)
def backward_graph(gate: Gate, wanted: tuple[bool, ...]) -> Graph:
    """The sums are the gradient of the result, before the rows' shares.

    `wanted` picks among the gradients of the two halves, the result times its share, and the
    share's gradient. That is a sum over the inner width, so no expert's output has to be kept.
    """

    def function(sums: Any, first: Any, second: Any, share: Any) -> list[Any]:
        activated, up, argument = gate.factors(first, second)
        result, dresult = activated * up, sums * share
        if gate.activation == "relu":
            dfirst = functions.where(argument <= 0, 0, dresult * up)
        else:
            dfirst = dresult * up * sums.tape.apply(f"{gate.activation}_derivative", argument)
        dsecond = dresult * activated
        if gate.limit is not None:
            dfirst = functions.where(first > gate.limit, 0, dfirst)
            dsecond = functions.where(abs(second) > gate.limit, 0, dsecond)
        results = [
            x for x, flag in zip((dfirst, dsecond, result * share), wanted, strict=False) if flag
        ]
        return [*results, (sums * result).sum(-1, True)] if wanted[3] else results

    return graph_of(function, 1, ["gate", "up", "share"])
