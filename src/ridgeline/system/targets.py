"""Which compiled code runs where. A target is a GPU architecture or an instruction set."""

import re
from collections.abc import Iterable

_CUDA = re.compile(r"sm_([1-9][0-9]{1,2})([af]?)")


def is_cuda(target: str) -> bool:
    return target.startswith("sm_")


def capability_of(target: str) -> int:
    return int(target.removeprefix("sm_").rstrip("af"))


def _runs(built: str, wanted: str) -> bool:
    if found := _CUDA.fullmatch(built):
        own, gpu = int(found[1]), capability_of(wanted) if is_cuda(wanted) else 0
        return own == gpu or (found[2] != "a" and own // 10 == gpu // 10 and own < gpu)
    # A level of x86-64 sorts after those below it.
    return built.partition("-v")[0] == wanted.partition("-v")[0] and built <= wanted


def usable(targets: Iterable[str], wanted: str) -> list[str]:
    """Those of `targets` whose code runs on `wanted`, best first."""
    return sorted((target for target in targets if _runs(target, wanted)), reverse=True)
