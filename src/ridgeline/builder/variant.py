"""One variant to build: its name, what decides its files, and whether it can be built here."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import SetupError
from ..system import host


class Skipped(SetupError):
    """This back end cannot be built, by Ridgeline or on this machine."""


@dataclass(frozen=True)
class Job:
    name: str
    backend: str
    inputs: object  # all that decides the files, as JSON
    fill: Callable[[Path, str], int]  # given a folder and the id; returns how much it compiled
    archs: Sequence[str] = ()


def compiled_name(framework: str, backend: str) -> str:
    return f"{framework}-{backend}-{platform.machine()}-linux"


def compact(version: host.Release) -> str:
    return f"{version.major}{version.minor}"


def tvm_ffi_name() -> str:
    if not (version := host.installed_tvm_ffi()):
        raise SetupError("apache-tvm-ffi is missing: pip install apache-tvm-ffi")
    return f"tvm-ffi{compact(version)}"


def check_bounds(
    tool: str, version: tuple[int, int], table: str, least: str | None, most: str | None
) -> None:
    for key, bound, sign in (("minver", least, -1), ("maxver", most, 1)):
        limit = host.release(bound or "")
        if limit and (version > limit) - (version < limit) == sign:
            raise Skipped(f"{table}.{key} is {bound}, and {tool} is {host.Release(*version)}")
