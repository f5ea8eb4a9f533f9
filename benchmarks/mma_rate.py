"""Times the portable GEMM beside a loop of nothing but mma.sync, which is its limit on any GPU.

python benchmarks/mma_rate.py
"""

import os
import statistics
from functools import partial
from pathlib import Path

import torch

import ridgeline as rl
from ridgeline.bench.timing import event_clock, take_turns
from ridgeline.spec import Tensor, Var

SIZES = (4096, 8192)
BLOCK, SLABS, BLOCKS_OF_8, ROUNDS = 256, 4, 8, 1024  # a warp has 64 x 64 sums, as in the GEMM

_blocks = Var("blocks", "int64")
bare_loop = rl.Kernel(
    "bare_loop",
    [
        Tensor("operands", [_blocks, BLOCK, 8 * SLABS + 4 * BLOCKS_OF_8], "bfloat16"),
        Tensor("totals", [_blocks, BLOCK], "float32", access="write"),
    ],
    cuda=rl.Cuda(Path(__file__).with_suffix(".cuh"), grid=_blocks, block=BLOCK),
    constants={"SLABS": SLABS, "BLOCKS_OF_8": BLOCKS_OF_8, "ROUNDS": ROUNDS},
)


def measure(size: int) -> None:
    """Both multiply random numbers, since the power that they draw sets the clock."""
    blocks = torch.cuda.get_device_properties().multi_processor_count
    draw = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    operands, (a, b) = draw(blocks, BLOCK, 8 * SLABS + 4 * BLOCKS_OF_8), draw(2, size, size)
    torch.testing.assert_close(rl.linear(a, b), a @ b.T, rtol=0.02, atol=0.02 * size**0.5)
    operations = {
        "bare loop": 2 * blocks * BLOCK // 32 * SLABS * BLOCKS_OF_8 * 16 * 8 * 16 * ROUNDS,
        "portable GEMM": 2 * size**3,
    }
    calls = partial(bare_loop, operands), partial(rl.linear, a, b)
    clocks = {
        name: event_clock([call] * -(-(2**41) // count))
        for (name, count), call in zip(operations.items(), calls, strict=True)
    }
    bare, ours = (
        operations[name] / statistics.median(times) / 1e12
        for name, times in take_turns(clocks, 7).items()
    )
    print(f"{size} cubed: {ours:.0f} TFLOP/s, {ours / bare:.2f} of the bare loop's {bare:.0f}")


if __name__ == "__main__":
    os.environ["RIDGELINE_PORTABLE"] = "1"
    for size in SIZES:
        measure(size)
