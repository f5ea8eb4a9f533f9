"""A layer's forward runs with another module as `self`, so the class may hold nothing else.

`swap.purity` asks the same of a loaded class. This reads the source, and so serves every back end.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from .modules import Finding, Module, Modules

_OF_EVERY_MODULE = ("forward", "extra_repr", "training", "train", "eval", "to", "state_dict")
# `kernels` refuses the special names that nn.Module lacks, such as __constants__, like any other.
_SPECIAL = (*dir(object), "__call__", "__getattr__", "__setstate__", "__module__")
_ALLOWED = (*_OF_EVERY_MODULE, *_SPECIAL, "has_backward", "can_torch_compile")
_MOST_HOPS, _MOST_BASES = 3, 16


class _Class(NamedTuple):
    module: Module
    node: ast.ClassDef


def _classes(modules: Modules, module: Module, hops: int = 0) -> dict[str, _Class]:
    """Those that it defines, or imports from elsewhere in the variant."""
    found: dict[str, _Class] = {}
    for node in module.top_level():
        if isinstance(node, ast.ClassDef):
            found[node.name] = _Class(module, node)
        elif isinstance(node, ast.ImportFrom) and node.level and hops < _MOST_HOPS:
            target = module.resolve(node)
            source = None if target is None else modules.parsed.get(target)
            theirs = _classes(modules, source, hops + 1) if source else {}
            for alias in node.names:
                if alias.name == "*":
                    found |= theirs
                elif alias.name in theirs:
                    found[alias.asname or alias.name] = theirs[alias.name]
    return found


def _lineage(modules: Modules, layer: _Class) -> tuple[list[_Class], list[str]]:
    """The class with its bases in the variant, and the names of its other bases."""
    own, foreign = [layer], []
    for member in own:
        known = _classes(modules, member.module)
        for base in map(ast.unparse, member.node.bases):
            if base in known and known[base] not in own and len(own) < _MOST_BASES:
                own.append(known[base])
            else:
                foreign.append(base)
    return own, foreign


def _is_module(base: str) -> bool:
    return base.rpartition(".")[2] == "Module"


def layers_in(modules: Modules) -> dict[str, tuple[list[_Class], list[str]]]:
    if not (module := modules.parsed.get(("layers",))):
        return {}
    exports = module.exports()
    lineages = {
        name: _lineage(modules, layer)
        for name, layer in _classes(modules, module).items()
        if (name in exports if exports else not name.startswith("_"))
        # A module of layers may import a class only to call it. A package of them re-exports.
        if exports or layer.module is module or module.path.endswith("__init__.py")
    }
    return {
        name: (own, foreign)
        for name, (own, foreign) in lineages.items()
        if any(_is_module(base) or "nn." in base for base in foreign)
        or (not foreign and "forward" in {m for each in own for m in _members(each.node)})
    }


def _members(node: ast.ClassDef) -> Iterator[str]:
    for statement in node.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign):
            yield from map(ast.unparse, statement.targets)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            yield ast.unparse(statement.target)


def _problems(own: list[_Class], foreign: list[str]) -> Iterator[str]:
    members = {member for each in own for member in _members(each.node)}
    if not foreign or not all(map(_is_module, foreign)):
        yield f"expected torch.nn.Module as its base, got {', '.join(foreign) or 'none'}"
    elif "forward" not in members:
        yield "it has no forward"
    if "__init__" in members:
        yield "a layer may have no constructor, since it would never run"
    if extra := sorted(members.difference(_ALLOWED)):
        yield f"the module that it serves would lack {', '.join(extra)}: move that out of the class"


def check(modules: Modules) -> Iterator[Finding]:
    layers = layers_in(modules)
    for name, (own, foreign) in layers.items():
        for problem in _problems(own, foreign):
            place = f"{own[0].module.path}, line {own[0].node.lineno}"
            yield Finding("layers", f"{place}: {name}: {problem}")
    fields = (value for node in ast.walk(modules.parsed[()].tree) for value in vars(node).values())
    if layers and not any(isinstance(value, str) and "layers" in value for value in fields):
        advice = "add `from . import layers`"
        yield Finding("layers", f"__init__.py does not import the layers: {advice}", "warning")
