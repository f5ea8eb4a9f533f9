"""The operands of float8 GEMMs, each from one pass over its source.

A scale is a power of two, and serves one tile of 128 x 128, or one row of a tile. So no pass has to
find a tensor's largest value first, and no scale is carried over from an earlier step. Hopper needs
K contiguous, so a matrix that is summed over its rows is also written transposed, or "turned".

| Mode | Sources | What is cast | `lying` has a scale | `turned` is |
|---|---|---|---|---|
| ACTIVATIONS | Up to three | Those, side by side | For each row | e4m3 |
| GRADIENTS | Up to three | Those, side by side | For each row | e5m2 |
| WEIGHTS | Up to three | Those, one below the other | For each tile | e4m3 |
| GATED | gate beside up | `activation(gate) * up` | For each row | None |
| GATED_GRADIENTS | That, and the product's gradient | The first's gradient | For each row | e5m2 |

`lying` is e4m3. `turned` has a scale for each tile, and zeros up to a whole tile. In a gradient it
has e5m2's range, since tokens differ widely in those. With it, the last mode also gives `product`:
the gated product, turned, in e4m3. Each array of scales has a row for each tile of the source's
columns.

A token whose input is all zeros, as padding may be, adds nothing to a weight's gradient. But each
norm multiplies its own by 1 / sqrt(eps), past any range. So to turn GRADIENTS takes `input_scales`,
the scales of the input's `lying`, and leaves such tokens out.
"""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from ....arrays.library import library_of
from ....arrays.plan import Extents, Layout, Plan
from ....arrays.routine import CPU_PLAN, Routine
from ....errors import ArgumentValueError
from ....kernel import Cuda, Kernel
from ....spec import DType, Shape, Tensor, Var, ceil_div
from ....spec.interface import Struct
from ...operands import FLOATS, check_array
from ..planning.scales import BLOCK, blocks
from ..planning.signature import DEVICE_FOLDER, HALVES
from ..planning.thin import dense

ACTIVATIONS, GRADIENTS, WEIGHTS, GATED, GATED_GRADIENTS = range(5)
GATES = ("silu", "gelu", "gelu_tanh")  # in the order of activations.h

_NAME, _E4M3, _E5M2 = "quantize", "float8_e4m3fn", "float8_e5m2"
_TOPS = {_E4M3: 8, _E5M2: 15}  # the largest value is 1.75 * 2**top


class _Call(NamedTuple):
    mode: int
    activation: str | None
    lies: bool
    turns: bool
    input_scales: Any
    first: Any
    second: Any
    third: Any
    lying: Any
    lying_scales: Any
    turned: Any
    turned_scales: Any
    product: Any
    product_scales: Any

    @property
    def sources(self) -> list[Any]:
        return [x for x in self[5:8] if x is not None]

    @property
    def extents(self) -> tuple[int, int]:
        """The rows and the columns that the kernel's tiles cover."""
        rows, columns = self.first.shape
        if self.mode == WEIGHTS:
            return sum(x.shape[0] for x in self.sources), columns
        return rows, columns // 2 if self.mode >= GATED else sum(x.shape[1] for x in self.sources)


def _dtypes(mode: int, lies: bool, turns: bool) -> dict[str, str | None]:
    """Of each cast, or None if it is not made."""
    turned = _E5M2 if mode in (GRADIENTS, GATED_GRADIENTS) else _E4M3
    return {
        "lying": _E4M3 if lies else None,
        "turned": turned if turns else None,
        "product": _E4M3 if turns and mode == GATED_GRADIENTS else None,
    }


@cache
def quantize_kernel(mode: int, activation: str | None, lies: bool, turns: bool) -> Kernel:
    sizes = rows, across, *_ = [
        Var(x, "int64") for x in ("rows", "across", "end0", "end1", "inputs")
    ]

    def array(name: str, dtype: Any, **more: Any) -> Tensor:
        shape = [Var(f"{name}{axis}", "int64") for axis in range(2)]
        return Tensor(name, shape, dtype, data_alignment=16, **more)

    source = DType("S", HALVES if mode >= GATED else FLOATS)
    arrays: list[Tensor | None] = [array(name, source) for name in _Call._fields[5:8]]
    arrays.append(array("input_scales", "float32") if mode == GRADIENTS and turns else None)
    for name, cast in _dtypes(mode, lies, turns).items():
        for suffix, dtype in (("", cast), ("_scales", "float32")):
            arrays.append(array(name + suffix, dtype, access="write") if cast else None)
    grid, gate = ceil_div(rows, BLOCK) * across, GATES.index(activation or GATES[0])
    shared = BLOCK * BLOCK + 32 + 4096 * (16 if mode == GATED_GRADIENTS else 1)
    constants = {"MODE": mode, "ACTIVATION": gate, "LIES": lies, "TURNS": turns}
    source_file = DEVICE_FOLDER / "quantize.cuh"
    return Kernel(
        _NAME,
        [Shape("sizes", sizes), *filter(None, arrays)],
        [Struct("params", "Params", (*arrays, *sizes))],
        cuda=Cuda(source_file, grid=grid, block=256, shared_memory=shared, pdl=True),
        constants=constants | {"SHARED_BYTES": shared},
    )


