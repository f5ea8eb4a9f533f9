"""Finds a module's imports of Ridgeline, and turns them towards the copy in its package."""

import ast
import io
import re
import tokenize
from collections.abc import Iterator

from ..errors import PackageError

COPY = "_ridgeline"


def parse(data: bytes, origin: object) -> ast.Module:
    try:
        return ast.parse(data)
    except SyntaxError as error:
        raise PackageError(f"{origin}, line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise PackageError(f"{origin} cannot be parsed: {error}") from None


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "ridgeline"


def imports_of_ours(tree: ast.Module) -> Iterator[ast.Import | ast.ImportFrom]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) and any(_is_ours(alias.name) for alias in node.names):
            yield node
        if isinstance(node, ast.ImportFrom) and not node.level and _is_ours(node.module):
            yield node


def names_used(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """What it takes from `ridgeline`, and on which line."""
    aliases = set()
    for node in imports_of_ours(tree):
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


def rewritten(name: str, data: bytes, tree: ast.Module) -> bytes:
    """Every line keeps its number."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    lines, dots = data.decode(encoding).encode().splitlines(True), "." * (1 + name.count("/"))
    for node in sorted(imports_of_ours(tree), key=lambda n: (n.lineno, n.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        head, tail = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        if isinstance(node, ast.Import):
            text = "; ".join(_relative(alias, dots) for alias in node.names)
        else:
            text = re.sub("ridgeline", dots + COPY, ast.unparse(node), count=1)
        lines[first : last + 1] = [head + text.encode() + tail, *[b"\n"] * (last - first)]
    return b"".join(lines).decode().encode(encoding)
