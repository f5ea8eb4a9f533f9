"""`ridgeline bench gemm`: picks the products and measures them. The report is plain JSON data."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any
from unittest.mock import patch

import torch

from .. import math as fused
from .. import ops
from ..errors import ArgumentValueError
from ..ops.matmul.errors import UnfitConfig
from ..spec.dtypes import dtype_name
from ..system import cuda
from . import gemm_cases, machine
from .attention_cases import CPU_HEADS, Heads, attention_cases
from .contest import Contest
from .conv_cases import CPU_LAYER, LAYERS, conv_cases, parse_layer
from .family_cases import EXPERTS, FACTORS, ExpertCase, TypeCase
from .gemm_cases import LAYOUTS, GemmCase, Kind, Layout
from .moe_cases import CPU_MIXTURE, MIXTURES, Mixture, mixture_cases
from .ops import parse_shape
from .suites import OURS
from .timing import large_copy_clock

SUITES = ("gemm", "gemm_types", "grouped_gemm", "conv", "attention", "moe")
PEERS = ("eager", "cublaslt", "cudnn", "flash", "fa4", "grouped_mm", "liger")

_CPU_SHAPE = (512, 512, 512)
_QUICK_FLOPS = 2**32  # of a product that takes the host about as long as the GPU
_REST_SECONDS = 0.5  # a card that has just met its power limit is slower for a while


def _type_cases(shapes: Sequence[Any], device: torch.device) -> list[GemmCase]:
    cubes = [(side, side, side) for side in (4096, 8192)]
    return [
        TypeCase(kind, shape, "nt", dtype, device)
        for kind, dtype in FACTORS.items()
        for shape in shapes or cubes[: 2 if kind in ("float8", "int8", "tf32") else 1]
    ]


def _expert_cases(
    shapes: Sequence[Any], layouts: Sequence[Layout], dtype: torch.dtype, device: torch.device
) -> list[GemmCase]:
    forms: list[tuple[Kind, Layout]] = [*(("gemm", layout) for layout in layouts), ("swiglu", "nt")]
    return [
        ExpertCase(kind, shape, layout, dtype, device, groups)
        for groups, shape in [(EXPERTS[0][0], shape) for shape in shapes] or EXPERTS
        for kind, layout in forms
    ]


def pick_cases(
    suite: str, shapes: Sequence[str], dtype: torch.dtype, device: torch.device, backward: bool
) -> list[GemmCase]:
    """The cases of one of `SUITES`, at the `--shape`s given or else at its own."""
    case, on_gpu = partial(GemmCase, dtype=dtype, device=device), device.type == "cuda"
    if on_gpu and dtype.itemsize != 2:
        raise ArgumentValueError(
            f"--dtype: {suite} expects bfloat16 or float16 on a GPU, got float32"
        )
    if suite == "conv":
        layers = [*map(parse_layer, shapes)]
        return conv_cases(layers or (LAYERS if on_gpu else [CPU_LAYER]), backward, dtype, device)
    if suite == "attention":
        form = "BATCHxTOKENSxHEADSxKEYHEADSxWIDTH", "8x2048x32x8x128"
        heads = [Heads(*parse_shape(text, *form)) for text in shapes]
        return attention_cases(heads or [CPU_HEADS] * (not on_gpu), backward, dtype, device)
    if suite == "moe":
        form = "TOKENSxHIDDENxINNERxEXPERTSxK", "8192x2048x768x128x8"
        mixtures = [Mixture(*parse_shape(text, *form)) for text in shapes]
        usual = MIXTURES if on_gpu else [CPU_MIXTURE]
        return mixture_cases(mixtures or usual, backward, dtype, device)
    layouts = LAYOUTS if backward else LAYOUTS[:1]
    given: list[Any] = [parse_shape(text, "MxNxK", "4096x4096x1024") for text in shapes]
    given = given or [_CPU_SHAPE] * (not on_gpu)
    if suite == "gemm_types":
        return _type_cases(given, device)
    if suite == "grouped_gemm":
        return _expert_cases(given, layouts, dtype, device)
    if given:
        return [case("gemm", shape, layout) for shape in given for layout in layouts]
    kinds: tuple[Kind, ...] = ("bias_gelu_tanh", "bias_gelu", "swiglu")
    return [
        *(case("gemm", shape, layout) for shape in gemm_cases.LARGE for layout in layouts),
        *(case("gemm", shape, "nt") for shape in (*gemm_cases.SMALL, gemm_cases.UNALIGNED)),
        *(case(kind, shape, "nt") for kind in kinds for shape in gemm_cases.FUSED),
        case("portable", gemm_cases.LARGE[0], "nt"),
    ]


def _measure(case: GemmCase, contenders: dict[str, Any], rounds: int) -> dict[str, Any]:
    """`contenders` are the case's own, and in a sweep, Ridgeline's configs."""
    sets, contest = case.input_sets(), Contest(case.device, case.is_captured)
    on_gpu = case.device.type == "cuda"
    for name, function in contenders.items():
        calls = [partial(function, *inputs) for inputs in sets]
        is_peer = name in case.contenders and name != OURS
        passed = contest.enter(name, partial(case.verify, function), calls, is_peer)
        if passed and on_gpu and case.flops < _QUICK_FLOPS and name in case.contenders:
            contest.time_the_host(name, calls[0], 200)
    time.sleep(_REST_SECONDS * on_gpu)
    for name, median in contest.run(rounds).items():
        contest.results[name]["tflops"] = case.flops / median / 1e12
    op, layout, shape = case.label
    return {
        "op": op,
        "layout": layout,
        "shape": list(shape),
        "bytes": case.bytes_moved,
        "contenders": contest.results,
    }


def _configs(case: GemmCase) -> dict[str, Callable[..., Any]]:
    """Every config that the op would consider, compiled side by side."""
    if case.device.type != "cuda":
        raise ArgumentValueError("--sweep: expected a GPU, since a CPU has no configs")
    configs = case.configs(cuda.gpu(torch.cuda.current_device()))
    functions: dict[str, Any] = {repr(x): partial(case.contenders[OURS], config=x) for x in configs}
    inputs = case.inputs()

    def fits(function: Callable[..., Any]) -> bool:
        with suppress(UnfitConfig):  # a convolution's plan knows more than its case does
            return function(*inputs) is not None
        return False

    with ThreadPoolExecutor() as pool:
        return dict(compress(functions.items(), pool.map(fits, functions.values())))


def _first_call_seconds(case: GemmCase) -> float:
    """With an epilogue that no other case has, and an empty cache."""

    def head(acc: Any, bias: Any, residual: Any, scale: Any) -> Any:
        h = fused.gelu(acc + bias) * scale + residual
        return h, (h * h).sum(axis=-1)

    a, b = case.inputs()
    args = b[0].clone(), a @ b, 0.5
    with tempfile.TemporaryDirectory() as empty, patch.dict("os.environ", RIDGELINE_CACHE=empty):
        started = time.perf_counter()
        ops.gemm(a, b, epilogue=head, args=args)
        torch.cuda.synchronize()
        return time.perf_counter() - started


def _add_limits(measured: Sequence[dict[str, Any]], cases: Sequence[GemmCase]) -> dict[str, float]:
    """A case's limit is the longer of its arithmetic at the best rate seen, and of a copy."""
    device, best = cases[0].device, {case.units: 0.0 for case in cases}
    for entry, case in zip(measured, cases, strict=True):
        seen = (x.get("tflops", 0) for x in entry["contenders"].values())
        best[case.units] = max(best[case.units], *seen)
    rates = {"best_tflops": max(best.values())}
    if device.type == "cuda":
        clock, copied = large_copy_clock(device)
        rates["copy_gb_per_s"] = copied / min(clock() for _ in range(20)) / 1e9
    for entry, case in zip(measured, cases, strict=True):
        entry["limit_us"] = max(
            case.flops / best[case.units] / 1e6,
            case.bytes_moved / rates.get("copy_gb_per_s", math.inf) / 1e3,
        )
        for result in entry["contenders"].values():
            if result["status"] == "ok":
                result["share"] = entry["limit_us"] / result["us"]["median"]
    return rates


