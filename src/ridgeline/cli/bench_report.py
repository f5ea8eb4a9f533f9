"""How the reports of `ridgeline bench` print: that of row ops, and that of products."""

from typing import Any

from ..bench.plot import label
from .output import print_table

_PRODUCT_CONTENDERS = (
    "ridgeline",
    "eager",
    "cublaslt",
    "cudnn",
    "flash",
    "fa4",
    "grouped_mm",
    "liger",
)
_AXES = {
    "bench conv": "batch x in x side x out x filter x stride",
    "bench attention": "batch x keys x heads x key heads x width",
    "bench moe": "tokens x hidden x inner x experts x k",
}
_SHOWN_CONFIGS = 5

Case = dict[str, Any]


def _cell(result: dict[str, Any] | None, *, share: bool = False, ours: float | None = None) -> str:
    if result is None or result["status"] != "ok":
        return result["status"] if result else "-"
    time = result["us"]["median"]
    if share:
        return f"{time:.1f} ({result['share']:.2f})"
    return f"{time:.1f} ({time / ours:.3f}x)" if ours else f"{time:.1f}"


def _print_host_times(cases: list[Case], names: list[str], axes: str) -> None:
    rows = []
    for case in cases:
        times = [case["contenders"].get(name, {}).get("host_us") for name in names]
        if times[0]:
            rows.append([*label(case), *(f"{t['median']:.1f}" if t else "-" for t in times)])
    if rows:
        print("\nHost microseconds a call\n")
        print_table(["op", axes, *names], rows, text_columns=2)


def _print_problems(cases: list[Case], names: list[str]) -> None:
    problems = [
        f"{name}, {' '.join(label(case))}: {result['error']}"
        for case in cases
        for name, result in case["contenders"].items()
        if name in names and "error" in result
    ]
    if problems:
        print("", *problems, sep="\n")


def print_row_ops(report: dict[str, Any]) -> None:
    """Prints each contender's time and share of copy speed, and then the host's times."""
    cases, machine = report["cases"], report["machine"]
    names = list(dict.fromkeys(name for case in cases for name in case["contenders"]))
    threads = f", {machine['threads']} threads" if machine["device"] == "cpu" else ""
    print(f"{machine['name']}{threads}, {report['dtype']}: microseconds (share of copy speed)\n")
    rows = []
    for case in cases:
        cells = (_cell(case["contenders"].get(name), share=True) for name in names)
        rows.append([*label(case), f"{case['limit_us']:.1f}", *cells])
    print_table(["op", "shape", "limit", *names], rows, text_columns=2)
    _print_host_times(cases, names, "shape")
    _print_problems(cases, names)


def _print_sweep(case: Case) -> None:
    results = case["contenders"]
    configs = [name for name in results if name not in _PRODUCT_CONTENDERS]
    if configs := sorted(configs, key=lambda name: results[name]["us"]["median"]):
        print(f"\nBest of {len(configs)} configs for {' '.join(label(case))}\n")
        rows = ([f"rl.{name}", _cell(results[name])] for name in configs[:_SHOWN_CONFIGS])
        print_table(["config", "us"], rows)


def _print_speed_ups(speed_ups: dict[str, dict[str, float]]) -> None:
    print("\nOur speed-up over the fastest peer\n")
    rows = (
        [op, str(x["cases"]), f"{x['geometric_mean']:.3f}x", f"{x['worst']:.3f}x"]
        for op, x in speed_ups.items()
    )
    print_table(["op", "cases", "geometric mean", "worst"], rows)


def print_products(report: dict[str, Any]) -> None:
    """Prints any suite but that of row ops, with our speed-up over each peer."""
    cases = report["cases"]
    names = [n for n in _PRODUCT_CONTENDERS if any(n in case["contenders"] for case in cases)]
    print(f"{report['machine']['name']}, {report['dtype']}: microseconds (our speed-up)\n")
    axes = _AXES.get(report["kind"], "M x N x K")
    rows = []
    for case in cases:
        ours, *peers = (case["contenders"].get(name) for name in names)
        figures = f"{case['limit_us']:.1f}", f"{ours['tflops']:.3g}", _cell(ours)
        cells = (_cell(peer, ours=ours["us"]["median"]) for peer in peers)
        rows.append([*label(case), *figures, *cells])
    print_table(["op", axes, "limit", "TFLOP/s", *names], rows, text_columns=2)
    if speed_ups := report.get("speed_ups"):
        _print_speed_ups(speed_ups)
    _print_host_times(cases, names, axes)
    if "first_call_s" in report:
        print(f"\nFirst call with a new epilogue: {report['first_call_s']:.2f} s")
    for case in cases:
        _print_sweep(case)
    _print_problems(cases, names)
