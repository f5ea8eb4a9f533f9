"""The copy of Ridgeline's run-time part that goes into a package, and the imports that reach it."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path

from .. import __version__
from ..errors import PackageError
from .project import files_in
from .provenance import RIDGELINE_FOLDER
from .variant import template

COPY = "_ridgeline"
_CORE = ("errors", "settings", "spec", "system", "arrays", "jit", "kernel")
_TOOLS = ("__init__", "__main__", "cli", "bench", "builder", "swap", "accuracy", "hub")


def _homes() -> dict[str, str]:
    """The module that each public name comes from."""
    root = import_module(__name__.partition(".")[0])
    errors = [name for name in root.__all__ if name.endswith(("Error", "Warning"))]
    return {**root._HOMES, **dict.fromkeys(errors, ".errors")}


def _floor(name: str) -> str:
    return _homes().get(name, name).lstrip(".").partition(".")[0]


def parse(data: bytes, origin: object) -> ast.Module:
    try:
        return ast.parse(data)
    except SyntaxError as error:
        raise PackageError(f"{origin}, line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise PackageError(f"{origin} cannot be parsed: {error}") from None


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "ridgeline"


def _imports(tree: ast.Module) -> Iterator[ast.Import | ast.ImportFrom]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) and any(_is_ours(alias.name) for alias in node.names):
            yield node
        if isinstance(node, ast.ImportFrom) and not node.level and _is_ours(node.module):
            yield node


def _names_used(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """What it takes from `ridgeline`, and on which line."""
    aliases = set()
    for node in _imports(tree):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            parts = (prefix + alias.name).split(".")
            if parts[0] == "ridgeline":
                yield from ((name, node.lineno) for name in parts[1:2])
                aliases |= (
                    {alias.asname or "ridgeline"} if not (parts[1:] and alias.asname) else set()
                )
    for use in ast.walk(tree):
        if isinstance(use, ast.Attribute) and getattr(use.value, "id", None) in aliases:
            yield use.attr, use.lineno


def _relative(alias: ast.alias, dots: str) -> str:
    if not _is_ours(alias.name):
        return f"import {ast.unparse(alias)}"
    if not alias.asname:
        return f"from {dots} import {COPY} as ridgeline"
    parent, _, name = alias.name.replace("ridgeline", COPY, 1).rpartition(".")
    return f"from {dots}{parent} import {name} as {alias.asname}"


def _rewritten(name: str, data: bytes, tree: ast.Module) -> bytes:
    """Every line keeps its number."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    lines, dots = data.decode(encoding).encode().splitlines(True), "." * (1 + name.count("/"))
    for node in sorted(_imports(tree), key=lambda n: (n.lineno, n.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        head, tail = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        if isinstance(node, ast.Import):
            text = "; ".join(_relative(alias, dots) for alias in node.names)
        else:
            text = re.sub("ridgeline", dots + COPY, ast.unparse(node), count=1)
        lines[first : last + 1] = [head + text.encode() + tail, *[b"\n"] * (last - first)]
    return b"".join(lines).decode().encode(encoding)


def _copy(with_ops: bool) -> dict[str, bytes]:
    floors = {path.stem for path in RIDGELINE_FOLDER.iterdir()}.difference(_TOOLS)
    floors = floors if with_ops else set(_CORE)
    paths = (path.relative_to(RIDGELINE_FOLDER) for path in files_in(RIDGELINE_FOLDER))
    contents = {
        f"{COPY}/{path.as_posix()}": (RIDGELINE_FOLDER / path).read_bytes()
        for path in paths
        if Path(path.parts[0]).stem in floors
    }
    homes = json.dumps({n: home for n, home in _homes().items() if _floor(n) in floors}, indent=4)
    root = template("runtime.py", version=__version__, homes=homes)
    return {**contents, f"{COPY}/__init__.py": root}


class Standalone:
    """A project's Python files, made to work where Ridgeline is not installed."""

    def __init__(self, contents: Mapping[str, bytes], folder: Path) -> None:
        self.files = dict(contents)
        self.users: list[str] = []  # the submodules that import Ridgeline
        self.op: str | None = None  # a built-in op that is used, if any is
        for name in (name for name in contents if name.endswith(".py")):
            tree = parse(contents[name], folder / name)
            for used, line in _names_used(tree):
                if used == "*":
                    problem = "a package carries only a part of Ridgeline, so name what it imports"
                    raise PackageError(f"{folder / name}, line {line}: {problem}")
                if _floor(used) in _TOOLS:
                    advice = ". Use kernels.get_kernel_dep" * (used == "get_kernel_dep")
                    raise PackageError(
                        f"{folder / name}, line {line}: ridgeline.{used} is not in the part of "
                        f"Ridgeline that a package carries{advice}"
                    )
                if _floor(used) not in (*_CORE, "__version__"):
                    self.op = used
            if any(_imports(tree)):
                self.files[name] = _rewritten(name, contents[name], tree)
                self.users += [re.sub(r"/?(__init__)?\.py$", "", name).replace("/", ".")]
        self.users = [name for name in self.users if name]
        self.files |= _copy(with_ops=bool(self.op))
