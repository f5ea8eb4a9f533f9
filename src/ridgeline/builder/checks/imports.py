"""A package is imported under its build's id, so it can reach its own files only relatively.

An import inside a function counts too: it fails later, such as when torch.compile traces it.
"""

import ast
import re
import sys
from collections.abc import Iterator

from ...hub.fitness import python_packages_for
from ...hub.metadata import Metadata
from ..rewriting import COPY
from .modules import Finding, Module, Modules, Name, Severity

# What a package may count on its caller to have, besides what it declares.
_FRAMEWORKS = {
    *("torch", "torch_npu", "torch_tpu", "triton", "numpy", "cupy", "mlx"),
    *("jax", "jax_tvm_ffi", "kernels"),
}
_CATCHES = ("ImportError", "ModuleNotFoundError", "Exception")


_FOLLOWS_LINKS = re.compile(r"[\w.]+\(__file__\)(\.resolve\(\))?")


def _unguarded(tree: ast.AST) -> Iterator[ast.AST]:
    """Leaves out what only type checkers read, and what may fail by design."""
    pending = [tree]
    for node in pending:
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            children = [*node.orelse]
        elif isinstance(node, ast.Try):
            caught = [ast.unparse(h.type) if h.type else "Exception" for h in node.handlers]
            if any(name in text for text in caught for name in _CATCHES):
                children = [child for child in children if child not in node.body]
        pending += children


def _binds(module: Module, name: str, asking: ast.AST) -> bool:
    for node in module.top_level():
        if isinstance(node, ast.Import | ast.ImportFrom) and node is not asking:
            bound = [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
        elif isinstance(node, ast.Name):
            bound = [node.id] if isinstance(node.ctx, ast.Store) or node.id == "globals" else []
        else:
            bound = [] if isinstance(node, ast.alias) else [getattr(node, "name", "")]
        if {name, "*", "__getattr__", "globals"}.intersection(bound):
            return True
    declared = (n.names for n in ast.walk(module.tree) if isinstance(n, ast.Global))
    return name.startswith("__") or any(name in names for names in declared)


def _relative(modules: Modules, module: Module, node: ast.ImportFrom) -> Iterator[str]:
    spelled = "." * node.level + (node.module or "")
    target: Name | None = module.resolve(node)
    if target is None:
        yield f"{spelled} leads outside the variant"
    elif target not in modules:
        yield f"{spelled} is not in the variant"
    elif target not in modules.libraries:
        source = modules.parsed.get(target)
        for name in (alias.name for alias in node.names if alias.name != "*"):
            if (*target, name) not in modules and not (source and _binds(source, name, node)):
                yield f"{spelled} has no {name}"


def _absolute(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [] if node.level else [node.module or ""]
    if isinstance(node, ast.Call) and node.args and isinstance(first := node.args[0], ast.Constant):
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if called in ("import_module", "__import__") and not str(first.value).startswith("."):
            return [str(first.value)]
    return []


def _spelled(call: ast.Call) -> str:
    return ast.unparse(call) if getattr(call.func, "attr", "") in ("resolve", "realpath") else ""


def check(modules: Modules, facts: Metadata) -> Iterator[Finding]:
    declarable = python_packages_for(facts.backend.backend_type)
    expected = {*sys.stdlib_module_names, *_FRAMEWORKS, *map(declarable.get, facts.python_depends)}
    for key, module in modules.parsed.items():
        for node in _unguarded(module.tree):
            place = f"{module.path}, line {getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.ImportFrom) and node.level:
                for problem in _relative(modules, module, node):
                    yield Finding("imports", f"{place}: {problem}")
            if isinstance(node, ast.Call) and _FOLLOWS_LINKS.fullmatch(_spelled(node)):
                advice = (
                    "in the Hub's cache that leads out of the package: use Path(__file__).parent"
                )
                severity: Severity = "error" if (COPY,) in modules else "warning"
                yield Finding("imports", f"{place}: {ast.unparse(node)}: {advice}", severity)
            for name in _absolute(node) if key[:1] != (COPY,) else ():
                top = name.partition(".")[0]
                is_own = top == facts.name.replace("-", "_")
                if top == "ridgeline":
                    advice = "only a [ridgeline] project's import statements get a copy of it"
                    yield Finding("imports", f"{place}: users may not have {name}: {advice}")
                elif top not in expected and (is_own or (top,) in modules):
                    advice = "the package is loaded under its id, so import it relatively"
                    yield Finding("imports", f"{place}: {name} will not be found: {advice}")
                elif top not in expected:
                    named = [package for package, found in declarable.items() if found == top]
                    advice = (
                        f'add "{named[0]}" to python-depends' if named else "nothing installs it"
                    )
                    yield Finding(
                        "imports", f"{place}: users may not have {top}: {advice}", "warning"
                    )
