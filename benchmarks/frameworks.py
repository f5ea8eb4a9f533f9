"""The time of a call, for the same ops on each framework's arrays.

device  all that the GPU does for one call on large arrays, by the profiler
queued  the wall clock over a queue of such calls, so with the gaps between them
host    the time to issue a call on small arrays

JAX runs under `jit`. A framework that is not installed is left out. It stops if a framework's
result differs from PyTorch's, or if the GPU does anything else for it, such as a copy.
"""

import os
import sys
from collections import Counter
from functools import partial
from importlib.util import find_spec

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import ridgeline as rl
from ridgeline.bench import timing

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GPU = torch.device("cuda")
ROUNDS, PROFILED_CALLS, LARGE_CALLS, SMALL_CALLS = 15, 10, 30, 200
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


def gpu_work(call, wait):
    """The name and the seconds of each kernel and copy. The profiler sees the whole process."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_CALLS):
            wait(call())
            torch.cuda.synchronize()  # or a kernel would start early, and count its wait
    on_gpu = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return [(event.name, event.device_time / 1e6) for event in on_gpu]


def device_clock(call, wait):
    return lambda: sum(seconds for _, seconds in gpu_work(call, wait)) / PROFILED_CALLS


def queue_clock(call, wait):
    return timing.wall_clock([*[call] * (LARGE_CALLS - 1), lambda: wait(call())], GPU)


def host_clock(call, _):
    return timing.host_clock(call, GPU, SMALL_CALLS)


def calls_of(op, shapes):
    """For each framework, a call on the same memory and what waits for its result."""
    tensors = [torch.randn(shape, device=GPU, dtype=torch.bfloat16) for shape in shapes]
    expected, calls = op(*tensors), {}
    for name, (take, prepare, wait) in frameworks().items():
        call = partial(prepare(op), *map(take, tensors))
        if not torch.equal(torch.from_dlpack(wait(call())), expected):
            sys.exit(f"{op.__name__} on {name} arrays differs from its result on tensors")
        calls[name] = call, wait
    return calls


def check_same_work(op, calls):
    work = {name: Counter(what for what, _ in gpu_work(*call)) for name, call in calls.items()}
    for name, done in work.items():
        if not done or done != work["torch"]:
            sys.exit(f"{op.__name__} on {name} arrays ran {done}, and on tensors {work['torch']}")


def microseconds(calls, clock):
    samples = timing.take_turns({name: clock(*call) for name, call in calls.items()}, ROUNDS)
    return {name: timing.estimate(times).median * 1e6 for name, times in samples.items()}


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    large = {op: calls_of(op, shapes) for op, (shapes, _) in OPS.items()}
    # A process that has been profiled launches more slowly, so these go first.
    host = {op: microseconds(calls_of(op, shapes), host_clock) for op, (_, shapes) in OPS.items()}
    queued = {op: microseconds(calls, queue_clock) for op, calls in large.items()}
    print(f"{torch.cuda.get_device_name()}, bfloat16; microseconds a call, and the ratio to torch")
    print(f"{'op':10}{'arrays':8}{'device':>9}{'queued':>18}{'host':>18}")
    for op, calls in large.items():
        columns = microseconds(calls, device_clock), queued[op], host[op]
        for name in calls:
            cells = (f"{times[name]:9.1f}{times[name] / times['torch']:8.3f}x" for times in columns)
            print(f"{op.__name__:10}{name:8}{''.join(cells)}")
    for op, calls in large.items():
        check_same_work(op, calls)


if __name__ == "__main__":
    main()
