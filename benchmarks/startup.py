"""Times imports, --help, and the first call at a new width with an empty and a warm cache.

python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

WIDTHS = (768, 1024, 2048, 4096, 5120, 8192, 32768, 50257, 131072)


def first_calls() -> None:
    """The first width also pays for what a process does once; each later one needs a new kernel."""
    import torch

    import ridgeline as rl

    device = "cuda" if torch.cuda.is_available() else "cpu"
    seconds = []
    for width in WIDTHS:
        x = torch.randn(8, width, device=device, dtype=torch.bfloat16)
        weight = x[0].clone()
        weight[0].item()
        started = time.perf_counter()
        rl.rms_norm(x, weight)
        seconds.append(time.perf_counter() - started)
    first, *later = (1e3 * value for value in seconds)
    print(
        f"first call of the process {first:.0f} ms; at a new width, median "
        f"{statistics.median(later):.1f} ms and at most {max(later):.1f} ms ({device})"
    )


def command_seconds(*arguments: str) -> float:
    samples = []
    for _ in range(7):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def main() -> None:
    print(f"python with no import: {command_seconds('-c', 'pass'):.3f} s")
    print(f"import ridgeline:      {command_seconds('-c', 'import ridgeline'):.3f} s")
    print(f"ridgeline --help:      {command_seconds('-m', 'ridgeline', '--help'):.3f} s")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            print(f"{state} cache: ", end="", flush=True)
            environment = {**os.environ, "RIDGELINE_CACHE": cache}
            subprocess.run([sys.executable, __file__, "--first-calls"], check=True, env=environment)


if __name__ == "__main__":
    first_calls() if "--first-calls" in sys.argv else main()
