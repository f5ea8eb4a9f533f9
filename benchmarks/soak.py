"""Calls random ops from several threads and streams, and looks for faults of any kind.

python benchmarks/soak.py [--calls 100000] [--threads 4]

Every output lies between guard bands, which are checked after each call. A sample of the calls is
poisoned beforehand and compared with float64. It prints one JSON report, and exits with 1 on a
wrong result, a damaged guard band, an error, a hang or a growth of memory.
"""

import argparse
import ctypes
import faulthandler
import gc
import json
import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional, grad

import ridgeline as rl
from ridgeline.accuracy import Reference, attention, check_close, references

GUARD_BYTES, GUARD_VALUE, POISON = 4096, 0xA5, 0xFF
ALLOWED_GROWTH_MIB = {"host": 32, "device_tensors": 1, "device_outside_torch": 16}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Kernels follow the width, so there are few of those. Row counts are free.
WIDTHS = (64, 1000, 4099, 32768)
FACTORS = [
    *((dtype, {}) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
    *((torch.float32, {"precision": precision}) for precision in ("exact", "tf32", "3xtf32")),
    (torch.float8_e4m3fn, {"out_dtype": torch.bfloat16}),
    (torch.int8, {"out_dtype": torch.int32}),
]


class Case(NamedTuple):
    op: str
    args: tuple
    options: dict
    dtype: torch.dtype
    expected: Reference

    def __str__(self) -> str:
        shown = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.args]
        return f"{self.op}{shown}"


