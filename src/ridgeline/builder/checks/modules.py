"""A variant's Python, as syntax trees."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from ..rewriting import parse

Severity = Literal["error", "warning"]
Name = tuple[str, ...]  # of a module, from the variant's root


class Finding(NamedTuple):
    check: Literal["metadata", "imports", "layers", "abi"]
    message: str
    severity: Severity = "error"


class Module(NamedTuple):
    path: str
    tree: ast.Module

    def resolve(self, node: ast.ImportFrom) -> Name | None:
        """What a relative import names. Nothing if that lies above the variant."""
        package = PurePosixPath(self.path).parent.parts
        if node.level > len(package) + 1:
            return None
        return (
            *package[: len(package) + 1 - node.level],
            *filter(None, (node.module or "").split(".")),
        )

    def top_level(self) -> Iterator[ast.AST]:
        """Every node that runs as the module is imported, and the definitions themselves."""
        pending: list[ast.AST] = [self.tree]
        for node in pending:
            yield node
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                pending += ast.iter_child_nodes(node)

    def exports(self) -> list[str] | None:
        """`__all__`, as far as it is spelled out."""
        values = [
            node.value
            for node in self.top_level()
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
            if getattr(next(ast.iter_child_nodes(node)), "id", None) == "__all__"
        ]
        items = (item for value in values for item in ast.walk(value))
        names = [i.value for i in items if isinstance(i, ast.Constant) and isinstance(i.value, str)]
        return list(dict.fromkeys(names)) if values else None


class Modules:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.parsed: dict[Name, Module] = {}
        self.libraries: set[Name] = set()
        self.folders: set[Name] = {()}
        for name, data in sorted(files.items()):
            path = PurePosixPath(name)
            parent, stem = path.parent.parts, path.name.partition(".")[0]
            self.folders.update(parent[:depth] for depth in range(len(parent) + 1))
            if path.suffix == ".py":
                key = parent if stem == "__init__" else (*parent, path.stem)
                self.parsed[key] = Module(name, parse(data, name))
            elif path.suffix in (".so", ".pyd"):
                self.libraries.add((*parent, stem))

    def __contains__(self, name: Name) -> bool:
        return name in self.parsed or name in self.libraries or name in self.folders
