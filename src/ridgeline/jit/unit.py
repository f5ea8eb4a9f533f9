"""A translation unit: everything that one compiler run reads, and its cache key."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

from ..errors import CompileError

INCLUDE_FOLDER = Path(__file__).parent / "include"

# It matches anywhere, even in a comment: a header too many costs nothing but a recompile.
_GAP = rb"(?:[ \t]|/\*.*?\*/)*"
_INCLUDE = re.compile(rb"#%sinclude%s(?:\"([^\"\n]+)\"|<([^>\n]+)>)" % (_GAP, _GAP))
_COMPUTED_INCLUDE = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+(\w+)", re.M)
_LINE_SPLICE = re.compile(rb"\\\r?\n")


Kind = Literal["cuda", "cpu", "launcher"]


def digest(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def run_tool(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    # An inherited environment fails with "Bad address" if another thread changes it meanwhile.
    variables = os.environ.copy()
    return subprocess.run(
        arguments, env=variables, capture_output=True, encoding="utf-8", errors="replace"
    )


@dataclass(frozen=True)
class Source:
    """A unit before a compiler is chosen. `folders` hold the kernel's own headers."""

    name: str
    kind: Kind
    target: str
    files: Mapping[str, str]
    folders: tuple[Path, ...] = ()

    @cached_property
    def key(self) -> str:
        """What packs go by. It is the same for every target, and needs no compiler."""
        headers = _header_digests(self.files, (INCLUDE_FOLDER, *self.folders))
        return digest([self.kind, [*self.files.items()], headers])


@dataclass(frozen=True)
class Unit:
    """`files` maps names to text; the first is compiled, and includes the others."""

    name: str
    kind: Kind
    target: str
    compiler: str
    flags: tuple[str, ...]
    files: Mapping[str, str]
    include_folders: tuple[Path, ...]

    @cached_property
    def key(self) -> str:
        """No path goes in, so that installs in different places share entries."""
        headers = _header_digests(self.files, self.include_folders)
        files = [*self.files.items()]
        return digest([self.kind, self.target, self.compiler, self.flags, files, headers])

    @contextmanager
    def written(self) -> Iterator[Path]:
        """The main file, beside the others in a private folder, so that errors can quote them."""
        with tempfile.TemporaryDirectory(prefix="ridgeline-") as root:
            # Deep enough that an #include "../name" cannot find a stray file beside the root.
            folder = Path(root, *["_"] * 8)
            folder.mkdir(parents=True)
            for name, text in self.files.items():
                Path(folder, name).write_bytes(text.encode())
            yield Path(folder, next(iter(self.files)))

    def failure(self, output: str, main: Path) -> CompileError:
        message = output.replace(f"{main.parent}/", "").strip()
        what = "a launcher" if self.kind == "launcher" else self.name
        return CompileError(f"{what} does not compile for {self.target}:\n{message}")


@dataclass(frozen=True)
class Binary:
    """A cubin or a shared library. `resources` has registers, spills and so on, for a cubin."""

    image: bytes = field(repr=False)
    symbol: str = ""
    resources: Mapping[str, int] = field(default_factory=dict)


def _includes(name: str, text: bytes) -> list[str]:
    text = _LINE_SPLICE.sub(b"", text)
    if computed := _COMPUTED_INCLUDE.search(text):
        raise CompileError(
            f"{name}: expected a file name after #include, got the macro {computed[1].decode()}: "
            "the cache could not tell when that header changes"
        )
    return [os.fsdecode(quoted or angled) for quoted, angled in _INCLUDE.findall(text)]


@lru_cache(maxsize=1024)
def _scan(name: str, text: bytes) -> tuple[str, list[str]]:
    return hashlib.sha256(text).hexdigest(), _includes(name, text)


def _header_digests(files: Mapping[str, str], folders: Sequence[Path]) -> list[tuple[str, str]]:
    """Every header that an #include could reach in `folders`, whatever #if surrounds it.

    The rest belong to the compiler and the system, and the compiler's version stands for them.
    """
    pending = [
        (header, folders)
        for name, text in files.items()
        for header in _includes(name, text.encode())
        if header not in files
    ]
    digests: dict[Path, tuple[str, str]] = {}
    for header, searched in pending:  # grows as headers are found
        for candidate in (folder / header for folder in searched):
            # The file's own link is not followed: in the Hub's cache, equal files share a blob.
            if (
                candidate.is_file()
                and (path := candidate.parent.resolve() / candidate.name) not in digests
            ):
                hashed, nested = _scan(header, path.read_bytes())
                digests[path] = header, hashed
                pending += [(name, (candidate.parent, *folders)) for name in nested]
    return list(digests.values())
