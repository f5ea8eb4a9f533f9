"""Linear layers on a few tokens, with what comes before and after them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...blocks.activations import named
from . import heuristics
from .heuristics import THREADS, ceil_div
from .launching import dense, floats, gpu_of, has_kernels, launch
from .rows import Rows, normalize, normalize_parts

ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu")  # as project.cuh numbers them
MOST_LAYERS = 3
_NEVER = 2**31 - 1  # the first row of an adapter that is not there
_REDUCED_TOKENS = 4


class Layer(NamedTuple):
    """x @ weight.T + bias + scale * x @ a.T @ b.T"""

    weight: Any
    bias: Any = None
    a: Any = None
    b: Any = None
    scale: float = 1.0

    def formula(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        if self.a is not None:
            y = (y + x.to(self.a.dtype) @ self.a.T @ self.b.T * self.scale).to(y.dtype)
        return y

    def halves(self) -> list["Layer"]:
        parts = [[None] * 2 if x is None else x.chunk(2) for x in (self.weight, self.bias, self.b)]
        return [self._replace(weight=w, bias=c, b=b) for w, c, b in zip(*parts, strict=True)]


class Ending(NamedTuple):
    """y = scale * activation(x), times the second layer's result if gated; then cap * tanh(y).

    A gated layer that is alone has both halves.
    """

    activation: str | None = None
    is_gated: bool = False
    scale: float = 1.0
    cap: float = 0.0  # for no tanh

    def formula(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        x = named(self.activation).forward(x) if self.activation else x
        x = x if self.scale == 1 else x * self.scale
        x = x if up is None else x * up
        return self.cap * x.tanh() if self.cap else x


def _reduced(x: Tensor, layers: Sequence[Layer]) -> list[Tensor | None]:
    """Each adapter's first product."""
    ranks = [0 if layer.a is None else len(layer.a) for layer in layers]
    found = [x.new_empty(len(x), rank, dtype=torch.float32) if rank else None for rank in ranks]
    if rows := sum(ranks):
        listed = zip(layers, ranks, accumulate([0, *ranks]), found, strict=False)
        adapters = [(floats(y.a), rank, first, float(y.scale), to) for y, rank, first, to in listed]
        adapters += [(floats(None), 0, _NEVER, 0, None)] * (MOST_LAYERS - len(layers))
        constants = {"THREADS": THREADS, "TOKENS": min(len(x), _REDUCED_TOKENS)}
        blocks = rows * ceil_div(len(x), constants["TOKENS"])
        launch("reduce", x, blocks, constants, x, *x.shape, rows, adapters)
    return found


class Choices(NamedTuple):
    """The layers are those of the first expert. project.cuh says what is done with these."""

    ids: Tensor  # (tokens, count)
    shares: Tensor
    stride: int  # from one expert's weight to the next
    are_summed: bool = False

    @property
    def result_rows(self) -> int:
        return len(self.ids) if self.are_summed else self.ids.numel()


def launch_product(
    x: Tensor,
    layers: Sequence[Layer],
    ending: Ending,
    rows: Rows | None = None,
    may_split: bool = False,
    choices: Choices | None = None,
) -> list[Any]:
    """Each result as (parts, tokens, outputs), and then the total."""
    x = dense(x).view(-1, x.shape[-1])
    (tokens, width), outputs = x.shape, [len(layer.weight) for layer in layers]
    gpu: Any = gpu_of(x)
    tokens, repeats = (tokens, 1) if choices is None else (1, choices.result_rows)
    config = heuristics.product(gpu, tokens, width, sum(outputs), rows is not None, may_split)
    dtype = x.dtype if config.parts == 1 else torch.float32
    own = outputs[:1] if ending.is_gated else outputs
    results = [x.new_empty(config.parts, tokens * repeats, count, dtype=dtype) for count in own]
    *starts, tiles = accumulate([0, *(ceil_div(n, config.rows >> ending.is_gated) for n in own)])
    places = [*zip(starts, results, strict=True), (0, None)]  # the last is an up projection's
    table = []
    for layer, place, reduced in zip(layers, places, _reduced(x, layers), strict=False):
        adapter = 0 if reduced is None else len(layer.a), reduced, floats(layer.b)
        table.append((*layer[:2], layer.weight.stride(0), len(layer.weight), place, adapter))
    constants = {
        "THREADS": THREADS,
        "TOKENS": config.tokens,
        "ROW_WARPS": config.row_warps,
        "SLICE": config.slice,
        "STAGES": config.stages,
        "PARTS": config.parts,
        "BLOCKS_PER_SM": config.blocks_per_sm,
        "SHARED_BYTES": config.shared_bytes(width),
        "CHOICES": choices.ids.shape[1] if choices else 0,
        "SUMS_CHOICES": bool(choices and choices.are_summed),
        "TILES": tiles if choices else 1,
        "LAYERS": len(layers),
        "HAS_BIAS": any(layer.bias is not None for layer in layers),
        "HAS_ADAPTER": any(layer.a is not None for layer in layers),
        "ACTIVATION_KIND": ACTIVATIONS.index(ending.activation),
        "IS_GATED": ending.is_gated,
        "HAS_CAP": bool(ending.cap),
        "IS_RESIDENT": rows is not None,
        **(rows or Rows()).constants(width),
    }
    (fields, total), jobs = (rows or Rows()).fields(x[:tokens]), tiles * config.parts * repeats
    blocks = config.blocks(jobs)
    numbers = *map(float, ending[2:]), (choices or (None,) * 3)[:3]
    launch("project", x, blocks, constants, fields, jobs, numbers, table)
    return [*results, total]


def project(x: Tensor, layers: Sequence[Any], ending: Any = (), rows: Any = None) -> list[Any]:
    """Each layer's result, or with a gate their one; and then the total of `rows`.

    Args:
        x: (..., inputs).
        layers: Up to three, with the fields of a `Layer`. An adapter rules out `rows`.
        ending: The fields of an `Ending`.
        rows: The fields of the `Rows` that `x` goes through first, or None.
    """
    layers, ending, rows = [Layer(*y) for y in layers], Ending(*ending), rows and Rows(*rows)
    layers = layers[0].halves() if ending.is_gated and len(layers) == 1 else layers
    if has_kernels(x):
        return launch_product(x, layers, ending, rows)
    x, total = rows.formula(x) if rows else (x, None)
    ys = [layer.formula(x) for layer in layers]
    return [*([ending.formula(*ys)] if ending.is_gated else map(ending.formula, ys)), total]


def project_and_normalize(x: Tensor, layer: Any, scale: float, rows: Any) -> tuple[Any, Any]:
    """`normalize` of a layer's scaled result. That adds up parts, so K can be split for free."""
    if not has_kernels(x):
        return normalize(Ending(scale=scale).formula(Layer(*layer).formula(x)), rows)
    parts, _ = launch_product(x, [Layer(*layer)], Ending(scale=scale), may_split=True)
    return normalize_parts(parts, x.dtype, Rows(*rows))
