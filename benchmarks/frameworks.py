"""Device time and host time a call, for the same ops on each framework's arrays.

Device time is taken on arrays so large that the GPU is the bottleneck, and host time on small ones.
JAX runs under `jit`. A framework that is not installed is left out.
"""

import os
import sys
from functools import partial
from importlib.util import find_spec

import torch

import ridgeline as rl
from ridgeline.bench import timing

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GPU = torch.device("cuda")
ROUNDS, LARGE_CALLS, SMALL_CALLS = 15, 30, 200
# The shapes of each op's large arrays, and of its small ones.
OPS = {
    rl.rms_norm: ([(65536, 4096), (4096,)], [(8, 4096), (4096,)]),
    rl.softmax: ([(65536, 4096)], [(8, 4096)]),
    rl.gemm: ([(8192, 4096), (4096, 4096)], [(128, 128), (128, 128)]),
}


def frameworks():
    """For each: what takes over a tensor, what prepares an op, and what waits for a result."""

    def same(value):
        return value

    found = {"torch": (same, same, same), "raw": (rl.DeviceArray.wrap, same, same)}
    if find_spec("cupy"):
        import cupy

        found["CuPy"] = cupy.from_dlpack, same, same
    if find_spec("jax") and find_spec("jax_tvm_ffi"):
        import jax

        if jax.default_backend() == "gpu":
            found["JAX"] = jax.numpy.from_dlpack, jax.jit, jax.block_until_ready
    return found


def device_clock(call, wait):
    """By the wall clock, which is the only one that sees every framework's stream."""
    return timing.wall_clock([*[call] * (LARGE_CALLS - 1), lambda: wait(call())], GPU)


def host_clock(call, _):
    return timing.host_clock(call, GPU, SMALL_CALLS)


def microseconds(op, shapes, clock):
    tensors = [torch.randn(shape, device=GPU, dtype=torch.bfloat16) for shape in shapes]
    expected, samplers = op(*tensors), {}
    for name, (take, prepare, wait) in frameworks().items():
        call = partial(prepare(op), *map(take, tensors))
        if not torch.equal(torch.from_dlpack(wait(call())), expected):
            sys.exit(f"{op.__name__} on {name} arrays differs from its result on tensors")
        samplers[name] = clock(call, wait)
    samples = timing.take_turns(samplers, ROUNDS)
    return {name: timing.estimate(times).median * 1e6 for name, times in samples.items()}


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    print(f"{torch.cuda.get_device_name()}, bfloat16; microseconds a call, and the ratio to torch")
    print(f"{'op':10}{'arrays':8}{'device':>9}{'':8}{'host':>9}")
    for op, (large, small) in OPS.items():
        columns = microseconds(op, large, device_clock), microseconds(op, small, host_clock)
        for name in columns[0]:
            cells = (f"{times[name]:9.1f}{times[name] / times['torch']:7.2f}x" for times in columns)
            print(f"{op.__name__:10}{name:8}{''.join(cells)}")


if __name__ == "__main__":
    main()
