"""Reads the names that people give to GPU architectures and instruction sets."""

import re
from collections.abc import Iterable

from ..errors import ArgumentValueError
from ..system import cpu, cuda, targets
from .schema import CAPABILITY, ROCM_ARCH, as_capability

SPIRV = "spir64"  # for any device of Intel's: its driver compiles it
# ocloc's names, by their families. It has the last word on each.
_INTEL_FAMILIES = r"acm|adl|arl|ats|bmg|cri|dg1|dg2|lnl|mtl|nvl|ptl|pvc|rkl|rpl|tgl|wcl|xe\d?p?"
_NAMES = {"rocm": ROCM_ARCH, "xpu": rf"{SPIRV}|({_INTEL_FAMILIES})(-[a-z0-9]+)*"}
_FIRST_WITH_SUFFIX = {"a": 90, "f": 100}


def _instruction_sets() -> list[str]:
    """Of this kind of processor, best first."""
    levels = [name for name in cpu.INSTRUCTION_SETS if name.startswith(cpu.baseline())]
    return levels[::-1] or [cpu.baseline()]


def cpu_targets() -> list[str]:
    """One that every processor of this kind runs, and the best one."""
    return sorted({cpu.baseline(), _instruction_sets()[0]})


def _each(names: Iterable[str]) -> list[str]:
    # An empty value, as from an unset variable, is refused like any other that names nothing.
    return [part.lower() for text in names for part in re.findall(r"[^,;\s]+", text) or [text]]


def by_backend(names: Iterable[str]) -> dict[str, list[str]]:
    """The values of --arch for C++ sources, which may be of any maker's GPUs."""
    given = dict.fromkeys(_each(names))
    found = {
        backend: [name for name in given if re.fullmatch(form, name, re.ASCII)]
        for backend, form in _NAMES.items()
    }
    rest = (name for name in given if not any(name in each for each in found.values()))
    capabilities, sets = split(rest, f"gfx942, pvc or {SPIRV}")
    if sets:
        raise ArgumentValueError("--arch: for C++ sources, set instruction sets in cxx-flags")
    return {**found, "cuda": capabilities}


def split(names: Iterable[str], others: str = "") -> tuple[list[str], list[str]]:
    """The values of --arch, as CUDA capabilities such as "9.0a" and as instruction sets.
    `others` has examples of what else the caller takes, for the error."""
    capabilities, sets = list[str](), list[str]()
    for name in _each(names):
        capability = as_capability(name)
        if name == "cpu" or name in _instruction_sets():
            sets += cpu_targets() if name == "cpu" else [name]
        elif re.fullmatch(f"(?!0){CAPABILITY}", capability, re.ASCII):
            _check_suffix(capability.removesuffix("+PTX"), "--arch: ")
            capabilities.append(capability)
        else:
            others = others or f"cpu, or one of {', '.join(_instruction_sets())}"
            raise ArgumentValueError(
                f"--arch: expected a GPU architecture such as sm_90a or 8.0, {others}, "
                f"got {name[:40]!r}"
            )
    return in_order(capabilities), sorted(set(sets))


def number_of(capability: str) -> int:
    return int(re.sub(r"\D", "", capability))


def _check_suffix(capability: str, origin: str = "") -> None:
    if number_of(capability) < _FIRST_WITH_SUFFIX.get(capability[-1], 0):
        raise ArgumentValueError(f'{origin}there is no {capability}: write "{capability[:-1]}"')


def in_order(capabilities: Iterable[str]) -> list[str]:
    return sorted(set(capabilities), key=lambda name: (number_of(name), name))


def cubin_target(capability: str) -> str:
    """The architecture that Ridgeline's own kernels are compiled for."""
    if capability.endswith("+PTX"):
        plain = capability.removesuffix("+PTX")
        raise ArgumentValueError(f'Ridgeline ships no PTX: write "{plain}", not "{capability}"')
    known = {gpu.capability: gpu for gpu in cuda.MODELS.values()}
    if not (gpu := known.get(number := number_of(capability))):
        # Kernels are planned for known GPUs, so another takes the cubins of the nearest.
        serving = targets.usable((gpu.architecture for gpu in known.values()), f"sm_{number}")
        if serving and capability[-1].isdigit():
            return serving[0]
        choices = ", ".join(f"{number // 10}.{number % 10}" for number in known)
        raise ArgumentValueError(f"expected a capability among {choices}, got {capability}")
    _check_suffix(capability)
    return gpu.architecture if capability[-1].isdigit() else f"sm_{gpu.capability}{capability[-1]}"