def _speed_ups(measured: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each op, over the fastest peer of each case in which any passed."""
    ratios: dict[str, list[float]] = {}
    for entry in measured:
        times = {name: x["us"]["median"] for name, x in entry["contenders"].items() if "us" in x}
        if peers := [times[name] for name in PEERS if name in times]:
            ratios.setdefault(entry["op"], []).append(min(peers) / times[OURS])
    return {
        op: {"cases": len(x), "geometric_mean": statistics.geometric_mean(x), "worst": min(x)}
        for op, x in ratios.items()
    }


def run(
    suite: str,
    cases: Sequence[GemmCase],
    rounds: int,
    sweeps: bool,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Verifies and times the cases, with `sweeps` in every config too. Gives the report."""
    device, measured = cases[0].device, []
    for number, case in enumerate(cases, 1):
        progress(f"[{number}/{len(cases)}] {case}")
        more = _configs(case) if sweeps else {}
        with machine.with_cudnn("benchmark", True):
            measured.append(_measure(case, {**case.contenders, **more}, rounds))
    report = {
        **machine.report(f"bench {suite}", device),
        "dtype": "each type" if suite == "gemm_types" else dtype_name(cases[0].dtype),
        **_add_limits(measured, cases),
        "cases": measured,
    }
    if suite in ("conv", "attention", "moe"):
        report["speed_ups"] = _speed_ups(measured)
    if device.type == "cuda" and suite == "gemm" and not sweeps:
        report["first_call_s"] = _first_call_seconds(cases[0])
    return report
