"""What the report adds about a swapped layer: what it will fuse, as things stand."""

from collections.abc import Iterator

import torch
from torch import nn

from .. import blocks
from ..blocks.float8 import FEWEST_TOKENS
from ..integrations import experts, linears, peft
from ..recipes.fusion import EXPERTS, LINEAR_LOSS, MLPS, is_ordinary
from ..recipes.linears import operation_for
from ..recipes.patterns import operation
from ..recipes.search import Search
from ..recording.callees import PRODUCTS
from ..spec.dtypes import dtype_name
from .access import access
from .recognition import Finding, recognise


def _note_on_experts(module: nn.Module, device: torch.device) -> str | None:
    if experts.computes_on_each_read(module):
        return "the original code runs, since each read computes its weights"
    if device.type != "cuda":
        return None
    if not blocks.is_tuned(device):
        return "the original code runs on this device"
    is_wide = any(weight.dtype is torch.float32 for weight in module.parameters())
    return "the original code runs in float32, unless autocast is on" if is_wide else None


def note_on(module: nn.Module, finding: Finding, device: torch.device) -> str | None:
    read = {name for name, member in module.named_children() if operation_for(member)}
    for name, weight in module.named_parameters():
        if not is_ordinary(weight) and name.count(".") < 2 and name.partition(".")[0] not in read:
            return f"{name} is a {type(weight).__name__}, so the original code runs on it"
    if finding.names == (EXPERTS,):
        return _note_on_experts(module, device)
    if finding.names[0] not in (*MLPS, LINEAR_LOSS):
        return None
    fused = [node for fusion in finding.fusions for node in fusion.replacement.nodes]
    if not any(operation(node) in PRODUCTS for node in fused):
        return "a projection is wrapped, hooked or quantised, so it is called as it is"
    return None if blocks.is_tuned(device) else "the products stay PyTorch's on this device"


def _note_on_projection(member: nn.Module) -> str | None:
    """With `{}` for the names of those that it is true of."""
    is_plain = linears.base_of(member) is member
    if is_plain or not (linears.is_wrapper(member) or peft.is_theirs(member)):
        return None
    if layer := linears.linear_of(member):
        kinds = ["LoRA"] * bool(layer.adapters) + ["4-bit weights"] * bool(layer.format)
        dtype = getattr(layer.format, "dtype", None)  # the model's may be another
        limit = f", but only for {dtype_name(dtype)} products, their compute dtype" if dtype else ""
        return f"{' and '.join(kinds)} fused in {{}}{limit}" if kinds else None
    owner = "PEFT's" if peft.is_theirs(member) else "bitsandbytes'"
    return f"{owner} own code runs {{}}, since {linears.obstacle_to_record(member)}"


def projections_in(module: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """The linear layers that its own forward calls: each one's path, itself and its base layer."""
    for name, member in module.named_children():
        if isinstance(member, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield from ((f"{name}.{path}", *rest) for path, *rest in projections_in(member))  # type: ignore[misc]
        elif (base := linears.base_of(member)) is not None:
            yield name, member, base


def _note_on_precision(member: nn.Module, obstacle: str | None, is_on: bool, text: str) -> str:
    layer = linears.linear_of(member)
    if not is_on:
        cause = text
    elif not (layer and layer.is_float8):
        cause = linears.obstacle_to_record(member) or "they have adapters"
    elif layer.weight.dtype not in blocks.KERNEL_DTYPES:
        cause = f"they are {dtype_name(layer.weight.dtype)}"
    elif obstacle:
        cause = obstacle
    else:
        return f"float8 in {{}} from {FEWEST_TOKENS} tokens on{text}"
    return f"no float8 in {{}}, since {cause}"


def _obstacle_now(module: nn.Module) -> str | None:
    """Why it runs its original code, if that is for a member that has been hooked or wrapped."""
    is_usual = all(access(member) is not None for member in module.children())
    return None if is_usual else recognise(module, Search(access)).obstacle(module)


def notes_on_projections(module: nn.Module) -> list[str]:
    """Adapters come and go after `kernelize`, so the report asks each time."""
    names: dict[str, list[str]] = {}
    for name, member in module.named_children():
        if note := _note_on_projection(member):
            names.setdefault(note, []).append(name)
    marked = [x for x in projections_in(module) if vars(x[2]).get(linears.FLOAT8)]
    obstacle = _obstacle_now(module) if marked else None
    for name, member, base in marked:
        note = _note_on_precision(member, obstacle, *vars(base)[linears.FLOAT8])
        names.setdefault(note, []).append(name)
    return [note.replace("{}", ", ".join(listed), 1) for note, listed in names.items()]
