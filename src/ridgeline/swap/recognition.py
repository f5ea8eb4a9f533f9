"""What a layer computes, found before any call by recording it on made-up kinds of arguments."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..integrations.experts import is_dispatcher
from ..integrations.linears import is_wrapper
from ..recipes.fusion import LAYER_NAMES, Fusion
from ..recipes.search import Match, Search
from ..recording.callees import function_in
from ..recording.graph import Role
from ..recording.paths import Call, Forward
from ..recording.steps import forward_of
from .wrappers import innermost


class Finding(NamedTuple):
    matches: list[Match]  # in training and in evaluation
    names: tuple[str, ...] = ()  # of what can be fused, the largest first
    near_miss: str | None = None

    @property
    def fusions(self) -> list[Fusion]:
        return [fusion for match in self.matches for fusion in match.fusions] if self.names else []

    @property
    def closed(self) -> list[nn.Module]:
        """The members that have to be called as they are."""
        return [*{member: None for match in self.matches for member in match.graph.closed}]

    def obstacle(self, module: nn.Module) -> str | None:
        """Why nothing can be fused, unless there is just nothing to fuse."""
        if self.names or self.near_miss:
            return self.near_miss
        if self.closed:
            paths = {member: path for path, member in module.named_modules()}
            member = min(self.closed, key=has_weights)
            name = paths.get(member, "function") if has_weights(member) else "activation"
            return f"its {name} has hooks or another forward, which a fused kernel would skip"
        refusals = [match.graph.refusal for match in self.matches]
        return f"it {refusals[0]}" if refusals and all(refusals) else None


def has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def _calls(function: Any) -> Iterator[Call]:
    """With every argument whose default is None, with none, and then with each."""
    signature = inspect.signature(function, follow_wrapped=is_dispatcher(function))
    _, *parameters = signature.parameters.values()
    has_star = any(x.kind is x.VAR_POSITIONAL for x in parameters)
    parameters = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    required = [x for x in parameters if x.default is x.empty]
    optional = [x for x in parameters if x.default is None]
    singles = [[optional[0], x] for x in optional]
    for more in [optional, *[[]] * bool(optional), *singles]:
        given = [x for x in parameters if x in required or x in more]
        names = tuple(x.name for x in given if x.kind is not x.POSITIONAL_ONLY)
        yield names, tuple(map(_kind_for, given)) or (Tensor,) * (has_star and not parameters)


def _kind_for(parameter: inspect.Parameter) -> Any:
    annotation = str(parameter.annotation).removeprefix("<class '")
    if annotation.startswith(("bool", "typing.Optional[bool")):
        return parameter.name == "return_dict"
    return int if annotation.startswith(("int", "typing.Optional[int")) else Tensor


def recognise(module: nn.Module, search: Search) -> Finding:
    function, tried = innermost(forward_of(module)), list[Match]()
    if not inspect.isfunction(function) or function is nn.Module.forward:
        return Finding([])
    # Its callers look through such a module, and fuse more than it holds.
    if function_in(module) or is_wrapper(module):
        return Finding([])
    for index, call in enumerate(_calls(function)):
        if index > 1 and not any(str(x.graph.refusal).startswith("raises") for x in tried[:2]):
            break  # the arguments do not exclude one another, so fewer of them show no more
        forward = Forward(function, module, call)
        matches = [*search._replace(training=True).matches(forward)]
        if any(match.graph.reads_mode for match in matches):
            matches += search._replace(training=False).matches(forward)
        if near_miss := next((x.near_miss for x in matches if x.near_miss), None):
            return Finding(matches, near_miss=near_miss)
        if found := {name for match in matches for name in match.names}:
            return Finding(matches, tuple(name for name in LAYER_NAMES if name in found))
        tried += matches
    return Finding(tried)


def surroundings(finding: Finding) -> list[tuple[Any, Any, str, Any]]:
    """How to read each global function that the fused code stands for, and what it is now."""
    return [
        (node.target, node.args[0].value, node.args[1], expected)
        for match in finding.matches
        for node, expected in match.graph.guards.items()
        if match.fusions
        and node.role is Role.STATE
        and inspect.isroutine(expected)
        and len(node.args) == 2
        and node.args[0].target is None
        and not isinstance(node.args[0].value, nn.Module)
    ]
