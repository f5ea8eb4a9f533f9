"""ridgeline bench gemm: how its report prints."""

from typing import Any

from .output import print_table

_CONTENDERS = ("ridgeline", "eager", "cublaslt")
_SHOWN_CONFIGS = 5


def _label(case: dict[str, Any]) -> list[str]:
    return [f"{case['op']} {case['layout']}", " x ".join(map(str, case["shape"]))]


def _cell(result: dict[str, Any] | None, ours: float | None = None) -> str:
    if result is None or result["status"] != "ok":
        return result["status"] if result else "-"
    time = result["us"]["median"]
    return f"{time:.1f} ({time / ours:.3f}x)" if ours else f"{time:.1f}"


def _print_sweep(case: dict[str, Any]) -> None:
    results = case["contenders"]
    configs = [name for name in results if name not in _CONTENDERS]
    if configs := sorted(configs, key=lambda name: results[name]["us"]["median"]):
        print(f"\nBest of {len(configs)} configs for {' '.join(_label(case))}\n")
        rows = ([f"rl.{name}", _cell(results[name])] for name in configs[:_SHOWN_CONFIGS])
        print_table(["config", "us"], rows)


def _print_speed_ups(speed_ups: dict[str, dict[str, float]]) -> None:
    print("\nOur speed-up over eager\n")
    rows = (
        [op, str(x["cases"]), f"{x['geometric_mean']:.3f}x", f"{x['worst']:.3f}x"]
        for op, x in speed_ups.items()
    )
    print_table(["op", "cases", "geometric mean", "worst"], rows)


def print_report(report: dict[str, Any]) -> None:
    cases = report["cases"]
    names = [name for name in _CONTENDERS if any(name in case["contenders"] for case in cases)]
    print(f"{report['machine']['name']}, {report['dtype']}: microseconds (our speed-up)\n")
    is_conv = report["kind"] == "bench conv"
    axes = "batch x in x side x out x filter x stride" if is_conv else "M x N x K"
    rows, hosts, problems = [], [], []
    for case in cases:
        ours, *peers = results = [case["contenders"].get(name) for name in names]
        figures = f"{case['limit_us']:.1f}", f"{ours['tflops']:.3g}", _cell(ours)
        rows.append([*_label(case), *figures, *(_cell(x, ours["us"]["median"]) for x in peers)])
        if "host_us" in ours:
            times = (
                f"{x['host_us']['median']:.1f}" if x and "host_us" in x else "-" for x in results
            )
            hosts.append([*_label(case), *times])
        named = zip(names, results, strict=True)
        problems += [
            f"{n}, {' '.join(_label(case))}: {x['error']}" for n, x in named if x and "error" in x
        ]
    print_table(["op", axes, "limit", "TFLOP/s", *names], rows, text_columns=2)
    if speed_ups := report.get("speed_ups"):
        _print_speed_ups(speed_ups)
    if hosts:
        print("\nHost microseconds a call\n")
        print_table(["op", axes, *names], hosts, text_columns=2)
    if "first_call_s" in report:
        print(f"\nFirst call with a new epilogue: {report['first_call_s']:.2f} s")
    for case in cases:
        _print_sweep(case)
    if problems:
        print("", *problems, sep="\n")