def _outputs(call: _Call) -> dict[str, Layout]:
    (rows, columns), is_weights = call.extents, call.mode == WEIGHTS
    for name, x in zip(_Call._fields[5:], call.sources, strict=False):
        shape = (x.shape[0], columns) if is_weights else (rows, x.shape[1])
        shape = (rows, columns * (2 if name == "first" else 1)) if call.mode >= GATED else shape
        check_array(_NAME, name, x, shape, [call.first.dtype])
        check_array(_NAME, name, x, dtypes=HALVES if call.mode >= GATED else FLOATS)
        if columns % BLOCK or shape[0 if is_weights else 1] % BLOCK:
            raise ArgumentValueError(
                f"{_NAME}: {name}.shape: expected widths in multiples of {BLOCK}, got {list(shape)}"
            )
    if call.mode == GRADIENTS and call.turns:
        check_array(_NAME, "input_scales", call.input_scales, dtypes=["float32"])
        check_array(_NAME, "input_scales", call.input_scales, (call.input_scales.shape[0], rows))
    layouts: dict[str, Layout] = {}
    for name, dtype in _dtypes(call.mode, call.lies, call.turns).items():
        width = 2 * columns if call.mode == GATED_GRADIENTS and name != "product" else columns
        if dtype:
            shape = (rows, width) if name == "lying" else (width, blocks(rows) * BLOCK)
            scales = width // BLOCK, rows if name == "lying" and not is_weights else blocks(rows)
            layouts |= {name: Layout(shape, dtype), f"{name}_scales": Layout(scales, "float32")}
    return layouts


def _cast(torch: Any, x: Any, sharers: int, dtype: str) -> tuple[Any, Any]:
    """With a scale for each tile of so many rows."""
    tiles = x.float().reshape(-1, sharers, x.shape[1] // BLOCK, BLOCK)
    largest = tiles.abs().nan_to_num(0, torch.inf).amax((1, 3), keepdim=True)
    top = _TOPS[dtype]
    exponent = ((largest.view(torch.int32) + 0x1FFFFF) >> 23).clamp(min=top + 1) - top
    scales = (exponent << 23).view(torch.float32)
    values = (tiles / scales).clamp(-1.75 * 2**top, 1.75 * 2**top).to(getattr(torch, dtype))
    return values.reshape(x.shape), scales.where(largest < torch.inf, largest)[:, 0, :, 0]


def _gated(torch: Any, activation: str, halves: Any, dy: Any = None) -> list[Any]:
    """The gradients of the halves if there is a `dy`, and then the product."""
    aten, (gate, up) = torch.ops.aten, halves.float().chunk(2, 1)
    options = {"approximate": "tanh"} if activation == "gelu_tanh" else {}
    name = activation.partition("_")[0]
    opened = getattr(aten, name)(gate, **options)
    if dy is None:
        return [opened * up]
    return [getattr(aten, f"{name}_backward")(dy * up, gate, **options), dy * opened, opened * up]


def _on_cpu(mode: int, activation: Any, lies: bool, turns: bool, *given: Any) -> list[Any]:
    input_scales, sources = given[0], [x for x in given[1:] if x is not None]
    torch = library_of(sources).module
    held = torch.float16 if sources[0].dtype is torch.float16 else torch.bfloat16
    parts = [x.to(held) for x in sources]
    parts = _gated(torch, activation, *parts) if mode >= GATED else parts
    product = parts.pop() if mode == GATED_GRADIENTS else None
    whole = torch.cat(parts, 0 if mode == WEIGHTS else 1)
    found: list[Any] = []
    for name, dtype in _dtypes(mode, lies, turns).items():
        if dtype is None:
            found += None, None
        elif name == "lying":
            values, scales = _cast(torch, whole.to(held), BLOCK if mode == WEIGHTS else 1, dtype)
            found += values.contiguous(), scales.T.contiguous()
        else:
            x: Any = product if name == "product" else whole
            if mode == GRADIENTS:
                x = x.where((input_scales > 2**-126).any(0)[:, None], 0)
            padded = torch.nn.functional.pad(x.to(held), (0, 0, 0, -len(x) % BLOCK))
            found += [y.T.contiguous() for y in _cast(torch, padded, BLOCK, dtype)]
    return found


def record_launch(plan: Plan, call: _Call) -> None:
    (rows, columns), sources = call.extents, [dense(plan, x) for x in call.sources]
    ends = [*accumulate(x.shape[call.mode != WEIGHTS] // BLOCK for x in sources)]
    scales = [dense(plan, call.input_scales)] if call.mode == GRADIENTS and call.turns else []
    inputs = scales[0].shape[0] if scales else 0
    sizes = Extents((rows, columns // BLOCK, *[*ends, ends[-1]][:2], inputs))
    kernel = quantize_kernel(*call[:4])
    kernel.code.record(plan, sizes, *(sources * 3)[:3], *scales, *filter(None, call[8:]))


def _record(plan: Plan, call: _Call) -> None:
    if plan.device.type == "cuda":
        record_launch(plan, call)
    else:
        plan.compute(_on_cpu, call[:8], *call[8:])


# It takes the fields of `_Call`, of PyTorch's tensors, with None for the six results.
quantize = Routine(
    _NAME, _Call, _outputs, _record, results=_Call._fields[8:], unkeyed=(), lead=5, formula=CPU_PLAN
)
