"""Which compiled code runs where. A target is a GPU architecture or an instruction set."""

import re
from collections.abc import Iterable

from ..errors import SetupError

OLDEST_GPU = 80  # cp.async and bfloat16 came with it
_CUDA = re.compile(r"sm_([1-9][0-9]{1,2})([af]?)")
# Jetson GPUs. Each runs only its own cubins, and no other GPU runs those.
TEGRA = frozenset({53, 62, 72, 87, 101, 110})


def is_cuda(target: str) -> bool:
    return target.startswith("sm_")


def capability_of(target: str) -> int:
    return int(target.removeprefix("sm_").rstrip("af"))


def check_supported(architecture: str) -> None:
    if capability_of(architecture) < OLDEST_GPU:
        raise SetupError(f"Ridgeline needs a GPU of sm_80 (Ampere) or later, got {architecture}")


def cubin_runs(built: int, gpu: int) -> bool:
    """Whether a cubin with no "a" runs on a GPU, by their capabilities."""
    return built == gpu or (built // 10 == gpu // 10 and built < gpu and not {built, gpu} & TEGRA)


def _runs(built: str, wanted: str) -> bool:
    if found := _CUDA.fullmatch(built):
        own, gpu = int(found[1]), capability_of(wanted) if is_cuda(wanted) else 0
        return own == gpu if found[2] == "a" else cubin_runs(own, gpu)
    # A level of x86-64 sorts after those below it.
    return built.partition("-v")[0] == wanted.partition("-v")[0] and built <= wanted


def usable(targets: Iterable[str], wanted: str) -> list[str]:
    """Those of `targets` whose code runs on `wanted`, best first."""
    return sorted((target for target in targets if _runs(target, wanted)), reverse=True)
