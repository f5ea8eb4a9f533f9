"""Times `ridgeline init` and `build`, and a process's first call with and without a pack.

python benchmarks/building.py [ROUNDS]
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

TARGET_SECONDS = {"init and build, empty cache": 15, "unchanged rebuild": 1}
FIRST_CALL = """
import time, numpy, tvm_ffi, ridgeline as rl
norm, x = rl.rms_norm, numpy.ones((8, 4096), "float32")
started = time.perf_counter()
norm(x, x[0])
print(time.perf_counter() - started)
"""


def python(*arguments: object, **variables: object) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout.decode()


def timed(folder: Path, *commands: str) -> tuple[float, float]:
    """Wall and CPU seconds."""

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    wall, cpu = time.perf_counter(), cpu_seconds()
    for command in commands:
        output = python(
            "-m", "ridgeline", command, folder / "demo", RIDGELINE_CACHE=folder / "cache"
        )
        assert "skipped" not in output, output
    return time.perf_counter() - wall, cpu_seconds() - cpu


def one_round(folder: Path) -> Iterator[tuple[str, tuple[float, ...]]]:
    yield "init and build, empty cache", timed(folder, "init", "build")
    yield "unchanged rebuild", timed(folder, "build")
    source = folder / "demo/ridgeline-ext/demo/squared_relu.cu"
    source.write_text(source.read_text() + "// an edit\n")
    yield "rebuild after an edit of the CUDA source", timed(folder, "build")

    cache, pack = folder / "cache of calls", folder / "pack"
    for name in ("first call, empty cache", "first call, warm cache"):
        yield name, (float(python("-c", FIRST_CALL, RIDGELINE_CACHE=cache)),)
    command = ("--to", pack, "--arch", "cpu", "--", sys.executable, "-c", FIRST_CALL)
    python("-m", "ridgeline", "pack", *command, RIDGELINE_CACHE=cache)
    bare = {"RIDGELINE_PACK": pack, "RIDGELINE_NO_COMPILE": 1, "PATH": "", "CC": ""}
    yield "first call, pack", (float(python("-c", FIRST_CALL, **bare)),)


def main(rounds: int) -> None:
    figures = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for name, seconds in one_round(Path(folder)):
                figures[name].append(seconds)
    print(f"Medians of {rounds}, in seconds, on {len(os.sched_getaffinity(0))} cores")
    for name, samples in figures.items():
        wall, *cpu = map(statistics.median, zip(*samples, strict=True))
        target = f"  target {TARGET_SECONDS[name]}" if name in TARGET_SECONDS else ""
        print(f"{name:42}{wall:7.3f} wall{''.join(f'{s:7.2f} CPU' for s in cpu)}{target}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
