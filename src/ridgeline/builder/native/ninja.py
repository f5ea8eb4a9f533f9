"""Runs commands through ninja, which repeats only those whose inputs or text have changed."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import CompileError, PackageError
from ...hub.request import Progress
from . import toolchain

_NEWS = "[ridgeline] "


class Step(NamedTuple):
    """Paths are relative to the project, so that where it lies leaves no trace in the output."""

    output: str
    inputs: Sequence[str]
    command: Sequence[str]
    is_the_authors: bool = False  # a source of the project; its compiler lists the headers
    stamp: str = ""  # of what it reads: ninja alone misses a file replaced by an older one

    @property
    def line(self) -> str:
        return f"{shlex.join(self.command)} # {self.stamp}".rstrip()


def _escaped(text: str, special: str = r"[$ :]") -> str:
    if re.search(r"[\r\n]", text):
        raise PackageError(f"ninja cannot take a line break, as in {text!r}")
    return re.sub(special, r"$\g<0>", text)


def _statement(step: Step) -> str:
    lines = [
        f"build {_escaped(step.output)}: run {' '.join(map(_escaped, step.inputs))}",
        f"line = {_escaped(step.line, '[$]')}",
        f"news = {_escaped(step.inputs[0]) if step.is_the_authors else '-'}",
    ]
    headers = [f"depfile = {_escaped(step.output)}.d", "deps = gcc"]
    return "\n  ".join(lines + headers * step.is_the_authors)


def run(project: Path, work: str, steps: Sequence[Step], progress: Progress) -> int:
    """Returns how many of the project's sources it compiled."""
    rule = "rule run\n  command = $line\n  description = $news"
    text = "\n".join([f"builddir = {_escaped(work)}", rule, *map(_statement, steps), ""])
    (project / work / "build.ninja").write_text(text, encoding="utf-8")
    jobs = len(os.sched_getaffinity(0))
    compiled, log = 0, []
    with subprocess.Popen(
        [toolchain.ninja(), "-f", f"{work}/build.ninja", f"-j{jobs}"],
        cwd=project,
        env=os.environ | {"NINJA_STATUS": _NEWS},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        commands = {step.line for step in steps}
        for line in (line.rstrip("\n") for line in process.stdout or ()):
            if line.startswith(_NEWS) and line != f"{_NEWS}-":
                compiled += 1
                progress(f"compiling {line.removeprefix(_NEWS)}")
            elif not line.startswith((_NEWS, "FAILED: ", "ninja: no work", "ninja: build stopped")):
                log += [] if line in commands else [line]
    if process.returncode:
        raise CompileError("\n".join([f"{Path(work).name} does not compile:", *log]))
    if log:
        progress("\n".join(log))
    return compiled