def row_case(op: str, rng: random.Random, device: str) -> Case:
    width, dtype = rng.choice(WIDTHS), rng.choice(FLOATS)
    rows = rng.randint(1, min(600, 2**19 // width))
    draw = partial(torch.randn, device=device, dtype=dtype)
    args = [draw(rows, width * (1 + op.endswith("_and_mul")))]
    if op.endswith("norm"):
        args.append(draw(width))
    elif op.endswith("glu"):
        args.append(draw(rows, width))
    elif op == "rotary":
        args += [draw(rows, width // 2), draw(rows, width // 2)]
    elif op == "cross_entropy":
        args.append(torch.randint(width, (rows,), device=device))
        dtype = torch.float32
    return Case(op, tuple(args), {}, dtype, getattr(references, op)(*args)[0])


def small_integers(device: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Their products add up exactly in every type and order, so one lost term shows."""
    return torch.randint(-2, 3, shape, device=device).float().to(dtype)


def product_case(op: str, rng: random.Random, device: str) -> Case:
    has_float8 = device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    dtype, options = rng.choice([x for x in FACTORS if has_float8 or x[0] != torch.float8_e4m3fn])
    m, n, k = rng.randint(1, 700), rng.choice((72, 512)), rng.choice((77, 256, 2048))
    a, b = small_integers(device, dtype, m, k), small_integers(device, dtype, n, k)
    expected = Reference(a.double() @ b.double().T)
    args = (a, b if op == "linear" else b.T.contiguous())
    return Case(op, args, options, options.get("out_dtype", dtype), expected)


def grouped_case(op: str, rng: random.Random, device: str) -> Case:
    dtype, counts = rng.choice(FLOATS[:2]), [rng.randint(0, 150) for _ in range(rng.randint(1, 7))]
    counts.append(1)
    n, k = rng.choice((72, 256)), rng.choice((64, 264))
    a = small_integers(device, dtype, sum(counts), k)
    b = small_integers(device, dtype, len(counts), k, n)
    parts = [x @ y for x, y in zip(a.double().split(counts), b.double(), strict=True)]
    offsets = torch.tensor(counts, device=device).cumsum(0).int()
    return Case(op, (a, b), {"offsets": offsets}, dtype, Reference(torch.cat(parts)))


def convolution_case(op: str, rng: random.Random, device: str) -> Case:
    channels, (taps, stride) = rng.choice((24, 64)), rng.choice(((1, 1), (3, 1), (3, 2)))

    def draw(*shape: int) -> torch.Tensor:
        values = small_integers(device, torch.bfloat16, *shape)
        return values.contiguous(memory_format=torch.channels_last)

    x = draw(rng.randint(1, 4), channels, rng.randint(4, 20), rng.randint(4, 20))
    weight, window = draw(64, channels, taps, taps), (stride, taps // 2)
    dy = draw(len(x), 64, *(-(-extent // stride) for extent in x.shape[2:]))
    stock, args = {
        "conv2d": (functional.conv2d, (x, weight, None, *window)),
        "conv2d_dgrad": (grad.conv2d_input, (tuple(x.shape), weight, dy, *window)),
        "conv2d_wgrad": (grad.conv2d_weight, (x, tuple(weight.shape), dy, *window)),
    }[op]
    # Rounded, since a library may convolve by a transform, which is not exact.
    expected = stock(*(x.double() if torch.is_tensor(x) else x for x in args)).round()
    return Case(op, args, {}, torch.bfloat16, Reference(expected))


def attention_case(op: str, rng: random.Random, device: str) -> Case:
    width, keys = rng.choice((64, 128)), rng.randint(1, 1500)
    tokens = rng.choice((1, min(keys, 300)))
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16)
    args = draw(2, tokens, 8, width), draw(2, keys, 2, width), draw(2, keys, 2, width)
    options = {
        "causal": rng.random() < 0.7,
        "key_end": torch.randint(keys + 1, (2,), device=device),
    }
    return Case(op, args, options, torch.bfloat16, attention.attention(*args, **options)[0])


def with_gradient(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, out, **options) -> None:
    """Attention takes no `out`. A gradient that is not finite spoils the result too."""
    with torch.enable_grad():
        result = rl.attention(
            *(leaves := [x.detach().requires_grad_() for x in (q, k, v)]), **options
        )
        gradients = torch.autograd.grad(result, leaves, q)
    out.copy_(result.detach() + 0 * sum(x.sum() for x in gradients))


ROW_OPS = (
    *("rms_norm", "layer_norm", "softmax", "log_softmax", "cross_entropy", "rotary"),
    *("swiglu", "geglu", "silu_and_mul", "gelu_and_mul"),
)
MAKERS = {
    **dict.fromkeys(ROW_OPS, row_case),
    **dict.fromkeys(("gemm", "linear"), product_case),
    "grouped_gemm": grouped_case,
    "attention": attention_case,
    **dict.fromkeys(("conv2d", "conv2d_dgrad", "conv2d_wgrad"), convolution_case),
}


def call_between_guards(case: Case, poisons: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and whether a guard band was written. Neither waits for the device."""
    shape, device = case.expected.value.shape, case.expected.value.device
    size = math.prod(shape) * case.dtype.itemsize
    memory = torch.full((size + 2 * GUARD_BYTES,), GUARD_VALUE, dtype=torch.uint8, device=device)
    inside = memory[GUARD_BYTES:-GUARD_BYTES]
    out = (inside.fill_(POISON) if poisons else inside).view(case.dtype)
    if case.op.startswith("conv"):
        out = out.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
    else:
        out = out.view(shape)
    op = with_gradient if case.op == "attention" else getattr(rl, case.op)
    op(*case.args, **case.options, out=out)
    bands = memory.as_strided((2, GUARD_BYTES), (size + GUARD_BYTES, 1))
    return out, (bands != GUARD_VALUE).any()


class Soak:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.on_gpu = options, options.device == "cuda"
        rng, ops = random.Random(options.seed), options.ops
        torch.manual_seed(options.seed)
        drawn = (ops[number % len(ops)] for number in range(options.cases))
        self.cases = [MAKERS[op](op, rng, options.device) for op in drawn]
        self.streams = [
            [torch.cuda.Stream() if self.on_gpu else None for _ in range(options.streams)]
            for _ in range(options.threads)
        ]
        self.faults: list[dict] = []
        self.made, self.compared = [0] * options.threads, [0] * options.threads
        self.progress = time.monotonic()

    def fault(self, kind: str, detail: object) -> None:
        self.faults.append({"kind": kind, "detail": str(detail)})

    def call(self, case: Case, compares: bool) -> torch.Tensor:
        out, is_damaged = call_between_guards(case, compares)
        try:
            if compares:
                check_close(out if out.is_floating_point() else out.double(), case.expected)
        except rl.RidgelineError as error:
            self.fault("wrong", f"{case}: {error}")
        self.progress = time.monotonic()
        return is_damaged

    def warm_up(self, case: Case) -> None:
        try:
            if self.call(case, compares=True):
                self.fault("guard band", case)
        except Exception as error:
            self.fault("error", f"{case}: {error!r}")

    def work(self, thread: int, until: int) -> None:
        """In bursts on each of its streams in turn, which only meet the host at a burst's end."""
        rng, burst = random.Random(f"{self.options.seed} {thread} {until}"), 100
        while (left := until - self.made[thread]) > 0 and not self.faults:
            cases = rng.choices(self.cases, k=min(burst, left))
            sampled = rng.randrange(len(cases))
            stream = rng.choice(self.streams[thread])
            with torch.cuda.stream(stream) if stream else torch.no_grad():
                flags = [self.call(case, at == sampled) for at, case in enumerate(cases)]
                for case, is_damaged in zip(cases, torch.stack(flags).tolist(), strict=True):
                    if is_damaged:
                        self.fault("guard band", case)
            self.made[thread] += len(cases)
            self.compared[thread] += 1

    def memory_mib(self) -> dict[str, float]:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # what the allocator merely keeps is no growth
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        used = {"host": pages * os.sysconf("SC_PAGE_SIZE")}
        if self.on_gpu:
            torch.cuda.synchronize()
            free, total = torch.cuda.mem_get_info()
            used["device_tensors"] = torch.cuda.memory_allocated()
            used["device_outside_torch"] = total - free - torch.cuda.memory_reserved()
        return {name: round(size / 2**20, 2) for name, size in used.items()}

    def run(self, report: dict) -> None:
        calls, threads = self.options.calls, self.options.threads
        self.memory_mib()  # waits for the operands, which other streams will read
        started = time.monotonic()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(self.warm_up, self.cases))
        report["warm_up_seconds"] = round(time.monotonic() - started, 1)
        shares = [len(range(thread, calls, threads)) for thread in range(threads)]
        memory = report["memory_mib"] = {}
        with ThreadPoolExecutor(threads) as pool:
            for point, divisor in (("early", 4), ("late", 1)):
                list(pool.map(self.work, range(threads), [share // divisor for share in shares]))
                memory[point] = self.memory_mib()
        for name, late in memory["late"].items():
            if (growth := late - memory["early"][name]) > ALLOWED_GROWTH_MIB[name]:
                self.fault("growth", f"{name} grew by {growth:.1f} MiB")

    def watch(self, job: Callable[[], None]) -> bool:
        """Whether `job` ended, and did not hang."""

        def reporting_errors() -> None:
            try:
                job()
            except Exception as error:
                self.fault("error", repr(error))

        runner = threading.Thread(target=reporting_errors, daemon=True)
        runner.start()
        while runner.is_alive():
            if time.monotonic() - self.progress > self.options.patience:
                self.fault("hang", f"no call ended for {self.options.patience} s")
                return False
            runner.join(0.2)
        return True


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=usual)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--streams", type=int, default=2, help="of each thread")
    parser.add_argument("--cases", type=int, default=320, help="draws of an op and its operands")
    parser.add_argument("--ops", nargs="+", choices=MAKERS, default=[*MAKERS, "gemm", "linear"])
    parser.add_argument("--patience", type=float, default=45, help="idle seconds that are a hang")
    parser.add_argument("--seed", type=int, default=0)
    options, started = parser.parse_args(arguments), time.monotonic()
    soak, report = Soak(options), {"format": 1, "options": vars(options)}
    has_ended = soak.watch(partial(soak.run, report))
    report |= {
        "hardware": torch.cuda.get_device_name() if soak.on_gpu else "cpu",
        "seconds": round(time.monotonic() - started, 1),
        "calls": sum(soak.made),
        "compared": sum(soak.compared),
        "faults": soak.faults,
    }
    print(json.dumps(report, indent=2), flush=True)
    if not has_ended:
        faulthandler.dump_traceback()
        os._exit(1)  # an orderly exit would wait for the threads
    return int(bool(soak.faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
